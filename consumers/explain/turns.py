"""The order in which the waiting jobs are likely to start, and why one goes before another.

The scheduler's order says only who is next. Each start raises the use of a team and a person, and
takes from a guarantee, so those behind have to be worked out as if the ones ahead had started.
"""

import heapq
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from consumers.explain.budgets import cards, title
from consumers.explain.sight import ANOTHERS_JOB, Sight
from consumers.scheduler.lines import Job
from consumers.scheduler.order import STARVED, Key, Order
from consumers.scheduler.queue import Queue
from consumers.scheduler.shares import Entitlement, Tier, use_of
from consumers.state.cards import exceeds, total
from consumers.state.recent import Recent
from consumers.state.teams import Account
from consumers.state.view import View
from pipeline.quotas import CARDS, Amounts

_Level = tuple[object, float]
"""A team or a person, with its recent use."""
_FORECAST = "Its number is a forecast, as turns go by use, which changes while pods run."


class _Waiter(NamedTuple):
    job: Job
    key: Key
    levels: list[_Level]
    adds: float
    """To the recent use of its teams and its person, when it starts."""


def forecast(jobs: Sequence[Job], order: Order, queue: Queue) -> Generator[None, None, list[Job]]:
    """`jobs` are in the scheduler's order. It yields wherever it may be paused."""
    quota_cost, shares = queue.evaluation.quota_cost, queue.shares
    spent: dict[Account, Amounts] = {}
    rights: dict[object, tuple[Entitlement, ...]] = {}
    classes: dict[tuple[Tier, int], list[_Waiter]] = {}
    for job in jobs:
        key, team = order.key(job), quota_cost.quotas.team(job.party.payer)
        tier, cost = key[0], quota_cost.least(job.pods)
        # A job with a claim is counted in its team's use already.
        if Tier.FINISHING < tier < Tier.OTHER and not quota_cost.quotas.own(
            (pod.payer, pod.uid) for pod in job.pods
        ):
            if job.shape not in rights:
                rights[job.shape] = shares.standing(job), shares.beyond_guarantee(job)
            spent[team] = after = total([spent.get(team, {}), cost])
            within = (each.tier for each in rights[job.shape] if not exceeds(after, each.left))
            tier = next(within, Tier.OTHER)
        levels = list(zip((*team.path, (team, job.party.person)), key[2], strict=False))
        (started := Recent()).change(cost.get(CARDS, 0), 0)
        waiter = _Waiter(job, key, levels if key[2] > STARVED else [], started.rank(0))
        classes.setdefault((tier, key[1]), []).append(waiter)
        yield None
    found, gained = [], dict[object, float]()
    for _, waiters in sorted(classes.items()):
        waiters.sort(key=lambda each: each.key[2:])
        for each in _in_turns(waiters, 0, gained):
            found.append(each.job)
            yield None
    return found


def _in_turns(
    waiters: Sequence[_Waiter], depth: int, gained: dict[object, float]
) -> Iterator[_Waiter]:
    """It adds each one's use to `gained`. Those that have no level this deep go first."""
    groups: dict[_Level, list[_Waiter]] = {}
    for each in waiters:
        if depth < len(each.levels):
            groups.setdefault(each.levels[depth], []).append(each)
        else:
            yield each
    heap: list[tuple[object, int, _Waiter, Iterator[_Waiter]]] = []

    def place(head: _Waiter) -> object:
        uses = [round(use + gained.get(who, 0), 3) for who, use in head.levels[depth:]]
        return uses, head.key[3:]

    for number, own in enumerate(groups.values()):
        head = next(rest := _in_turns(own, depth + 1, gained))
        heapq.heappush(heap, (place(head), number, head, rest))
    while heap:
        known, number, head, rest = heapq.heappop(heap)
        after: _Waiter | None = head
        # A team's jobs that have been passed over are a group of their own, with the same gain.
        if known == place(head):
            yield head
            who = head.levels[depth][0]
            gained[who], after = gained.get(who, 0) + head.adds, next(rest, None)
        if after:
            heapq.heappush(heap, (place(after), number, after, rest))


