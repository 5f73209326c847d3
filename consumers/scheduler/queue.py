"""The home of a waiting pod: its last attempt, the nodes within its reach, and its line."""

import dataclasses
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from consumers.placement.domains import Domains, domains_of
from consumers.placement.evaluation import Evaluation
from consumers.placement.index import Ints
from consumers.scheduler.demand import Demand
from consumers.scheduler.gang_jobs import GangJobs
from consumers.scheduler.lines import Band, Job, Lines
from consumers.scheduler.offers import Entry, Offers, Rows
from consumers.scheduler.readiness import GangReadiness
from consumers.scheduler.shares import Shares
from consumers.state.gangs import is_expected
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod, reached_us
from consumers.state.reader import Reader
from consumers.state.subjects import signed
from consumers.state.view import View
from pipeline.events import Decision

_BARRED_S = 600.0


class Queue:
    def __init__(self, view: View, reader: Reader, evaluation: Evaluation) -> None:
        self._view = view
        self._reader = reader
        self.evaluation = evaluation
        self.domains = Domains(evaluation, view.gang_homes)
        self.offers = Offers(view, evaluation, self.domains)
        self._gangs: dict[str, GangJobs] = {}
        self._gang_of: dict[str, str] = {}
        """By UID, the gang that last took note of each unbound member."""
        self.entries: dict[str, Entry] = {}
        self.jobs: dict[str, Job] = {}
        self.resuming: dict[str, Job] = {}
        """Those of them that running gangs cannot do without."""
        self.lines = Lines()
        self.demand = Demand(view, evaluation, self.jobs)
        self.shares = Shares(evaluation.quota_cost, self.demand)
        self.readiness: dict[str, GangReadiness] = {}
        """Of the gangs whose members may not be placed one by one."""
        self.in_passing: set[str] = set()
        """Pods that were refused for the service's own state, and are owed another try."""
        self.due: dict[str, float] = {}
        """By UID, when to send a pod that has its room back to kube-scheduler."""
        self.untold: dict[str, Entry] = {}
        """The gated pods that are new to `Notices`, or whose reason to wait may have changed."""
        self.partial: set[str] = set()
        """The gangs of which some members are bound, and others of the same plan are not."""
        self.changed_in_plans: set[str] = set()
        """The members of planned gangs that have changed since the plans were last checked."""
        self.version = 0
        self._untried: dict[str, None] = {}
        """New pods stand in line only while others wait. Until then no order is at stake."""
        self._drains_planned = False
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

    def told(self, pod: GpuPod, counts: dict[str, int]) -> None:
        """These are the reasons that the pod is given. Only a new one is news for its history."""
        if counts and counts.keys() != (pod.refusals or {}).keys():
            reason = "; ".join(f"{count} {text}" for text, count in sorted(counts.items()))
            decision = Decision(kind="refused", pod=pod.key, pod_uid=pod.uid, reason=reason)
            self._view.decisions.put(signed(self._view, decision))
        if pod.behind_gate:
            pod.refusals = counts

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

    def start_from(self, other: "Queue") -> Iterator[None]:
        """Take what kube-scheduler has taught the queue of a view of which ours is a copy."""
        for uid, pod in self._view.unbound.items():
            if known := other.entries.get(uid):
                self.entries[uid] = dataclasses.replace(known, pod=pod)
                yield
        self.demand.inherit(other.demand)

    def forget_attempts(self) -> None:
        for pod in self._view.unbound.values():
            pod.refusals = None
        self._reader.waiters.update(self.entries)
        self.entries.clear()
        self.in_passing.clear()
        self.due.clear()
        self.untold.clear()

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

    def surprised(self, job: Job) -> bool:
        """kube-scheduler has refused one of its pods a node for a reason that we do not know."""
        entries = (self.entries.get(pod.uid) for pod in job.pods)
        return any(entry and any(entry.ruled_out) for entry in entries)

    def to_be_tried(self, *jobs: Job) -> list[str]:
        """The gated pods whose try could show something new. One stands for all of its like."""
        tried: dict[object, GpuPod] = {}
        for job in jobs:
            each_alone = self.surprised(job)
            for pod in (entry.pod for p in job.pods if (entry := self.entries.get(p.uid))):
                like = pod.uid if each_alone else (self.evaluation.shape(pod), pod.volume_claims)
                if like not in tried or not pod.behind_gate:
                    tried[like] = pod
        return [pod.uid for pod in tried.values() if pod.behind_gate]

    def have_tried(self, jobs: Iterable[Job], now: float) -> None:
        """Nothing is kept for long for a job that kube-scheduler alone knows cannot start."""
        self.due |= dict.fromkeys(self.to_be_tried(*jobs), now)

    def retell(self, uids: Iterable[str]) -> None:
        entries = filter(None, map(self.entries.get, uids))
        self.untold |= {entry.pod.uid: entry for entry in entries if entry.pod.behind_gate}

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
        if self._quota_edition != self._view.quotas.edition:
            self._quota_edition = self._view.quotas.edition
            self.version += 1
            self.retell(self.entries)
        if self._volume_edition != self._view.volumes.edition:
            self._volume_edition = self._view.volumes.edition
            reader.waiters.update(uid for uid, e in self.entries.items() if e.pod.volume_claims)
        if self._drains_planned != bool(self._view.planned_drains):  # They part the lines.
            self._drains_planned = not self._drains_planned
            reader.waiters.update(self.entries)
        if not (reader.waiters or reader.gangs):
            return
        uids, reader.waiters = reader.waiters, set()
        gangs, reader.gangs = {name: list[str]() for name in reader.gangs}, set()
        for uid in uids:
            pod = self._follow(uid, now)
            self._untried.pop(uid, None)
            name = pod and pod.gang and pod.gang.gang
            if (before := self._gang_of.pop(uid, None)) != name:
                self._stand(uid, None)
                if before in self._gangs:
                    self._gangs[before].disown(uid)
                    gangs.setdefault(before, [])
            if name:
                self._gang_of[uid] = name
                gangs.setdefault(name, []).append(uid)
            elif uid in self.entries and self.entries[uid].comes_by_itself and uid not in self.jobs:
                self._untried[uid] = None
            else:
                self._stand(uid, self._alone(pod) if pod else None)
        for name, members in gangs.items():
            self._regroup(name, members, name in planned)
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
            self.untold.pop(uid, None)
            self.due.pop(uid, None)
            return pod
        if entry is None:
            tried = is_expected(uid) or (bool(pod.claim) and not pod.behind_gate)
            entry = self.entries[uid] = Entry(pod, tried=tried)
            if pod.behind_gate:
                self.untold[uid] = entry
                if uid in self._view.ledger.reservations:  # Room was held for it before it came.
                    self.due[uid] = now
        entry.pod, first_try = pod, not entry.tried
        charge = self._view.ledger.get(uid)
        if self.offers.heard_message(entry) and first_try and self._turn_is_lost(entry):
            self._view.release(uid, Stage.HELD)
        elif pod.nominated and charge is None:  # kube-scheduler would keep that node's CPU for it.
            self.due.setdefault(uid, now)
        if entry.turn and uid not in self._view.ledger.reservations:
            (ends, node), entry.turn = entry.turn, None
            if now >= ends:
                entry.asleep = True
                self.let_down(uid, node)
        return pod

    def _turn_is_lost(self, entry: Entry) -> bool:
        """kube-scheduler refuses the node that is held for it. A gang's plan sees to its own."""
        reservation = self._view.ledger.reservations.get(entry.pod.uid)
        alone = reservation and len(reservation.uids) == 1
        return bool(alone and entry.turn and self.offers.refuses(entry, entry.turn[1]))

    def _ready(self, uid: str) -> Entry | None:
        """Its entry, if the pod wants a place and has none yet."""
        entry, charge = self.entries.get(uid), self._view.ledger.get(uid)
        wants = entry and entry.pod.request and (charge is None or charge.stage is Stage.CLAIMED)
        return entry if wants else None

    def _alone(self, pod: GpuPod) -> Job | None:
        entry = self._ready(pod.uid)
        return Job(pod.uid, (pod,)) if entry and not entry.asleep else None

    def _regroup(self, name: str, changed: Sequence[str], planned: bool) -> None:
        view, gang = self._view, self._view.gangs.get(name)
        jobs = self._gangs[name] = self._gangs.get(name) or GangJobs(name, view, self._ready)
        unfinished = {} if planned else gang.unfinished
        if finishing := unfinished and gang.intact:
            # They may have been in bind when the last leader went, with no refusal to their name.
            for uid in unfinished.keys() & view.unbound.keys() - self.entries.keys():
                self.entries[uid], changed = Entry(view.unbound[uid], tried=True), [*changed, uid]
        for uid in changed:
            jobs.note(uid)
        if planned:
            self.changed_in_plans.update(changed)
            found = jobs.withdrawn()
        else:
            found = jobs.finishing(unfinished) if finishing else jobs.changed(gang, changed)
            (self.partial.add if unfinished else self.partial.discard)(name)
        for key, job in found.items():
            self._stand(key, job)
        before = self.readiness.pop(name, None)
        if jobs.readiness:
            self.readiness[name] = jobs.readiness
            if before and before.refusal != jobs.readiness.refusal:
                self.retell(view.gangs.members.get(name, ()))
        elif before:  # Those that had their room were turned away for want of the others.
            held = (uid for uid in jobs.promised if uid in view.ledger.reservations)
            self.due |= {uid: view.now for uid in held if view.unbound[uid].refusals}
        if not (planned or name in view.gangs.members):
            del self._gangs[name]

    def _stand(self, name: str, job: Job | None) -> None:
        """Put a job in its line, in place of the one of that name."""
        old = self.jobs.pop(name, None)
        self.resuming.pop(name, None)
        if job and job.resumes:
            self.resuming[name] = job
        self.demand.note(name, waits=job is not None)
        if job is None:
            if old:
                self.lines.remove(old)
                self.version += 1
            return
        band = self._band(job)
        self.jobs[name], job.shape = job, self._shape(job, band)
        if old and (job.shape, job.age) == (old.shape, old.age):
            self.lines.renew(job)
            self.version += [pod.uid for pod in job.pods] != [pod.uid for pod in old.pods]
            return
        if old:
            self.lines.remove(old)
        census = self.evaluation.census
        self.lines.add(job, band, lambda: any(census(pod).matters(pod) for pod in job.pods))
        self.version += 1

    def _band(self, job: Job) -> Band:
        claims = self._view.ledger.claims
        only = job.planned or job.resumes or any(pod.uid in claims for pod in job.pods)
        return Band(job.party, job.cards, job.name if only else None)

    def _shape(self, job: Job, band: Band) -> object:
        """Equal for jobs that any cluster would take or refuse alike."""
        pods = [
            (self.evaluation.shape(p), p.may_preempt, p.payer, self.entries[p.uid].ruled_out)
            for p in job.pods
        ]
        # Its gang's domain gives it room that the others have not.
        return band, any(map(domains_of, job.pods)) and job.name, tuple(pods)


def _waits_for_us(pod: GpuPod) -> bool:
    """It names our scheduler, or another that has asked us about it, perhaps before we led."""
    return not pod.gated and (pod.ours or bool(pod.claim) or reached_us(pod.message or ""))
