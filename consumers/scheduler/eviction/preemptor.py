"""Makes room for the waiting jobs that may evict, one job at a time and in the queue's order."""

import heapq
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice, takewhile
from math import inf
from typing import NamedTuple

import numpy as np

from consumers.placement.defrag.moves import forget_spared
from consumers.placement.domains import needs_domain
from consumers.placement.index import Ints
from consumers.placement.trial import Reach, Work, finish, place
from consumers.scheduler.actions import Annotate, Evict
from consumers.scheduler.allocator import Allocator
from consumers.scheduler.eviction.claims import ClaimWatch, claim, claim_of, remaining_victims
from consumers.scheduler.eviction.moves import Moves
from consumers.scheduler.eviction.rules import Rights, VictimRule
from consumers.scheduler.eviction.search import Choice, Search
from consumers.scheduler.eviction.stalled import StalledGangs
from consumers.scheduler.lines import Job, Line, Party
from consumers.scheduler.order import Key, within_party
from consumers.state.gangs import is_expected
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.assignment import CLAIM_ANNOTATION
from pipeline.evictions import Cause

_RETRY_S, _LONGEST_RETRY_S = 2.0, 60.0
"""A budget can open, or a victim start, with no change that concerns the job."""
_SOON_S, _POLL_S, _TRIED_WITHIN_S = 0.2, 0.04, 1.0
_MEMBERS_A_SECOND = 1000
"""A large gang's right to evict is checked at this rate, and not in every step."""
_WORK_A_SLICE = 16
_PATIENCE, _LONG_SEARCHES = 2000, 4
"""After so much work a search goes on beside the others, unless so many do already."""
_FEW = 32
"""So many lines are looked at in each step, and so many of a band retry at the full rate."""
_NOBODY = VictimRule()

Right = Callable[[Job], VictimRule | None]


class _Retry(NamedTuple):
    due_at: float = -inf
    pause_s: float = _RETRY_S


