"""Feeds the view. This is where the bus, the API server and the clocks meet the pure fold."""

import contextlib
import logging
import time
from collections import Counter

from consumers.accounting import record_tenures
from consumers.metrics import Metrics
from consumers.state.agents import FOLDED_TOPICS, Skipped
from consumers.state.view import View
from pipeline.bus.base import Batch, Bus
from pipeline.gangs import POD_GROUP_VERSIONS, GroupKind, PodGroup
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Node, Pod
from pipeline.kube.watch import LIVE_PODS, Watcher

log = logging.getLogger(__name__)

USAGE_HISTORY_S = 30


async def follow_bus(bus: Bus, view: View, metrics: Metrics) -> None:
    batches = bus.follow(FOLDED_TOPICS, history_s=USAGE_HISTORY_S)
    live = False
    async with contextlib.aclosing(batches):
        async for batch in batches:
            skipped = view.fold(batch, now=time.monotonic(), wall_ms=int(time.time() * 1000))
            _count(batch, metrics, live=live)
            live = batch.replayed
            if skipped:
                _report(skipped, metrics)


def _count(batch: Batch, metrics: Metrics, *, live: bool) -> None:
    metrics.records.inc(len(batch.records))
    metrics.bus_lag_records.set(batch.unread)
    for topic, count in Counter(record.topic for record in batch.records).items():
        metrics.topic_records.labels(topic).inc(count)
    if live and batch.records:  # The age of a replayed record is no lag.
        oldest_ms = min(record.appended_ms for record in batch.records)
        metrics.bus_lag_seconds.observe(max(0, time.time() - oldest_ms / 1000))


def _report(skipped: list[Skipped], metrics: Metrics) -> None:
    for topic, count in Counter(entry.record.topic for entry in skipped).items():
        metrics.malformed_records.labels(topic).inc(count)
    record, cause = skipped[0]
    log.warning(
        "skipped %d malformed record(s); the first is in %s with key %.80r: %.200s",
        len(skipped),
        record.topic,
        record.key,
        cause,
    )


def pod_watcher(client: KubeClient, view: View) -> Watcher[Pod]:
    record_tenures(view)
    return Watcher(client, "/api/v1/pods", Pod, _Pods(view), LIVE_PODS, breaks=view.pod_breaks)


def node_watcher(client: KubeClient, view: View) -> Watcher[Node]:
    return Watcher(client, "/api/v1/nodes", Node, _Nodes(view))


def pod_group_watcher(client: KubeClient, view: View, kind: GroupKind) -> Watcher[PodGroup]:
    path = f"/apis/{kind}/{POD_GROUP_VERSIONS[kind]}/podgroups"
    return Watcher(client, path, PodGroup, _PodGroups(view, kind), optional=True)


class _PodGroups:
    def __init__(self, view: View, kind: GroupKind) -> None:
        self._view = view
        self._kind = kind

    def seen(self, group: PodGroup) -> None:
        self._view.group_seen(self._kind, group.key, group)

    def gone(self, group: PodGroup) -> None:
        self._view.group_seen(self._kind, group.key, None)

    def listed(self, uids: set[str], started_at: float) -> None:
        for (kind, _), group in list(self._view.gangs.groups.items()):
            if kind == self._kind and group.metadata.uid not in uids:
                self.gone(group)


class _Pods:
    def __init__(self, view: View) -> None:
        self._view = view

    def seen(self, pod: Pod) -> None:
        self._view.pod_seen(pod, now=time.monotonic())

    def gone(self, pod: Pod) -> None:
        self._view.pod_ended(pod)

    def listed(self, uids: set[str], started_at: float) -> None:
        self._view.pods_listed(uids, started_at)


class _Nodes:
    def __init__(self, view: View) -> None:
        self._view = view

    def seen(self, node: Node) -> None:
        self._view.node_seen(node)

    def gone(self, node: Node) -> None:
        self._view.node_gone(node.metadata.name)

    def listed(self, uids: set[str], started_at: float) -> None:
        self._view.nodes_listed(uids)
