"""A running gang that has long waited for a member gives its cards to a job that can use them."""

import math
from collections.abc import Sequence

from consumers.scheduler.eviction.rules import VictimRule
from consumers.scheduler.lines import Job
from consumers.scheduler.queue import Queue
from consumers.state.ledger import Charge
from consumers.state.view import View
from pipeline.evictions import Cause

STALLED_AFTER_S = 600.0


class StalledRule(VictimRule):
    """Their cards do no work, so neither priority nor a guarantee keeps them."""

    cause = Cause.STALLED
    text = (
        f"Evicted as its gang has waited {STALLED_AFTER_S / 60:g} minutes for room for a lost "
        "member, and {job} can start on {node}"
    )
    heads_stay = True

    def __init__(self, view: View, stalled: "StalledGangs", own: str | None) -> None:
        self._view, self._stalled, self._own = view, stalled, own

    def allows(self, victims: Sequence[Charge]) -> bool:
        gangs = {self._view.gangs.name_of(charge.uid) for charge in victims}
        pods = (self._view.pods.get(charge.uid) for charge in victims)
        replaced = all(pod and pod.controller for pod in pods)
        return self._own not in gangs and all(map(self._stalled.has, gangs)) and replaced


class StalledGangs:
    def __init__(self, view: View, queue: Queue) -> None:
        self._view, self._queue = view, queue
        self._since: dict[str, float] = {}
        """By UID, when this leader first saw a replacement wait."""
        self._looked_at = -math.inf
        self._stalled: set[str | None] = set()

    def rule_for(self, job: Job) -> StalledRule | None:
        if (now := self._view.now) >= self._looked_at + 1:
            jobs = {job.pods[0].uid: job for job in self._queue.resuming.values()}
            self._since = {uid: self._since.get(uid, now) for uid in jobs}
            overdue = (uid for uid, at in self._since.items() if now - at >= STALLED_AFTER_S)
            self._stalled = {_gang_of(jobs[uid]) for uid in overdue}
            self._looked_at = now
        own = _gang_of(job)
        return StalledRule(self._view, self, own) if self._stalled - {own} else None

    def has(self, gang: str | None) -> bool:
        """Not if its replacements have found room, or are having it made."""
        if gang not in self._stalled:
            return False
        jobs = [job for job in self._queue.resuming.values() if _gang_of(job) == gang]
        return bool(jobs) and not any(self._view.ledger.get(job.pods[0].uid) for job in jobs)


def _gang_of(job: Job) -> str | None:
    return job.pods[0].gang.gang if job.pods[0].gang else None
