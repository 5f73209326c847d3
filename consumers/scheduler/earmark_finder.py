"""Which room to earmark for a job: where the least, and the youngest, pods have to end."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from consumers.placement.domains import needs_domain
from consumers.placement.evaluation import host_refusal
from consumers.placement.fit import fit
from consumers.placement.fit.card import FITS, RANK
from consumers.placement.index import Floats, Ints
from consumers.placement.quota import fit_within
from consumers.placement.trial import Reach, Trial, finish
from consumers.scheduler.lines import Job, Line, Possible
from consumers.scheduler.queue import Queue
from consumers.state.cards import tightest, total
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import NodeState, join
from consumers.state.pods import GpuPod, charge_for
from consumers.state.quotas import Room
from consumers.state.refusals import Refusal
from consumers.state.teams import Account
from consumers.state.view import View
from pipeline.assignment import Assignment
from pipeline.host import Host
from pipeline.kube.stamps import seconds
from pipeline.quotas import Amounts
from pipeline.request import ALL, Ask, GpuRequest

SPARE_FACTOR = 2
"""A promoted job holds room from its equals only while this many times its cards are free."""
_TRIES = 16
_HEAD_START_S = 60.0
"""Added to each pod's age, so that among young pods it is their number that counts."""
_OTHER_KIND = [RANK[Refusal.MODEL], RANK[Refusal.UUID]]
_KNOWN_FOR_S = {True: 300.0, False: 10.0}
_LINES_A_SECOND = 10
_FINDINGS_KEPT = 256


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


class _WorkedOut(NamedTuple):
    hopeful: dict[object, Ints]
    pools: dict[object, Ints]
    earmarks: dict[object, list[Charge] | None]


