"""The answers to kube-scheduler's calls about a pod that wants no GPU."""

from collections.abc import Sequence

from consumers.placement.evaluation import best_first
from consumers.placement.neighbours import Census
from consumers.scheduler.queue import Queue
from consumers.scheduler.verdicts import SCORED_NODES, Verdict, graded
from consumers.state.ledger import Stage
from consumers.state.refusals import Refusal
from consumers.state.view import View


class PlainPods:
    def __init__(self, view: View, queue: Queue) -> None:
        self._view = view
        self._queue = queue

    def filter(self, uid: str, names: Sequence[str]) -> Verdict:
        """It may go anywhere, but not where it would undo an eviction that was for another."""
        view, pod, entries = self._view, self._view.resident(uid), self._queue.entries
        owed = [
            view.residents.all[owner]
            for owner, charge in view.ledger.tentative.items()
            if charge.stage is Stage.CLAIMED or (owner in entries and entries[owner].has_evicted)
        ]
        if pod is None or not owed:
            return Verdict(list(names), {})
        view.expect(uid, "")
        shut = {other.node for other in owed if pod.need.exceeds(view.node(other.node).spare)}
        shut |= Census(view.residents).closed_by(owed, pod, names)
        refused = dict.fromkeys(shut.intersection(names), Refusal.PREEMPTING.value)
        return Verdict([name for name in names if name not in shut], refused)

    def prioritize(self, uid: str, names: Sequence[str]) -> dict[str, int]:
        """Its CPU and memory could yet strand some GPUs."""
        view, evaluation = self._view, self._queue.evaluation
        if (pod := view.resident(uid)) is None or not names or not view.ready:
            return {}
        view.expect(uid, "")
        rows = evaluation.rows(names)
        costs = evaluation.cards.costs(None, pod.need, rows)
        ranked = [names[at] for at in best_first(costs, rows, SCORED_NODES).tolist()]
        view.expect(uid, ranked[0])
        return graded(ranked)
