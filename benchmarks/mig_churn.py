"""Compute slices in use under churn: gpubus, first-fit starts, and the best fixed layouts.

Pods of five profiles arrive on H100s, live for a random time, and are dropped if they do not fit.
Every arm meets the same pods.
"""

import argparse
import heapq
import json
import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import msgspec

from consumers.placement.policies import make_policy
from gpubus.inputs.mig_tables import H100
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.cluster import Cluster
from pipeline.kube.objects import Pod
from pipeline.manifests import MIG_PREFIX
from pipeline.mig import MigProfile, MigSlot, open_starts
from pipeline.request import DEFAULT_POLICY
from tests.support.layouts import full_layouts

PROFILES = tuple(p for p in H100 if p.plain and p.name != "1g.20gb")
MIXES: dict[str, list[tuple[float, ...]]] = {
    "mostly small": [(8, 4, 2, 1, 0.5)],
    "even": [(1, 1, 1, 1, 1)],
    "shifting": [(8, 4, 2, 1, 0.5), (1, 1, 4, 4, 1), (1, 6, 1, 1, 2)],
}
SLICES, CARDS_A_NODE = 7, 4

Release = Callable[[], object]
Place = Callable[[MigProfile], Release | None]


class Job(NamedTuple):
    at: float
    ends: float
    profile: MigProfile


def stream(mixes: Sequence[Sequence[float]], cards: int, lifetimes: int, seed: int) -> list[Job]:
    """Demand is 100% of the slices. Time is in mean lifetimes, and the mix turns every ten."""
    draw, jobs, now = random.Random(seed), [], 0.0
    while now < lifetimes:
        weights = mixes[int(now // 10) % len(mixes)]
        size = statistics.fmean([p.compute_slices for p in PROFILES], weights)
        now += draw.expovariate(cards * SLICES / size)
        ends = min(now + draw.expovariate(1), max(now, lifetimes))
        jobs.append(Job(now, ends, draw.choices(PROFILES, weights)[0]))
    return jobs


def slice_time(jobs: Sequence[Job], place: Place) -> float:
    running: list[tuple[float, int, Release]] = []
    total = 0.0
    for number, job in enumerate(jobs):
        while running and running[0][0] <= job.at:
            heapq.heappop(running)[2]()
        if release := place(job.profile):
            heapq.heappush(running, (job.ends, number, release))
            total += (job.ends - job.at) * job.profile.compute_slices
    return total


def gpubus(cards: int) -> Place:
    gpus = (GpuSpec(model="H100", memory_mib=81559, reserved_mib=480, mig=True),) * CARDS_A_NODE
    specs = [NodeSpec(name=f"n{number}", gpus=gpus) for number in range(cards // CARDS_A_NODE)]
    cluster = Cluster(specs, make_policy(DEFAULT_POLICY))

    def place(profile: MigProfile) -> Release | None:
        container = {"name": "main", "resources": {"limits": {MIG_PREFIX + profile.name: 1}}}
        pod = msgspec.convert({"metadata": {}, "spec": {"containers": [container]}}, Pod)
        placement = cluster.place(ListedPod(profile.name, pod))
        return (lambda: cluster.remove(placement)) if placement.node else None

    return place


def first_fit(cards: int) -> Place:
    """On demand too, but at the lowest open start of the first card that has one."""
    layouts: list[set[MigSlot]] = [set() for _ in range(cards)]

    def place(profile: MigProfile) -> Release | None:
        layout = next((each for each in layouts if open_starts(H100, each, profile)), None)
        if layout is None:
            return None
        slot = MigSlot(profile.name, open_starts(H100, layout, profile)[0])
        layout.add(slot)
        return lambda: layout.remove(slot)

    return place


def pool(size: int) -> Place:
    idle = [None] * size

    def place(_: MigProfile) -> Release | None:
        if not idle:
            return None
        idle.pop()
        return lambda: idle.append(None)

    return place


def best_fixed(jobs: Sequence[Job], cards: int) -> tuple[float, float]:
    """With hindsight: one layout for all cards, and a layout for each, by local search."""
    names = ({*Counter(slot.profile for slot in each).items()} for each in full_layouts(PROFILES))
    layouts = [Counter(dict(counts)) for counts in sorted({tuple(sorted(n)) for n in names})]

    @cache
    def served(name: str, instances: int) -> float:
        return slice_time([job for job in jobs if job.profile.name == name], pool(instances))

    def value(chosen: Sequence[Counter[str]]) -> float:
        return sum(served(name, count) for name, count in sum(chosen, Counter[str]()).items())

    chosen = max(([layout] * cards for layout in layouts), key=value)
    uniform = value(chosen)
    while True:
        moves = ([*chosen[:i], new, *chosen[i + 1 :]] for i in range(cards) for new in layouts)
        if value(better := max(moves, key=value)) <= value(chosen) + 1e-9:
            return uniform, value(chosen)
        chosen = better


def measure(cards: int, lifetimes: int, seeds: int) -> dict[str, dict[str, float]]:
    report = {}
    for name, mixes in MIXES.items():
        runs = []
        for seed in range(seeds):
            jobs = stream(mixes, cards, lifetimes, seed)
            on_demand = (slice_time(jobs, arm(cards)) for arm in (gpubus, first_fit))
            runs.append((*on_demand, *best_fixed(jobs, cards)))
        arms = ("gpubus", "first-fit", "one fixed layout", "a fixed layout for each card")
        capacity = cards * SLICES * lifetimes
        report[name] = {
            arm: round(100 * statistics.fmean(totals) / capacity, 1)
            for arm, totals in zip(arms, zip(*runs, strict=True), strict=True)
        }
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, default=16)
    parser.add_argument("--lifetimes", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=5)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
