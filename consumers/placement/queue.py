"""The home of a waiting pod: its last attempt, the nodes within its reach, and its line.

A job is what is placed in one step: a pod, or the members that a gang needs. Jobs that are alike
stand in one line, oldest first, so that one evaluation answers for all of them.
"""

import re
from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter

import numpy as np

from consumers.placement.domains import Domains, domain_key
from consumers.placement.evaluation import Evaluation
from consumers.placement.gates import Muster, muster
from consumers.placement.index import Ints
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod, queue_order
from consumers.state.reader import Reader
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.kube.stamps import seconds

_SHORT_OF_HOST = re.compile(r"Insufficient (cpu|memory)|Too many pods")
_OUR_WORDS = re.compile("|".join(map(re.escape, Refusal)))
_DECLINED_KEPT = 256
_NOWHERE: Ints = np.zeros(0, np.int64)
_AGE = attrgetter("age")

Offer = tuple[int, bytes]
"""The nodes of a filter call: the evaluation's epoch, and a bit for each row."""


@dataclass(slots=True)
class Entry:
    pod: GpuPod
    message: str | None = None
    """The scheduler's last word that was read into the next two."""
    stopped: bool = False
    """The scheduler has refused every node itself, for something that room would not cure."""
    short_of_host: bool = False
    """It left nodes out for their CPU or memory, so the offer is not all that the pod could use."""
    declined: frozenset[str] = frozenset()
    """Nodes that we held for it, and that the scheduler then would not offer."""
    asleep: bool = False
    """Out of line until it is refused again: it has passed, or let its turn go by."""
    turn_ends: float | None = None
    budget_blocks: bool = False
    """It is owed quota, and only a disruption budget kept its last search from finding victims."""
    missed: bool = False
    """One filter call has lacked the node that is held for it. It may have left before the hold."""


@dataclass(slots=True, eq=False)
class Job:
    name: str
    """A pod's UID, or a gang's `namespace/name`."""
    pods: tuple[GpuPod, ...]
    gang: str | None = None
    resumes: bool = False
    """Other members of its gang hold GPUs already, and are of no use without it."""
    planned: str | None = None
    """Its node in the plan of a gang that was left partial."""
    priority: int = field(init=False)
    age: tuple[str, str, str] = field(init=False)
    created_s: float = field(init=False)
    cards: int = field(init=False)
    whole: int = field(init=False)
    """Each of its pods needs at least so many empty cards on its node."""
    shape: object = None

    def __post_init__(self) -> None:
        self.priority = min(pod.priority for pod in self.pods)
        _, created, namespace, name = min(map(queue_order, self.pods), key=lambda key: key[1:])
        self.age = (created, f"{namespace}/{name}", self.name)
        self.created_s = seconds(created) if created else np.inf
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
    blocked: bool = False
    """Some node has room for one of its pods, but that is held, or too little for its gang."""
    _kept_from: frozenset[object] | None = field(default=None, init=False)
    """The held room, if nothing else blocks it."""