def turn_sentences(
    job: Job, waiting: Sequence[Job], order: Order, queue: Queue, view: View, sight: Sight
) -> list[str]:
    """Why the first of the `waiting` goes before this job, or this one before the others."""
    rival = next((each for each in waiting if each.party != job.party), None)
    if job not in waiting or len(waiting) < 2:
        return []
    first, reasons = waiting[0], _Reasons(order, queue, view, sight)
    name = reasons.title
    if first is job:
        return [f"It goes before {name(rival)}, as {reasons.of(job, rival)}."] if rival else []
    text = f"It is the turn of {name(first)}, as {reasons.of(first, job)}."
    return [text, _FORECAST] if rival else [text]


class _Reasons:
    """A team's use may be of namespaces that a tenant does not see, so they get no figures."""

    def __init__(self, order: Order, queue: Queue, view: View, sight: Sight) -> None:
        self._sight = sight
        self._order, self._shares, self._quotas = order, queue.shares, view.quotas
        self._wall_s = view.wall_s(view.now)

    def title(self, job: Job) -> str:
        return job.title if self._sight.sees(job.pods[0].key) else ANOTHERS_JOB

    def _whose(self, name: str, job: Job) -> str:
        return self._sight.name(name, job.pods[0].key)

    def of(self, first: Job, second: Job) -> str:
        one, other = self._order.key(first), self._order.key(second)
        if one[0] < other[0]:
            return self._by_tier(first, second, one[0])
        if one[1] < other[1]:
            return f"a priority of {first.priority} is above {second.priority}"
        if one[2] < other[2] and one[2] <= STARVED:
            if one[2] == STARVED:
                return f"{self.title(first)} has been passed over for too long"
            return f"{self.title(first)} replaces a member of a running gang"
        teams = [self._quotas.team(each.party.payer) for each in (first, second)]
        paths = zip(*(team.path for team in teams), one[2], other[2], strict=False)
        for ours, theirs, use, more in paths:
            if use < more:
                names = self._whose(title(ours), first), self._whose(title(theirs), second)
                return self._by_use(names[0], ours.recent, names[1], theirs.recent)
        if teams[0] is teams[1] and one[2] < other[2]:
            ann, bob = (each.party.person for each in (first, second))
            uses = [teams[0].people.get(name) or Recent() for name in (ann, bob)]
            unknown = "the work of no known person"
            ann, bob = self._whose(ann or unknown, first), self._whose(bob or unknown, second)
            return self._by_use(ann, uses[0], bob, uses[1])
        return "jobs that are equal in all else go by size and age"

    def _by_use(self, name: str, own: Recent, other_name: str, other: Recent) -> str:
        if own.rank(self._wall_s) >= other.rank(self._wall_s):
            return f"that job has waited long, and so counts only a part of the use of {name}"
        text = f"{name} has used less of late than {other_name}"
        if not self._sight.everything:
            return text
        mean, more = (cards(each.mean(self._wall_s)) for each in (own, other))
        now = f"{cards(own.held)} against {cards(other.held)}"
        if float(mean) < float(more):
            text += f": {mean} against {more} card(s)"
            return f"{text} on average" + f", and {now} now" * bool(own.held or other.held)
        if float(cards(own.held)) < float(cards(other.held)):
            return f"{name} holds less than {other_name} now: {now} card(s)"
        return f"{name} has used a little less of late than {other_name}, by under 0.01 cards"

    def _by_tier(self, first: Job, second: Job, tier: Tier) -> str:
        if tier is Tier.FINISHING:
            return "a gang that was left partial is finished first"
        team, other = (self._quotas.team(each.party.payer) for each in (first, second))
        what = "guarantee" if tier is Tier.GUARANTEED else "share"
        text = f"{self._whose(title(team), first)} stays within its {what} with that job"
        if not self._quotas.forest.has_tree or team is other or not self._sight.everything:
            return text
        figures = []
        for job, each in ((first, team), (second, other)):
            scope = self._shares.scope(job)
            used, share = use_of(scope, each.used), self._shares.share(each, scope)
            figures.append(f"uses {cards(used)} card(s) of a share of {cards(share)}")
        return f"{text}: it {figures[0]}, and {title(other)} {figures[1]}"
