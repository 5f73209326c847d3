"""Who belongs to which gang, and how many members it needs. Nothing of it is stored."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from pipeline.gangs import GangEviction, GroupKind, Said
from pipeline.membership import MAX_MEMBERS, Membership, Terms, Workload, membership_of
from pipeline.pod_groups import PodGroup
from pipeline.request import GpuRequest

EXPECTED = "expected-"
"""How the UID of a stand-in begins, for a member that its operator has yet to make."""


def is_expected(uid: str) -> bool:
    return uid.startswith(EXPECTED)


class Member(Struct, frozen=True):
    """A live pod of a gang, with or without GPUs."""

    marker: Membership
    bound: bool
    terminating: bool
    plan: Mapping[str, str] = {}
    lineage: str = ""
    eviction: GangEviction | None = None
    founder: GpuRequest | None = None
    """Its request, if it was a member when it was bound. A label can be added at any time."""
    kept: bool = False
    """It waits in another gang scheduler for our members, so they must not wait for it."""


class Members(dict[str, Member]):
    """By UID, with tallies that spare a look at all of them. Use only `join` and `leave`."""

    def __init__(self, members: Mapping[str, Member] | None = None) -> None:
        super().__init__()
        self.bound: dict[str, None] = {}
        self.bound_tasks = Counter[str]()
        self.kept_tasks = Counter[str]()
        self.terms = Counter[Terms]()
        self.plans: dict[str, Mapping[str, str]] = {}
        """By the member that carries each."""
        for uid, member in (members or {}).items():
            self.join(uid, member)

    def join(self, uid: str, member: Member) -> None:
        self[uid], marker = member, member.marker
        self.terms += {marker.terms: 1}
        self.kept_tasks += {marker.task: member.kept}
        if member.bound:
            self.bound[uid] = None
            self.bound_tasks += {marker.task: 1}
        if member.plan:
            self.plans[uid] = member.plan

    def leave(self, uid: str) -> None:
        if member := self.pop(uid, None):
            marker = member.marker
            self.terms -= {marker.terms: 1}
            self.kept_tasks -= {marker.task: member.kept}
            self.bound_tasks -= {marker.task: member.bound}
            self.bound.pop(uid, None)
            self.plans.pop(uid, None)


class Gang(Struct, frozen=True, kw_only=True):
    name: str
    size: int = 0
    tasks: Mapping[str, int] = {}
    """The least number of members of each task or role."""
    timeout_s: int = 0
    members: Members
    """Less those that are stopping. They change with the view."""
    succeeded: Mapping[str, int] = {}
    """By task, once somebody has looked: the watch does not tell success from deletion."""
    problem: Refusal | None = None
    cure: str = ""

    @property
    def bound(self) -> list[str]:
        return list(self.members.bound)

    @property
    def unfinished(self) -> dict[str, str]:
        """The planned nodes of members that are still unbound, though the first was bound."""
        members = self.members
        return {
            uid: node
            for plan in members.plans.values()
            for uid, node in plan.items()
            if uid in members and not (members[uid].bound or is_expected(uid))
        }

    @property
    def intact(self) -> bool:
        """No member of a plan is stopping or gone, so binding the rest would make it whole."""
        gone = (plan.keys() - self.members.keys() for plan in self.members.plans.values())
        return all(is_expected(uid) for uids in gone for uid in uids)

    def lacks(self, present: Counter[str]) -> dict[str, int]:
        """How many members are missing, by task, if these are there. "" is any task."""
        present = present + Counter(self.succeeded) + self.members.kept_tasks
        short = Counter(self.tasks) - present
        short[""] = self.size - present.total() - short.total()
        return dict(+short)

    def breaks_without(self, uids: Collection[str]) -> bool:
        """Whether too few would run without these, in all or of one task."""
        members = self.members
        lost = [members[uid].marker.task for uid in uids if uid in members.bound]
        if self.problem or len(members.bound) - len(lost) < self.size:
            return True
        left = members.bound_tasks + members.kept_tasks + Counter(self.succeeded)
        return bool(Counter(self.tasks) - (left - Counter(lost)))


class Gangs:
    def __init__(self) -> None:
        self.members: dict[str, dict[str, Member]] = {}
        self.groups: dict[tuple[GroupKind, str], PodGroup] = {}
        self.workloads: dict[tuple[str, str], Workload] = {}
        self.succeeded: dict[str, Mapping[str, int]] = {}
        self.evictions: dict[str, dict[str, GangEviction]] = {}
        """By gang, and by the member that carries each. One outlasts that member."""
        self.being_evicted: list[str] = []
        """The gangs whose members this server is evicting at this moment."""
        self.vacancies: dict[str, Counter[GpuRequest]] = {}
        """By gang, the requests of the founders that have left, and have not been replaced."""
        self._gang_of: dict[str, str] = {}
        self._runs: dict[str, str] = {}
        """By gang, the run that has this name."""
        self._live: dict[str, Members] = {}

    def copy(self) -> "Gangs":
        other = Gangs()
        other.members = {name: dict(members) for name, members in self.members.items()}
        other.groups, other.succeeded = dict(self.groups), dict(self.succeeded)
        other.workloads, other._runs = dict(self.workloads), dict(self._runs)
        other._gang_of = dict(self._gang_of)
        other._live = {name: Members(members) for name, members in self._live.items()}
        return other

    def group_of(self, said: Said) -> PodGroup | None:
        if not (said.marker and said.marker.kind):
            return None
        return self.groups.get((said.marker.kind, f"{said.namespace}/{said.marker.name}"))

    def workload_of(self, said: Said) -> Workload | None:
        if said.post is None:
            return None
        return self.workloads.get((said.post.kind, f"{said.namespace}/{said.post.name}"))

    def membership(self, said: Said | None) -> Membership | None:
        """While one run has a gang's name, another gets its owner's name added to it."""
        if said is None:
            return None
        found = membership_of(said, self.group_of(said), self.workload_of(said))
        if not (found and found.run):
            return found
        name, second = found.gang, f"{found.gang}@{said.owner}"
        taken = self._runs.get(name, found.run) != found.run and self._live[name]
        moved = self._runs.get(second) == found.run
        return replace(found, gang=second) if taken or moved else found

    def name_of(self, uid: str) -> str | None:
        return self._gang_of.get(uid)

    def member(self, uid: str) -> Member | None:
        name = self._gang_of.get(uid)
        return self.members[name][uid] if name else None

    def put(self, uid: str, member: Member | None) -> set[str]:
        """Add, change or remove a member. Returns the gangs that changed."""
        if member == (old := self.member(uid)):
            return set()
        if member and member.eviction != (old and old.eviction):
            self.note_eviction(member.marker.gang, uid, member.eviction)
        if not (old and member and _post(old) == _post(member)):
            self._count_vacancy(old, 1)
            self._count_vacancy(member, -1)
        if old and member and 0 < old.marker.terms.size < member.marker.terms.size:
            self.vacancies.pop(member.marker.gang, None)  # Those that it grows by replace nobody.
        changed = set()
        if name := self._gang_of.pop(uid, None):
            changed.add(name)
            del self.members[name][uid]
            self._live[name].leave(uid)
        if member:
            gang = self._gang_of[uid] = member.marker.gang
            if gang not in self.members:
                self.members[gang], self._live[gang] = {}, Members()
            if (run := member.marker.run) and self._runs.setdefault(gang, run) != run:
                self._runs[gang] = run
                self.succeeded.pop(gang, None)
            self.members[gang][uid] = member
            if not member.terminating:
                self._live[gang].join(uid, member)
            changed.add(gang)
        if name and not self.members[name]:
            del self.members[name], self._live[name]
            for by_gang in (self.succeeded, self.evictions, self.vacancies, self._runs):
                by_gang.pop(name, None)
        return changed

    def assume_vacancies(self, waiting: Mapping[str, GpuPod], names: Iterable[str]) -> None:
        """At a start nobody is known to have left, so a pod that is like a founder is believed.

        It is not if the gang's plan shows that all of its founders are still there.
        """
        for name in names:
            gang = self.get(name)
            plans = gang.members.plans.values()
            if plans and all(plan.keys() <= gang.members.bound.keys() for plan in plans):
                continue
            members = self.members.get(name, {})
            founders = {member.founder for member in members.values()}
            requests = (waiting[uid].request for uid in members if uid in waiting)
            self.vacancies[name] = Counter(r for r in requests if r and r in founders)

    def _count_vacancy(self, member: Member | None, change: int) -> None:
        if member and (post := _post(member)):
            vacancies = self.vacancies.setdefault(post[0], Counter())
            vacancies[post[1]] = max(0, vacancies[post[1]] + change)

    def note_eviction(self, name: str, carrier: str, eviction: GangEviction | None) -> None:
        noted = self.evictions.pop(name, {})
        noted.pop(carrier, None)
        if noted := noted | ({carrier: eviction} if eviction else {}):
            self.evictions[name] = noted

    def unevicted(self, name: str) -> list[str]:
        """The marked victims that still run, if others have gone and left the gang too small."""
        marked = {
            uid for eviction in self.evictions.get(name, {}).values() for uid in eviction.uids
        }
        rest = [uid for uid in self.get(name).bound if uid in marked]
        return rest if self.too_small(name) else []

    def too_small(self, name: str, without: Collection[str] = ()) -> bool:
        return self.get(name).breaks_without(without)

    def ended_in(self, name: str, succeeded: Said) -> Membership | None:
        """Of a pod that has succeeded, if it is of this run and not of an earlier one."""
        found = membership_of(succeeded, self.group_of(succeeded), self.workload_of(succeeded))
        if not found or found.gang != name.partition("@")[0]:
            return None
        members = self.members.get(name, {}).values()
        return found if any(each.lineage == succeeded.lineage for each in members) else None

    def get(self, name: str) -> Gang:
        live = self._live.get(name) or Members()
        return describe_gang(name, live, self.succeeded.get(name, {}))


def _post(member: Member) -> tuple[str, GpuRequest] | None:
    """The gang and request of a founder that runs."""
    return (
        (member.marker.gang, member.founder) if member.founder and not member.terminating else None
    )


def describe_gang(name: str, members: Members, succeeded: Mapping[str, int]) -> Gang:
    def unsized(problem: Refusal, cure: str) -> Gang:
        return Gang(name=name, members=members, problem=problem, cure=cure)

    for terms in members.terms:
        if terms.unsized:
            cure = f"set {terms.unsized} to a whole number on every member"
            return unsized(Refusal.GANG_SIZE, cure)
        if terms.missing:
            return unsized(Refusal.NO_POD_GROUP, f"create {terms.missing}")
    if len(sizes := {terms.size for terms in members.terms}) > 1:
        given = " and ".join(map(str, sorted(sizes)))
        return unsized(Refusal.GANG_SIZE, f"its members give the sizes {given}; make them agree")
    if (terms := next(iter(members.terms), Terms())).size > MAX_MEMBERS:
        cure = f"its size is {terms.size}; lower it to {MAX_MEMBERS} or less"
        return unsized(Refusal.GANG_SIZE, cure)
    return Gang(
        name=name,
        size=terms.size,
        tasks=dict(terms.tasks),
        timeout_s=terms.timeout_s,
        members=members,
        succeeded=succeeded,
    )
