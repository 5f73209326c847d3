"""Evicts the pods that their agent refuses, which would wait for ever and keep their room."""

from collections.abc import MutableMapping
from http import HTTPStatus

from cachetools import TTLCache

from consumers.controllers.evictor import Evictor
from consumers.controllers.rounds import rounds
from consumers.scheduler.actions import Evict
from consumers.state.residents import Readiness
from consumers.state.view import View
from pipeline.evictions import Cause
from pipeline.kube.client import KubeClient, pod_path
from pipeline.kube.failures import attempt
from pipeline.kube.objects import Pod
from pipeline.tasks import Outage

FREE_RETRIES = 3
"""For one Job in an hour. Past them its pods count, so one that is always refused does end."""
_PERIOD_S = 1.0
_TRACKING = "batch.kubernetes.io/job-tracking"
_LONGEST_CAUSE = 800


class Refusals:
    def __init__(self, view: View, client: KubeClient, evictor: Evictor) -> None:
        self._view = view
        self._client = client
        self._evictor = evictor
        self._spared: MutableMapping[str, frozenset[str]] = TTLCache(maxsize=10_000, ttl=3600)
        self._outage = Outage(__name__, "evicting a pod that its node refuses")

    async def run(self) -> None:
        async for _ in rounds(self._view, _PERIOD_S):
            await self.step()

    async def step(self) -> None:
        found = [
            (node, refused)
            for node, reports in self._view.agents.reports.items()
            if (snapshot := reports.pod_resources.of(reports.run))
            for refused in snapshot.refused
        ]
        for node, refused in found:
            pod = self._view.resident(refused.uid)
            # An agent speaks only for its own node, and a pod that has started is left to run.
            waits = pod and pod.bound and pod.readiness is Readiness.PENDING and not pod.terminating
            if pod and waits and pod.node == node:
                text = f"Evicted, as {node} gives it no GPU: {refused.cause[:_LONGEST_CAUSE]}"
                with attempt(self._outage, f"{pod.key}: ", benign=[HTTPStatus.NOT_FOUND]):
                    now = await self._client.read_pod(pod.namespace, pod.name, refused.uid)
                    if now and now.status.phase == "Pending":
                        await self._spare_a_retry(now)
                        await self._evictor.evict(Evict([refused.uid], Cause.REFUSED, text))

    async def _spare_a_retry(self, pod: Pod) -> None:
        """A Job counts the end of a pod only while that has its finalizer."""
        metadata = pod.metadata
        if not any(each.kind == "Job" for each in metadata.owner_references or ()):
            return
        spared = self._spared.get(pod.owner, frozenset()) | {metadata.uid}
        if len(spared) <= FREE_RETRIES:
            self._spared[pod.owner] = spared
            edit = {"uid": metadata.uid, "$deleteFromPrimitiveList/finalizers": [_TRACKING]}
            path = pod_path(metadata.namespace, metadata.name)
            await self._client.call("PATCH", path, {"metadata": edit}, strategic=True)
