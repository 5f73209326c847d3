"""Room that is held for jobs that do not fit yet, while its present pods run to their end.

It binds only those behind in the queue, so it is no charge in the ledger. It is chosen afresh as
pods end: where the least, and the youngest, have to leave.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from consumers.placement.domains import needs_domain
from consumers.placement.evaluation import Evaluation, Held, charged, host_refusal
from consumers.placement.fit import fit
from consumers.placement.fit.card import FITS, RANK
from consumers.placement.index import Floats, Ints
from consumers.placement.order import Key, Order, Standing, Tier
from consumers.placement.queue import Job, Line, Queue
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import NodeState, join
from consumers.state.pods import GpuPod, charge_for
from consumers.state.quotas import Room, tightest, total
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.assignment import Assignment
from pipeline.host import Host
from pipeline.kube.stamps import seconds
from pipeline.quotas import Amounts
from pipeline.request import ALL, Ask, GpuRequest

_HOLDERS = 32
"""Of each priority, room is held for so many jobs at most."""
_SPARE_FACTOR = 2
"""A promoted job holds room from its equals only while this many times its cards are free."""
_TRIES = 16
_NO_HOST = Host()
_HEAD_START_S = 60.0
"""Added to each pod's age, so that among young pods it is their number that counts."""
_OTHER_KIND = [RANK[Refusal.MODEL], RANK[Refusal.UUID]]
_KNOWN_FOR_S = {True: 300.0, False: 10.0}


class Hold(NamedTuple):
    job: Job
    key: Key
    charges: list[Charge]
    from_equals: bool
    """Otherwise only lower priorities are kept out."""

    def binds(self, key: Key) -> bool:
        return self.key < key if self.from_equals else self.key[:2] < key[:2]


class _Occupancy(NamedTuple):
    """By row. Room is in percent of a card."""

    pods: Floats
    starts: Floats
    cpu_milli: Floats
    memory_mib: Floats
    total: Floats
    free: Floats
    whole: Floats
    largest: Floats


class Holding:
    def __init__(self, view: View, evaluation: Evaluation, queue: Queue) -> None:
        self._view = view
        self._evaluation = evaluation
        self._queue = queue
        self._table: Floats = np.zeros((len(_Occupancy._fields), 0))
        self._stamps: Ints = np.zeros(0, np.int64)
        self._emptied: LRUCache[str, tuple[NodeState, NodeState]] = LRUCache(1024)
        self._fitted: LRUCache[object, tuple[NodeState, Assignment | Refusal]] = LRUCache(1024)
        self._possible: LRUCache[object, tuple[bool, int, float]] = LRUCache(1024)

    def possible(self, line: Line, wall_s: float) -> bool:
        """Whether its jobs would fit if every GPU pod were gone."""
        job, epoch = line.jobs[0], self._evaluation.epoch
        known = self._possible.get(job.shape)
        if known is None or known[1] != epoch or known[2] <= wall_s:
            found = _Round(self, wall_s, limited=False).find(job) is not None
            known = self._possible[job.shape] = found, epoch, wall_s + _KNOWN_FOR_S[found]
        return known[0]

    def catch_up(self, wall_s: float, most: int | None = None) -> bool:
        """Tally the nodes that have changed, or `most` of them. Says whether more are left."""
        index = self._evaluation.index
        if grown := len(index.stamps) - len(self._stamps):
            self._table = np.pad(self._table, ((0, 0), (0, grown)))
            self._stamps = np.pad(self._stamps, (0, grown))
        stale = np.flatnonzero(self._stamps != index.stamps)
        if len(rows := stale[:most]):
            cards = index.take(rows).cards
            gaps = cards.gap
            room = (cards.kind > 0) * ALL, gaps, (gaps == ALL) * ALL
            self._table[4:, rows] = [*(each.sum(axis=0) for each in room), gaps.max(axis=0)]
            self._table[:4, rows] = np.transpose(
                [self._tally(row, wall_s) for row in rows.tolist()]
            )
            self._stamps[rows] = index.stamps[rows]
        return len(rows) < len(stale)

    def _tally(self, row: int, wall_s: float) -> tuple[float, float, float, float]:
        charges = self._view.ledger.on(self._evaluation.index.names[row])
        starts = (min(wall_s, seconds(c.started_at)) if c.started_at else wall_s for c in charges)
        hosts = [charge.host for charge in charges]
        cpu, memory = sum(h.cpu_milli for h in hosts), sum(h.memory_mib for h in hosts)
        return len(charges), sum(starts), cpu, memory

    def _hopeful(self, pod: GpuPod) -> Ints:
        """The rows within its reach on which only GPU pods seem to be in the way."""
        assert pod.request is not None
        evaluation, rows, on = self._evaluation, self._queue.reach(pod), _Occupancy(*self._table)
        rows = evaluation.curable(pod, rows)
        if pod.host == _NO_HOST:
            return rows
        cpu, memory = evaluation.index.spare(rows)
        short = pod.host.short_of(cpu + on.cpu_milli[rows], memory + on.memory_mib[rows])
        hopeful: Ints = rows[~(short[0] | short[1])]
        return hopeful

    def _pool(self, pod: GpuPod) -> Ints:
        """The rows that have cards of a kind that it accepts, however small the node is."""
        assert pod.request is not None
        one_card = GpuRequest(asks=(Ask(container=""),), cards=pod.request.cards)
        evaluation = self._evaluation
        rows = evaluation.index.occupied()
        rows = rows[~np.isin(evaluation.evaluator.verdicts(one_card, rows), _OTHER_KIND)]
        return rows.compress(evaluation.by_rules(pod, rows) == FITS)

    def _fit_once_empty(self, pod: GpuPod, name: str, held: Sequence[Charge]) -> Charge | None:
        """On the cards that are nearest to free."""
        assert pod.request is not None
        node, known = self._view.node(name), self._emptied.get(name)
        if known is None or known[0] is not node:
            facts = self._view.facts(name)
            assert facts is not None
            fullness = {
                c.card.uuid: (-c.free_mib / (c.usable_mib or 1), c.load.shares) for c in node.cards
            }
            empty = join(facts.settled().without(facts.charges))
            cards = tuple(sorted(empty.cards, key=lambda card: fullness[card.card.uuid]))
            known = self._emptied[name] = node, replace(empty, cards=cards)
        state, key = charged(known[1], held), (name, pod.request, len(held))
        fitted = self._fitted.get(key)
        if fitted is None or fitted[0] != state:
            found = fit(state, pod.request, lambda card, load: 0, by_links=False)
            fitted = self._fitted[key] = state, found
        if host_refusal(state, pod) or isinstance(fitted[1], Refusal):
            return None
        return charge_for(pod, name, fitted[1], Stage.HELD)


