"""The rule by which pods are moved, where enough is free for a job but scattered."""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf

from consumers.placement.defrag.moves import (
    Zones,
    age_s,
    fills_its_quota,
    hold_for_replacements,
    rehouse,
    why_stuck,
)
from consumers.placement.evaluation import Earmarked, Evaluation, Placed
from consumers.scheduler.eviction.rules import Cost, VictimRule
from consumers.scheduler.lines import Job
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.view import View
from pipeline.evictions import Cause
from pipeline.request import ALL

MOVES_AN_HOUR = 60
_HOUR_S = 3600.0
_LEFT_IN_PEACE_S = 12 * _HOUR_S
"""After a move. The youngest go first, so the same pods would be moved again and again."""


class Moves:
    """It counts the hour's moves, and gives a job its rule while some are left."""

    def __init__(
        self,
        view: View,
        evaluation: Evaluation,
        earmarks_against: Callable[[Job, float], Callable[[], Earmarked]],
        per_hour: int,
    ) -> None:
        self.view = view
        self.evaluation = evaluation
        self.zones = Zones(evaluation)
        self._earmarks_against = earmarks_against
        self._per_hour = per_hour
        self.moved_at: deque[float] = deque()
        self._free = (-1, 0)

    def rule_for(self, job: Job) -> "MoveRule | None":
        if not (self.view.consents.movable and (allowance := self._allowance())):
            return None
        if not self._enough_is_free(job) or self.evaluation.quota_cost.stops(job.pods):
            return None
        return MoveRule(self, job.priority, allowance, self._earmarks_against(job, self.view.now))

    def count(self, moved: int) -> None:
        self.moved_at += [self.view.now] * moved

    def _allowance(self) -> int:
        while self.moved_at and self.moved_at[0] <= self.view.now - _HOUR_S:
            self.moved_at.popleft()
        return max(0, self._per_hour - len(self.moved_at))

    def _enough_is_free(self, job: Job) -> bool:
        """Moves make no room, so they cannot help a job that wants more than all there is."""
        index = self.evaluation.index
        if self._free[0] != index.changes:
            self._free = index.changes, int(index.everything().cards.gap.sum())
        unclaimed = (pod for pod in job.pods if pod.uid not in self.view.ledger.claims)
        return self._free[1] >= max(1, sum(map(_least_percent, unclaimed)))


class MoveRule(VictimRule):
    """The fewest and youngest pods go, if their replacements fit in room that is free already."""

    cause = Cause.MOVE
    text = "Moved to make room on a GPU of {node} for {job}"
    enough_nodes = inf

    def __init__(
        self, moves: Moves, priority: int, most: int, held: Callable[[], Earmarked]
    ) -> None:
        self._view, self._evaluation, self._zones = moves.view, moves.evaluation, moves.zones
        self._priority, self._most, self._held = priority, most, held
        self._wall_s = self._view.wall_s(self._view.now)
        self._movable: dict[str, bool] = {}
        self._housed: dict[object, bool] = {}
        self._places: list[Placed] = []

    def allows(self, victims: Sequence[Charge]) -> bool:
        return len(victims) <= self._most and all(map(self._may_move, victims))

    def cost(self, victims: Sequence[Charge]) -> Cost:
        return len(victims), sum(age_s(charge, self._wall_s) for charge in victims)

    def accepts(self, placed: Sequence[Placed], victims: Sequence[Charge]) -> bool:
        pods = [pod for charge in victims if (pod := self._view.pods.get(charge.uid))]
        held = dict(self._held())
        for each in placed:
            held[each.node] = [*held.get(each.node, ()), charge_for(*each, Stage.CLAIMED)]
        places = rehouse(self._evaluation, pods, lambda p: self._zones.rows_beside(p.node), held)
        self._places = places or []
        return bool(places)

    def prepare(self, victims: Sequence[Charge]) -> None:
        hold_for_replacements(self._view, self._places)

    def _may_move(self, charge: Charge) -> bool:
        if charge.uid not in self._view.consents.movable or charge.priority > self._priority:
            return False
        if charge.uid not in self._movable:
            pod = self._view.pods[charge.uid]
            in_peace = pod.replaces == "moved" and age_s(charge, self._wall_s) < _LEFT_IN_PEACE_S
            on_mig = any(load.instances for load in charge.loads.values())
            self._movable[charge.uid] = (
                not (in_peace or on_mig or why_stuck(pod))
                and self._has_a_place(pod)
                and not fills_its_quota(self._evaluation, pod)
            )
        return self._movable[charge.uid]

    def _has_a_place(self, pod: GpuPod) -> bool:
        """A quick test by cards, resources and rules, which `accepts` makes exact."""
        evaluation = self._evaluation
        case = pod.request, pod.host, evaluation.demands(pod), self._zones.of(pod.node)
        if case not in self._housed:
            evaluation.index.catch_up()
            rows = self._zones.rows_beside(pod.node)
            self._housed[case] = bool(len(evaluation.fitting(pod, rows)))
        return self._housed[case]


def _least_percent(pod: GpuPod) -> int:
    assert pod.request is not None
    return max(ask.count * (ALL if ask.whole else ask.cores) for ask in pod.request.asks)
