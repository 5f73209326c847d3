"""Who goes next. docs/queue.md gives the rules, and docs/benchmarks.md what they achieve."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, filterfalse, islice, takewhile, tee
from math import inf

from consumers.scheduler.lines import Band, Job, Line, Lines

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
        lines: Lines,
        wall_s: float,
        reserve_after_s: float,
        able: Callable[[Line], bool],
        guaranteed: Callable[[Job], bool],
        may_be_owed: Callable[[Band], bool],
    ) -> None:
        """A line is `able` if its quota allows it, and it would fit once all GPU pods were gone.

        No job of a band is `guaranteed` unless the band `may_be_owed`.
        """
        self.able, self._guaranteed, self._may_be_owed = able, guaranteed, may_be_owed
        self._overdue_before = wall_s - reserve_after_s
        self._resumes_after = wall_s - RESUME_WITHIN_S
        aged: dict[int, list[Job]] = {}

        def is_aged(job: Job) -> bool:
            return job.since_s <= wall_s - PROMOTE_AFTER_S

        for band, in_band in lines.bands.items():
            old = takewhile(lambda line: is_aged(line.jobs[0]), in_band if band.cards > 1 else ())
            for line in islice(filter(able, old), _PROMOTED):
                aged.setdefault(band.priority, []).extend(filter(is_aged, line.jobs[:_PROMOTED]))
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
        if job.planned is None and self._guaranteed(job):
            tier = Tier.GUARANTEED
        return tier, -job.priority, standing, (small, cards), job.age

    def tiers(self, band: Band) -> list[Tier]:
        """Those that its jobs may be in."""
        if band.only:
            return list(Tier)
        return [Tier.GUARANTEED, Tier.OTHER] if self._may_be_owed(band) else [Tier.OTHER]

    def in_order(
        self, bands: Iterable[tuple[Band, Iterable[Line]]], tier: Tier | None = None
    ) -> Iterator[Line]:
        """Some lines of each band, by their first jobs. It looks only as far as it is asked."""
        by_tier: dict[Tier, list[Iterable[Line]]] = {}
        for band, lines in bands:
            for own, run in self._runs(band, lines):
                by_tier.setdefault(own, []).append(run)
        wanted = (by_tier[each] for each in sorted(by_tier) if tier in (None, each))
        return chain.from_iterable(map(self._merged, wanted))

    def _merged(self, runs: Sequence[Iterable[Line]]) -> Iterable[Line]:
        if len(runs) == 1:
            return runs[0]
        return heapq.merge(*runs, key=lambda line: self.key(line.jobs[0]))

    def _runs(self, band: Band, lines: Iterable[Line]) -> list[tuple[Tier, Iterable[Line]]]:
        """The band in parts, within each of which age alone gives the order."""
        if band.only:
            return [(self.key(line.jobs[0])[0], [line]) for line in lines]
        runs = [(Tier.OTHER, lines)]
        if self._may_be_owed(band):
            within, beyond = _parted(lines, self._guaranteed)
            runs = [(Tier.GUARANTEED, within), (Tier.OTHER, beyond)]
        if band.cards > 1 and self._promoted:
            runs = [(tier, part) for tier, run in runs for part in _parted(run, self.promoted)]
        return runs


def _parted(
    lines: Iterable[Line], test: Callable[[Job], bool]
) -> tuple[Iterable[Line], Iterable[Line]]:
    one, other = tee(lines)

    def holds(line: Line) -> bool:
        return test(line.jobs[0])

    return filter(holds, one), filterfalse(holds, other)
