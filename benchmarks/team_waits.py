"""Waits and lost work of teams that borrow, against fixed caps, on production job traces."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.queue_waits import WIDTH, nodes_for
from benchmarks.waiting import add_options, judge, kept_summary, print_header, print_row, ratio
from consumers.placement.policies import make_policy
from gpubus.inputs.jobs import TraceJob, load_jobs
from gpubus.replay.cluster import Cluster
from gpubus.replay.teams import Manifests, play_teams
from gpubus.replay.timeline import Checkpoints
from gpubus.replay.waits import TraceSummary, summarize
from pipeline.errors import GpubusError
from pipeline.kube.objects import Metadata
from pipeline.quotas import ANY_MODEL, NOS_QUOTA, TEAM, QuotaObject
from pipeline.request import GPU_RESOURCE, PolicyName

_ARMS = {"caps": None, "saved": Checkpoints(1800, 60), "unsaved": None}


def parts_of(jobs: Sequence[TraceJob], gpus: int) -> dict[str, int]:
    """Each team's part of the trace's GPU time, in cards. The largest remainders round up."""
    last, held = jobs[-1].submit_s, Counter[str]()
    for job in jobs:
        held[job.team] += round(job.gpus * min(job.duration_s, last - job.submit_s))
    exact = {team: divmod(gpus * time, held.total()) for team, time in held.items()}
    parts = {team: whole for team, (whole, _) in exact.items()}
    for team in sorted(exact, key=lambda team: -exact[team][1])[: gpus - sum(parts.values())]:
        parts[team] += 1
    return parts


def quotas_of(jobs: Sequence[TraceJob], gpus: int, kind: str, *, fixed: bool) -> Manifests:
    """A fixed cap is at least the team's largest job."""
    found = []
    for team, part in parts_of(jobs, gpus).items():
        largest = round(max(job.gpus for job in jobs if job.team == team))
        amount = max(part, largest) if fixed else part
        if kind == TEAM.kind:
            spec = {"namespaces": [team], "limit" if fixed else "guarantee": {ANY_MODEL: amount}}
            found.append((TEAM, QuotaObject(Metadata(name=team), spec=spec)))
        else:
            spec = {"max" if fixed else "min": {GPU_RESOURCE: amount}}
            found.append((NOS_QUOTA, QuotaObject(Metadata(name="team", namespace=team), spec=spec)))
    return found


def measure(
    jobs: Sequence[TraceJob], percent: int, policy: PolicyName, kind: str, arm: str
) -> TraceSummary:
    nodes = nodes_for(jobs, percent)
    cluster, gpus = Cluster(nodes, make_policy(policy)), WIDTH * len(nodes)
    quotas = quotas_of(jobs, gpus, kind, fixed=arm == "caps")
    return summarize(policy, play_teams(cluster, jobs, quotas, _ARMS[arm]), gpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of folders that each have a jobs.csv")
    parser.add_argument("--only", nargs="+", default=["philly-oct", "itp"], help="those folders")
    parser.add_argument("--arms", nargs="+", default=list(_ARMS), choices=list(_ARMS))
    parser.add_argument("--kind", default=TEAM.kind, choices=(TEAM.kind, NOS_QUOTA.kind))
    parser.add_argument("--days", type=float, help="play only the jobs of the first days")
    add_options(parser, (95, 85))
    args, goals = parser.parse_args(), {}
    waits = ("Mean wait", "p99 within the guarantee", "Longest")
    print_header("Trace", "Load", "Arm", "Allocated", *waits, "Evictions", "Capacity lost")
    for name in args.only:
        jobs = load_jobs(args.traces / name / "jobs.csv")
        if args.days:
            jobs = [job for job in jobs if job.submit_s - jobs[0].submit_s <= args.days * 86400]
        for percent in args.loads:
            means = {}
            for arm in args.arms:
                play = partial(measure, jobs, percent, args.policy, args.kind, arm)
                label = f"teams-{name}-{len(jobs)}-{percent}-{args.policy}-{args.kind}-{arm}"
                found = kept_summary(args.keep, label, play)
                means[arm], owed = found.waits.mean_hours or 0, found.guaranteed_waits
                hours = (means[arm], owed.p99_hours if owed else None, found.waits.longest_hours)
                capacity = found.gpus * (jobs[-1].submit_s - jobs[0].submit_s) / 3600
                lost = found.lost_gpu_hours / (capacity or 1)
                print_row(
                    *(name, f"{percent}%", arm, f"{found.allocated_percent:.1f}%"),
                    *("-" if each is None else f"{each:.2f}" for each in hours),
                    *(found.evictions, f"{lost:.2%}"),
                )
                case = f"{name} {percent}% {arm}"
                goals[f"{case}: jobs that never ran"] = float(found.jobs - found.ended), 0.0
                if arm != "caps":
                    goals[f"{case}: p99 within the guarantee"] = hours[1] or 0, 0.5
                if arm == "unsaved":
                    goals[f"{case}: percent of capacity lost"] = 100 * lost, 4.0
            if {"caps", "saved"} <= means.keys():
                goals[f"{name} {percent}%: mean wait"] = (
                    ratio(means["saved"], means["caps"]),
                    0.1667,
                )
    sys.exit(judge(goals))


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"teams: {error}")
