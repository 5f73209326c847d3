"""The scheduling verbs as plain functions of the view. None of them awaits."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from consumers.placement.dispatch import Dispatcher
from consumers.placement.evaluation import Evaluation, Held, best_first, charged, rule_refusal
from consumers.placement.fit.card import FITS, RANK
from consumers.placement.gang_plans import GangPlan
from consumers.placement.gates import obstacle
from consumers.placement.guarded import Guarded
from consumers.placement.index import NO_ROW, Floats, Ints
from consumers.placement.order import RESERVE_AFTER_S
from consumers.placement.policy import Policy
from consumers.placement.preemption.nomination import restore_nominations
from consumers.placement.priced.mix import WINDOW, _sampled
from consumers.placement.queue import Offer
from consumers.placement.replicas import Replicas
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import Arrival, GpuPod
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.assignment import Assignment
from pipeline.events import Decision

SCORED_NODES = 32
_BEST_SCORE, _RUNNER_UP_SCORE = 10, 5
_NODES_A_SLICE = 16
_REFUSALS_KEPT = 16
_SHAPES_KEPT = 128
_NOT_BY_SHAPE = frozenset((Refusal.RESERVED, Refusal.QUEUED, Refusal.CPU, Refusal.HOST_MEMORY))
"""They depend on a pod's place in the queue, or on promises that the scheduler does not know."""
_PHRASES = np.array([refusal.value for refusal in Refusal], dtype=object)


class Verdict(NamedTuple):
    """Callers must not change it: a repeated refusal is given the same one."""

    passed: list[str]
    refused: dict[str, str]


class _Refused(NamedTuple):
    verdict: Verdict
    counts: dict[str, int]
    offer: Offer | None


