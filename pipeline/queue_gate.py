"""The scheduling gate behind which a backlog waits, and the writes to a pod that has it."""

from typing import Any

from pipeline.kube.client import KubeClient, pod_path
from pipeline.kube.objects import QUEUE_GATE
from pipeline.kube.pods import pod_reference, record_event
from pipeline.kube.times import timestamp


async def tell(
    client: KubeClient, key: str, uid: str, version: str, reason: str, message: str
) -> None:
    """Say why the pod waits, where `kubectl describe` shows it and where autoscalers look.

    The version is a precondition, so a pod that has been bound since is left alone.
    """
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": reason,
        "message": message,
        "lastTransitionTime": timestamp(),
    }
    status = {"message": message, "conditions": [condition]}
    await _patch(client, key, "/status", {"resourceVersion": version}, status=status)
    await record_event(client, pod_reference(key, uid), "Warning", "FailedScheduling", message)


async def nominate(client: KubeClient, key: str, uid: str, node: str) -> None:
    """Name the node that kube-scheduler is to try first, or none. It takes back what was told."""
    status = {"nominatedNodeName": node or None, "message": None}
    await _patch(client, key, "/status", {"uid": uid}, status=status)


async def ungate(client: KubeClient, key: str, uid: str) -> None:
    """Others' gates stay."""
    gates = [{"name": QUEUE_GATE, "$patch": "delete"}]
    await _patch(client, key, "", {"uid": uid}, spec={"schedulingGates": gates})


async def _patch(
    client: KubeClient, key: str, part: str, metadata: dict[str, str], **fields: Any
) -> None:
    path = pod_path(*key.split("/", 1)) + part
    await client.call("PATCH", path, {"metadata": metadata, **fields}, strategic=True)
