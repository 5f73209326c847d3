"""Answers kube-scheduler when it is about to preempt for CPU or memory."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from consumers.controllers.claiming import Claimer
from consumers.controllers.evictor import Evictor
from consumers.controllers.pdbs import read_budgets
from consumers.placement.placer import Placer
from consumers.placement.preemption.nomination import nomination_of, remaining_victims
from consumers.placement.preemption.victims import Budget, over_budget
from consumers.placement.queue import Job
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.assignment import CLAIM_ANNOTATION
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate
from pipeline.slices import sliced
from pipeline.tasks import Outage

log = logging.getLogger(__name__)


class Vetter:
    def __init__(
        self, view: View, placer: Placer, client: KubeClient, evictor: Evictor, claimer: Claimer
    ) -> None:
        self._view = view
        self._placer = placer
        self._client = client
        self._evictor = evictor
        self._claimer = claimer
        self._outage = Outage(log, "vetting the scheduler's victims")

    async def vet(
        self, pod: GpuPod, victims: Mapping[str, Sequence[str]], broken: Sequence[str]
    ) -> dict[str, list[str]]:
        """The scheduler is about to evict for CPU or memory, on one of these nodes, best first.

        Keep the node where that leaves a GPU too, or does with the fewest further victims. It
        deletes them without asking their budgets, and says that it would on the `broken` nodes.
        """
        view, claimer = self._view, self._claimer
        try:
            budgets = await read_budgets(self._client, timeout_s=2)
        except ApiError as error:
            self._outage.failed(str(error))
            return {}
        self._outage.over()
        if not view.ready or claimer.has_room(job := Job(pod.uid, (pod,)), now := time.monotonic()):
            return {}
        if pod.replaces == "idle":  # The scheduler does not know that it may evict nobody.
            return {}
        if self._placer.queue.muster_of(pod):  # A gang preempts as a whole, or not at all.
            return {}
        own, held = nomination_of(view, pod.uid), claimer.held(self._placer.queue.job_of(pod), now)
        if own and remaining_victims(view, own):
            return {}
        victims = {
            node: uids
            for node, uids in victims.items()
            if node not in held and (own is None or node == own.node)
        }
        claimer.vetted[pod.uid] = list(victims)
        rule = claimer.reclaimer.by_priority([pod], pod.priority) if view.quotas.teams else None
        allowed = {
            node: uids
            async for node, uids in sliced(victims.items())
            if not self._protected(uids, budgets, broken=node in broken)
            and (rule is None or rule.allows(claimer.running(uids)))
        }
        scene = await claimer.scene(job, list(allowed), budgets, rule, now)
        found = await asyncio.to_thread(scene.search(pod).beside, allowed)
        if found is None or claimer.about_to_fit(job, victims):
            return {}
        doomed = [*allowed[found.node], *(charge.uid for charge in found.evicted)]
        if rule and not rule.allows(claimer.running(doomed)):
            return {}
        try:
            await self._evictor.check(doomed, now=now)
        except ApiError:
            return {}
        if not claimer.nominate(
            job, [(pod, found)], own.node if own else None, allowed[found.node]
        ):
            return {}
        if not await self._write_claim(pod, found.node):
            view.release(pod.uid, Stage.CLAIMED)
            return {}
        # A budget hears of the scheduler's deletions late, so two preemptors could both spend it.
        guarded = [uid for uid in doomed if self._guarded(uid, budgets)]
        grounds = claimer.preempted(job, found.node)
        try:
            await self._evictor.evict(guarded, grounds, now=now)
        except ApiError:
            if own is None:
                view.release(pod.uid, Stage.CLAIMED)
            return {}
        self._evictor.leave_to_scheduler(doomed, grounds)
        return {found.node: doomed}

    async def _write_claim(self, pod: GpuPod, node: str) -> bool:
        """Says whether the pod still exists. If the write fails, only a restart loses the claim."""
        try:
            await annotate(self._client, pod.key, pod.uid, {CLAIM_ANNOTATION: node})
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return False
        return pod.uid in self._view.unbound

    def _protected(self, uids: Sequence[str], budgets: Sequence[Budget], *, broken: bool) -> bool:
        """The scheduler must not delete these: a budget forbids it, or a gang would be split."""
        view = self._view
        namespaces = {key.partition("/")[0] for key in filter(None, map(view.pod_key, uids))}
        if broken and any(budget.namespace in namespaces for budget in budgets):
            return True
        pods = [view.pods[uid] for uid in uids if uid in view.pods]
        ganged = any(view.gangs.name_of(uid) for uid in uids)
        return ganged or over_budget([pod for pod in pods if not pod.terminating], budgets)

    def _guarded(self, uid: str, budgets: Sequence[Budget]) -> bool:
        """Whether a budget may cover it. The view has no labels of plain pods."""
        if pod := self._view.pods.get(uid):
            return any(budget.covers(pod) for budget in budgets)
        namespace = (self._view.pod_key(uid) or "").partition("/")[0]
        return any(budget.namespace == namespace for budget in budgets)
