"""A what-if copy of the view."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from consumers.state.facts import KubeNode, NodeFacts
from consumers.state.lacking import shortfall
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import NodeState, join
from consumers.state.pods import GpuPod, charge_for
from consumers.state.refusals import Refusal
from consumers.state.residents import Resident, Residents
from consumers.state.view import View
from consumers.state.volumes import Volumes
from pipeline.assignment import Assignment
from pipeline.kube.objects import Node


class SnapshotError(Exception):
    """A misuse of a snapshot."""


class ClusterSnapshot:
    """Nodes are immutable values, so copies share them and no edit can reach the live view."""

    traits_edition = 0

    def __init__(self, nodes: Iterable[NodeFacts] = (), view: View | None = None) -> None:
        """The `view` gives the pods without GPUs, the other nodes and the volumes."""
        self._kube = dict(view.residents.nodes) if view else {}
        self.residents = view.residents.copy(self._kube) if view else Residents(self._kube)
        self.volumes = view.volumes if view else Volumes()
        self.planned_drains = set(view.planned_drains) if view else set()
        self.time_s = view.time_s if view else 0.0
        self._undo: list[tuple[str, Resident | None]] = []
        self._nodes: dict[str, NodeFacts] = {}
        self._states: dict[str, NodeState] = {}
        self._homes: dict[str, str] = {}
        self._forked: dict[str, NodeFacts | None] | None = None
        """The nodes that the fork has touched, as they were before."""
        self._changed: set[str] = set()
        for node in nodes:
            self.set_node(node)

    @classmethod
    def of(cls, view: View, names: Iterable[str] | None = None) -> "ClusterSnapshot":
        """The view's GPU nodes as they are now, or those of them that are named."""
        return cls(filter(None, map(view.facts, view.names() if names is None else names)), view)

    # Forks.

    def fork(self) -> None:
        if self._forked is not None:
            raise SnapshotError("the snapshot is already forked; commit or revert it first")
        self._forked, self._undo = {}, []

    def commit(self) -> None:
        """Keep the fork's changes. Like `revert`, it does nothing without a fork."""
        self._forked = None

    def revert(self) -> None:
        if (before := self._forked) is not None:
            self._forked = None
            for name, node in before.items():
                self._set(name, node)
            for uid, resident in reversed(self._undo):
                self.residents.put(uid, resident)

    # Nodes.

    def names(self) -> list[str]:
        return sorted(self._nodes)

    def facts(self, name: str) -> NodeFacts | None:
        return self._nodes.get(name)

    def kube_node(self, name: str) -> KubeNode | None:
        return self._kube.get(name)

    def set_traits(self, traits: Mapping[str, Node]) -> None:
        """Give nodes these labels and taints, which may be newer than the view's."""
        for name, node in traits.items():
            if facts := self._nodes.get(name):
                self._nodes[name] = replace(facts, kube=replace(facts.kube, traits=node))
            self._set_kube(name, replace(self._kube.get(name, KubeNode()), traits=node))

    def _set_kube(self, name: str, kube: KubeNode | None) -> None:
        old = self._kube.pop(name, None)
        if kube:
            self._kube[name] = kube
        if (old and old.traits) is not (kube and kube.traits):
            self.traits_edition += 1
            self.residents.relabelled()

    def set_node(self, node: NodeFacts) -> None:
        """Insert a node, or replace the one of that name together with its pods."""
        self._set(node.name, node)

    def _set(self, name: str, node: NodeFacts | None) -> None:
        old = self._nodes.pop(name, None)
        if self._forked is not None:
            self._forked.setdefault(name, old)
        for charge in old.charges if old else ():
            if self._homes.get(charge.uid) == name:
                del self._homes[charge.uid]
        if node:
            self._nodes[name] = node
            self._homes |= {charge.uid: name for charge in node.charges}
        self._states.pop(name, None)
        self._changed.add(name)
        self._set_kube(name, node.kube if node else None)

    def leave_out(self, name: str) -> None:
        """Forget a node of the view that the snapshot was not given, and the pods on it."""
        self._set_kube(name, None)
        for uid in list(self.residents.on(name)):
            self._put(uid, None)

    def node(self, name: str) -> NodeState:
        """The node as placement sees it."""
        if name not in self._nodes:
            return NodeState(name=name, refusal=Refusal.NO_AGENT)
        if (state := self._states.get(name)) is None:
            state = self._states[name] = join(self._nodes[name])
        return state

    def nodes(self) -> Iterator[NodeState]:
        return map(self.node, self.names())

    def take_changed(self) -> set[str]:
        """The nodes that may have changed since the last call: for one index."""
        changed, self._changed = self._changed, set()
        return changed

    # Pods.

    def home_of(self, uid: str) -> str | None:
        return self._homes.get(uid)

    def add_pod(self, pod: GpuPod, node_name: str, assignment: Assignment) -> None:
        """Book a pod with the cards that placement chose for it."""
        if (node := self._nodes.get(node_name)) is None:
            raise SnapshotError(f"the snapshot has no node {node_name}; add it with set_node")
        if home := self._homes.get(pod.uid):
            raise SnapshotError(f"{pod.key} is on {home} already; remove it first")
        charges = (*node.charges, charge_for(pod, node_name, assignment, Stage.BOOKED))
        self.set_node(replace(node, charges=charges, host_used=node.host_used + pod.host))
        self._put(pod.uid, replace(pod.resident, node=node_name, bound=True))

    def remove_pod(self, uid: str) -> Charge:
        """Free all that a pod takes, as if it had stopped. Returns what it was charged."""
        if (home := self._homes.get(uid)) is None:
            raise SnapshotError(f"the snapshot has no pod with UID {uid}")
        node = self._nodes[home]
        charge = next(charge for charge in node.charges if charge.uid == uid)
        self.set_node(node.without([charge]))
        self._put(uid, None)
        return charge

    def _put(self, uid: str, resident: Resident | None) -> None:
        self._undo.append((uid, self.residents.all.get(uid)))
        self.residents.put(uid, resident)

    def lacking_resources(
        self, pod: GpuPod, among: Iterable[str] | None = None
    ) -> Mapping[str, int]:
        """What the node that comes nearest to a fit is short of, by resource name.

        CPU is in millicores and memory in MiB. A total over the cluster would hide that room
        on different cards cannot be joined.
        """
        return shortfall(pod, self.nodes() if among is None else map(self.node, among))
