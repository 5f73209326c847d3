"""Reads all that the checks need. A read that fails is kept as its error."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

from msgspec import Struct

from consumers.api.items import NodeItem, PodItem
from consumers.api.status import Status
from consumers.leadership.home import leases_path
from consumers.leadership.lease import LeaseObject
from gpubus.client.discovery import Access
from gpubus.client.server import ServerClient
from gpubus.inputs.text import read_text
from pipeline.device_classes import DEVICE_CLASSES, DeviceClass
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import KubeStruct, Metadata, Named, Node, PodSpec, PodVolume
from pipeline.kube.statuses import FullPodStatus
from pipeline.kube.watch import LIVE_PODS, list_of, pages
from pipeline.kube.webhooks import WEBHOOKS, Registration, Webhook, probe_webhook

T = TypeVar("T")
Read: TypeAlias = T | GpubusError

SCHEDULER = "gpubus-scheduler"
"""The name of its ConfigMap and of its Lease."""
_POLICY_BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
_POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
_RENEWED_WITHIN_S = 8


class _Volume(PodVolume):
    empty_dir: dict[str, object] | None = None


class _Spec(PodSpec):
    volumes: tuple[_Volume, ...] = ()


class Workload(Struct):
    """A pod of gpubus, or of some device plugin."""

    metadata: Metadata
    spec: _Spec
    status: FullPodStatus


class _Version(KubeStruct):
    git_version: str


class _ConfigMap(Struct):
    data: dict[str, str]


class _Secret(Struct):
    data: dict[str, bytes] = {}


class _BindingSpec(KubeStruct):
    policy_name: str = ""
    validation_actions: tuple[str, ...] = ()


class PolicyBinding(Struct):
    metadata: Metadata
    spec: _BindingSpec


@dataclass(frozen=True, kw_only=True)
class Evidence:
    now: float
    status: Read[Status]
    gpu_nodes: Read[list[NodeItem]]
    gpu_pods: Read[list[PodItem]]
    nodes: Read[list[Node]]
    workloads: Read[list[Workload]]
    registrations: Read[list[Registration]]
    policies: Read[list[Named]]
    policy_bindings: Read[list[PolicyBinding]]
    routed: Read[bool]
    """Whether the webhook sent a dry-run GPU pod to our scheduler."""
    scheduler_config: Read[str] | None
    """None if nothing says where it is."""
    scheduler_alive: Read[bool] | None
    scheduler_certificate: Read[bytes] | None
    version: Read[str]
    """The API server's."""
    device_classes: Read[Sequence[DeviceClass]]


async def gather(access: Access, scheduler_config: Path | None) -> Evidence:
    config: Read[str] | None = read_text(scheduler_config) if scheduler_config else None
    async with access.cluster() as client:
        try:
            version = await read_version(client)
        except (ApiError, MalformedError) as error:
            raise GpubusError(f"{error}; check --kubeconfig") from error
        registrations = await _read(list_of(client, WEBHOOKS, Registration))
        workloads = await _read(_workloads(client))
        alive = certificate = None
        hook = None if isinstance(registrations, GpubusError) else own_hook(registrations)
        if hook and hook.client_config.service:
            namespace = hook.client_config.service.namespace
            config = config or await _read(_config(client, namespace))
            alive = await _read(_renewed(client, f"{leases_path(namespace)}/{SCHEDULER}"))
            certificate = await _read(_certificate(client, namespace))
        return Evidence(
            now=time.time(),
            status=await _read(_ask(access, lambda server: server.fetch("/v1/status", Status))),
            gpu_nodes=await _read(_ask(access, ServerClient.nodes)),
            gpu_pods=await _read(_ask(access, ServerClient.pods)),
            nodes=await _read(list_of(client, "/api/v1/nodes", Node)),
            workloads=workloads,
            registrations=registrations,
            policies=await _read(list_of(client, _POLICIES, Named)),
            policy_bindings=await _read(list_of(client, _POLICY_BINDINGS, PolicyBinding)),
            routed=await _read(probe_webhook(client)),
            scheduler_config=config,
            scheduler_alive=alive,
            scheduler_certificate=certificate,
            version=version,
            device_classes=await _read(list_of(client, DEVICE_CLASSES, DeviceClass)),
        )


async def read_version(client: KubeClient) -> str:
    return decode(await client.call("GET", "/version"), _Version).git_version


def minor_of(version: str) -> int | None:
    """The minor version of Kubernetes in a version or an image's name."""
    match = re.search(r"(?:^|:)v1\.(\d+)", version)
    return int(match[1]) if match else None


async def _read(reading: Awaitable[T]) -> Read[T]:
    try:
        return await reading
    except GpubusError as error:
        return error
    except MalformedError as error:
        return GpubusError(f"the API server's reply cannot be read ({error})")


async def _ask(access: Access, question: Callable[[ServerClient], Awaitable[T]]) -> T:
    return await question(await access.server())


async def _workloads(client: KubeClient) -> list[Workload]:
    live = {"fieldSelector": LIVE_PODS}
    return [
        pod
        async for page in pages(client, "/api/v1/pods", Workload, live)
        for pod in page.items or ()
        if component(pod) or any(o.kind == "DaemonSet" for o in pod.metadata.owner_references or ())
    ]


def component(pod: Workload) -> str | None:
    """Which part of gpubus the pod is, if any."""
    labels = pod.metadata.labels or {}
    ours = labels.get("app.kubernetes.io/name") == "gpubus"
    return labels.get("app.kubernetes.io/component") if ours else None


def own_hook(registrations: list[Registration]) -> Webhook | None:
    own = (each for each in registrations if each.metadata.name == "gpubus")
    return next((hook for each in own for hook in each.webhooks), None)


async def _config(client: KubeClient, namespace: str) -> str:
    body = await client.call("GET", f"/api/v1/namespaces/{namespace}/configmaps/{SCHEDULER}")
    return decode(body, _ConfigMap).data.get("config.yaml", "")


async def _certificate(client: KubeClient, namespace: str) -> bytes:
    body = await client.call("GET", f"/api/v1/namespaces/{namespace}/secrets/gpubus-tls-scheduler")
    return decode(body, _Secret).data.get("tls.crt", b"")


async def _renewed(client: KubeClient, path: str) -> bool:
    """Whether the Lease changes while we watch. Its holder's clock may differ from ours."""
    first = decode(await client.call("GET", path), LeaseObject).spec
    deadline = time.monotonic() + _RENEWED_WITHIN_S
    while time.monotonic() < deadline:
        await asyncio.sleep(0.5)
        if decode(await client.call("GET", path), LeaseObject).spec != first:
            return True
    return False
