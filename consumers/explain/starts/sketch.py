"""Plays one possible future of the queue, with the scheduler's order and its held room.

The scheduler's own step would be far too slow for this, so it is a sketch of it. It
counts cards, CPU, memory and limits, and nobody is evicted.
"""

import heapq
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from operator import attrgetter
from typing import NamedTuple

from consumers.explain.starts.nodes import Nodes
from consumers.explain.starts.scene import Party, Scene, Seat, Work
from consumers.scheduler.earmark_finder import SPARE_FACTOR
from consumers.scheduler.order import BIG, PASSED_OVER, PROMOTE_AFTER_S, PROMOTED, STARVED, Standing
from consumers.state.recent import HALF_LIFE_S, PRESENT
from pipeline.quotas import CARD

_RANK_EVERY = 12
_RANK_EVERY_S = 300.0
"""The order is renewed after so many starts and ends, or so much time."""
_MANY_LINES = 50
_EFFORT = 100_000
"""It gives up after about so many looks at a line or a node."""
_KEY = attrgetter("key")

Key = tuple[int, int, tuple[float, ...], int, bool, int, float]


class Coming(NamedTuple):
    at_s: float
    line: int
    """A place in `works`."""
    runs_s: float
    name: str = ""
    """Only of a job that waits now."""


@dataclass(slots=True, eq=False)
class _Line:
    work: Work
    cards: int
    jobs: deque[Coming] = field(default_factory=deque)
    key: Key = (0, 0, (), 0, False, 0, 0)
    held: Mapping[int, int] = field(default_factory=dict)
    """The cards of each node that are kept from it."""
    promoted: bool = False
    nearest: Sequence[int] = ()
    """The nodes that it would hold, as they were chosen for one job and at one time."""
    chosen_for: Coming | None = None
    chosen_s: float = 0.0


