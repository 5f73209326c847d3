"""A large, uniform cluster on a real API server and real Kafka, with no kubelets."""

import asyncio
import contextlib
import logging
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import aiohttp

from benchmarks.audit import Json
from benchmarks.beacons import CARD_MIB, CARDS, Tenants, card_uuid, node_name
from gpubus.local import install
from gpubus.local.broker import Broker
from gpubus.local.control_plane import ControlPlane
from gpubus.local.process import HOST, Child, free_port
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from pipeline.events import DEFAULT_SLOTS, decode, encode
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Named
from pipeline.manifests import HAMI_MEMORY
from pipeline.request import ALL, GPU_RESOURCE, SCHEDULER_NAME

_CALLS_AT_ONCE = 24
_POD_GROUP = "pod-group.scheduling.sigs.k8s.io"
AT_ONCE = {"gracePeriodSeconds": 0}
"""With no kubelet, only such a deletion ends a bound pod."""
ALONE = "--no-leader-elect"
"""A rig has one server, and a take-over would edit each waiting pod while it is measured."""

logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It logs each try while Kafka starts.


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gpubus-bench-") as folder:
        yield Path(folder)


def python(name: str, folder: Path, *arguments: str) -> Child:
    return Child(name, [sys.executable, "-m", *arguments], folder)


@contextlib.asynccontextmanager
async def kafka() -> AsyncIterator[str]:
    with scratch() as folder:
        broker = Broker(folder)
        with await broker.prepare() as child:
            await child.wait_until(broker.ready)
            yield broker.address


@contextlib.contextmanager
def beacons(address: str, tenants: Tenants) -> Iterator[Child]:
    with scratch() as folder:
        (folder / "tenants.json").write_bytes(encode(tenants))
        arguments = ("benchmarks.beacons", address, str(folder / "tenants.json"))
        with python("beacons", folder, *arguments) as child:
            yield child


@contextlib.asynccontextmanager
async def bus(nodes: int) -> AsyncIterator[str]:
    """Kafka's address, with the reports of so many nodes."""
    async with kafka() as address:
        with beacons(address, {node_name(number): [] for number in range(nodes)}):
            yield address


@dataclass(frozen=True)
class Rig:
    folder: Path
    plane: ControlPlane
    client: KubeClient
    children: Sequence[Child] = ()
    """etcd and the API server."""

    async def create(self, path: str, manifests: Iterable[Json]) -> dict[str, str]:
        """Returns the UIDs by name."""
        uids, waiting = {}, iter(manifests)

        async def work() -> None:
            for manifest in waiting:
                made = decode(await self.client.call("POST", path, manifest, timeout_s=60), Named)
                uids[made.metadata.name] = made.metadata.uid

        await asyncio.gather(*(work() for _ in range(_CALLS_AT_ONCE)))
        return uids

    def extender(self, *arguments: str) -> tuple[Child, str]:
        """A process that takes `--kubeconfig` and `--port`, and its URL."""
        port = free_port()
        flags = (f"--kubeconfig={self.plane.kubeconfig}", f"--port={port}")
        return python("extender", self.folder, *arguments, *flags), f"http://{HOST}:{port}"


@contextlib.asynccontextmanager
async def cluster(nodes: int) -> AsyncIterator[Rig]:
    with scratch() as folder:
        plane = ControlPlane(await install.kubernetes_bin(), folder)
        with plane.etcd() as etcd, plane.api_server() as api_server:
            await api_server.wait_until(plane.ready)
            async with KubeClient.connect(plane.kubeconfig) as client:
                rig = Rig(folder, plane, client, (etcd, api_server))
                await rig.create("/api/v1/nodes", map(node, range(nodes)))
                yield rig


def node(number: int) -> Json:
    slots = str(CARDS * DEFAULT_SLOTS)
    resources = {"cpu": "96", "memory": "384Gi", "pods": "110", GPU_RESOURCE: slots}
    ready = {"type": "Ready", "status": "True"}
    return {
        "metadata": {"name": node_name(number)},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [ready]},
    }


def pod(name: str, cards: int, memory_mib: int | None, namespace: str = "default") -> Json:
    """As the webhook would leave it."""
    limits = {GPU_RESOURCE: str(cards)} | ({HAMI_MEMORY: str(memory_mib)} if memory_mib else {})
    resources = {"limits": limits, "requests": {"cpu": str(2 * cards), "memory": "8Gi"}}
    container = {"name": "main", "image": "none", "resources": resources}
    return {
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"schedulerName": SCHEDULER_NAME, "containers": [container]},
    }


def submitted(manifest: Json) -> Json:
    """As a user would write it, so only the webhook can send it to our scheduler."""
    spec = {key: value for key, value in manifest["spec"].items() if key != "schedulerName"}
    return manifest | {"spec": spec}


def holders(nodes: Iterable[int], cards: int) -> list[Json]:
    """Bound pods of so many whole cards each, which fill these nodes."""
    found = []
    for name, first in product(map(node_name, nodes), range(0, CARDS, cards)):
        indexes = range(first, first + cards)
        shares = tuple(Share(card_uuid(name, at), at, CARD_MIB, ALL) for at in indexes)
        assignment = Assignment(version=1, containers={"main": shares}).to_json()
        manifest = pod(f"{name}-{first}", cards, None)
        manifest["metadata"]["annotations"] = {ASSIGNMENT_ANNOTATION: assignment}
        manifest["spec"]["nodeName"] = name
        found.append(manifest)
    return found


def gang(name: str, size: int, namespace: str = "default") -> list[Json]:
    """Submitted pods of one card each. One alone is no gang."""
    members = [submitted(pod(f"{name}-{at}", 1, None, namespace)) for at in range(size)]
    for member in members if size > 1 else ():
        labels = {f"{_POD_GROUP}/name": name, f"{_POD_GROUP}/min-available": str(size)}
        member["metadata"]["labels"] = labels
    return members


def mixed_pods(count: int) -> list[Json]:
    """Shares of four sizes, whole cards, and a few pods of several cards."""
    shapes = [
        (1, 2048),
        (1, 4096),
        (1, None),
        (1, 8192),
        (1, 15000),
        (1, None),
        (1, 4096),
        (2, None),
    ]
    return [pod(f"new-{number}", *shapes[number % len(shapes)]) for number in range(count)]


async def get(url: str) -> str | None:
    """The body of a 200, or None."""
    with contextlib.suppress(aiohttp.ClientConnectionError):
        async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(total=60)) as reply:
            return await reply.text() if reply.status == 200 else None
    return None


async def all_alive(url: str, nodes: int) -> bool:
    metrics = await get(f"{url}/readyz") and await get(f"{url}/metrics")
    return f"\ngpubus_nodes_alive {nodes}.0\n" in (metrics or "")