class _Round:
    """Holds room for one job after another, each beside those before it."""

    def __init__(self, holding: Holding, wall_s: float, *, limited: bool = True) -> None:
        """If it is `limited`, no more is held for a namespace than its quota would let it take."""
        self._limited = limited and bool(holding._view.quotas.objects)
        self._spent: dict[str, Amounts] = {}
        holding.catch_up(wall_s)
        self._holding = holding
        self._on = on = _Occupancy(*holding._table)
        ages = np.maximum(0, on.pods * wall_s - on.starts) + on.pods * _HEAD_START_S
        self._age_a_percent = ages / np.maximum(1, on.total - on.free)
        # Such a node is freed all at once, so only a gang needs a hold to get it.
        self._one_tenant = (on.pods == 1) & (on.free == 0)
        self._taken: Floats = np.zeros(len(ages))
        self._spare = float(on.free.sum())
        self._held: dict[str, list[Charge]] = {}
        self._rows: dict[object, Ints] = {}
        self._pools: dict[object, Ints] = {}

    def hopeful(self, job: Job, pod: GpuPod) -> Ints:
        key = (job.shape, pod.request, pod.host, pod.rules, pod.offered)
        if key not in self._rows:
            self._rows[key] = self._holding._hopeful(pod)
        return self._rows[key]

    def has_spare(self, job: Job) -> bool:
        """Whether those behind it have enough other cards, on which the job need not fit itself."""
        wanted = _SPARE_FACTOR * ALL * job.cards
        if self._spare < wanted:
            return False
        pod = job.pods[0]
        assert pod.request is not None
        if (key := (pod.rules, pod.request.cards)) not in self._pools:
            self._pools[key] = self._holding._pool(pod)
        rows = self._pools[key]
        return bool(np.maximum(0, self._on.free[rows] - self._taken[rows]).sum() >= wanted)

    def find(self, job: Job) -> list[Charge] | None:
        """Hold room for all of its pods, or for none."""
        hopeful = partial(self.hopeful, job)
        if not needs_domain(job.pods):
            return self._find(job, hopeful)
        domains = self._holding._queue.domains.narrowed(job.pods, hopeful, now=False)
        return next(filter(None, (self._find(job, each) for each in islice(domains, _TRIES))), None)

    def _find(self, job: Job, hopeful: Callable[[GpuPod], Ints]) -> list[Charge] | None:
        held, taken, found = dict(self._held), self._taken.copy(), []
        names, tries = self._holding._evaluation.index.names, _TRIES
        full: dict[object, list[int]] = {}
        room = self._room(job) if self._limited else None
        if room and room.refusal(self._holding._evaluation.pricing.least(job.pods)):
            return None
        for pod in sorted(job.pods, key=_percent, reverse=True):
            assert pod.request is not None
            rows, need, on = hopeful(pod), _percent(pod), self._on
            rows = self._holding._evaluation.affordable(pod, rows, room)
            if all(ask.whole for ask in pod.request.asks):
                rows = rows[taken[rows] + need <= on.total[rows]]
                free = on.whole
            else:
                free = on.largest if pod.request.peak_count == 1 else on.free
            tried = full.setdefault((pod.request, pod.host), [])
            rows = np.setdiff1d(rows, tried) if tried else rows
            costs = np.maximum(0, taken[rows] + need - free[rows]) * self._age_a_percent[rows]
            cheapest = rows[np.lexsort((costs, self._one_tenant[rows] & (len(job.pods) == 1)))]
            for row in cheapest[: len(held) + _TRIES].tolist():
                name = names[row]
                if charge := self._holding._fit_once_empty(pod, name, held.get(name, ())):
                    break
                tried.append(row)
                if not (tries := tries - (name not in held)):
                    return None
            else:
                return None
            held[name] = [*held.get(name, ()), charge]
            taken[row] += need
            found.append(charge)
        if room:
            cost, payer = total(map(self._holding._view.quotas.cost, found)), job.pods[0].namespace
            if room.refusal(cost):
                return None
            self._spent[payer] = total([cost, self._spent.get(payer, {})])
        self._held, self._taken = held, taken
        self._spare = float(np.maximum(0, self._on.free - taken).sum())
        return found

    def _room(self, job: Job) -> Room | None:
        pricing, payer = self._holding._evaluation.pricing, job.pods[0].namespace
        if (room := pricing.room(job.pods)) and pricing.guaranteed(job.pods):
            # It is ahead of others only as far as the guarantee goes.
            room = Room(tightest(room.own, pricing.quotas.guarantee(payer)), room.pool)
        return room and room.less(self._spent.get(payer, {}))


