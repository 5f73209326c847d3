"""Preempts for GPU room, which kube-scheduler cannot see: claim it, evict, then nudge."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from consumers.controllers.pdbs import read_budgets
from consumers.controllers.requeue import Requeuer
from consumers.metrics import Metrics
from consumers.placement.fit.card import RANK
from consumers.placement.preemption.nomination import (
    nominate,
    nomination_of,
    outranks_someone,
    remaining_victims,
    search,
)
from consumers.placement.preemption.victims import Preemption
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.assignment import CLAIM_ANNOTATION
from pipeline.events import Decision
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate, evict, pod_reference, record_event
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 0.1
_RETRY_S, _LONGEST_RETRY_S = 2.0, 60.0
"""A budget can open, or a victim start, with no event that makes the scheduler ask again."""
_OFFER_LASTS_S = 360.0
"""The scheduler asks again at least every 330 s."""
_STALLED_S = 30.0
_CURABLE = {r for r in Refusal if RANK[r] >= RANK[Refusal.NO_WHOLE_CARD] or r is Refusal.PREEMPTING}
_IMMOVABLE_S = 300.0
_MAX_OFFERS = 64
_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class _Offer(NamedTuple):
    refused: Mapping[str, str]
    """These nodes passed all of the scheduler's own filters, so only their GPUs are in the way."""
    priority: int
    made_at: float
    due_at: float
    pause_s: float = _RETRY_S


class _Watch(NamedTuple):
    """What a claim is waiting for, and since when."""

    phase: str
    since: float
    nudged_at: float