class EarmarkFinder:
    def __init__(self, view: View, queue: Queue) -> None:
        self.view = view
        self.evaluation = queue.evaluation
        self.queue = queue
        self.table: Floats = np.zeros((len(_Occupancy._fields), 0))
        self._stamps: Ints = np.zeros(0, np.int64)
        self._emptied: LRUCache[object, tuple[NodeState, NodeState]] = LRUCache(1024)
        self._fitted: LRUCache[object, tuple[NodeState, Assignment | Refusal]] = LRUCache(1024)
        self._possible: LRUCache[object, Possible] = LRUCache(1024)
        self._moment: object = None
        self._worked_out = _WorkedOut({}, {}, {})

    def possible(self, line: Line, wall_s: float) -> bool:
        """Whether its jobs would fit if every GPU pod were gone."""
        job, epoch, upsets = line.jobs[0], self.evaluation.epoch, self.view.upsets
        lines, known = self.queue.lines, line.possible or self._possible.get(job.shape)
        # A card that comes back must not go to a lesser job before the next look.
        epochs = {True: epoch, False: epoch + self.evaluation.index.repairs}
        if (
            not known
            or known.epoch != epochs[known.answer]
            or (known.until_s <= wall_s and known.upsets != upsets)
        ):
            found = Round(self, wall_s, limited=False).find(job) is not None
            until_s = wall_s + max(_KNOWN_FOR_S[found], len(lines) / _LINES_A_SECOND)
            # Its neighbours and its running fellows may be GPU pods too.
            lasts = found and line not in lines.minding and not self.fellows(job)
            known = Possible(found, epochs[found], until_s, upsets if lasts else None)
            self._possible[job.shape] = known
        line.possible = known
        return known.answer

    def fellows(self, job: Job) -> frozenset[str]:
        """The bound members of its gang."""
        gang = job.pods[0].gang
        return frozenset(self.view.gangs.get(gang.gang).bound if gang else ())

    def worked_out(self) -> _WorkedOut:
        """What rounds have found since a node last changed."""
        view, evaluation, known = self.view, self.evaluation, self._worked_out
        moment = evaluation.index.changes, evaluation.epoch, view.residents.changes, view.upsets
        if moment != self._moment or len(known.earmarks) + len(known.hopeful) > _FINDINGS_KEPT:
            self._moment, self._worked_out = moment, _WorkedOut({}, {}, {})
        return self._worked_out

    def catch_up(self, wall_s: float, most: int | None = None) -> bool:
        """Tally the nodes that have changed, or `most` of them. Says whether more are left."""
        index = self.evaluation.index
        if grown := len(index.stamps) - len(self._stamps):
            self.table = np.pad(self.table, ((0, 0), (0, grown)))
            self._stamps = np.pad(self._stamps, (0, grown))
        stale = np.flatnonzero(self._stamps != index.stamps)
        if len(rows := stale[:most]):
            cards = index.take(rows).cards
            gaps = cards.gap
            room = (cards.kind > 0) * ALL, gaps, (gaps == ALL) * ALL
            self.table[4:, rows] = [*(each.sum(axis=0) for each in room), gaps.max(axis=0)]
            self.table[:4, rows] = np.transpose([self._tally(row, wall_s) for row in rows.tolist()])
            self._stamps[rows] = index.stamps[rows]
        return len(rows) < len(stale)

    def _tally(self, row: int, wall_s: float) -> tuple[float, float, float, float]:
        charges = self.view.ledger.on(self.evaluation.index.names[row])
        starts = (min(wall_s, seconds(c.started_at)) if c.started_at else wall_s for c in charges)
        hosts = [charge.host for charge in charges]
        cpu, memory = sum(h.cpu_milli for h in hosts), sum(h.memory_mib for h in hosts)
        return len(charges), sum(starts), cpu, memory

    def hopeful(self, pod: GpuPod) -> Ints:
        """The rows within its reach on which only GPU pods seem to be in the way."""
        assert pod.request is not None
        evaluation, rows, on = self.evaluation, self.queue.reach(pod), _Occupancy(*self.table)
        rows = evaluation.curable(pod, rows)
        if pod.host.others:
            wanted, nodes = (
                Host(others=pod.host.others),
                map(self.view.node, evaluation.names(rows)),
            )
            rows = rows.compress([not wanted.exceeds(node.host_total) for node in nodes])
        cpu, memory = evaluation.index.spare(rows)
        short = pod.host.short_of(cpu + on.cpu_milli[rows], memory + on.memory_mib[rows])
        hopeful: Ints = rows[~(short[0] | short[1])]
        return hopeful

    def pool(self, pod: GpuPod) -> Ints:
        """The rows that have cards of a kind that it accepts, however small the node is."""
        assert pod.request is not None
        one_card = GpuRequest(asks=(Ask(container=""),), cards=pod.request.cards)
        evaluation = self.evaluation
        rows = evaluation.index.occupied()
        rows = rows[~np.isin(evaluation.cards.verdicts(one_card, rows), _OTHER_KIND)]
        return rows.compress(evaluation.by_rules(pod, rows) == FITS)

    def once_empty(self, name: str, staying: frozenset[str]) -> NodeState:
        """The node with none of its GPU pods but these. The cards nearest to free come first."""
        node, known = self.view.node(name), self._emptied.get((name, staying))
        if known is None or known[0] is not node:
            facts = self.view.facts(name)
            assert facts is not None
            fullness = {
                c.card.uuid: (-c.free_mib / (c.usable_mib or 1), c.load.shares) for c in node.cards
            }
            empty = join(
                facts.settled().without([c for c in facts.charges if c.uid not in staying])
            )
            cards = tuple(sorted(empty.cards, key=lambda card: fullness[card.card.uuid]))
            known = self._emptied[name, staying] = node, replace(empty, cards=cards)
        return known[1]

    def first_fit(self, request: GpuRequest, node: NodeState) -> Assignment | Refusal:
        key = node.name, request, node.host_free
        if (fitted := self._fitted.get(key)) is None or fitted[0] != node:
            found = fit(node, request, lambda card, load: 0, by_links=False)
            fitted = self._fitted[key] = node, found
        return fitted[1]