def _percent(pod: GpuPod) -> float:
    """Roughly how much of a card it takes. It only ranks nodes."""
    assert pod.request is not None
    parts = (
        max(ask.cores, ALL // 2 if ask.memory_mib else ask.memory_percent)
        for ask in pod.request.asks
    )
    return pod.request.peak_count * max(parts)


class Holds:
    """All that is held in one order. It is worked out only as far as someone asks."""

    def __init__(
        self,
        holding: Holding,
        lines: Sequence[Line],
        order: Order,
        wall_s: float,
        may_hold: Callable[[Job], bool],
    ) -> None:
        self._holding = holding
        self._order = order
        self._wall_s = wall_s
        self._may_hold = may_hold
        self._round: _Round | None = None
        self._found: list[Hold] = []
        self._marked: dict[tuple[str, ...], frozenset[object]] = {}
        tiers: dict[tuple[Tier, int], list[Line]] = {}
        for line in lines:
            tiers.setdefault(order.key(line.jobs[0])[:2], []).append(line)
        self._left = [
            (tier, for_all, tiers[tier])
            for tier in sorted(tiers, reverse=True)
            for for_all in (True, False)
        ]

    def binding(self, key: Key) -> list[Hold]:
        """The holds that a job at this place in the order has to respect."""
        while self._left and (self._left[-1][0], self._left[-1][1]) <= (key[:2], False):
            _, for_all, lines = self._left.pop()
            self._found += self._from_lower(lines) if for_all else self._from_equals(lines)
        return [hold for hold in self._found if hold.binds(key)]

    def _marks(self, key: Key) -> frozenset[object]:
        """What is held from this place in the order, in a form that can be compared later."""
        holds = self.binding(key)
        if (names := tuple(hold.job.name for hold in holds)) not in self._marked:
            charges = (charge for hold in holds for charge in hold.charges)
            self._marked[names] = frozenset((c.node, c.uid, *c.loads.items()) for c in charges)
        return self._marked[names]

    def against(self, job: Job) -> Held:
        held: dict[str, list[Charge]] = {}
        for hold in self.binding(self._order.key(job)):
            for charge in hold.charges if hold.job.name != job.name else ():
                held.setdefault(charge.node, []).append(charge)
        return held

    def _begun(self) -> _Round:
        self._round = self._round or _Round(self._holding, self._wall_s)
        return self._round

    def _in_order(self, lines: Sequence[Line]) -> Iterator[Job]:
        able = (line for line in lines if self._holding.possible(line, self._wall_s))
        jobs = heapq.merge(*(line.jobs[:_HOLDERS] for line in able), key=self._order.key)
        return islice(filter(self._may_hold, jobs), _HOLDERS)

    def _from_equals(self, lines: Sequence[Line]) -> Iterator[Hold]:
        order = self._order
        lines = [line for line in lines if order.standing(line.jobs[0]) is not Standing.PLAIN]
        spoken_for: set[int] = set()
        seen: set[object] = set()
        for job in self._in_order(lines):
            standing, round_ = order.standing(job), self._begun()
            if standing is Standing.PLAIN:
                return
            holds = standing is Standing.RESUMING
            if standing is Standing.OVERDUE and job.shape not in seen:
                # Each set of nodes has its own first job.
                rows = round_.hopeful(job, job.pods[0]).tolist()
                if holds := spoken_for.isdisjoint(rows):
                    spoken_for.update(rows)
            seen.add(job.shape)
            holds = holds or (order.promoted(job) and round_.has_spare(job))
            if holds and (charges := round_.find(job)):
                yield Hold(job, order.key(job), charges, from_equals=True)

    def _from_lower(self, lines: Sequence[Line]) -> Iterator[Hold]:
        served, hopeless = {hold.job.name for hold in self._found}, set[object]()
        for job in self._in_order(lines):
            if job.name not in served and job.shape not in hopeless:
                if charges := self._begun().find(job):
                    yield Hold(job, self._order.key(job), charges, from_equals=False)
                else:
                    hopeless.add(job.shape)
