"""Cards that are freed under a backlog, through the real kube-scheduler.

`order` checks that each goes to the pod that is next. `cost` sets the server's CPU for each
against that of an extender that only refuses.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import sys
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

import uvloop

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.beacons import CARDS, card_uuid, node_name
from benchmarks.meters import cpu_seconds
from benchmarks.progress import PODS, Progress, until, watched
from gpubus.scheduler_config import scheduler_config
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from pipeline.kube.objects import Named, Pod
from pipeline.kube.watch import list_of

_PRIORITIES = (0, 0, 0, 10, 1000)
_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"


class _Backlog(NamedTuple):
    cluster: rig.Rig
    pid: int
    holders: list[str]
    url: str

    async def free_one(self) -> None:
        path = f"{PODS}/{self.holders.pop()}"
        await self.cluster.client.call("DELETE", path, {"gracePeriodSeconds": 0})

    async def waiting(self) -> list[Pod]:
        return await list_of(self.cluster.client, PODS, Pod, {"fieldSelector": "spec.nodeName="})

    async def events(self) -> int:
        return len(await list_of(self.cluster.client, "/api/v1/events", Named))

    async def filter_calls(self) -> float:
        text = await rig.get(f"{self.url}/metrics") or ""
        return sum(map(float, re.findall(r'_count\{verb="filter"\} (\S+)', text)))

    async def quiet(self) -> float:
        """Waits until the scheduler has stopped asking. Returns the extender's CPU time."""
        while True:
            before = cpu_seconds(self.pid)
            await asyncio.sleep(3)
            if (after := cpu_seconds(self.pid)) - before < 0.15:
                return after


def _holder(node: str, index: int) -> Json:
    manifest = rig.pod(f"{node}-{index}", 1, None)
    shares: dict[str, tuple[Share, ...]] = {"main": (Share(card_uuid(node, index), index, 1, 100),)}
    assignment = Assignment(version=1, containers=shares).to_json()
    manifest["metadata"]["annotations"] = {ASSIGNMENT_ANNOTATION: assignment}
    manifest["spec"]["nodeName"] = node
    return manifest


@contextlib.asynccontextmanager
async def _backlog(kafka: str | None, nodes: int, pods: list[Json]) -> AsyncIterator[_Backlog]:
    """A full cluster, with all of these pods turned away. Without Kafka, by the yardstick."""
    async with rig.cluster(nodes) as cluster:
        polite = {"preemptionPolicy": "Never"}
        classes = ({"metadata": {"name": f"p{n}"}, "value": n} | polite for n in set(_PRIORITIES))
        await cluster.create(_CLASSES, classes)
        holders = [_holder(node_name(n), i) for n in range(nodes) for i in range(CARDS)]
        names = list(await cluster.create(PODS, holders))
        random.Random(1).shuffle(names)
        await cluster.create(PODS, pods)
        ours = ("gpubus", "serve", rig.ALONE, f"--kafka={kafka}")
        extender, url = cluster.extender(
            *ours if kafka else ("benchmarks.null_extender", "--refuse")
        )

        async def ready() -> bool:
            return (
                await rig.all_alive(url, nodes) if kafka else bool(await rig.get(f"{url}/readyz"))
            )

        with extender:
            await extender.wait_until(ready)
            config = scheduler_config(url, str(cluster.plane.kubeconfig))
            with cluster.plane.scheduler_from("scheduler", config):
                backlog = _Backlog(cluster, extender.pid, names, url)
                async with asyncio.timeout(600):
                    while not all(pod.status.conditions for pod in await backlog.waiting()):
                        await asyncio.sleep(2)
                await backlog.quiet()
                print(f"{len(pods)} pods wait", file=sys.stderr)
                yield backlog


async def order(kafka: str, nodes: int, waiting: int, freed: int) -> Json:
    chance, pods = random.Random(2), [rig.pod(f"w{n}", 1, None) for n in range(waiting)]
    chance.shuffle(pods)
    for pod in pods:
        pod["spec"]["priorityClassName"] = f"p{chance.choice(_PRIORITIES)}"
    async with _backlog(kafka, nodes, pods) as backlog, watched(backlog.cluster.client) as progress:
        line = sorted(
            await backlog.waiting(),
            key=lambda p: (-p.spec.priority, p.metadata.creation_timestamp, p.metadata.name),
        )
        right, started = 0, time.monotonic()
        for expected in line[:freed]:
            before = len(progress.bound)
            await backlog.free_one()
            await until(partial(_grew, progress, before), "the next bind")
            right += expected.metadata.uid in progress.bound
        each_s = (time.monotonic() - started) / freed
    return {
        "waiting": waiting,
        "freed": freed,
        "to_the_next": right,
        "seconds_each": round(each_s, 2),
    }


def _grew(progress: Progress, before: int) -> bool:
    return len(progress.bound) > before


async def cost(kafka: str, nodes: int, waiting: int, freed: int) -> Json:
    report: Json = {"waiting": waiting, "freed": freed}
    for arm, bus in {"gpubus": kafka, "refuses": None}.items():
        pods = [rig.pod(f"w{n}", 1, None) for n in range(waiting)]
        async with _backlog(bus, nodes, pods) as backlog:
            # The scheduler writes each pod's Event once more at its first retry, whoever refuses.
            await backlog.free_one()
            await asyncio.sleep(12)
            await backlog.quiet()
            events, calls = await backlog.events(), await backlog.filter_calls()
            before, started = cpu_seconds(backlog.pid), time.monotonic()
            for _ in range(freed):
                await backlog.free_one()
                await asyncio.sleep(12)  # Beyond the scheduler's longest back-off.
                after = await backlog.quiet()
            await asyncio.sleep((time.monotonic() - started) / freed)
            report[arm] = {
                "cpu_seconds_a_card": round((after - before) / freed, 2),
                "cpu_seconds_at_rest_for_as_long": round(cpu_seconds(backlog.pid) - after, 2),
                "filter_calls_a_card": round((await backlog.filter_calls() - calls) / freed),
                "events_a_card": round((await backlog.events() - events) / freed, 1),
            }
        print(arm, report[arm], file=sys.stderr)
    ours, theirs = (report[arm]["cpu_seconds_a_card"] for arm in ("gpubus", "refuses"))
    a_call = _cpu_a_call(report["gpubus"]) / _cpu_a_call(report["refuses"])
    return report | {"ratio": round(ours / theirs, 2), "ratio_a_call": round(a_call, 2)}


def _cpu_a_call(arm: Json) -> float:
    """A bind makes the scheduler ask about its backlog again, and the yardstick never binds."""
    busy_s: float = arm["cpu_seconds_a_card"] - arm["cpu_seconds_at_rest_for_as_long"]
    return busy_s / int(arm["filter_calls_a_card"])


async def measure(nodes: int, only: str | None, freed: int) -> Json:
    async with rig.kafka() as kafka:
        with rig.beacons(kafka, {node_name(number): [] for number in range(nodes)}):
            runs = {"order": partial(order, kafka, nodes, 300, 100)}
            runs["cost"] = partial(cost, kafka, nodes, 3000, freed)
            return {name: await run() for name, run in runs.items() if only in (None, name)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50)
    parser.add_argument("--only", choices=("order", "cost"))
    parser.add_argument("--freed", type=int, default=3, help="for the cost")
    print(json.dumps(uvloop.run(measure(**vars(parser.parse_args()))), indent=2))
