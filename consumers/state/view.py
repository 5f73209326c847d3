"""The view of the cluster: agents' reports, Node objects, pods and the ledger, joined by node.

Nothing here reads a clock or does I/O. Callers pass `now`, in seconds of a monotonic clock.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from cachetools import FIFOCache
from msgspec.structs import replace

from consumers.state.agents import AgentReports, Skipped
from consumers.state.breaks import Breaks
from consumers.state.budgets import Budgets
from consumers.state.changes import Changes
from consumers.state.consents import Consents
from consumers.state.facts import Advertised, KubeNode, NodeFacts, summarize_node
from consumers.state.gangs import Gangs, Member
from consumers.state.health_log import HealthLog
from consumers.state.inheritance import Inheritance
from consumers.state.ledger import Charge, Ledger, Reason, Reservation, Stage
from consumers.state.nodes import NodeState, join
from consumers.state.outbox import Outbox
from consumers.state.pods import Arrival, GpuPod, booking_of, charge_for, summarize
from consumers.state.quotas import Quotas
from consumers.state.reader import Reader
from consumers.state.refusals import Refusal
from consumers.state.replacements import ExpectedReplacement, Pods, Replacements
from consumers.state.residents import Resident, Residents
from consumers.state.stopping import Stopping
from consumers.state.use import UseLog
from consumers.state.volumes import Volumes
from pipeline.assignment import UNGATED_ANNOTATION, Assignment
from pipeline.bus.base import Batch
from pipeline.consent import REPLACES_ANNOTATION, read_consent
from pipeline.cordon import EMPTY_PREFIX, SINCE_PREFIX, by_card
from pipeline.events import Card, Decision
from pipeline.gangs import GroupKind, PodGroup, read_eviction, read_plan
from pipeline.kube.objects import Named, Node, Pod
from pipeline.manifests import GpushareUnit
from pipeline.quotas import QuotaKind, QuotaObject, read_quota
from pipeline.routing import CPU_TAINT

_ENDED_KEPT = 10_000
_LINGER_S = 10.0
"""An agent reports every 2 s, and a kubelet may take a few more to let a pod's devices go."""
_UNWATCHED_S = 360.0
"""The scheduler asks again at least every 330 s about a pod that exists."""


@dataclass(frozen=True, kw_only=True)
class ViewSettings:
    lease_s: float = 8.0
    hold_s: float = 30.0
    bus_outage_s: float = 300.0
    gpushare_unit: GpushareUnit = "GiB"
    lend_unguaranteed: bool = False
    quota_card_gb: int | None = None


class Bookkeeper(Protocol):
    """Is told what the ledger does not show of a pod, before the view changes."""

    def relabelling(self, uid: str, labels: Mapping[str, str]) -> None:
        """The pod is about to have these labels."""

    def ending(self, uid: str, last: Pod | None) -> None:
        """The pod has ended in this state, or in none that we saw if a list lacks it."""


