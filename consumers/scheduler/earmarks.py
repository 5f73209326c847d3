"""Which jobs have room earmarked, while its present pods run to their end. Users call it held room.

An earmark binds only those behind in the queue, so it is no charge in the ledger. It is chosen
afresh as pods end.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice, takewhile
from typing import NamedTuple

from consumers.scheduler.earmark_finder import EarmarkFinder, Round
from consumers.scheduler.lines import Band, Job, Line, Lines
from consumers.scheduler.order import Key, Order, Standing
from consumers.scheduler.shares import Tier
from consumers.state.ledger import Charge

_HOLDERS = 32
"""Of each priority, room is held for so many jobs at most."""


class Earmark(NamedTuple):
    job: Job
    key: Key
    charges: list[Charge]
    from_equals: bool
    """Otherwise only lower priorities are kept out."""

    def binds(self, key: Key) -> bool:
        return self.key < key if self.from_equals else self.key[:2] < key[:2]


class Earmarks:
    """All that is held in one order. It is worked out only as far as someone asks."""

    def __init__(
        self,
        finder: EarmarkFinder,
        lines: Lines,
        order: Order,
        wall_s: float,
        may_earmark: Callable[[Job], bool],
    ) -> None:
        self._finder = finder
        self._order = order
        self._wall_s = wall_s
        self._may_earmark = may_earmark
        self._round: Round | None = None
        self._found: list[Earmark] = []
        self._marked: dict[tuple[str, ...], frozenset[object]] = {}
        self._lines = lines

    @cached_property
    def _left(self) -> list[tuple[tuple[Tier, int], bool, list[tuple[Band, list[Line]]]]]:
        """What has yet to be worked out, with the next at the end."""
        tiers: dict[tuple[Tier, int], list[tuple[Band, list[Line]]]] = {}
        for band, in_band in self._lines.bands.items():
            for tier in self._order.tiers(band):
                tiers.setdefault((tier, -band.priority), []).append((band, in_band))
        return [
            (tier, for_all, tiers[tier])
            for tier in sorted(tiers, reverse=True)
            for for_all in (True, False)
        ]

    def binding(self, key: Key) -> list[Earmark]:
        """The holds that a job at this place in the order has to respect."""
        while self._left and (self._left[-1][0], self._left[-1][1]) <= (key[:2], False):
            (tier, _), for_all, bands = self._left.pop()
            holders = ((band, self._order.holders(band, lines)) for band, lines in bands)
            lines = self._order.in_order(bands if for_all else holders, tier)
            self._found += self._from_lower(lines) if for_all else self._from_equals(lines)
        return [earmark for earmark in self._found if earmark.binds(key)]

    def marks(self, key: Key) -> frozenset[object]:
        """What is held from this place in the order, in a form that can be compared later."""
        earmarks = self.binding(key)
        if (names := tuple(earmark.job.name for earmark in earmarks)) not in self._marked:
            charges = (charge for earmark in earmarks for charge in earmark.charges)
            self._marked[names] = frozenset((c.node, c.uid, *c.loads.items()) for c in charges)
        return self._marked[names]

    def _begun(self) -> Round:
        self._round = self._round or Round(self._finder, self._wall_s)
        return self._round

    def _in_order(
        self, lines: Iterable[Line], wanted: Callable[[Job], bool] = bool
    ) -> Iterator[Job]:
        willing = (line for line in lines if any(map(self._may_earmark, line.jobs)))
        able = islice(filter(self._order.able, willing), 2 * _HOLDERS)
        jobs = heapq.merge(
            *(takewhile(wanted, line.jobs[:_HOLDERS]) for line in able), key=self._order.key
        )
        return islice(filter(self._may_earmark, jobs), _HOLDERS)

    def _from_equals(self, lines: Iterable[Line]) -> Iterator[Earmark]:
        order = self._order
        spoken_for: set[int] = set()
        seen: set[object] = set()
        for job in self._in_order(lines, lambda job: order.standing(job) is not Standing.PLAIN):
            standing, round_ = order.standing(job), self._begun()
            may = standing is Standing.RESUMING
            if standing is Standing.OVERDUE and job.shape not in seen:
                # Each set of nodes has its own first job.
                rows = round_.hopeful(job, job.pods[0]).tolist()
                if may := spoken_for.isdisjoint(rows):
                    spoken_for.update(rows)
            seen.add(job.shape)
            may = may or (order.promoted(job) and round_.has_spare(job))
            if may and (charges := round_.find(job)):
                yield Earmark(job, order.key(job), charges, from_equals=True)

    def _from_lower(self, lines: Iterable[Line]) -> Iterator[Earmark]:
        served, hopeless = {earmark.job.name for earmark in self._found}, set[object]()
        for job in self._in_order(lines):
            if job.name not in served and job.shape not in hopeless:
                if charges := self._begun().find(job):
                    yield Earmark(job, self._order.key(job), charges, from_equals=False)
                else:
                    hopeless.add(job.shape)
