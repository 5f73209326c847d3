"""Each team's share of the cards, and where a job stands against it. docs/teams.md has the rules.

The queue's order, held room and reclaim all ask `Shares.standing`, so they cannot disagree.

A share is worked out among the models that a job accepts, which are its scope. Otherwise idle T4s
would make every team look content while one of them has all the H100s.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from itertools import groupby
from math import inf
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from consumers.placement.evaluation import Evaluation
from consumers.placement.fit.card import FITS, RANK
from consumers.placement.quota import covered
from consumers.placement.rules import Demands
from consumers.scheduler.lines import Job
from consumers.state.cards import CardGuarantee, counted, less, total, unit_of
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from consumers.state.teams import Account, Forest
from consumers.state.view import View
from pipeline.quotas import CARD, CARDS, KAI_QUEUE, NAMESPACE, Amounts
from pipeline.teams import UNLIMITED, Payer

Scope = frozenset[str]
"""The units of some models."""

_DOUBT_EVERY_S = 10.0
_RULES_WEIGHED = 32
_IN_SERVICE = [FITS, RANK[Refusal.MIG], RANK[Refusal.EXCLUSIVE]]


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


class Claimant(NamedTuple):
    guarantee: int
    demand: int
    weight: int
    rank: int = 0


def divide(amount: int, claimants: Sequence[Claimant], step: int = 1) -> list[int]:
    """KAI's arithmetic. The claimants come with the oldest first.

    Each has as much of its guarantee as it wants. The rest goes to the highest rank first, and
    within one by weight in whole steps. Odd steps go to the largest remainders.
    """
    shares = [min(each.guarantee, each.demand) for each in claimants]
    left = amount - sum(shares)
    wanting = [at for at, each in enumerate(claimants) if each.weight and each.demand > shares[at]]
    wanting.sort(key=lambda at: -claimants[at].rank)
    for _, band in groupby(wanting, key=lambda at: claimants[at].rank):
        if left <= 0:
            break
        lacks = {at: claimants[at].demand - shares[at] for at in band}
        weight = sum(claimants[at].weight for at in lacks)
        for at in sorted(lacks, key=lambda at: lacks[at] / claimants[at].weight):
            if lacks[at] * weight > left * claimants[at].weight:
                break
            shares[at] += lacks[at]
            left, weight = left - lacks.pop(at), weight - claimants[at].weight
        parts = {at: divmod(left * claimants[at].weight, weight * step) for at in lacks}
        left -= sum(steps * step for steps, _ in parts.values())
        for at in sorted(parts, key=lambda at: -parts[at][1]):
            odd = min(step, left, lacks[at] - parts[at][0] * step)
            shares[at] += parts[at][0] * step + odd
            left -= odd
    return shares


class _Wish(NamedTuple):
    payer: Payer
    scope: Scope
    cost: Amounts
    demands: Demands


class Shares:
    def __init__(self, view: View, evaluation: Evaluation, jobs: Mapping[str, Job]) -> None:
        """Tell `note` of each change to the waiting `jobs`."""
        self._view, self._quotas, self._jobs = view, view.quotas, jobs
        self._index, self._cost = evaluation.index, evaluation.quota_cost
        self._evaluation = evaluation
        self.possible: Callable[[Job], bool] = bool
        """Whether a job would fit if every GPU pod were gone. Others are no demand."""
        self._hopeless: set[str] = set()
        self._doubted_at = -inf
        self._askers: dict[Demands, tuple[int, GpuPod]] = {}
        """How many waiting jobs have these rules for nodes, and a pod of one."""
        self._built_for: object = None
        self._noted: set[str] = set()
        self._wishes: dict[str, _Wish] = {}
        self._wanted: dict[Account, dict[Scope, Counter[str]]] = {}
        self._demands: dict[tuple[Account, Scope], tuple[int, Claimant]] = {}
        self._divided: dict[tuple[Account, Scope], tuple[object, dict[Account, int]]] = {}
        self._pooled: tuple[int, dict[Account, tuple[Amounts, Amounts]]] = (-1, {})
        self._counted_at: object = None
        self._capacity: dict[str, int] = {}
        self._everything: Scope = frozenset()
        self._moment: object = None
        self._standings: dict[Job, Entitlement] = {}
        self._content: dict[Account, set[tuple[Scope, int]]] = {}
        self._rest: bool | None = None
        self._shares: dict[tuple[Account, Scope], int] = {}

    def note(self, name: str) -> None:
        if self._quotas.objects:
            self._noted.add(name)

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
            below = self._share(team, self._everything) > use_of(self._everything, team.used)
        else:
            below = forest.has_tree and self._rest_is_below()
        return [*found, *(Tier.OWED, Tier.FAIR) * below, Tier.OTHER]

    def share(self, team: Account, scope: Scope | None = None) -> int:
        """In thousandths of a card. It is never more than the team uses and waits for."""
        self._caught_up()
        return self._share(team, scope or self._everything)

    def fair_limit(self, team: Account) -> Amounts:
        """Up to where an elastic quota may evict, and beyond which it may be evicted for that."""
        self._caught_up()
        return self._in_units(team)[0]

    def pool_share(self, team: Account) -> Amounts:
        """An elastic quota's share of the sum of the guarantees."""
        self._caught_up()
        return self._in_units(team)[1]

    def left_of_share(self, job: Job, team: Account) -> int:
        """Among the job's models, and among all, so that no two scopes undo each other."""
        used, scopes = self._cost.used_beside(job.pods, team), {self.scope(job), self._everything}
        return min(self.share(team, scope) - use_of(scope, used) for scope in scopes)

    def be_content(self, job: Job) -> None:
        """It is beyond its team's share, or no other team is beyond its own."""
        self._content.setdefault(self._quotas.team(job.party.payer), set()).add(self._like(job))

    def was_content(self, job: Job) -> bool:
        """Its like has been content since its team last asked, so only ends have changed that."""
        return self._like(job) in self._content.get(self._quotas.team(job.party.payer), ())

    def scope(self, job: Job) -> Scope:
        return self._cost.scope(job.pods) & self._everything or self._everything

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
            gaps = (self._share(t, self._everything) - t.used.get(CARDS, 0) for t in rest)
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
                parent, amount = self._quotas.forest.top, use_of(scope, self._capacity)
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
        known = self._demands.get((team, scope))
        if known and known[0] == team.changes:
            return known[1]
        if team.children:
            demand = sum(self._claimant(child, scope).demand for child in team.children)
        else:
            wishes = self._wanted.get(team, {}).items()
            demand = use_of(scope, team.used)
            for models, cost in (wish for wish in wishes if not wish[0].isdisjoint(scope)):
                allowed = _most_among(models, team) - use_of(models, team.used)
                demand += min(cost[CARDS], max(0, allowed))
        guarantee, quota = team.guarantee, team.quota
        owed = guarantee.among(scope, team.used) if isinstance(guarantee, CardGuarantee) else 0
        found = Claimant(owed, min(demand, _most_among(scope, team)), quota.weight, quota.rank)
        self._demands[team, scope] = team.changes, found
        return found

    def _in_units(self, team: Account) -> tuple[Amounts, Amounts]:
        """An elastic quota's `fair_limit` and `pool_share`."""
        forest = self._quotas.forest
        if self._pooled[0] != forest.top.changes:
            found = {each: (dict[str, int](), dict[str, int]()) for each in forest.elastic}
            for unit, pool in total(each.min for each in found).items():
                teams = [each for each in found if unit in each.min]
                idle = sum(max(0, each.min[unit] - each.used.get(unit, 0)) for each in teams)
                claimants = [self._claimant_of(each, unit) for each in teams]
                for each, share in zip(teams, divide(pool, claimants), strict=True):
                    found[each][0][unit] = each.min[unit] + each.min[unit] * idle // (pool or 1)
                    found[each][1][unit] = share
            self._pooled = forest.top.changes, dict(found)
        return self._pooled[1].get(team, ({}, {}))

    def _claimant_of(self, team: Account, unit: str) -> Claimant:
        wanted = sum(cost[unit] for cost in self._wanted.get(team, {}).values())
        demand = min(team.used.get(unit, 0) + wanted, team.max.get(unit, 2**62))
        return Claimant(team.min[unit], demand, team.min[unit])

    # Following the queue and the nodes.

    def _caught_up(self) -> Forest:
        forest, index = self._quotas.forest, self._index
        if self._built_for != (built_for := (forest, self._evaluation.epoch, len(index.kinds))):
            self._built_for, self._pooled, self._noted = built_for, (-1, {}), set(self._jobs)
            self._wishes, self._wanted, self._demands, self._divided = {}, {}, {}, {}
            self._counted_at, self._askers, self._hopeless, self._content = None, {}, set(), {}
        if (now := self._view.now) >= self._doubted_at + _DOUBT_EVERY_S:
            self._doubted_at, self._noted = now, self._noted | self._hopeless
        while self._noted:
            self._renew(forest, self._noted.pop())
        if self._counted_at != int(now):
            self._counted_at, capacity = int(now), self._count_cards() if forest.has_tree else {}
            if capacity != self._capacity:
                forest.top.changes, self._content = forest.top.changes + 1, {}
            self._capacity, self._everything = capacity, frozenset(capacity)
        if self._moment != (moment := (self._built_for, forest.top.changes)):
            self._moment, self._standings, self._shares, self._rest = moment, {}, {}, None
        return forest

    def _renew(self, forest: Forest, name: str) -> None:
        self._hopeless.discard(name)
        if wish := self._wishes.pop(name, None):
            self._want(forest, wish, -1)
            count, pod = self._askers.pop(wish.demands)
            if count > 1:
                self._askers[wish.demands] = count - 1, pod
        # A job that has a claim is counted in its team's use.
        if (job := self._jobs.get(name)) is None or job.pods[0].uid in self._view.ledger.claims:
            return
        if not self.possible(job):
            self._hopeless.add(name)
            return
        demands = self._evaluation.demands(pod := job.pods[0])
        if wish is None:
            self._content.pop(forest.seat(pod.payer).team, None)
        wish = _Wish(pod.payer, self._cost.scope(job.pods), self._cost.least(job.pods), demands)
        self._wishes[name] = wish
        self._want(forest, wish, 1)
        if demands not in self._askers:
            self._counted_at = None
        self._askers[demands] = self._askers.get(demands, (0,))[0] + 1, pod

    def _want(self, forest: Forest, wish: _Wish, sign: int) -> None:
        team = forest.seat(wish.payer).team
        wanted = self._wanted.setdefault(team, {}).setdefault(wish.scope, Counter())
        (wanted.update if sign > 0 else wanted.subtract)(wish.cost)
        for each in (forest.top, *team.path):
            each.changes += 1

    def _count_cards(self) -> dict[str, int]:
        """Those in service, by their models' units, but no idle ones that all who wait refuse."""
        self._index.catch_up()
        kinds, cards = self._index.kinds, self._index.everything().cards
        counting = np.isin(cards.closed, _IN_SERVICE)
        if 0 < len(self._askers) <= _RULES_WEIGHED:
            rows, wanted = self._index.occupied(), np.zeros(len(self._index.names), np.bool_)
            for _, pod in self._askers.values():
                wanted[rows] |= self._evaluation.by_rules(pod, rows) == FITS
            counting &= wanted | (cards.shares > 0)
        counts = np.bincount(cards.kind[counting], minlength=len(kinds))
        each = zip(kinds[1:], counts[1:].tolist(), strict=True)
        return total({unit_of(kind.model): count * CARD} for kind, count in each)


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
