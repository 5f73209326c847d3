"""Judges each pod that ends against its owner's will. It has no I/O and no clock.

The pod watch shows the moment, and what waited then. The victim's event says for whom it went.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.audit import Json
from benchmarks.chaos.facts import (
    LARGE_TEAMS,
    REASONS,
    RECOVERY_S,
    Findings,
    Touches,
    Violation,
    claim_of,
    condition,
    is_stopping,
    job_of,
    labels_of,
    name_of,
    node_of,
    priority_of,
    team_of,
)
from benchmarks.chaos.quotas import Quotas

NOTICE_S = 2.0
"""Room that appears so shortly before an eviction may not have reached the server's watch."""
_BLINDING_S = {"servers": 2, "wire": 5, "gangs": 5, "api-server": 10, "bus": 10, "agents": 15}
"""After a fault is lifted, so long may pass before a server can use all the room there is."""
_FOR_WHOM = re.compile(r"(?:for|to) (?:the gang )?\S+/(\S+)$|by (?:pod )?([-0-9a-f]{36}) on node")


class Suitor(NamedTuple):
    spreads: bool
    """It may need victims on several nodes: it is a gang, or it lacks quota."""
    fitted_s: float | None
    """For how long it had had other room, counting the pods that were stopping as gone."""
    yields: bool
    """Work of any priority can be ahead of it, by a guarantee or a share."""


class Eviction(NamedTuple):
    at: float
    pod: Json
    nodes: frozenset[str]
    """Its own, or those of its gang."""
    suitors: Mapping[str, Suitor]
    """The waiting jobs that were entitled to evict it."""
    guaranteed_s: float
    """For how long its team had been within its guarantee."""


