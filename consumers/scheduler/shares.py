"""Each team's share of the cards, and where a job stands against it. docs/teams.md has the rules.

The queue's order, held room and reclaim all ask `Shares.standing`, so they cannot disagree.

A share is worked out among the models that a job accepts, which are its scope. Otherwise idle T4s
would make every team look content while one of them has all the H100s.
"""

from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

from consumers.placement.quota import QuotaCost, covered
from consumers.scheduler.demand import Demand, Scope
from consumers.scheduler.division import Claimant, divide
from consumers.scheduler.lines import Job
from consumers.state.cards import CardGuarantee, counted, less, total
from consumers.state.teams import Account, Forest
from pipeline.quotas import CARD, CARDS, KAI_QUEUE, NAMESPACE, Amounts
from pipeline.teams import UNLIMITED, Payer


class Tier(IntEnum):
    """It counts before priority."""

    FINISHING = 0
    """A gang that was left partial."""
    GUARANTEED = 1
    OWED = 2
    """Within its team's share, and it may evict for that."""
    FAIR = 3
    """Within its team's share, but it has to wait for that."""
    OTHER = 4


class Entitlement(NamedTuple):
    tier: Tier
    left: Amounts = MappingProxyType({})
    """What the job may cost, and stay in that tier."""
    reclaims: bool = False
    """It may evict what other teams have beyond their shares."""


_NONE = Entitlement(Tier.OTHER)


