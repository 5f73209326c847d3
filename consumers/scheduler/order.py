"""Who goes next. docs/queue.md gives the rules, and docs/benchmarks.md what they achieve."""

import heapq
from collections.abc import Callable, Iterable
from enum import IntEnum
from math import inf

from consumers.scheduler.queue import Job, Line

RESERVE_AFTER_S = 12 * 3600.0
PROMOTE_AFTER_S = 600.0
RESUME_WITHIN_S = 1800.0
"""A running gang's replacement keeps its standing for so long."""
_PROMOTED = 8
_BIG = 8
"""In cards."""


class Standing(IntEnum):
    """Within one priority."""

    RESUMING = 0
    OVERDUE = 1
    PROMOTED = 2
    PLAIN = 3


class Tier(IntEnum):
    """It counts before priority."""

    FINISHING = 0
    """A gang that was left partial."""
    GUARANTEED = 1
    OTHER = 2


Key = tuple[Tier, int, Standing, tuple[bool, int], tuple[float, str, str]]


def last_of(priority: int) -> Key:
    """Behind every job of this priority that holds room."""
    return Tier.OTHER, -priority, Standing.PLAIN, (True, 0), (-inf, "", "")


class Order:
    """The order at one moment. Within a line it is always by age."""

    def __init__(
        self,
        lines: Iterable[Line],
        wall_s: float,
        reserve_after_s: float,
        possible: Callable[[Line], bool],
        guaranteed: Callable[[Job], bool] | None = None,
    ) -> None:
        self._guaranteed = guaranteed
        self._overdue_before = wall_s - reserve_after_s
        self._resumes_after = wall_s - RESUME_WITHIN_S
        aged: dict[int, list[Job]] = {}
        for line in lines:
            first = line.jobs[0]
            if first.cards > 1 and first.since_s <= wall_s - PROMOTE_AFTER_S and possible(line):
                aged.setdefault(first.priority, []).extend(
                    job for job in line.jobs[:_PROMOTED] if job.since_s <= wall_s - PROMOTE_AFTER_S
                )
        self._promoted = {
            job.name
            for jobs in aged.values()
            for job in heapq.nsmallest(_PROMOTED, jobs, key=lambda job: (job.cards < _BIG, job.age))
        }

    def promoted(self, job: Job) -> bool:
        return job.name in self._promoted

    def standing(self, job: Job) -> Standing:
        if job.resumes and job.since_s > self._resumes_after:
            return Standing.RESUMING
        if job.since_s <= self._overdue_before:
            return Standing.OVERDUE
        return Standing.PROMOTED if job.name in self._promoted else Standing.PLAIN

    def key(self, job: Job) -> Key:
        """The lowest goes first. A gang that was left partial is finished before all else."""
        standing = self.standing(job)
        small = standing is Standing.PROMOTED and job.cards < _BIG
        cards = job.cards if standing >= Standing.PROMOTED else 0
        tier = Tier.OTHER if job.planned is None else Tier.FINISHING
        if self._guaranteed and job.planned is None and self._guaranteed(job):
            tier = Tier.GUARANTEED
        return tier, -job.priority, standing, (small, cards), job.age
