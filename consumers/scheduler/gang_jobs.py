"""Which jobs a gang's waiting members make up: one together, or one each.

It follows the members one change at a time, so that a gang of thousands costs no more than as
many plain pods.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from consumers.scheduler.lines import Job
from consumers.scheduler.offers import Entry
from consumers.scheduler.readiness import GangReadiness, Waiting, gang_readiness
from consumers.state.gangs import Gang, is_expected
from consumers.state.ledger import Stage
from consumers.state.view import View


class GangJobs:
    """Of one gang."""

    def __init__(self, name: str, view: View, ready: Callable[[str], Entry | None]) -> None:
        """`ready` gives a pod's entry, if the pod wants a place and has none yet."""
        self._name = name
        self._view = view
        self._ready = ready
        self._together = Waiting()
        self._ahead: set[str] = set()
        """The ready members that start by themselves."""
        self.promised: dict[str, str] = {}
        """By UID, the tasks of the members that have their place, and are not bound yet."""
        self._owners: dict[str, str] = {}
        """By UID, when each ready member was created for which its operator makes the others."""
        self._standing: set[str] = set()
        self._core: list[str] = []
        self._one_by_one: bool | None = None
        """How the jobs that stand were made. None if in neither way."""
        self.readiness: GangReadiness | None = None
        """Set unless its members may be placed one by one."""

    def note(self, uid: str) -> None:
        """The pod has changed, or has left the gang."""
        self._together.discard(uid)
        self._ahead.discard(uid)
        self._owners.pop(uid, None)
        self.promised.pop(uid, None)
        gangs = self._view.gangs
        member = gangs.member(uid) if gangs.name_of(uid) == self._name else None
        if member is None or member.bound or member.terminating:
            return
        if (charge := self._view.ledger.get(uid)) and charge.stage is not Stage.CLAIMED:
            self.promised[uid] = member.marker.task
        elif (entry := self._ready(uid)) and member.marker.singly:
            self._ahead.add(uid)
        elif entry:
            self._together.add(entry.pod, member.marker.task)
            if member.marker.owns:
                self._owners[uid] = entry.pod.created

    def disown(self, uid: str) -> None:
        """The pod has left the gang, and its job is no longer this one's to change."""
        self.note(uid)
        self._standing.discard(uid)

    def withdrawn(self) -> dict[str, Job | None]:
        """The gang is on its way to its nodes, so none of its jobs stands in line."""
        return self._instead({})

    def finishing(self, unfinished: dict[str, str]) -> dict[str, Job | None]:
        """The members that a plan has left unbound, given their nodes in it."""
        self.readiness = None
        entries = filter(None, map(self._ready, unfinished))
        pods = (entry.pod for entry in entries)
        return self._instead(
            {p.uid: Job(p.uid, (p,), self._name, True, unfinished[p.uid]) for p in pods}
        )

    def changed(self, gang: Gang, uids: Collection[str]) -> dict[str, Job | None]:
        """By name, the jobs that may differ now that these pods have changed. None has left."""
        view, name = self._view, self._name
        placed = gang.members.bound_tasks + Counter(self.promised.values())
        placed -= Counter(gang.members[uid].marker.task for uid in self._going(gang))
        found = gang_readiness(gang, placed, self._together)
        vacant = view.gangs.vacancies.get(name, Counter())
        resumes = Counter(pod.request for pod in found.core) <= vacant and (
            bool(self.promised) or any(uid in view.pods for uid in gang.members.bound)
        )
        if found.core and not resumes and all(pod.gang and pod.gang.slot for pod in found.core):
            # Its first pods were bound by a plan that had room for these later ones too.
            planned = (uid for plan in gang.members.plans.values() for uid in plan)
            resumes = sum(map(is_expected, planned)) >= len(found.core)
        one_by_one = not found.refusal and len(found.core) <= 1
        self.readiness = found if gang.members and not one_by_one else None
        core = [pod.uid for pod in found.core] if one_by_one else []
        if one_by_one is not self._one_by_one:
            uids = {*uids, *self._standing, *self._ahead, *(self._together if one_by_one else ())}
        jobs: dict[str, Job | None] = dict.fromkeys((name, *uids, *self._core, *core))
        for job in self._lone(jobs, one_by_one):
            job.resumes, jobs[job.name] = resumes and job.name in core, job
        if found.core and not one_by_one:
            jobs[name] = Job(name, tuple(found.core), name, resumes)
        self._one_by_one, self._core = one_by_one, core
        return self._noted(jobs)

    def _going(self, gang: Gang) -> set[str]:
        """The bound members that are about to stop, and so make up no waiting pod's number."""
        view, bound = self._view, gang.members.bound
        # A Job replaces the first victims while the last of a large gang still run.
        going = {uid for uid in view.gangs.evictions.get(self._name, ()) if uid in bound}
        if any(map(view.stopping.immovable, going)):  # A budget may open once replacements run.
            going.clear()
        # A leader is made again before the last one's workers are collected.
        for created in self._owners.values():
            pods = (view.pods.get(uid) or view.heads.get(uid) for uid in bound)
            going |= {pod.uid for pod in pods if pod and pod.created < created}
        return going

    def _lone(self, uids: Collection[str], one_by_one: bool) -> Iterator[Job]:
        for uid in list(uids):
            alone = uid in self._ahead or (one_by_one and uid in self._together)
            if alone and (entry := self._ready(uid)) and not entry.asleep:
                yield Job(uid, (entry.pod,))

    def _instead(self, jobs: dict[str, Job | None]) -> dict[str, Job | None]:
        self._one_by_one = None
        return self._noted(dict.fromkeys(self._standing) | jobs)

    def _noted(self, jobs: dict[str, Job | None]) -> dict[str, Job | None]:
        """Less the pods that neither were nor are among its jobs, as they may be another's."""
        jobs = {name: job for name, job in jobs.items() if job or name in self._standing}
        for name, job in jobs.items():
            (self._standing.add if job else self._standing.discard)(name)
        return jobs