class Placer:
    def __init__(
        self,
        view: View,
        policy: Policy,
        *,
        shortlist_over: int = 0,
        shortlist: int = SCORED_NODES,
        reserve_after_s: float = RESERVE_AFTER_S,
    ) -> None:
        """If more than `shortlist_over` nodes fit, filter may pass only the best. 0 is never."""
        self._shortlist_over, self._shortlist = shortlist_over, shortlist
        self._view = view
        self._policy = Guarded(policy)
        reader, replicas = view.reader(self), Replicas.following(view)
        self.evaluation = Evaluation(
            reader, self._policy, view.kube_node, lambda: view.traits_edition, view.quotas, replicas
        )
        self.dispatcher = Dispatcher(view, reader, self.evaluation, reserve_after_s)
        self.queue = self.dispatcher.queue
        self.studied: deque[Arrival] = deque(maxlen=WINDOW)
        """The last pods that the policy has learnt from, so that a plan's can learn the same."""
        self._index = self.evaluation.index
        self._refused: LRUCache[object, _Refused] = LRUCache(_REFUSALS_KEPT)
        self._moment: object = None
        self._turned_away: dict[object, _Refused] = {}
        self._unrestored: list[str] | None = None

    def tend(self) -> bool:
        """Do one short slice of upkeep, between calls. Says whether there is more to do."""
        if not self._ready():
            return False
        if self._index.catch_up(_NODES_A_SLICE):
            return True
        view, holding = self._view, self.dispatcher.holding
        self.dispatcher.sync(view.now)
        if self.queue.lines and holding.catch_up(view.wall_s(view.now), 8 * _NODES_A_SLICE):
            return True
        arrivals = sizable(view.arrivals.take(sys.maxsize))
        self.studied += _sampled(arrivals)
        return self._policy.study(arrivals, self._index)

    def dispatch(self, *, now: float) -> bool:
        """Reserve free room for the jobs that are next, in one slice. Says whether more is left."""
        return self._ready() and self.dispatcher.dispatch(now)

    def stand_by(self) -> None:
        """Another server promises room from now on, so holds, claims and refusals go stale."""
        self._unrestored = []
        for plan in list(self.dispatcher.gangs.plans.values()):
            self.dispatcher.gangs.abort(plan, "gpubus is changing its leader", None)
        for charge in list(self._view.ledger.tentative.values()):
            self._view.release(charge.uid, charge.stage)
        self.queue.forget_attempts()
        self.dispatcher.due.clear()

    def take_over(self) -> None:
        """Go on from another server, as after a restart."""
        self._unrestored = None

    def filter(
        self,
        pod: GpuPod,
        names: Sequence[str],
        *,
        now: float,
        barred: Mapping[str, str] | None = None,
    ) -> Verdict:
        """`barred` has the nodes that the caller rules out, with the reasons."""
        if pod.gang and not self.dispatcher.gangs.of(pod.uid):
            barred = dict.fromkeys(self._outside(pod, names), Refusal.DOMAIN.value) | dict(
                barred or {}
            )
        names = [name for name in names if name not in barred] if barred else names
        if shut := self._obstacle(pod):
            self._view.release(pod.uid, Stage.HELD)
            result: Verdict | _Refused = _everywhere(names, shut, None)
        else:
            result = self._filter(pod, names, now)
        if isinstance(result, Verdict):
            self.queue.passed(pod)
            self.dispatcher.due.pop(pod.uid, None)
            return Verdict(result.passed, result.refused | dict(barred)) if barred else result
        verdict, counts, offer = result
        if barred:
            verdict = Verdict([], verdict.refused | dict(barred))
            counts = dict(Counter(verdict.refused.values()))
        self._note_refusal(pod, counts, offer)
        return verdict

    def prioritize(self, pod: GpuPod, names: Sequence[str], *, now: float) -> dict[str, int]:
        """Hold the best node, and grade the runners-up so that a pod's preferences still count."""
        if self._obstacle(pod) or self._in_gang(pod, now):
            return {}
        held = self._held(pod, now)
        self._view.release(pod.uid, Stage.HELD)
        rows = self.evaluation.rows(names)
        rows = rows[self.evaluation.judge(pod, rows, lambda: held, self._contested) == FITS]
        if not len(rows):
            return {}
        ranked = self.evaluation.ranked(pod, rows, SCORED_NODES)
        self._promise(pod, ranked[0], Stage.HELD, held, now)
        return _graded(ranked)

    def prioritize_plain(self, uid: str, names: Sequence[str]) -> dict[str, int]:
        """Scores for a pod that wants no GPU, whose CPU and memory could yet strand some."""
        need = self._view.host_need(uid)
        if need is None or not names or not self._view.ready:
            return {}
        self._view.expect(uid, "")
        rows = self.evaluation.rows(names)
        costs = self.evaluation.evaluator.costs(None, need, rows)
        ranked = [names[at] for at in lowest(costs, rows).tolist()]
        self._view.expect(uid, ranked[0])
        return _graded(ranked)

    def begin_bind(self, pod: GpuPod, node: str, *, now: float) -> Assignment | str:
        """Repeat every check, since filter may have been skipped, and charge; or say why not."""
        if shut := self._obstacle(pod):
            self._view.release(pod.uid, Stage.HELD)
            return shut
        own = self._view.ledger.get(pod.uid)
        # Its own hold shows that it was this pod's turn.
        behind = not (own and own.stage is Stage.HELD) and self.dispatcher.dispatch(now)
        if refusal := self._in_gang(pod, now):
            return refusal
        if pod.gang and self._outside(pod, [node]):
            return Refusal.DOMAIN
        own = self._view.ledger.get(pod.uid)
        held = {} if own and own.node == node else self._held(pod, now)
        if own:
            self._view.release(pod.uid, own.stage)
        result = rule_refusal(self._view.kube_node(node), pod, vetted=True) or (
            Refusal.QUEUED
            if behind and not own
            else self._promise(pod, node, Stage.BINDING, held, now)
        )
        if isinstance(result, Assignment):
            self.queue.passed(pod)
        elif pod.uid in self.queue.entries:
            self.queue.refused(pod, {result: 1}, pod.offered)
        if isinstance(result, Refusal) and own and own.stage is Stage.CLAIMED:
            self._view.nominate(own)
        return result

    def begin_gang_bind(self, plan: GangPlan, *, now: float) -> dict[str, Assignment] | str:
        """Check every member's node once more, and charge all of them or none."""
        view = self._view
        self.dispatcher.sync(now)
        if plan.failure:
            return plan.failure
        placed = self.dispatcher.confirm(plan)
        if placed is None:
            self.dispatcher.gangs.abort(plan, cause := "its GPUs are no longer free", now)
            return cause
        plan.committed = True
        for pod, node, assignment in placed:
            stage = Stage.BINDING if pod.uid in plan.awaited else Stage.HELD
            view.promise(pod, node, assignment, stage, now=now)
        return {pod.uid: assignment for pod, _, assignment in placed if pod.uid in plan.awaited}

    def _ready(self) -> bool:
        """Claims come back before the first answer, which could give their room away."""
        if self._view.ready and self._unrestored != []:
            self._unrestored = restore_nominations(
                self._view, self._unrestored or self._view.unbound
            )
        return self._view.ready

    def _obstacle(self, pod: GpuPod) -> str | None:
        self._ready()
        return obstacle(self._view, pod)

    def _outside(self, pod: GpuPod, names: Sequence[str]) -> list[str]:
        """The GPU nodes that its gang's domain rules out."""
        rows = self.evaluation.rows(names)
        if (bounds := self.queue.domains.bounds(pod)) is None:
            return []
        return list(compress(names, (~np.isin(rows, bounds) & (rows != NO_ROW)).tolist()))

    def _contested(self, node: str) -> bool:
        return any(charge.stage.tentative for charge in self._view.ledger.on(node))

    def _held(self, pod: GpuPod, now: float) -> Held:
        if not self.queue.lines:
            return {}
        self._index.catch_up()
        return self.dispatcher.held_against(self.queue.job_of(pod), now)()

    def _in_gang(self, pod: GpuPod, now: float) -> Refusal | None:
        """Why it may not be placed by itself."""
        if pod.gang is None or ((plan := self.dispatcher.gangs.of(pod.uid)) and plan.committed):
            return None
        self.dispatcher.sync(now)
        muster = self.queue.muster_of(pod)
        if muster is None or muster.refusal:
            return muster and muster.refusal
        return self.evaluation.pricing.stops(muster.core) or Refusal.GANG_ROOM

    def _filter(self, pod: GpuPod, names: Sequence[str], now: float) -> Verdict | _Refused:
        view, dispatcher = self._view, self.dispatcher
        if pod.gang:  # It may be the last to gather, so it joins before room is given out.
            offer = self._offer(self.evaluation.rows(names))
            self.queue.refused(pod, pod.refusals or {}, offer)
        behind = dispatcher.dispatch(now)
        if pod.gang is None and view.ledger.get(pod.uid) is None:
            return self._judge_once(pod, names, now, behind=behind)
        rows = self.evaluation.rows(names)
        if plan := dispatcher.gangs.of(pod.uid):
            if plan.nodes[pod.uid] not in names and not plan.committed:
                dispatcher.replan(plan, pod, rows, now)
            if plan.failure is None and plan.nodes[pod.uid] in names:
                plan.passed.add(pod.uid)
                return Verdict([plan.nodes[pod.uid]], {})
        if refusal := self._in_gang(pod, now):
            return _everywhere(names, refusal, self._offer(rows))
        own = view.ledger.get(pod.uid)
        if own is None:
            return self._judge(pod, names, rows, now, behind=behind)
        return self._judge_own(pod, own, names, now)

    def _judge_once(
        self, pod: GpuPod, names: Sequence[str], now: float, *, behind: bool
    ) -> Verdict | _Refused:
        """After each event the scheduler asks about a whole backlog, in which many are alike."""
        index, quotas = self._index, self._view.quotas
        index.catch_up()
        # Nodes that the index lacks, and quota that is spoken for, may change with no counter.
        moment = index.changes, self.evaluation.epoch, quotas.edition, quotas.changes, int(now)
        if moment != self._moment:
            self._moment = moment
            self._turned_away.clear()
        payer = pod.namespace if quotas.objects else ""
        shape = pod.request, pod.host, pod.rules, pod.gpushare_units, payer
        if known := self._turned_away.get(shape):
            refused = known.verdict.refused
            if len(refused) == len(names) and all(map(refused.__contains__, names)):
                return known
        found = self._judge(pod, names, self.evaluation.rows(names), now, behind=behind)
        if isinstance(found, _Refused) and _NOT_BY_SHAPE.isdisjoint(found.counts):
            if len(self._turned_away) >= _SHAPES_KEPT:
                self._turned_away.clear()
            self._turned_away[shape] = found
        return found

    def _judge_own(
        self, pod: GpuPod, own: Charge, names: Sequence[str], now: float
    ) -> Verdict | _Refused:
        """A pod's own hold or claim is not in its way, and is never left uncovered."""
        view, held = self._view, self._held(pod, now)
        entry, reservation = self.queue.entries.get(pod.uid), view.ledger.reservations.get(pod.uid)
        view.release(pod.uid, own.stage)
        result = self._judge(pod, names, self.evaluation.rows(names), now, held=held, own=own)
        if isinstance(result, Verdict) or view.node(own.node).refusal:
            return result
        if own.stage is Stage.CLAIMED:
            # The agent may report a victim for some seconds after the API server has let it go.
            view.nominate(own)
            if own.node in names:
                refused = result.verdict.refused | {own.node: Refusal.PREEMPTING}
                return _Refused(Verdict([], refused), Counter(refused.values()), result.offer)
        elif entry and reservation and own.node not in names:
            if entry.missed:
                self.queue.decline(pod.uid, own.node)
            else:
                view.reserve(pod.uid, [own], reservation.reason, reservation.until)
                entry.missed, self.dispatcher.due[pod.uid] = True, None
        return result

    def _judge(
        self,
        pod: GpuPod,
        names: Sequence[str],
        rows: Ints,
        now: float,
        *,
        held: Held | None = None,
        own: Charge | None = None,
        behind: bool = False,
    ) -> Verdict | _Refused:
        def ahead() -> Held:
            return self._held(pod, now) if held is None else held

        ranks = self.evaluation.judge(pod, rows, ahead, self._contested)
        if behind:
            ranks[ranks == FITS] = RANK[Refusal.QUEUED]
        fits = ranks == FITS
        if not (count := np.count_nonzero(fits)):
            return self._refusal(names, rows, ranks)
        best: list[str] = []
        waited = pod.uid in self.queue.entries and not pod.has_preferences
        if own and waited and own.node in compress(names, fits.tobytes()):
            best = [own.node]  # The queue has chosen its node.
        elif not pod.has_preferences and 0 < self._shortlist_over < count:
            # The scheduler would score every node that passes, only to follow our ranking.
            best = self.evaluation.ranked(pod, rows[fits], self._shortlist)
        if best and self._view.shunned.isdisjoint(best):
            verdict = Verdict(best, {})
        elif count == len(names):
            verdict = Verdict(list(names), {})
        else:
            passed, failed = list(compress(names, fits.tobytes())), ~fits
            self._index.remember(passed, rows[fits])  # Prioritize comes next, with these.
            others = list(compress(names, failed.tobytes()))
            verdict = Verdict(passed, self._reasons(others, rows[failed], ranks[failed]))
        # A low score would not do, since the scheduler favours a node that has the pod's image.
        if len(verdict.passed) > 1 and (crowded := self.evaluation.crowded(pod, rows)):
            verdict = Verdict([n for n in verdict.passed if n not in crowded], verdict.refused)
        # With one node left the scheduler will skip prioritize.
        if own or len(verdict.passed) == 1:
            node = own.node if own and own.node in verdict.passed else verdict.passed[0]
            self._promise(pod, node, Stage.HELD, ahead(), now)
        return verdict

    def _refusal(self, names: Sequence[str], rows: Ints, ranks: Ints) -> _Refused:
        # The scheduler offers the same nodes in another order each time, so compare by row.
        by_row = np.zeros(len(self._index.names), np.int8)
        by_row[rows] = ranks + 1
        strangers = self._strangers(names, rows) if by_row[NO_ROW] else {}
        key = (self.evaluation.epoch, by_row.tobytes(), frozenset(strangers.items()))
        if (found := self._refused.get(key)) is None:
            refused = self._reasons(names, rows, ranks)
            counts = dict(Counter(refused.values()))
            found = self._refused[key] = _Refused(Verdict([], refused), counts, self._offer(rows))
        return found

    def _offer(self, rows: Ints) -> Offer:
        offered = np.zeros(len(self._index.names), np.bool_)
        offered[rows] = True
        offered[NO_ROW] = False
        return self.evaluation.epoch, np.packbits(offered).tobytes()

    def _reasons(self, names: Sequence[str], rows: Ints, ranks: Ints) -> dict[str, str]:
        reasons = dict(zip(names, _PHRASES.take(ranks).tolist(), strict=True))
        return reasons | self._strangers(names, rows)

    def _strangers(self, names: Sequence[str], rows: Ints) -> dict[str, str]:
        """Why the nodes that the index does not have are refused."""
        unknown = compress(names, (rows == NO_ROW).tobytes())
        return {name: self._view.node(name).refusal or Refusal.NO_GPUS for name in unknown}

    def _note_refusal(self, pod: GpuPod, counts: dict[str, int], offer: Offer | None) -> None:
        # The scheduler retries a waiting pod after every bind, so only a new reason is news.
        if counts and counts.keys() != (pod.refusals or {}).keys():
            reason = "; ".join(f"{count} {text}" for text, count in sorted(counts.items()))
            self._view.decisions.put(
                Decision(kind="refused", pod=pod.key, pod_uid=pod.uid, reason=reason)
            )
        self.queue.refused(pod, counts, offer)

    def _promise(
        self, pod: GpuPod, node: str, stage: Stage, held: Held, now: float
    ) -> Assignment | Refusal:
        assert pod.request is not None
        evaluation, state = self.evaluation, self._view.node(node)
        result = evaluation.fit(pod, state, with_host=self._contested(node))
        if isinstance(result, Assignment) and node in held:
            result = evaluation.fit(pod, charged(state, held[node]))
            result = result if isinstance(result, Assignment) else Refusal.RESERVED
        if isinstance(result, Assignment):
            self._view.promise(pod, node, result, stage, now=now)
        elif result is Refusal.TOO_COMPLEX:
            # The arrays may have found an arrangement that the search gives up on.
            evaluation.evaluator.overrule(pod.request, int(evaluation.rows([node])[0]), result)
        return result


def sizable(arrivals: Iterable[Arrival]) -> list[Arrival]:
    """Those that a policy should learn from: a MIG profile competes for no plain card."""
    return [each for each in arrivals if not (each.request and each.request.names_profile)]


def lowest(costs: Floats, rows: Ints) -> Ints:
    """The positions of the nodes that get a score, in order."""
    return best_first(costs, rows, SCORED_NODES)


def _everywhere(names: Sequence[str], reason: str, offer: Offer | None) -> _Refused:
    counts = {reason: len(names)} if names else {}
    return _Refused(Verdict([], dict.fromkeys(names, reason)), counts, offer)


def _graded(ranked: Sequence[str]) -> dict[str, int]:
    return dict(zip(ranked, _GRADES[len(ranked) - 1], strict=True))


_GRADES = [
    (_BEST_SCORE, *(round(_RUNNER_UP_SCORE * (1 - i / max(1, rest - 1))) for i in range(rest)))
    for rest in range(SCORED_NODES)
]
