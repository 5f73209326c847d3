"""Follows each claim from its making to its pod's bind, and ends one on which nothing moves."""

import contextlib
import math
from typing import NamedTuple

from consumers.controllers.evictor import Evictor
from consumers.controllers.requeue import Requeuer
from consumers.placement.preemption.nomination import nomination_of, remaining_victims
from consumers.state.ledger import Stage
from consumers.state.view import View
from pipeline.assignment import CLAIM_ANNOTATION
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate

_RETRY_S = 2.0
_STALLED_S = 30.0
_IMMOVABLE_S = 300.0


class _Watch(NamedTuple):
    """What a claim is waiting for, and since when."""

    phase: str
    since: float
    requeued_at: float


class Nominees:
    def __init__(
        self, view: View, client: KubeClient, requeuer: Requeuer, evictor: Evictor
    ) -> None:
        self._view = view
        self._client = client
        self._requeuer = requeuer
        self._evictor = evictor
        self._watches: dict[str, _Watch] = {}

    async def follow(self, now: float) -> None:
        view, watches = self._view, {}
        for uid in list(view.ledger.claims):
            if (own := nomination_of(view, uid)) is None:
                continue
            pod, victims = view.pods[uid], remaining_victims(view, own)
            stopping = all(victim.terminating for victim in victims.values())
            phase = "ready" if not victims else "stopping" if stopping else "evicting"
            watch = self._watches.get(uid)
            if watch is None or watch.phase != phase:
                watch = _Watch(phase, now, -math.inf)
            grace_s = max(v.grace_s for v in victims.values()) if phase == "stopping" else 0
            overdue = now - watch.since > grace_s + _STALLED_S
            if overdue or view.node(own.node).refusal:
                for victim in victims if overdue else ():
                    self._evictor.pass_over(victim, now + _IMMOVABLE_S)
                await self._drop(uid)
                continue
            # Once the victims are gone, the agent may need a few seconds to say so too.
            pause_s = _RETRY_S if phase == "ready" and not pod.gang else math.inf
            if now - watch.requeued_at >= pause_s and await self._requeuer.requeue(pod):
                watch = watch._replace(requeued_at=now)
            watches[uid] = watch
        self._watches = watches

    async def _drop(self, uid: str) -> None:
        view = self._view
        reservation = view.ledger.reservations.get(uid)
        view.release(uid, Stage.CLAIMED)
        for pod in filter(None, map(view.pods.get, reservation.uids if reservation else [uid])):
            with contextlib.suppress(ApiError):  # This edit requeues it as well.
                await annotate(self._client, pod.key, pod.uid, {CLAIM_ANNOTATION: None})
