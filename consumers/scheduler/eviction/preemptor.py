"""Makes room for the waiting jobs that may evict, one job at a time and in the queue's order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from math import inf
from typing import NamedTuple

import numpy as np

from consumers.placement.defrag.moves import forget_spared
from consumers.placement.domains import needs_domain
from consumers.placement.index import Ints
from consumers.placement.trial import Reach, Work, finish, place
from consumers.scheduler.actions import Annotate, Cause, Evict
from consumers.scheduler.allocator import Allocator
from consumers.scheduler.eviction.claims import ClaimWatch, claim, claim_of, remaining_victims
from consumers.scheduler.eviction.moves import Moves
from consumers.scheduler.eviction.rules import Rights, VictimRule
from consumers.scheduler.eviction.search import Choice, Search
from consumers.scheduler.queue import Job
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.assignment import CLAIM_ANNOTATION

_RETRY_S, _LONGEST_RETRY_S = 2.0, 60.0
"""A budget can open, or a victim start, with no change that concerns the job."""
_SOON_S = 0.2
_DOMAINS_TRIED = 8
_WORK_A_SLICE = 16
_LINES_A_PAUSE = 32
_NOBODY = VictimRule()

Right = Callable[[Job], VictimRule | None]


class _Retry(NamedTuple):
    due_at: float = -inf
    pause_s: float = _RETRY_S


class Preemptor:
    def __init__(self, view: View, allocator: Allocator, moves_per_hour: int) -> None:
        self._view = view
        self._allocator = allocator
        self._queue, self._evaluation = allocator.queue, allocator.queue.evaluation
        rights = Rights(view, self._evaluation.quota_cost)
        self._moves = Moves(view, self._evaluation, allocator.earmarks_against, moves_per_hour)
        self.rights: list[Right] = [
            rights.to_idle_pods,
            self._moves.rule_for,
            rights.to_borrowed_quota,
            rights.by_priority,
        ]
        """They are tried in turn. The first two cost less than the loss of a pod that works."""
        self._claims = ClaimWatch(view, self._queue)
        self._retries: dict[str, _Retry] = {}
        """By the first job of each line: those behind it would find the same."""
        self._round: Work[Evict | None] | None = None
        self._evicting: Evict | None = None
        self._unrestored: list[str] | None = None
        self._now = 0.0

    @property
    def searching(self) -> bool:
        return self._round is not None

    def make_room(self, now: float) -> list[Evict]:
        """One slice of a round through the queue. It rests while an eviction is under way."""
        if self._evicting or not self._queue.lines:
            self._round = None
            return []
        self._now, self._round = now, self._round or self._go_through_queue()
        work, self._round = self._round, None  # A search that raises is not resumed.
        try:
            for _ in range(_WORK_A_SLICE):
                next(work)
        except StopIteration as end:
            self._evicting = end.value
            return [end.value] if end.value else []
        self._round = work
        return []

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
        for job in sorted(jobs.values(), key=self._allocator.order(self._now).key):
            if any(view.node(pod.claim).refusal for pod in job.pods if pod.claim):
                self._unrestored += (pod.uid for pod in job.pods)  # Its node has yet to report.
            elif job.name in queue.jobs and not view.ledger.get(job.pods[0].uid):
                rules = (*filter(None, (right(job) for right in self.rights)), _NOBODY)
                runs = (self._search(job, r).run(lambda p: rows_of([p.claim or ""])) for r in rules)
                if choice := next(filter(None, map(finish, runs)), None):
                    claim(view, job, choice)

    def stand_by(self) -> None:
        self._unrestored, self._round, self._evicting = [], None, None

    def take_over(self) -> None:
        self._unrestored, self._retries = None, {}

    def _go_through_queue(self) -> Work[Evict | None]:
        heads = {line.jobs[0].name: line.jobs[0] for line in self._queue.lines.values()}
        self._retries = {name: retry for name, retry in self._retries.items() if name in heads}
        due = []
        for number, job in enumerate(heads.values(), 1):
            is_due = self._retries.get(job.name, _Retry()).due_at <= self._now
            if is_due and any(right(job) for right in self.rights) and self._may_evict(job):
                due.append(job)
            if not number % _LINES_A_PAUSE:
                yield
        for job in sorted(due, key=self._allocator.order(self._now).key) if due else ():
            pause_s = self._retries.get(job.name, _Retry()).pause_s
            self._retries[job.name] = _Retry(
                self._now + pause_s, min(2 * pause_s, _LONGEST_RETRY_S)
            )
            for right in self.rights:
                rule = right(job) if self._may_evict(job) else None
                if rule and (found := (yield from self._choose(job, rule))):
                    if found[0].leaving:
                        yield from self._offer_ahead(job, set(heads.values()).difference(due))
                    if action := self._claim(job, right, *found):
                        return action
                    break
        return None

    def _offer_ahead(self, job: Job, pausing: Iterable[Job]) -> Work[None]:
        """The room of stopping pods goes first to the jobs ahead, though they are not due yet."""
        key = self._allocator.order(self._now).key
        for other in sorted((each for each in pausing if key(each) < key(job)), key=key):
            if any(right(other) for right in self.rights) and self._may_evict(other):
                self._claim_for_free(other)
                yield

    def _may_evict(self, job: Job) -> bool:
        """It still waits, kube-scheduler has tried it, and it does not wait for victims already."""
        view, entries = self._view, [self._queue.entries.get(pod.uid) for pod in job.pods]
        current = self._queue.jobs.get(job.name)
        if current is None or [p.uid for p in current.pods] != [p.uid for p in job.pods]:
            return False
        if self._allocator.plans.paused(job, self._now):
            return False
        if not all(
            e and e.tried and e.pod.may_preempt and e.barred_until <= self._now for e in entries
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
        held = self._allocator.earmarks_against(job, self._now)
        return bool(place(self._evaluation, job.pods, self._queue.reach, held, assumed=others))

    def _where(self, job: Job) -> Iterator[tuple[Reach, Sequence[str]]]:
        """The sets of nodes to search in turn, each with the pods that have to go there."""
        queue, rows_of = self._queue, self._evaluation.index.rows_of
        if not all(pod.uid in queue.entries for pod in job.pods):
            return
        self._evaluation.index.catch_up()
        rows = {pod.uid: queue.sure_reach(pod, with_proposed=len(job.pods) > 1) for pod in job.pods}
        reach = partial(_rows_for, rows)
        domains = queue.domains.narrowed(job.pods, reach, now=False)
        for each in islice(domains, _DOMAINS_TRIED) if needs_domain(job.pods) else [reach]:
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
            held=self._allocator.earmarks_against(job, self._now)(),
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

        def needed() -> bool:
            nonlocal begun
            self._allocator.allocate(max(self._now, view.now))
            # Each filter call takes the claim back and makes it again, so it is compared by value.
            if claim_of(view, job.pods[0].uid) != own:
                return False
            if not (begun or rule.allows(confirmed.victims)):  # An idle pod may have woken.
                return False
            again, begun = begun and len(job.pods) > 1, True
            return again or bool(required) or not self._claim_for_free(job)

        return Evict(
            [charge.uid for charge in confirmed.victims],
            rule.cause,
            rule.text.format(node=confirmed.placed[0].node, job=job.title),
            job.name,
            [Annotate(p.uid, p.key, {CLAIM_ANNOTATION: node}) for p, node, _ in confirmed.placed],
            needed,
        )

    def _note_repelled(self, job: Job, choice: Choice) -> None:
        residents = self._view.residents
        terms = {t for c in choice.victims for t in residents.all[c.uid].constraints.anti_affinity}
        for entry in (self._queue.entries[pod.uid] for pod in job.pods):
            repelled = any(residents.selects(term, entry.pod.resident) for term in terms)
            entry.deaf = repelled and not entry.offered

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
