"""Waits when small jobs may be moved: on job traces, and on openb with departures."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.oldest_first import play_oldest_first
from benchmarks.packing import load
from benchmarks.queue_shares import arrivals, lifetimes
from benchmarks.queue_waits import WIDTH, nodes_for
from benchmarks.waiting import (
    Figures,
    add_options,
    judge,
    kept_summary,
    opted_in,
    print_header,
    print_row,
    ratio,
)
from consumers.placement.policies import make_policy
from consumers.scheduler.eviction.moves import MOVES_AN_HOUR
from gpubus.inputs.jobs import TraceJob, load_jobs
from gpubus.inputs.nodes import NodeSpec
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Checkpoints, Timeline
from gpubus.replay.waits import TraceSummary, summarize
from pipeline.consent import MOVABLE_ANNOTATION
from pipeline.errors import GpubusError

_SMALL_GPUS, _DAY_S = 4, 86_400
_CHECKPOINTS = Checkpoints(every_s=1800, restart_s=60)

Goals = dict[str, tuple[float, float]]


def _play(
    nodes: Sequence[NodeSpec], jobs: Sequence[TraceJob], args: argparse.Namespace
) -> TraceSummary:
    cluster = Cluster(nodes, make_policy(args.policy), moves_per_hour=args.moves_per_hour)
    checkpoints = None if args.no_checkpoints else _CHECKPOINTS
    histories = Timeline(cluster, list(_small_ones_movable(jobs)), checkpoints=checkpoints).play()
    return summarize(args.policy, histories, sum(len(node.gpus) for node in nodes))


def measure(
    name: str, nodes: Sequence[NodeSpec], jobs: Sequence[TraceJob], args: argparse.Namespace
) -> tuple[Figures, float]:
    """With the lost work, in percent of the GPU time that there was while jobs came."""
    label = f"moves-{name}-{len(jobs)}-{args.policy}-{args.moves_per_hour}-{args.no_checkpoints}"
    summary = kept_summary(args.keep, label, partial(_play, nodes, jobs, args))
    hours = (jobs[-1].submit_s - jobs[0].submit_s) / 3600
    lost = 100 * summary.lost_gpu_hours / (summary.gpus * hours)
    print_row(name, Figures.of(summary), summary.evictions, f"{lost:.3f}%")
    return Figures.of(summary), lost


def _small_ones_movable(jobs: Sequence[TraceJob]) -> Iterator[TraceJob]:
    for job in jobs:
        if job.pods == 1 and 0 < job.gpus <= _SMALL_GPUS:
            job = job._replace(template=opted_in(job.template, {MOVABLE_ANNOTATION: "true"}))
        yield job


def on_traces(names: Sequence[str], args: argparse.Namespace) -> Goals:
    rows = []
    for name in names:
        whole = load_jobs(args.traces / name / "jobs.csv")
        jobs = [job for job in whole if job.submit_s - whole[0].submit_s <= args.days * _DAY_S]
        for percent in args.loads:
            nodes = nodes_for(jobs, percent)
            played = play_oldest_first(jobs, len(nodes), WIDTH)
            theirs = Figures.of(summarize("", played, WIDTH * len(nodes)))
            print_row(f"{name}, {percent}%, oldest pod that fits", theirs, 0, "")
            rows.append((theirs, *measure(f"{name}, {percent}%", nodes, jobs, args)))
    return {
        "Mean wait": (geometric_mean(ratio(a.mean, b.mean) for b, a, _ in rows), 0.9),
        "Of big jobs": (geometric_mean(ratio(a.big_mean, b.big_mean) for b, a, _ in rows), 0.7),
        "Lost work, percent": (max(lost for _, _, lost in rows), 0.2),
    }


def on_openb(args: argparse.Namespace) -> Goals:
    folder = args.traces / "openb"
    pods, lives = load(folder, "default"), lifetimes(folder / "openb_pod_list_default.csv")
    pods, runs = pods._replace(nodes=pods.nodes[::10]), []
    for seed in args.seeds:
        jobs = arrivals(pods, lives, args.openb_load, seed)
        runs.append(measure(f"openb, {args.openb_load}%, seed {seed}", pods.nodes, jobs, args)[0])
    return {
        "openb: big pods' mean wait, hours": (fmean(run.big_mean for run in runs), 1),
        "openb: longest wait, hours": (max(run.longest for run in runs), 8),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder with openb, and folders of jobs.csv")
    parser.add_argument("--only", nargs="+", help="the names of some of those folders")
    add_options(parser, (95, 85))
    parser.add_argument("--days", type=float, default=inf, help="only the start of each trace")
    parser.add_argument("--openb-load", type=int, default=92, help="nominal, in percent")
    parser.add_argument("--seeds", nargs="+", type=int, default=(1, 2, 3), help="for openb")
    parser.add_argument("--moves-per-hour", type=int, default=MOVES_AN_HOUR)
    parser.add_argument("--no-checkpoints", action="store_true", help="a moved job starts again")
    args = parser.parse_args()
    found = sorted(path.parent.name for path in args.traces.glob("*/jobs.csv"))
    names, goals = args.only or [*found, "openb"], Goals()
    print("Percent allocated; then the mean wait, that of big jobs and the longest, in hours.\n")
    print_header("Run", "Figures", "Moves", "Lost work")
    if traces := [name for name in names if name != "openb"]:
        goals |= on_traces(traces, args)
    if "openb" in names:
        goals |= on_openb(args)
    sys.exit(judge(goals))


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"moves: {error}")
