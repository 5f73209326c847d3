"""What a freed card costs under a backlog that came through the webhook.

In `full` the pods come to a full cluster. In `burst` the largest backlog comes at once to one that
still has room. `order` checks that each card goes to the pod that is next.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import re
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks import rig
from benchmarks.arms import compared, medians, parse, ratios, scheduling, serving, tell
from benchmarks.audit import Json
from benchmarks.beacons import CARDS
from benchmarks.meters import Meter, quiet
from benchmarks.progress import PODS, Progress, until, watched
from gpubus.local.process import Child
from pipeline.kube.objects import Pod
from pipeline.kube.watch import list_of

_PRIORITIES = (0, 0, 0, 10, 1000)
_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
_ORDER_NODES, _ORDER_WAITING, _ORDER_FREED = 50, 300, 100
_ROOMY_PART = 1 / 40
"""Of the nodes, which are empty before a burst."""
_LONGEST_IDLE_S = 5


class _Backlog(NamedTuple):
    cluster: rig.Rig
    children: list[Child]
    url: str
    progress: Progress
    holders: list[str]

    async def grow(self, pods: Sequence[Json], waiting: int) -> Json:
        """Creates these, until so many wait and all is quiet."""
        meter = Meter(self.children)
        await self.cluster.create(PODS, map(rig.submitted, pods))
        async with asyncio.timeout(600):
            while True:
                await quiet(self.children)
                used = meter.ms(per=len(pods))
                metrics = await rig.get(f"{self.url}/metrics") or ""
                if re.search(rf"^gpubus_waiting_pods {waiting}\.0$", metrics, re.M):
                    break
        gated = sum(bool(pod.spec.scheduling_gates) for pod in await self.waiting())
        await quiet(self.children)
        return {"gated": gated, "arrival_cpu_ms_per_pod": used}

    async def waiting(self) -> list[Pod]:
        return await list_of(self.cluster.client, PODS, Pod, {"fieldSelector": "spec.nodeName="})

    async def free_one(self) -> float:
        """Returns the seconds until a pod is bound."""
        before, started = len(self.progress.bound), time.monotonic()
        await self.cluster.client.call("DELETE", f"{PODS}/{self.holders.pop()}", rig.AT_ONCE)
        await until(lambda: len(self.progress.bound) > before, "the next bind")
        return self.progress.last_bind - started

    async def cost(self) -> Json:
        """Of one freed card until all is quiet, and of idling for as long."""
        meter = Meter(self.children)
        waited_s = await self.free_one()
        await quiet(self.children)
        used, seconds = meter.ms(), time.monotonic() - meter.started
        meter = Meter(self.children)
        await asyncio.sleep(idle_s := min(seconds, _LONGEST_IDLE_S))
        idle = {name: ms * seconds / idle_s for name, ms in meter.ms().items()}
        return {
            "freed_to_bound_s": waited_s,
            "freed_to_quiet_s": seconds,
            "cpu_ms": used,
            "idle_cpu_ms": idle,
            "cpu_ms_above_idle": used["all"] - idle["all"],
        }


@contextlib.asynccontextmanager
async def _backlog(
    python: Path, kafka: str, nodes: int, freed: int, empty: int = 0
) -> AsyncIterator[_Backlog]:
    """A cluster that is full but for `empty` nodes. Only the pods to be freed are small."""
    small = math.ceil(freed / CARDS)
    async with rig.cluster(nodes) as cluster:
        names = sorted(await cluster.create(PODS, rig.holders(range(small), 1)))
        await cluster.create(PODS, rig.holders(range(small, nodes - empty), CARDS))
        async with (
            serving(cluster, python, kafka, nodes) as server,
            watched(cluster.client) as progress,
            scheduling(cluster, server.config, server.child) as children,
        ):
            yield _Backlog(cluster, children, server.url, progress, names)


async def costs(
    what: str, python: Path, kafka: str, nodes: int, sizes: Sequence[int], freed: int, empty: int
) -> dict[int, Json]:
    """By the size of the backlog, which grows on one cluster."""
    found, created, bound = {}, 0, empty * CARDS
    async with _backlog(python, kafka, nodes, freed * len(sizes), empty) as backlog:
        for size in sizes:
            pods = [rig.pod(f"w{number}", 1, None) for number in range(created, bound + size)]
            arrival = tell(f"{what}, {size} wait", await backlog.grow(pods, size))
            runs = [tell(f"{what}, {size} wait", await backlog.cost()) for _ in range(freed)]
            slowest = {"slowest_bind_s": max(run["freed_to_bound_s"] for run in runs)}
            found[size] = medians(runs) | medians([slowest | arrival])
            created, bound = bound + size, bound + freed
    return found


async def order(python: Path, kafka: str) -> Json:
    chance, pods = random.Random(2), [rig.pod(f"w{n}", 1, None) for n in range(_ORDER_WAITING)]
    chance.shuffle(pods)
    for pod in pods:
        pod["spec"]["priorityClassName"] = f"p{chance.choice(_PRIORITIES)}"
    async with _backlog(python, kafka, _ORDER_NODES, _ORDER_FREED) as backlog:
        polite = {"preemptionPolicy": "Never"}
        classes = ({"metadata": {"name": f"p{n}"}, "value": n} | polite for n in set(_PRIORITIES))
        await backlog.cluster.create(_CLASSES, classes)
        await quiet(backlog.children)
        await backlog.grow(pods, len(pods))
        line = sorted(
            await backlog.waiting(),
            key=lambda p: (-p.spec.priority, p.metadata.creation_timestamp, p.metadata.name),
        )
        right = 0
        for expected in line[:_ORDER_FREED]:
            await backlog.free_one()
            right += expected.metadata.uid in backlog.progress.bound
    return {"waiting": len(pods), "freed": _ORDER_FREED, "to_the_next": right}


async def measure(
    arms: dict[str, Path], cases: Sequence[str], nodes: int, waiting: Sequence[int], freed: int
) -> Json:
    report: Json = {}
    least, *_, most = sorted([*waiting, max(waiting)])
    roomy = math.ceil(nodes * _ROOMY_PART)
    shapes = {"full": (sorted(set(waiting)), freed, 0), "burst": ([most], freed, roomy)}
    if chosen := [case for case in shapes if case in cases]:
        async with rig.bus(nodes) as kafka:
            for case in chosen:
                found = {
                    arm: await costs(f"{arm}, {case}", python, kafka, nodes, *shapes[case])
                    for arm, python in arms.items()
                }
                for size in shapes[case][0]:
                    report[f"{case}, {size} wait"] = compared({a: found[a][size] for a in arms})
                if case == "full" and least < most:
                    growth = {arm: ratios(found[arm][most], found[arm][least]) for arm in arms}
                    report[f"{case}, {most} / {least}"] = growth
    if "order" in cases:
        async with rig.bus(_ORDER_NODES) as kafka:
            report["order"] = {arm: await order(python, kafka) for arm, python in arms.items()}
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add, every = parser.add_argument, ("full", "burst", "order")
    add("--cases", nargs="+", choices=every, default=every)
    add("--nodes", type=int, default=1000, help=f"`order` always has {_ORDER_NODES}")
    add("--waiting", type=int, nargs="+", default=(1000, 3000))
    add("--freed", type=int, default=3, help="figures are medians of so many cards")
    print(json.dumps(uvloop.run(measure(**vars(parse(parser)))), indent=2))
