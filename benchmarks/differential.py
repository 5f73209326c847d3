"""Gives random clusters and pods to kube-scheduler and to our model, which must allow alike.

The scheduler has our real configuration. Its extender notes the nodes that it is offered, and
refuses them all. The model reads the same API server through the server's own watchers.
"""

import argparse
import asyncio
import json
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from benchmarks.audit import Json
from benchmarks.differential_cases import NAMESPACES, RUNTIME_CLASS, Case, generate
from benchmarks.rig import Rig, cluster
from consumers.feed import node_watcher, other_watchers, pod_watcher
from consumers.placement.evaluation import REFUSALS, Evaluation
from consumers.placement.fit.card import FITS
from consumers.placement.policy import Binpack
from consumers.state.pods import GpuPod
from consumers.state.refusals import BESIDE_CARDS, Refusal
from consumers.state.view import View
from gpubus.local.process import HOST, free_port
from pipeline.bus.base import Batch, Record
from pipeline.events import Card, GpuSnapshot, Heartbeat, PodResourcesSnapshot, encode
from pipeline.http import listening
from pipeline.kube.client import pod_path
from pipeline.request import GPU_RESOURCE
from pipeline.topics import Topic

NODES, PROBES = 20, 80
_ALLOWED, _REPELLED = "allowed", "a pod that is near has anti-affinity to it"
_RESOURCES = ("ephemeral-storage", "hugepages-2Mi", "rdma/hca", "example.com/fpga")
KINDS = (
    *(_ALLOWED, Refusal.UNSCHEDULABLE, Refusal.TAINT, Refusal.SELECTOR, Refusal.VOLUME, _REPELLED),
    *(refusal for refusal in BESIDE_CARDS if refusal is not Refusal.RESOURCE),
    *(f"not enough {name}" for name in _RESOURCES),
)
_AT_ONCE = {"gracePeriodSeconds": 0}


@dataclass
class Tally:
    pairs: Counter[str] = field(default_factory=Counter)
    """Those on which the two agree, by the model's verdict."""
    differences: list[str] = field(default_factory=list)

    @property
    def unexercised(self) -> list[str]:
        return [kind for kind in KINDS if not self.pairs[kind]]


@dataclass
class Round:
    """One cluster, after the scheduler has tried each probe."""

    view: View
    evaluation: Evaluation
    case: Case
    offered: dict[str, list[str]]

    def compare(self, tally: Tally) -> Tally:
        pods, names = {pod.name: pod for pod in self.view.pods.values()}, self.view.names()
        rows = self.evaluation.rows(names)
        for pod in (pods[probe["metadata"]["name"]] for probe in self.case.probes):
            for name, rank in zip(names, self.evaluation.before_cards(pod, rows), strict=True):
                ours = _ALLOWED if rank == FITS else self._kind(pod, name, REFUSALS[rank])
                if (ours == _ALLOWED) == (name in self.offered.get(pod.name, ())):
                    tally.pairs[ours] += 1
                else:
                    text = f"{pod.name} on {name}: the model says {ours!r}, but not kube-scheduler"
                    tally.differences.append(text)
        return tally

    def _kind(self, pod: GpuPod, node: str, refusal: Refusal) -> str:
        if refusal is Refusal.RESOURCE:
            return f"not enough {next(iter(pod.host.shortfall(self.view.node(node).spare)))}"
        passive = refusal is Refusal.ANTI_AFFINITY and not pod.constraints.anti_affinity
        return _REPELLED if passive else refusal.value


async def rounds(rig: Rig, cases: Iterable[Case]) -> AsyncGenerator[Round]:
    """One view follows all the clusters, so what it keeps up to date is tested too."""
    view, client, port = View(), rig.client, free_port()
    evaluation = Evaluation(view, view.reader(), Binpack())
    offered: dict[str, list[str]] = {}

    async def refuse(request: web.Request) -> web.Response:
        asked = await request.json()
        names = offered[asked["Pod"]["metadata"]["name"]] = asked["NodeNames"]
        refused = dict.fromkeys(names, "noted")
        return web.json_response({"NodeNames": [], "FailedAndUnresolvableNodes": refused})

    app = web.Application()
    app.add_routes([web.post("/filter", refuse)])
    await rig.create("/api/v1/namespaces", ({"metadata": {"name": n}} for n in NAMESPACES))
    await rig.create("/apis/node.k8s.io/v1/runtimeclasses", [RUNTIME_CLASS])
    loops = [pod_watcher(client, view).run, node_watcher(client, view).run]
    tasks = [
        asyncio.ensure_future(run()) for run in (*loops, *other_watchers(client, view).values())
    ]
    try:
        async with listening(app, HOST, port):
            for case in cases:
                await _create(rig, case)
                view.fold(
                    Batch(tuple(_reports(case)), frozenset({0}), True, False), now=0, wall_ms=0
                )
                # A new scheduler lists everything before its first pod, so it cannot be behind.
                with rig.plane.scheduler(f"http://{HOST}:{port}") as scheduler:
                    await scheduler.wait_until(partial(_all_tried, view, case))
                yield Round(view, evaluation, case, offered)
                await _remove(rig)
    finally:
        for task in tasks:
            task.cancel()
        await _remove(rig)


