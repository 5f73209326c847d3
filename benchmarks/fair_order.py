"""Waits on production traces with no quota at all, against those of another checkout."""

import argparse
import heapq
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from benchmarks.arms import AGAINST, OURS, parse
from benchmarks.waiting import judge, print_header, print_row, ratio
from gpubus.inputs.jobs import TraceJob, load_jobs
from gpubus.replay.waits import BIG_GPUS

_PLAYER = Path(__file__).with_name("fair_play.py")
_MOST = {"modest": 0.2, "median_team": 0.4, "mean": 0.7, "big": 1.15, "longest": 2.5}
_TIMEOUT_S = 3600


class Waits(NamedTuple):
    """Means in hours, but for the longest."""

    modest: float
    median_team: float
    mean: float
    big: float
    longest: float
    allocated: float

    def __str__(self) -> str:
        return ", ".join(f"{figure:.2f}" for figure in self)


def modest(jobs: Sequence[TraceJob], ends: Sequence[float], gpus: int) -> Iterator[bool]:
    """Whether each job, with its team's unfinished work, fitted an equal part when it came."""
    part, asked = gpus / len({job.team for job in jobs}), Counter[str]()
    unfinished: list[tuple[float, str, int]] = []
    for job, end_s in zip(jobs, ends, strict=True):
        while unfinished and unfinished[0][0] <= job.submit_s:
            _, team, cards = heapq.heappop(unfinished)
            asked[team] -= cards
        asked[job.team] += round(job.gpus)
        heapq.heappush(unfinished, (end_s, job.team, round(job.gpus)))
        yield asked[job.team] <= part


def measure(python: Path, path: Path, percent: int, kept: Path | None) -> Waits:
    if kept and kept.exists():
        text = kept.read_text()
    else:
        command = [str(python), str(_PLAYER), str(path.resolve()), str(percent)]
        home = python.parents[2]
        text = subprocess.check_output(
            command,
            text=True,
            timeout=_TIMEOUT_S,
            env={"PYTHONPATH": str(home), "PYTHONSAFEPATH": "1"},
        )
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(text)
    jobs, played = load_jobs(path), json.loads(text)
    if None in (ends := played["ends"]):
        sys.exit(f"{ends.count(None)} job(s) of {path} never ran")
    rows = zip(jobs, ends, modest(jobs, ends, played["gpus"]), strict=True)
    # Jobs at time 0 stand for what was running before the trace.
    waits = [(j, (end - j.submit_s - j.duration_s) / 3600, m) for j, end, m in rows if j.submit_s]
    teams: dict[str, list[float]] = {}
    for job, hours, _ in waits:
        teams.setdefault(job.team, []).append(hours)
    return Waits(
        modest=fmean(hours for _, hours, is_modest in waits if is_modest),
        median_team=median(map(fmean, teams.values())),
        mean=fmean(hours for _, hours, _ in waits),
        big=fmean(hours for job, hours, _ in waits if job.gpus >= BIG_GPUS),
        longest=max(hours for _, hours, _ in waits),
        allocated=played["allocated"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of folders that each have a jobs.csv")
    parser.add_argument("--only", nargs="+", default=["philly-oct", "itp"], help="those folders")
    parser.add_argument("--loads", nargs="+", type=int, default=(95, 85), help="in percent")
    parser.add_argument("--keep", type=Path, help="a folder for results; those in it are reused")
    args, pairs = parse(parser), []
    print(f"A cell has: {', '.join(Waits._fields)}.\n")
    print_header("Trace", "Load", *args.arms)
    for name in args.only:
        for percent in args.loads:
            found = {}
            for arm, python in args.arms.items():
                kept = args.keep and args.keep / f"fair-{name}-{percent}-{arm}.json"
                found[arm] = measure(python, args.traces / name / "jobs.csv", percent, kept)
            print_row(name, f"{percent}%", *found.values())
            pairs += [(found[OURS], found[AGAINST])] if len(found) == 2 else []
    if pairs:
        goals = {
            name: (
                geometric_mean(ratio(getattr(a, name), getattr(b, name)) for a, b in pairs),
                most,
            )
            for name, most in _MOST.items()
        }
        goals["points of allocation lost"] = fmean(b.allocated - a.allocated for a, b in pairs), 0.3
        sys.exit(judge(goals))


if __name__ == "__main__":
    main()
