"""A fake cluster around the real view and scheduler, for replay, the benchmarks and the tests.

It plays the API server, the webhook's gate, kube-scheduler and the nodes, and applies the actions
of each step. Agents never fall silent, and nothing takes any time.
"""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from consumers.placement.policy import Policy
from consumers.scheduler.actions import Action, Annotate, Evict, Tell, Wake
from consumers.scheduler.gang_plans import GangPlan
from consumers.scheduler.scheduler import Scheduler, SchedulerSettings
from consumers.state.budgets import Budget
from consumers.state.joined import ViewSettings
from consumers.state.pods import GpuPod, summarize, wants_gpu
from consumers.state.view import View
from consumers.state.volumes import Volume, VolumeClaim
from gpubus.inputs.nodes import NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.nodes import PlayedNode
from gpubus.replay.stock import StockFilters
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment
from pipeline.bus.base import Batch, Record
from pipeline.evictions import EVICTING_ANNOTATION, KEPT_AGE_ANNOTATION, Cause, Evicting, KeptAge
from pipeline.gangs import PLAN_ANNOTATION
from pipeline.kube.objects import (
    QUEUE_GATE,
    Condition,
    Metadata,
    Named,
    Node,
    Pod,
    PodStatus,
    SchedulingGate,
)
from pipeline.membership import WORKLOAD_VERSIONS, WorkloadObject, read_workload
from pipeline.pod_groups import PodGroup
from pipeline.quotas import KAI_QUEUE, QUOTA_KINDS, QuotaObject
from pipeline.request import ALL, SCHEDULER_NAME
from pipeline.teams import QUEUE_LABEL, USER_ANNOTATION

NO_HOST = "no node has enough free CPU and memory"
_GANG = "pod-group.scheduling.sigs.k8s.io"
_NO_NODE = Condition("PodScheduled", "False", message="0/1 nodes are available: 1 was ruled out")
_READY = (Condition("Ready", "True"),)
_ONLY_THE_BEST = SchedulerSettings(shortlist_over=1, shortlist_size=1, gate_over=0)
"""Filter then passes the node that prioritize would choose, which spares a call."""


class Placement(NamedTuple):
    uid: str
    node: str = ""
    """Empty if the pod did not fit."""
    cards: tuple[int, ...] = ()
    gpus: float = 0.0
    """On each card the pod's part of the memory or of the compute, whichever is more."""
    reason: str = ""
    """The commonest reason why it did not fit."""


class Eviction(NamedTuple):
    uid: str
    cause: Cause
    job: str
    """The UID of the pod, or the name of the gang, that it makes room for."""


