"""Which idle pods may give their room to one that waits. See docs/reclaim.md."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from consumers.placement.queue import Job
from consumers.state.ledger import Charge
from consumers.state.successions import Succession, stand_in_for
from consumers.state.view import View

_FRESH_FOR_S = 2.0
_REPLACED_WITHIN_S = 420.0
"""After its grace period. A Job's controller may back off for six minutes."""


class WhenIdle(NamedTuple):
    """A `VictimRule`."""

    priorities: Mapping[str, int]
    """Of the pods that have been idle for their time, by UID."""
    priority: int

    def allows(self, victims: Sequence[Charge]) -> bool:
        return all(self.priorities.get(charge.uid, inf) <= self.priority for charge in victims)


class Reclaim:
    def __init__(self, view: View) -> None:
        self._view = view
        self._idle: dict[str, int] = {}
        self._lowest, self._looked_at = inf, -inf

    def rule_for(self, job: Job) -> WhenIdle | None:
        view = self._view
        if not view.consents.reclaimable or not all(pod.may_preempt for pod in job.pods):
            return None
        if view.now - self._looked_at >= _FRESH_FOR_S:
            idle = filter(self._is_idle, view.consents.reclaimable)
            self._idle = {uid: view.pods[uid].priority for uid in idle}
            self._lowest, self._looked_at = min(self._idle.values(), default=inf), view.now
        return WhenIdle(self._idle, job.priority) if self._lowest <= job.priority else None

    @contextlib.contextmanager
    def evicting(self, job: Job, victims: Sequence[str]) -> Iterator[bool]:
        """Says whether they are still idle, and expects their replacements."""
        view = self._view
        pods = [view.pods[uid] for uid in victims if uid in view.pods]
        if not all(self._is_idle(pod.uid) for pod in pods):
            self._looked_at = -inf
            yield False
            return
        for pod in (pod for pod in pods if pod.controller):
            until = view.now + pod.grace_s + _REPLACED_WITHIN_S
            view.begin_succession(Succession(stand_in_for(pod), "idle", until))
        try:
            yield True
        finally:
            forget_spared(view, victims)

    def _is_idle(self, uid: str) -> bool:
        view = self._view
        idle_s = view.use.idle_for(uid, view.now) or 0
        return idle_s >= view.consents.reclaimable.get(uid, inf)


def forget_spared(view: View, victims: Sequence[str]) -> None:
    """Those that were not evicted after all get no replacement."""
    for uid in victims:
        each, pod = view.successions.of(uid), view.pods.get(uid)
        if each and pod and not pod.terminating:
            view.end_succession(each.stand_in.uid)
