"""Whom a waiting job may evict. Each reason to make room is one small rule for the one search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from consumers.placement.evaluation import Placed
from consumers.placement.quota import QuotaCost, covered
from consumers.scheduler.actions import Cause
from consumers.scheduler.lines import Job
from consumers.state.ledger import Charge
from consumers.state.quotas import Account, Room, namespace_of, tightest, total
from consumers.state.replacements import ExpectedReplacement, stand_in_for
from consumers.state.view import View
from pipeline.kube.stamps import seconds
from pipeline.quotas import Amounts

_FRESH_FOR_S = 2.0
_REPLACED_WITHIN_S = 420.0
"""After its grace period. A Job's controller may back off for six minutes."""

Cost = tuple[float, ...]


class VictimRule:
    """This one lets nobody go, so only pods that are stopping anyway make room."""

    cause = Cause.PRIORITY
    text = "Evicted to make room on a GPU of {node} for {job}"
    enough_nodes: float = 50
    """The search ends once so many nodes would do, as kube-scheduler's own does."""
    takes_plain_pods = False
    """Pods without GPUs may go too, and not only with their gangs."""
    heads_stay = False

    def allows(self, victims: Sequence[Charge]) -> bool:
        """Whether all of these may go together. If they may not, no larger set may."""
        return not victims

    def cost(self, victims: Sequence[Charge]) -> Cost:
        """The lowest is chosen: by the highest priority that is hit, and then the fewest pods."""
        priorities = [charge.priority for charge in victims]
        return max(priorities, default=-inf), len(victims), sum(priorities), sum(map(size, victims))

    def limit(self, room: Room) -> Room:
        """What the job's cards may cost, given what its quota allows."""
        return room

    def accepts(self, placed: Sequence[Placed], victims: Sequence[Charge]) -> bool:
        """The last word on a whole choice."""
        return True

    def prepare(self, victims: Sequence[Charge]) -> None:
        """The room is claimed for the choice that was accepted last, and the victims go next."""


def size(charge: Charge) -> int:
    """How much GPU it has, to tell a large victim from a small one."""
    return sum(load.memory_mib for load in charge.loads.values()) or charge.whole_cards


class _Borrowed(NamedTuple):
    """What may be taken from each team."""

    teams: Mapping[str, Account]
    spare: Mapping[Account, Amounts]
    """Only of the teams and units that are over."""
    price: Callable[[Charge], Amounts]

    def allows(self, victims: Iterable[Charge]) -> bool:
        """No team falls below what it is owed, in some unit that each of its victims takes."""
        by_team: dict[Account, list[Amounts]] = {}
        for charge in filter(size, victims):
            team = self.teams.get(namespace_of(charge))
            if team is None or team not in self.spare:
                return False
            by_team.setdefault(team, []).append(self.price(charge))
        return all(
            any(
                all(cost.get(unit) for cost in costs) and sum(c[unit] for c in costs) <= spare
                for unit, spare in self.spare[team].items()
            )
            for team, costs in by_team.items()
        )

    def over(self, charge: Charge) -> float:
        """How far its team is over, as a part of its guarantee."""
        team = self.teams.get(namespace_of(charge))
        spare = self.spare.get(team, {}) if team else {}
        return max((n / (team.min[u] or 1) for u, n in spare.items() if team), default=0)


class PriorityRule(VictimRule):
    """Lower priorities go, but never at the cost of another team's guarantee."""

    takes_plain_pods = True

    def __init__(self, job: Job, borrowed: _Borrowed, *, guaranteed: bool) -> None:
        self._priority, self._borrowed = job.priority, borrowed
        self._team = borrowed.teams.get(job.pods[0].namespace)
        self._borrows = self._team is not None and not guaranteed

    def allows(self, victims: Sequence[Charge]) -> bool:
        if any(charge.priority >= self._priority for charge in victims):
            return False
        if not (teams := self._borrowed.teams):
            return True
        others = [c for c in victims if size(c) and teams.get(namespace_of(c)) is not self._team]
        if others and self._borrows:
            return False
        return self._borrowed.allows(c for c in others if namespace_of(c) in teams)


class BorrowedRule(VictimRule):
    """What other teams have borrowed goes, at any priority."""

    cause = Cause.BORROWED
    text = "Evicted as its team had borrowed GPU quota that is owed to {job}"

    def __init__(self, borrowed: _Borrowed, owed: Amounts) -> None:
        self._borrowed, self._owed = borrowed, owed

    def allows(self, victims: Sequence[Charge]) -> bool:
        return self._borrowed.allows(victims)

    def cost(self, victims: Sequence[Charge]) -> Cost:
        """The fewest go. Then the team that is furthest over, a low priority, and the newest."""
        worth = (
            (-self._borrowed.over(c), c.priority, -seconds(c.started_at) if c.started_at else -inf)
            for c in victims
        )
        return len(victims), *max(worth, default=()), *super().cost(victims)

    def limit(self, room: Room) -> Room:
        return Room(tightest(room.own, self._owed), room.pool)