class Shares:
    def __init__(self, cost: QuotaCost, demand: Demand) -> None:
        self._quotas, self._cost, self._demand = cost.quotas, cost, demand
        # These last for as long as the teams and nodes, and each entry says when it is stale.
        self._claimants: dict[tuple[Account, Scope], tuple[int, Claimant]] = {}
        self._divided: dict[tuple[Account, Scope], tuple[object, dict[Account, int]]] = {}
        # These last for one moment.
        self._moment: tuple[object, int] = None, 0
        self._standings: dict[Job, Entitlement] = {}
        self._shares: dict[tuple[Account, Scope], int] = {}
        self._pooled: dict[Account, tuple[Amounts, Amounts]] = {}
        self._rest: bool | None = None

    @property
    def moment(self) -> object:
        """Equal for as long as every job has the same standing."""
        if not self._quotas.objects:
            return None
        self._caught_up()
        return self._moment

    def standing(self, job: Job) -> Entitlement:
        if not self._quotas.objects:
            return _NONE
        self._caught_up()
        if (found := self._standings.get(job)) is None:
            found = self._standings[job] = self._standing(job)
        return found

    def beyond_guarantee(self, job: Job) -> Entitlement:
        """Its standing on cards that its team's guarantee does not cover."""
        self._caught_up()
        team = self._quotas.team(job.pods[0].payer)
        return self._in_pool(job, team) if team.quota.elastic else self._in_tree(job, team)

    def tiers(self, payer: Payer) -> list[Tier]:
        """Those that its jobs could be in, if they have no room yet."""
        if not self._quotas.objects:
            return [Tier.OTHER]
        forest, team = self._caught_up(), self._quotas.team(payer)
        found = [Tier.GUARANTEED] * bool(team.guarantee and max(team.unused().values()) > 0)
        if team.quota.elastic:
            lefts = (less(most, team.used).values() for most in self._in_units(team))
            below = any(left > 0 for each in lefts for left in each)
        elif team.quota.in_tree:
            below = self._share(team, self._demand.everything) > use_of(
                self._demand.everything, team.used
            )
        else:
            below = forest.has_tree and self._rest_is_below()
        return [*found, *(Tier.OWED, Tier.FAIR) * below, Tier.OTHER]

    def share(self, team: Account, scope: Scope | None = None) -> int:
        """In thousandths of a card. It is never more than the team uses and waits for."""
        self._caught_up()
        return self._share(team, scope or self._demand.everything)

    def fair_limit(self, team: Account) -> Amounts:
        """Up to where an elastic quota may evict, and beyond which it may be evicted for that."""
        self._caught_up()
        return self._in_units(team)[0]

    def left_of_share(self, job: Job, team: Account) -> int:
        """Among the job's models, and among all, so that no two scopes undo each other."""
        used, scopes = (
            self._cost.used_beside(job.pods, team),
            {self.scope(job), self._demand.everything},
        )
        return min(self.share(team, scope) - use_of(scope, used) for scope in scopes)

    def be_content(self, job: Job) -> None:
        """It is beyond its team's share, or no other team is beyond its own."""
        self._demand.content.setdefault(self._quotas.team(job.party.payer), set()).add(
            self._like(job)
        )

    def was_content(self, job: Job) -> bool:
        """Its like has been content since its team last asked, so only ends have changed that."""
        return self._like(job) in self._demand.content.get(self._quotas.team(job.party.payer), ())

    def scope(self, job: Job) -> Scope:
        return self._cost.scope(job.pods) & self._demand.everything or self._demand.everything

    def _like(self, job: Job) -> tuple[Scope, int]:
        return self.scope(job), self._cost.least(job.pods)[CARDS]

    def _standing(self, job: Job) -> Entitlement:
        if (left := self._cost.owed(job.pods)) is not None:
            return Entitlement(Tier.GUARANTEED, left, reclaims=True)
        return self.beyond_guarantee(job)

    def _in_tree(self, job: Job, team: Account) -> Entitlement:
        if not self._quotas.forest.has_tree:
            return _NONE
        if not team.quota.in_tree:
            return Entitlement(Tier.FAIR) if self._rest_is_below() else _NONE
        cards, left = self._cost.least(job.pods)[CARDS], self.left_of_share(job, team)
        if cards > left:
            self.be_content(job)
            return _NONE
        owed = all(cards <= self.left_of_share(job, parent) for parent in team.path[:-1])
        return Entitlement(Tier.OWED if owed else Tier.FAIR, {CARDS: left}, reclaims=True)

    def _rest_is_below(self) -> bool:
        """Namespaces in no team stand together, so that priority still counts among them."""
        if self._rest is None:
            rest = (t for t in self._quotas.forest.top.children if t.quota.kind == NAMESPACE)
            gaps = (self._share(t, self._demand.everything) - t.used.get(CARDS, 0) for t in rest)
            self._rest = sum(gaps) > 0
        return self._rest

    def _in_pool(self, job: Job, team: Account) -> Entitlement:
        used, least = self._cost.used_beside(job.pods, team), self._cost.least(job.pods)
        for tier, most in zip((Tier.OWED, Tier.FAIR), self._in_units(team), strict=True):
            if covered(least, left := less(most, used)):
                return Entitlement(tier, left, reclaims=tier is Tier.OWED)
        return _NONE

    # Dividing.

    def _share(self, team: Account, scope: Scope) -> int:
        if (found := self._shares.get((team, scope))) is None:
            if len(team.path) > 1:
                amount = self._share(parent := team.path[-2], scope)
            else:
                parent, amount = self._quotas.forest.top, use_of(scope, self._demand.capacity)
            known = self._divided.get((parent, scope))
            if known is None or known[0] != (parent.changes, amount):
                known = (parent.changes, amount), self._divide(parent, scope, amount)
                self._divided[parent, scope] = known
            found = self._shares[team, scope] = known[1].get(team, 0)
        return found

    def _divide(self, parent: Account, scope: Scope, amount: int) -> dict[Account, int]:
        found = ((child, self._claimant(child, scope)) for child in parent.children)
        active = {child: claimant for child, claimant in found if claimant.demand}
        claimants = list(active.values())
        shares = dict(zip(active, divide(amount, claimants, CARD), strict=True))
        # KAI deals out whole cards, though that may leave the youngest queue nothing for ever.
        empty = (child for child, share in shares.items() if not share and child.quota.weight)
        if any(child.quota.kind != KAI_QUEUE for child in empty):
            return dict(zip(active, divide(amount, claimants), strict=True))
        return shares

    def _claimant(self, team: Account, scope: Scope) -> Claimant:
        known = self._claimants.get((team, scope))
        if known and known[0] == team.changes:
            return known[1]
        if team.children:
            demand = sum(self._claimant(child, scope).demand for child in team.children)
        else:
            wishes = self._demand.wanted.get(team, {}).items()
            demand = use_of(scope, team.used)
            for models, cost in (wish for wish in wishes if not wish[0].isdisjoint(scope)):
                allowed = _most_among(models, team) - use_of(models, team.used)
                demand += min(cost[CARDS], max(0, allowed))
        guarantee, quota = team.guarantee, team.quota
        owed = guarantee.among(scope, team.used) if isinstance(guarantee, CardGuarantee) else 0
        found = Claimant(owed, min(demand, _most_among(scope, team)), quota.weight, quota.rank)
        self._claimants[team, scope] = team.changes, found
        return found

    def _in_units(self, team: Account) -> tuple[Amounts, Amounts]:
        """An elastic quota's `fair_limit`, and its share of the sum of the guarantees."""
        forest = self._quotas.forest
        if not self._pooled:
            found = {each: (dict[str, int](), dict[str, int]()) for each in forest.elastic}
            for unit, pool in total(each.min for each in found).items():
                teams = [each for each in found if unit in each.min]
                idle = sum(max(0, each.min[unit] - each.used.get(unit, 0)) for each in teams)
                claimants = [self._claimant_of(each, unit) for each in teams]
                for each, share in zip(teams, divide(pool, claimants), strict=True):
                    found[each][0][unit] = each.min[unit] + each.min[unit] * idle // (pool or 1)
                    found[each][1][unit] = share
            self._pooled = dict(found)
        return self._pooled.get(team, ({}, {}))

    def _claimant_of(self, team: Account, unit: str) -> Claimant:
        wanted = sum(cost[unit] for cost in self._demand.wanted.get(team, {}).values())
        demand = min(team.used.get(unit, 0) + wanted, team.max.get(unit, 2**62))
        return Claimant(team.min[unit], demand, team.min[unit])

    def _caught_up(self) -> Forest:
        forest = self._demand.catch_up()
        if self._moment != (moment := (self._demand.basis, forest.top.changes)):
            if self._moment[0] != moment[0]:
                self._claimants, self._divided = {}, {}
            self._moment, self._rest = moment, None
            self._standings, self._shares, self._pooled = {}, {}, {}
        return forest


def use_of(scope: Scope, used: Amounts) -> int:
    return sum(used.get(unit, 0) for unit in scope)


def _most_among(scope: Scope, team: Account) -> int:
    """How many cards of these models its limits allow, beside its use of the others."""
    if not (team.quota.in_tree and team.max):
        return UNLIMITED
    elsewhere = {unit: amount for unit, amount in team.used.items() if unit not in scope}
    elsewhere[CARDS] = team.used.get(CARDS, 0) - use_of(scope, team.used)
    left, inside = less(team.max, elsewhere), dict.fromkeys(scope, 1)
    named = {unit: count for unit in left if (count := counted(inside, unit))}
    by_model = sum(max(0, left[unit]) for unit in named)
    most = by_model if sum(named.values()) == len(scope) else UNLIMITED
    return min(most, max(0, left.get(CARDS, most)))
