"""The lowest layer of the view: agents' reports, Node objects and the ledger, joined by node."""

import contextlib
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from consumers.state.agents import AgentReports
from consumers.state.changes import Changes
from consumers.state.dra import Dra
from consumers.state.facts import Advertised, KubeNode, NodeFacts, summarize_node
from consumers.state.ledger import Charge, Ledger
from consumers.state.nodes import NodeState, join
from consumers.state.pods import GpuPod
from consumers.state.reader import Reader
from consumers.state.refusals import Refusal
from consumers.state.residents import Resident, Residents
from pipeline.cordon import EMPTY_PREFIX, SINCE_PREFIX, PlannedDrain, by_card, planned_drains
from pipeline.events import Card
from pipeline.kube.objects import Node
from pipeline.manifests import GpushareUnit
from pipeline.request import GPU_RESOURCE
from pipeline.routing import CPU_TAINT


@dataclass(frozen=True, kw_only=True)
class ViewSettings:
    lease_s: float = 8.0
    hold_s: float = 30.0
    bus_outage_s: float = 300.0
    gpushare_unit: GpushareUnit = "GiB"
    lend_unguaranteed: bool = False
    quota_card_gb: int | None = None
    evict_overusers: bool = True


class JoinedNodes:
    """It keeps each node's join until something changes, and tells its readers what has."""

    def __init__(self, settings: ViewSettings) -> None:
        self.settings = settings
        self.agents = AgentReports(settings.lease_s, settings.bus_outage_s)
        self.ledger = Ledger()
        self.dra = Dra()
        self._kube_nodes: dict[str, KubeNode] = {}
        self.residents = Residents(self._kube_nodes)
        self.advertised = Advertised(self._kube_nodes)
        self.unbound: dict[str, GpuPod] = {}
        """The pods that want a GPU and have no node, by UID."""
        self.shunned: set[str] = set()
        """Nodes with a PreferNoSchedule taint, other than ours."""
        self.gpushare_offers: dict[str, int] = {}
        """The nodes whose kubelet counts `aliyun.com/gpu-mem`, and how much it has."""
        self.emptying: dict[str, Mapping[str, str]] = {}
        """By node and card, what an operator has asked: see `pipeline.cordon`."""
        self.emptying_since: dict[str, Mapping[str, str]] = {}
        self.planned_drains: dict[str, tuple[str, Mapping[str, PlannedDrain]]] = {}
        """By node: the version of its object, and the drains that it shows by card."""
        self.traits_edition = 0
        """Rises whenever a node's labels, taints or units change."""
        self.upsets = 0
        """Rises whenever a node may have changed by more than a GPU pod's coming or going."""
        self._states: dict[str, NodeState] = {}
        self._last_joins: deque[tuple[NodeFacts, NodeState]] = deque(maxlen=2)
        self._lingering: dict[str, tuple[float, tuple[Charge, ...]]] = {}
        self._followers: list[Changes] = []
        self._kept_readers: list[weakref.ref[Reader]] = []
        self.on_pod_change: Callable[[], object] = bool

    # Reading.

    def node(self, name: str) -> NodeState:
        """The same object until something about the node changes, so results can be cached."""
        state = self._states.get(name)
        if state is None:
            state = self._join(name)
            if name in self._kube_nodes:
                self._states[name] = state
        return state

    def names(self) -> list[str]:
        """The cluster's nodes that have an agent."""
        return sorted(self._kube_nodes.keys() & self.agents.reports.keys())

    def nodes(self) -> Iterator[NodeState]:
        return map(self.node, self.names())

    def has_node(self, name: str) -> bool:
        """Whether it is among `names`."""
        return name in self._kube_nodes and name in self.agents.reports

    def kube_names(self) -> list[str]:
        """All of the cluster's nodes, with or without an agent."""
        return list(self._kube_nodes)

    def kube_node(self, name: str) -> KubeNode | None:
        return self._kube_nodes.get(name)

    def cards(self, name: str) -> tuple[Card, ...]:
        return cards_of(self.agents, name)

    def lingering_nodes(self) -> set[str]:
        """Those on which a GPU pod has only just stopped, so that the agent may still report it."""
        return set(self._lingering)

    def facts(self, name: str) -> NodeFacts | None:
        reports = self.agents.reports.get(name)
        if reports is None or (gpus := reports.gpus.of(reports.run)) is None:
            return None
        kube = self._kube_nodes.get(name) or KubeNode()
        resources = reports.pod_resources.of(reports.run)
        if kube.dra:
            shut = {card.uuid for card in gpus.cards if card.fault}.union(kube.cordons)
            resources = self.dra.as_reported(name, shut, self._is_counted)
        return NodeFacts(
            gpus=gpus,
            kube=kube,
            resources=resources,
            usage=reports.usage.of(reports.run),
            stopped=reports.stopped,
            charges=tuple(self.ledger.on(name)),
            host_used=self.residents.used(name),
            alive=self.agents.alive(name),
            lost=self.agents.lost(name),
            lingering=self._lingering[name][1] if name in self._lingering else (),
        )

    def _is_counted(self, uid: str) -> bool:
        """kube-scheduler allocates a pod's claims just before our bind, which must not see them."""
        charge = self.ledger.get(uid)
        return uid in self.unbound or bool(charge and charge.loads)

    def nos_nodes(self) -> list[str]:
        return [name for name, node in self._kube_nodes.items() if node.nos_prefix]

    def resident(self, uid: str) -> Resident | None:
        """Any live pod, with or without GPUs."""
        return self.residents.all.get(uid)

    def pod_key(self, uid: str | None) -> str | None:
        """`namespace/name` of any live pod."""
        resident = self.residents.all.get(uid or "")
        return resident.key if resident else None

    # Node objects.

    def node_seen(self, node: Node) -> None:
        summary = self._with_dra(node.metadata.name, summarize_node(node))
        self.shunned.discard(node.metadata.name)
        if any(t.effect == "PreferNoSchedule" and t != CPU_TAINT for t in node.spec.taints):
            self.shunned.add(node.metadata.name)
        for prefix, marks in ((EMPTY_PREFIX, self.emptying), (SINCE_PREFIX, self.emptying_since)):
            marks.pop(node.metadata.name, None)
            if found := by_card(node, prefix):
                marks[node.metadata.name] = found
        _, planned = self.planned_drains.pop(node.metadata.name, ("", {}))
        if plans := planned_drains(node):
            self.planned_drains[node.metadata.name] = node.metadata.resource_version, plans
        if (old := self._kube_nodes.get(node.metadata.name)) != summary or plans != planned:
            traits = (summary.traits, summary.gpushare_units, summary.dra)
            if old is None or traits != (old.traits, old.gpushare_units, old.dra):
                self.traits_edition += 1
                self.residents.relabelled()
            self._kube_nodes[node.metadata.name] = summary
            self.gpushare_offers.pop(node.metadata.name, None)
            if summary.gpushare_units is not None:
                self.gpushare_offers[node.metadata.name] = summary.gpushare_units
            self.upsets += 1
            self._changed(node.metadata.name, roomier=True)

    def _with_dra(self, name: str, kube: KubeNode) -> KubeNode:
        """A device plugin comes first, as it does for kube-scheduler."""
        plugin = GPU_RESOURCE in kube.advertised
        if not (dra := "" if plugin else self.dra.takes(name)) and not kube.dra:
            return kube
        return replace(kube, dra=dra, has_plugin=plugin or bool(dra))

    def _follow_dra(self, name: str) -> None:
        if (old := self._kube_nodes.get(name)) is not None:
            self._kube_nodes[name] = kube = self._with_dra(name, old)
            self.traits_edition += kube.dra != old.dra
            self.upsets += 1
            self._changed(name, roomier=True)

    def node_gone(self, name: str) -> None:
        self._changed(name, roomier=False)
        self._kube_nodes.pop(name, None)
        self.residents.relabelled()
        self.gpushare_offers.pop(name, None)
        self.shunned.discard(name)
        self.emptying.pop(name, None)
        self.emptying_since.pop(name, None)
        self.planned_drains.pop(name, None)

    # Those who follow changes.

    @contextlib.contextmanager
    def followed(self) -> Iterator[Changes]:
        """Notes all that is touched for as long as it is open, for any number of readers."""
        changes = Changes()
        self._followers.append(changes)
        try:
            yield changes
        finally:
            self._followers.remove(changes)

    def reader(self) -> Reader:
        """One more reader of changes, for as long as somebody keeps it."""
        reader = Reader(self.node, self._kube_nodes)
        reader.waiters.update(self.unbound)
        self._kept_readers = [*map(weakref.ref, (*self._readers, reader))]
        return reader

    @property
    def _readers(self) -> Iterator[Reader]:
        return filter(None, map(operator.call, self._kept_readers))

    def _move(self, uid: str, resident: Resident | None) -> None:
        for name in self.residents.put(uid, resident):
            self._changed(name, roomier=False)

    def _changed(self, name: str, *, roomier: bool) -> None:
        self._states.pop(name, None)
        for changes in self._followers:
            changes.nodes.add(name)
        if name in self._kube_nodes:
            for reader in self._readers:
                reader.changed.add(name)
                if roomier:
                    reader.roomier.add(name)

    def _pod_changed(self, uid: str) -> None:
        self.on_pod_change()
        for changes in self._followers:
            changes.pods.add(uid)
        if uid in self.unbound:
            for reader in self._readers:
                reader.waiters.add(uid)

    def _gangs_changed(self, names: set[str]) -> None:
        for changes in self._followers:
            changes.gangs |= names
        for reader in self._readers:
            reader.gangs |= names

    def _join(self, name: str) -> NodeState:
        if (facts := self.facts(name)) is None:
            return NodeState(name=name, refusal=Refusal.NO_AGENT)
        # A pod's hold is taken back before each check, which leaves the node as it just was.
        for known, state in self._last_joins:
            if known == facts:
                return state
        self._last_joins.append((facts, state := join(facts)))
        return state


def cards_of(agents: AgentReports, name: str) -> tuple[Card, ...]:
    reports = agents.reports.get(name)
    gpus = reports.gpus.of(reports.run) if reports else None
    return gpus.cards if gpus else ()