class _Future(Trial):
    """The cluster once its GPU pods have ended, other than those that the job needs."""

    def __init__(self, round_: "Round", job: Job, reach: Reach, room: Room | None) -> None:
        self._round, self._finder, self.view = round_, round_.finder, round_.finder.view
        super().__init__(self._finder.evaluation, job.pods, reach, lambda: round_.held, room)
        self._fellows = self._finder.fellows(job)
        self._own = {pod.uid for pod in job.pods}
        self._attracted = [pod for pod in job.pods if pod.constraints.affinity][:_TRIES]

    def unwelcome(self, pod: GpuPod, name: str) -> Refusal | None:
        ending = [uid for uid in self.census.in_the_way(pod, name) if not self._stays(uid)]
        for uid in ending:
            self.census.put(uid, None)
        refusal = super().unwelcome(pod, name)
        for uid in ending:
            self.census.restore(uid)
        return refusal

    def _stays(self, uid: str) -> bool:
        if uid in self._fellows or uid in self._own or self.view.ledger.get(uid) is None:
            return True
        other = self.view.residents.all[uid]
        return any(self.census.attracts(pod, other) for pod in self._attracted)

    def _without_gone(self, name: str) -> NodeState:
        uids = (
            (c.uid for c in self.view.ledger.on(name)) if self._fellows or self._attracted else ()
        )
        staying = frozenset(uid for uid in uids if uid not in self._own and self._stays(uid))
        return self._finder.once_empty(name, staying)

    def _fit(self, pod: GpuPod, node: NodeState, room: Room | None) -> Assignment | Refusal:
        assert pod.request is not None
        on = partial(self._finder.first_fit, pod.request)
        quotas = self.view.quotas
        return host_refusal(node, pod) or (
            fit_within(quotas, room, node, pod.request, on) if room else on(node)
        )

    def _nodes_for(self, pod: GpuPod, useless: Collection[str]) -> Iterator[str]:
        """Where the least, and the youngest, have to end."""
        assert pod.request is not None
        evaluation, on = self.evaluation, self._round.on
        taken = self._round.taken_with([each[:2] for each in self.placed])
        rows, need = (
            evaluation.affordable(pod, self.kind(pod)[1], self._room_for(pod)),
            _percent(pod),
        )
        if all(ask.whole for ask in pod.request.asks):
            rows, free = rows[taken[rows] + need <= on.total[rows]], on.whole
        else:
            free = on.largest if pod.request.peak_count == 1 else on.free
        costs = np.maximum(0, taken[rows] + need - free[rows]) * self._round.age_a_percent[rows]
        last = self._round.one_tenant[rows] & (len(self.pods) == 1)
        names = map(evaluation.index.names.__getitem__, rows[np.lexsort((costs, last))].tolist())
        welcome = (name for name in names if name not in useless and not self.unwelcome(pod, name))
        return islice(welcome, len(self._round.held) + len(self.placed) + _TRIES)