class IdleRule(VictimRule):
    """Pods that have agreed to it go once they have been idle for their time."""

    cause = Cause.IDLE
    text = "Evicted while idle, to make room on a GPU of {node} for {job}"
    heads_stay = True
    """No load is known of a pod without GPUs, so it never counts as idle."""

    def __init__(self, view: View, priority: int) -> None:
        self._view, self._priority = view, priority

    def allows(self, victims: Sequence[Charge]) -> bool:
        return all(c.priority <= self._priority and _is_idle(self._view, c.uid) for c in victims)

    def prepare(self, victims: Sequence[Charge]) -> None:
        view = self._view
        for pod in (pod for charge in victims if (pod := view.pods[charge.uid]).controller):
            until = view.now + pod.grace_s + _REPLACED_WITHIN_S
            view.expect_replacement(ExpectedReplacement(stand_in_for(pod), "idle", until))


def _is_idle(view: View, uid: str) -> bool:
    after_s = view.consents.reclaimable.get(uid)
    return after_s is not None and (view.use.idle_for(uid, view.now) or 0) >= after_s


class _Standing(NamedTuple):
    over_guarantee: _Borrowed
    over_fair_part: _Borrowed
    fair_parts: Mapping[Account, Amounts]


class Rights:
    """Gives a job its rules. They are asked for every line at every step, so they are cheap."""

    def __init__(self, view: View, quota_cost: QuotaCost) -> None:
        self._view = view
        self._quota_cost = quota_cost
        self._known: tuple[object, _Standing] | None = None
        self._lowest_idle, self._looked_at = inf, -inf

    def to_idle_pods(self, job: Job) -> IdleRule | None:
        view = self._view
        if not view.consents.reclaimable:
            return None
        if view.now - self._looked_at >= _FRESH_FOR_S:
            idle = (view.pods[uid] for uid in view.consents.reclaimable if _is_idle(view, uid))
            self._lowest_idle = min((pod.priority for pod in idle), default=inf)
            self._looked_at = view.now
        return IdleRule(view, job.priority) if self._lowest_idle <= job.priority else None

    def to_borrowed_quota(self, job: Job) -> BorrowedRule | None:
        """For a job within its guarantee, or else within its fair part of what is lent."""
        namespace, quotas = job.pods[0].namespace, self._quota_cost.quotas
        if namespace not in quotas.teams or not self._standing().over_guarantee.spare:
            return None
        over_guarantee, over_fair_part, fair_parts = self._standing()
        least = self._quota_cost.least(job.pods)
        owed = quotas.guarantee(namespace, [pod.uid for pod in job.pods])
        if covered(least, owed):
            return BorrowedRule(over_guarantee, owed)
        owed = total([owed, fair_parts[quotas.teams[namespace]]])
        within = over_fair_part.spare and covered(least, owed)
        return BorrowedRule(over_fair_part, owed) if within else None

    def by_priority(self, job: Job) -> PriorityRule | None:
        view = self._view
        if job.priority <= min((*view.ledger.priorities, *view.residents.priorities), default=inf):
            return None
        guaranteed = self._quota_cost.guaranteed(job.pods)
        return PriorityRule(job, self._standing().over_guarantee, guaranteed=guaranteed)

    def _standing(self) -> _Standing:
        quotas = self._quota_cost.quotas
        if self._known is None or self._known[0] != (quotas.edition, quotas.changes):
            parts, over_min, over_fair = quotas.fair_parts(), {}, {}
            leaving = self._leaving()
            for team, part in parts.items():
                left = total([team.unused(), *leaving.get(team, ())])
                if over := {u: -left[u] for u in team.min if left[u] < 0}:
                    over_min[team] = over
                if over := {u: n - part[u] for u, n in over.items() if n > part[u]}:
                    over_fair[team] = over
            one, other = (_Borrowed(quotas.teams, s, quotas.cost) for s in (over_min, over_fair))
            self._known = (quotas.edition, quotas.changes), _Standing(one, other, parts)
        return self._known[1]

    def _leaving(self) -> dict[Account, list[Amounts]]:
        """What each team is about to give back, or has yet to get, and so cannot lose."""
        view, quotas, found = self._view, self._quota_cost.quotas, dict[Account, list[Amounts]]()
        uids = (*view.stopping.leaving(), *view.ledger.claims) if quotas.teams else ()
        for namespace, cost in quotas.priced(filter(None, map(view.ledger.get, uids))).values():
            if team := quotas.teams.get(namespace):
                found.setdefault(team, []).append(cost)
        return found
