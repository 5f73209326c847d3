"""The view of the cluster: a fold of the bus, the API server's objects and the clock.

Nothing here reads a clock or does I/O. Callers pass `now`, in seconds of a monotonic clock.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Protocol

from cachetools import FIFOCache
from msgspec.structs import replace

from consumers.state.agents import Skipped
from consumers.state.aging import Aging
from consumers.state.breaks import Breaks
from consumers.state.budgets import Budgets
from consumers.state.consents import Consents
from consumers.state.growth import Growth
from consumers.state.health_log import HealthLog
from consumers.state.inheritance import Inheritance
from consumers.state.joined import ViewSettings, cards_of
from consumers.state.ledger import Charge, Reason, Stage
from consumers.state.outbox import Outbox
from consumers.state.past_runs import PastRuns, run_of
from consumers.state.peers import Peers
from consumers.state.pods import Arrival, GpuPod, booking_of, summarize
from consumers.state.quotas import Quotas
from consumers.state.stopping import Stopping
from consumers.state.use import UseLog
from consumers.state.volumes import Volumes
from pipeline.assignment import UNGATED_ANNOTATION
from pipeline.bus.base import Batch
from pipeline.consent import REPLACES_ANNOTATION, read_consent
from pipeline.endings import ending_of
from pipeline.events import Decision
from pipeline.evictions import Cause
from pipeline.kube.objects import Named, Pod
from pipeline.quotas import CARDS, TREE_KINDS, QuotaKind, QuotaObject, read_quota
from pipeline.teams import read_team

_ENDED_KEPT = 10_000
_FOR_NOBODY = (Cause.DRAIN, Cause.FAULT)
_LINGER_S = 10.0
"""An agent reports every 2 s, and a kubelet may take a few more to let a pod's devices go."""
SWEEP_S = 330.0
"""kube-scheduler tries every waiting pod again at least so often."""
_UNWATCHED_S = SWEEP_S + 30


class Bookkeeper(Protocol):
    """Is told what the ledger does not show of a pod."""

    def relabelling(self, uid: str, labels: Mapping[str, str]) -> None:
        """The pod is about to have these labels."""

    def ending(self, uid: str, last: Pod | None) -> None:
        """The pod has ended in this state, or in none that we saw if a list lacks it."""

    def reported(self, node: str) -> None:
        """The node's agent has just sent news."""


