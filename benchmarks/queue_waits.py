"""Waits on production job traces, against the oldest pod that fits."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.oldest_first import play_oldest_first
from benchmarks.waiting import Figures, add_options, judge, kept, print_header, print_row, ratio
from consumers.placement.policies import make_policy
from gpubus.inputs.jobs import TraceJob, load_jobs
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Timeline
from gpubus.replay.waits import TraceSummary, summarize
from pipeline.errors import GpubusError, UsageError
from pipeline.request import PolicyName

WIDTH = 8
_KNOWN = {
    ("philly-oct", 85): (1.25, 4.0, 23),
    ("philly-oct", 95): (4.9, 21.8, 61),
    ("venus-sep", 85): (0.44, 1.4, 13),
    ("venus-sep", 95): (3.4, 8.6, 26),
    ("itp", 85): (0.65, 2.2, 19),
    ("itp", 95): (3.5, 11.1, 43),
}
"""The yardstick's mean, big mean and longest wait, as a separate simulator found them."""


def nodes_for(jobs: Sequence[TraceJob], load_percent: int) -> list[NodeSpec]:
    """So many that the jobs would hold this part of the GPUs, if none of them waited."""
    first, last = jobs[0].submit_s, jobs[-1].submit_s
    held = sum(job.gpus * min(job.duration_s, last - job.submit_s) for job in jobs)
    count = round(held / max(1, last - first) / (load_percent / 100) / WIDTH)
    cards = (GpuSpec(model="Tesla V100-SXM2-32GB", memory_mib=32768),) * WIDTH
    return [NodeSpec(name=f"node-{number:04}", gpus=cards) for number in range(max(1, count))]


def as_one_team(jobs: Sequence[TraceJob]) -> list[TraceJob]:
    """The order between teams is for `fair_order` to measure."""
    return [job._replace(team="default") for job in jobs]


def measure(jobs: Sequence[TraceJob], nodes: list[NodeSpec], policy: PolicyName) -> TraceSummary:
    histories = Timeline(Cluster(nodes, make_policy(policy)), jobs).play()
    return summarize(policy, histories, WIDTH * len(nodes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of folders that each have a jobs.csv")
    parser.add_argument("--only", nargs="+", help="the names of some of those folders")
    add_options(parser, (95, 85))
    args = parser.parse_args()
    names = args.only or sorted(path.parent.name for path in args.traces.glob("*/jobs.csv"))
    if not names:
        raise UsageError(f"no folder in {args.traces} has a jobs.csv; name the one above them")
    traces = {name: as_one_team(load_jobs(args.traces / name / "jobs.csv")) for name in names}
    print("Percent allocated; then the mean wait, that of big jobs and the longest, in hours.\n")
    print_header("Trace", "Load", "Nodes", "Oldest pod that fits", "gpubus")
    pairs, errors = [], [0.0]
    for percent in args.loads:
        for name, jobs in traces.items():
            nodes = nodes_for(jobs, percent)
            played = play_oldest_first(jobs, len(nodes), WIDTH)
            theirs = Figures.of(summarize("", played, WIDTH * len(nodes)))
            play = partial(measure, jobs, nodes, args.policy)
            ours = kept(args.keep, f"{name}-{percent}-{args.policy}", play)
            print_row(name, f"{percent}%", len(nodes), theirs, ours)
            pairs.append((ours, theirs))
            known = zip(theirs[1:], _KNOWN.get((name, percent), ()), strict=False)
            errors += [abs(found / wanted - 1) for found, wanted in known]
    goals = {
        "The yardstick's largest error": (max(errors), 0.1),
        "Jobs that never ran": (sum(ours.stuck for ours, _ in pairs), 0),
        "Mean wait": (geometric_mean(ratio(a.mean, b.mean) for a, b in pairs), 1.05),
        "Of big jobs": (geometric_mean(ratio(a.big_mean, b.big_mean) for a, b in pairs), 0.9),
        "Longest wait": (geometric_mean(ratio(a.longest, b.longest) for a, b in pairs), 1.1),
        "Points of allocation lost": (fmean(b.allocated - a.allocated for a, b in pairs), 0.2),
    }
    sys.exit(judge(goals))


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"queue: {error}")