class Round:
    """Holds room for one job after another, each beside those before it."""

    def __init__(self, finder: EarmarkFinder, wall_s: float, *, limited: bool = True) -> None:
        """If it is `limited`, no more is held for a team than its quota would let it take."""
        self._limited = limited and bool(finder.view.quotas.objects)
        self._spent: dict[Account, Amounts] = {}
        finder.catch_up(wall_s)
        self.finder = finder
        self.on = on = _Occupancy(*finder.table)
        ages = np.maximum(0, on.pods * wall_s - on.starts) + on.pods * _HEAD_START_S
        self.age_a_percent = ages / np.maximum(1, on.total - on.free)
        # Such a node is freed all at once, so only a gang needs a hold to get it.
        self.one_tenant = (on.pods == 1) & (on.free == 0)
        self._taken: Floats = np.zeros(len(ages))
        self._spare = float(on.free.sum())
        self.held: dict[str, list[Charge]] = {}
        self._rows, self._pools, self._earmarks = finder.worked_out()
        self._served: tuple[Job, ...] = ()

    def hopeful(self, job: Job, pod: GpuPod) -> Ints:
        entry = self.finder.queue.entries[pod.uid]
        key = (
            job.name if needs_domain([pod]) else None,
            pod.request,
            pod.host,
            self.finder.evaluation.demands(pod),
            entry.ruled_out,
        )
        if key not in self._rows:
            self._rows[key] = self.finder.hopeful(pod)
        return self._rows[key]

    def has_spare(self, job: Job) -> bool:
        """Whether those behind it have enough other cards, on which the job need not fit itself."""
        wanted = SPARE_FACTOR * ALL * job.cards
        if self._spare < wanted:
            return False
        pod = job.pods[0]
        assert pod.request is not None
        if (key := (self.finder.evaluation.demands(pod), pod.request.cards)) not in self._pools:
            self._pools[key] = self.finder.pool(pod)
        rows = self._pools[key]
        return bool(np.maximum(0, self.on.free[rows] - self._taken[rows]).sum() >= wanted)

    def find(self, job: Job) -> list[Charge] | None:
        """Hold room for all of its pods, or for none."""
        room = self._room(job) if self._limited else None
        if room:  # What a quota leaves differs from round to round.
            self._earmarks = {}
        if (key := (*self._served, job)) not in self._earmarks:
            self._earmarks[key] = self._search(job, room)
        found = self._earmarks[key]
        if found:
            self._hold(job, found, room)
        return found

    def taken_with(self, placed: Sequence[tuple[GpuPod, str]]) -> Floats:
        """By row, the percents of a card that are earmarked, and that these pods would add."""
        if not placed:
            return self._taken
        taken = self._taken.copy()
        rows = self.finder.evaluation.index.rows_of(node for _, node in placed)
        np.add.at(taken, rows, [_percent(pod) for pod, _ in placed])
        return taken

    def _search(self, job: Job, room: Room | None) -> list[Charge] | None:
        reaches: Iterable[Reach] = [hopeful := partial(self.hopeful, job)]
        if needs_domain(job.pods):
            domains = self.finder.queue.domains
            reaches = islice(domains.narrowed(job.pods, hopeful, now=False), _TRIES)
        tries = (finish(_Future(self, job, reach, room).place()) for reach in reaches)
        placed = next(filter(None, tries), None)
        return [charge_for(*each, Stage.HELD) for each in placed] if placed else None

    def _hold(self, job: Job, found: list[Charge], room: Room | None) -> None:
        if room:
            quotas = self.finder.view.quotas
            team = quotas.team(job.party.payer)
            self._spent[team] = total([*map(quotas.cost, found), self._spent.get(team, {})])
        for charge in found:
            self.held.setdefault(charge.node, []).append(charge)
        pods = {pod.uid: pod for pod in job.pods}
        self._served += (job,)
        self._taken = self.taken_with([(pods[charge.uid], charge.node) for charge in found])
        self._spare = float(np.maximum(0, self.on.free - self._taken).sum())

    def _room(self, job: Job) -> Room | None:
        room = self.finder.evaluation.quota_cost.room(job.pods)
        # It is ahead of others only as far as its guarantee or its share goes.
        if left := self.finder.queue.shares.standing(job).left:
            room = Room(tightest(room.own, left), room.pool) if room else Room(left, {})
        return room and room.less(
            self._spent.get(self.finder.view.quotas.team(job.party.payer), {})
        )


def _percent(pod: GpuPod) -> float:
    assert pod.request is not None
    return _percent_of(pod.request)


@lru_cache(maxsize=1024)
def _percent_of(request: GpuRequest) -> float:
    """Roughly how much of a card it takes. It only ranks nodes."""
    parts = (
        max(ask.cores, ALL // 2 if ask.memory_mib else ask.memory_percent) for ask in request.asks
    )
    return request.peak_count * max(parts)
