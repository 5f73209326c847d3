"""Asks an autoscaler for the nodes that the queue needs, with one placeholder pod for each."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from functools import partial

from msgspec import convert
from msgspec.structs import replace

from consumers.controllers.placeholders import Placeholders
from consumers.explain.planner import Planner
from consumers.explain.purchases import Purchases, failure, shape_of, tenants, updated
from consumers.explain.scale_up import MOST_NODES, Needs, Pool, nodes_needed
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.snapshots import snapshot_of
from consumers.state.growth import STARTS_WITHIN_S, Growth, is_new
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.kube.client import KubeClient, pod_path
from pipeline.kube.failures import attempt
from pipeline.kube.pods import pod_reference, record_event
from pipeline.kube.selectors import NodeRules
from pipeline.placeholders import OCCUPIES_LABEL, placeholder
from pipeline.slices import sliced, sliced_in_order
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 2.0
_IDLE_PARTS = 10
"""A round rests for this many times as long as it took."""
_MOST_PODS = 2000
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
        self._placeholders = Placeholders(client, namespace)
        self._closed_since: dict[str, float] = {}
        self._broken: set[str] = set()
        self._none_until = 0.0
        self._outage = Outage(log, "asking for nodes")
        view.growth = Growth(awaited=None)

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
            self._view.growth = Growth(awaited=None)

    async def step(self, now: float) -> None:
        view, stored = self._view, await self._placeholders.read()
        labelled, members = await self._members()
        purchases = {
            pool.name: current
            for pool in self._pools
            if (past := stored.get(pool.name)) and past.shape == shape_of(pool)
            if (current := updated(view, past, labelled[pool.name], now))
        }
        starting = self._starting(members, now)
        started = {n for names in members.values() for n in names if not view.node(n).refusal}
        closed = {name for name, each in purchases.items() if each.given_up}
        needs = await self._needs(starting, closed, now)
        growing, failed = list[Pool](), list[Pool]()
        for pool in (pool for pool in self._pools if needs.counts[pool.name]):
            first, since = needs.fresh[pool.name][0].uid, int(view.wall_s(now))
            past = purchases.get(pool.name, Purchases(shape=shape_of(pool), pod=first, since=since))
            why = failure(view, pool, past, needs.nodes, started)
            pod = past.pod if past.pod in view.unbound and not why else first
            purchases[pool.name] = replace(past, pod=pod, given_up=why)
            (failed if why else growing).append(pool)
        # First, so that no node is bought of which the next leader would not know.
        await self._placeholders.write(purchases)
        given_up = {n: self._told(n, p.given_up) for n, p in purchases.items() if p.given_up}
        view.growth = Growth(
            self._awaited(labelled, needs.nodes, given_up, now),
            {pod.uid: pool.name for pool in growing for pod in needs.fresh[pool.name]},
            list(given_up.values()),
        )
        for pool in failed:
            await self._announce(needs.fresh[pool.name][0], given_up[pool.name])
        await self._ask({pool.name: needs.counts[pool.name] for pool in growing}, members, now)

    async def _ask(
        self, counts: Mapping[str, int], members: Mapping[str, list[str]], now: float
    ) -> None:
        wanted: dict[str, Pool] = {}
        for pool in self._pools:
            self._metrics.nodes_wanted.labels(pool.name).set(counts.get(pool.name, 0))
            if pool.name in counts:
                # An autoscaler puts a placeholder on each node that looks empty before it adds one.
                empty = [name for name in members[pool.name] if not await self._mark(name)]
                count = min(MOST_NODES, counts[pool.name] + len(empty))
                wanted |= {f"gpubus-placeholder-{pool.name}-{n}": pool for n in range(count)}
        if wanted or now >= self._none_until:
            self._none_until = 0
            await self._placeholders.keep(wanted)
            self._none_until = 0 if wanted else now + _RELIST_S

    def _told(self, pool: str, why: str) -> str:
        return (
            f"The pool {pool} has been given up, as {why}. Correct the pool or its entry in "
            "server.nodePools. To have it tried again as it is, run: "
            + self._placeholders.how_to_retry(pool)
        )

    async def _announce(self, pod: GpuPod, text: str) -> None:
        log.warning("%s", text)
        about = pod_reference(pod.key, pod.uid)
        with attempt(self._outage):
            await record_event(self._client, about, "Warning", "NodePoolGivenUp", text)

    def _awaited(
        self,
        labelled: Mapping[str, list[str]],
        planned: set[str],
        given_up: Container[str],
        now: float,
    ) -> set[str]:
        """A node stays so while pods wait, since a gang that pauses drops out of the plan."""
        view = self._view
        before = (view.unbound and view.growth.awaited) or ()
        return {
            name
            for pool, names in labelled.items()
            for name in names
            if name in planned or (name in before and pool not in given_up)
            if is_new(view.kube_node(name), view.wall_s(now)) and not tenants(view, name)
        }

    async def _members(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Each pool's nodes, and those that a placeholder accepts, or will once they start."""
        labelled: dict[str, list[str]] = {pool.name: [] for pool in self._pools}
        members: dict[str, list[str]] = {pool.name: [] for pool in self._pools}
        accepts = {pool.name: _tolerant(pool) for pool in self._pools}
        async for name in sliced(self._view.kube_names()):
            if (kube := self._view.kube_node(name)) and (node := kube.traits):
                for pool in (pool for pool in self._pools if pool.has(node)):
                    labelled[pool.name].append(name)
                    refuses = kube.ready and accepts[pool.name].obstacle(node)
                    if not (refuses or node.spec.unschedulable):
                        members[pool.name].append(name)
        return labelled, members

    async def _needs(self, starting: Mapping[str, str], closed: set[str], now: float) -> Needs:
        view, evaluation = self._view, self._scheduler.evaluation
        waiting = await self._waiting(now)
        if not waiting:
            return Needs({}, Counter(), set())
        # Room that is free, but held for a job or too little for a gang, needs no new node.
        shapes = {evaluation.shape(pod): pod for pod in waiting}
        roomy = set()
        async for pod in sliced(shapes.values()):
            evaluation.index.catch_up()
            roomy.update(evaluation.names(evaluation.fitting(pod, evaluation.index.occupied())))
        snapshot = await snapshot_of(view, roomy, {pod.uid for pod in waiting})
        planner = partial(Planner, gangs=view.gangs.copy(), quotas=view.quotas.copy())
        return await asyncio.to_thread(
            nodes_needed, self._pools, snapshot, starting, waiting, closed, planner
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
                    if now - since[name] < STARTS_WITHIN_S:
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
        # An autoscaler copies a DaemonSet's pod onto each new node, where it would repel ours.
        bound = [pod for pod in tenants(self._view, node) if not pod.terminating]
        if bound and not any(OCCUPIES_LABEL in (pod.labels or ()) for pod in bound):
            patch = {"metadata": {"uid": bound[0].uid, "labels": {OCCUPIES_LABEL: "true"}}}
            await self._client.call("PATCH", pod_path(bound[0].namespace, bound[0].name), patch)
        return bool(bound)


def _tolerant(pool: Pool) -> NodeRules:
    """What its placeholders accept."""
    spec = placeholder("", pool.name, pool.labels, pool.taints)["spec"]
    return convert(spec, NodeRules)