class Preemptor:
    def __init__(self, view: View, allocator: Allocator, moves_per_hour: int) -> None:
        self._view = view
        self._allocator, self._ranking = allocator, allocator.ranking
        self._queue, self._evaluation = allocator.queue, allocator.queue.evaluation
        rights = Rights(
            view, self._evaluation.quota_cost, self._queue.shares, self._ranking.reserve_after_s
        )
        self._moves = Moves(view, self._evaluation, allocator.ranking.against, moves_per_hour)
        self.rights: list[Right] = [
            StalledGangs(view, self._queue).rule_for,
            rights.to_idle_pods,
            self._moves.rule_for,
            rights.to_its_share,
            rights.to_its_guarantee,
            rights.to_its_model,
            rights.by_priority,
        ]
        """They are tried in turn. The first three cost less than the loss of a pod that works."""
        self._claims = ClaimWatch(view, self._queue)
        self._retries: dict[str, _Retry] = {}
        """By the first job of each line: those behind it would find the same."""
        self._round: Work[Evict | None] | None = None
        self._long: dict[str, Work[Evict | None]] = {}
        self._due: dict[Party, list[tuple[Key, str]]] = {}
        """Heaps of the jobs that are to search. They outlast an eviction, and the parties' turns
        do not."""
        self._in_due: set[str] = set()
        self._unpolled: list[Line] = []
        self._promising: deque[str] = deque(maxlen=_FEW)
        """The last jobs for which victims were found."""
        self._evicting: Evict | None = None
        self._released: list[str] = []
        """The gated pods that kube-scheduler is to try before victims go for them."""
        self._tried_by = -inf
        self._unrestored: list[str] | None = None
        self._now, self._polled_at = 0.0, -inf

    @property
    def searching(self) -> bool:
        return not (self._evicting or self._awaits_try()) and bool(
            self._round or self._long or self._due
        )

    def make_room(self, now: float) -> list[Evict]:
        """One slice of a round through the queue. It rests while an eviction is under way."""
        if not self._queue.lines:
            self._forget_searches()
        if self._evicting or not self._queue.lines:
            self._round = None
            return []
        self._now = now
        if self._awaits_try():
            return []
        # Work that raises is not resumed.
        work, self._round = self._round or self._go_through_queue(), None
        if not self._slice_of(work):
            self._round = work
        if self._long and self.searching:
            work = self._long.pop(name := next(iter(self._long)))
            if name in self._queue.jobs and not self._slice_of(work):
                self._long[name] = work
        return [self._evicting] if self._evicting else []

    def _slice_of(self, work: Work[Evict | None]) -> bool:
        """Says whether it has ended."""
        try:
            for _ in range(_WORK_A_SLICE):
                next(work)
                if self._awaits_try():
                    break
        except StopIteration as end:
            self._evicting = end.value
            return True
        return False

    def done(self, action: Evict, now: float, *, failed: bool) -> None:
        if action is not self._evicting:
            return
        view, self._evicting = self._view, None
        gone = sum(uid in view.stopping or not view.resident(uid) for uid in action.victims)
        forget_spared(view, action.victims)
        self._moves.count(gone if action.cause is Cause.MOVE else 0)
        for entry in filter(None, (self._queue.entries.get(each.uid) for each in action.claims)):
            entry.has_evicted |= bool(gone)
        if failed:  # Soon, so that the victim that was refused is still passed over.
            self._retries[action.job] = _Retry(now + _RETRY_S, 2 * _RETRY_S)
        # Once anyone has been evicted, the claim stays.
        if action.victims and not gone and (own := claim_of(view, action.claims[0].uid)):
            left = remaining_victims(view, own).values()
            if left and not any(pod.terminating for pod in left):
                view.release(own.uid, Stage.CLAIMED)

    def unanswered(self) -> list[Evict]:
        return [self._evicting] if self._evicting else []

    def follow_claims(self, now: float) -> None:
        for name in self._claims.follow(now):
            self._retries.pop(name, None)

    def restore_claims(self) -> None:
        """After a restart, claim again the nodes that are written on waiting pods.

        It comes before the first answer, which could give their room away. The victims are chosen
        afresh, and those that were evicted are stopping or gone, so they cost nothing.
        """
        view, queue, rows_of = self._view, self._queue, self._evaluation.index.rows_of
        if self._unrestored == [] or not view.ready:
            return
        pods = filter(None, map(view.unbound.get, self._unrestored or view.unbound))
        pods_with_claims = [pod for pod in pods if pod.claim and pod.may_preempt]
        self._unrestored, self._now = [], max(self._now, view.now)
        if not pods_with_claims:
            return
        self._allocator.sync(self._now)
        self._evaluation.index.catch_up()
        jobs = {job.name: job for job in map(queue.job_of, pods_with_claims)}
        for job in sorted(jobs.values(), key=self._ranking.order(self._now).key):
            if any(view.node(pod.claim).refusal for pod in job.pods if pod.claim):
                self._unrestored += (pod.uid for pod in job.pods)  # Its node has yet to report.
            elif job.name in queue.jobs and not view.ledger.get(job.pods[0].uid):
                rules = (*filter(None, (right(job) for right in self.rights)), _NOBODY)
                runs = (self._search(job, r).run(lambda p: rows_of([p.claim or ""])) for r in rules)
                if choice := next(filter(None, map(finish, runs)), None):
                    claim(view, job, choice)

    def stand_by(self) -> None:
        self._unrestored, self._round, self._evicting = [], None, None
        self._forget_searches()

    def _forget_searches(self) -> None:
        for each in (self._long, self._due, self._in_due):
            each.clear()

    def start_from(self, other: "Preemptor") -> None:
        """The claims are in the copied ledger already."""
        self._unrestored, self._moves.moved_at = [], other._moves.moved_at.copy()

    def retry_all(self) -> None:
        self._retries.clear()

    def take_over(self) -> None:
        self._unrestored, self._retries = None, {}

    def _go_through_queue(self) -> Work[Evict | None]:
        yield from self._note_due()
        searched: set[Job] = set()
        while self._due and not (searched and self._queue.lines.headed_anew):
            if (job := self._next_due()) is None:
                continue
            searched.add(job)
            work = self._make_room_for(job, searched)
            try:
                for number in count():
                    if number >= _PATIENCE and len(self._long) < _LONG_SEARCHES:
                        self._long[job.name] = work
                        break
                    yield next(work)
            except StopIteration as end:
                action: Evict | None = end.value
                if action:
                    return action
        return None

    def _next_due(self) -> Job | None:
        """None if it no longer waits."""
        jobs, key = self._queue.jobs, self._ranking.order(self._now).key

        def place_of(party: Party) -> tuple[object, ...]:
            job = jobs.get(self._due[party][0][1])
            return key(job) if job else ()

        party = min(self._due, key=place_of)
        self._in_due.remove(name := heapq.heappop(self._due[party])[1])
        if not self._due[party]:
            del self._due[party]
        return jobs.get(name)

    def _note_due(self) -> Work[None]:
        for number, job in enumerate(self._polled(), 1):
            retry = self._retries.get(job.name, _Retry())
            if retry.due_at <= self._now and job.name not in self._in_due:
                if self._has_right(job):
                    self._in_due.add(job.name)
                    key = within_party(self._ranking.order(self._now).key(job))
                    heapq.heappush(self._due.setdefault(job.party, []), (key, job.name))
                elif len(job.pods) > _FEW:
                    due_at = self._now + len(job.pods) / _MEMBERS_A_SECOND
                    self._retries[job.name] = retry._replace(due_at=due_at)
            if not number % _FEW:
                yield

    def _polled(self) -> list[Job]:
        """The first jobs of all lines; or of many, those that have changed and a few in turn."""
        lines, jobs = self._queue.lines, self._queue.jobs
        if not self._unpolled or len(lines) <= _FEW:
            self._unpolled = list(lines.values())
            heads = {line.jobs[0].name for line in self._unpolled}
            self._retries = {name: each for name, each in self._retries.items() if name in heads}
        polled = set(lines.headed_anew)
        if len(lines) <= _FEW or self._now >= self._polled_at + _POLL_S:
            self._polled_at = self._now
            polled.update(self._unpolled[-_FEW:])
            del self._unpolled[-_FEW:]
        polled.update(lines[jobs[name].shape] for name in self._promising if name in jobs)
        lines.headed_anew.clear()
        return [line.jobs[0] for line in polled if line.jobs]

    def _make_room_for(self, job: Job, searched: Container[Job]) -> Work[Evict | None]:
        pause_s = self._retries.get(job.name, _Retry()).pause_s
        self._retries[job.name] = _Retry(
            self._now + pause_s * self._crowd(job), min(2 * pause_s, _LONGEST_RETRY_S)
        )
        for right in self.rights:
            rule = right(job) if self._may_evict(job) else None
            if rule and (found := (yield from self._choose(job, rule))):
                self._promising.append(job.name)
                if found[0].victims and (untried := self._queue.to_be_tried(job)):
                    if not (yield from self._have_tried(untried)) or self._overtaken(job):
                        return None
                    if self._queue.surprised(job):
                        return (yield from self._make_room_for(job, searched))
                if found[0].leaving:
                    yield from self._offer_ahead(job, searched)
                return self._claim(job, right, *found)
        if job.name in self._queue.jobs:
            holders = (each.job for each in self._ranking.binding(self._now, job))
            self._queue.have_tried(holders, self._now)
        return None

    def _overtaken(self, job: Job) -> bool:
        """A job ahead has been tried meanwhile, and so has the first right to these victims."""
        key, anew = self._ranking.order(self._now).key, self._queue.lines.headed_anew
        heads = (line.jobs[0] for line in anew)
        if overtaken := any(key(each) < key(job) and self._has_right(each) for each in heads):
            self._retries.pop(job.name, None)
        return overtaken

    def _have_tried(self, uids: list[str]) -> Work[bool]:
        """Nobody goes before kube-scheduler has tried the job, as it may know of an obstacle."""
        self._queue.due |= dict.fromkeys(uids, self._now)
        self._released, self._tried_by = uids, self._now + _TRIED_WITHIN_S
        yield
        self._released = []
        return all(map(self._was_tried, uids))

    def _was_tried(self, uid: str) -> bool:
        return uid not in self._queue.entries or self._queue.entries[uid].tried

    def _awaits_try(self) -> bool:
        return self._now < self._tried_by and not all(map(self._was_tried, self._released))

    def _crowd(self, job: Job) -> float:
        """By how much its pauses are longer, so that a band of any size costs the same."""
        line = self._queue.lines.get(job.shape)
        band = self._queue.lines.bands[line.band] if line else []
        if not line or len(band) <= _FEW or job.age < band[_FEW].jobs[0].age:
            return 1
        able = self._ranking.order(self._now).able
        return 1 if line in islice(filter(able, band), _FEW) else len(band) / _FEW

    def _offer_ahead(self, job: Job, searched: Container[Job]) -> Work[None]:
        """The room of stopping pods goes first to the jobs ahead, though they are not due yet."""
        order = self._ranking.order(self._now)
        heads = (line.jobs[0] for line in order.in_order(self._queue.lines.bands.items()))
        for other in list(takewhile(lambda each: order.key(each) < order.key(job), heads)):
            if other not in searched and self._has_right(other):
                self._claim_for_free(other)
                yield

    def _has_right(self, job: Job) -> bool:
        searching = job.name in self._long
        return not searching and any(right(job) for right in self.rights) and self._may_evict(job)

    def _may_evict(self, job: Job) -> bool:
        """It still waits, is not on its way to kube-scheduler, and awaits no victims already."""
        view, entries = self._view, [self._queue.entries.get(pod.uid) for pod in job.pods]
        current = self._queue.jobs.get(job.name)
        if current is None or [p.uid for p in current.pods] != [p.uid for p in job.pods]:
            return False
        to_come = all(is_expected(pod.uid) for pod in job.pods)
        if to_come or self._allocator.plans.paused(job, self._now):
            return False
        if not all(
            e and not e.comes_by_itself and e.pod.may_preempt and e.barred_until <= self._now
            for e in entries
        ):
            return False
        # The watch has yet to show what had ended before this pod came.
        if any(pod.uid in view.unwatched for pod in job.pods):
            return False
        own = claim_of(view, job.pods[0].uid)
        return own is None or not all(v.terminating for v in remaining_victims(view, own).values())

    def _choose(self, job: Job, rule: VictimRule) -> Work[tuple[Choice, Sequence[str]] | None]:
        """With the victims that kube-scheduler has named, where it alone knows why they must go."""
        entry, met_budget = self._queue.entries[job.pods[0].uid], False
        if self._fits_after_claims(job):
            return None
        for reach, required in list(self._where(job)):
            search = self._search(job, rule, required)
            if choice := (yield from search.run(reach)):
                entry.budget_blocks = False
                return choice, required
            met_budget |= search.met_budget
        if rule.cause is Cause.BORROWED:
            entry.budget_blocks = False
            for reach, required in list(self._where(job)) if met_budget else ():
                if (yield from self._search(job, rule, required, keep_budgets=False).run(reach)):
                    entry.budget_blocks = True
                    break
        return None

    def _fits_after_claims(self, job: Job) -> bool:
        """Under affinity or spread, the start of a pod that has a claim may open a node."""
        others = set(self._view.ledger.claims).difference(pod.uid for pod in job.pods)
        if not (others and any(pod.constraints.order_matters for pod in job.pods)):
            return False
        self._evaluation.index.catch_up()
        held = self._ranking.against(job, self._now)
        return bool(place(self._evaluation, job.pods, self._queue.reach, held, assumed=others))

    def _where(self, job: Job) -> Iterator[tuple[Reach, Sequence[str]]]:
        """The sets of nodes to search in turn, each with the pods that have to go there."""
        queue, rows_of = self._queue, self._evaluation.index.rows_of
        if not all(pod.uid in queue.entries for pod in job.pods):
            return
        self._evaluation.index.catch_up()
        rows = {pod.uid: queue.sure_reach(pod, with_proposed=len(job.pods) > 1) for pod in job.pods}
        for each in queue.domains.for_victims(job.pods, partial(_rows_for, rows)):
            yield each, ()
        if len(job.pods) == 1 and not needs_domain(job.pods):
            entry = queue.entries[uid := job.pods[0].uid]
            for node, victims in entry.proposed.items():
                only, there = rows_of([node]), any(map(self._view.resident, victims))
                in_vain = entry.has_evicted and node in entry.declined
                if there and not in_vain and not np.isin(only, rows[uid]).all():
                    yield partial(_rows_for, {uid: only}), victims

    def _search(
        self, job: Job, rule: VictimRule, required: Sequence[str] = (), *, keep_budgets: bool = True
    ) -> Search:
        self._evaluation.index.catch_up()
        return Search(
            self._view,
            self._evaluation,
            job.pods,
            rule,
            held=self._ranking.against(job, self._now)(),
            yielding=self._allocator.yielding_to(job),
            required=required,
            keep_budgets=keep_budgets,
        )

    def _claim(
        self, job: Job, right: Right, choice: Choice, required: Sequence[str]
    ) -> Evict | None:
        """The cluster has moved on during the search, so its result is checked once more."""
        view = self._view
        self._allocator.allocate(self._now)
        rule = right(job) if self._may_evict(job) else None
        if rule is None or (confirmed := self._search(job, rule).confirm(choice)) is None:
            retry = self._retries.get(job.name, _Retry())
            self._retries[job.name] = retry._replace(due_at=self._now + _SOON_S)
            return None
        claim(view, job, confirmed)
        if confirmed.victims:
            rule.prepare(confirmed.victims)
            self._note_repelled(job, confirmed)
        own, begun = claim_of(view, job.pods[0].uid), False
        victims = rule.in_order(confirmed.victims)

        def needed() -> bool:
            nonlocal begun
            self._allocator.allocate(max(self._now, view.now))
            # Each filter call takes the claim back and makes it again, so it is compared by value.
            if claim_of(view, job.pods[0].uid) != own:
                return False
            rest = [c for c in victims if view.resident(c.uid) and c.uid not in view.stopping]
            # An idle pod may have woken, or a team may have ceased to borrow.
            if not rule.still_allows(rest if begun else victims, begun=begun):
                return False
            again, begun = begun and len(job.pods) > 1, True
            return again or bool(required) or not self._claim_for_free(job)

        real = (each for each in confirmed.placed if not is_expected(each.pod.uid))
        return Evict(
            [charge.uid for charge in victims],
            rule.cause,
            rule.text.format(node=confirmed.placed[0].node, job=job.title),
            job.name,
            [Annotate(p.uid, p.key, {CLAIM_ANNOTATION: node}) for p, node, _ in real],
            needed,
            job.title.removeprefix("the gang "),
        )

    def _note_repelled(self, job: Job, choice: Choice) -> None:
        residents = self._view.residents
        terms = {t for c in choice.victims for t in residents.all[c.uid].constraints.anti_affinity}
        for entry in (self._queue.entries[pod.uid] for pod in job.pods):
            repelled = any(residents.selects(term, entry.pod.resident) for term in terms)
            entry.deaf = repelled and entry.tried and not entry.offered

    def _claim_for_free(self, job: Job) -> bool:
        """Pods that have begun to stop since the search may make its room without victims."""
        view = self._view
        for reach, required in (
            self._where(job) if view.stopping.nodes or view.lingering_nodes() else ()
        ):
            if not required and (choice := finish(self._search(job, _NOBODY).for_free(reach))):
                claim(view, job, choice)
                for pod, node, _ in choice.placed:
                    view.unwritten.setdefault(pod.uid, {})[CLAIM_ANNOTATION] = node
                return True
        return False


def _rows_for(rows: Mapping[str, Ints], pod: GpuPod) -> Ints:
    return rows[pod.uid]
