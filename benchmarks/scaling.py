"""The scheduler's CPU at two sizes of each kind of backlog, on the fake cluster.

Ten times the shapes, gang members or victims may take at most 15 times the CPU.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from consumers.placement.policies import make_policy
from consumers.scheduler.gate import GATE_OVER
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.replay.cluster import Cluster
from pipeline.request import DEFAULT_POLICY, SCHEDULER_NAME

MOST_GROWTH, MOST_AT_REST = 15, 0.03
_GANG = "pod-group.scheduling.sigs.k8s.io"
_CARD_MIB, _STEP_S, _REST_S = 81920, 0.05, 120

Json = dict[str, Any]
Timings = dict[str, float]


def pod(name: str, *, mib: int = 0, cpu_milli: int = 100, priority: int = 0, gang: int = 0) -> Json:
    """`gang` is the size of the one gang that it belongs to."""
    limits = {"nvidia.com/gpu": "1"} | ({"nvidia.com/gpumem": str(mib)} if mib else {})
    labels = {f"{_GANG}/name": "g", f"{_GANG}/min-available": str(gang)} if gang else {}
    resources = {"limits": limits, "requests": {"cpu": f"{cpu_milli}m"}}
    containers = [{"name": "main", "resources": resources}]
    return {
        "kind": "Pod",
        "metadata": {"name": name, "uid": name, "labels": labels},
        "spec": {"schedulerName": SCHEDULER_NAME, "priority": priority, "containers": containers},
    }


def full_cluster(nodes: int) -> tuple[Cluster, list[str]]:
    """Each of its cards has one pod, whose names come with it."""
    cards = (GpuSpec(model="NVIDIA A100", memory_mib=_CARD_MIB, reserved_mib=0),) * 8
    specs = [NodeSpec(name=f"n{number}", cpu="128", gpus=cards) for number in range(nodes)]
    cluster = Cluster(specs, make_policy(DEFAULT_POLICY), gate_over=GATE_OVER)
    cluster.advance(1_800_000_000)
    names = [f"filler-{number}" for number in range(8 * nodes)]
    for name in names:
        cluster.apply(pod(name))
    assert len(cluster.settle()) == len(names)
    return cluster, names


@contextmanager
def timed(timings: Timings, name: str) -> Iterator[None]:
    gc.collect()
    gc.freeze()  # As the server does once it has its view.
    began = time.process_time()
    yield
    timings[name] = time.process_time() - began


def arrive(cluster: Cluster, pods: list[Json]) -> None:
    for manifest in pods:
        cluster.apply(manifest)
        cluster.advance(cluster.view.now + 0.01)
        assert not cluster.settle()


def drain(cluster: Cluster, running: list[str], count: int) -> None:
    """End one pod at a time, until `count` others have started."""
    while count > 0:
        cluster.end(running.pop(0))
        cluster.advance(cluster.view.now + 0.01)
        running += (started := [each.uid for each in cluster.settle()])
        count -= len(started)


def backlog(make: Callable[[int], Json], quota: Json | None = None) -> Callable[[int], Timings]:
    def run(size: int) -> Timings:
        (cluster, running), timings = full_cluster(50), Timings()
        if quota:
            cluster.apply(quota)
        with timed(timings, "arrive"):
            arrive(cluster, [make(number) for number in range(size)])
        for _ in range(100):  # The first notices and searches are not rest.
            cluster.advance(cluster.view.now + 6)
            cluster.settle()
        with timed(timings, "rest"):
            for _ in range(int(_REST_S / _STEP_S)):
                cluster.advance(cluster.view.now + _STEP_S)
                cluster.scheduler.tend()
                cluster.settle()
        with timed(timings, "drain"):
            drain(cluster, running, size)
        return timings

    return run


def at_once(size: int) -> Timings:
    """A new leader meets a backlog in which no two pods are alike."""
    (cluster, _), timings = full_cluster(50), Timings()
    for number in range(size):
        cluster.apply(pod(f"w{number}", mib=45_000 + number))
    with timed(timings, "first pass"):
        assert not cluster.settle()
    return timings


def preempting_gang(size: int) -> Timings:
    (cluster, _), timings = full_cluster(130), Timings()
    with timed(timings, "arrive and choose victims"):
        arrive(cluster, [pod(f"w{n}", priority=9, gang=size) for n in range(size)])
    assert len(cluster.evicted) == size
    with timed(timings, "start"):
        started = []
        for each in cluster.evicted:
            cluster.end(each.uid)
            cluster.advance(cluster.view.now + 0.01)
            started += cluster.settle()
    assert len(started) == size
    return timings


_QUOTA = {
    "apiVersion": "scheduling.x-k8s.io/v1alpha1",
    "kind": "ElasticQuota",
    "metadata": {"name": "all", "uid": "all"},
    "spec": {"min": {"nvidia.com/gpumem": str(1000 * _CARD_MIB)}},
}
CASES: dict[str, tuple[int, Callable[[int], Timings]]] = {
    "memory": (10_000, backlog(lambda n: pod(f"w{n}", mib=45_000 + n * 7919 % 30_000))),
    "cpu": (10_000, backlog(lambda n: pod(f"w{n}", cpu_milli=100 + n))),
    "quota": (10_000, backlog(lambda n: pod(f"w{n}", mib=45_000 + n), _QUOTA)),
    "at-once": (10_000, at_once),
    "spare-members": (3000, backlog(lambda n: pod(f"w{n}", gang=2))),
    "victims": (900, preempting_gang),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    args, missed = parser.parse_args(), False
    for name in args.cases:
        size, run = int(CASES[name][0] * args.scale), CASES[name][1]
        small, large = run(size // 10), run(size)
        for phase, cpu_s in large.items():
            if phase == "rest":
                missed |= cpu_s / _REST_S > MOST_AT_REST
                print(f"{name}, at rest with {size}: {cpu_s / _REST_S:.1%} of a core")
            else:
                missed |= cpu_s > MOST_GROWTH * small[phase]
                print(
                    f"{name}, {phase}: {small[phase]:.2f} s for {size // 10}, "
                    f"{cpu_s:.2f} s for {size}, {cpu_s / small[phase]:.1f} times",
                    flush=True,
                )
    sys.exit(missed)


if __name__ == "__main__":
    main()
