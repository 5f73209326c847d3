"""Waits on openb, with its shares and with departures, against gpubus without a queue."""

import argparse
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.packing import load
from benchmarks.waiting import Figures, add_options, judge, kept, print_header, print_row, ratio
from consumers.placement.policies import make_policy
from consumers.state.pods import GpuPod
from consumers.state.reader import Reader
from gpubus.inputs.jobs import TraceJob
from gpubus.inputs.trace import trace_rows
from gpubus.replay.cluster import Cluster, Placement
from gpubus.replay.timeline import Timeline
from gpubus.replay.waits import TraceSummary, summarize
from gpubus.replay.workload import Workload
from pipeline.errors import GpubusError
from pipeline.request import PolicyName

_DAY_S = 86_400
_EVERY = 10
_JUDGED_LOAD = 95


class WithoutQueue(Cluster):
    """The same policy, but freed room goes to the oldest pod that fits, and none is held.

    Filter is never called and no step is run, so the service's queue has no say.
    """

    @cached_property
    def _reader(self) -> Reader:
        return self.view.reader()

    def settle(self) -> list[Placement]:
        evaluation, refused = self.scheduler.evaluation, set()
        roomier, new, self._active = self._reader.take_roomier(), self._active, {}
        for pod in list(self.view.unbound.values()) if roomier else ():
            if pod.uid not in new and (shape := (pod.request, pod.host)) not in refused:
                if len(evaluation.fitting(pod, evaluation.rows(sorted(roomier)))):
                    self._place(pod)
                else:
                    refused.add(shape)
        if new:
            self._tend()
        for uid in (*self._parked, *new):
            self._parked.pop(uid, None)
            self._place(self.view.unbound[uid]) if uid in self.view.unbound else self._attempt(uid)
        started, self._started = self._started, []
        return started

    def _place(self, pod: GpuPod) -> None:
        evaluation = self.scheduler.evaluation
        rows = evaluation.fitting(pod, evaluation.rows(list(self.nodes)))
        for node in evaluation.ranked(pod, rows, 1):
            found = self.scheduler.placer.begin_bind(pod, node, now=self.view.now)
            if not isinstance(found, str):
                self._bind(pod.uid, node, found)


def lifetimes(path: Path) -> list[int]:
    """As recorded, up to a day."""
    spans = (row.whole("deletion_time") - row.whole("creation_time") for row in trace_rows(path))
    return [min(_DAY_S, span) for span in spans]


def arrivals(pods: Workload, lives: Sequence[int], load_percent: int, seed: int) -> list[TraceJob]:
    """A day of random pods at random times, after what would be left of the day before."""
    random = np.random.default_rng(seed)
    work = fmean(job.gpus * life for job, life in zip(pods.jobs, lives, strict=True))
    count = random.poisson(2 * _DAY_S * load_percent / 100 * pods.capacity / work)
    times = np.sort(random.integers(-_DAY_S, _DAY_S, count)).tolist()
    jobs = []
    for at_s, drawn in zip(times, random.integers(len(lives), size=count).tolist(), strict=True):
        if (left_s := lives[drawn] + min(0, at_s)) > 0:
            listed, gpus = pods.jobs[drawn]
            jobs.append(TraceJob(listed.name, "default", max(0, at_s), left_s, 1, listed, gpus))
    return jobs


def measure(
    kind: type[Cluster], pods: Workload, jobs: Sequence[TraceJob], policy: PolicyName
) -> TraceSummary:
    histories = Timeline(kind(pods.nodes, make_policy(policy)), jobs).play()
    return summarize(policy, histories, pods.capacity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the folder of the openb CSVs")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 6))
    add_options(parser, (_JUDGED_LOAD, 90, 85))
    args = parser.parse_args()
    pods, lives = load(args.trace, "default"), lifetimes(args.trace / "openb_pod_list_default.csv")
    pods = pods._replace(nodes=pods.nodes[::_EVERY])
    print("Percent allocated; then the mean wait, that of big pods and the longest, in hours.\n")
    print_header("Nominal load", "Seed", "Without a queue", "gpubus")
    goals = {}
    for percent in args.loads:
        rows = []
        for seed in args.seeds:
            jobs = arrivals(pods, lives, percent, seed)
            row = [
                kept(
                    args.keep,
                    f"openb-{percent}-{seed}-{args.policy}-{kind.__name__}",
                    partial(measure, kind, pods, jobs, args.policy),
                )
                for kind in (WithoutQueue, Cluster)
            ]
            print_row(f"{percent}%", seed, *row)
            rows.append(row)
        theirs, ours = (Figures.mean_of(column) for column in zip(*rows, strict=True))
        print_row(f"{percent}%", "Mean", theirs, ours)
        if percent == _JUDGED_LOAD:
            goals = {
                "Mean wait of big pods": (ratio(ours.big_mean, theirs.big_mean), 0.4),
                "Longest wait": (ratio(ours.longest, theirs.longest), 0.35),
                "Points of allocation lost": (theirs.allocated - ours.allocated, 1),
                "More pods that never ran": (ours.stuck - theirs.stuck, 0),
            }
    sys.exit(bool(goals) and judge(goals))


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"queue-shares: {error}")
