"""The view's layer that keeps each pod in its gang, as PodGroups and operators' objects change."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from consumers.state.expected import EXPECTED_FOR_S, Expectation
from consumers.state.gangs import Gangs, Member
from consumers.state.joined import ViewSettings
from consumers.state.ledger import Charge, Reason, Stage
from consumers.state.pods import GpuPod
from consumers.state.promises import Promises
from pipeline.gangs import Domain, GangEviction, GroupKind, Said, read_eviction, read_plan
from pipeline.kube.objects import Pod
from pipeline.membership import Membership, Terms, Workload
from pipeline.pod_groups import PodGroup
from pipeline.teams import Keep, read_keep, volcano_keeps

OWNER_SHOWN_WITHIN_S = 15.0
"""A pod waits so long for the watch to show its operator's object, and then starts singly."""
_STARTING_S = 60.0
"""After the first list of pods, the other lists are taken to have come within this time."""

_Source = tuple[str, str]
"""The kind and `namespace/name` of a PodGroup or of an operator's object."""


class _Record(NamedTuple):
    """What a pod's annotations say, for whichever gang it turns out to be in."""

    eviction: GangEviction | None
    founded: object = None
    """Its marker and post when it was bound. Later edits must buy it no standing."""
    plan: Mapping[str, str] = {}


