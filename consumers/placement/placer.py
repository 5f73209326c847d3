"""The scheduling verbs as plain functions of the view. None of them awaits."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from consumers.placement.evaluator import Evaluator
from consumers.placement.fit.card import FITS
from consumers.placement.index import NO_ROW, Floats, Index, Ints
from consumers.placement.policy import Policy
from consumers.placement.preemption.nomination import nomination_of, restore_nominations
from consumers.state.ledger import Stage
from consumers.state.pods import Arrival, GpuPod
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.assignment import Assignment
from pipeline.events import Decision
from pipeline.host import Host
from pipeline.request import GpuRequest

SCORED_NODES = 32
_BEST_SCORE, _RUNNER_UP_SCORE = 10, 5
_NODES_A_SLICE = 16
_REFUSALS_KEPT = 16
_PHRASES = np.array([refusal.value for refusal in Refusal], dtype=object)


class Verdict(NamedTuple):
    """Callers must not change it: a repeated refusal is given the same one."""

    passed: list[str]
    refused: dict[str, str]


class Placer:
    def __init__(self, view: View, policy: Policy, *, shortlist_over: int = 0) -> None:
        """If more than `shortlist_over` nodes fit, filter may pass only the best. 0 is never."""
        self._shortlist_over = shortlist_over
        self._view = view
        self._policy = policy
        self._index = Index(view)
        self._evaluator = Evaluator(view, self._index, policy)
        self._refused: OrderedDict[tuple[int, bytes], tuple[Verdict, dict[str, int]]]
        self._refused = OrderedDict()
        self._unrestored: list[str] | None = None

    def tend(self) -> bool:
        """Do one short slice of upkeep, between calls. Says whether there is more to do."""
        if not self._ready():
            return False
        if self._index.catch_up(_NODES_A_SLICE):
            return True
        return self._policy.study(sizable(self._view.arrivals.take(sys.maxsize)), self._index)

    def stand_by(self) -> None:
        """Another server promises room from now on, so holds, claims and refusals go stale."""
        self._unrestored = []
        for pod in self._view.unbound.values():
            self._view.release(pod.uid, Stage.HELD)
            self._view.release(pod.uid, Stage.CLAIMED)
            pod.refusals = pod.offered = None

    def take_over(self) -> None:
        """Go on from another server, as after a restart."""
        self._unrestored = None

    def filter(self, pod: GpuPod, names: Sequence[str], *, now: float) -> Verdict:
        self._view.release(pod.uid, Stage.HELD)
        obstacle, claim = self._obstacle(pod), nomination_of(self._view, pod.uid)
        # A pod's own claim is not in its way.
        lifted = claim if claim and not obstacle and claim.node in names else None
        if lifted:
            self._view.release(pod.uid, Stage.CLAIMED)
        if obstacle:
            verdict = Verdict([], dict.fromkeys(names, obstacle))
            counts = {obstacle: len(names)} if names else {}
        else:
            assert pod.request is not None
            verdict, counts = self._judge(pod, pod.request, names, may_cut=claim is None)
        # The agent may report a victim for some seconds after the API server has let it go.
        if lifted and not verdict.passed and not self._view.node(lifted.node).refusal:
            self._view.nominate(lifted)
            verdict = Verdict([], verdict.refused | {lifted.node: Refusal.PREEMPTING})
            counts = Counter(verdict.refused.values())
        self._note_refusal(pod, None if verdict.passed else counts)
        pod.offered = None if verdict.passed or obstacle else self._mask(names)
        # With one node left the scheduler will skip prioritize. A claim is never left uncovered.
        if len(verdict.passed) == 1 or (claim and verdict.passed):
            node = claim.node if claim and claim.node in verdict.passed else verdict.passed[0]
            self._promise(pod, node, Stage.HELD, now)
        return verdict

    def prioritize(self, pod: GpuPod, names: Sequence[str], *, now: float) -> dict[str, int]:
        """Hold the best node, and grade the runners-up so that a pod's preferences still count."""
        self._view.release(pod.uid, Stage.HELD)
        if self._obstacle(pod):
            return {}
        assert pod.request is not None
        rows = self._rows(names)
        rows = rows[self._evaluator.verdicts(pod.request, rows) == FITS]
        if not len(rows):
            return {}
        ranked = self._ranked(pod.request, pod.host, rows)
        self._promise(pod, ranked[0], Stage.HELD, now)
        return _graded(ranked)

    def prioritize_plain(self, uid: str, names: Sequence[str]) -> dict[str, int]:
        """Scores for a pod that wants no GPU, whose CPU and memory could yet strand some."""
        need = self._view.host_need(uid)
        if need is None or not names or not self._view.ready:
            return {}
        self._view.expect(uid, "")
        rows = self._rows(names)
        ranked = [
            names[at] for at in lowest(self._evaluator.costs(None, need, rows), rows).tolist()
        ]
        self._view.expect(uid, ranked[0])
        return _graded(ranked)

    def begin_bind(self, pod: GpuPod, node: str, *, now: float) -> Assignment | str:
        """Check the scheduler's choice once more and charge it, or say why not."""
        self._view.release(pod.uid, Stage.HELD)
        return self._obstacle(pod) or self._promise(pod, node, Stage.BINDING, now)

    def worth_retrying(self, pod: GpuPod, roomier: Iterable[str]) -> bool:
        """Whether a waiting pod now fits one of these nodes, or its reason to wait is past."""
        charge = self._view.ledger.get(pod.uid)
        if not pod.waiting or (charge and charge.stage is Stage.HELD) or self._obstacle(pod):
            return False
        if pod.refused_in_passing:
            return True
        assert pod.request is not None
        rows = self._rows(list(roomier))
        # Room on a node that its selector or its CPU rules out is no reason to try again.
        if pod.offered and pod.offered[0] == self._index.roster:
            rows = rows[np.unpackbits(np.frombuffer(pod.offered[1], np.uint8)).take(rows) > 0]
        return FITS in self._evaluator.verdicts(pod.request, rows)

    def _mask(self, names: Sequence[str]) -> tuple[int, bytes]:
        """These nodes as a bit for each row, which holds while the index has the same nodes."""
        offered = np.zeros(len(self._index.names), np.bool_)
        offered[self._index.rows(names)] = True
        return self._index.roster, np.packbits(offered).tobytes()

    def _ready(self) -> bool:
        """Claims come back before the first answer, which could give their room away."""
        if self._view.ready and self._unrestored != []:
            self._unrestored = restore_nominations(
                self._view, self._unrestored or self._view.unbound
            )
        return self._view.ready

    def _rows(self, names: Sequence[str]) -> Ints:
        self._index.catch_up()
        return self._index.rows(names)

    def _judge(
        self, pod: GpuPod, request: GpuRequest, names: Sequence[str], *, may_cut: bool
    ) -> tuple[Verdict, dict[str, int]]:
        """The verdict and, if no node passed, how many gave each reason."""
        rows = self._rows(names)
        ranks = self._evaluator.verdicts(request, rows)
        fits = ranks == FITS
        if may_cut and not pod.has_preferences and 0 < self._shortlist_over < fits.sum():
            # The scheduler would score every node that passes, only to follow our ranking.
            best = self._ranked(request, pod.host, rows[fits])
            if self._view.shunned.isdisjoint(best):
                return Verdict(best, {}), {}
        if fits.all():
            return Verdict(list(names), {}), {}
        if fits.any():
            passed = list(compress(names, fits.tobytes()))
            self._index.remember(passed, rows[fits])  # Prioritize comes next, with these.
            failed = ~fits
            others = list(compress(names, failed.tobytes()))
            return Verdict(passed, self._reasons(others, rows[failed], ranks[failed])), {}
        # The scheduler offers the same nodes in another order each time, so compare by row.
        by_row = np.zeros(len(self._index.names), np.int8)
        by_row[rows] = ranks
        key = (self._index.roster, by_row.tobytes())
        if by_row[NO_ROW] or key not in self._refused:
            refused = self._reasons(names, rows, ranks)
            self._refused[key] = Verdict([], refused), dict(Counter(refused.values()))
            if len(self._refused) > _REFUSALS_KEPT:
                self._refused.popitem(last=False)
        return self._refused[key]

    def _ranked(self, request: GpuRequest, need: Host, rows: Ints) -> list[str]:
        """The best few of these rows, which all fit."""
        leaders = rows[lowest(self._evaluator.costs(request, need, rows), rows)]
        return [self._index.names[row] for row in leaders.tolist()]

    def _reasons(self, names: Sequence[str], rows: Ints, ranks: Ints) -> dict[str, str]:
        reasons = dict(zip(names, _PHRASES.take(ranks).tolist(), strict=True))
        for name in compress(names, (rows == NO_ROW).tobytes()):
            reasons[name] = self._view.node(name).refusal or Refusal.NO_GPUS
        return reasons

    def _note_refusal(self, pod: GpuPod, counts: dict[str, int] | None) -> None:
        # The scheduler retries a waiting pod after every bind, so only a new reason is news.
        if counts and counts.keys() != (pod.refusals or {}).keys():
            reason = "; ".join(f"{count} {text}" for text, count in sorted(counts.items()))
            self._view.decisions.put(
                Decision(kind="refused", pod=pod.key, pod_uid=pod.uid, reason=reason)
            )
        pod.refusals = counts

    def _obstacle(self, pod: GpuPod) -> str | None:
        """What stands in the way on every node."""
        if pod.problem is not None:
            return pod.problem
        if not self._ready():
            return Refusal.LOADING
        charge = self._view.ledger.get(pod.uid)
        return None if charge is None or charge.stage.tentative else Refusal.BIND_PENDING

    def _promise(self, pod: GpuPod, node: str, stage: Stage, now: float) -> Assignment | Refusal:
        assert pod.request is not None
        result = self._evaluator.fit(self._view.node(node), pod.request)
        if isinstance(result, Assignment):
            self._view.promise(pod, node, result, stage, now=now)
        elif result is Refusal.TOO_COMPLEX:
            # The arrays may have found an arrangement that the search gives up on.
            self._evaluator.overrule(pod.request, int(self._rows([node])[0]), result)
        return result


def sizable(arrivals: Iterable[Arrival]) -> list[Arrival]:
    """Those that a policy should learn from: a MIG profile competes for no plain card."""
    return [each for each in arrivals if not (each.request and each.request.names_profile)]


def lowest(costs: Floats, rows: Ints) -> Ints:
    """The positions of the lowest costs, in order. Equal ones go by row, not by how they came."""
    near = np.arange(len(costs))
    if len(costs) > SCORED_NODES:
        near = np.flatnonzero(costs <= np.partition(costs, SCORED_NODES - 1)[SCORED_NODES - 1])
    return near[np.lexsort((rows[near], costs[near]))[:SCORED_NODES]]


def _graded(ranked: Sequence[str]) -> dict[str, int]:
    return dict(zip(ranked, _GRADES[len(ranked) - 1], strict=True))


_GRADES = [
    (_BEST_SCORE, *(round(_RUNNER_UP_SCORE * (1 - i / max(1, rest - 1))) for i in range(rest)))
    for rest in range(SCORED_NODES)
]
