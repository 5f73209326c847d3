"""A made-up day of notebooks and batch jobs, with and without reclaim. See docs/benchmarks.md."""

import argparse
import random
import sys
from dataclasses import dataclass, field
from statistics import fmean

import msgspec

from benchmarks.waiting import opted_in, print_header, print_row
from consumers.placement.policies import make_policy
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.cluster import Cluster, Placement
from pipeline.consent import RECLAIM_ANNOTATION
from pipeline.events import CardUsage, UsageSnapshot
from pipeline.kube.objects import Pod
from pipeline.request import DEFAULT_POLICY, GPU_RESOURCE

NODES, WIDTH, NOTEBOOKS, JOBS = 8, 4, 20, 300
_STEP_S, _MINUTE_S, _HOUR_S, _DAY_S = 30, 60, 3600, 24 * 3600
_CONTAINER = {"name": "main", "resources": {"limits": {GPU_RESOURCE: "1"}}}
_POD = msgspec.convert({"metadata": {}, "spec": {"containers": [_CONTAINER]}}, Pod)
_ONE_CARD = ListedPod("", _POD, ())


@dataclass(eq=False)
class Work:
    comes_s: float
    left_s: float = 0
    """Of a batch job."""
    bursts: list[tuple[float, float]] = field(default_factory=list)
    """When a notebook's user wants the card."""
    uid: str = ""
    place: Placement | None = None
    restarted: bool = False
    waited_s: float = 0

    def wants_card(self, now: float) -> bool:
        return self.left_s > 0 or any(start <= now < end for start, end in self.bursts)


def make_day(seed: int) -> list[Work]:
    chance, day = random.Random(seed), []
    for _ in range(NOTEBOOKS):
        notebook = Work(at := chance.uniform(0, 2) * _HOUR_S)
        while at < notebook.comes_s + 8 * _HOUR_S:
            notebook.bursts.append((at, at := at + chance.uniform(5, 25) * _MINUTE_S))
            at += chance.expovariate(1 / (45 * _MINUTE_S))
        day.append(notebook)
    times = ((chance.uniform(0, _DAY_S), chance.uniform(1, 3) * _HOUR_S) for _ in range(JOBS))
    return day + [Work(*each) for each in times]


class Day:
    """A user who comes back to a notebook that waits deletes its pod, and so gets a fresh one."""

    def __init__(self, seed: int, idle_for: str) -> None:
        cards = (GpuSpec(model="A100", memory_mib=40960, reserved_mib=0),) * WIDTH
        nodes = [NodeSpec(name=f"n{number}", gpus=cards) for number in range(NODES)]
        self.cluster = Cluster(nodes, make_policy(DEFAULT_POLICY))
        self.works, self._count = make_day(seed), 0
        self._notebook = opted_in(_ONE_CARD, {RECLAIM_ANNOTATION: idle_for})
        self.busy_s = self.evictions = self.of_busy_pods = self.in_vain = 0

    def play(self) -> None:
        for now in range(_STEP_S, _DAY_S, _STEP_S):
            self.cluster.advance(now)
            for work in self.works:
                if not work.uid and work.comes_s <= now:
                    self._submit(work)
                elif work.restarted and not work.place and work.wants_card(now):
                    self.cluster.end(work.uid)
                    self._submit(work)
            self._sample(now)
            self._settle()
            self._work(now)

    def _submit(self, work: Work, *, restarted: bool = False) -> None:
        self._count += 1
        template = self._notebook if work.bursts else _ONE_CARD
        [work.uid] = self.cluster.submit(f"{self._count:06}", "default", template)
        work.place, work.restarted = None, restarted

    def _settle(self) -> None:
        for placement in self.cluster.settle():
            next(work for work in self.works if work.uid == placement.uid).place = placement
        evicted, self.cluster.evicted = self.cluster.evicted, []
        for each in evicted:
            self._evict(each.uid)
        if evicted:
            self._settle()

    def _work(self, now: int) -> None:
        busy = set()
        for work in (work for work in self.works if work.uid and work.wants_card(now)):
            if work.place is None:
                work.waited_s += _STEP_S
                continue
            busy.add((work.place.node, *work.place.cards))
            work.left_s -= _STEP_S
            if not work.bursts and work.left_s <= 0:
                self.cluster.remove(work.place)
        self.busy_s += _STEP_S * len(busy)

    def _sample(self, now: int) -> None:
        view = self.cluster.view
        places = (work.place for work in self.works if work.wants_card(now))
        busy = {(place.node, *place.cards) for place in places if place}
        for name in view.names():
            cards = tuple(
                CardUsage(uuid=card.uuid, utilization_percent=90 * ((name, card.index) in busy))
                for card in view.cards(name)
            )
            sample = UsageSnapshot(node=name, boot_id="day", seq=now, cards=cards)
            view.use.heard(sample, now, now=now)

    def _evict(self, uid: str) -> None:
        work = next(work for work in self.works if work.uid == uid)
        now = self.cluster.view.now
        assert work.place is not None
        self.evictions += 1
        self.of_busy_pods += work.wants_card(now)
        self.in_vain += not any(w.uid and not (w.place or w.restarted) for w in self.works)
        self.cluster.remove(work.place)
        self._submit(work, restarted=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--idle-for", nargs="+", default=["never", "60m", "30m"])
    args = parser.parse_args()
    print_header(
        "Reclaim after",
        "Busy GPU-hours",
        "Batch job's wait, h",
        "Notebook user's wait, h",
        "Evictions",
        "Of busy pods",
        "While nothing waited",
    )
    wrong = 0
    for idle_for in args.idle_for:
        day = Day(args.seed, idle_for)
        day.play()
        kinds = (day.works[NOTEBOOKS:], day.works[:NOTEBOOKS])
        waits = (f"{fmean(work.waited_s for work in kind) / _HOUR_S:.2f}" for kind in kinds)
        counts = (day.evictions, day.of_busy_pods, day.in_vain)
        print_row(idle_for, round(day.busy_s / _HOUR_S), *waits, *counts)
        wrong += day.of_busy_pods + day.in_vain
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