class Sketch:
    def __init__(self, scene: Scene, works: Sequence[Work], lefts_s: Sequence[float]) -> None:
        """`lefts_s` says for how much longer each of the scene's running jobs runs."""
        self.now = 0.0
        self._overdue_s = scene.reserve_after_s
        self._nodes, self._limits = Nodes(scene.nodes), list(scene.limits)
        self._lines = [_Line(work, work.pods * work.devices * work.part) for work in works]
        self._order: list[_Line] = []
        """The lines that have jobs."""
        self._using = [0] * len(scene.uses)
        self._ends: list[tuple[float, int, Work, Sequence[Seat]]] = []
        for number, (task, left_s) in enumerate(zip(scene.running, lefts_s, strict=True)):
            work = task.work
            self._ends.append((left_s, -1 - number, work, task.seats))
            for seat in task.seats:
                self._nodes.change(seat, -1)
            for user in work.party.users:
                self._using[user] += work.pods * work.devices * work.part
        heapq.heapify(self._ends)
        self._means, self._means_s = list(scene.uses), 0.0
        self._oldest: dict[Party, tuple[float, float]] = {}
        """Since when each one's oldest overdue job has waited, and since when it is that."""
        self._ranked_s, self._changes, self._effort = -inf, 0, 0
        self._starts: dict[str, float] = {}

    def play(
        self, waiting: Iterable[Coming], coming: Iterator[Coming], wanted: Collection[str]
    ) -> Generator[None, None, dict[str, float]]:
        """When each job starts, until the `wanted` have. Both kinds of job come oldest first."""
        for each in waiting:
            self._join(each)
        ends, last, left = self._ends, Coming(inf, 0, 0), set(wanted)
        following = next(coming, last)
        while left and self._effort < _EFFORT:
            if (now := min(following.at_s, ends[0][0] if ends else inf)) == inf:
                break
            self.now, first = now, None
            while ends and ends[0][0] <= now:
                self._end(*heapq.heappop(ends)[2:])
            if following.at_s <= now:
                first, following = self._join(following), next(coming, last)
            self._effort += 1
            if first or now >= self._ranked_s + _RANK_EVERY_S:
                self._changes += _RANK_EVERY
            while self._order and (job := self._start_one()):
                self._starts[job.name] = now
                left.discard(job.name)
                yield None
            yield None
        return self._starts

    def _join(self, job: Coming) -> bool:
        """Says whether it has begun a line."""
        line = self._lines[job.line]
        line.jobs.append(job)
        if len(line.jobs) > 1:
            return False
        self._order.append(line)
        return True

    def _end(self, work: Work, seats: Sequence[Seat]) -> None:
        for seat in seats:
            self._nodes.change(seat, 1)
        self._charge(work, -1)

    def _charge(self, work: Work, sign: int) -> None:
        self._changes += 1
        for user in work.party.users:
            self._using[user] += sign * work.pods * work.devices * work.part
        for limit, amount in work.costs:
            self._limits[limit] -= sign * amount

    def _start_one(self) -> Coming | None:
        nodes = self._nodes
        if not (nodes.open or nodes.gaps):
            return None
        most = max(map(nodes.empty.__getitem__, nodes.open), default=0)
        self._effort += 1 + (len(self._order) + len(nodes.open)) // 20
        empty = nodes.all_empty * CARD
        hopeful = [
            line
            for line in self._order
            if line.work.part < CARD or (line.work.devices <= most and line.cards <= empty)
        ]
        if hopeful and self._is_stale():
            self._rank()
            hopeful.sort(key=_KEY)
        for line in hopeful:
            work = line.work
            among = nodes.open | nodes.gaps.keys() if work.part < CARD else nodes.open
            self._effort += 1 + len(among) // 10
            held = line.held if len(self._order) > 1 else {}
            if self._allowed(work) and (seats := nodes.place(work, among, held, self.now)):
                job = line.jobs.popleft()
                self._charge(work, 1)
                heapq.heappush(self._ends, (self.now + job.runs_s, self._effort, work, seats))
                if not line.jobs:
                    self._order.remove(line)
                if line.cards > CARD or not line.jobs:
                    self._changes += _RANK_EVERY
                return job
        return None

    def _is_stale(self) -> bool:
        """A short order is renewed at every change, and a long one seldom, as that is costly."""
        lines = len(self._order)
        most = min(_RANK_EVERY, lines - 2) if lines <= _MANY_LINES else _RANK_EVERY * lines // 4
        return lines > 1 and self._changes >= most

    def _allowed(self, work: Work) -> bool:
        return not work.costs or all(cost <= self._limits[limit] for limit, cost in work.costs)

    def _rank(self) -> None:
        """As `Order.key` and `Earmarks` do."""
        now, self._changes = self.now, 0
        self._ranked_s, self._effort = now, self._effort + len(self._order)
        if now >= self._means_s + _RANK_EVERY_S:
            kept, self._means_s = 0.5 ** ((now - self._means_s) / HALF_LIFE_S), now
            pairs = zip(self._means, self._using, strict=True)
            self._means = [held + (mean - held) * kept for mean, held in pairs]
            self._effort += len(self._means) // 20
        oldest: dict[Party, float] = {}
        for line in self._order:
            if (since_s := line.jobs[0].at_s) <= now - self._overdue_s:
                oldest[line.work.party] = min(since_s, oldest.get(line.work.party, inf))
        for party, since_s in oldest.items():
            if self._oldest.get(party, (inf,))[0] != since_s:
                self._oldest[party] = since_s, now
        self._promote()
        for line in self._order:
            line.key = self._key(line)
        self._order.sort(key=_KEY)
        self._hold()

    def _promote(self) -> None:
        """Of each party, a few of the oldest jobs of several cards."""
        aged: dict[Party, list[tuple[bool, float]]] = {}
        lines = [line for line in self._order if line.cards > CARD]
        for line in lines:
            small, own = line.cards < BIG * CARD, aged.setdefault(line.work.party, [])
            own += [(small, job.at_s) for job in islice(line.jobs, PROMOTED)]
        before_s = self.now - PROMOTE_AFTER_S
        firsts = {
            party: sorted(each for each in own if each[1] <= before_s)[:PROMOTED]
            for party, own in aged.items()
        }
        for line in lines:
            line.promoted = (line.cards < BIG * CARD, line.jobs[0].at_s) in firsts[line.work.party]

    def _key(self, line: _Line) -> Key:
        party, since_s, cards = line.work.party, line.jobs[0].at_s, line.cards
        standing, starved = Standing.PLAIN, False
        if since_s <= self.now - self._overdue_s:
            first_s, first_since_s = self._oldest[party]
            standing = Standing.OVERDUE
            starved = first_s == since_s and first_since_s <= self.now - self._overdue_s
        elif line.promoted:
            standing = Standing.PROMOTED
        small = standing is Standing.PROMOTED and cards < BIG * CARD
        part = 1 if small or standing is Standing.PLAIN else PASSED_OVER
        means, using = self._means, self._using
        turn = tuple([part * (means[user] + PRESENT * using[user]) for user in party.users])
        after = using[party.users[-2]] + cards
        tier = 0 if after <= party.guarantee else 1 if after <= party.share else 2
        size = 0 if standing is Standing.OVERDUE else cards
        return tier, -party.priority, STARVED if starved else turn, standing, small, size, since_s

    def _hold(self) -> None:
        """Give each line the room that those ahead of it keep from it."""
        from_equals: dict[int, int] = {}
        from_lower: dict[int, int] = {}
        spare, overdue, above = self._nodes.all_empty, False, None
        for line in self._order:
            if above != (above := line.key[:2]):
                from_equals = from_lower
            line.held, work, standing = from_equals, line.work, line.key[3]
            if line.cards < CARD or not self._allowed(work):
                continue
            count = line.cards // CARD
            may = standing is Standing.OVERDUE and not overdue
            overdue |= may
            may |= line.promoted and spare >= SPARE_FACTOR * count
            if may or above != self._order[-1].key[:2]:
                found = self._room_for(line, from_lower)
                from_lower = from_lower | found
                if may:
                    from_equals, spare = from_equals | found, spare - count

    def _room_for(self, line: _Line, held: Mapping[int, int]) -> dict[int, int]:
        """The nodes to hold for its first job, with all that would then be held on each."""
        if line.chosen_for is not line.jobs[0] or self.now >= line.chosen_s + _RANK_EVERY_S:
            line.chosen_for, line.chosen_s = line.jobs[0], self.now
            line.nearest = self._nodes.nearest(line.work, self.now)
            self._effort += 1 + len(line.nearest) // 10
        found, left, devices = {}, line.work.pods, line.work.devices
        for node in line.nearest:
            taken = held.get(node, 0)
            if pods := min(left, (self._nodes.sizes[node] - taken) // devices):
                found[node], left = taken + pods * devices, left - pods
                if not left:
                    break
        return found
