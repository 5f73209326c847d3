"""The answers to kube-scheduler's calls about one GPU pod: filter, prioritize, preempt and bind."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress

import numpy as np

from consumers.placement.evaluation import Earmarked, Placed, charged
from consumers.placement.fit.card import FITS, RANK
from consumers.placement.index import NO_ROW, Ints
from consumers.scheduler.allocator import Allocator
from consumers.scheduler.gang_plans import GangPlan
from consumers.scheduler.lines import Job
from consumers.scheduler.offers import packed
from consumers.scheduler.own_room import as_promised, in_own_room
from consumers.scheduler.readiness import obstacle
from consumers.scheduler.shortlist import Shortlist, needs_no_scores
from consumers.scheduler.verdicts import SCORED_NODES, Reasons, Refused, Verdict, everywhere, graded
from consumers.state.gangs import is_expected
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from consumers.state.refusals import BESIDE_CARDS, Refusal
from consumers.state.view import View
from pipeline.assignment import Assignment

_SHAPES_KEPT = 128
_NOT_BY_SHAPE = frozenset((Refusal.RESERVED, Refusal.QUEUED, *BESIDE_CARDS))
"""They depend on a pod's place in the queue, or on promises that the scheduler does not know."""


class Placer:
    def __init__(
        self,
        view: View,
        allocator: Allocator,
        shortlist: Shortlist,
        restore_claims: Callable[[], None],
    ) -> None:
        self._view = view
        self._allocator = allocator
        self._shortlist = shortlist
        self._restore_claims = restore_claims
        self._queue, self._plans = allocator.queue, allocator.plans
        self._evaluation = self._queue.evaluation
        self._index = self._evaluation.index
        self._reasons = Reasons(view, self._evaluation)
        self._moment: object = None
        self._turned_away: dict[object, Refused] = {}

    def filter(
        self,
        pod: GpuPod,
        names: Sequence[str],
        *,
        now: float,
        barred: Mapping[str, str] | None = None,
    ) -> Verdict:
        """`barred` has the nodes that the caller rules out, with the reasons."""
        if self._outdated_nominee(pod, names):
            return everywhere(names, Refusal.QUEUED, None).verdict
        if names and pod.host.others:
            self._view.leave_uncounted(pod, names[0])
        ruled_out = list(barred or ())
        if pod.gang and not self._plans.of(pod.uid):
            barred = dict.fromkeys(self._outside(pod, names), Refusal.DOMAIN.value) | dict(
                barred or {}
            )
        names = [name for name in names if name not in barred] if barred else names
        if shut := self._obstacle(pod):
            self._view.release(pod.uid, Stage.HELD)
            result: Verdict | Refused = everywhere(names, shut, None)
        else:
            result = self._filter(pod, names, now)
        if isinstance(result, Verdict):
            self._queue.passed(pod)
            return Verdict(result.passed, result.refused | dict(barred)) if barred else result
        verdict, counts, offer = result
        if barred:
            verdict = Verdict([], verdict.refused | dict(barred))
            counts = dict(Counter(verdict.refused.values()))
        self._queue.told(pod, counts)
        self._queue.refused(pod, counts, offer)
        if ruled_out:
            self._queue.decline(pod.uid, *ruled_out)
        return verdict

    def prioritize(self, pod: GpuPod, names: Sequence[str], *, now: float) -> dict[str, int]:
        """Hold the best node, and grade the runners-up so that a pod's preferences still count."""
        if self._obstacle(pod) or self._in_gang(pod, now):
            return {}
        held = self._held(pod, now)
        own = self._view.release(pod.uid, Stage.HELD)
        rows = self._evaluation.rows(names)
        rows = rows[self._evaluation.judge(pod, rows, lambda: held, self._contested) == FITS]
        if not len(rows):
            return {}
        ranked = self._evaluation.ranked(pod, rows, SCORED_NODES)
        self._promise(pod, ranked[0], Stage.HELD, held, now, own)
        return graded(ranked)

    def preempt(self, pod: GpuPod, victims: Mapping[str, Sequence[str]]) -> None:
        """kube-scheduler would evict these, by node. It is only a hint for our own search."""
        if not self._obstacle(pod):
            self._queue.proposed(pod, victims)

    def begin_bind(self, pod: GpuPod, node: str, *, now: float) -> Assignment | str:
        """Repeat every check, since filter may have been skipped, and charge; or say why not."""
        if shut := self._obstacle(pod):
            self._view.release(pod.uid, Stage.HELD)
            return shut
        own = self._view.ledger.get(pod.uid)
        # Its own hold shows that it was this pod's turn.
        behind = not (own and own.stage is Stage.HELD) and self._allocator.allocate(now)
        if refusal := self._in_gang(pod, now):
            return refusal
        if pod.gang and self._outside(pod, [node]):
            return Refusal.DOMAIN
        own = self._view.ledger.get(pod.uid)
        held = {} if own and own.node == node else self._held(pod, now)
        if own:
            self._view.release(pod.uid, own.stage)
        result = self._evaluation.refusal(pod, node, offered=True) or (
            Refusal.QUEUED
            if behind and not own
            else self._promise(pod, node, Stage.BINDING, held, now, own)
        )
        if isinstance(result, Assignment):
            self._queue.passed(pod)
            self._queue.binding(pod.uid, now)
        elif pod.uid in self._queue.entries:
            self._queue.refused(pod, {result: 1}, None)
        if isinstance(result, Refusal) and own and own.stage is Stage.CLAIMED:
            self._view.nominate(own)
        return result

    def begin_gang_bind(self, plan: GangPlan, *, now: float) -> dict[str, Assignment] | str:
        """Check every member's node once more, and charge all of them or none."""
        view = self._view
        self._allocator.sync(now)
        if plan.failure:
            return plan.failure
        placed = self._plans.confirm(plan)
        if placed is None:
            self._plans.abort(plan, cause := "its GPUs are no longer free", pause_from=now)
            return cause
        plan.committed = True
        for pod, node, assignment in placed:
            stage = Stage.BINDING if pod.uid in plan.awaited else Stage.HELD
            view.promise(pod, node, assignment, stage, now=now)
            self._queue.binding(pod.uid, now)
            if is_expected(pod.uid):
                view.hold_for_expected(view.ledger.tentative[pod.uid])
        return {pod.uid: assignment for pod, _, assignment in placed if pod.uid in plan.awaited}

    def _outdated_nominee(self, pod: GpuPod, names: Sequence[str]) -> bool:
        """kube-scheduler asks about a nominee alone, and if that is refused about all nodes."""
        if (entry := self._queue.entries.get(pod.uid)) is None:
            return False
        own = self._view.ledger.get(pod.uid)
        outdated = _only_nominee(pod, names) and not (own and own.node == pod.nominated)
        entry.probed = outdated and not entry.probed
        return entry.probed

    def _obstacle(self, pod: GpuPod) -> str | None:
        self._restore_claims()
        return obstacle(self._view, pod)

    def _outside(self, pod: GpuPod, names: Sequence[str]) -> list[str]:
        """The GPU nodes that its gang's domain rules out."""
        rows = self._evaluation.rows(names)
        if (bounds := self._queue.domains.bounds(pod)) is None:
            return []
        return list(compress(names, (~np.isin(rows, bounds) & (rows != NO_ROW)).tolist()))

    def _contested(self, node: str) -> bool:
        return any(charge.stage.tentative for charge in self._view.ledger.on(node))

    def _held(self, pod: GpuPod, now: float) -> Earmarked:
        if not self._queue.lines:
            return {}
        self._index.catch_up()
        return self._allocator.ranking.against(self._queue.job_of(pod), now)()

    def _in_gang(self, pod: GpuPod, now: float) -> Refusal | None:
        """Why it may not be placed by itself."""
        if pod.gang is None or ((plan := self._plans.of(pod.uid)) and plan.committed):
            return None
        self._allocator.sync(now)
        readiness = self._queue.readiness_of(pod)
        if readiness is None or readiness.refusal:
            return readiness and readiness.refusal
        return self._evaluation.quota_cost.stops(readiness.core) or Refusal.GANG_ROOM

    def _filter(self, pod: GpuPod, names: Sequence[str], now: float) -> Verdict | Refused:
        view = self._view
        if pod.gang:  # It may be the last to gather, so it joins before room is given out.
            offer = None if _only_nominee(pod, names) else packed(self._evaluation.rows(names))
            self._queue.refused(pod, pod.refusals or {}, offer)
        behind = self._allocator.allocate(now)
        if pod.gang is None and view.ledger.get(pod.uid) is None:
            return self._judge_once(pod, names, now, behind=behind)
        rows = self._evaluation.rows(names)
        if plan := self._plans.of(pod.uid):
            if plan.nodes[pod.uid] not in names and not plan.committed:
                gang = Job(plan.gang, tuple(view.unbound[uid] for uid in plan.nodes))
                self._plans.replan(plan, pod, rows, self._allocator.ranking.against(gang, now), now)
            if plan.failure is None and plan.nodes[pod.uid] in names:
                self._plans.passed(plan, pod, now)
                return Verdict([plan.nodes[pod.uid]], {})
        if refusal := self._in_gang(pod, now):
            return everywhere(names, refusal, packed(rows))
        own = view.ledger.get(pod.uid)
        if own is None:
            return self._judge(pod, names, rows, now, behind=behind)
        return self._judge_own(pod, own, names, now)

    def _judge_once(
        self, pod: GpuPod, names: Sequence[str], now: float, *, behind: bool
    ) -> Verdict | Refused:
        """After each event the scheduler asks about a whole backlog, in which many are alike."""
        index, quotas = self._index, self._view.quotas
        index.catch_up()
        # Nodes that the index lacks, and quota that is spoken for, may change with no counter.
        moment = index.changes, self._evaluation.epoch, quotas.edition, quotas.changes, int(now)
        if moment != self._moment:
            self._moment = moment
            self._turned_away.clear()
        payer = pod.payer if quotas.objects else None
        shape = self._evaluation.shape(pod), payer
        if known := self._turned_away.get(shape):
            refused = known.verdict.refused
            if len(refused) == len(names) and all(map(refused.__contains__, names)):
                return known
        found = self._judge(pod, names, self._evaluation.rows(names), now, behind=behind)
        if isinstance(found, Refused) and _NOT_BY_SHAPE.isdisjoint(found.counts):
            if len(self._turned_away) >= _SHAPES_KEPT:
                self._turned_away.clear()
            self._turned_away[shape] = found
        return found

    def _judge_own(
        self, pod: GpuPod, own: Charge, names: Sequence[str], now: float
    ) -> Verdict | Refused:
        """A pod's own hold or claim is not in its way, and is never left uncovered."""
        view, entry = self._view, self._queue.entries.get(pod.uid)
        reservation = view.ledger.reservations.get(pod.uid)
        held = self._held(pod, now) if own.stage is Stage.CLAIMED else None
        view.release(pod.uid, own.stage)
        if self._keeps_its_node(pod, own.node, names) and isinstance(
            self._promise(pod, own.node, Stage.HELD, {}, now, own), Assignment
        ):
            return Verdict([own.node], {})
        if held is None:  # Its own room may have left too little free for others to earmark any.
            self._allocator.sync(now)
            held = {name: c for name, c in self._held(pod, now).items() if name != own.node}
        result = self._judge(pod, names, self._evaluation.rows(names), now, held=held, own=own)
        if isinstance(result, Verdict) or view.node(own.node).refusal:
            return result
        if own.stage is Stage.CLAIMED:
            # The agent may report a victim for some seconds after the API server has let it go.
            view.nominate(own)
            if own.node in names:
                refused = result.verdict.refused | {own.node: Refusal.PREEMPTING}
                return Refused(Verdict([], refused), Counter(refused.values()), result.offer)
        elif entry and reservation and own.node not in names:
            if entry.missed:
                self._queue.decline(pod.uid, own.node)
            else:
                view.reserve(pod.uid, [own], reservation.reason, reservation.until)
                entry.missed, self._queue.due[pod.uid] = True, now
        return result

    def _keeps_its_node(self, pod: GpuPod, node: str, names: Sequence[str]) -> bool:
        """Whether the node that the queue has chosen stands, without kube-scheduler's scores."""
        entry = self._queue.entries.get(pod.uid)
        chosen = entry and (entry.tried or entry.told or pod.nominated == node)
        chosen = chosen or (entry and self._shortlist.decides(len(names)))
        chosen = chosen and needs_no_scores(self._view, pod, node)
        evaluation = self._evaluation
        if not chosen and pod.constraints.spread:  # Judged afresh, it would lose to a later hold.
            chosen = bool(evaluation.unseen_neighbour(pod, node, evaluation.census(pod)))
        if not chosen or node not in names:
            return False
        self._index.catch_up()
        return evaluation.refusal(pod, node, offered=True) is None

    def _judge(
        self,
        pod: GpuPod,
        names: Sequence[str],
        rows: Ints,
        now: float,
        *,
        held: Earmarked | None = None,
        own: Charge | None = None,
        behind: bool = False,
    ) -> Verdict | Refused:
        def ahead() -> Earmarked:
            return self._held(pod, now) if held is None else held

        ranks = self._evaluation.judge(pod, rows, ahead, self._contested)
        if behind:
            ranks[ranks == FITS] = RANK[Refusal.QUEUED]
        fits = ranks == FITS
        if not (count := np.count_nonzero(fits)):
            return self._reasons.refusal(names, rows, ranks)
        best: list[str] = []
        if not pod.has_preferences and 0 < self._shortlist.over < count:
            # The scheduler would score every node that passes, only to follow our ranking.
            best = self._evaluation.ranked(pod, rows[fits], self._shortlist.size)
        if best and self._view.shunned.isdisjoint(best):
            verdict = Verdict(best, {})
        elif count == len(names):
            verdict = Verdict(list(names), {})
        else:
            passed, failed = list(compress(names, fits.tobytes())), ~fits
            self._index.remember(passed, rows[fits])  # Prioritize comes next, with these.
            others = list(compress(names, failed.tobytes()))
            verdict = Verdict(passed, self._reasons.by_node(others, rows[failed], ranks[failed]))
        # A low score would not do, since the scheduler favours a node that has the pod's image.
        if len(verdict.passed) > 1 and (
            worse := set(self._evaluation.last_resorts(pod, rows[fits]))
        ):
            verdict = Verdict([n for n in verdict.passed if n not in worse], verdict.refused)
        # With one node left the scheduler will skip prioritize.
        if own or len(verdict.passed) == 1:
            node = own.node if own and own.node in verdict.passed else verdict.passed[0]
            self._promise(pod, node, Stage.HELD, ahead(), now, own)
        return verdict

    def _promise(
        self,
        pod: GpuPod,
        node: str,
        stage: Stage,
        held: Earmarked,
        now: float,
        own: Charge | None = None,
    ) -> Assignment | Refusal:
        """`own` is the hold or claim that the pod has had until now."""
        assert pod.request is not None
        evaluation, state = self._evaluation, self._view.node(node)
        census = evaluation.census(pod)
        # Its own room was checked against earlier promises, and later ones have no say.
        unseen = (
            None if own and own.node == node else evaluation.unseen_neighbour(pod, node, census)
        )
        result = unseen or evaluation.fit(pod, state, with_host=self._contested(node))
        if isinstance(result, Assignment) and node in held:
            result = evaluation.fit(pod, charged(state, held[node]))
            if isinstance(result, Refusal) or census.clashes(pod, node, held):
                result = Refusal.RESERVED
        elif isinstance(result, Assignment) and own and own.node == node and self._queue.lines:
            (kept,) = as_promised(self._view, evaluation, [Placed(pod, node, result)], [own])
            result = kept.assignment
        if isinstance(result, Refusal) and own and own.node == node:
            placed = in_own_room(self._view, evaluation, [pod], [own])
            result = placed[0].assignment if placed else result
        if isinstance(result, Assignment):
            self._view.promise(pod, node, result, stage, now=now)
        elif result is Refusal.TOO_COMPLEX:
            # The arrays may have found an arrangement that the search gives up on.
            evaluation.cards.overrule(pod.request, int(evaluation.rows([node])[0]), result)
        return result


def _only_nominee(pod: GpuPod, names: Sequence[str]) -> bool:
    return len(names) == 1 and names[0] == pod.nominated
