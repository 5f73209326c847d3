"""The figures of a replay through time."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from consumers.placement.index import Floats
from gpubus.inputs.jobs import TraceJob
from gpubus.replay.timeline import History

BIG_GPUS = 8
_HOUR_S = 3600


class Waits(Struct, kw_only=True):
    """In hours. They are None if there is no such job."""

    jobs: int
    mean_hours: float | None = None
    p99_hours: float | None = None
    longest_hours: float | None = None


class TraceSummary(Struct, kw_only=True):
    policy: str
    jobs: int
    ended: int
    gpus: int
    allocated_percent: float
    waits: Waits
    big_waits: Waits
    team_waits: dict[str, Waits]
    user_waits: dict[str, Waits] = {}
    """Of the jobs that name a user."""
    guaranteed_waits: Waits | None = None
    """Of the jobs that came within their team's guarantee, if any did."""
    evictions: int
    lost_gpu_hours: float
    never_ended: dict[str, int]
    """By the reason for which they still waited."""


def scored(histories: Sequence[History]) -> list[History]:
    """Jobs at time 0 stand for what was running before the trace, unless there are no others."""
    later = [history for history in histories if history.job.submit_s] or histories
    return [history for history in later if history.ended]


def hours_waited(histories: Sequence[History]) -> Floats:
    """All the time in which a job did no work that counts."""
    waits = [each.runs[-1].end_s - each.job.submit_s - each.job.duration_s for each in histories]
    return np.array(waits, np.float64) / _HOUR_S


def waits_of(histories: Sequence[History]) -> Waits:
    if not len(hours := hours_waited(histories)):
        return Waits(jobs=0)
    figures = (hours.mean(), np.percentile(hours, 99), hours.max())
    mean, p99, longest = (round(float(each), 4) for each in figures)
    return Waits(jobs=len(hours), mean_hours=mean, p99_hours=p99, longest_hours=longest)


def _waits_by(histories: Sequence[History], name: Callable[[TraceJob], str]) -> dict[str, Waits]:
    groups: dict[str, list[History]] = {}
    for history in histories:
        groups.setdefault(name(history.job), []).append(history)
    return {each: waits_of(groups[each]) for each in sorted(groups) if each}


def summarize(policy: str, histories: Sequence[History], gpus: int) -> TraceSummary:
    counted = scored(histories)
    runs = [(history.job.gpus, run) for history in histories for run in history.runs]
    first, last = histories[0].job.submit_s, float(histories[-1].job.submit_s)
    if last == first:
        last = max((run.end_s for _, run in runs), default=last)
    used = sum(size * max(0, min(run.kept_s, last - run.working_from_s)) for size, run in runs)
    lost = sum(size * (run.end_s - run.start_s - run.kept_s) for size, run in runs)
    ended = sum(history.ended for history in histories)
    return TraceSummary(
        policy=policy,
        jobs=len(histories),
        ended=ended,
        gpus=gpus,
        allocated_percent=round(100 * used / gpus / (last - first), 2) if used else 0.0,
        waits=waits_of(counted),
        big_waits=waits_of([history for history in counted if history.job.gpus >= BIG_GPUS]),
        team_waits=_waits_by(counted, lambda job: job.team),
        user_waits=_waits_by(counted, lambda job: job.user),
        guaranteed_waits=waits_of(owed) if (owed := [h for h in counted if h.guaranteed]) else None,
        evictions=len(runs) - ended,
        lost_gpu_hours=round(lost / _HOUR_S, 2),
        never_ended=dict(
            Counter(each.reason for each in histories if not each.ended).most_common()
        ),
    )