class View:
    def __init__(self, settings: ViewSettings | None = None) -> None:
        self.settings = settings or ViewSettings()
        self.agents = AgentReports(self.settings.lease_s, self.settings.bus_outage_s)
        self.ledger = Ledger()
        self.use = UseLog(self.ledger, self.node)
        self.quotas = Quotas(
            self.ledger,
            partial(_cards, self.agents),
            lend_unguaranteed=self.settings.lend_unguaranteed,
            card_mib=(self.settings.quota_card_gb or 0) * 1024 or None,
        )
        self.replacements = Replacements()
        self.pods: dict[str, GpuPod] = Pods(self.replacements)
        """Live pods that want or hold a GPU, by UID."""
        self.heads: dict[str, GpuPod] = {}
        """Gangs' members without GPUs, such as a Ray head, by UID."""
        self.consents = Consents(self.pods)
        self.unbound: dict[str, GpuPod] = {}
        self.decisions: Outbox[Decision] = Outbox()
        self.arrivals: Outbox[Arrival] = Outbox()
        self.shunned: set[str] = set()
        """Nodes with a PreferNoSchedule taint, other than ours."""
        self.gpushare_offers: dict[str, int] = {}
        """The nodes whose kubelet counts `aliyun.com/gpu-mem`, and how much it has."""
        self._followers: list[Changes] = []
        self.inheritance = Inheritance(self.settings.gpushare_unit)
        self._ended: FIFOCache[str, None] = FIFOCache(_ENDED_KEPT)
        self._kube_nodes: dict[str, KubeNode] = {}
        self.residents = Residents(self._kube_nodes)
        self.volumes = Volumes()
        self.budgets = Budgets()
        self.unwritten: dict[str, dict[str, str | None]] = {}
        """By UID, the annotations that are due on a pod, for the next leader. None removes one."""
        self.advertised = Advertised(self._kube_nodes)
        self._unlisted = {"node", "pod"}
        self._states: dict[str, NodeState] = {}
        self._health = HealthLog()
        self._readers: list[Reader] = []
        self._expected: dict[str, float] = {}
        self._wall_offset = self.now = 0.0
        """Of the last tick."""
        self._lingering: dict[str, tuple[float, tuple[Charge, ...]]] = {}
        self.stopping = Stopping()
        self.unwatched: dict[str, float] = {}
        """Pods that only the scheduler has shown, and when. The watch is behind their creation."""
        self.pod_breaks = Breaks()
        self.bookkeeper: Bookkeeper | None = None
        self.gangs = Gangs()
        self.emptying: dict[str, Mapping[str, str]] = {}
        """By node and card, what an operator has asked: see `pipeline.cordon`."""
        self.emptying_since: dict[str, Mapping[str, str]] = {}
        self.traits_edition = 0
        """Rises whenever a node's labels, taints or units change."""

    # Reading.

    @property
    def ready(self) -> bool:
        return self.agents.replayed and not self._unlisted

    @property
    def knows_pods(self) -> bool:
        """The pods have been listed, which takes no bus."""
        return "pod" not in self._unlisted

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

    def kube_names(self) -> list[str]:
        """All of the cluster's nodes, with or without an agent."""
        return list(self._kube_nodes)

    def kube_node(self, name: str) -> KubeNode | None:
        return self._kube_nodes.get(name)

    def cards(self, name: str) -> tuple[Card, ...]:
        return _cards(self.agents, name)

    @contextlib.contextmanager
    def followed(self) -> Iterator[Changes]:
        """Notes all that is touched for as long as it is open, for any number of readers."""
        changes = Changes()
        self._followers.append(changes)
        try:
            yield changes
        finally:
            self._followers.remove(changes)

    def reader(self, owner: object) -> Reader:
        """One more reader of changes, for as long as its owner lives."""
        reader = Reader(self.node, self._kube_nodes)
        reader.waiters.update(self.unbound)
        self._readers.append(reader)
        weakref.finalize(owner, self._drop_reader, weakref.ref(self), id(reader))
        return reader

    @staticmethod
    def _drop_reader(reference: "weakref.ref[View]", identity: int) -> None:
        if view := reference():
            view._readers = [each for each in view._readers if id(each) != identity]

    def wall_s(self, now: float) -> float:
        """The time of day at this moment of the monotonic clock, in seconds since 1970."""
        return now + self._wall_offset

    def lingering_nodes(self) -> set[str]:
        """Those on which a GPU pod has only just stopped, so that the agent may still report it."""
        return set(self._lingering)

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
            host_used=self.residents.used(name),
            alive=self.agents.alive(name),
            lost=self.agents.lost(name),
            lingering=self._lingering[name][1] if name in self._lingering else (),
        )

    def nos_nodes(self) -> list[str]:
        return [name for name, node in self._kube_nodes.items() if node.nos_prefix]

    def orphans(self) -> list[str]:
        return sorted(filter(self.is_orphan, self.agents.reports.keys() - self._kube_nodes.keys()))

    def is_orphan(self, name: str) -> bool:
        """The node is on the bus but has left the cluster, and its agent has stopped."""
        return self.ready and name not in self._kube_nodes and self.agents.silent(name)

    # The bus and the clock.

    def fold(self, batch: Batch, *, now: float, wall_ms: int) -> list[Skipped]:
        """Fold records and a tick. Returns the malformed records, which change nothing."""
        was_replayed = self.agents.replayed
        changed, skipped = self.agents.fold(batch, now, wall_ms)
        for name in changed:
            for charge in self.inheritance.revised(self.ledger.on(name), self.cards(name)):
                self._charge(charge)
            # Most records repeat what we know, and must neither spoil caches nor wake pods.
            if name not in self._states or self._states[name] != self._join(name):
                self._changed(name, roomier=True)
        self.quotas.nodes_reported(changed)
        for changes in self._followers:
            changes.sampled |= changed
        for sample, appended_ms, current in self.agents.samples:
            self.use.heard(sample, appended_ms / 1000, now=now if current else None)
        if self.agents.replayed:
            for name in changed if was_replayed else list(self.agents.reports):
                self._note_health(name, announce=was_replayed)
        self.now, self._wall_offset = now, wall_ms / 1000 - now
        self.expire(now)
        return skipped

    def expire(self, now: float) -> None:
        """End all that lasts only for a time."""
        for uid in self.ledger.expired_holds(now):
            self.release(uid, Stage.HELD)
        for uid in [uid for uid, each in self.replacements.expected.items() if each.until <= now]:
            self.forget_replacement(uid)
        for uid in [uid for uid, end in self._expected.items() if end <= now]:
            self.expect(uid, "")
        self.quotas.changes += self.stopping.expire(now)
        for name in [name for name, (end, _) in self._lingering.items() if end <= now]:
            del self._lingering[name]
        for uid in [uid for uid, at in self.unwatched.items() if now - at > _UNWATCHED_S]:
            self._forget(uid)

    def await_list(self, kind: str) -> None:
        """The view is not ready until these objects have been listed."""
        self._unlisted.add(kind)

    def listed(self, kind: str) -> None:
        self._unlisted.discard(kind)

    # Nodes.

    def node_seen(self, node: Node) -> None:
        summary = summarize_node(node)
        self.shunned.discard(node.metadata.name)
        if any(t.effect == "PreferNoSchedule" and t != CPU_TAINT for t in node.spec.taints):
            self.shunned.add(node.metadata.name)
        for prefix, marks in ((EMPTY_PREFIX, self.emptying), (SINCE_PREFIX, self.emptying_since)):
            marks.pop(node.metadata.name, None)
            if found := by_card(node, prefix):
                marks[node.metadata.name] = found
        if (old := self._kube_nodes.get(node.metadata.name)) != summary:
            traits = (summary.traits, summary.gpushare_units)
            if old is None or traits != (old.traits, old.gpushare_units):
                self.traits_edition += 1
                self.residents.relabelled()
            self._kube_nodes[node.metadata.name] = summary
            self.gpushare_offers.pop(node.metadata.name, None)
            if summary.gpushare_units is not None:
                self.gpushare_offers[node.metadata.name] = summary.gpushare_units
            self._changed(node.metadata.name, roomier=True)

    def node_gone(self, name: str) -> None:
        self._changed(name, roomier=False)
        self._kube_nodes.pop(name, None)
        self.residents.relabelled()
        self.gpushare_offers.pop(name, None)
        self.shunned.discard(name)
        self.emptying.pop(name, None)
        self.emptying_since.pop(name, None)

    def nodes_listed(self, uids: set[str]) -> None:
        for name in [name for name, node in self._kube_nodes.items() if node.uid not in uids]:
            self.node_gone(name)
        self._unlisted.discard("node")

    def namespace_seen(self, name: str, namespace: Named | None) -> None:
        """A namespace is in this state, or gone."""
        own = namespace.metadata if namespace else None
        self.consents.namespace_seen(name, read_consent((own and own.annotations) or {}))
        if self.residents.namespaces.pop(name, None) != (labels := own and own.labels):
            self.residents.relabelled()
        if labels:
            self.residents.namespaces[name] = labels

    # Pods.

    def pod_seen(self, pod: Pod, *, now: float) -> GpuPod | None:
        """Fold a pod from the watch, a list or a read, in any order."""
        self.unwatched.pop(pod.metadata.uid, None)
        return self._fold_pod(pod, now)

    def pod_offered(self, pod: Pod, *, now: float) -> GpuPod | None:
        """Fold a pod that the scheduler asks about, which may be ahead of the watch or behind."""
        uid = pod.metadata.uid
        known = self.pods.get(uid)
        if known and _not_newer(pod.metadata.resource_version, known.resource_version):
            found: GpuPod | None = known
        else:
            new = uid not in self.residents.all
            found = self._fold_pod(pod, now)
            if new and uid in self.residents.all:
                self.unwatched[uid] = now
        if uid in self.unwatched:
            self.unwatched[uid] = now
        return found

    def _fold_pod(self, pod: Pod, now: float) -> GpuPod | None:
        uid = pod.metadata.uid
        if pod.finished:
            self.pod_ended(pod)
        if uid in self._ended:
            return None
        known, fresh = self.pods.get(uid), summarize(pod, self.settings.gpushare_unit)
        if (resident := self.residents.all.get(uid)) is not None:
            if resident.bound and not fresh.node:
                return known  # A pod is never unbound, so this copy is older.
            fresh.terminating |= resident.terminating  # Nor does it come back.
        if known is not None and not fresh.node:
            self._carry_over(known, fresh, now)
            if fresh == known:  # As at each of the scheduler's retries.
                return known
        self._host_seen(fresh, now)
        if uid in self.unwritten and self.unwritten[uid].items() <= pod.annotations.items():
            del self.unwritten[uid]  # The leader has written them.
        if fresh.terminating and fresh.node:
            self._note_stopping(uid)
        if fresh.gang or self.gangs.name_of(uid):
            member = self._member(pod, fresh, bound_before=bool(resident and resident.bound))
            self._gangs_changed(self.gangs.put(uid, member))
        if fresh.request is None and fresh.problem is None:
            self.heads.pop(uid, None)
            if fresh.gang:
                self.heads[uid] = fresh
            return None
        if self.bookkeeper and known and known.labels != fresh.labels:
            self.bookkeeper.relabelling(uid, fresh.labels or {})
        self.pods[uid] = fresh
        self._note_replacement(fresh, known, now)
        self.consents.pod_seen(fresh)
        if fresh.node:
            self._book(pod, fresh)
            self._pod_changed(uid)
            self.unbound.pop(uid, None)
        else:
            self.unbound[uid] = fresh
            self._pod_changed(uid)
        if fresh.terminating and (charge := self.ledger.tentative.get(uid)):
            self.release(uid, charge.stage)
        return fresh

    def _carry_over(self, known: GpuPod, fresh: GpuPod, now: float) -> None:
        """Keep what a waiting pod's object does not show."""
        fresh.refusals = known.refusals
        fresh.waits_since = max(fresh.waits_since, known.waits_since)
        if known.gated and not fresh.gated:
            fresh.waits_since = ungated = int(self.wall_s(now))
            self.unwritten.setdefault(fresh.uid, {})[UNGATED_ANNOTATION] = str(ungated)
        _leave_out(fresh, known.uncounted)

    def leave_uncounted(self, pod: GpuPod, node: str) -> None:
        """kube-scheduler has offered this node, so it does not count what the node has none of.

        That is so for a resource that a DeviceClass stands for, or that it is told to ignore.
        """
        kube = self._kube_nodes.get(node)
        if kube and (absent := dict(pod.host.others).keys() - dict(kube.host.others).keys()):
            _leave_out(pod, pod.uncounted | absent)
            self._move(pod.uid, replace(self.residents.all[pod.uid], need=pod.host))
            self._pod_changed(pod.uid)

    def _member(self, pod: Pod, summary: GpuPod, *, bound_before: bool) -> Member | None:
        """What it had when it was bound is read once, as later edits must buy it no standing."""
        if summary.gang is None:
            return None
        old, bound = self.gangs.member(summary.uid), bool(summary.node)
        member = Member(summary.gang, bound, summary.terminating, {}, pod.owner, read_eviction(pod))
        if bound and not bound_before:
            return replace(member, plan=read_plan(pod), founder=summary.request)
        if old and old.marker.gang == summary.gang.gang:
            return replace(member, plan=old.plan, founder=old.founder)
        return member

    def pod_ended(self, pod: Pod) -> None:
        """`pod_gone`, given the pod's last state, which may be the first to show its start."""
        charge = self.ledger.get(pod.metadata.uid)
        if charge and charge.stage is Stage.BOOKED and not charge.started_at:
            self.ledger.put(replace(charge, started_at=pod.status.start_time))
        if self.bookkeeper:
            self.bookkeeper.ending(pod.metadata.uid, pod)
        self.pod_gone(pod.metadata.uid)

    def pod_gone(self, uid: str) -> None:
        """The pod has stopped or was deleted. A late copy of it will be ignored."""
        self._ended[uid] = None
        self._forget(uid)

    def pod_missing(self, uid: str) -> None:
        """A call was answered 404. Once the watch has shown a pod, only the watch can end it."""
        if uid in self.unwatched:
            self._forget(uid)

    def _forget(self, uid: str) -> None:
        """Drop a pod that seems to be gone. If the watch shows it after all, it comes back."""
        self._end_reservation(uid)
        resident, charge = self.residents.all.get(uid), self.ledger.remove(uid)
        if self.pods.pop(uid, None):
            self._pod_changed(uid)
        self.inheritance.forget(uid)
        self.consents.forget(uid)
        self.stopping.forget(uid)
        for by_uid in (self.unbound, self.heads, self.unwatched, self._expected, self.unwritten):
            by_uid.pop(uid, None)
        self._gangs_changed(self.gangs.put(uid, None))
        for reader in self._readers:
            reader.charged(uid, None)
        if resident and resident.bound:
            self.agents.pod_stopped(resident.node, uid, charge.loads if charge else {})
        if resident and resident.node:  # Even a pod with no booking may have been using a card.
            self._changed(resident.node, roomier=True)
        if charge:
            self.use.forget(uid, charge.node)
            self._changed(charge.node, roomier=True)
        if charge and charge.stage is Stage.BOOKED:
            _, others = self._lingering.get(charge.node, (0, ()))
            self._lingering[charge.node] = self.now + _LINGER_S, (*others[-63:], charge)
        self._move(uid, None)

    def pod_evicted(self, uid: str) -> None:
        """The API server has accepted its eviction, which the watch may be slow to show."""
        if resident := self.residents.all.get(uid):
            self._move(uid, replace(resident, terminating=True))
            self._note_stopping(uid)
        if member := self.gangs.member(uid):
            self._gangs_changed(self.gangs.put(uid, replace(member, terminating=True)))
        if pod := self.pods.get(uid):
            pod.terminating = True
            self._pod_changed(uid)

    def _note_stopping(self, uid: str) -> None:
        self.stopping.began(uid, self.residents.all[uid], self.now)
        self.quotas.changes += uid in self.pods

    def pods_listed(self, uids: set[str], started_at: float) -> None:
        # The scheduler may have shown us a pod that is younger than the list.
        residents = self.residents.all
        for uid in residents.keys() - uids:
            if residents[uid].known_since < started_at:
                if self.bookkeeper:
                    self.bookkeeper.ending(uid, None)
                self.pod_gone(uid)
        if not self.knows_pods:
            self.gangs.assume_vacancies(self.unbound)
        self._unlisted.discard("pod")

    # Replacements.

    def expect_replacement(
        self, replacement: ExpectedReplacement, room: Charge | None = None
    ) -> None:
        """Expect a replacement, and perhaps hold room for it."""
        pod = replacement.stand_in
        self.forget_replacement(pod.uid)
        self.replacements.expected[pod.uid] = replacement
        if room:
            self._move(pod.uid, replace(pod.resident, node=room.node, known_since=math.inf))
            self.reserve(pod.uid, [room], Reason.MOVE, replacement.until)
            self._expected.pop(pod.uid, None)

    def forget_replacement(self, stand_in: str) -> Charge | None:
        """Returns the room that was held."""
        room = self.release(stand_in, Stage.HELD)
        self.replacements.expected.pop(stand_in, None)
        self._move(stand_in, None)
        return room

    def _note_replacement(self, pod: GpuPod, known: GpuPod | None, now: float) -> None:
        if known:
            pod.replaces = pod.replaces or known.replaces
        elif not pod.node and (replacement := self.replacements.fulfilled_by(pod)):
            pod.replaces = replacement.why
            self.unwritten.setdefault(pod.uid, {})[REPLACES_ANNOTATION] = replacement.why
            if room := self.forget_replacement(replacement.stand_in.uid):
                room = replace(room, uid=pod.uid, pod=pod.key, host=pod.host)
                self.reserve(pod.uid, [room], Reason.MOVE, now + self.settings.hold_s)
        # Or each idle pod's replacement would evict the next one.
        pod.may_preempt &= pod.replaces != "idle"

    # Gangs.

    def group_seen(self, kind: GroupKind, name: str, group: PodGroup | None) -> None:
        """A PodGroup is in this state, or gone."""
        old = self.gangs.groups.pop((kind, name), None)
        if group:
            self.gangs.groups[kind, name] = group
        if (old and old.spec) != (group and group.spec):
            self._gangs_changed({name})

    def gang_homes(self, gang: str) -> dict[str, str]:
        """By the label that members name as their domain, a node that one of them has."""
        homes = {}
        for uid, member in self.gangs.members.get(gang, {}).items():
            if member.marker.domain and not member.terminating and uid not in self.ledger.claims:
                resident = self.residents.all[uid]
                if resident.bound or self.ledger.get(uid):
                    homes[member.marker.domain] = resident.node
        return homes

    def succeeded_seen(self, gang: str, by_task: Mapping[str, int]) -> None:
        if gang in self.gangs.members and by_task != self.gangs.succeeded.get(gang, {}):
            self.gangs.succeeded[gang] = by_task
            self._gangs_changed({gang})

    # Quotas.

    def quota_seen(self, kind: QuotaKind, item: QuotaObject, *, gone: bool = False) -> None:
        quota = None if gone else read_quota(kind, item, self.settings.gpushare_unit)
        self.quotas.put(kind, f"{item.metadata.namespace}/{item.metadata.name}", quota)

    def quotas_listed(self, kind: QuotaKind, uids: set[str]) -> None:
        for quota in list(self.quotas.objects.values()):
            if quota.kind == kind and quota.uid not in uids:
                self.quotas.put(kind, quota.key, None)
        self.listed(kind.resource)

    # Promises.

    def promise(
        self, pod: GpuPod, node: str, assignment: Assignment, stage: Stage, *, now: float
    ) -> None:
        """Charge a hold, or a bind that is about to be sent."""
        until = now + self.settings.hold_s if stage is Stage.HELD else None
        self._charge(charge_for(pod, node, assignment, stage), until)

    def reserve(
        self, owner: str, charges: Sequence[Charge], reason: Reason, until: float | None = None
    ) -> None:
        """Charge holds or claims, all in one step. If one of them is taken back, all are."""
        reservation = Reservation(owner, frozenset(c.uid for c in charges), reason, until)
        for charge in charges:
            self._end_reservation(charge.uid)
        for charge in charges:
            self._charge(charge, until)
            self.ledger.reservations[charge.uid] = reservation

    def revise(self, charge: Charge) -> None:
        """Move one charge of a reservation, which goes on."""
        reservation = self.ledger.reservations[charge.uid]
        self._charge(charge, reservation.until)
        self.ledger.reservations[charge.uid] = reservation

    def nominate(self, charge: Charge) -> None:
        """Charge one pod's claim. It stays until it is released or turns into a hold."""
        self.reserve(charge.uid, [charge], Reason.PREEMPTION)

    def expect(self, uid: str, node: str) -> None:
        """Count an unbound pod's CPU and memory on the node that it is heading for, or on none."""
        if (resident := self.residents.all.get(uid)) and not resident.bound:
            self._move(uid, replace(resident, node=node))
            if self._expected.pop(uid, None) and resident.node != node:
                self._changed(resident.node, roomier=True)
            if node and uid not in self.pods:  # No charge would end this.
                self._expected[uid] = self.now + self.settings.hold_s

    def resident(self, uid: str) -> Resident | None:
        """Any live pod, with or without GPUs."""
        return self.residents.all.get(uid)

    def pod_key(self, uid: str | None) -> str | None:
        """`namespace/name` of any live pod."""
        resident = self.residents.all.get(uid or "")
        return resident.key if resident else None

    def release(self, uid: str, stage: Stage) -> Charge | None:
        """Take back the pod's charge if it is still at this stage, and its reservation with it."""
        charge = self.ledger.get(uid)
        if charge is None or charge.stage is not stage:
            return None
        self._end_reservation(uid)
        self._take_back(uid)
        return charge

    def settle_bind(self, uid: str, pod: Pod | None, *, now: float) -> None:
        """End a bind of unknown outcome, given the pod as read after the write's deadline."""
        if pod is not None:
            self.pod_seen(pod, now=now)
            self.release(uid, Stage.BINDING)
        elif not (uid in self.pods and self.pods[uid].node):  # Else the watch will tell its end.
            self._forget(uid)

    def _end_reservation(self, uid: str) -> None:
        if reservation := self.ledger.reservations.get(uid):
            for other in sorted(reservation.uids):
                if self.ledger.reservations.get(other) is reservation:
                    self._take_back(other)

    def _take_back(self, uid: str) -> None:
        if charge := self.ledger.remove(uid):
            self._pod_changed(uid)
            self.expect(uid, "")
            self._changed(charge.node, roomier=False)
            for reader in self._readers:
                reader.released[uid] = charge

    def _book(self, pod: Pod, summary: GpuPod) -> None:
        booked = self.ledger.get(summary.uid)
        if booked is None or booked.stage is not Stage.BOOKED:
            charge = booking_of(pod, summary)
            self._charge(self.inheritance.adopt(pod, charge, self.cards(summary.node)))
            return
        # The containers keep what they were given, whatever is edited into the annotation.
        started_at = booked.started_at or pod.status.start_time
        charge = replace(booked, running=summary.running, host=summary.host, started_at=started_at)
        if charge != booked:
            self._charge(charge)

    def _charge(self, charge: Charge, until: float | None = None) -> None:
        self.expect(charge.uid, charge.node)
        old = self.ledger.put(charge, until=until)
        self._pod_changed(charge.uid)
        for reader in self._readers:
            reader.charged(charge.uid, charge)
        if old is not None and not old.takes_same_room(charge):
            self._changed(old.node, roomier=True)
        # A pod that settles on its cards narrows the kubelet's choice, which may suit a waiter.
        self._changed(charge.node, roomier=bool(charge.whole_cards) and charge.running)

    def _host_seen(self, pod: GpuPod, now: float) -> None:
        known = self.residents.all.get(pod.uid)
        if known is None and pod.problem is None:
            ours = pod.ours or bool(pod.request)
            self.arrivals.put(Arrival(pod.request, pod.host, pod.node, ours))
        since, heading = (known.known_since, known.node) if known else (now, "")
        node = pod.node or heading
        # A waiting pod that a new anti-affinity term selects is no longer like those beside it.
        for term in (t for t in pod.constraints.anti_affinity if not self.residents.having(t)):
            for other in self.unbound.values():
                if self.residents.selects(term, other.resident):
                    self._pod_changed(other.uid)
        self._move(pod.uid, replace(pod.resident, node=node, known_since=since))
        if pod.node:
            self._expected.pop(pod.uid, None)
        if known and heading and (heading, known.need) != (node, pod.host):
            self._changed(heading, roomier=True)

    def _move(self, uid: str, resident: Resident | None) -> None:
        for name in self.residents.put(uid, resident):
            self._changed(name, roomier=False)

    # Joining.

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
        facts = self.facts(name)
        return join(facts) if facts else NodeState(name=name, refusal=Refusal.NO_AGENT)

    def _note_health(self, name: str, *, announce: bool) -> None:
        reports = self.agents.reports.get(name)
        gpus = reports.gpus.of(reports.run) if reports else None
        changes = self._health.note(name, gpus, alive=self.agents.alive(name))
        for change in changes if announce else ():
            self.decisions.put(change)


def _leave_out(pod: GpuPod, resources: frozenset[str]) -> None:
    if resources:
        others = tuple(each for each in pod.host.others if each[0] not in resources)
        pod.host, pod.uncounted = replace(pod.host, others=others), resources


def _cards(agents: AgentReports, name: str) -> tuple[Card, ...]:
    reports = agents.reports.get(name)
    gpus = reports.gpus.of(reports.run) if reports else None
    return gpus.cards if gpus else ()


def _not_newer(version: str, known: str) -> bool:
    """The versions of one object are numbers that rise."""
    return (
        version.isdecimal() and known.isdecimal() and (len(version), version) <= (len(known), known)
    )
