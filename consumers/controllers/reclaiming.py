"""Two more causes for which the preemptor makes room: idle pods, and scattered ones."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from consumers.controllers.evictor import Evictor, Grounds
from consumers.controllers.pdbs import read_budgets
from consumers.controllers.preemption import Cause
from consumers.metrics import Metrics
from consumers.placement.defrag.mover import Mover
from consumers.placement.preemption.scene import Choice
from consumers.placement.queue import Job
from consumers.placement.reclaim import Reclaim
from consumers.state.view import View
from pipeline.consent import REPLACES_ANNOTATION, UNSAID, consent_warnings, read_consent
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Named
from pipeline.kube.pods import annotate
from pipeline.kube.watch import Watcher
from pipeline.slices import result_of
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 0.5


def reclaim_cause(view: View, metrics: Metrics) -> Cause:
    def grounds(job: Job, node: str) -> Grounds:
        text = f"Evicted while idle, to make room on a GPU of {node} for {job.title}"
        return Grounds("ReclaimedIdle", text, metrics.waste_evictions.labels("idle"))

    reclaim = Reclaim(view)
    return Cause(reclaim.rule_for, grounds, widely=True, evicting=reclaim.evicting)


def move_cause(mover: Mover, client: KubeClient, evictor: Evictor, metrics: Metrics) -> Cause:
    def grounds(job: Job, node: str) -> Grounds:
        text = f"Moved to make room on a GPU of {node} for {job.title}"
        return Grounds("Moved", text, metrics.waste_evictions.labels("moved"))

    async def search(job: Job, nodes: Mapping[str, Sequence[str]], now: float) -> Choice | None:
        budgets = await read_budgets(client)
        return await result_of(mover.search(job, nodes, budgets, evictor.immovable(now)))

    return Cause(mover.rule_for, grounds, widely=True, search=search, evicting=mover.evicting)


async def mark_replacements(view: View, client: KubeClient) -> None:
    """Write on each replacement what it is, so that the next leader knows too."""
    outage, unwritten = Outage(log, "marking replacements"), view.successions.unwritten
    while True:
        await asyncio.sleep(_PERIOD_S)
        for pod in filter(None, map(view.pods.get, sorted(unwritten))):
            try:
                await annotate(client, pod.key, pod.uid, {REPLACES_ANNOTATION: pod.replaces})
            except ApiError as error:
                outage.failed(f"{pod.key}: {error}")
            else:
                unwritten.discard(pod.uid)
                outage.over()


def namespace_watcher(client: KubeClient, view: View) -> Watcher[Named]:
    return Watcher(client, "/api/v1/namespaces", Named, _Namespaces(view), optional=True)


class _Namespaces:
    def __init__(self, view: View) -> None:
        self._view = view
        self._annotated: dict[str, Named] = {}

    def seen(self, namespace: Named) -> None:
        name, annotations = namespace.metadata.name, namespace.metadata.annotations or {}
        self._view.consents.namespace_seen(name, consent := read_consent(annotations))
        self._annotated.pop(name, None)
        if consent != UNSAID:
            self._annotated[name] = namespace
        for warning in consent_warnings(annotations):
            log.warning("namespace %s: %s", name, warning)

    def gone(self, namespace: Named) -> None:
        self._annotated.pop(namespace.metadata.name, None)
        self._view.consents.namespace_seen(namespace.metadata.name, UNSAID)

    def listed(self, uids: set[str], started_at: float) -> None:
        for namespace in list(self._annotated.values()):
            if namespace.metadata.uid not in uids:
                self.gone(namespace)
