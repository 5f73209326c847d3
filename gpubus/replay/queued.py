"""A played cluster with a clock, on which pods that do not fit wait in the service's queue."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from consumers.placement.gang_plans import GangPlan
from consumers.placement.order import RESERVE_AFTER_S
from consumers.placement.placer import Placer
from consumers.placement.policy import Policy
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod
from gpubus.inputs.nodes import NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.cluster import NO_HOST, Cluster, Placement
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment
from pipeline.host import Host
from pipeline.kube.objects import Condition, Metadata, Pod, PodStatus
from pipeline.request import SCHEDULER_NAME

_GANG = "pod-group.scheduling.sigs.k8s.io"
_TOO_LITTLE = "0/1 nodes are available: Insufficient cpu"
_SHORT_OF_HOST = PodStatus(conditions=(Condition("PodScheduled", "False", message=_TOO_LITTLE),))


class _Pending(NamedTuple):
    pod: Pod
    models: tuple[str, ...]


class QueuedCluster(Cluster):
    """Move the clock, `submit` and `remove` pods, and then `settle`. Agents never fall silent."""

    def __init__(
        self, specs: Sequence[NodeSpec], policy: Policy, reserve_after_s: float = RESERVE_AFTER_S
    ) -> None:
        self.reserve_after_s = reserve_after_s
        self._pending: dict[str, _Pending] = {}
        self._new: list[str] = []
        self._plain: dict[str, None] = {}
        """Pods without GPUs, which wait in kube-scheduler's own queue."""
        self._started: list[Placement] = []
        super().__init__(specs, policy)

    @property
    def placer(self) -> Placer:
        return self._placer

    def advance(self, now: float) -> None:
        """The clock counts seconds since 1970."""
        self.view.now = now
        self.view.expire(now)

    def submit(self, name: str, namespace: str, template: ListedPod, count: int = 1) -> list[str]:
        """Create a pod, or a gang of them. Returns their UIDs. No name may be used twice."""
        uids = [f"{name}-{number:03}" for number in range(count)]
        labels = dict(template.pod.metadata.labels or {})
        if count > 1:
            labels |= {f"{_GANG}/name": name, f"{_GANG}/min-available": str(count)}
        for uid in uids:
            metadata = Metadata(
                name=uid,
                namespace=namespace,
                uid=uid,
                creation_timestamp=self._timestamp(),
                labels=labels,
                annotations=dict(template.pod.annotations),
                owner_references=template.pod.metadata.owner_references,
            )
            spec = replace(template.pod.spec, node_name="", scheduler_name=SCHEDULER_NAME)
            self._pending[uid] = _Pending(Pod(metadata, spec), template.models)
            self._show(uid)
        self._new += uids
        return uids

    def withdraw(self, uid: str) -> None:
        """Delete a pod that waits, and has been through `settle`."""
        del self._pending[uid]
        self._plain.pop(uid, None)
        self.view.pod_gone(uid)

    def settle(self) -> list[Placement]:
        """Schedule all that can be, which takes no time. Returns the pods that have started."""
        self._serve_queue()
        if new := self._new:
            self._new = []
            self._idle()
        for uid in new:
            if uid in self.view.unbound:
                self._attempt(self.view.unbound[uid])
            elif uid in self._pending:
                self._plain[uid] = None
        dispatcher = self._placer.dispatcher
        if new and (self._started or dispatcher.due or dispatcher.gangs.plans):
            self._serve_queue()
        for uid in list(self._plain):
            if names := self._with_host_for(uid):
                scores = self._placer.prioritize_plain(uid, names)
                del self._plain[uid]
                self._start(Placement(uid, max(scores, key=scores.__getitem__)))
        started, self._started = self._started, []
        return started

    def reason(self, uid: str) -> str:
        """The commonest reason why a waiting pod does not fit now."""
        if not (uid in self.view.unbound and (names := self._with_host_for(uid))):
            return NO_HOST
        pod = self.view.unbound[uid]
        self._placer.filter(pod, names, now=self.view.now)
        return str(max(counts, key=counts.__getitem__)) if (counts := pod.refusals) else ""

    def _make_placer(self, policy: Policy) -> Placer:
        # Filter then passes only the best node, which is the one that prioritize would choose.
        after_s = self.reserve_after_s
        return Placer(self.view, policy, shortlist_over=1, shortlist=1, reserve_after_s=after_s)

    def _attempt(self, pod: GpuPod) -> None:
        """One cycle of kube-scheduler."""
        names = self._with_host_for(pod.uid)
        passed = self._placer.filter(pod, names, now=self.view.now).passed if names else []
        if passed and (self._placer.dispatcher.gangs.of(pod.uid) or self._bind(pod, passed[0])):
            return
        if len(names) < len(self._nodes):
            self._pending[pod.uid].pod.status = _SHORT_OF_HOST
            self._show(pod.uid)

    def _serve_queue(self) -> None:
        view, dispatcher = self.view, self._placer.dispatcher
        while True:
            while self._placer.dispatch(now=view.now):
                pass
            if not (dispatcher.due or dispatcher.gangs.plans):
                return
            due, dispatcher.due = dispatcher.due, {}
            for plan in list(dispatcher.gangs.plans.values()):
                self._bind_gang(plan)
            for pod in filter(None, map(view.unbound.get, due)):
                own = view.ledger.get(pod.uid)
                # Filter would pass the reserved node alone, and bind repeats its checks.
                if not (own and own.stage is Stage.HELD and self._bind(pod, own.node)):
                    self._attempt(pod)

    def _bind(self, pod: GpuPod, node: str) -> bool:
        assignment = self._placer.begin_bind(pod, node, now=self.view.now)
        if isinstance(assignment, Assignment):
            self._land({pod.uid: assignment}, {pod.uid: node})
        return isinstance(assignment, Assignment)

    def _bind_gang(self, plan: GangPlan) -> None:
        assignments = self._placer.begin_gang_bind(plan, now=self.view.now)
        if not isinstance(assignments, str):
            self._land(assignments, plan.nodes)
            self._placer.dispatcher.gangs.finish(plan)

    def _land(self, assignments: Mapping[str, Assignment], nodes: Mapping[str, str]) -> None:
        for uid, assignment in assignments.items():
            annotations = self._pending[uid].pod.metadata.annotations
            assert annotations is not None
            annotations[ASSIGNMENT_ANNOTATION] = assignment.to_json()
            self._start(self._hand_over(self.view.pods[uid], nodes[uid], assignment))

    def _start(self, placement: Placement) -> None:
        pod = self._pending.pop(placement.uid).pod
        pod.spec.node_name = placement.node
        pod.status = PodStatus(phase="Running", start_time=self._timestamp())
        self.view.pod_seen(pod, now=self.view.now)
        self._take(placement.node, self.view.host_need(placement.uid) or Host())
        self._started.append(placement)

    def _show(self, uid: str) -> None:
        pod, models = self._pending[uid]
        self._restrict(self.view.pod_seen(pod, now=self.view.now), models)

    def _timestamp(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.view.now))
