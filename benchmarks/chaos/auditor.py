"""Judges every pod event that the API server sends. It has no I/O and no clock."""

import math
from collections.abc import Sequence

from benchmarks.audit import BOOKING, Books, Json, has_ended
from benchmarks.chaos.backlog import Backlog, Clocks, holds_room, may_go_first, may_yield
from benchmarks.chaos.batch import BatchJobs
from benchmarks.chaos.evictions import Budgets, Evictions, Suitor
from benchmarks.chaos.facts import (
    RECOVERY_S,
    Findings,
    Violation,
    claim_of,
    condition,
    is_stopping,
    job_of,
    name_of,
    node_of,
    owner_of,
    size_of,
    team_of,
)
from benchmarks.chaos.gangs import Gangs
from benchmarks.chaos.quotas import Hours, Quotas, read_limits
from benchmarks.chaos.starts import Starts

_LOOK_EVERY_S = 0.2
"""At most, for whether each waiting job fits. A break that is shorter may go unnoticed."""
_COUNTED_PAST_GRACE_S = 25
"""The 30 s of docs/teams.md, less the time that a watch may take to show a deletion."""


class Auditor:
    def __init__(
        self, nodes: list[Json], budgets: Sequence[Json] = (), quotas: Sequence[Json] = ()
    ) -> None:
        self.books = Books(nodes)
        self.pods: dict[str, Json] = {}
        """By name, which the campaign never uses twice."""
        self.bound_at: dict[str, float] = {}
        self.dismissed: set[str] = set()
        """Pods that their owner deletes. Any other that is deleted or fails needs a reason."""
        self.stranded: set[str] = set()
        """The Jobs under which a card has failed, which is reason enough to evict them."""
        self.violations = Findings()
        self.longest_wait_s = 0.0
        self.last_booking_at = -math.inf
        self.gangs = Gangs(self.violations)
        self.batch = BatchJobs(self.violations)
        self.budgets = Budgets(budgets, self.violations)
        self.quotas = Quotas(self.books, read_limits(quotas), self.violations)
        self.evictions = Evictions(self.quotas)
        self.hours = Hours(self.books)
        self._backlog = Backlog(self.books)
        self._charged: dict[str, Json] = {}
        self._counted: dict[str, Json] = {}
        """Those of the charged pods that count for their teams."""
        self._uncounted_at: dict[str, float] = {}
        self._staying: dict[str, Json] = {}
        self._settled = Books(nodes)
        """As they will be once the pods that are stopping have gone."""
        self._settled_quotas = Quotas(self.books, read_limits(quotas), Findings())
        self._fitting = Clocks(self._backlog, self.books, self.quotas, holds_room)
        self._about_to_fit = Clocks(
            self._backlog, self._settled, self._settled_quotas, may_go_first
        )
        self.starts = Starts(self.evictions, self._backlog, self._settled, self._settled_quotas)
        self.ticked_at = self._looked_at = -math.inf
        self._changed_at: float | None = None

    @property
    def waiting(self) -> int:
        return sum(len(job.claims) for job in self._backlog.jobs.values())

    @property
    def fitting_since(self) -> float:
        """Since when some waiting job has fitted without a break. Infinite if none fits."""
        return self._fitting.earliest

    @property
    def booked_mib(self) -> int:
        return sum(use.mib for node in self.books.nodes.values() for use in node.booked.values())

    @property
    def usable_mib(self) -> list[int]:
        return [mib for node in self.books.nodes.values() for mib in node.usable.values()]

    def seen(self, pod: Json, now: float) -> None:
        self._look(now)
        name = name_of(pod)
        before, self.pods[name] = self.pods.get(name), pod
        self._follow(pod, now, gone=False)
        if (first := self._charged.get(name)) and _place(first) != _place(pod):
            text = f"had {_place(first)}, has {_place(pod)}"
            self.violations.add(Violation.BOOKING_LOST, name, text)
        if pod["status"].get("reason") == "UnexpectedAdmissionError":
            text = f"has ended: {pod['status'].get('message')}"
            self.violations.add(Violation.BOOKING_LOST, name, text)
        if node_of(pod) and name not in self.bound_at:
            self._book(pod, now)
        if has_ended(pod) or is_stopping(pod):
            self._stop(pod, now, freed=has_ended(pod))
        elif not node_of(pod):
            self._wait(pod, claim_of(before) if before else "", now)

    def gone(self, pod: Json, now: float) -> None:
        self._look(now)
        self.pods.pop(name_of(pod), None)
        self._follow(pod, now, gone=True)
        if not node_of(pod) and name_of(pod) not in self.dismissed:
            self.violations.add(Violation.BOOKING_LOST, name_of(pod), "was deleted while it waited")
        self._stop(pod, now, freed=True)

    def tick(self, now: float, recovered_at: float) -> None:
        self.ticked_at = now
        for name in [name for name, at in self._uncounted_at.items() if at <= now]:
            self._uncount(name, now)
        self._look(now, at_once=True)
        for name, since in self._fitting.since.items():
            waited_s = now - max(since, recovered_at)
            self.longest_wait_s = max(self.longest_wait_s, waited_s)
            if waited_s > RECOVERY_S and name not in self.violations[Violation.LEFT_WAITING]:
                job = self._backlog.jobs[name]
                said = {
                    condition(self.pods[each], "PodScheduled").get("message") for each in job.claims
                }
                text = f"fits {self.books.room_for(job.wish)}; the scheduler says {said}"
                self.violations.add(Violation.LEFT_WAITING, name, text)

    def _follow(self, pod: Json, now: float, *, gone: bool) -> None:
        self.budgets.seen(pod, gone=gone)
        self.batch.pod_seen(pod, now, gone=gone)
        if self.batch.is_dismissed(pod):
            self.dismissed.add(name_of(pod))

    def _wait(self, pod: Json, claimed_before: str, now: float) -> None:
        if self._backlog.waits(pod, now):
            self.evictions.waits(pod)
            if claim_of(pod):
                self.evictions.takes(pod, now)
            self._changed(pod, now)
        self.starts.waits(pod, claimed_before, now)

    def _book(self, pod: Json, now: float) -> None:
        name = name_of(pod)
        self.bound_at[name], self._charged[name], self._staying[name] = now, pod, pod
        if self._leaves(pod, now):
            self.last_booking_at = now
        too_much = self.books.would_over_book(pod)
        self._settled.charge(pod)
        self._settled_quotas.charge(pod)
        self.quotas.charge(pod)
        self._counted[name] = pod
        self.hours.starts(pod, now)
        for fault in self.books.charge(pod):
            self.violations.add(Violation.BOOKING_LOST, name, fault)
        if too_much:
            cards = self.books.nodes[node_of(pod)].over_booked()
            self.violations.add(Violation.OVER_BOOKED, name, "; ".join(cards))
        self.gangs.bound(pod, now)
        self.evictions.takes(pod, now)
        self.starts.takes(pod, now)
        if size_of(pod) == 1 or self.gangs.all[job_of(pod)].was_whole:
            self.starts.started(job_of(pod), now)
        self._changed(pod, now)

    def _stop(self, pod: Json, now: float, *, freed: bool) -> None:
        name = name_of(pod)
        changed = self._leaves(pod, now)
        if changed and name in self.dismissed:
            self.starts.withdrawn(job_of(pod), now)
        if first := self._staying.pop(name, None):
            willing = name in self.dismissed or pod["status"]["phase"] == "Succeeded"
            if not willing:
                self._evicted(pod, now)
            grace_s = pod["metadata"].get("deletionGracePeriodSeconds", math.inf)
            self._uncounted_at[name] = now + grace_s + _COUNTED_PAST_GRACE_S
            self.gangs.stops(pod, now, dismissed=willing)
            self._settle(first, now, willing=willing)
        if last := self._charged.pop(name, None) if freed else None:
            self.books.charge(last, -1)
            self._uncount(name, now)
            self.hours.ends(last, now)
        if changed or first or last:
            self._changed(pod, now)

    def _settle(self, pod: Json, now: float, *, willing: bool) -> None:
        quotas, team = self._settled_quotas, team_of(pod)
        borrowed = quotas.borrows(team, ())
        self._settled.charge(pod, -1)
        quotas.charge(pod, -1)
        if willing and borrowed and not quotas.borrows(team, ()):
            nodes = {node_of(each) for each in self._staying.values() if team_of(each) == team}
            self.starts.ceased_to_borrow(team, nodes, now)

    def _uncount(self, name: str, now: float) -> None:
        self._uncounted_at.pop(name, None)
        if pod := self._counted.pop(name, None):
            self.evictions.uses_less(team_of(pod), now)
            self.quotas.charge(pod, -1)
            self._changed_at = now

    def _evicted(self, pod: Json, now: float) -> None:
        """It must have been marked for it, and go for a waiting job, a failed card or its gang."""
        gang, mark = self.gangs.all.get(job_of(pod)), condition(pod, "DisruptionTarget")
        self.evictions.pods += 1
        if mark and owner_of(pod) in self.stranded:
            return
        if mark and gang and (gang.evicted or gang.dismissed or not gang.was_whole):
            return
        if not mark:
            cause = pod["status"].get("message", "its owner did not delete it")
            self.violations.add(Violation.BOOKING_LOST, name_of(pod), f"has ended: {cause}")
            return
        self._look(now, at_once=True)
        nodes = frozenset(gang.nodes if gang else [node_of(pod)])
        clocks = self._about_to_fit
        suitors = {
            job.name: Suitor(
                job.size > 1 or not clocks.within_quota(job, now),
                now - clocks.since[job.name] if job.name in clocks.since else None,
                may_yield(job, self.quotas),
            )
            for job in self._backlog.jobs.values()
            if self.evictions.may_evict(job.name, pod)
        }
        self.evictions.evicted(pod, nodes, suitors, now)

    def _leaves(self, pod: Json, now: float) -> bool:
        if waited := self._backlog.leaves(pod):
            self.evictions.leaves(pod, now)
        return waited

    def _changed(self, pod: Json, now: float) -> None:
        if job := self._backlog.jobs.get(job_of(pod)):
            job.running = self.gangs.running(job.name)
        self._changed_at = now

    def _look(self, now: float, *, at_once: bool = False) -> None:
        if self._changed_at is not None and (at_once or now - self._looked_at >= _LOOK_EVERY_S):
            self._fitting.update(self._changed_at)
            self._about_to_fit.update(self._changed_at)
            self._looked_at, self._changed_at = now, None


def _place(pod: Json) -> tuple[str | None, str | None]:
    return pod["spec"].get("nodeName"), pod["metadata"].get("annotations", {}).get(BOOKING)
