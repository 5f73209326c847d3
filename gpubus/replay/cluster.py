"""Plays kube-scheduler, the API server and the nodes around a real view and placer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from consumers.placement.placer import Placer
from consumers.placement.policy import Policy
from consumers.state.pods import GpuPod
from consumers.state.view import View, ViewSettings
from gpubus.inputs.nodes import NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.nodes import PlayedNode
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment
from pipeline.bus.base import Batch, Record
from pipeline.host import Host, read_host
from pipeline.kube.objects import Metadata, Pod, PodStatus
from pipeline.kube.selectors import rules_of, rules_text
from pipeline.manifests import GpushareUnit
from pipeline.request import ALL, SCHEDULER_NAME

NO_HOST = "no node has enough free CPU and memory"
_STARTED = PodStatus(phase="Running", start_time="2000-01-01T00:00:00Z")


class Placement(NamedTuple):
    uid: str
    node: str = ""
    """Empty if the pod did not fit."""
    cards: tuple[int, ...] = ()
    gpus: float = 0.0
    """On each card the pod's part of the memory or of the compute, whichever is more."""
    reason: str = ""
    """The commonest reason why it did not fit."""


class Cluster:
    """Time stands still here, so no lease and no hold runs out."""

    def __init__(
        self, specs: Sequence[NodeSpec], policy: Policy, gpushare_unit: GpushareUnit = "GiB"
    ) -> None:
        self.view = View(ViewSettings(gpushare_unit=gpushare_unit))
        self._placer = self._make_placer(policy)
        self._nodes = {spec.name: PlayedNode(spec) for spec in specs}
        self._positions = {spec.name: position for position, spec in enumerate(specs)}
        self._names = np.array(list(self._nodes), dtype=object)
        hosts = [read_host({"cpu": spec.cpu, "memory": spec.memory}) for spec in specs]
        self._free_cpu = np.array([host.cpu_milli for host in hosts], np.float64)
        self._free_memory = np.array([host.memory_mib for host in hosts], np.float64)
        self._manifests = [node.manifest() for node in self._nodes.values()]
        self._accepted: dict[bytes, NDArray[np.bool_]] = {}
        self._count = 0
        self.view.nodes_listed(set())
        self.view.pods_listed(set(), 0)
        self._publish([record for node in self._nodes.values() for record in node.records()])
        for manifest in self._manifests:  # One by one, so that ties go to the earlier node.
            self.view.node_seen(manifest)
            self._idle()

    def place(self, listed: ListedPod) -> Placement:
        """Schedule a new pod, once."""
        self._count += 1
        uid = str(self._count)
        annotations = dict(listed.pod.annotations)
        annotations.pop(ASSIGNMENT_ANNOTATION, None)
        spec = replace(listed.pod.spec, node_name="", scheduler_name=SCHEDULER_NAME)
        owners = listed.pod.metadata.owner_references
        pod = Pod(Metadata(uid, uid=uid, annotations=annotations, owner_references=owners), spec)
        known = self.view.pod_seen(pod, now=0)
        self._idle()
        need = self.view.host_need(uid) or Host()
        names = self._with_host_for(uid, self._accepting(rules_text(pod)))
        if not names:
            placement = Placement(uid, reason=NO_HOST)
        elif known is None:
            placement = Placement(uid, _best(self._placer.prioritize_plain(uid, names)))
        else:
            self._restrict(known, listed.models)
            placement = self._schedule(known, names, annotations)
        if placement.node:
            spec.node_name, pod.status = placement.node, _STARTED
            self.view.pod_seen(pod, now=0)
            self._take(placement.node, need)
        else:
            self.view.pod_gone(uid)
        return placement

    def remove(self, placement: Placement) -> None:
        """A pod that was placed has ended."""
        self._take(placement.node, Host() - (self.view.host_need(placement.uid) or Host()))
        self.view.pod_gone(placement.uid)
        if self._nodes[placement.node].take_back(placement.uid):
            self._publish(self._nodes[placement.node].records())

    def _make_placer(self, policy: Policy) -> Placer:
        return Placer(self.view, policy)

    def _accepting(self, rules: bytes) -> NDArray[np.bool_]:
        """For each node, whether a pod's selector, affinity and tolerations allow it."""
        if rules not in self._accepted:
            self._accepted[rules] = np.array(
                [not rules_of(rules).obstacle(node) for node in self._manifests], np.bool_
            )
        return self._accepted[rules]

    def _with_host_for(self, uid: str, among: NDArray[np.bool_] | bool = True) -> list[str]:
        """The nodes that kube-scheduler's own filters would pass."""
        need = self.view.host_need(uid) or Host()
        roomy = ~np.logical_or(*need.short_of(self._free_cpu, self._free_memory))
        names: list[str] = self._names[roomy & among].tolist()
        return names

    @staticmethod
    def _restrict(pod: GpuPod | None, models: tuple[str, ...]) -> None:
        if pod and pod.request and models:
            pod.request = replace(pod.request, cards=replace(pod.request.cards, models=models))

    def _schedule(self, pod: GpuPod, names: list[str], annotations: dict[str, str]) -> Placement:
        passed = self._placer.filter(pod, names, now=0).passed
        if not passed:
            return Placement(pod.uid, reason=_best(pod.refusals or {}))
        name = passed[0] if len(passed) == 1 else _best(self._placer.prioritize(pod, passed, now=0))
        assignment = self._placer.begin_bind(pod, name, now=0)
        if not isinstance(assignment, Assignment):
            return Placement(pod.uid, reason=str(assignment))
        annotations[ASSIGNMENT_ANNOTATION] = assignment.to_json()
        return self._hand_over(pod, name, assignment)

    def _hand_over(self, pod: GpuPod, name: str, assignment: Assignment) -> Placement:
        node, charge = self._nodes[name], self.view.ledger.get(pod.uid)
        assert charge is not None
        if assignment.whole_cards:
            cards = node.hand_out(pod.uid, assignment.whole_cards, pod.namespace)
            self._publish(node.records())
            return Placement(pod.uid, name, tuple(card.index for card in cards), len(cards))
        parts = {
            card.index: max(load.memory_mib / card.usable_mib, load.cores / ALL)
            for card in node.cards
            if (load := charge.loads.get(card.uuid))
        }
        return Placement(pod.uid, name, tuple(parts), sum(parts.values()))

    def _take(self, node: str, need: Host) -> None:
        self._free_cpu[self._positions[node]] -= need.cpu_milli
        self._free_memory[self._positions[node]] -= need.memory_mib

    def _publish(self, records: Sequence[Record]) -> None:
        """For the bus it is always time 0, so no lease runs out."""
        now = self.view.now
        self.view.fold(Batch(records, frozenset({0}), replayed=True), now=0, wall_ms=0)
        self.view.now = now

    def _idle(self) -> None:
        while self._placer.tend():
            pass


def _best(scores: dict[str, int]) -> str:
    return str(max(scores, key=scores.__getitem__))