class Queue:
    def __init__(self, view: View, reader: Reader, evaluation: Evaluation) -> None:
        self._view = view
        self._reader = reader
        self._evaluation = evaluation
        self._everywhere = (-1, _NOWHERE)
        self.domains = Domains(evaluation, view.gang_homes)
        self._gang_jobs: dict[str, list[str]] = {}
        self.entries: dict[str, Entry] = {}
        self.jobs: dict[str, Job] = {}
        self.lines: dict[object, Line] = {}
        self.musters: dict[str, Muster] = {}
        """Of the gangs whose members may not be placed one by one."""
        self.in_passing: set[str] = set()
        """Pods that were refused for the service's own state, and are owed another try."""
        self.version = 0
        self._quota_edition = view.quotas.edition

    # Attempts. Nothing else writes `GpuPod.refusals` or `GpuPod.offered`.

    def refused(self, pod: GpuPod, counts: dict[str, int], offer: Offer | None) -> None:
        entry = self.entries.get(pod.uid)
        same = entry and not (entry.asleep or entry.stopped) and pod.offered == offer
        if not (same and pod.refusals is not None):
            self._reader.waiters.add(pod.uid)
        if entry is None:
            entry = self.entries[pod.uid] = self._heard(Entry(pod), pod)
        pod.refusals, pod.offered = counts, offer
        entry.asleep = entry.stopped = False
        if pod.refused_in_passing:
            self.in_passing.add(pod.uid)
        else:
            self.in_passing.discard(pod.uid)

    def passed(self, pod: GpuPod) -> None:
        pod.refusals = None
        if entry := self.entries.get(pod.uid):
            entry.asleep, entry.turn_ends, entry.missed = True, None, False
            self.in_passing.discard(pod.uid)
            self._reader.waiters.add(pod.uid)

    def requeued(self, uid: str, refusals: dict[str, int] | None = None) -> None:
        """The pod is on its way back to the scheduler; or, given its refusals, is not after all."""
        pod = self._view.unbound.get(uid)
        if pod and refusals is None and pod.refused_in_passing:
            self.refused(pod, {}, pod.offered)
        elif pod and refusals and pod.refusals == {}:
            self.refused(pod, refusals, pod.offered)

    def decline(self, uid: str, node: str) -> None:
        entry = self.entries[uid]
        entry.declined = frozenset([node, *sorted(entry.declined)[: _DECLINED_KEPT - 1]])
        entry.missed = False
        self._reader.waiters.add(uid)

    def forget_attempts(self) -> None:
        for pod in self._view.unbound.values():
            pod.refusals = pod.offered = None
        self._reader.waiters.update(self.entries)
        self.entries.clear()
        self.in_passing.clear()

    # Reading.

    def reach(self, pod: GpuPod) -> Ints:
        """The rows that the scheduler would offer, as far as we know, if they had the room."""
        rows = self._within_offer(pod)
        bounds = self.domains.bounds(pod) if pod.gang else None
        return rows if bounds is None else np.intersect1d(rows, bounds)

    def _within_offer(self, pod: GpuPod) -> Ints:
        entry, evaluation = self.entries[pod.uid], self._evaluation
        if entry.stopped and not (pod.gang and pod.needs_neighbours):
            return _NOWHERE
        if self._everywhere[0] != evaluation.index.roster:
            self._everywhere = evaluation.index.roster, evaluation.index.occupied()
        rows = self._everywhere[1]
        offered = self.offered(pod)
        if offered is not None and not (entry.short_of_host or entry.stopped):
            return offered
        if entry.declined:
            rows = np.setdiff1d(rows, evaluation.index.rows_of(entry.declined))
        return rows if offered is None or not entry.declined else np.union1d(rows, offered)

    def offered(self, pod: GpuPod) -> Ints | None:
        """The rows of its last filter call, unless nodes have come, gone or changed since."""
        fresh = pod.offered and pod.offered[0] == self._evaluation.epoch
        return self.last_offer(pod) if fresh else None

    def last_offer(self, pod: GpuPod) -> Ints:
        """The same, however old. A row that has gone to another node is checked by its rules."""
        if pod.offered is None:
            return _NOWHERE
        return _unpacked(pod.offered[1])

    def job_of(self, pod: GpuPod) -> Job:
        """Its job in the queue, or the one that it would have alone."""
        found = self.jobs.get(pod.uid) or (pod.gang and self.jobs.get(pod.gang.gang))
        return found or Job(pod.uid, (pod,))

    def budget_blocks(self, job: Job) -> bool:
        """Only the first job of a line searches."""
        line = self.lines.get(job.shape)
        entry = self.entries.get((line.jobs[0] if line else job).pods[0].uid)
        return bool(entry and entry.budget_blocks and self._evaluation.pricing.guaranteed(job.pods))

    def muster_of(self, pod: GpuPod) -> Muster | None:
        """Of a pod that may be placed only together with its gang."""
        if pod.gang is None or pod.gang.singly:
            return None
        return self.musters.get(pod.gang.gang)

    # Following the view.

    def sync(self, now: float, planned: Container[str] = ()) -> None:
        """`planned` has the gangs that are on their way to their nodes."""
        reader = self._reader
        if self._quota_edition != self._view.quotas.edition:  # Lines part and join by quota.
            self._quota_edition = self._view.quotas.edition
            self.version += 1
            reader.waiters.update(self.entries)
        if not (reader.waiters or reader.gangs):
            return
        uids, gangs, reader.waiters, reader.gangs = reader.waiters, reader.gangs, set(), set()
        for uid in uids:
            pod = self._follow(uid, now)
            if pod and pod.gang:
                gangs.add(pod.gang.gang)
            else:
                self._stand(uid, self._alone(pod) if pod else None)
        for name in gangs:
            self._regroup(name, name in planned)

    def regroup(self, gang: str) -> None:
        self._reader.gangs.add(gang)

    def _follow(self, uid: str, now: float) -> GpuPod | None:
        pod, entry = self._view.unbound.get(uid), self.entries.get(uid)
        if pod is None or pod.terminating or not (entry or _waits_for_us(pod)):
            self.entries.pop(uid, None)
            self.in_passing.discard(uid)
            return pod
        entry = self.entries[uid] = self._heard(entry or Entry(pod), pod)
        if entry.turn_ends is not None and uid not in self._view.ledger.reservations:
            entry.asleep |= now >= entry.turn_ends
            entry.turn_ends = None
        return pod

    def _heard(self, entry: Entry, pod: GpuPod) -> Entry:
        entry.pod = pod
        if pod.message != entry.message:
            text = entry.message = pod.message
            if text and "nodes are available" in text:
                entry.short_of_host = bool(_SHORT_OF_HOST.search(text))
                entry.stopped = not (entry.short_of_host or _OUR_WORDS.search(text))
        return entry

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
        self.musters.pop(name, None)
        ready = [entry.pod for entry in map(self._ready, gang.members) if entry]
        if (unfinished := gang.unfinished) and gang.intact:
            for uid in unfinished.keys() & view.unbound.keys():
                # It may have been in bind when the last leader went, with no refusal to its name.
                entry = self.entries.setdefault(uid, Entry(view.unbound[uid]))
                if self._ready(uid):
                    yield Job(uid, (entry.pod,), name, resumes=True, planned=unfinished[uid])
            return
        placed = [
            uid
            for uid, member in gang.members.items()
            if member.bound or ((c := view.ledger.get(uid)) and c.stage is not Stage.CLAIMED)
        ]
        together = [pod for pod in ready if not gang.members[pod.uid].marker.singly]
        found = muster(gang, placed, together)
        resumes = any(uid in view.pods for uid in placed)
        if found.refusal or len(found.core) > 1:
            if gang.members:
                self.musters[name] = found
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
            insort(self.lines.setdefault(job.shape, Line([])).jobs, job, key=_AGE)
        self.version += bool(job or old)

    def _shape(self, job: Job) -> object:
        """Equal for jobs that any cluster would take or refuse alike."""
        claims, pods = self._view.ledger.claims, []
        for pod in job.pods:
            entry = self.entries[pod.uid]
            anywhere = entry.short_of_host and not entry.declined  # Whatever it was offered.
            reach = (
                None if anywhere else pod.offered,
                entry.stopped,
                entry.short_of_host,
                entry.declined,
            )
            pods.append(
                (pod.request, pod.host, pod.rules, pod.gpushare_units, pod.may_preempt, reach)
            )
        # A claim, a planned node or a gang's domain gives room that the others have not.
        alone = job.planned or any(pod.uid in claims or domain_key(pod) for pod in job.pods)
        namespace = job.pods[0].namespace
        payer = namespace if self._view.quotas.of(namespace) else None
        return job.priority, job.resumes, job.name if alone else None, payer, tuple(pods)


@lru_cache(maxsize=32)
def _unpacked(bits: bytes) -> Ints:
    rows = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))
    rows.flags.writeable = False
    return rows


def _waits_for_us(pod: GpuPod) -> bool:
    """The scheduler turned it away, before this server led or without asking."""
    return pod.message is not None and (pod.ours or bool(_OUR_WORDS.search(pod.message)))
