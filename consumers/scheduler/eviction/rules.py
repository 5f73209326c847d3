"""Whom a waiting job may evict. Each reason to make room is one small rule for the one search."""

from collections.abc import Sequence
from math import inf

from consumers.placement.evaluation import Placed
from consumers.placement.quota import QuotaCost
from consumers.scheduler.eviction.lending import Lent
from consumers.scheduler.lines import Job
from consumers.scheduler.shares import Shares, Tier
from consumers.state.cards import exceeds, tightest
from consumers.state.ledger import Charge
from consumers.state.quotas import Room
from consumers.state.replacements import ExpectedReplacement, stand_in_for
from consumers.state.view import View
from pipeline.evictions import Cause
from pipeline.quotas import CARDS, NAMESPACE, Amounts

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

    def still_allows(self, rest: Sequence[Charge], *, begun: bool) -> bool:
        """Asked before each group of victims goes, about those that still run."""
        return begun or self.allows(rest)

    def in_order(self, victims: Sequence[Charge]) -> Sequence[Charge]:
        """As they are to go. A gang's members stay together."""
        return victims

    def cost(self, victims: Sequence[Charge]) -> Cost:
        """The lowest is chosen: by the highest priority that is hit, and then the fewest pods."""
        priorities = [charge.priority for charge in victims]
        return max(priorities, default=-inf), len(victims), sum(priorities), sum(map(size, victims))

    def least_cost(self, candidates: Sequence[Charge], cards: int) -> Cost | None:
        """No victims among these, of one node, empty so many cards for less. None if none do."""
        return min((self.cost([charge]) for charge in candidates), default=None)

    def limit(self, room: Room | None) -> Room | None:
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


class _GuaranteeRule(VictimRule):
    """It reads what other teams use, which falls whenever one of their pods ends."""

    _lent: Lent | None

    def still_allows(self, rest: Sequence[Charge], *, begun: bool) -> bool:
        """Once some have gone, only a guarantee is reason enough to waste that."""
        if lent := self._lent:
            lent.forget_use()
            if begun:
                return lent.are_lent(list(filter(size, rest)), to_guarantee=True)
        return super().still_allows(rest, begun=begun)

    def in_order(self, victims: Sequence[Charge]) -> Sequence[Charge]:
        return self._lent.smallest_first(victims) if self._lent else victims


class PriorityRule(_GuaranteeRule):
    """Lower priorities go, but never at the cost of what another team is owed."""

    takes_plain_pods = True

    def __init__(self, job: Job, lent: Lent | None, owed: Amounts | None = None) -> None:
        """`lent` is None where there are no quotas."""
        self._priority, self._lent, self._owed = job.priority, lent, owed

    def allows(self, victims: Sequence[Charge]) -> bool:
        if any(charge.priority >= self._priority for charge in victims):
            return False
        if (lent := self._lent) is None:
            return True
        victims = list(filter(size, victims))
        if any(lent.exempt(charge) or lent.too_young(charge, reclaim=False) for charge in victims):
            return False
        others = [charge for charge in victims if lent.team_of(charge) is not lent.team]
        if any(lent.too_young(charge, reclaim=True) for charge in others):
            return False
        if others and lent.team.quota.kind != NAMESPACE and not lent.guaranteed:
            return False
        in_trees = [charge for charge in others if lent.team_of(charge).quota.in_tree]
        elastic = [charge for charge in others if lent.team_of(charge).quota.elastic]
        return lent.are_lent(elastic, to_guarantee=True) and lent.are_lent(
            in_trees, to_guarantee=lent.guaranteed
        )

    def accepts(self, placed: Sequence[Placed], victims: Sequence[Charge]) -> bool:
        """Another team's pods go only for cards that the job's guarantee covers."""
        lent = self._lent
        if not (lent and lent.team.quota.in_tree and self._owed):
            return True
        own = all(lent.team_of(charge) is lent.team for charge in filter(size, victims))
        return own or not exceeds(lent.cost_of(placed), self._owed)