async def _all_tried(view: View, case: Case) -> bool:
    tried = {pod.name for pod in view.unbound.values() if pod.message}
    return all(probe["metadata"]["name"] in tried for probe in case.probes)


async def _create(rig: Rig, case: Case) -> None:
    async def by_namespace(plural: str, items: list[Json]) -> dict[str, str]:
        uids: dict[str, str] = {}
        for name in NAMESPACES:
            own = (item for item in items if item["metadata"]["namespace"] == name)
            uids |= await rig.create(f"/api/v1/namespaces/{name}/{plural}", own)
        return uids

    call = rig.client.call
    for name, labels in case.namespace_labels.items():
        await call("PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"labels": labels}})
    await rig.create("/api/v1/nodes", case.nodes)
    await rig.create("/api/v1/persistentvolumes", case.volumes)
    uids = await by_namespace("pods", case.residents + case.probes)
    for claim in case.claims:
        for owner in claim["metadata"].get("ownerReferences", ()):
            owner["uid"] = uids[owner["name"]]
    await by_namespace("persistentvolumeclaims", case.claims)
    for number, metadata in enumerate(pod["metadata"] for pod in case.residents):
        path = pod_path(metadata["namespace"], metadata["name"])
        match case.fates.get(metadata["name"]):
            case "terminating":  # No kubelet ends it.
                await call("DELETE", path, {"gracePeriodSeconds": 600})
            case "finished":
                await call("PATCH", f"{path}/status", {"status": {"phase": "Succeeded"}})
            case "relabelled":
                await call("PATCH", path, {"metadata": {"labels": {"app": "db", "rev": "2"}}})
            case "resized":
                await call("PATCH", f"{path}/status", {"status": _resizing(number)})


def _resizing(number: int) -> Json:
    """The status of a pod whose kubelet has given it other amounts than its spec now names."""
    has = {"resources": {"requests": {"cpu": "3"}}, "allocatedResources": {"memory": "3Gi"}}
    reason = "Infeasible" if number % 2 else "Deferred"
    return {
        "containerStatuses": [{"name": "main"} | has],
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
    }


async def _remove(rig: Rig) -> None:
    for path in (*(f"/api/v1/namespaces/{name}/pods" for name in NAMESPACES), "/api/v1/nodes"):
        await rig.client.call("DELETE", path, _AT_ONCE, timeout_s=120)


def _reports(case: Case) -> Iterator[Record]:
    """What the agents of the GPU nodes would publish."""
    for node in (each for each in case.nodes if GPU_RESOURCE in each["status"]["allocatable"]):
        name = node["metadata"]["name"]
        card, run = Card(index=0, uuid=name, model="T4", memory_mib=100), "differential"
        events = {
            Topic.GPUS: GpuSnapshot(
                node=name, boot_id=run, seq=1, mode="share", slots_per_card=48, cards=(card,)
            ),
            Topic.POD_RESOURCES: PodResourcesSnapshot(node=name, boot_id=run, seq=1, pods=()),
            Topic.HEARTBEATS: Heartbeat(
                node=name, boot_id=run, seq=1, gpus_seq=1, pod_resources_seq=1
            ),
        }
        yield from (Record(t, 0, name.encode(), encode(event), 0) for t, event in events.items())


async def _run(first: int, pairs: int) -> Tally:
    tally, cases = Tally(), (generate(seed, NODES, PROBES) for seed in range(first, sys.maxsize))
    async with cluster(0) as rig, aclosing(rounds(rig, cases)) as played:
        async for each in played:
            if each.compare(tally).pairs.total() + len(tally.differences) >= pairs:
                break
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.differential", description=__doc__)
    add = parser.add_argument
    add("--pairs", type=int, default=20_000, metavar="N", help="of pod and node (default: 20000)")
    add("--first", type=int, default=0, metavar="SEED", help="of the first cluster")
    add("--show", type=int, metavar="SEED", help="print this cluster; s7-p3 is a pod of seed 7")
    options = parser.parse_args()
    if options.show is not None:
        print(json.dumps(generate(options.show, NODES, PROBES)._asdict(), indent=1))
        return 0
    tally = asyncio.run(_run(options.first, options.pairs))
    print(*(f"{tally.pairs[kind]:>7}  {kind}" for kind in KINDS), *tally.differences, sep="\n")
    print(f"They agree on {tally.pairs.total()} pairs, and differ on {len(tally.differences)}.")
    if tally.unexercised:
        print(f"Never exercised: {'; '.join(tally.unexercised)}. Raise --pairs.")
    return int(bool(tally.differences or tally.unexercised))


if __name__ == "__main__":
    sys.exit(main())
