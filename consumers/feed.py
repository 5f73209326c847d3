"""Feeds the view. This is where the bus, the API server and the clocks meet the pure fold."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from consumers.accounting import record_tenures
from consumers.metrics import Metrics
from consumers.state.agents import FOLDED_TOPICS, Skipped
from consumers.state.budgets import Budget
from consumers.state.joined import ViewSettings
from consumers.state.view import View
from consumers.state.volumes import Volume, VolumeClaim
from pipeline.bus.base import Batch, Bus
from pipeline.claims import DRA, DRIVER, ResourceClaim, ResourceSlice
from pipeline.consent import consent_warnings
from pipeline.device_classes import DEVICE_CLASSES, DeviceClass
from pipeline.gangs import GroupKind
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Named, Node, Pod
from pipeline.kube.watch import LIVE_PODS, Callbacks, Watcher
from pipeline.membership import WORKLOAD_VERSIONS, WorkloadObject, read_workload
from pipeline.pod_groups import POD_GROUP_VERSIONS, PodGroupObject, read_group
from pipeline.routing.creators import plural
from pipeline.tasks import Loop

log = logging.getLogger(__name__)

USAGE_HISTORY_S = 30
_NATIVE_GROUPS: GroupKind = "scheduling.k8s.io"

T = TypeVar("T", bound=Named)


def live_view(settings: ViewSettings) -> View:
    """It has the time from its birth, as watches and callers come before the bus's first tick."""
    return View(settings, now=time.monotonic(), wall_ms=_wall_ms())


def _wall_ms() -> int:
    return int(time.time() * 1000)


async def follow_bus(bus: Bus, view: View, metrics: Metrics) -> None:
    view.set_time(time.monotonic(), _wall_ms())  # The server may have been slow to start.
    batches = bus.follow(FOLDED_TOPICS, history_s=USAGE_HISTORY_S)
    live = False
    async with contextlib.aclosing(batches):
        async for batch in batches:
            skipped = view.fold(batch, now=time.monotonic(), wall_ms=_wall_ms())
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


def pod_watcher(
    client: KubeClient, view: View, also: Callable[[Pod], None] = lambda _: None
) -> Watcher[Pod]:
    def seen(pod: Pod) -> None:
        view.pod_seen(pod, now=time.monotonic())
        also(pod)

    record_tenures(view)
    sink = Callbacks[Pod](seen, view.pod_ended, view.pods_listed)
    return Watcher(client, "/api/v1/pods", Pod, sink, LIVE_PODS, breaks=view.pod_breaks)


def node_watcher(client: KubeClient, view: View) -> Watcher[Node]:
    sink = Callbacks[Node](
        seen=view.node_seen,
        gone=lambda node: view.node_gone(node.metadata.name),
        listed=lambda uids, _: view.nodes_listed(uids),
    )
    return Watcher(client, "/api/v1/nodes", Node, sink)


def gang_watchers(client: KubeClient, view: View) -> dict[str, Loop]:
    """Of the PodGroups and the operators' objects, of which a cluster may have none."""
    loops: dict[str, Loop] = {}
    # Kubernetes 1.36 has its own PodGroups as alpha.
    for group, version in (*POD_GROUP_VERSIONS.items(), (_NATIVE_GROUPS, "v1alpha2")):
        path, sink = (
            f"/apis/{group}/{version}/podgroups",
            ByName[PodGroupObject](partial(_group_seen, view, group)),
        )
        loops[path] = Watcher(client, path, PodGroupObject, sink, optional=True).run
    for kind, api in WORKLOAD_VERSIONS:
        path, name = f"/apis/{api}/{plural(kind)}", f"{kind}/{api}"
        view.watched_kinds.add(name)
        owners = ByName(partial(_workload_seen, view, kind), partial(view.watched_kinds.add, name))
        watcher = Watcher(client, path, WorkloadObject, owners, optional=True)
        watcher.absent = watcher.forbidden = partial(view.watched_kinds.discard, name)
        loops[path] = watcher.run
    return loops


def _group_seen(view: View, kind: GroupKind, name: str, item: PodGroupObject | None) -> None:
    group = read_group(item) if item else None
    if item and not group:
        log.warning("the PodGroup %s of %s has a field of the wrong type; correct it", name, kind)
    view.group_seen(kind, name, group)


def _workload_seen(view: View, kind: str, name: str, item: WorkloadObject | None) -> None:
    view.workload_seen(kind, name, read_workload(item) if item else None)


def dra_watchers(client: KubeClient, view: View) -> dict[str, Loop]:
    """Kubernetes has these from 1.34."""
    dra = view.dra

    def listed() -> None:
        dra.classes_listed = True

    classes = ByName[DeviceClass](lambda *e: view.dra_changed(dra.class_seen(*e)), listed, False)
    slices = ByName[ResourceSlice](lambda *e: view.dra_changed(dra.slice_seen(*e)), scoped=False)
    claims = ByName[ResourceClaim](lambda *e: view.dra_changed(dra.claim_seen(*e)))
    ours = f"spec.driver={DRIVER}"
    watchers: list[Watcher[Any]] = [
        Watcher(client, DEVICE_CLASSES, DeviceClass, classes, optional=True),
        Watcher(client, f"{DRA}/resourceslices", ResourceSlice, slices, ours, optional=True),
        Watcher(client, f"{DRA}/resourceclaims", ResourceClaim, claims, optional=True),
    ]
    return {each.path: each.run for each in watchers}


def other_watchers(client: KubeClient, view: View) -> dict[str, Loop]:
    """Of what else decides where a pod may run, and who may be evicted."""
    view.await_list("disruption budget")
    budgets = ByName[Budget](view.budgets.put, partial(view.listed, "disruption budget"))
    claims, volumes = (
        ByName[VolumeClaim](view.volumes.claim_seen),
        ByName[Volume](view.volumes.volume_seen, scoped=False),
    )
    namespaces = ByName(partial(_namespace_seen, view), scoped=False)
    return {
        "budgets": Watcher(client, "/apis/policy/v1/poddisruptionbudgets", Budget, budgets).run,
        "claims": Watcher(client, "/api/v1/persistentvolumeclaims", VolumeClaim, claims).run,
        "volumes": Watcher(client, "/api/v1/persistentvolumes", Volume, volumes).run,
        "namespaces": Watcher(client, "/api/v1/namespaces", Named, namespaces).run,
    }


def _namespace_seen(view: View, name: str, namespace: Named | None) -> None:
    view.namespace_seen(name, namespace)
    for warning in consent_warnings((namespace and namespace.metadata.annotations) or {}):
        log.warning("namespace %s: %s", name, warning)


@dataclass(eq=False)
class ByName(Generic[T]):
    """Passes on each object with its name, or None in its place once it is gone."""

    put: Callable[[str, T | None], None]
    on_list: Callable[[], None] = lambda: None
    scoped: bool = True
    """The names of such a kind begin with the namespace."""

    def __post_init__(self) -> None:
        self._uids: dict[str, str] = {}

    def seen(self, item: T) -> None:
        self._uids[name := self._name(item)] = item.metadata.uid
        self.put(name, item)

    def gone(self, item: T) -> None:
        self._uids.pop(name := self._name(item), None)
        self.put(name, None)

    def listed(self, uids: set[str], started_at: float) -> None:
        for name in [name for name, uid in self._uids.items() if uid not in uids]:
            del self._uids[name]
            self.put(name, None)
        self.on_list()

    def _name(self, item: T) -> str:
        return f"{item.metadata.namespace}/" * self.scoped + item.metadata.name
