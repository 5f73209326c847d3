"""How well start times are foretold on production job traces, against a team's last ten waits."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from math import inf
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.queue_waits import WIDTH, nodes_for
from benchmarks.waiting import add_options, judge, print_header, print_row
from consumers.explain.starts import estimate
from consumers.explain.starts.scene import Kind, Party, Room, Scene, Seat, Task, Work
from consumers.placement.policies import make_policy
from consumers.placement.trial import finish
from consumers.scheduler.order import RESERVE_AFTER_S
from consumers.state.past_runs import LONG_WAIT_S
from consumers.state.recent import HALF_LIFE_S, RECALLED_S
from gpubus.inputs.jobs import load_jobs
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import History, Timeline
from pipeline.errors import GpubusError
from pipeline.quotas import CARD
from pipeline.request import PolicyName

ASKED_AFTER_S = 600
_LAST_WAITS = 10


class Played(NamedTuple):
    team: str
    submit_s: float
    start_s: float
    end_s: float
    cards: int
    """Of each pod."""
    nodes: list[int]


class Month:
    """What a replay did, from which the scene of any moment follows."""

    def __init__(self, nodes: int, jobs: Sequence[Played]) -> None:
        self.nodes, self.jobs = nodes, jobs
        self.submits, self.starts, self.ends = np.array([job[1:4] for job in jobs]).T
        _, self._teams = np.unique([job.team for job in jobs], return_inverse=True)
        self._cards = np.array([job.cards * len(job.nodes) * CARD for job in jobs])
        self._likes: dict[object, tuple[Kind, Work]] = {}

    def scene(self, now: float) -> Scene:
        """It has nothing that a server would not have known then, as a test shows."""
        starts, ends = self.starts - now, self.ends - now
        running, waiting, ended = list[Task](), dict[str, Task](), list[Task]()
        for at in np.flatnonzero((self.submits <= now) & (ends >= -RECALLED_S)).tolist():
            job, like = self.jobs[at], self._like(at)
            waited_s = job.start_s - job.submit_s
            waited_s *= waited_s > LONG_WAIT_S
            if job.start_s > now:
                waiting[str(at)] = Task(*like, job.submit_s - now)
            elif job.end_s > now:
                seats = [Seat(node, job.cards, since_s=job.start_s - now) for node in job.nodes]
                running.append(Task(*like, job.start_s - now, inf, seats, waited_s))
            else:
                ended.append(Task(*like, job.start_s - now, job.end_s - job.start_s, (), waited_s))
        first, last = (np.exp2(np.minimum(0, each) / HALF_LIFE_S) for each in (starts, ends))
        # Each team is one person.
        uses = np.bincount(self._teams, self._cards * (last - first)).repeat(2).tolist()
        nodes = [Room(WIDTH)] * self.nodes
        return Scene(nodes, uses, [], running, waiting, ended, RECALLED_S, RESERVE_AFTER_S)

    def last_waits(self, at: int, now: float) -> float:
        """The mean wait of the last ten jobs of this one's team that had started."""
        own = np.flatnonzero((self._teams == self._teams[at]) & (self.starts <= now))
        last = own[np.argsort(self.starts[own], kind="stable")[-_LAST_WAITS:]]
        return float((self.starts - self.submits)[last].mean()) if len(last) else 0.0

    def _like(self, at: int) -> tuple[Kind, Work]:
        job = self.jobs[at]
        if (key := (job.team, job.cards, len(job.nodes))) not in self._likes:
            user = 2 * int(self._teams[at])
            work = Work(Party((user, user + 1)), len(job.nodes), job.cards, CARD)
            self._likes[key] = Kind(job.team, int(self._cards[at])), work
        return self._likes[key]


def played(history: History) -> Played:
    job, (run,) = history.job, history.runs
    nodes = [int(each.node.rpartition("-")[2]) for each in run.placements]
    return Played(job.team, job.submit_s, run.start_s, run.end_s, round(job.gpus / job.pods), nodes)


def replay(path: Path, percent: int, policy: PolicyName, kept: Path | None) -> Month:
    if kept and kept.exists():
        return Month(*msgspec.json.decode(kept.read_bytes(), type=tuple[int, list[Played]]))
    nodes = nodes_for(jobs := load_jobs(path), percent)
    histories = Timeline(Cluster(nodes, make_policy(policy)), jobs).play()
    found = len(nodes), [played(each) for each in histories]
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(msgspec.json.encode(found))
    return Month(*found)


class Outcome(NamedTuple):
    held: bool | None
    """Whether the range held. None if the answer was unknown."""
    open_ended: bool
    error_s: float
    """An unknown answer has the yardstick's."""
    yardstick_s: float


def ask(month: Month, at: int) -> Outcome:
    now = month.submits[at] + ASKED_AFTER_S
    real_s = month.starts[at] - now
    theirs_s = abs(max(0, month.last_waits(at, now) - ASKED_AFTER_S) - real_s)
    start = finish(estimate(month.scene(now), {str(at)})).get(str(at))
    if start is None:
        return Outcome(None, False, theirs_s, theirs_s)
    in_time = start.latest_seconds is None or real_s <= start.latest_seconds
    held = bool(start.earliest_seconds <= real_s and in_time)
    return Outcome(held, start.latest_seconds is None, abs(start.likely_seconds - real_s), theirs_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of folders that each have a jobs.csv")
    parser.add_argument("--only", nargs="+", default=["philly-oct", "itp", "venus-sep"])
    parser.add_argument("--jobs", type=int, default=300, help="so many are drawn from each trace")
    parser.add_argument("--second-half", action="store_true", help="of the jobs that waited")
    add_options(parser, (85,))
    args, goals = parser.parse_args(), {}
    answers = ("Unknown", "No latest time", "Range held")
    errors = ("Mean error", "The yardstick's", "Ratio", "Ratio of the median errors")
    print_header("Trace", "Load", "Jobs that waited", "Asked", *answers, *errors)
    for name, percent in ((name, percent) for name in args.only for percent in args.loads):
        kept = args.keep and args.keep / f"starts-{name}-{percent}-{args.policy}.json"
        month = replay(args.traces / name / "jobs.csv", percent, args.policy, kept)
        # Jobs at time 0 stand for what was running before the trace.
        late = np.flatnonzero((month.starts > month.submits + ASKED_AFTER_S) & (month.submits > 0))
        late = np.array_split(late, 2)[1] if args.second_half else late
        drawn = np.random.default_rng(0).permutation(late)[: args.jobs].tolist()
        if not drawn:
            sys.exit(f"starts: no job of {name} waits for ten minutes at {percent}%; raise --loads")
        helds, opens, ours, theirs = zip(*map(partial(ask, month), drawn), strict=True)
        held = helds.count(True) / max(1, len(helds) - helds.count(None))
        print_row(
            *(name, f"{percent}%", len(late), len(drawn)),
            *(f"{helds.count(None) / len(helds):.1%}", f"{fmean(opens):.1%}", f"{held:.1%}"),
            *(f"{fmean(each) / 3600:.2f} h" for each in (ours, theirs)),
            *(f"{middle(ours) / max(1, middle(theirs)):.2f}" for middle in (fmean, median)),
        )
        goals[f"{name} {percent}%: points between 80% and what held"] = abs(100 * held - 80), 10.0
        goals[f"{name} {percent}%: ratio of the errors"] = fmean(ours) / max(1, fmean(theirs)), 0.5
    sys.exit(judge(goals))


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"starts: {error}")
