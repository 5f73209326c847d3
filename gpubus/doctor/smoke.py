"""Runs one small pod on a `share` node, and checks that it sees the card that it booked."""

import asyncio
import contextlib
import time
from http import HTTPStatus
from importlib.resources import files
from typing import Any

from msgspec import Struct

from consumers.api.items import NodeItem
from gpubus.client.discovery import Access
from gpubus.doctor.findings import Finding, some
from pipeline.assignment import read_assignment
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import Pod
from pipeline.kube.watch import LIVE_PODS, list_of
from pipeline.manifests import HAMI_MEMORY
from pipeline.request import ALL, GPU_RESOURCE, SCHEDULER_NAME

_SHARE_MIB = 64
_WAIT_S = 120
_AGENTS = "app.kubernetes.io/name=gpubus,app.kubernetes.io/component=agent"
_HAND_OVER = "compare the values with `gpubus doctor --preflight`, and read the agent's log there"
_Manifest = dict[str, Any]


class _Seen(Struct):
    cards: list[str]
    driver_error: str = ""


async def smoke(access: Access, node: str | None) -> Finding:
    try:
        name = _choose(await (await access.server()).nodes(), node)
        async with access.cluster(to_write=True) as client:
            finding = await _run(client, _manifest(await _agent(client, name), name))
    except GpubusError as error:
        cause, _, cure = str(error).partition("; ")
        finding = Finding("problem", cause, cure or "run `gpubus doctor`")
    finding.check = "smoke"
    return finding


def _choose(nodes: list[NodeItem], wanted: str | None) -> str:
    """A share node with room, so that the pod neither waits nor preempts."""
    for node in nodes:
        if wanted in (None, node.name) and node.mode == "share" and not node.refusal:
            usable = (gpu for gpu in node.gpus if gpu.healthy and gpu.cordon is None)
            if any(gpu.free_mib >= _SHARE_MIB and gpu.booked_cores < ALL for gpu in usable):
                return node.name
    which = f"{wanted} is not a" if wanted else "there is no"
    raise GpubusError(
        f"{which} share node that takes pods and has {_SHARE_MIB} MiB free; "
        "see `gpubus top node`, and label a node gpubus.io/mode=share if none shares"
    )


async def _agent(client: KubeClient, node: str) -> _Manifest:
    selector = {"labelSelector": _AGENTS, "fieldSelector": f"spec.nodeName={node},{LIVE_PODS}"}
    if found := await list_of(client, "/api/v1/pods", _Manifest, selector):
        return found[0]
    raise GpubusError(
        f"no pod of the chart's agent runs on {node}, and the test needs its image; "
        "install the chart on a real node, since a simulated one starts no container"
    )


def _manifest(agent: _Manifest, node: str) -> _Manifest:
    """A tenant's pod in all but its image, which the agent has already brought to the node."""
    container = {
        "name": "main",
        "image": agent["spec"]["containers"][0]["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", "-c", files(__package__).joinpath("smoke_pod.py").read_text()],
        # As in CUDA's images. With no toolkit, as on GKE, the driver is mounted there.
        "env": [{"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"}],
        "resources": {"limits": {GPU_RESOURCE: 1, HAMI_MEMORY: _SHARE_MIB}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [there]}}
    return {
        "metadata": {"generateName": "gpubus-smoke-", "namespace": agent["metadata"]["namespace"]},
        "spec": {
            "schedulerName": SCHEDULER_NAME,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _WAIT_S,
            "automountServiceAccountToken": False,
            "imagePullSecrets": agent["spec"].get("imagePullSecrets"),
            "affinity": {"nodeAffinity": required},
            "tolerations": [{"operator": "Exists"}],  # So a node can be tried while cordoned.
            "containers": [container],
        },
    }


async def _run(client: KubeClient, manifest: _Manifest) -> Finding:
    namespace = manifest["metadata"]["namespace"]
    body = await client.call("POST", f"/api/v1/namespaces/{namespace}/pods", manifest)
    path = pod_path(namespace, decode(body, Pod).metadata.name)
    try:
        deadline = time.monotonic() + _WAIT_S
        with ignoring(HTTPStatus.NOT_FOUND):  # A refused pod is evicted, and its status said why.
            while not decode(body, Pod).finished and time.monotonic() < deadline:
                await asyncio.sleep(0.5)
                body = await client.call("GET", path)
        return _judge(decode(body, Pod), decode(body, _Manifest)["status"])
    finally:
        with contextlib.suppress(ApiError):  # Its deadline ends it anyway.
            await client.call("DELETE", path)


def _judge(pod: Pod, status: _Manifest) -> Finding:
    node, assignment = pod.spec.node_name, read_assignment(pod)
    states = [s for each in status.get("containerStatuses", ()) for s in each["state"].values()]
    words = [part.get("message") or part.get("reason") for part in (status, *states)]
    last = next(filter(None, [*words, *(c.message for c in pod.status.conditions)]), "no word")
    if not node or assignment is None:
        return Finding("problem", f"the pod got no booking: {last}", "run `gpubus doctor`")
    try:
        seen = decode(last, _Seen)
    except MalformedError:
        cause = last.strip().rpartition("\n")[2]
        return Finding("problem", f"the pod did not run on {node}: {cause}", _HAND_OVER)
    (booked,) = (share.uuid for share in assignment.shares())
    if seen.cards == [booked]:
        return Finding("ok", f"a pod on {node} opened {booked}, which it booked, and no other")
    sees = some(seen.cards) or f"no card ({seen.driver_error or 'no device opens'})"
    return Finding("problem", f"a pod on {node} booked {booked}, and sees {sees}", _HAND_OVER)