class BorrowedRule(_GuaranteeRule):
    """What other teams have been lent goes, at any priority."""

    cause = Cause.BORROWED
    text = "Evicted as its team had borrowed GPU quota that is owed to {job}"
    _lent: Lent

    def __init__(self, lent: Lent, owed: Amounts, *, to_guarantee: bool) -> None:
        """Other teams keep their shares; or with `to_guarantee`, only their guarantees."""
        self._lent, self._owed, self._to_guarantee = lent, owed, to_guarantee

    def allows(self, victims: Sequence[Charge]) -> bool:
        lent = self._lent
        if any(lent.exempt(charge) or lent.too_young(charge, reclaim=True) for charge in victims):
            return False
        return lent.may_take(victims, to_guarantee=self._to_guarantee)

    def cost(self, victims: Sequence[Charge]) -> Cost:
        """Within each team the lowest priority goes first. Then the least work is lost."""
        lent, taken = self._lent, list(filter(size, victims))
        rank, over = (max(map(each, taken), default=0) for each in (lent.rank, lent.over))
        return rank, sum(map(lent.work, taken)), len(victims), -over, *super().cost(victims)

    def least_cost(self, candidates: Sequence[Charge], cards: int) -> Cost | None:
        if not candidates:
            return None
        lent = self._lent
        if cards <= 1:
            return self.cost([min(candidates, key=lambda each: (lent.rank(each), lent.work(each)))])
        work = lent.least_work(candidates, cards)
        return None if work is None else (min(map(lent.rank, candidates)), work)

    def limit(self, room: Room | None) -> Room:
        return Room(tightest(room.own, self._owed), room.pool) if room else Room(self._owed, {})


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


class Rights:
    """Gives a job its rules. They are asked for every line at every step, so they are cheap."""

    def __init__(self, view: View, quota_cost: QuotaCost, shares: Shares, overdue_s: float) -> None:
        self._view, self._overdue_s = view, overdue_s
        self._quota_cost, self._shares = quota_cost, shares
        self._moment: object = None
        self._lending: dict[object, bool] = {}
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

    def to_its_share(self, job: Job) -> BorrowedRule | None:
        """In a tree a guarantee tries this first, as a team below its share would evict in turn."""
        standing, team = self._shares.standing(job), self._view.quotas.team(job.party.payer)
        guaranteed = standing.tier is Tier.GUARANTEED
        if not standing.reclaims or (team.quota.elastic and guaranteed):
            return None
        overdue = self._view.wall_s(self._view.now) - job.queued_s >= self._overdue_s
        if team.quota.in_tree and not (guaranteed or overdue) and self._shares.was_content(job):
            return None  # A pod's end evicts nobody.
        if (rule := self._borrowed(job, standing.left, to_guarantee=False)) is None:
            self._shares.be_content(job)
        return rule

    def to_its_guarantee(self, job: Job) -> BorrowedRule | None:
        """A job within its team's share may draw on a parent's guarantee."""
        if not (standing := self._shares.standing(job)).reclaims:
            return None
        for team in reversed(self._view.quotas.team(job.party.payer).path):
            if (owed := self._quota_cost.owed(job.pods, team)) is not None:
                return self._borrowed(job, tightest(owed, standing.left), to_guarantee=True)
        return None

    def to_its_model(self, job: Job) -> BorrowedRule | None:
        """A guarantee of any model must not sit on the cards that are another's by name."""
        quotas, team = self._view.quotas, self._view.quotas.team(job.party.payer)
        if not (team.quota.in_tree and team.guarantee.named) or quotas.overdrawn:
            return None
        owed = team.guarantee.named.left(self._quota_cost.used_beside(job.pods, team))
        within = self._quota_cost.affords(job.pods, owed)
        return self._borrowed(job, owed, to_guarantee=True, by_name=True) if within else None

    def by_priority(self, job: Job) -> PriorityRule | None:
        view = self._view
        if job.priority <= min((*view.ledger.priorities, *view.residents.priorities), default=inf):
            return None
        if not (view.quotas.forest.has_tree or view.quotas.forest.elastic):
            return PriorityRule(job, None)
        return PriorityRule(job, self._lent(job), self._quota_cost.owed(job.pods))

    def _borrowed(
        self, job: Job, owed: Amounts, *, to_guarantee: bool, by_name: bool = False
    ) -> BorrowedRule | None:
        if self._moment != self._shares.moment:
            self._moment, self._lending = self._shares.moment, {}
        lent, cost = self._lent(job, by_name=by_name), self._quota_cost.least(job.pods)
        like = job.party.payer, self._shares.scope(job), cost[CARDS], lent.guaranteed
        if (case := (like, to_guarantee, by_name)) not in self._lending:
            self._lending[case] = lent.exists(to_guarantee=to_guarantee)
        return BorrowedRule(lent, owed, to_guarantee=to_guarantee) if self._lending[case] else None

    def _lent(self, job: Job, *, by_name: bool = False) -> Lent:
        return Lent(
            self._view,
            self._shares,
            self._quota_cost,
            job,
            overdue_s=self._overdue_s,
            by_name=by_name,
        )
