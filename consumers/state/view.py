"""The view of the cluster: agents' reports, Node objects, pods and the ledger, joined by node.

Nothing here reads a clock or does I/O. Callers pass `now`, in seconds of a monotonic clock.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from consumers.state.agents import AgentReports, Skipped
from consumers.state.changes import Changes
from consumers.state.facts import Advertised, KubeNode, NodeFacts, summarize_node
from consumers.state.health_log import HealthLog
from consumers.state.hosts import HostCharge, HostUsage
from consumers.state.inheritance import Inheritance
from consumers.state.ledger import Charge, Ledger, Stage
from consumers.state.nodes import NodeState, join
from consumers.state.outbox import Outbox
from consumers.state.pods import Arrival, GpuPod, booking_of, charge_for, summarize
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment
from pipeline.bus.base import Batch
from pipeline.events import Card, Decision
from pipeline.host import Host
from pipeline.kube.objects import Node, Pod
from pipeline.manifests import GpushareUnit
from pipeline.request import SCHEDULER_NAME

_ENDED_KEPT = 10_000


@dataclass(frozen=True, kw_only=True)
class ViewSettings:
    lease_s: float = 8.0
    hold_s: float = 30.0
    bus_outage_s: float = 300.0
    gpushare_unit: GpushareUnit = "GiB"


class View:
    def __init__(self, settings: ViewSettings | None = None) -> None:
        self.settings = settings or ViewSettings()
        self.agents = AgentReports(self.settings.lease_s, self.settings.bus_outage_s)
        self.ledger = Ledger()
        self.pods: dict[str, GpuPod] = {}
        """Live pods that want or hold a GPU, by UID."""
        self.unbound: dict[str, GpuPod] = {}
        self.decisions: Outbox[Decision] = Outbox()
        self.arrivals: Outbox[Arrival] = Outbox()
        self.shunned: set[str] = set()
        """Nodes with a PreferNoSchedule taint."""
        self.gpushare_offers: dict[str, int] = {}
        """The nodes whose kubelet counts `aliyun.com/gpu-mem`, and how much it has."""
        self._followers: list[Changes] = []
        self._inheritance = Inheritance(self.settings.gpushare_unit)
        self._hosts = HostUsage()
        self._touched: set[str] = set()
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._kube_nodes: dict[str, KubeNode] = {}
        self.advertised = Advertised(self._kube_nodes)
        self._unlisted = {"node", "pod"}
        self._states: dict[str, NodeState] = {}
        self._health = HealthLog()
        self._roomier: set[str] = set()
        self._released: dict[str, Charge] = {}

    # Reading.

    @property
    def ready(self) -> bool:
        return self.agents.replayed and not self._unlisted

    @property
    def waiting_for(self) -> list[str]:
        """What has yet to be read before the view is ready."""
        lists = [f"the {kind} list" for kind in sorted(self._unlisted)]
        return lists if self.agents.replayed else ["the replay of the bus", *lists]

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

    def kube_node(self, name: str) -> KubeNode | None:
        return self._kube_nodes.get(name)

    def cards(self, name: str) -> tuple[Card, ...]:
        reports = self.agents.reports.get(name)
        gpus = reports.gpus.of(reports.run) if reports else None
        return gpus.cards if gpus else ()

    @contextlib.contextmanager
    def followed(self) -> Iterator[Changes]:
        """Notes all that is touched for as long as it is open, for any number of readers."""
        changes = Changes()
        self._followers.append(changes)
        try:
            yield changes
        finally:
            self._followers.remove(changes)

    def facts(self, name: str) -> NodeFacts | None:
        reports = self.agents.reports.get(name)
        if reports is None or (gpus := reports.gpus.of(reports.run)) is None:
            return None
        return NodeFacts(
            gpus=gpus,
            kube=self._kube_nodes.get(name) or KubeNode(),
            resources=reports.pod_resources.of(reports.run),
            usage=reports.usage.of(reports.run),
            stopped=reports.stopped,
            charges=tuple(self.ledger.on(name)),
            host_used=self._hosts.used(name),
            alive=self.agents.alive(name),
            lost=self.agents.lost(name),
        )

    def nos_nodes(self) -> list[str]:
        return [name for name, node in self._kube_nodes.items() if node.nos_prefix]

    def orphans(self) -> list[str]:
        return sorted(filter(self.is_orphan, self.agents.reports.keys() - self._kube_nodes.keys()))

    def is_orphan(self, name: str) -> bool:
        """The node is on the bus but has left the cluster, and its agent has stopped."""
        return self.ready and name not in self._kube_nodes and self.agents.silent(name)

    def take_changed(self) -> set[str]:
        """The nodes that may have changed, come or gone since the last call: for one index."""
        touched, self._touched = self._touched, set()
        return touched

    def take_roomier(self) -> set[str]:
        """The nodes on which room may have appeared since the last call."""
        roomier, self._roomier = self._roomier, set()
        roomier.update(charge.node for charge in self._released.values())
        self._released.clear()
        return roomier

    # The bus and the clock.

    def fold(self, batch: Batch, *, now: float, wall_ms: int) -> list[Skipped]:
        """Fold records and a tick. Returns the malformed records, which change nothing."""
        was_replayed = self.agents.replayed
        changed, skipped = self.agents.fold(batch, now, wall_ms)
        for name in changed:
            for charge in self._inheritance.revised(self.ledger.on(name), self.cards(name)):
                self._charge(charge)
            # Most records repeat what we know, and must neither spoil caches nor wake pods.
            if name not in self._states or self._states[name] != self._join(name):
                self._changed(name, roomier=True)
        for changes in self._followers:
            changes.sampled |= changed
        if self.agents.replayed:
            for name in changed if was_replayed else list(self.agents.reports):
                self._note_health(name, announce=was_replayed)
        for uid in self.ledger.expired_holds(now):
            self.release(uid, Stage.HELD)
        return skipped

    # Nodes.

    def node_seen(self, node: Node) -> None:
        summary = summarize_node(node)
        self.shunned.discard(node.metadata.name)
        if any(taint.effect == "PreferNoSchedule" for taint in node.spec.taints):
            self.shunned.add(node.metadata.name)
        if self._kube_nodes.get(node.metadata.name) != summary:
            self._kube_nodes[node.metadata.name] = summary
            self.gpushare_offers.pop(node.metadata.name, None)
            if summary.gpushare_units is not None:
                self.gpushare_offers[node.metadata.name] = summary.gpushare_units
            self._changed(node.metadata.name, roomier=True)

    def node_gone(self, name: str) -> None:
        self._changed(name, roomier=False)
        self._kube_nodes.pop(name, None)
        self.gpushare_offers.pop(name, None)
        self.shunned.discard(name)

    def nodes_listed(self, uids: set[str]) -> None:
        for name in [name for name, node in self._kube_nodes.items() if node.uid not in uids]:
            self.node_gone(name)
        self._unlisted.discard("node")

    # Pods.

    def pod_seen(self, pod: Pod, *, now: float) -> GpuPod | None:
        """Fold a pod from the watch, a list, a read or the scheduler, in any order."""
        uid = pod.metadata.uid
        if pod.finished:
            self.pod_gone(uid)
        if uid in self._ended:
            return None
        known, fresh = self.pods.get(uid), summarize(pod, self.settings.gpushare_unit)
        if known is not None and known.terminating:  # Then it cannot have come back.
            fresh.terminating = True
        self._host_seen(fresh, now, ours=pod.spec.scheduler_name == SCHEDULER_NAME)
        if fresh.request is None and fresh.problem is None:
            return None
        if known is not None:
            if known.node and not fresh.node:
                return known  # A pod is never unbound, so this copy is older.
            if not fresh.node:
                fresh.refusals, fresh.offered = known.refusals, known.offered
        self.pods[uid] = fresh
        self._pod_changed(uid)
        if fresh.node:
            self.unbound.pop(uid, None)
            self._book(pod, fresh)
        else:
            self.unbound[uid] = fresh
        return fresh

    def pod_gone(self, uid: str) -> None:
        """The pod has stopped or was deleted. A late copy of it will be ignored."""
        self._ended[uid] = None
        if len(self._ended) > _ENDED_KEPT:
            self._ended.popitem(last=False)
        if self.pods.pop(uid, None):
            self._pod_changed(uid)
        self._inheritance.forget(uid)
        self.unbound.pop(uid, None)
        tenant, charge = self._hosts.tenants.get(uid), self.ledger.remove(uid)
        if tenant and tenant.bound:
            self.agents.pod_stopped(tenant.node, uid, charge.loads if charge else {})
            # Even a pod with no booking may have been using a card.
            self._changed(tenant.node, roomier=True)
        if charge:
            self._changed(charge.node, roomier=True)
        self._move(uid, None)

    def pod_evicted(self, uid: str) -> None:
        """The API server has accepted its eviction, which the watch may be slow to show."""
        if pod := self.pods.get(uid):
            pod.terminating = True
            self._pod_changed(uid)
            self._move(uid, replace(self._hosts.tenants[uid], terminating=True))

    def pods_listed(self, uids: set[str], started_at: float) -> None:
        # The scheduler may have shown us a pod that is younger than the list.
        tenants = self._hosts.tenants
        for uid in tenants.keys() - uids:
            if tenants[uid].known_since < started_at:
                self.pod_gone(uid)
        self._unlisted.discard("pod")

    # Promises.

    def promise(
        self, pod: GpuPod, node: str, assignment: Assignment, stage: Stage, *, now: float
    ) -> None:
        """Charge a hold, or a bind that is about to be sent."""
        self.expect(pod.uid, node)
        until = now + self.settings.hold_s if stage is Stage.HELD else None
        self._charge(charge_for(pod, node, assignment, stage), until)

    def nominate(self, charge: Charge) -> None:
        """Charge a claim. It stays until it is released or turns into a hold."""
        self.expect(charge.uid, charge.node)
        self._charge(charge)

    claim = nominate  # The released name.

    def expect(self, uid: str, node: str) -> None:
        """Count an unbound pod's CPU and memory on the node that it is heading for, or on none."""
        if (tenant := self._hosts.tenants.get(uid)) and not tenant.bound:
            self._move(uid, replace(tenant, node=node))

    def tenant(self, uid: str) -> HostCharge | None:
        """Any live pod, with or without GPUs."""
        return self._hosts.tenants.get(uid)

    def pod_key(self, uid: str | None) -> str | None:
        """`namespace/name` of any live pod."""
        tenant = self._hosts.tenants.get(uid or "")
        return tenant.key if tenant else None

    def host_need(self, uid: str) -> Host | None:
        tenant = self._hosts.tenants.get(uid)
        return tenant.need if tenant else None

    def release(self, uid: str, stage: Stage) -> Charge | None:
        """Take back the pod's charge if it is still at this stage."""
        charge = self.ledger.get(uid)
        if charge is None or charge.stage is not stage:
            return None
        self.ledger.remove(uid)
        self._pod_changed(uid)
        self.expect(uid, "")
        # Room has appeared only if the pod is not charged the same again, as at each verb.
        self._changed(charge.node, roomier=False)
        self._released[uid] = charge
        return charge

    def settle_bind(self, uid: str, pod: Pod | None, *, now: float) -> None:
        """End a bind of unknown outcome, given the pod as read after the write's deadline."""
        if pod is None:
            self.pod_gone(uid)
        else:
            self.pod_seen(pod, now=now)
            self.release(uid, Stage.BINDING)

    def _book(self, pod: Pod, summary: GpuPod) -> None:
        booked = self.ledger.get(summary.uid)
        if booked is None or booked.stage is not Stage.BOOKED:
            charge = booking_of(pod, summary)
            self._charge(self._inheritance.adopt(pod, charge, self.cards(summary.node)))
        elif booked.running != summary.running:
            # The containers keep what they were given, whatever is edited into the annotation.
            self._charge(replace(booked, running=summary.running))

    def _charge(self, charge: Charge, until: float | None = None) -> None:
        old = self.ledger.put(charge, until=until) or self._released.pop(charge.uid, None)
        self._pod_changed(charge.uid)
        if old is not None and (old.node, old.loads) != (charge.node, charge.loads):
            self._changed(old.node, roomier=True)
        # A pod that settles on its cards narrows the kubelet's choice, which may suit a waiter.
        self._changed(charge.node, roomier=bool(charge.whole_cards) and charge.running)

    def _host_seen(self, pod: GpuPod, now: float, *, ours: bool) -> None:
        known = self._hosts.tenants.get(pod.uid)
        if known is None and pod.problem is None:
            self.arrivals.put(Arrival(pod.request, pod.host, pod.node, ours or bool(pod.request)))
        if known is None or pod.node:
            since = known.known_since if known else now
            self._move(
                pod.uid,
                HostCharge(
                    pod.key, pod.node, pod.host, bool(pod.node), since, pod.terminating, pod.grace_s
                ),
            )

    def _move(self, uid: str, tenant: HostCharge | None) -> None:
        for name in self._hosts.put(uid, tenant):
            self._changed(name, roomier=False)

    # Joining.

    def _changed(self, name: str, *, roomier: bool) -> None:
        self._states.pop(name, None)
        if name in self._kube_nodes:
            self._touched.add(name)
        for changes in self._followers:
            changes.nodes.add(name)
        if roomier and name in self._kube_nodes:
            self._roomier.add(name)

    def _pod_changed(self, uid: str) -> None:
        for changes in self._followers:
            changes.pods.add(uid)

    def _join(self, name: str) -> NodeState:
        facts = self.facts(name)
        return join(facts) if facts else NodeState(name=name, refusal=Refusal.NO_AGENT)

    def _note_health(self, name: str, *, announce: bool) -> None:
        reports = self.agents.reports.get(name)
        gpus = reports.gpus.of(reports.run) if reports else None
        changes = self._health.note(name, gpus, alive=self.agents.alive(name))
        for change in changes if announce else ():
            self.decisions.put(change)
