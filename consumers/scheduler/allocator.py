"""Gives free room to whoever is next, before anybody else can ask for it."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from consumers.placement.evaluation import Earmarked, Placed
from consumers.placement.fit.card import gap
from consumers.placement.index import Ints
from consumers.placement.trial import place
from consumers.scheduler.gang_plans import GangPlans
from consumers.scheduler.lines import Band, Job, Least, Line
from consumers.scheduler.order import Key, last_of
from consumers.scheduler.own_room import in_own_room
from consumers.scheduler.queue import Queue
from consumers.scheduler.ranking import FRESH_FOR_S, Ranking
from consumers.scheduler.vacated import Vacated
from consumers.state.gangs import is_expected
from consumers.state.ledger import Charge, Reason, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.reader import Reader
from consumers.state.refusals import Refusal
from consumers.state.teams import Account
from consumers.state.view import SWEEP_S, View
from pipeline.assignment import Load
from pipeline.quotas import Amounts
from pipeline.request import ALL

_LOOKS_A_SLICE, _LOOKS_A_PLACEMENT = 32, 2
_BLOCKED_A_SECOND, _MEMBERS_A_SECOND, _FEW = 32, 64, 32
_NODES_TAKEN_BACK, _LARGE_GANG = 128, 8
_COMES_WITHIN_S = 1.0
_WOKEN_AT_ONCE, _A_WAKE_S = 1000, 0.02
"""When more pods than this wait to be woken, each adds so much to a turn."""
_NO_LOAD = Load()


class _Opened(NamedTuple):
    """The nodes that have gained room, and the most that any one of them has."""

    rows: Ints
    most: Least


class Allocator:
    def __init__(
        self, view: View, reader: Reader, queue: Queue, plans: GangPlans, ranking: Ranking
    ) -> None:
        self._view = view
        self._reader = reader
        self._evaluation = queue.evaluation
        self.queue = queue
        self.plans = plans
        self.ranking = ranking
        self._lines = queue.lines
        self._vacated = Vacated(view)
        self._roomier: set[str] = set()
        self._looked: set[Line] = set()
        """The lines that cannot use `_roomier`, while a pass is under way."""
        self._rest: tuple[int, _Opened, Iterator[tuple[Line, Job]]] | None = None
        """Where the last slice stopped, with the queue's version."""
        self._version, self._retried_at, self._rechecked_at = -1, -np.inf, -np.inf
        self._quotas: object = None
        self._neighbours = -1
        self._held: set[tuple[str, str]] = set()

    def sync(self, now: float) -> None:
        self.queue.sync(now, self.plans.plans)
        self._vacated.follow(self.queue.jobs, now)
        if self.plans.plans or self.plans.setbacks:
            self.plans.follow(now)
            self.queue.sync(now, self.plans.plans)

    def allocate(self, now: float) -> bool:
        """One slice of a pass through the queue. Says whether more is left."""
        self.sync(now)
        queue, lines, roomier = self.queue, self._lines, self._reader.take_roomier()
        if not lines:
            self._roomier.clear()
            self._looked.clear()
            self._rest = None
            self._view.quotas.spoken_for = {}
            return False
        retry = now - self._retried_at >= FRESH_FOR_S and not self._looked
        stirred = self._neighbours != self._view.residents.changes and not self._looked
        if stirred:
            self._neighbours = self._view.residents.changes
            lines.unsettled |= lines.minding
            stirred = bool(lines.minding)
        if not (roomier or retry or stirred or self._looked or self._version != queue.version):
            return False
        self._evaluation.index.catch_up()
        if roomier:
            self.ranking.outdate()
        if retry:
            self._retried_at = now
        if retry and now - self._rechecked_at >= len(lines.blocked) / _BLOCKED_A_SECOND:
            self._recheck_blocked(now)
        elif lines.blocked:
            roomier |= self._let_go(now)
        if lines.over_quota:
            self._recheck_quotas(now)
        if roomier:
            self._roomier |= roomier
            self._looked.clear()
            self._rest = None
        version = queue.version
        if self._pass(now):
            self._version = -1
            return True
        self._roomier.clear()
        self._looked.clear()
        self._version = version
        return False

    def reserve(self, job: Job, placed: Sequence[Placed], now: float) -> None:
        view, together = self._view, len(placed) > 1
        if all(is_expected(each.pod.uid) for each in placed):
            for each in placed:
                view.hold_for_expected(charge_for(*each, Stage.HELD))
            return
        until = now + (self.plans.seconds_for(job.name) if together else view.settings.hold_s)
        if any(self.queue.entries[pod.uid].deaf for pod in job.pods):
            until += SWEEP_S
        until += max(0, len(self.queue.due) - _WOKEN_AT_ONCE) * _A_WAKE_S
        charges = [charge_for(*each, Stage.HELD) for each in placed]
        view.reserve(job.name, charges, Reason.TURN, until)
        if together:
            self.plans.begin(job.name, placed)
        for pod, node, _ in (each for each in placed if not is_expected(each.pod.uid)):
            entry = self.queue.entries[pod.uid]
            entry.turn = until, node
            self.queue.due[pod.uid] = now + _COMES_WITHIN_S * entry.comes_by_itself

    def _recheck_blocked(self, now: float) -> None:
        """Time alone changes the order, and with it who has to respect whose hold."""
        self._rechecked_at = now
        for line in self._lines.blocked:
            if now < line.rechecked_at + len(line.jobs[0].pods) // _MEMBERS_A_SECOND:
                continue
            line.rechecked_at = now
            if not (line.kept_from and line.kept_from <= self._earmarks_on(line.jobs[0], now)):
                self._lines.unsettled.add(line)

    def _recheck_quotas(self, now: float) -> None:
        """Quota room can appear with no node gaining any."""
        self.ranking.order(now)  # It works out what is spoken for.
        quotas, claims = self._view.quotas, frozenset(self._view.ledger.claims)
        moment = quotas.edition, quotas.changes, quotas.spoken_for, self._evaluation.epoch, claims
        if moment != self._quotas:
            self._quotas, self._rest = moment, None
            self._lines.unsettled |= self._lines.over_quota
            self._lines.over_quota.clear()

    def _let_go(self, now: float) -> set[str]:
        """The nodes on which less is held from the blocked lines than when they last looked."""
        lines, key = self._lines, self.ranking.order(now).key
        if len(lines.blocked) <= _FEW:
            last = max(key(line.jobs[0]) for line in lines.blocked)
        else:
            last = last_of(min(band.priority for band in lines.bands))
        before, earmarks = self._held, self.ranking.earmarks(now).binding(last)
        self._held = {(c.node, c.uid) for earmark in earmarks for c in earmark.charges}
        return {node for node, _ in before - self._held}

    def _pass(self, now: float) -> bool:
        lines, looks = self._lines, 0
        while True:
            rest, self._rest = self._rest, None
            if rest and rest[0] == self.queue.version and self._looked:
                _, opened, in_turn = rest
            else:
                in_turn = self._in_turn(opened := self._opened(), now)
            for line, job in in_turn:
                if looks >= _LOOKS_A_SLICE:
                    self._rest = self.queue.version, opened, chain([(line, job)], in_turn)
                    return True
                if stop := self._evaluation.quota_cost.stops(job.pods):
                    lines.over_quota.add(line)
                    if stop is Refusal.NOTHING_TO_BORROW or self._view.quotas.forest.has_tree:
                        self._test_owners(job, now)
                elif placed := self._try(line, job, opened.rows, now):
                    lines.unsettled.add(line)
                    self.reserve(job, placed, now)
                    break
                else:
                    looks += 1
                self._looked.add(line)
                if job is line.jobs[0]:
                    lines.unsettled.discard(line)
            else:
                return False
            self._evaluation.index.catch_up()
            self.sync(now)
            if self._reader.released:  # Lesser jobs gave way, and stand in their lines again.
                return True
            looks += _LOOKS_A_PLACEMENT

    def _test_owners(self, borrower: Job, now: float) -> None:
        owners = self.ranking.owners
        if any(job.pods[0].behind_gate for job in owners) and self._has_room(borrower, None):
            self.queue.have_tried(owners, now)

    def _in_turn(self, opened: _Opened, now: float) -> Iterator[tuple[Line, Job]]:
        """The first job of each line that is worth a look, unless that is a gang that must wait."""
        if not (bands := self._hopeful(opened)):
            return
        order, plans, later = self.ranking.order(now), self.plans, list[tuple[Key, Line, Job]]()
        for line in order.in_order(bands):
            while later and later[0][0] < order.key(line.jobs[0]):
                yield heapq.heappop(later)[1:]
            if not self._worth_a_look(line):
                continue
            free = (j for j in line.jobs if not (plans.paused(j, now) or plans.crowded(j)))
            if (job := next(free, None)) is line.jobs[0]:
                yield line, line.jobs[0]
                continue
            self._lines.unsettled.add(line)
            if job:
                heapq.heappush(later, (order.key(job), line, job))
        yield from (each[1:] for each in sorted(later))

    def _hopeful(self, opened: _Opened) -> list[tuple[Band, Iterable[Line]]]:
        """A few numbers rule out most lines, and often all of them at once."""
        lines, looked = self._lines, self._looked
        unsettled, (empty_cards, card_mib, cpu_milli, memory_mib) = lines.unsettled, opened.most
        smallest = lines.share_sizes[0] if lines.share_sizes else np.inf
        if not (empty_cards or (card_mib and card_mib >= smallest)):
            if len(unsettled) <= _FEW:
                return [(line.band, [line]) for line in unsettled - looked]
            empty_cards = -1

        def hopeful(line: Line) -> bool:
            least = line.least
            fits = least[1] <= card_mib and least[0] <= empty_cards
            fits = fits and least[2] <= cpu_milli and least[3] <= memory_mib
            return (fits or line in unsettled) and line not in looked

        return [(band, filter(hopeful, in_band)) for band, in_band in lines.bands.items()]

    def _opened(self) -> _Opened:
        index, ledger = self._evaluation.index, self._view.ledger
        rows = index.rows_of(sorted(self._roomier))
        if not len(rows):
            return _Opened(rows, Least())
        cards = index.take(rows).cards
        if ledger.claims or cards.layout.any():  # The arrays do not show this room.
            return _Opened(rows, Least(np.inf, np.inf, np.inf, np.inf))
        cpu, memory = (max(0, float(spare.max())) for spare in index.spare(rows))
        if ledger.tentative and any(b.priority > min(ledger.priorities) for b in self._lines.bands):
            cpu = memory = np.inf  # What lesser jobs were promised may be taken back.
        empty_cards = int((cards.gap == ALL).sum(axis=0).max())
        return _Opened(rows, Least(empty_cards, int(cards.free_mib.max()), cpu, memory))

    def _worth_a_look(self, line: Line) -> bool:
        job, lines = line.jobs[0], self._lines
        if (
            len(job.pods) > _LARGE_GANG
            and line not in lines.unsettled
            and self._awaits_victims(job)
        ):
            lines.blocked.add(line)  # It is tried now and then, and not as each of them ends.
            return False
        unchecked = line in lines.unsettled or len(job.pods) > 1
        if hopeless := unchecked and self._outranks_nobody(job) and self._short_of_cards(job, {}):
            lines.unsettled.discard(line)
            lines.blocked.discard(line)
        return not hopeless

    def _awaits_victims(self, job: Job) -> bool:
        own = self._view.ledger.tentative.get(job.pods[0].uid)
        return own is not None and any(map(self._view.resident, reversed(own.victims)))

    def _try(self, line: Line, job: Job, open_rows: Ints, now: float) -> list[Placed] | None:
        view, own = self._view, {pod.uid for pod in job.pods}
        # Room that another has yet to get from its victims is of no use now.
        lesser = [
            charge
            for charge in self.yielding_to(job)
            if charge.uid in own or not any(map(view.resident, charge.victims))
        ]
        if not (
            line in self._lines.unsettled
            or any(charge.node in self._roomier for charge in lesser)
            or self._has_room(job, open_rows)
        ):
            return None
        held = self.ranking.against(job, now)
        short = job.whole and self._short_of_cards(job, held())
        for narrowed in () if short else self._preferences(job):
            if placed := place(self._evaluation, job.pods, narrowed, held):
                return placed
        if lesser and (found := self._in_place_of(lesser, job, held)):
            placed, lesser = found
            used = {each.node for each in placed}
            for charge in (charge for charge in lesser if charge.node in used):
                if plan := self.plans.of(charge.uid):
                    self.plans.abort(plan, "a pod of higher priority needs its room")
                self._view.release(charge.uid, charge.stage)
            return placed
        claims = [charge for charge in lesser if charge.uid in own]
        if len(claims) == len(own) and (
            placed := in_own_room(view, self._evaluation, job.pods, claims)
        ):
            return placed
        self._lines.blocked.discard(line)
        if (short and held()) or self._has_room(job, None):
            self._lines.blocked.add(line)
            self._held |= {(c.node, c.uid) for charges in held().values() for c in charges}
            if held():
                self.queue.have_tried((each.job for each in self.ranking.binding(now, job)), now)
            plain = len(job.pods) == 1 and not (lesser or self._view.quotas.objects)
            line.kept_from = self._earmarks_on(job, now) if plain else None
        return None

    def _earmarks_on(self, job: Job, now: float) -> frozenset[object]:
        return self.ranking.earmarks(now).marks(self.ranking.order(now).key(job))

    def _in_place_of(
        self, lesser: list[Charge], job: Job, held: Callable[[], Earmarked]
    ) -> tuple[list[Placed], list[Charge]] | None:
        """Its place if these gave way, less the gangs that need not: all their members would."""

        def without(gone: list[Charge]) -> list[Placed] | None:
            anywhere = self.queue.domains.narrowed(job.pods, self.queue.reach, now=False)
            found = (place(self._evaluation, job.pods, reach, held, gone) for reach in anywhere)
            return next(filter(None, found), None)

        uids = {pod.uid for pod in job.pods}
        own = [charge for charge in lesser if charge.uid in uids]
        if 0 < len(own) < len(lesser) and (placed := without(own)):
            return placed, own
        if (placed := without(lesser)) is None:
            return None
        for plan in dict.fromkeys(filter(None, (self.plans.of(c.uid) for c in lesser))):
            rest = [charge for charge in lesser if charge.uid not in plan.nodes]
            if rest and (elsewhere := without(rest)):
                placed, lesser = elsewhere, rest
        return placed, lesser

    def _short_of_cards(self, job: Job, held: Earmarked) -> bool:
        """Whether the cluster has too few empty cards together for it, beside these."""
        if not job.whole:
            return False
        index = self._evaluation.index
        whole = index.whole.copy() if held else index.whole
        for row in index.rows_of(held).tolist():
            if whole[row] >= job.whole:
                name = index.names[row]
                taken = {uuid for charge in held[name] for uuid in charge.loads}
                cards = (card for card in self._view.node(name).cards if card.card.uuid in taken)
                whole[row] -= sum(gap(card, _NO_LOAD) == ALL for card in cards)
        return bool((whole // job.whole).sum() < len(job.pods))

    def _outranks_nobody(self, job: Job) -> bool:
        ledger = self._view.ledger
        return not ledger.claims and job.priority <= min(ledger.priorities, default=0)

    def _has_room(self, job: Job, among: Ints | None) -> bool:
        """Whether one of its pods would fit, if nothing were held."""
        for pod in (
            {self._evaluation.shape(p): p for p in job.pods}.values() if job.gang else job.pods
        ):
            reach = self.queue.reach(pod)
            rows = self._evaluation.fitting(pod, reach if among is None else among)
            if len(rows) and (among is None or np.isin(rows, reach).any()):
                return True
        return False

    def _preferences(self, job: Job) -> Iterable[Callable[[GpuPod], Ints]]:
        """The sets of nodes to try, in turn."""
        reach, rows_of = self.queue.reach, self._evaluation.index.rows_of
        narrowed = self.queue.domains.narrowed
        if job.planned:
            planned = rows_of([job.planned])
            yield lambda pod: np.intersect1d(reach(pod), planned)
        if setback := self.plans.setbacks.get(job.name):
            failed = rows_of(setback.nodes)
            yield from narrowed(job.pods, lambda pod: np.setdiff1d(reach(pod), failed))
        if self._view.planned_drains and job.pods[0].gang:  # Or it might take a rack that is due.
            drained = self._evaluation.drained_first
            yield from narrowed(job.pods, lambda pod: reach(pod)[~drained(pod, reach(pod))])
        yield from narrowed(job.pods, reach)

    def yielding_to(self, job: Job) -> list[Charge]:
        """The job's own claims, and the room that lesser jobs were promised but have not taken."""
        view, found = self._view, []
        if self._outranks_nobody(job):
            return []
        own, team = {pod.uid for pod in job.pods}, view.quotas.team(job.party.payer)
        owed = self._evaluation.quota_cost.owed(job.pods)
        for uid in view.ledger.reservations:
            charge = view.ledger.tentative[uid]
            if uid in own:
                found.append(charge)
            elif len(found) < _NODES_TAKEN_BACK and (
                (charge.priority < job.priority and self._priority_counts(team, charge))
                or (charge.stage is Stage.CLAIMED and self._guarantee_takes(team, owed, charge))
            ):
                gang = view.gangs.name_of(uid)
                if not (gang and view.gangs.get(gang).unfinished):
                    found.append(charge)
        return found

    def _priority_counts(self, team: Account, charge: Charge) -> bool:
        """Whether a higher priority of this team takes that hold or claim.

        It does not if a guarantee or a share covers that, or if it would itself borrow: it could
        not evict the pod, and might be evicted for it again and again.
        """
        if (other := self._view.quotas.team(charge.payer)) is team:
            return True
        if team.quota.in_tree or other.quota.in_tree:
            return False
        borrows = team.quota.elastic and min(team.unused().values(), default=0) <= 0
        return not other.quota.elastic or not (borrows or (other.min and not self._lent(charge)))

    def _guarantee_takes(self, team: Account, owed: Amounts | None, claim: Charge) -> bool:
        """A guarantee of T4s would only borrow an H100, and be evicted from it again."""
        quotas = self._view.quotas
        if owed is None or quotas.team(claim.payer) is team or not self._lent(claim):
            return False
        return all(owed.get(unit, 1) > 0 for unit in quotas.cost(claim))

    def _lent(self, charge: Charge) -> bool:
        """A claim is charged on top of its victims, which may be its own team's."""
        quotas, victims = self._view.quotas, map(self._view.ledger.get, charge.victims)
        team, gone = quotas.team(charge.payer), quotas.priced(filter(None, victims))
        borrowed = team.guarantee.borrowed(quotas.used_without(team, gone.values()))
        return bool(borrowed) and any(map(quotas.cost(charge).get, borrowed))
