"""The home of a waiting pod: its last attempt, the nodes within its reach, and its line.

A job is what is placed in one step: a pod, or the members that a gang needs. Jobs that are alike
stand in one line, oldest first, so that one evaluation answers for all of them.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from consumers.placement.domains import Domains, domain_key
from consumers.placement.evaluation import Evaluation
from consumers.placement.index import Ints
from consumers.scheduler.gates import GangReadiness, gang_readiness
from consumers.scheduler.offers import Entry, Offers, Rows
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod, queue_order, reached_us
from consumers.state.reader import Reader
from consumers.state.view import View

_AGE = attrgetter("age")
_BARRED_S = 600.0


@dataclass(slots=True, eq=False)
class Job:
    name: str
    """A pod's UID, or a gang's `namespace/name`."""
    pods: tuple[GpuPod, ...]
    gang: str | None = None
    resumes: bool = False
    """It replaces members of a gang, whose others hold GPUs and are of no use without it."""
    planned: str | None = None
    """Its node in the plan of a gang that was left partial."""
    priority: int = field(init=False)
    age: tuple[float, str, str] = field(init=False)
    since_s: float = field(init=False)
    """When its wait began, in seconds since 1970."""
    cards: int = field(init=False)
    whole: int = field(init=False)
    """Each of its pods needs at least so many empty cards on its node."""
    shape: object = None

    def __post_init__(self) -> None:
        self.priority = min(pod.priority for pod in self.pods)
        _, self.since_s, namespace, name = min(map(queue_order, self.pods), key=lambda k: k[1:])
        self.age = (self.since_s, f"{namespace}/{name}", self.name)
        self.cards = sum(pod.request.peak_count for pod in self.pods if pod.request)
        self.whole = min(map(_whole_cards, self.pods))

    @property
    def title(self) -> str:
        """How an event names it."""
        return f"the gang {self.gang}" if len(self.pods) > 1 else self.pods[0].key


def _whole_cards(pod: GpuPod) -> int:
    return (
        max((ask.count for ask in pod.request.asks if ask.whole), default=0) if pod.request else 0
    )


@dataclass(slots=True, eq=False)
class Line:
    jobs: list[Job]
    unsettled: bool = True
    """Every node has to be looked at for it, and not only those that have gained room."""
    minds_neighbours: bool = False
    """Any pod that comes or goes may open a node to it."""
    blocked: bool = False
    """Some node has room for one of its pods, but that is held, or too little for its gang."""
    kept_from: frozenset[object] | None = field(default=None, init=False)
    """The held room, if nothing else blocks it."""


class Queue:
    def __init__(self, view: View, reader: Reader, evaluation: Evaluation) -> None:
        self._view = view
        self._reader = reader
        self.evaluation = evaluation
        self.domains = Domains(evaluation, view.gang_homes)
        self.offers = Offers(view, evaluation, self.domains)
        self._gang_jobs: dict[str, list[str]] = {}
        self.entries: dict[str, Entry] = {}
        self.jobs: dict[str, Job] = {}
        self.lines: dict[object, Line] = {}
        self.readiness: dict[str, GangReadiness] = {}
        """Of the gangs whose members may not be placed one by one."""
        self.in_passing: set[str] = set()
        """Pods that were refused for the service's own state, and are owed another try."""
        self.due: dict[str, float] = {}
        """By UID, when to send a pod that has its room back to kube-scheduler."""
        self.partial: set[str] = set()
        """The gangs of which some members are bound, and others of the same plan are not."""
        self.version = 0
        self._untried: dict[str, None] = {}
        """New pods stand in line only while others wait. Until then no order is at stake."""
        self._quota_edition, self._volume_edition = view.quotas.edition, view.volumes.edition

    # Attempts. Nothing else writes `GpuPod.refusals`.

    def refused(self, pod: GpuPod, counts: dict[str, int], offered: Rows | None) -> None:
        """kube-scheduler has offered these nodes, if they are known, and none would do."""
        entry = self._entry(pod)
        changed = entry.asleep or not entry.tried or pod.refusals is None
        if (offered is not None and self.offers.heard_offer(entry, offered)) or changed:
            self._reader.waiters.add(pod.uid)
        pod.refusals, entry.asleep, entry.tried = counts, False, True
        if pod.refused_in_passing:
            self.in_passing.add(pod.uid)
        else:
            self.in_passing.discard(pod.uid)

    def proposed(self, pod: GpuPod, victims: Mapping[str, Sequence[str]]) -> None:
        """kube-scheduler would take these nodes, if these pods were gone from them."""
        entry = self._entry(pod)
        self.offers.heard_proposal(entry, victims)
        entry.tried = True
        self._reader.waiters.add(pod.uid)

    def binding(self, uid: str, now: float) -> None:
        """If it has evicted others and its Binding then fails, it must not do so again at once."""
        if (entry := self.entries.get(uid)) and entry.has_evicted:
            entry.has_evicted, entry.barred_until = False, now + _BARRED_S

    def let_down(self, uid: str, *nodes: str) -> None:
        """It has lost its room on nodes that it was never offered. Nobody goes twice in vain."""
        if (entry := self.entries.get(uid)) and entry.has_evicted:
            self.decline(uid, *nodes)

    def _entry(self, pod: GpuPod) -> Entry:
        if (entry := self.entries.get(pod.uid)) is None:
            # Its message is from before this call, so it is no news.
            entry = self.entries[pod.uid] = Entry(pod, pod.message)
        return entry

    def passed(self, pod: GpuPod) -> None:
        pod.refusals = None
        self.due.pop(pod.uid, None)
        if entry := self.entries.get(pod.uid):
            entry.asleep, entry.turn, entry.missed = True, None, False
            self.in_passing.discard(pod.uid)
            self._reader.waiters.add(pod.uid)

    def requeued(self, uid: str, refusals: dict[str, int] | None = None) -> None:
        """The pod is on its way back to the scheduler; or, given its refusals, is not after all."""
        pod = self._view.unbound.get(uid)
        if pod and refusals is None and pod.refused_in_passing:
            self.refused(pod, {}, None)
        elif pod and refusals and pod.refusals == {}:
            self.refused(pod, refusals, None)

    def decline(self, uid: str, *nodes: str) -> None:
        self.offers.decline(self.entries[uid], nodes)
        self._reader.waiters.add(uid)

    def forget_attempts(self) -> None:
        for pod in self._view.unbound.values():
            pod.refusals = None
        self._reader.waiters.update(self.entries)
        self.entries.clear()
        self.in_passing.clear()
        self.due.clear()

    # Reading.

    def reach(self, pod: GpuPod) -> Ints:
        """The rows that the scheduler would offer, as far as we know, if they had the room."""
        return self._bounded(pod, self.offers.reach(self.entries[pod.uid]))

    def sure_reach(self, pod: GpuPod, *, with_proposed: bool) -> Ints:
        """The rows for which pods may be evicted: see `Offers.sure_reach`."""
        entry = self.entries[pod.uid]
        return self._bounded(pod, self.offers.sure_reach(entry, with_proposed=with_proposed))

    def _bounded(self, pod: GpuPod, rows: Ints) -> Ints:
        bounds = self.domains.bounds(pod) if pod.gang else None
        return rows if bounds is None else np.intersect1d(rows, bounds)

    def job_of(self, pod: GpuPod) -> Job:
        """Its job in the queue, or the one that it would have alone."""
        found = self.jobs.get(pod.uid) or (pod.gang and self.jobs.get(pod.gang.gang))
        return found or Job(pod.uid, (pod,))

    def budget_blocks(self, job: Job) -> bool:
        """Whether a disruption budget blocked the last reclaim for this job's line."""
        line = self.lines.get(job.shape)
        entry = self.entries.get((line.jobs[0] if line else job).pods[0].uid)
        return bool(
            entry and entry.budget_blocks and self.evaluation.quota_cost.guaranteed(job.pods)
        )

    def readiness_of(self, pod: GpuPod) -> GangReadiness | None:
        """Of a pod that may be placed only together with its gang."""
        if pod.gang is None or pod.gang.singly:
            return None
        return self.readiness.get(pod.gang.gang)

    # Following the view.

    def sync(self, now: float, planned: Container[str] = ()) -> None:
        """`planned` has the gangs that are on their way to their nodes."""
        reader = self._reader
        if self._quota_edition != self._view.quotas.edition:  # Lines part and join by quota.
            self._quota_edition = self._view.quotas.edition
            self.version += 1
            reader.waiters.update(self.entries)
        if self._volume_edition != self._view.volumes.edition:
            self._volume_edition = self._view.volumes.edition
            reader.waiters.update(uid for uid, e in self.entries.items() if e.pod.volume_claims)
        if not (reader.waiters or reader.gangs):
            return
        uids, gangs, reader.waiters, reader.gangs = reader.waiters, reader.gangs, set(), set()
        for uid in uids:
            pod = self._follow(uid, now)
            self._untried.pop(uid, None)
            if pod and pod.gang:
                gangs.add(pod.gang.gang)
                if uid not in self._gang_jobs.get(pod.gang.gang, ()):
                    self._stand(uid, None)  # It may have been a job by itself.
            elif uid in self.entries and not (self.entries[uid].tried or uid in self.jobs):
                self._untried[uid] = None
            else:
                self._stand(uid, self._alone(pod) if pod else None)
        for name in gangs:
            self._regroup(name, name in planned)
        if self.lines and self._untried:
            uids, self._untried = set(self._untried), {}
            for uid in uids:
                self._stand(uid, self._alone(self._view.unbound[uid]))

    def regroup(self, gang: str) -> None:
        self._reader.gangs.add(gang)

    def _follow(self, uid: str, now: float) -> GpuPod | None:
        pod, entry = self._view.unbound.get(uid), self.entries.get(uid)
        if pod is None or pod.terminating or not (entry or _waits_for_us(pod)):
            self.entries.pop(uid, None)
            self.in_passing.discard(uid)
            return pod
        entry = self.entries[uid] = entry or Entry(pod, tried=bool(pod.claim))
        entry.pod = pod
        self.offers.heard_message(entry)
        if entry.turn and uid not in self._view.ledger.reservations:
            (ends, node), entry.turn = entry.turn, None
            if now >= ends:
                entry.asleep = True
                self.let_down(uid, node)
        return pod

    def _ready(self, uid: str) -> Entry | None:
        """Its entry, if the pod wants a place and has none yet."""
        entry, charge = self.entries.get(uid), self._view.ledger.get(uid)
        wants = entry and entry.pod.request and (charge is None or charge.stage is Stage.CLAIMED)
        return entry if wants else None

    def _alone(self, pod: GpuPod) -> Job | None:
        entry = self._ready(pod.uid)
        return Job(pod.uid, (pod,)) if entry and not entry.asleep else None

    def _regroup(self, name: str, planned: bool) -> None:
        jobs = {job.name: job for job in self._jobs_of(name, planned)}
        for key in {*self._gang_jobs.pop(name, ()), *jobs}:
            self._stand(key, jobs.get(key))
        if jobs:
            self._gang_jobs[name] = list(jobs)

    def _jobs_of(self, name: str, planned: bool) -> Iterator[Job]:
        if planned:
            return
        view, gang = self._view, self._view.gangs.get(name)
        self.readiness.pop(name, None)
        (self.partial.add if gang.unfinished else self.partial.discard)(name)
        ready = [entry.pod for entry in map(self._ready, gang.members) if entry]
        if (unfinished := gang.unfinished) and gang.intact:
            for uid in unfinished.keys() & view.unbound.keys():
                # It may have been in bind when the last leader went, with no refusal to its name.
                entry = self.entries.setdefault(uid, Entry(view.unbound[uid], tried=True))
                if self._ready(uid):
                    yield Job(uid, (entry.pod,), name, resumes=True, planned=unfinished[uid])
            return
        placed = [
            uid
            for uid, member in gang.members.items()
            if member.bound or ((c := view.ledger.get(uid)) and c.stage is not Stage.CLAIMED)
        ]
        together = [pod for pod in ready if not gang.members[pod.uid].marker.singly]
        found = gang_readiness(gang, placed, together)
        vacant = view.gangs.vacancies.get(name, Counter())
        resumes = Counter(pod.request for pod in found.core) <= vacant
        resumes = resumes and any(uid in view.pods for uid in placed)
        if found.refusal or len(found.core) > 1:
            if gang.members:
                self.readiness[name] = found
            ready = [pod for pod in ready if gang.members[pod.uid].marker.singly]
            if found.core:
                yield Job(name, tuple(found.core), name, resumes)
        for job in filter(None, map(self._alone, ready)):
            job.resumes = resumes and job.pods[0] in found.core
            yield job

    def _stand(self, name: str, job: Job | None) -> None:
        """Put a job in its line, in place of the one of that name."""
        if job:
            job.shape = self._shape(job)
        old = self.jobs.pop(name, None)
        if job:
            self.jobs[name] = job
        if old:
            jobs = self.lines[old.shape].jobs
            at = bisect_left(jobs, old.age, key=_AGE)
            if job and (job.shape, job.age) == (old.shape, old.age):
                jobs[at] = job
                return
            del jobs[at]
            if not jobs:
                del self.lines[old.shape]
        if job:
            if (line := self.lines.get(job.shape)) is None:
                minds = any(self.evaluation.census(pod).matters(pod) for pod in job.pods)
                line = self.lines[job.shape] = Line([], minds_neighbours=minds)
            insort(line.jobs, job, key=_AGE)
        self.version += bool(job or old)

    def _shape(self, job: Job) -> object:
        """Equal for jobs that any cluster would take or refuse alike."""
        claims, entries = self._view.ledger.claims, self.entries
        pods = [
            (self.evaluation.shape(pod), pod.may_preempt, entries[pod.uid].ruled_out)
            for pod in job.pods
        ]
        # A claim, a planned node or a gang's domain gives room that the others have not.
        alone = (
            job.planned or job.resumes or any(p.uid in claims or domain_key(p) for p in job.pods)
        )
        namespace = job.pods[0].namespace
        payer = namespace if self._view.quotas.of(namespace) else None
        return job.priority, job.name if alone else None, payer, tuple(pods)


def _waits_for_us(pod: GpuPod) -> bool:
    """It names our scheduler, or another that has asked us about it, perhaps before we led."""
    return not pod.gated and (pod.ours or bool(pod.claim) or reached_us(pod.message or ""))
