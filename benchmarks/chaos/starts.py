"""Whether each eviction is followed by the start of its job. It has no I/O and no clock."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from benchmarks.audit import Books, Json, wish_of
from benchmarks.chaos.backlog import Backlog, Job, may_yield
from benchmarks.chaos.evictions import NOTICE_S, Eviction, Evictions, blinded
from benchmarks.chaos.facts import (
    LARGE_VICTIMS,
    START_WITHIN_S,
    Findings,
    LargeKind,
    Violation,
    claim_of,
    condition,
    job_of,
    name_of,
    node_of,
    priority_of,
    team_of,
)
from benchmarks.chaos.quotas import Quotas
from benchmarks.chaos.timeline import Timeline

_LINES_SHOWN = 40


class Outcome(StrEnum):
    """Of one eviction. The first that holds counts."""

    STARTED = f"started within {START_WITHIN_S} s"
    AFTER_FAULT = f"started within {START_WITHIN_S} s of a fault's end"
    WITHDRAWN = "withdrawn"
    ROOM_TAKEN = "lost the room to a job ahead"
    QUOTA_TAKEN = "lost the quota to a job ahead"
    RIGHT_LOST = "lost its right, as a team ceased to borrow"
    NODE_LOST = "lost the node in a fault"
    OPEN = "still in time at the end"
    VAIN = "in vain"


@dataclass
class _History:
    """Of one job."""

    size: int = 1
    mib: float = math.inf
    nodes: set[str] = field(default_factory=set)
    """All that it has claimed."""
    started_at: float = math.inf
    withdrawn_at: float = math.inf
    losses: list[tuple[float, Outcome]] = field(default_factory=list)
    claim_ends: list[float] = field(default_factory=list)
    notes: list[tuple[float, str]] = field(default_factory=list)
    """From its first claim on, for whoever has to explain a finding."""
    said: str = ""


class Starts:
    """`books` and `quotas` count the pods that are stopping as gone."""

    def __init__(
        self, evictions: Evictions, backlog: Backlog, books: Books, quotas: Quotas
    ) -> None:
        self._evictions = evictions
        self._backlog = backlog
        self._books = books
        self._quotas = quotas
        self._jobs: dict[str, _History] = defaultdict(_History)

    def waits(self, pod: Json, claimed_before: str, now: float) -> None:
        if (job := self._backlog.jobs.get(job_of(pod))) is None:
            return
        history, claim = self._jobs[job.name], claim_of(pod)
        history.size, history.mib = job.size, job.total["mib"]
        if claim != claimed_before:
            history.notes.append((now, f"{name_of(pod)} claims {claim or 'nothing'}"))
            if claimed_before:
                history.claim_ends.append(now)
            if claim:
                history.nodes.add(claim)
                self.takes(pod, now)
        said = condition(pod, "PodScheduled").get("message", "")
        if history.nodes and said and said != history.said:
            history.said = said
            history.notes.append((now, f"the scheduler says of {name_of(pod)}: {said}"))

    def started(self, job: str, now: float) -> None:
        self._jobs[job].started_at = min(now, self._jobs[job].started_at)

    def withdrawn(self, job: str, now: float) -> None:
        self._jobs[job].withdrawn_at = min(now, self._jobs[job].withdrawn_at)

    def takes(self, pod: Json, now: float) -> None:
        """It has claimed a node, or has been bound and charged."""
        if node_of(pod) and not self._books.uses(pod):
            return
        node, verb = node_of(pod) or claim_of(pod), "is bound to" if node_of(pod) else "claims"
        for job in self._backlog.jobs.values():
            history = self._jobs[job.name]
            if job.name == job_of(pod) or not history.nodes:
                continue
            loss = self._loss(job, history, pod)
            if loss and self._is_ahead(pod, job):
                history.losses.append((now, loss))
            text = f"{team_of(pod)}/{job_of(pod)} of priority {priority_of(pod)} {verb} {node}"
            if (loss or node in history.nodes) and text != history.notes[-1][1]:
                history.notes.append((now, text))

    def ceased_to_borrow(self, team: str, nodes: set[str], now: float) -> None:
        """A pod's own end has left the team within its guarantee. The rest run on these nodes."""
        for job in self._backlog.jobs.values():
            history = self._jobs[job.name]
            if job.team != team and nodes.intersection(job.claims.values()):
                history.losses.append((now, Outcome.RIGHT_LOST))
                history.notes.append((now, f"{team} ceases to borrow"))

    def _loss(self, job: Job, history: _History, pod: Json) -> Outcome | None:
        """What the job lacks now that this pod has some of it. A claim does not show its cards."""
        if not node_of(pod):
            return Outcome.ROOM_TAKEN if claim_of(pod) in history.nodes else None
        room = sum(self._books.nodes[node].room(job.wish) for node in history.nodes)
        if node_of(pod) in history.nodes and room < len(job.claims):
            return Outcome.ROOM_TAKEN
        for limit in self._quotas.of(job.team):
            cost = job.total[limit.unit]
            if team_of(pod) in limit.teams and self._quotas.used[limit] + cost > limit.most:
                return Outcome.QUOTA_TAKEN
        return None

    def _is_ahead(self, pod: Json, job: Job) -> bool:
        """By priority, or by a guarantee or a share, unless the job is sure to be guaranteed."""
        quotas, team = self._quotas, team_of(pod)
        cheaper = self._jobs[job_of(pod)].mib < job.total["mib"]
        return priority_of(pod) > job.priority or (
            may_yield(job, quotas) and (team != job.team or cheaper)
        )

    def judge(
        self, findings: Findings, timeline: Timeline, now: float, wall_s: float = 0
    ) -> Counter[Outcome]:
        """`wall_s` more than a time gives the time of day, by which the logs go."""
        counts = Counter[Outcome]()
        for eviction, job in self._evictions.attributed():
            outcomes = {
                name: self._outcome(self._jobs[name], eviction.at, timeline, now)
                for name in self._jobs_of(eviction, job)
            }
            if not outcomes:  # It went for nobody, which another check finds.
                continue
            name = min(outcomes, key=lambda name: list(Outcome).index(outcomes[name]))
            counts[outcomes[name]] += 1
            if outcomes[name] is Outcome.VAIN:
                findings.add(
                    Violation.VAIN_EVICTION, name, self._story(name, eviction, timeline, wall_s)
                )
        return counts

    def _jobs_of(self, eviction: Eviction, named: str | None) -> Iterable[str]:
        """The job that the victim's event names, or else those for which it may have gone."""
        if named:
            return [named]
        here = [name for name in eviction.suitors if self._jobs[name].nodes & eviction.nodes]
        return here or eviction.suitors

    def _outcome(self, history: _History, at: float, timeline: Timeline, now: float) -> Outcome:
        due = timeline.calm_for(START_WITHIN_S, at)
        lost = {loss for when, loss in history.losses if at - NOTICE_S <= when <= due}
        ends = [when for when in history.claim_ends if at <= when <= due]
        holds = {
            Outcome.STARTED: history.started_at <= at + START_WITHIN_S,
            Outcome.AFTER_FAULT: history.started_at <= min(due, now),
            Outcome.WITHDRAWN: history.withdrawn_at <= min(due, now),
            **dict.fromkeys(lost, True),
            Outcome.NODE_LOST: any(
                blinded(timeline.touches, end, end, ("agents", "bus")) for end in ends
            ),
            Outcome.OPEN: now <= due,
        }
        return next((outcome for outcome in Outcome if holds.get(outcome)), Outcome.VAIN)

    def _story(self, job: str, first: Eviction, timeline: Timeline, wall_s: float) -> str:
        history, due = self._jobs[job], timeline.calm_for(START_WITHIN_S, first.at)
        lines = [
            *history.notes,
            *((span.end, f"a fault of {span.target} ends") for span in timeline.spans),
        ]
        for each, named in self._evictions.attributed():
            if job not in self._jobs_of(each, named):
                continue
            who = f"{team_of(each.pod)}/{name_of(each.pod)} of priority {priority_of(each.pod)}"
            lines.append((each.at, f"{who} is evicted from {node_of(each.pod)}"))
        lines = sorted({line for line in lines if first.at - NOTICE_S <= line[0] <= due})
        lines = [*lines[: _LINES_SHOWN // 2], *lines[_LINES_SHOWN // 2 :][-_LINES_SHOWN // 2 :]]
        ends = (history.started_at, "it starts"), (history.withdrawn_at, "it is withdrawn")
        lines += [end for end in ends if math.isfinite(end[0])]
        team, priority = self._evictions.standing[job]
        clock = time.strftime("%H:%M:%S", time.localtime(first.at + wall_s))
        return (
            f"of {team}, with {history.size} pod(s) of priority {priority}, had not started "
            f"{due - first.at:.0f} s after {name_of(first.pod)} was evicted at {clock}"
        ) + "".join(f"\n  {at - first.at:+6.1f} s {text}" for at, text in lines)

    def waits_s(self) -> list[float]:
        """From each job's first eviction to its start."""
        firsts = ((self._jobs[job], each[0].at) for job, each in self._evictions.by_job().items())
        return [job.started_at - at for job, at in firsts if at <= job.started_at < math.inf]

    def large(self) -> Counter[LargeKind]:
        """The jobs that have started after many evictions. A gang that goes is one eviction.

        A victim whose event a fault has lost counts if it can have gone for only one job.
        """
        counts, by_job = Counter[LargeKind](), defaultdict(list)
        for eviction, named in self._evictions.attributed():
            if len(jobs := list(self._jobs_of(eviction, named))) == 1:
                by_job[jobs[0]].append(eviction)
        for job, evictions in by_job.items():
            history, reason = self._jobs[job], max(map(self._evictions.reason, evictions))
            if reason and len(evictions) >= LARGE_VICTIMS and math.isfinite(history.started_at):
                wishes = filter(None, (wish_of(each.pod) for each in evictions))
                whole = all(ask.whole for wish in wishes for ask in wish.asks)
                form = "gang" if history.size > 1 else "cards" if whole else "shares"
                counts[LargeKind(reason, form)] += 1
        return counts