class Cluster:
    """Move the clock, create and end pods, and then `settle`."""

    def __init__(
        self,
        specs: Sequence[NodeSpec],
        policy: Policy,
        view_settings: ViewSettings | None = None,
        **settings: Any,
    ) -> None:
        """The further `settings` are those of `SchedulerSettings`."""
        self.view = View(view_settings)
        self.settings = dataclasses.replace(_ONLY_THE_BEST, **settings)
        self.scheduler = Scheduler(self.view, policy, self.settings)
        self.nodes = {spec.name: PlayedNode(spec) for spec in specs}
        manifests = [node.manifest() for node in self.nodes.values()]
        self.stock = StockFilters(manifests, self.view.volumes)
        self.evicted: list[Eviction] = []
        """Such a pod is terminating until it is ended."""
        self.pods: dict[str, Pod] = {}
        self._models: dict[str, tuple[str, ...]] = {}
        self._active: dict[str, None] = {}
        """The pods that kube-scheduler is about to try."""
        self._parked: dict[str, None] = {}
        """Pods without GPUs that did not fit. It tries them again whenever anything changes."""
        self._assumed: dict[str, GangPlan] = {}
        self._started: list[Placement] = []
        self._count = 0
        self.view.nodes_listed(set())
        self.view.pods_listed(set(), 0)
        self._publish([record for node in self.nodes.values() for record in node.records()])
        for manifest in manifests:  # One by one, so that ties go to the earlier node.
            self.view.node_seen(manifest)
            self._tend()

    # What happens to the cluster.

    def advance(self, now: float) -> None:
        """The clock counts seconds since 1970."""
        self.view.now = now
        self.view.expire(now)

    def apply(self, manifest: Mapping[str, Any]) -> None:
        """Create or replace an object. A pod that names no UID gets its `namespace/name`."""
        view, kind = self.view, manifest["kind"]
        own = msgspec.convert(manifest, Named).metadata
        key = f"{own.namespace}/{own.name}"
        if kind == "Pod":
            self._apply_pod(msgspec.convert(manifest, Pod))
        elif kind == "Node":
            view.node_seen(node := msgspec.convert(manifest, Node))
            self.stock.node_seen(node)
        elif kind == "Namespace":
            view.namespace_seen(own.name, Named(own))
            self.stock.residents.namespaces = view.residents.namespaces
            self.stock.residents.relabelled()
        elif kind == "PodDisruptionBudget":
            view.budgets.put(key, msgspec.convert(manifest, Budget))
        elif kind == "PersistentVolume":
            view.volumes.volume_seen(own.name, msgspec.convert(manifest, Volume))
        elif kind == "PersistentVolumeClaim":
            view.volumes.claim_seen(key, msgspec.convert(manifest, VolumeClaim))
        elif kind == "PodGroup":
            group = manifest["apiVersion"].partition("/")[0]
            view.group_seen(group, key, msgspec.convert(manifest, PodGroup))
        elif (kind, manifest["apiVersion"]) in WORKLOAD_VERSIONS:
            view.workload_seen(kind, key, read_workload(msgspec.convert(manifest, WorkloadObject)))
        else:
            quota_kind = next(k for k in QUOTA_KINDS if (manifest["apiVersion"], kind) == k[:])
            view.quota_seen(quota_kind, msgspec.convert(manifest, QuotaObject))

    def submit(
        self,
        name: str,
        namespace: str,
        template: ListedPod,
        count: int = 1,
        user: str = "",
        replaces: Sequence[GpuPod] = (),
    ) -> list[str]:
        """Create a pod, or a gang of them. Returns their UIDs. No name may be used twice.

        If a `Queue` has the namespace's name, they name that queue. They keep the ages of the
        evicted pods that they replace, though they may have no controller to show that.
        """
        uids = [f"{name}-{number:03}" for number in range(count)]
        labels = dict(template.pod.metadata.labels or {})
        if count > 1:
            labels |= {f"{_GANG}/name": name, f"{_GANG}/min-available": str(count)}
        if (KAI_QUEUE, namespace) in self.view.quotas.objects:
            labels.setdefault(QUEUE_LABEL, namespace)
        for uid, old in zip_longest(uids, replaces):
            notes = {USER_ANNOTATION: user} if user else {}
            if old:
                kept = KeptAge(uid=uid, since=int(old.waits_since), evicted=old.uid)
                notes[KEPT_AGE_ANNOTATION] = kept.text()
            self._create(uid, namespace, template, dict(labels), notes)
        return uids

    def delete(self, uid: str) -> None:
        """Begin a pod's grace period."""
        self.pods[uid].metadata.deletion_timestamp = self._timestamp()
        self._show(uid)

    def end(self, uid: str) -> None:
        """A pod is gone, whether it ran or waited."""
        node = self.pods.pop(uid).spec.node_name
        for by_uid in (self._models, self._active, self._parked, self._assumed):
            by_uid.pop(uid, None)
        self.stock.put(uid, None)
        self.view.pod_gone(uid)
        if node and self.nodes[node].take_back(uid):
            self._publish(self.nodes[node].records())

    def remove(self, placement: Placement) -> None:
        self.end(placement.uid)

    # Scheduling.

    def settle(self) -> list[Placement]:
        """Run the scheduler until it has nothing left to do. Returns the pods that have started."""
        scheduler, now, tried_at = self.scheduler, self.view.now, -1
        if self._active:
            self._tend()
        while True:
            for action in (actions := scheduler.step(now)):
                scheduler.done(action, now, failed=not self._perform(action))
            if actions or scheduler.busy:
                continue
            for uid in [uid for uid, plan in self._assumed.items() if plan.failure]:
                del self._assumed[uid]
                self.stock.put(uid, None)
                self._active[uid] = None
            if self._parked and tried_at != (tried_at := self.stock.residents.changes):
                self._active, self._parked = self._active | self._parked, {}
            if not self._active:
                started, self._started = self._started, []
                return started
            active, self._active = self._active, {}
            for uid in sorted(active, key=lambda uid: -self.pods[uid].spec.priority):
                self._attempt(uid)

    def place(self, listed: ListedPod) -> Placement:
        """Try a new pod once. If it does not fit, it does not wait."""
        self._count += 1
        self._create(uid := str(self._count), "default", listed, {}, {})
        self._active.clear()
        self._tend()
        reason = self._attempt(uid)
        if not self._started:
            self.end(uid)
        return self._started.pop() if self._started else Placement(uid, reason=reason)

    def reason(self, uid: str) -> str:
        """The commonest reason why a waiting pod does not fit now."""
        pod = self.view.unbound.get(uid)
        if not (pod and (names := self.stock.passing(pod))):
            return NO_HOST
        self.scheduler.placer.filter(pod, names, now=self.view.now)
        return _best(pod.refusals) if pod.refusals else ""

    def _perform(self, action: Action) -> bool:
        if isinstance(action, Evict):
            return self._evict(action)
        pod = self.pods[action.uid]
        if isinstance(action, Wake):
            self._active[action.uid] = None
            if action.nominee is None and not action.gated:
                return True
            pod.spec.scheduling_gates = tuple(map(SchedulingGate, pod.others_gates))
            if action.nominee is not None:
                pod.status.nominated_node_name = action.nominee
        elif isinstance(action, Tell):
            notice = Condition("PodScheduled", "False", action.reason, action.message)
            pod.status.conditions = (notice,)
        else:
            merged = {**pod.annotations, **action.annotations}
            pod.metadata.annotations = {k: v for k, v in merged.items() if v is not None}
        self._show(action.uid)
        return True

    def _evict(self, action: Evict) -> bool:
        view = self.view
        victims = {uid: view.residents.all[uid] for uid in action.victims}
        if view.budgets.blocking(victims.values()):
            return False
        for each in action.claims:
            self._perform(each)
        for uid, pod in victims.items() if victims and action.needed() else ():
            view.budgets.spend(pod)
            note = Evicting(uid=uid, keeps_age=action.cause.keeps_age).text()
            self._perform(Annotate(uid, pod.key, {EVICTING_ANNOTATION: note}))
            self.delete(uid)
            self.evicted.append(Eviction(uid, action.cause, action.job))
        return True

    def _attempt(self, uid: str) -> str:
        """One cycle of kube-scheduler. Returns why the pod was not bound, if it knows."""
        placer, now, manifest = self.scheduler.placer, self.view.now, self.pods[uid]
        pod = self.view.unbound.get(uid) or summarize(manifest, self.view.settings.gpushare_unit)
        if pod.node or pod.terminating or manifest.spec.scheduling_gates or uid in self._assumed:
            return ""
        names = self.stock.passing(pod)
        if uid not in self.view.unbound:
            if names := self.scheduler.plain_pods.filter(uid, names).passed:
                scores = self.scheduler.plain_pods.prioritize(uid, names)
                self._start(Placement(uid, _best(scores)))
            else:
                self._parked[uid] = None
            return NO_HOST
        if not names:
            if pod.told or not manifest.status.conditions:
                manifest.status.conditions = (_NO_NODE,)
                self._show(uid)
            return NO_HOST
        passed = (
            placer.filter(pod, [pod.nominated], now=now).passed if pod.nominated in names else []
        )
        if not (passed := passed or placer.filter(pod, names, now=now).passed):
            return _best(pod.refusals or {"": 0})
        if (plan := self.scheduler.plans.of(uid)) and not plan.committed:
            self._assume(pod, plan)
            return ""
        node = passed[0] if len(passed) == 1 else _best(placer.prioritize(pod, passed, now=now))
        if isinstance(found := placer.begin_bind(pod, node, now=now), str):
            return str(found)
        self._bind(uid, node, found)
        return ""

    def _assume(self, pod: GpuPod, plan: GangPlan) -> None:
        """A gang's member waits in bind for the others."""
        self._assumed[pod.uid] = plan
        self.stock.put(pod.uid, pod, plan.nodes[pod.uid])
        if not plan.awaited <= plan.passed:
            return
        if not isinstance(
            found := self.scheduler.placer.begin_gang_bind(plan, now=self.view.now), str
        ):
            first = self.pods[next(iter(found))]
            plan_text = msgspec.json.encode(plan.nodes).decode()
            first.metadata.annotations = first.annotations | {PLAN_ANNOTATION: plan_text}
            for uid, assignment in found.items():
                del self._assumed[uid]
                self._bind(uid, plan.nodes[uid], assignment)
            self.scheduler.plans.finish(plan)
            self._active |= dict.fromkeys(
                u for u in plan.nodes if u in self.pods and u not in found
            )

    # The API server and the nodes.

    def _create(
        self,
        uid: str,
        namespace: str,
        listed: ListedPod,
        labels: dict[str, str],
        ours: dict[str, str],
    ) -> None:
        given = listed.pod
        notes = {k: v for k, v in given.annotations.items() if k != ASSIGNMENT_ANNOTATION}
        metadata = Metadata(uid, namespace, uid, labels=labels, annotations=notes | ours)
        metadata.owner_references = given.metadata.owner_references
        if listed.models:
            self._models[uid] = listed.models
        spec = replace(given.spec, node_name="", scheduler_name=SCHEDULER_NAME)
        self._apply_pod(Pod(metadata, spec))

    def _apply_pod(self, pod: Pod) -> None:
        own = pod.metadata
        own.uid = own.uid or pod.key
        if old := self.pods.get(own.uid):
            pod.spec.node_name, own.annotations = (
                old.spec.node_name,
                old.annotations | pod.annotations,
            )
            own.creation_timestamp = old.metadata.creation_timestamp
            pod.spec.scheduling_gates += (SchedulingGate(QUEUE_GATE),) * old.behind_gate
        elif self._gates(pod):
            pod.spec.scheduling_gates += (SchedulingGate(QUEUE_GATE),)
        own.creation_timestamp = own.creation_timestamp or self._timestamp()
        self.pods[own.uid], self._active[own.uid] = pod, None
        self._show(own.uid)

    def _gates(self, pod: Pod) -> bool:
        routed = self.settings.gate_over and not pod.spec.node_name and wants_gpu(pod)
        return bool(routed) and self.scheduler.gate.closes_on(pod, self.view.now)

    def _show(self, uid: str) -> None:
        pod = self.pods[uid]
        known = self.view.pod_seen(pod, now=self.view.now)
        if known and known.request and (models := self._models.get(uid)):
            known.request = replace(
                known.request, cards=replace(known.request.cards, models=models)
            )
        if node := pod.spec.node_name:
            self.stock.put(uid, known or summarize(pod, self.view.settings.gpushare_unit), node)

    def _bind(self, uid: str, name: str, assignment: Assignment) -> None:
        pod, node, charge = self.pods[uid], self.nodes[name], self.view.ledger.get(uid)
        assert charge is not None
        pod.metadata.annotations = pod.annotations | {ASSIGNMENT_ANNOTATION: assignment.to_json()}
        if assignment.whole_cards:
            cards = node.hand_out(uid, pod.metadata, assignment.whole_cards)
            self._publish(node.records())
            self._start(Placement(uid, name, tuple(card.index for card in cards), len(cards)))
            return
        parts = {
            card.index: max(load.memory_mib / card.usable_mib, load.cores / ALL)
            for card in node.cards
            if (load := charge.loads.get(card.uuid))
        }
        self._start(Placement(uid, name, tuple(parts), sum(parts.values())))

    def _start(self, placement: Placement) -> None:
        pod = self.pods[placement.uid]
        pod.spec.node_name = placement.node
        pod.status = PodStatus("Running", self._timestamp(), _READY)
        self._show(placement.uid)
        self._started.append(placement)

    def _publish(self, records: Sequence[Record]) -> None:
        """For the bus it is always time 0, so no lease runs out."""
        now = self.view.now
        self.view.fold(Batch(records, frozenset({0}), replayed=True), now=0, wall_ms=0)
        self.view.now = now

    def _tend(self) -> None:
        while self.scheduler.tend():
            pass

    def _timestamp(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.view.now))


def _best(scores: Mapping[str, int]) -> str:
    return str(max(scores, key=scores.__getitem__))
