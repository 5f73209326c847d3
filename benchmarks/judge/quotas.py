"""Guarantees and limits, by docs/teams.md and docs/quota.md.

A case has a tree or elastic quotas. The latter share one key, and its cards are then of one model.
"""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from benchmarks.judge.case import ANY, GPU, MODELS, SYSTEM_CRITICAL, USABLE_MIB, Case
from benchmarks.judge.pods import Pod
from benchmarks.judge.trees import CARD, Team, divide, read_teams


class Charge(NamedTuple):
    seat: str
    """A leaf of the tree, or a namespace in no team."""
    model: str
    """Empty while the pod has a choice. It then counts against every model."""
    marked: bool


Use = Counter[Charge]


class Quotas:
    def __init__(self, case: Case) -> None:
        self.teams = read_teams(case)
        elastic = case.of_kind("ElasticQuota")
        self.elastic = bool(elastic)
        self._ours = bool(case.of_kind("Team"))
        self._seats = {space: t.name for t in self.teams.values() for space in t.namespaces}
        self._card_mib = USABLE_MIB[case.nodes[0].model]
        self._in_devices = any(GPU in quota["spec"]["min"] for quota in elastic)
        self.card = 1 if self._in_devices else self._card_mib if elastic else CARD
        self._pools = Counter[str]()
        for node in case.nodes:
            self._pools[MODELS[node.model]] += node.cards * self.card
        self.models = sorted(+self._pools)
        self._guaranteed = sum(team.guarantee.total() for team in self.teams.values())

    def seat(self, pod: Pod) -> str:
        return self._seats.get(pod.namespace) or pod.queue or pod.namespace

    def path(self, seat: str) -> list[Team]:
        """From the leaf to its root. A namespace in no team has none."""
        return [team, *self.path(team.parent)] if (team := self.teams.get(seat)) else []

    def branch(self, seat: str, other: str) -> list[Team]:
        """The part of the path that the other's does not share."""
        return [team for team in self.path(seat) if team not in self.path(other)]

    def charge(self, pod: Pod, model: str = "") -> Charge:
        model = model or pod.ask.model or (self.models[0] if len(self.models) == 1 else "")
        return Charge(self.seat(pod), model, pod.marked)

    def cost(self, pod: Pod) -> int:
        part = pod.ask.mib * self.card // self._card_mib
        part = part if self.elastic else max(part, pod.ask.cores * CARD // 100)
        return pod.ask.cards * (self.card if self._in_devices or not pod.ask.mib else part)

    def use(self, pods: Iterable[Pod]) -> Use:
        used = Use()
        for pod in pods:
            used[self.charge(pod)] += self.cost(pod)
        return used

    def held(self, team: Team, used: Use) -> Counter[str]:
        """By model, with all the teams below it."""
        amounts = Counter[str]()
        for charge, amount in used.items():
            if team in self.path(charge.seat):
                amounts[charge.model] += amount
        return amounts

    def covers(self, team: Team, model: str, used: Use) -> bool:
        """Whether all that the team has of this model is within its guarantee."""
        held = self.held(team, used)
        own = held[model] + held[""] * bool(model) <= team.guarantee[model]
        return own or (held - team.guarantee).total() <= team.guarantee[ANY]

    def within(self, pod: Pod, used: Use) -> bool:
        seat, model, _ = self.charge(pod)
        return seat in self.teams and self.covers(self.teams[seat], model, used)

    def allows(self, pod: Pod, used: Use) -> bool:
        """Whether the pod may be the one that brings all use to this."""
        seat, model, marked = self.charge(pod)
        for team in self.path(seat):
            held = self.held(team, used)
            amounts = {ANY: held.total()} | {
                each: held[each] + held[""] for each in ([model] if model else self.models)
            }
            if any(amount > team.limit.get(key, amount) for key, amount in amounts.items()):
                return False
        if marked and self._guaranteed:
            return self.within(pod, Use({c: n for c, n in used.items() if c.marked}))
        pooled = sum(amount for charge, amount in used.items() if charge.seat in self.teams)
        return not (self.elastic and seat in self.teams) or pooled <= self._guaranteed

    def shields(self, pod: Pod, age: float, taker: str) -> str:
        """Why no job of that seat may evict it now."""
        if pod.permanent:
            return "is a static pod or a DaemonSet's"
        if pod.marked or (self.teams and pod.priority >= SYSTEM_CRITICAL):
            return "is marked, or system-critical"
        seat = self.seat(pod)
        if not self._ours and taker in self.teams and (branch := self.branch(seat, taker)):
            seat = branch[-1].name  # KAI asks the ancestor just below the common one.
        written = (team.min_runtime for team in self.path(seat))
        return "is too young" * (age < next((s for s in written if s is not None), 0))

    def fair_limit(self, team: Team, used: Use) -> Fraction:
        """An elastic quota's guarantee, and its part of the guarantees that are unused."""
        unused = sum(
            max(0, each.guarantee[ANY] - self.held(each, used).total())
            for each in self.teams.values()
        )
        return team.guarantee[ANY] * (1 + Fraction(unused, self._guaranteed or 1))

    def shares(self, demand: Use, model: str) -> Counter[str] | None:
        """By team. None where the models' pools meet, or not all cards are whole."""
        teams = list(self.teams.values())
        pooled = any(t.guarantee[ANY] or ANY in t.limit for t in teams)
        if (len(self.models) > 1 and (pooled or not all(c.model for c in demand))) or any(
            amount % self.card for amount in demand.values()
        ):
            return None
        wanted = Counter[str]()
        for charge, amount in demand.items():
            wanted[charge.seat] += amount * (charge.model == model)
        if self.elastic:
            return divide(teams, wanted, model, self._guaranteed, self.card, parts=False)
        teams += [Team(seat) for seat in sorted(wanted.keys() - self.teams.keys())]
        return divide(teams, wanted, model, self._pools[model], self.card, parts=self._ours)
