"""The jobs that wait, and since when each has had room that no other job can be owed.

The API server does not show on which nodes the queue holds room. So each pod that may hold some is
given the one node on which it would be most in the way.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.audit import Books, Json, Wish, wish_of
from benchmarks.chaos.facts import claim_of, job_of, name_of, priority_of, size_of, team_of
from benchmarks.chaos.quotas import Cost, Quotas, dearest

_PROMOTED_AFTER_S = 595
"""The ten minutes of docs/queue.md, less the time that a watch may take to show a new pod."""


@dataclass
class Job:
    """A pod, or the waiting members of a gang, which are all alike."""

    name: str
    team: str
    wish: Wish
    kind: int
    """Equal for equal wishes, and quicker to compare."""
    nodes: frozenset[str]
    """Those on which it could ever run."""
    cost: Cost
    """The most that each of its pods takes of a quota."""
    priority: int
    size: int
    since: float
    claims: dict[str, str] = field(default_factory=dict)
    """By the name of each waiting member: the node on which it has made room, if any."""
    running: int = 0
    """The members that are bound, and not stopping."""

    @property
    def complete(self) -> bool:
        return len(self.claims) + self.running >= self.size

    @property
    def total(self) -> Cost:
        return Cost({unit: len(self.claims) * amount for unit, amount in self.cost.items()})

    def promoted(self, now: float) -> bool:
        aged = now - self.since >= _PROMOTED_AFTER_S
        return aged and len(self.claims) * sum(ask.cards for ask in self.wish.asks) > 1


class Backlog:
    def __init__(self, books: Books) -> None:
        self.jobs: dict[str, Job] = {}
        self._books = books
        self._kinds: dict[Wish, tuple[int, frozenset[str], Cost]] = {}

    def waits(self, pod: Json, now: float) -> bool:
        """Says whether that is news."""
        if (job := self.jobs.get(job_of(pod))) is None:
            wish = wish_of(pod)
            assert wish is not None, f"{name_of(pod)} asks in a form that the audit cannot judge"
            if not wish.asks:
                return False
            if wish not in self._kinds:
                nodes = frozenset(n.name for n in self._books.nodes.values() if n.suits(wish))
                self._kinds[wish] = len(self._kinds), nodes, dearest(self._books, wish)
            kind = self._kinds[wish]
            job = Job(job_of(pod), team_of(pod), wish, *kind, priority_of(pod), size_of(pod), now)
            self.jobs[job.name] = job
        before, job.claims[name_of(pod)] = job.claims.get(name_of(pod)), claim_of(pod)
        return before != claim_of(pod)

    def leaves(self, pod: Json) -> bool:
        job = self.jobs.get(job_of(pod))
        if job is None or job.claims.pop(name_of(pod), None) is None:
            return False
        if not job.claims:
            del self.jobs[job.name]
        return True


Rule = Callable[[Job, Job, float], bool]
"""Whether the first job may keep the second out of room on any node, at this time."""


def holds_room(other: Job, job: Job, now: float) -> bool:
    """As docs/queue.md lists them."""
    ahead = other.priority > job.priority or (
        other.priority == job.priority and other.promoted(now)
    )
    return ahead or other.running > 0


def may_go_first(other: Job, job: Job, now: float) -> bool:
    """Also one of equal priority, whose turn it may be for a few seconds."""
    return other.priority >= job.priority or other.running > 0


def may_yield(job: Job, quotas: Quotas) -> bool:
    """Whether work of any priority can be ahead of it, by a guarantee or a share."""
    return bool(quotas.sharing) and not quotas.guarantees(job.team, job.total)


def may_stand_better(other: Job, job: Job) -> bool:
    """The audit works out no shares, but a team's dearer job is never in a better tier."""
    return other.team != job.team or bool(job.total - other.total)


class Clocks:
    """Since when each job has fitted these books without a break."""

    def __init__(self, backlog: Backlog, books: Books, quotas: Quotas, rule: Rule) -> None:
        self.since: dict[str, float] = {}
        self._backlog = backlog
        self._books = books
        self._quotas = quotas
        self._rule = rule

    @property
    def earliest(self) -> float:
        return min(self.since.values(), default=math.inf)

    def update(self, now: float) -> None:
        jobs, nodes = (
            [job for job in self._backlog.jobs.values() if job.complete],
            self._books.nodes,
        )
        rooms = {
            kind: {name: room for name, node in nodes.items() if (room := node.room(wish))}
            for kind, wish in {job.kind: job.wish for job in jobs}.items()
        }
        answers: dict[object, bool] = {}
        before, self.since = self.since, {}
        for job in jobs:
            standing = job.team, job.priority, job.running, job.promoted(now)
            like = (job.kind, standing, *job.claims.values())
            if like not in answers:
                answers[like] = self._fits(job, rooms[job.kind], jobs, now)
            if answers[like] and self.within_quota(job, now):
                self.since[job.name] = before.get(job.name, now)

    def within_quota(self, job: Job, now: float) -> bool:
        """Beside the jobs that may have been given some of it, or for which it may be kept."""
        yields = may_yield(job, self._quotas)
        for limit in self._quotas.of(job.team):
            left = limit.most - self._quotas.used[limit]
            for other in self._backlog.jobs.values():
                if other.team in limit.teams and (
                    other is job
                    or other.team != job.team
                    or any(other.claims.values())
                    or self._rule(other, job, now)
                    or (yields and may_stand_better(other, job))
                ):
                    left -= len(other.claims) * other.cost[limit.unit]
                    if left < 0:
                        return False
        return True

    def _fits(self, job: Job, rooms: Mapping[str, int], jobs: Sequence[Job], now: float) -> bool:
        if sum(rooms.values()) < len(job.claims):
            return False
        rivals, owed = Counter[frozenset[str]](), self._quotas.owed()
        yields = may_yield(job, self._quotas)
        for other in jobs:
            better = other.team in owed or (yields and may_stand_better(other, job))
            if other is not job and (better or self._rule(other, job, now)):
                rivals[other.nodes] += len(other.claims)
            elif other is not job and any(other.claims.values()):
                rivals.update(frozenset([claim]) for claim in other.claims.values())
        taken = _most_in_the_way(sorted(rooms, key=rooms.__getitem__, reverse=True), rivals)
        return sum(room for name, room in rooms.items() if name not in taken) >= len(job.claims)


def _most_in_the_way(nodes: Iterable[str], rivals: Counter[frozenset[str]]) -> set[str]:
    """Of these nodes, the earliest that can each be given a rival of their own.

    `rivals` counts the pods by the nodes that they could hold.
    """
    given: dict[frozenset[str], list[str]] = {reach: [] for reach in rivals}

    def give(node: str, tried: set[frozenset[str]]) -> bool:
        for reach, held in given.items():
            if node in reach and reach not in tried:
                tried.add(reach)
                if len(held) == rivals[reach]:
                    if (moved := next((each for each in held if give(each, tried)), None)) is None:
                        continue
                    held.remove(moved)
                held.append(node)
                return True
        return False

    return {node for node in nodes if give(node, set())}
