"""Gives free room to whoever is next, before anybody else can ask for it."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from consumers.placement.evaluation import Earmarked, Placed, no_earmarks
from consumers.placement.fit.card import gap
from consumers.placement.index import Ints
from consumers.placement.trial import place
from consumers.scheduler.earmark_finder import EarmarkFinder
from consumers.scheduler.earmarks import Earmark, Earmarks
from consumers.scheduler.gang_plans import GangPlans
from consumers.scheduler.order import Order, last_of
from consumers.scheduler.own_room import in_own_room
from consumers.scheduler.queue import Job, Line, Queue
from consumers.state.ledger import Charge, Reason, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.quotas import total
from consumers.state.reader import Reader
from consumers.state.refusals import Refusal
from consumers.state.view import SWEEP_S, View
from pipeline.assignment import Load
from pipeline.request import ALL

_LOOKS_A_SLICE, _LOOKS_A_PLACEMENT = 32, 2
_FRESH_FOR_S = 1.0
_NODES_TAKEN_BACK = 128
_COMES_WITHIN_S = 1.0
_NO_LOAD = Load()


class _Opened(NamedTuple):
    """The nodes that have gained room, and the most that any one of them has."""

    rows: Ints
    empty_cards: float
    free_mib: float


class Allocator:
    def __init__(
        self, view: View, reader: Reader, queue: Queue, plans: GangPlans, reserve_after_s: float
    ) -> None:
        self._view = view
        self._reader = reader
        self._evaluation = queue.evaluation
        self._reserve_after_s = reserve_after_s
        self.queue = queue
        self.plans = plans
        self.earmark_finder = EarmarkFinder(view, queue)
        self._roomier: set[str] = set()
        self._looked: set[Line] = set()
        """The lines that cannot use `_roomier`, while a pass is under way."""
        self._version, self._retried_at = -1, -np.inf
        self._neighbours = -1
        self._held: set[tuple[str, str]] = set()
        self._current: tuple[int, float, Order, Earmarks] | None = None

    def sync(self, now: float) -> None:
        self.queue.sync(now, self.plans.plans)
        if self.plans.plans or self.plans.setbacks:
            self.plans.follow(now)
            self.queue.sync(now, self.plans.plans)

    def allocate(self, now: float) -> bool:
        """One slice of a pass through the queue. Says whether more is left."""
        self.sync(now)
        queue, roomier = self.queue, self._reader.take_roomier()
        if not queue.lines:
            self._roomier.clear()
            self._view.quotas.spoken_for = {}
            return False
        retry = now - self._retried_at >= _FRESH_FOR_S and not self._looked
        stirred = self._neighbours != self._view.residents.changes and not self._looked
        if stirred:
            self._neighbours = self._view.residents.changes
            minding = [line for line in queue.lines.values() if line.minds_neighbours]
            for line in minding:
                line.unsettled = True
            stirred = bool(minding)
        if not (roomier or retry or stirred or self._looked or self._version != queue.version):
            return False
        self._evaluation.index.catch_up()
        if roomier:
            self._current = None
        blocked = [line for line in queue.lines.values() if line.blocked]
        if retry:  # Time alone changes the order, and with it who has to respect whose hold.
            self._retried_at = now
            for line in blocked:
                kept_from = line.kept_from
                if not (kept_from and kept_from <= self._earmarks_on(line.jobs[0], now)):
                    line.unsettled = True
        elif blocked:
            roomier |= self._let_go(blocked, now)
        if roomier:
            self._roomier |= roomier
            self._looked.clear()
        version = queue.version
        if self._pass(now):
            self._version = -1
            return True
        self._roomier.clear()
        self._looked.clear()
        self._version = version
        return False

    def order(self, now: float) -> Order:
        return self._now(now)[0]

    def earmarks_against(self, job: Job, now: float) -> Callable[[], Earmarked]:
        """A lazy map of the room that is earmarked for jobs ahead of this one."""
        if not self.queue.lines:
            return no_earmarks

        def work_out() -> Earmarked:
            # What it was given, or has evicted others for, is not taken away again.
            own = filter(None, (self._view.ledger.get(pod.uid) for pod in job.pods))
            mine = {charge.node for charge in own}
            return {n: c for n, c in self._now(now)[1].against(job).items() if n not in mine}

        return cache(work_out)

    def earmarks(self, now: float, job: Job | None = None) -> list[Earmark]:
        """Those that bind this job; or else those that bind the least important pod there is."""
        self._evaluation.index.catch_up()
        order, earmarks = self._now(now)
        if job:
            return [
                earmark
                for earmark in earmarks.binding(order.key(job))
                if earmark.job.name != job.name
            ]
        waiting = (line.jobs[0].priority for line in self.queue.lines.values())
        lowest = min((*waiting, *self._view.ledger.priorities), default=0)
        return earmarks.binding(last_of(lowest))

    def all_earmarks(self, now: float) -> list[Earmark]:
        """With those that bind only priorities which no pod has yet."""
        self._evaluation.index.catch_up()
        return self._now(now)[1].binding(last_of(-(2**31)))

    def reserve(self, job: Job, placed: Sequence[Placed], now: float) -> None:
        view, together = self._view, len(placed) > 1
        until = now + (self.plans.seconds_for(job.name) if together else view.settings.hold_s)
        if any(self.queue.entries[pod.uid].deaf for pod in job.pods):
            until += SWEEP_S
        charges = [charge_for(*each, Stage.HELD) for each in placed]
        view.reserve(job.name, charges, Reason.TURN, until)
        if together:
            self.plans.begin(job.name, placed)
        for pod, node, _ in placed:
            entry = self.queue.entries[pod.uid]
            entry.turn = until, node
            # kube-scheduler is about to ask about a new pod anyway.
            self.queue.due[pod.uid] = now if entry.tried else now + _COMES_WITHIN_S

    def _now(self, now: float) -> tuple[Order, Earmarks]:
        queue, current = self.queue, self._current
        if current is None or current[0] != queue.version or now - current[1] >= _FRESH_FOR_S:
            wall_s, lines = self._view.wall_s(now), list(queue.lines.values())
            possible = partial(self.earmark_finder.possible, wall_s=wall_s)
            guaranteed = self._guaranteed if self._view.quotas.teams else None
            if self._view.quotas.objects:
                lines = self._within_quota(lines, possible)
            order = Order(lines, wall_s, self._reserve_after_s, possible, guaranteed)
            earmarks = Earmarks(
                self.earmark_finder, lines, order, wall_s, partial(self._may_earmark, now)
            )
            current = self._current = queue.version, now, order, earmarks
        return current[2:]

    def _let_go(self, blocked: Sequence[Line], now: float) -> set[str]:
        """The nodes on which less is held from these lines than when they last looked."""
        order, earmarks = self._now(now)
        last = max(order.key(line.jobs[0]) for line in blocked)
        before = self._held
        self._held = {
            (c.node, c.uid) for earmark in earmarks.binding(last) for c in earmark.charges
        }
        return {node for node, _ in before - self._held}

    def _guaranteed(self, job: Job) -> bool:
        return self._evaluation.quota_cost.guaranteed(job.pods)

    def _within_quota(self, lines: Sequence[Line], possible: Callable[[Line], bool]) -> list[Line]:
        """Those that their quota does not stop. What an owner waits for is no longer lent."""
        quotas, quota_cost = self._view.quotas, self._evaluation.quota_cost
        quotas.spoken_for = {}
        stops = {line: quota_cost.stops(line.jobs[0].pods) for line in lines}
        owed = {
            quotas.teams[job.pods[0].namespace]: quota_cost.least(job.pods)
            for line, refusal in stops.items()
            # Also while the pool has enough, or a borrower would get a turn and then be refused.
            if refusal in (None, Refusal.NOTHING_TO_BORROW)
            and self._guaranteed(job := line.jobs[0])
            and job.pods[0].uid not in self._view.ledger.claims
            and possible(line)
        }
        quotas.spoken_for = total(owed.values())
        return [
            line
            for line, refusal in stops.items()
            if not (refusal or (owed and quota_cost.stops(line.jobs[0].pods)))
        ]

    def _may_earmark(self, now: float, job: Job) -> bool:
        return not (job.pods[0].uid in self._view.ledger.claims or self.plans.paused(job, now))

    def _pass(self, now: float) -> bool:
        opened = self._opened()
        lines = [
            line
            for line in self.queue.lines.values()
            if line not in self._looked and self._worth_a_look(line, opened)
        ]
        if not lines:
            return False
        key = self.order(now).key
        limited, stops = bool(self._view.quotas.objects), self._evaluation.quota_cost.stops
        if limited:
            for line in (line for line in lines if stops(line.jobs[0].pods)):
                line.unsettled = True  # Quota room can appear with no node gaining any.
                self._looked.add(line)
        heap = [(key(line.jobs[0]), 0, line) for line in lines if line not in self._looked]
        heapq.heapify(heap)
        looks = 0
        while heap and looks < _LOOKS_A_SLICE:
            place, at, line = heapq.heappop(heap)
            job = line.jobs[at]
            if limited and key(job) > place:  # Its team has used up its guarantee meanwhile.
                heapq.heappush(heap, (key(job), at, line))
                continue
            if len(job.pods) > 1 and (self.plans.paused(job, now) or self.plans.crowded(job)):
                line.unsettled, at = True, at + 1
            elif placed := self._try(line, job, opened.rows, now):
                self.reserve(job, placed, now)
                self._evaluation.index.catch_up()
                self.sync(now)
                if self._reader.released:  # Lesser jobs gave way, and stand in their lines again.
                    return True
                opened, looks = self._opened(), looks + _LOOKS_A_PLACEMENT
                heap = [
                    i for i in heap if i[1] < len(i[2].jobs) and self._worth_a_look(i[2], opened)
                ]
                heapq.heapify(heap)
            else:
                line.unsettled, at, looks = at > 0, len(line.jobs), looks + 1
                line.unsettled |= limited and bool(stops(job.pods))
            if at < len(line.jobs):
                heapq.heappush(heap, (key(line.jobs[at]), at, line))
            else:
                self._looked.add(line)
        return bool(heap)

    def _opened(self) -> _Opened:
        index = self._evaluation.index
        rows = index.rows_of(sorted(self._roomier))
        if not len(rows):
            return _Opened(rows, 0, 0)
        cards = index.take(rows).cards
        if self._view.ledger.claims or cards.layout.any():  # The arrays do not show this room.
            return _Opened(rows, np.inf, np.inf)
        return _Opened(rows, (cards.gap == ALL).sum(axis=0).max(), cards.free_mib.max())

    def _worth_a_look(self, line: Line, opened: _Opened) -> bool:
        """Most lines are ruled out by a few numbers, however many different lines there are."""
        if not (line.unsettled or len(opened.rows)):
            return False
        job, pods = line.jobs[0], line.jobs[0].pods
        if line.unsettled or len(pods) > 1 or pods[0].request is None:
            if self._outranks_nobody(job) and self._short_of_cards(job, {}):
                line.unsettled = line.blocked = False
                return False
            return line.unsettled or bool(opened.empty_cards or opened.free_mib)
        return all(
            ask.count <= opened.empty_cards
            if ask.cores == ALL
            else (ask.memory_mib or 1) <= opened.free_mib
            for ask in pods[0].request.asks
        )

    def _try(self, line: Line, job: Job, open_rows: Ints, now: float) -> list[Placed] | None:
        view, own = self._view, {pod.uid for pod in job.pods}
        # Room that another has yet to get from its victims is of no use now.
        lesser = [
            charge
            for charge in self.yielding_to(job)
            if charge.uid in own or not any(map(view.resident, charge.victims))
        ]
        if not (
            line.unsettled
            or any(charge.node in self._roomier for charge in lesser)
            or self._has_room(job, open_rows)
        ):
            return None
        held = self.earmarks_against(job, now)
        short = job.whole and self._short_of_cards(job, held())
        for narrowed in () if short else self._preferences(job):
            if placed := place(self._evaluation, job.pods, narrowed, held):
                line.unsettled = True
                return placed
        if lesser and (found := self._in_place_of(lesser, job, held)):
            placed, lesser = found
            used = {each.node for each in placed}
            for charge in (charge for charge in lesser if charge.node in used):
                if plan := self.plans.of(charge.uid):
                    self.plans.abort(plan, "a pod of higher priority needs its room")
                self._view.release(charge.uid, charge.stage)
            line.unsettled = True
            return placed
        claims = [charge for charge in lesser if charge.uid in own]
        if len(claims) == len(own) and (
            placed := in_own_room(view, self._evaluation, job.pods, claims)
        ):
            return placed
        line.blocked = bool(short and held()) or self._has_room(job, None)
        if line.blocked:
            self._held |= {(c.node, c.uid) for charges in held().values() for c in charges}
            plain = len(job.pods) == 1 and not (lesser or self._view.quotas.objects)
            line.kept_from = self._earmarks_on(job, now) if plain else None
        return None

    def _earmarks_on(self, job: Job, now: float) -> frozenset[object]:
        order, earmarks = self._now(now)
        return earmarks.marks(order.key(job))

    def _in_place_of(
        self, lesser: list[Charge], job: Job, held: Callable[[], Earmarked]
    ) -> tuple[list[Placed], list[Charge]] | None:
        """Its place if these gave way, less the gangs that need not: all their members would."""

        def without(gone: list[Charge]) -> list[Placed] | None:
            anywhere = self.queue.domains.narrowed(job.pods, self.queue.reach, now=False)
            found = (place(self._evaluation, job.pods, reach, held, gone) for reach in anywhere)
            return next(filter(None, found), None)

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
        yield from narrowed(job.pods, reach)

    def yielding_to(self, job: Job) -> list[Charge]:
        """The job's own claims, and the room that lesser jobs were promised but have not taken."""
        view, found = self._view, []
        own, namespace = {pod.uid for pod in job.pods}, job.pods[0].namespace
        if self._outranks_nobody(job):
            return []
        guaranteed = self._guaranteed(job)
        for uid in view.ledger.reservations:
            charge = view.ledger.tentative[uid]
            if uid in own:
                found.append(charge)
            elif len(found) < _NODES_TAKEN_BACK and (
                (charge.priority < job.priority and not view.quotas.protects(charge, namespace))
                or (
                    guaranteed
                    and charge.stage is Stage.CLAIMED
                    and view.quotas.borrows(charge, namespace)
                )
            ):
                gang = view.gangs.name_of(uid)
                if not (gang and view.gangs.get(gang).unfinished):
                    found.append(charge)
        return found