class View(Aging):
    def __init__(
        self, settings: ViewSettings | None = None, *, now: float = 0.0, wall_ms: int = 0
    ) -> None:
        """A simulation begins at 0. A server gets its view from `feed.live_view`."""
        super().__init__(settings or ViewSettings())
        self.set_time(now, wall_ms)
        self.use = UseLog(self.ledger, self.node)
        self.quotas = Quotas(
            self.ledger,
            partial(cards_of, self.agents),
            self._time_s,
            lend_unguaranteed=self.settings.lend_unguaranteed,
            card_mib=(self.settings.quota_card_gb or 0) * 1024 or None,
        )
        self.peers = Peers()
        self.consents = Consents(self.pods)
        self.volumes = Volumes()
        self.budgets = Budgets()
        self.stopping = Stopping()
        self.growth = Growth()
        self.past_runs = PastRuns()
        self.inheritance = Inheritance(self.settings.gpushare_unit)
        self.decisions: Outbox[Decision] = Outbox()
        self.vacated: Outbox[tuple[GpuPod, Charge]] = Outbox()
        """Gangs' members that have stopped after an eviction that made room for nobody."""
        self.arrivals: Outbox[Arrival] = Outbox()
        self.strays: set[str] = set()
        """Pods that have our gate, as a copied manifest may, and will never get a turn."""
        self.unwatched: dict[str, float] = {}
        """Pods that only the scheduler has shown, and when. The watch is behind their creation."""
        self.pod_breaks = Breaks()
        self.bookkeeper: Bookkeeper | None = None
        self._ended: FIFOCache[str, None] = FIFOCache(_ENDED_KEPT)
        self._unlisted = {"node", "pod"}
        self._health = HealthLog()

    def _time_s(self) -> float:
        return self.time_s

    # What has been read.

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

    def await_list(self, kind: str) -> None:
        """The view is not ready until these objects have been listed."""
        self._unlisted.add(kind)

    def listed(self, kind: str) -> None:
        self._unlisted.discard(kind)

    def nodes_listed(self, uids: set[str]) -> None:
        for name in [name for name, node in self._kube_nodes.items() if node.uid not in uids]:
            self.node_gone(name)
        self._unlisted.discard("node")

    def orphans(self) -> list[str]:
        return sorted(filter(self.is_orphan, self.agents.reports.keys() - self._kube_nodes.keys()))

    def is_orphan(self, name: str) -> bool:
        """The node is on the bus but has left the cluster, and its agent has stopped."""
        return self.ready and name not in self._kube_nodes and self.agents.silent(name)

    # The bus and the clock.

    def fold(self, batch: Batch, *, now: float, wall_ms: int) -> list[Skipped]:
        """Fold records and a tick. Returns the malformed records, which change nothing."""
        self.set_time(now, wall_ms)
        was_replayed = self.agents.replayed
        changed, skipped = self.agents.fold(batch, now, wall_ms)
        for name in changed:
            for charge in self.inheritance.revised(self.ledger.on(name), self.cards(name)):
                self._charge(charge)
            for pod in self._charge_claims(name):
                self._fold_pod(pod, self.now)
            if self.bookkeeper:
                self.bookkeeper.reported(name)
            # Most records repeat what we know, and must neither spoil caches nor wake pods.
            if name not in self._states or self._states[name] != self._join(name):
                self.upsets += 1
                self._changed(name, roomier=True)
        self.quotas.nodes_reported(changed)
        for changes in self._followers:
            changes.sampled |= changed
        for sample, appended_ms, current in self.agents.samples:
            self.use.heard(sample, appended_ms / 1000, now=now if current else None)
        if self.agents.replayed:
            for name in changed if was_replayed else list(self.agents.reports):
                self._note_health(name, announce=was_replayed)
        self.expire(now)
        return skipped

    def expire(self, now: float) -> None:
        """End all that lasts only for a time."""
        self._expire_promises(now)
        self._expire_gangs(now)
        self.quotas.changes += self.stopping.expire(now)
        for charge in filter(None, map(self.ledger.get, self.stopping.newly_lost(now))):
            self.quotas.write_off(charge)
        self.quotas.tick()
        for name in [name for name, (end, _) in self._lingering.items() if end <= now]:
            del self._lingering[name]
        for uid in [uid for uid, at in self.unwatched.items() if now - at > _UNWATCHED_S]:
            self._forget(uid)

    def _note_health(self, name: str, *, announce: bool) -> None:
        reports = self.agents.reports.get(name)
        gpus = reports.gpus.of(reports.run) if reports else None
        changes = self._health.note(name, gpus, alive=self.agents.alive(name))
        for change in changes if announce else ():
            self.decisions.put(change)

    # Namespaces and quotas.

    def namespace_seen(self, name: str, namespace: Named | None) -> None:
        """A namespace is in this state, or gone."""
        own = namespace.metadata if namespace else None
        self.consents.namespace_seen(name, read_consent((own and own.annotations) or {}))
        if self.residents.namespaces.pop(name, None) != (labels := own and own.labels):
            self.residents.relabelled()
        if labels:
            self.residents.namespaces[name] = labels

    def quota_seen(self, kind: QuotaKind, item: QuotaObject, *, gone: bool = False) -> None:
        if kind in TREE_KINDS:
            quota = None if gone else read_team(kind, item)
        else:
            quota = None if gone else read_quota(kind, item, self.settings.gpushare_unit)
        self.quotas.put(kind, kind.key(item.metadata.namespace, item.metadata.name), quota)

    def quotas_listed(self, kind: QuotaKind, uids: set[str]) -> None:
        for quota in list(self.quotas.objects.values()):
            if quota.kind == kind and quota.uid not in uids:
                self.quotas.put(kind, quota.key, None)
        self.listed(kind.resource)

    def team_notes(self) -> list[str]:
        """Whole sentences on the budgets in the cluster that gpubus does not enforce."""
        return list(self.peers.notes(self.quotas))

    # NVIDIA's DRA driver.

    def dra_changed(self, nodes: Iterable[str]) -> None:
        """`dra` has taken note of an object that concerns these nodes."""
        for name in nodes:
            self._follow_dra(name)
            for pod in self._charge_claims(name):
                self._fold_pod(pod, self.now)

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
        uid, self.now = pod.metadata.uid, max(now, self.now)  # A watch may outrun the ticks.
        if pod.finished:
            self.pod_ended(pod)
        if uid in self._ended:
            return None
        known, fresh = self.pods.get(uid), summarize(pod, self.settings.gpushare_unit)
        self._follow_claims(pod, fresh, known)
        self._assign(fresh, now)
        if known:  # A later edit of its annotation makes it nobody else's.
            fresh.person = known.person
        if (resident := self.residents.all.get(uid)) is not None:
            if resident.bound and not fresh.node:
                return known  # A pod is never unbound, so this copy is older.
            fresh.terminating |= resident.terminating  # Nor does it come back.
        self._follow_age(pod, known, fresh, now, listed=self.knows_pods)
        if known is not None and not fresh.node:
            self._carry_over(known, fresh, now)
            if fresh.told and fresh.message != known.message:  # Our notice is no news to the queue.
                known.message, known.resource_version = fresh.message, fresh.resource_version
                for changes in self._followers:
                    changes.pods.add(uid)
            if fresh == known:  # As at each of the scheduler's retries.
                return known
        self._host_seen(fresh, now)
        stray = fresh.behind_gate and not (fresh.ours and fresh.request)
        (self.strays.add if stray else self.strays.discard)(uid)
        if uid in self.unwritten and self.unwritten[uid].items() <= pod.annotations.items():
            del self.unwritten[uid]  # The leader has written them.
        if fresh.terminating and fresh.node:
            self._note_stopping(uid)
        just_bound = bool(fresh.node) and not (resident and resident.bound)
        self._enrol(pod, fresh, known or self.heads.get(uid), just_bound=just_bound)
        if fresh.request is None and fresh.problem is None:
            self.upsets += 1
            self.heads.pop(uid, None)
            if fresh.said:
                self.heads[uid] = fresh
            return None
        if self.bookkeeper and known and known.labels != fresh.labels:
            self.bookkeeper.relabelling(uid, fresh.labels or {})
        self.pods[uid] = fresh
        self.heads.pop(uid, None)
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
        self._expect_members(self.gangs.name_of(uid), fresh)
        return fresh

    def _carry_over(self, known: GpuPod, fresh: GpuPod, now: float) -> None:
        """Keep what a waiting pod's object does not show."""
        fresh.refusals = known.refusals
        fresh.queued_at = max(fresh.queued_at, known.queued_at)
        if known.gated and not fresh.gated:
            fresh.queued_at = ungated = int(self.wall_s(now))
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

    def pod_ended(self, pod: Pod) -> None:
        """`pod_gone`, given the pod's last state, which may be the first to show its start."""
        charge = self.ledger.get(pod.metadata.uid)
        if charge and charge.stage is Stage.BOOKED and not charge.started_at:
            self.ledger.put(replace(charge, started_at=pod.status.start_time))
        if self.bookkeeper:
            self.bookkeeper.ending(pod.metadata.uid, pod)
        if known := self.pods.get(pod.metadata.uid):
            known.ending = ending_of(pod)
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
        self.ages.left(uid, self.pods.get(uid), self.now)
        resident, charge = self.residents.all.get(uid), self.ledger.remove(uid)
        last = self.pods.get(uid) or self.heads.get(uid)
        mark = member.eviction if (member := self.gangs.member(uid)) else None
        if mark and mark.event in _FOR_NOBODY and charge and last and last.controller:
            self.vacated.put((last, charge))
        if charge and charge.stage is Stage.BOOKED and last:
            cards = self.quotas.cost(charge)[CARDS]
            self.past_runs.add(run_of(charge, last, cards, self.wall_s(self.now)))
        if self.pods.pop(uid, None):
            self._pod_changed(uid)
        self.inheritance.forget(uid)
        self._claimants.pop(uid, None)
        self.consents.forget(uid)
        self.stopping.forget(uid)
        self.strays.discard(uid)
        for by_uid in (self.unbound, self.heads, self.unwatched, self._expected, self.unwritten):
            by_uid.pop(uid, None)
        self._disenrol(last)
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
        self.ages.left(uid, self.pods.get(uid), self.now)
        if resident := self.residents.all.get(uid):
            self._move(uid, replace(resident, terminating=True))
            self._note_stopping(uid)
        if pod := self.pods.get(uid) or self.heads.get(uid):
            pod.terminating = True
            self._pod_changed(uid)
        if member := self.gangs.member(uid):
            self._put(uid, replace(member, terminating=True))
            self._expect_members(member.marker.gang)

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
        # A list may show a replacement before the pod that it replaces.
        youngest_first = sorted(self.unbound.values(), key=lambda pod: pod.created, reverse=True)
        self._hand_on_ages(youngest_first, self.now)
        if not self.knows_pods:
            self._pods_first_listed(max(self.now, started_at))
        self._unlisted.discard("pod")

    def _note_replacement(self, pod: GpuPod, known: GpuPod | None, now: float) -> None:
        if known:
            pod.replaces = pod.replaces or known.replaces
        elif not pod.node and (replacement := self.replacements.fulfilled_by(pod)):
            pod.replaces = replacement.why
            self.unwritten.setdefault(pod.uid, {})[REPLACES_ANNOTATION] = replacement.why
            if room := self.forget_replacement(replacement.stand_in.uid):
                room = replace(room, uid=pod.uid, pod=pod.key, host=pod.host, payer=pod.payer)
                self.reserve(pod.uid, [room], Reason.MOVE, now + self.settings.hold_s)
        # Or each idle pod's replacement would evict the next one.
        pod.may_preempt &= pod.replaces != "idle"

    def settle_bind(self, uid: str, pod: Pod | None, *, now: float) -> None:
        """End a bind of unknown outcome, given the pod as read after the write's deadline."""
        if pod is not None:
            self.pod_seen(pod, now=now)
            self.release(uid, Stage.BINDING)
        elif not (uid in self.pods and self.pods[uid].node):  # Else the watch will tell its end.
            self._forget(uid)

    def _book(self, pod: Pod, summary: GpuPod) -> None:
        booked = self.ledger.get(summary.uid)
        if booked is None or booked.stage is not Stage.BOOKED:
            charge = booking_of(pod, summary)
            charge = self.inheritance.adopt(pod, charge, self.cards(summary.node))
            self._charge(self._with_claims(charge))
            return
        # The containers keep what they were given, whatever is edited into the annotation.
        started_at = booked.started_at or pod.status.start_time
        charge = replace(booked, running=summary.running, host=summary.host, started_at=started_at)
        if charge != booked:
            self._charge(charge)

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


def _leave_out(pod: GpuPod, resources: frozenset[str]) -> None:
    if resources:
        others = tuple(each for each in pod.host.others if each[0] not in resources)
        pod.host, pod.uncounted = replace(pod.host, others=others), resources


def _not_newer(version: str, known: str) -> bool:
    """The versions of one object are numbers that rise."""
    return (
        version.isdecimal() and known.isdecimal() and (len(version), version) <= (len(known), known)
    )