class Gathering(Promises):
    def __init__(self, settings: ViewSettings) -> None:
        super().__init__(settings)
        self.gangs = Gangs()
        self.heads: dict[str, GpuPod] = {}
        """Pods without GPUs that are or may become gangs' members, such as a Ray head, by UID."""
        self.watched_kinds: set[str] = set()
        """The operators' APIs that are being read, as `Kind/group/version`."""
        self._readers_of: dict[_Source, set[str]] = {}
        self._records: dict[str, _Record] = {}
        self._awaiting_owner: dict[str, float] = {}
        self._expectations: dict[str, Expectation] = {}
        self._starting_until = -math.inf

    def group_seen(self, kind: GroupKind, name: str, group: PodGroup | None) -> None:
        """A PodGroup is in this state, or gone."""
        old = self.gangs.groups.pop((kind, name), None)
        if group:
            self.gangs.groups[kind, name] = group
        before, after = (
            g and (g.spec, bool(g.status.conditions), volcano_keeps(g.metadata))
            for g in (old, group)
        )
        if before != after:
            self._regroup(self._readers_of.get((kind, name), set()), self.now)

    def workload_seen(self, kind: str, name: str, workload: Workload | None) -> None:
        """An operator's object is in this state, or gone."""
        old = self.gangs.workloads.pop((kind, name), None)
        if workload:
            self.gangs.workloads[kind, name] = workload
        if old != workload:
            self._regroup(self._readers_of.get((kind, name), set()), self.now)

    def gang_homes(self, gang: str) -> dict[Domain, str]:
        """For each domain that members share, a node that one of them has."""
        homes: dict[Domain, str] = {}
        for uid, member in self.gangs.members.get(gang, {}).items():
            if member.marker.domains and not member.terminating and uid not in self.ledger.claims:
                resident = self.residents.all[uid]
                if resident.bound or self.ledger.get(uid):
                    homes |= dict.fromkeys(member.marker.domains, resident.node)
        return homes

    def succeeded_seen(self, gang: str, by_task: Mapping[str, int]) -> None:
        if gang in self.gangs.members and by_task != self.gangs.succeeded.get(gang, {}):
            self.gangs.succeeded[gang] = by_task
            self._gangs_changed({gang})

    def hold_for_expected(self, charge: Charge) -> None:
        """It lasts until the real pod comes, or is no longer expected."""
        self.reserve(self.gangs.name_of(charge.uid) or charge.uid, [charge], Reason.TURN)

    @contextlib.contextmanager
    def evicting(self, names: Collection[str]) -> Iterator[None]:
        """While this server evicts members of these gangs."""
        self.gangs.being_evicted += names
        try:
            yield
        finally:
            for name in names:
                self.gangs.being_evicted.remove(name)
            self._gangs_changed(self.gangs.members.keys() & names)

    # Members.

    def _assign(self, pod: GpuPod, now: float) -> None:
        """Give a summary its gang, and its PodGroup's queue."""
        if (said := pod.said) is None:
            return
        known = self.residents.all.get(pod.uid)
        until = (known.known_since if known else now) + OWNER_SHOWN_WITHIN_S
        if now < until and not pod.node and self._owner_is_due(said):
            assert said.post is not None
            self._awaiting_owner[pod.uid], key = until, f"{said.namespace}/{said.post.name}"
            pod.gang = Membership(f"{key}?", Terms(missing=f"the {said.post.kind} {key}"))
        else:
            self._awaiting_owner.pop(pod.uid, None)
            pod.gang = self.gangs.membership(said)
        # KAI's PodGroup overrules its members' labels.
        name = said.marker and f"{said.namespace}/{said.marker.name}"
        if group := self.gangs.groups.get(("scheduling.run.ai", name or "")):
            keep = read_keep(group.spec.preemptibility)
            keep, queue = pod.payer.keep if keep is None else keep, group.spec.queue
            pod.payer = pod.payer._replace(queue=queue or pod.payer.queue, keep=keep)
        group = self.gangs.groups.get(("scheduling.volcano.sh", name or ""))
        if group and volcano_keeps(group.metadata):
            pod.payer = pod.payer._replace(keep=Keep.YES)

    def _pods_first_listed(self, now: float) -> None:
        self._starting_until = now + _STARTING_S
        self.gangs.assume_vacancies(self.unbound, self.gangs.members)

    def _owner_is_due(self, said: Said) -> bool:
        if said.post is None or self.gangs.workload_of(said) or said.opts_out:
            return False
        return any(each.startswith(f"{said.post.kind}/") for each in self.watched_kinds)

    def _enrol(self, manifest: Pod, pod: GpuPod, old: GpuPod | None, *, just_bound: bool) -> None:
        """Follow a pod that has been assigned. Once it is stored, call `_expect_members`."""
        if pod.said is None:
            return self._disenrol(old)
        if pod.said != (before := old.said if old else None):
            self._follow_sources(pod.uid, before, pod.said)
        record = self._records.get(pod.uid) or _Record(None)
        if just_bound and pod.request:
            record = _Record(None, (pod.said.marker, pod.said.post), read_plan(manifest))
        self._records[pod.uid] = record._replace(eviction=read_eviction(manifest))
        return self._put(pod.uid, self._as_member(pod))

    def _disenrol(self, pod: GpuPod | None) -> None:
        if pod and pod.said:
            self._follow_sources(pod.uid, pod.said, None)
            self._awaiting_owner.pop(pod.uid, None)
            del self._records[pod.uid]
            self._put(pod.uid, None)

    def _follow_sources(self, uid: str, old: Said | None, new: Said | None) -> None:
        for source in _sources(old):
            self._readers_of[source].discard(uid)
            if not self._readers_of[source]:
                del self._readers_of[source]
        for source in _sources(new):
            self._readers_of.setdefault(source, set()).add(uid)

    def _as_member(self, pod: GpuPod) -> Member | None:
        if pod.gang is None or pod.said is None:
            return None
        record = self._records[pod.uid]
        founder = record.founded == (pod.said.marker, pod.said.post)
        return Member(
            pod.gang,
            bool(pod.node),
            pod.terminating,
            record.plan if founder else {},
            pod.said.lineage,
            record.eviction,
            pod.request if founder else None,
            self._kept_elsewhere(pod, pod.said),
        )

    def _kept_elsewhere(self, pod: GpuPod, said: Said) -> bool:
        """Another gang scheduler has it, and will bind it only once our members are bound."""
        if not said.elsewhere or pod.request or pod.node:
            return False
        group = self.gangs.group_of(said)
        looked_at = pod.message or (group and group.status.conditions)
        return bool(looked_at) and "nodes are available" not in (pod.message or "")

    def _regroup(self, uids: set[str], now: float) -> None:
        """Something has changed that these pods do not show themselves."""
        joined = set[str]()
        for uid in sorted(uids):
            pod = self.pods.get(uid) or self.heads[uid]
            before, name = (pod.gang, pod.payer), self.gangs.name_of(uid)
            self._assign(pod, now)
            self._put(uid, member := self._as_member(pod))
            if member and member.founder and member.marker.gang != name:
                joined.add(member.marker.gang)
            if before != (pod.gang, pod.payer) and uid in self.pods:
                self._pod_changed(uid)
                if (charge := self.ledger.get(uid)) and not charge.stage.tentative:
                    self.ledger.put(replace(charge, payer=pod.payer))
        if now < self._starting_until:  # Later, an edit of the object would buy that standing.
            self.gangs.assume_vacancies(self.unbound, joined)
        for name in set(map(self.gangs.name_of, uids)):
            self._expect_members(name)

    def _put(self, uid: str, member: Member | None) -> None:
        before = self.gangs.name_of(uid)
        self._gangs_changed(self.gangs.put(uid, member))
        if member and member.marker.leads and member.marker.gang not in self._expectations:
            unit = self.settings.gpushare_unit
            self._expectations[member.marker.gang] = Expectation(self.gangs, unit)
        if before != self.gangs.name_of(uid):
            self._expect_members(before)

    def _expire_gangs(self, now: float) -> None:
        if overdue := {uid for uid, until in self._awaiting_owner.items() if until <= now}:
            self._regroup(overdue, now)
        for name in [n for n, e in self._expectations.items() if e.until <= self.wall_s(now)]:
            self._expect_members(name)

    # Members that are still to come.

    def _expect_members(self, name: str | None, newcomer: GpuPod | None = None) -> None:
        """Bring the gang's stand-ins up to date. A `newcomer` takes over the room of its own."""
        if name is None or (expectation := self._expectations.get(name)) is None:
            return
        pods = filter(None, map(self.pods.get, self.gangs.get(name).members))
        members = [pod for pod in pods if not pod.gated]
        leaders = [pod for pod in members if pod.gang and pod.gang.leads]
        started_s = max((self._started_s(pod.uid) for pod in leaders), default=-math.inf)
        expectation.until = started_s + EXPECTED_FOR_S
        wanted, basis = {}, None
        if expectation.until <= self.wall_s(self.now):
            del self._expectations[name]
        elif (first := leaders[0]).gang and first.said:
            wanted = {slot: (n, make) for slot, n, make in expectation.wanted(leaders, members)}
            basis = first.gang.terms, first.payer, self.gangs.workload_of(first.said)
        outdated, expectation.basis = basis != expectation.basis, basis
        for slot in sorted(wanted.keys() | expectation.stand_ins.keys()):
            count, make = wanted.get(slot, (0, None))
            stand_ins = expectation.stand_ins.setdefault(slot, [])
            while len(stand_ins) > (0 if outdated else count):
                room = self._dismiss(stand_ins.pop())
                if room and newcomer and newcomer.gang and newcomer.gang.slot == slot:
                    self._hand_over(room, newcomer)
            while make and len(stand_ins) < count:
                stand_ins.append(pod := make(len(stand_ins)))
                self._admit_stand_in(pod)

    def _started_s(self, uid: str) -> float:
        charge = self.ledger.get(uid)
        if charge is None or charge.stage is not Stage.BOOKED:
            return math.inf
        return charge.bound_at or self.wall_s(self.residents.all[uid].known_since)

    def _admit_stand_in(self, pod: GpuPod) -> None:
        assert pod.gang is not None
        self.unbound[pod.uid] = pod
        self._move(pod.uid, replace(pod.resident, known_since=math.inf))
        self._gangs_changed(self.gangs.put(pod.uid, Member(pod.gang, False, False)))
        self._pod_changed(pod.uid)

    def _dismiss(self, pod: GpuPod) -> Charge | None:
        """Returns the room that it held."""
        charge = self.ledger.get(pod.uid)
        reservation = self.ledger.reservations.get(pod.uid)
        alone = reservation and len(reservation.uids) == 1
        room = charge and self.release(pod.uid, charge.stage)
        self._pod_changed(pod.uid)
        self._gangs_changed(self.gangs.put(pod.uid, None))
        del self.unbound[pod.uid]
        self._move(pod.uid, None)
        return room if alone and room and room.stage is Stage.HELD else None

    def _hand_over(self, room: Charge, pod: GpuPod) -> None:
        if not (pod.node or pod.terminating or self.ledger.get(pod.uid)):
            room = replace(room, uid=pod.uid, pod=pod.key, host=pod.host, payer=pod.payer)
            self.reserve(pod.uid, [room], Reason.TURN, self.now + self.settings.hold_s)


def _sources(said: Said | None) -> list[_Source]:
    if said is None:
        return []
    found = [(said.post.kind, said.post.name)] if said.post else []
    if marker := said.marker:  # KAI's PodGroup has a say whatever the marker's kind.
        found += {(kind, marker.name) for kind in (marker.kind, "scheduling.run.ai") if kind}
    return [(kind, f"{said.namespace}/{name}") for kind, name in found]
