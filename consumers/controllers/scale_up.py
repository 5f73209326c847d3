"""Asks an autoscaler for the nodes that the queue needs, with one placeholder pod for each."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from urllib.parse import quote

from msgspec import convert

from consumers.explain.planner import Planner
from consumers.explain.scale_up import Pool, nodes_needed
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.snapshots import snapshot_of
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.kube.client import KubeClient, pod_path
from pipeline.kube.failures import attempt, ignoring
from pipeline.kube.objects import Pod
from pipeline.kube.selectors import NodeRules
from pipeline.kube.watch import list_of
from pipeline.placeholders import OCCUPIES_LABEL, PLACEHOLDER_LABEL, UNSCHEDULABLE, placeholder
from pipeline.slices import sliced, sliced_in_order
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 2.0
_IDLE_PARTS = 10
"""A round rests for this many times as long as it took."""
_MOST_PODS = 2000
_STARTS_WITHIN_S = 900.0
"""A node that takes no GPU pod counts as starting for so long, and then as broken."""
_RELIST_S = 60.0


class ScaleUp:
    def __init__(
        self,
        view: View,
        scheduler: Scheduler,
        client: KubeClient,
        metrics: Metrics,
        pools: Sequence[Pool],
        namespace: str,
    ) -> None:
        self._view = view
        self._scheduler = scheduler
        self._client = client
        self._metrics = metrics
        self._pools = pools
        self._namespace = namespace
        self._closed_since: dict[str, float] = {}
        self._broken: set[str] = set()
        self._none_until = 0.0
        self._outage = Outage(log, "asking for nodes")

    async def run(self) -> None:
        pause_s = _PERIOD_S
        try:
            while True:
                await asyncio.sleep(pause_s)
                started, cpu = time.monotonic(), time.process_time()
                if self._view.ready and not self._scheduler.allocator.allocate(started):
                    with attempt(self._outage):
                        await self.step(started)
                pause_s = max(_PERIOD_S, min(30, _IDLE_PARTS * (time.process_time() - cpu)))
        finally:
            self._metrics.nodes_wanted.clear()

    async def step(self, now: float) -> None:
        members = await self._members()
        needed = await self._needed(members, now)
        wanted: dict[str, Pool] = {}
        for pool in self._pools:
            self._metrics.nodes_wanted.labels(pool.name).set(needed[pool.name])
            if needed[pool.name]:
                # An autoscaler puts a placeholder on each node that looks empty before it adds one.
                empty = [name for name in members[pool.name] if not await self._mark(name)]
                count = needed[pool.name] + len(empty)
                wanted |= {f"gpubus-placeholder-{pool.name}-{n}": pool for n in range(count)}
        if wanted or now >= self._none_until:
            self._none_until = 0
            await self._keep(wanted)
            self._none_until = 0 if wanted else now + _RELIST_S

    async def _members(self) -> dict[str, list[str]]:
        """Each pool's nodes that a placeholder would accept, or will once they have started."""
        members: dict[str, list[str]] = {pool.name: [] for pool in self._pools}
        accepts = {pool.name: _tolerant(pool) for pool in self._pools}
        async for name in sliced(self._view.kube_names()):
            kube = self._view.kube_node(name)
            if kube and (node := kube.traits) and not node.spec.unschedulable:
                for pool in self._pools:
                    if pool.has(node) and not (kube.ready and accepts[pool.name].obstacle(node)):
                        members[pool.name].append(name)
        return members

    async def _needed(self, members: dict[str, list[str]], now: float) -> Counter[str]:
        view, evaluation = self._view, self._scheduler.evaluation
        starting = self._starting(members, now)
        waiting = await self._waiting(now)
        if not waiting:
            return Counter()
        # Room that is free, but held for a job or too little for a gang, needs no new node.
        shapes = {evaluation.shape(pod): pod for pod in waiting}
        roomy = set()
        async for pod in sliced(shapes.values()):
            evaluation.index.catch_up()
            roomy.update(evaluation.names(evaluation.fitting(pod, evaluation.index.occupied())))
        snapshot = await snapshot_of(view, roomy, {pod.uid for pod in waiting})
        planner = partial(Planner, gangs=view.gangs.copy(), quotas=view.quotas.copy())
        return await asyncio.to_thread(
            nodes_needed, self._pools, snapshot, starting, waiting, planner
        )

    async def _waiting(self, now: float) -> list[GpuPod]:
        view, allocator = self._view, self._scheduler.allocator
        pods: list[GpuPod] = []
        async for job in sliced_in_order(
            allocator.queue.jobs.values(), allocator.ranking.order(now).key
        ):
            claims = any(pod.uid in view.ledger.claims for pod in job.pods)
            volume = any("persistentvolumeclaim" in (pod.message or "").lower() for pod in job.pods)
            stopped = self._scheduler.evaluation.quota_cost.stops(job.pods)
            if not (claims or volume or stopped or allocator.plans.paused(job, now)):
                pods += job.pods
            if len(pods) >= _MOST_PODS:
                break
        return pods

    def _starting(self, members: dict[str, list[str]], now: float) -> dict[str, str]:
        """Nodes that have joined and take no GPU pod yet, with the names of their pools."""
        view, since, starting = self._view, {}, {}
        for pool in self._pools:
            for name in list(members[pool.name]):
                if view.node(name).refusal and not view.ledger.on(name):
                    since[name] = self._closed_since.get(name, now)
                    if now - since[name] < _STARTS_WITHIN_S:
                        starting[name] = pool.name
                        continue
                    if (kube := view.kube_node(name)) and not kube.ready:
                        members[pool.name].remove(name)  # No autoscaler counts on it any longer.
                    if name not in self._broken:
                        self._broken.add(name)
                        log.warning(
                            "%s takes no GPU pod (%s); repair or remove it",
                            name,
                            view.node(name).refusal,
                        )
        self._closed_since = since
        self._broken &= since.keys()
        return starting

    async def _mark(self, node: str) -> bool:
        """Label one of its GPU pods, unless one has the label. Says whether it has such a pod."""
        pods = (self._view.pods[charge.uid] for charge in self._view.ledger.on(node))
        # An autoscaler copies a DaemonSet's pod onto each new node, where it would repel ours.
        bound = [pod for pod in pods if pod.node and not pod.terminating and not pod.daemon]
        if bound and not any(OCCUPIES_LABEL in (pod.labels or ()) for pod in bound):
            patch = {"metadata": {"uid": bound[0].uid, "labels": {OCCUPIES_LABEL: "true"}}}
            await self._client.call("PATCH", pod_path(bound[0].namespace, bound[0].name), patch)
        return bool(bound)

    async def _keep(self, wanted: dict[str, Pool]) -> None:
        """Names are by pool and number, so that a new leader makes no second one."""
        client, pods = self._client, f"/api/v1/namespaces/{quote(self._namespace)}/pods"
        listed = await list_of(client, pods, Pod, {"labelSelector": PLACEHOLDER_LABEL})
        there = {pod.metadata.name: pod for pod in listed}
        for name in there.keys() - wanted.keys():
            with ignoring(HTTPStatus.NOT_FOUND):
                await client.call("DELETE", f"{pods}/{quote(name)}")
        for name, pool in wanted.items():
            if name not in there:
                await client.call(
                    "POST", pods, placeholder(name, pool.name, pool.labels, pool.taints)
                )
        # Only now, and together: an autoscaler acts on the condition, and a gang needs all.
        for name in wanted:
            if name not in there or not there[name].status.conditions:
                status = {"status": {"conditions": [UNSCHEDULABLE]}}
                await client.call("PATCH", f"{pods}/{quote(name)}/status", status)


def _tolerant(pool: Pool) -> NodeRules:
    """What its placeholders accept."""
    spec = placeholder("", pool.name, pool.labels, pool.taints)["spec"]
    return convert(spec, NodeRules)