class Preemptor:
    def __init__(self, view: View, client: KubeClient, nudger: Requeuer, metrics: Metrics) -> None:
        self._view = view
        self._client = client
        self._requeuer = nudger
        self._metrics = metrics
        self._offers: dict[str, _Offer] = {}
        self._watches: dict[str, _Watch] = {}
        self._immovable: dict[str, float] = {}
        """Pods that are passed over as victims, and until when."""
        self._outage = Outage(log, "preempting")

    def refused(self, pod: GpuPod, refused: Mapping[str, str], *, now: float) -> None:
        """Note that filter passed none of these nodes."""
        offers, known = self._offers, self._offers.pop(pod.uid, None)
        if not outranks_someone(self._view, pod) or _CURABLE.isdisjoint(pod.refusals or ()):
            return
        fresh = _Offer(refused, pod.priority, now, now)
        offers[pod.uid] = known._replace(refused=refused, made_at=now) if known else fresh
        if len(offers) > _MAX_OFFERS:  # One that has had its tries gives way, or else the lowest.
            del offers[min(offers, key=lambda uid: (-offers[uid].pause_s, offers[uid].priority))]

    async def vet(self, pod: GpuPod, victims: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """The scheduler is about to evict for CPU or memory, on one of these nodes, best first.

        Keep the node where that leaves a GPU too, or does with the fewest further victims.
        """
        view = self._view
        try:
            budgets = await read_budgets(self._client, timeout_s=2)
        except ApiError as error:
            self._outage.failed(str(error))
            return {}
        if not view.ready or (
            (own := nomination_of(view, pod.uid)) and remaining_victims(view, own)
        ):
            return {}
        found = await asyncio.to_thread(search(view, pod, victims, budgets).beside, victims)
        if found is None or (found := self._claim(pod.uid, found, victims[found.node])) is None:
            return {}
        with contextlib.suppress(ApiError):  # Without it, only a restart would lose the claim.
            await annotate(self._client, pod.key, pod.uid, {CLAIM_ANNOTATION: found.node})
        return {found.node: [*victims[found.node], *(charge.uid for charge in found.evicted)]}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            if self._view.ready:
                await self.step(time.monotonic())

    async def step(self, now: float) -> None:
        await self._follow_claims(now)
        pods = self._view.unbound
        self._offers = {
            uid: offer
            for uid, offer in self._offers.items()
            if uid in pods
            and pods[uid].refusals is not None
            and now - offer.made_at < _OFFER_LASTS_S
        }
        due = [pods[uid] for uid, offer in self._offers.items() if offer.due_at <= now]
        if due:
            pod = min(due, key=lambda pod: (-pod.priority, pod.created))
            offer = self._offers[pod.uid]
            self._offers[pod.uid] = offer._replace(
                due_at=now + offer.pause_s, pause_s=min(2 * offer.pause_s, _LONGEST_RETRY_S)
            )
            try:
                await self._preempt(
                    pod, [n for n, why in offer.refused.items() if why in _CURABLE], now
                )
                self._outage.over()
            except ApiError as error:
                self._outage.failed(f"for {pod.key}: {error}")

    async def _preempt(self, pod: GpuPod, nodes: Sequence[str], now: float) -> None:
        view = self._view
        if own := nomination_of(view, pod.uid):
            if all(victim.terminating for victim in remaining_victims(view, own).values()):
                return  # Nothing more is evicted while its victims stop.
            nodes = [own.node] if own.node in nodes else nodes
        hopeful = [
            name
            for name in nodes
            if any(
                charge.priority < pod.priority or view.pods[charge.uid].terminating
                for charge in view.ledger.on(name)
            )
        ]
        if not hopeful:
            return
        budgets = await read_budgets(self._client)
        self._immovable = {uid: end for uid, end in self._immovable.items() if end > now}
        searching = search(view, pod, hopeful, budgets, self._immovable)
        found = await asyncio.to_thread(searching.best, hopeful)
        if found and (found := self._claim(pod.uid, found)):
            await self._carry_out(pod, found, now, resumed=own is not None)

    def _claim(self, uid: str, found: Preemption, doomed: Sequence[str] = ()) -> Preemption | None:
        """The view has moved on during the search, so its result is checked once more."""
        view = self._view
        pod, charge = view.unbound.get(uid), view.ledger.get(uid)
        if pod is None or pod.terminating or (charge and charge.stage is not Stage.CLAIMED):
            return None
        if confirmed := search(view, pod, [found.node]).confirm(found):
            nominate(view, pod, confirmed, doomed)
        return confirmed

    async def _carry_out(
        self, pod: GpuPod, found: Preemption, now: float, *, resumed: bool
    ) -> None:
        try:
            # If one of them may not go, the others would go for nothing.
            for victim in found.evicted:
                await self._evict(victim, now, dry_run=True)
            await annotate(self._client, pod.key, pod.uid, {CLAIM_ANNOTATION: found.node})
        except ApiError:
            if not resumed:  # Once anyone is evicted the claim stays, or it was for nothing.
                self._view.release(pod.uid, Stage.CLAIMED)
            raise
        for victim in found.evicted:
            if nomination_of(self._view, pod.uid) is None:
                return  # It was deleted, or has found room elsewhere.
            await self._evict(victim, now)
            self._view.pod_evicted(victim.uid)
            self._metrics.preemptions.inc()
            text = f"Evicted to make room on a GPU of {found.node} for {pod.key}"
            self._view.decisions.put(
                Decision(
                    kind="preempted",
                    node=found.node,
                    pod=victim.pod,
                    pod_uid=victim.uid,
                    gpus=tuple(victim.loads),
                    reason=text,
                )
            )
            with contextlib.suppress(ApiError):
                about = pod_reference(victim.pod, victim.uid)
                await record_event(self._client, about, "Normal", "Preempted", text)

    async def _evict(self, victim: Charge, now: float, *, dry_run: bool = False) -> None:
        try:
            await evict(self._client, victim.pod, victim.uid, dry_run=dry_run)
        except ApiError as error:
            if error.status in _GONE:
                return
            if error.status is not None:  # The next search looks for someone else.
                self._immovable[victim.uid] = now + _STALLED_S
            raise

    async def _follow_claims(self, now: float) -> None:
        """Nudge a claimant at each turn, and drop a claim on which nothing moves."""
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
            if overdue or view.node(own.node).refusal or pod.terminating:
                if overdue and phase == "stopping":
                    self._immovable |= dict.fromkeys(victims, now + _IMMOVABLE_S)
                view.release(uid, Stage.CLAIMED)
                with contextlib.suppress(ApiError):  # This edit is a nudge as well.
                    await annotate(self._client, pod.key, uid, {CLAIM_ANNOTATION: None})
                continue
            # Once the victims are gone, the agent may need a few seconds to say so too.
            pause_s = _RETRY_S if phase == "ready" else math.inf
            if now - watch.nudged_at >= pause_s and await self._requeuer.requeue(pod):
                watch = watch._replace(nudged_at=now)
            watches[uid] = watch
        self._watches = watches
