"""What other teams have been lent, and which of their pods one job may take it back from."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import inf

from consumers.placement.evaluation import Placed
from consumers.placement.quota import QuotaCost
from consumers.scheduler.lines import Job
from consumers.scheduler.shares import Shares, use_of
from consumers.state.cards import less, total
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import charge_for
from consumers.state.spending import Priced
from consumers.state.teams import Account
from consumers.state.view import View
from pipeline.kube.stamps import seconds
from pipeline.quotas import CARDS, KAI_QUEUE, Amounts
from pipeline.teams import Payer

_CRITICAL = 2_000_000_000
"""The priority of `system-cluster-critical`."""
_START_S = 60.0
"""What it costs to start a pod again, however young it is."""
CHEAP_FOR_S = 4 * 3600.0
"""A share, unlike a guarantee, is at first taken only from younger pods. That loses far less
work."""
PATIENCE = 4
"""Older pods go once the job has waited so many times as long as makes it overdue."""


class Lent:
    """It reads each team's use once, so make a new one for each decision."""

    def __init__(
        self,
        view: View,
        shares: Shares,
        quota_cost: QuotaCost,
        job: Job,
        *,
        overdue_s: float = inf,
        by_name: bool = False,
    ) -> None:
        """With `by_name`, a guarantee covers only the models that it names, and none by `*`."""
        self._view, self._shares, self._quota_cost, self._job = view, shares, quota_cost, job
        self._overdue_s, self._by_name = overdue_s, by_name
        self._quotas = view.quotas
        self._wall_s = view.wall_s(view.now)
        self.team = view.quotas.team(job.pods[0].payer)
        self.guaranteed = quota_cost.guaranteed(job.pods)
        self._staying: dict[Account, Amounts] = {}
        self._rights: dict[tuple[Account, ...], tuple[bool, bool]] = {}
        self._lowest: dict[Account, int] = {}
        self._runtimes: dict[tuple[Payer, bool], float] = {}
        self._alone: dict[object, bool] = {}
        self._over: dict[Payer, float] = {}

    def forget_use(self) -> None:
        """Read it again, as pods may have ended since."""
        self._staying, self._alone = {}, {}
        vars(self).pop("_leaving", None)

    def team_of(self, charge: Charge) -> Account:
        return self._quotas.team(charge.payer)

    def cost_of(self, placed: Iterable[Placed]) -> Amounts:
        return total(self._quotas.cost(charge_for(*each, Stage.CLAIMED)) for each in placed)

    def exempt(self, charge: Charge) -> bool:
        """No team takes a system-critical pod, or one that the operator has left out."""
        pod = self._view.pods.get(charge.uid)
        return charge.priority >= _CRITICAL or bool(pod and not (pod.ours or charge.assignment))

    def too_young(self, charge: Charge, *, reclaim: bool) -> bool:
        return self.young_for_s(charge, reclaim=reclaim) > 0

    def too_dear(self, charge: Charge) -> bool:
        """For a share, until the job has waited for long."""
        patient = self._wall_s - self._job.queued_s < PATIENCE * self._overdue_s
        if not patient or self.team.quota.kind == KAI_QUEUE or self.age_s(charge) <= CHEAP_FOR_S:
            return False
        # A team that is over its limit, as when a window has closed, is owed no patience.
        lefts = (less(each.max, each.used) for each in self.team_of(charge).path)
        return all(left >= 0 for each in lefts for left in each.values())

    def young_for_s(self, charge: Charge, *, reclaim: bool) -> float:
        if (case := (charge.payer, reclaim)) not in self._runtimes:
            path = (team := self.team_of(charge)).path
            if reclaim and team.quota.kind == KAI_QUEUE:  # KAI takes the time of its whole branch.
                path = path[: len(path) - len(team.apart_from(self.team)) + 1]
            quotas = (each.quota for each in reversed(path))
            times = (q.reclaim_after_s if reclaim else q.preempt_after_s for q in quotas)
            self._runtimes[case] = next((each for each in times if each is not None), 0)
        return (least_s := self._runtimes[case]) and least_s - self.age_s(charge)

    def age_s(self, charge: Charge) -> float:
        start = seconds(charge.started_at) if charge.started_at else charge.bound_at or inf
        return max(0.0, self._wall_s - start)

    def work(self, charge: Charge) -> float:
        """What its eviction loses, in seconds of a thousandth of a card."""
        worked_s = self.age_s(charge) + _START_S if charge.started_at else 0
        return self._cost(charge).get(CARDS, 0) * worked_s

    def least_work(self, charges: Iterable[Charge], cards: int) -> float | None:
        """No choice of these pods frees so many cards for less. None if all would not."""
        lacking, work = cards, 0.0
        # However small a share is, its end may empty each of its cards.
        frees = ((len(c.loads) or c.whole_cards, self.work(c)) for c in charges)
        for freed, cost in sorted(frees, key=lambda each: each[1] / (each[0] or 1)):
            work += cost * min(1, lacking / (freed or 1))
            if (lacking := lacking - freed) <= 0:
                return work
        return None

    def over(self, charge: Charge) -> float:
        """How far its team is over its guarantee, as a part of that."""
        if charge.payer not in self._over:
            team = self.team_of(charge)
            whole, borrowed = sum(team.min.values()), team.guarantee.borrowed(team.used)
            parts = (amount / (team.min.get(unit, whole) or 1) for unit, amount in borrowed.items())
            self._over[charge.payer] = max(parts, default=0)
        return self._over[charge.payer]

    def rank(self, charge: Charge) -> int:
        """By how much it outranks its team's lowest pod, which its replacement would evict."""
        if not self._lowest:
            for each in self._view.ledger if len(self._view.ledger.priorities) > 1 else [charge]:
                team = self.team_of(each)
                self._lowest[team] = min(each.priority, self._lowest.get(team, each.priority))
        return charge.priority - self._lowest.get(self.team_of(charge), charge.priority)

    def exists(self, *, to_guarantee: bool) -> bool:
        """Whether any team has something that the job might take."""
        return any(
            self._reaches(team, -inf, to_guarantee=to_guarantee)
            and self._is_over(team, team.used, None, to_guarantee=to_guarantee)
            for team in map(self._quotas.team, self._quotas.costs)
        )

    def may_take(self, victims: Sequence[Charge], *, to_guarantee: bool) -> bool:
        """Whether the job's right reaches them, down to each team's share or to its guarantee."""
        if not to_guarantee and any(self.too_dear(c) for c in victims if self._cost(c)):
            return False
        case = None
        if len(victims) == 1:  # A search asks this of every pod in the cluster, and most are alike.
            (one,) = victims
            traits = one.payer, one.priority, self._has_its_turn(one)
            case = *traits, to_guarantee, *self._cost(one).items()
            if case in self._alone:
                return self._alone[case]
        victims = [charge for charge in victims if self._cost(charge)]
        found = all(
            self._reaches(self.team_of(charge), charge.priority, to_guarantee=to_guarantee)
            for charge in victims
        ) and self.are_lent(victims, to_guarantee=to_guarantee)
        if case:
            self._alone[case] = found
        return found

    def are_lent(self, victims: Sequence[Charge], *, to_guarantee: bool) -> bool:
        """Whether, as each job of them goes, its team still has more than it is owed.

        So the last may take a team below that. It would otherwise keep any amount in one gang.
        """
        taken: dict[Account, Amounts] = {}
        for charge, cost in sorted(self._jobs_of(victims), key=lambda job: job[1].get(CARDS, 0)):
            team = self.team_of(charge)
            if not to_guarantee and team.quota.in_tree and self._has_its_turn(charge):
                scope = self._shares.scope(self._job)
                if use_of(scope, less(self._use_of(team), cost)) < self._shares.share(team, scope):
                    return False
            for account in team.apart_from(self.team):
                used = less(self._use_of(account), before := taken.get(account, {}))
                if not self._is_over(account, used, cost, to_guarantee=to_guarantee):
                    return False
                taken[account] = total([before, cost])
        return True

    def smallest_first(self, victims: Sequence[Charge]) -> list[Charge]:
        """The jobs in the order that `are_lent` assumes, so it holds for the rest as they go."""
        jobs: dict[str, list[Charge]] = {}
        for charge in victims:
            jobs.setdefault(self._view.gangs.name_of(charge.uid) or charge.uid, []).append(charge)
        ordered = sorted(jobs.values(), key=lambda job: total(map(self._cost, job)).get(CARDS, 0))
        return [charge for job in ordered for charge in job]

    def _has_its_turn(self, charge: Charge) -> bool:
        """A job that is too large for its share starts once overdue, and has as long again."""
        pod, age_s = self._view.pods.get(charge.uid), self.age_s(charge)
        return bool(pod and age_s < self._overdue_s <= self._wall_s - age_s - pod.queued_at + 1)

    def _reaches(self, team: Account, priority: float, *, to_guarantee: bool) -> bool:
        if team is self.team:
            return False
        if not self.team.quota.in_tree:
            # A tenant may have written this guarantee itself.
            outranked = self.guaranteed and to_guarantee and priority <= self._job.priority
            return team.quota.elastic or outranked
        if (own := self.team.apart_from(team)) not in self._rights:
            pods = self._job.pods
            cards, left = self._quota_cost.least(pods)[CARDS], self._shares.left_of_share
            self._rights[own] = (
                any(self._quota_cost.owed(pods, each) is not None for each in own),
                all(cards <= left(self._job, each) for each in own),
            )
        guaranteed, within_share = self._rights[own]
        return guaranteed or (within_share and team.quota.in_tree and not to_guarantee)

    def _is_over(
        self, team: Account, used: Amounts, cost: Amounts | None, *, to_guarantee: bool
    ) -> bool:
        """In a unit of this cost, or in any. A tree does not heed an elastic quota."""
        pooled = team.quota.elastic and not self.team.quota.in_tree
        if pooled and not to_guarantee:
            over = less(used, self._shares.fair_limit(team))
            return any(0 < (cost.get(u, 0) if cost else 1) <= over.get(u, 0) for u in team.min)
        borrowed = (team.guarantee.named if self._by_name else team.guarantee).borrowed(used)
        if (pooled or team.quota.in_tree) and not any(map((cost or used).get, borrowed)):
            return False
        if to_guarantee:
            return True
        scope = self._shares.scope(self._job)
        return use_of(scope, used) > self._shares.share(team, scope)

    def _jobs_of(self, victims: Sequence[Charge]) -> Iterator[tuple[Charge, Amounts]]:
        """One member and the cost of each gang that goes whole, and each other pod with its own."""
        gangs: dict[tuple[Account, str], list[Charge]] = {}
        for charge in victims:
            if name := self._view.gangs.name_of(charge.uid):
                gangs.setdefault((self.team_of(charge), name), []).append(charge)
            else:
                yield charge, self._cost(charge)
        for (_, name), members in gangs.items():
            gang = self._view.gangs.get(name)
            if not gang.problem and len(members) <= len(gang.bound) - gang.size:
                yield from ((charge, self._cost(charge)) for charge in members)
            else:
                yield members[0], total(map(self._cost, members))

    def _cost(self, charge: Charge) -> Amounts:
        return self._quotas.costs.get(charge.payer, {}).get(charge.uid, {})

    def _use_of(self, account: Account) -> Amounts:
        if account not in self._staying:
            self._staying[account] = dict(self._quotas.used_without(account, self._leaving))
        return self._staying[account]

    @cached_property
    def _leaving(self) -> list[Priced]:
        """What teams are about to give back, or have yet to get, and so cannot lose."""
        view = self._view
        uids = (*view.stopping.leaving(), *view.ledger.tentative)
        return list(self._quotas.priced(filter(None, map(view.ledger.get, uids))).values())