class Evictions:
    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self.pods = 0
        self._firsts: list[Eviction] = []
        """Of a gang, only the first member to go: the rest are of no use without it."""
        self._evicted_for: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self._jobs: dict[str, str] = {}
        """The job of each pod that has waited, by UID."""
        self.standing: dict[str, tuple[str, int]] = {}
        """The team and priority of each job."""
        self._left_at: dict[str, float] = {}
        self._takers: dict[str, list[tuple[float, int, str]]] = defaultdict(list)
        """By node: when a pod claimed it or was bound to it, its priority and its job."""
        self._borrowed_at: dict[str, float] = {}

    def waits(self, pod: Json) -> None:
        self._jobs[pod["metadata"]["uid"]] = job_of(pod)
        self.standing[job_of(pod)] = team_of(pod), priority_of(pod)

    def leaves(self, pod: Json, now: float) -> None:
        self._left_at[job_of(pod)] = now

    def takes(self, pod: Json, now: float) -> None:
        if priority_of(pod) or job_of(pod) in self.standing:
            self._takers[node_of(pod) or claim_of(pod)].append((now, priority_of(pod), job_of(pod)))

    def uses_less(self, team: str, now: float) -> None:
        """Called before a pod of the team ceases to count."""
        if self._quotas.borrows(team, ()):
            self._borrowed_at[team] = now

    def may_evict(self, job: str, victim: Json) -> bool:
        team, priority = self.standing[job]
        return self._quotas.may_evict(team, team_of(victim), priority - priority_of(victim))

    def evicted(
        self, pod: Json, nodes: frozenset[str], suitors: Mapping[str, Suitor], now: float
    ) -> None:
        borrows = self._quotas.borrows(team_of(pod), nodes)
        since = now if borrows else self._borrowed_at.get(team_of(pod), -math.inf)
        self._firsts.append(Eviction(now, pod, nodes, suitors, now - since))

    def event(self, event: Json) -> None:
        """Of another namespace's job it has only the UID of a pod."""
        whom, uid = _FOR_WHOM.search(event.get("message", "")), event.get("related", {}).get("uid")
        if event.get("reason") in REASONS and (whom or uid):
            job = (whom and whom[1]) or self._jobs.get(whom[2] if whom else uid, "")
            self._evicted_for.setdefault(event["involvedObject"]["name"], job)
            self._reasons.setdefault(event["involvedObject"]["name"], event["reason"])

    def reason(self, eviction: Eviction) -> str:
        return self._reasons.get(name_of(eviction.pod), "")

    def judge(self, findings: Findings, touches: Touches) -> Counter[str]:
        """Returns how many were excused, by the reason."""
        counts = Counter[str]()
        for eviction, job in self.attributed():
            times = [s.fitted_s for name, s in eviction.suitors.items() if job in (name, None)]
            if None in times:
                continue
            # A job that no longer waited then has had no need of room since it left.
            left_at = max((at for at in self._left(job, eviction) if at <= eviction.at), default=0)
            fitted_s = min((time or 0 for time in times), default=eviction.at - left_at)
            if not (times or left_at):
                findings.add(
                    Violation.BOOKING_LOST,
                    name_of(eviction.pod),
                    "went for nobody who may evict it",
                )
            elif fitted_s <= NOTICE_S:
                counts[f"beside room under {NOTICE_S:g} s old"] += 1
            elif blinded(touches, eviction.at - NOTICE_S, eviction.at):
                counts["beside room that a fault hid"] += 1
            else:
                text = f"went for {job}, which had had room for {fitted_s:.1f} s"
                findings.add(Violation.NEEDLESS_EVICTION, name_of(eviction.pod), text)
        for job, evictions in self.by_job().items():
            counts.update(self._judge_nodes(job, evictions, findings, touches))
        for job, each in self._between_teams():
            team, taker = team_of(each.pod), self.standing[job][0]
            if (
                self._quotas.heeds(taker, team, each.nodes)
                and each.guaranteed_s > NOTICE_S
                and not blinded(touches, each.at - NOTICE_S, each.at)
            ):
                text = f"of {team}, within it for {each.guaranteed_s:.1f} s, went for {taker}/{job}"
                findings.add(Violation.GUARANTEE_TAKEN, name_of(each.pod), text)
        return counts

    def _between_teams(self) -> Iterator[tuple[str, Eviction]]:
        for each, job in self.attributed():
            if job in self.standing and self.standing[job][0] != team_of(each.pod):
                yield job, each

    def reclaimers(self) -> Counter[str]:
        """How many jobs of the tree's teams evicted for each kind of other team."""
        tree = self._quotas.in_tree
        jobs = {
            (job, "in the tree" if team_of(each.pod) in tree else "outside it")
            for job, each in self._between_teams()
            if self.standing[job][0] in tree
        }
        return Counter(where for _, where in jobs)

    @property
    def preemptors(self) -> int:
        """Apart from the staged ones."""
        teams = (self.standing.get(job, ("", 0))[0] for job in self.by_job())
        return sum(team not in LARGE_TEAMS for team in teams)

    def by_job(self) -> dict[str, list[Eviction]]:
        found = defaultdict(list)
        for eviction, job in self.attributed():
            if job:
                found[job].append(eviction)
        return found

    def attributed(self) -> Iterator[tuple[Eviction, str | None]]:
        """A fault can cost a victim its event."""
        return ((each, self._evicted_for.get(name_of(each.pod))) for each in self._firsts)

    def _left(self, job: str | None, eviction: Eviction) -> Iterator[float]:
        for name, at in self._left_at.items():
            if job in (name, None) and self.may_evict(name, eviction.pod):
                yield at

    def _judge_nodes(
        self, job: str, evictions: Sequence[Eviction], findings: Findings, touches: Touches
    ) -> Iterator[str]:
        """A claim ends if a pod ahead takes its room, its node is lost, or an outage stalls it."""
        home, last, spreads, yields = evictions[0].nodes, evictions[0].at, False, False
        for each in evictions:
            spreads |= job in each.suitors and each.suitors[job].spreads
            yields |= job in each.suitors and each.suitors[job].yields
            if spreads and not home & each.nodes:
                yield "on a second node, for a gang or a quota"
            elif not home & each.nodes:
                takers = [taker for node in home for taker in self._takers[node]]
                higher = (
                    at
                    for at, priority, taker in takers
                    if priority > self.standing[job][1] or (yields and taker != job)
                )
                stalled = each.at - last > RECOVERY_S and touches(last, each.at, _BLINDING_S)
                if any(last - NOTICE_S <= at <= each.at + NOTICE_S for at in higher):
                    yield "on a second node, as a pod ahead took the first"
                elif stalled or blinded(touches, last, each.at, ("agents", "bus")):
                    yield "on a second node, as a fault took the first"
                else:
                    text = (
                        f"evicted on {min(home)}, and then {name_of(each.pod)} on {min(each.nodes)}"
                    )
                    findings.add(Violation.TWO_NODES, job, text)
            home, last = home & each.nodes or each.nodes, each.at


def blinded(
    touches: Touches, start: float, end: float, targets: Sequence[str] = tuple(_BLINDING_S)
) -> bool:
    return any(touches(start - _BLINDING_S[target], end, {target}) for target in targets)


class Budgets:
    """PodDisruptionBudgets with a `minAvailable`. Owners too must evict the pods under them."""

    def __init__(self, budgets: Sequence[Json], findings: Findings) -> None:
        self.disruptions = 0
        self._budgets = budgets
        self._findings = findings
        self._healthy: dict[int, set[str]] = defaultdict(set)

    def covers(self, pod: Json) -> bool:
        return any(_covers(budget, pod) for budget in self._budgets)

    def seen(self, pod: Json, *, gone: bool = False) -> None:
        for at, budget in enumerate(self._budgets):
            if not _covers(budget, pod):
                continue
            healthy, least = self._healthy[at], budget["spec"]["minAvailable"]
            if not (gone or is_stopping(pod)) and condition(pod, "Ready").get("status") == "True":
                healthy.add(name_of(pod))
            elif name_of(pod) in healthy:
                healthy.remove(name_of(pod))
                self.disruptions += 1
                if len(healthy) < least:
                    text = f"left {len(healthy)} ready, of at least {least}"
                    self._findings.add(Violation.OVER_BUDGET, name_of(pod), text)


def _covers(budget: Json, pod: Json) -> bool:
    same = budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
    return bool(
        same and budget["spec"]["selector"]["matchLabels"].items() <= labels_of(pod).items()
    )
