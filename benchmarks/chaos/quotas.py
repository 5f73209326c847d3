"""Each team's use against its quota, and its GPU time. It has no I/O and no clock."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.audit import Books, CardUse, Json, NodeBook, Wish
from benchmarks.chaos.facts import (
    HOURS_WITHIN,
    LARGE_TEAMS,
    Findings,
    Violation,
    name_of,
    node_of,
    team_of,
)

_UNITS = {"nvidia.com/gpumem": "mib", "nvidia.com/gpucores": "cores"}
_ANY_MODEL, _CARDS = "*", " cards"
_CARD = 1000

Cost = Counter[str]
"""By unit: `mib`, `cores`, and in thousandths `* cards` and those of each model, as `T4 cards`."""


class Limit(NamedTuple):
    name: str
    teams: frozenset[str]
    """The namespaces that it bounds together."""
    unit: str
    most: int
    guarantee: int = 0
    pooled: bool = False
    """It is the sum of the elastic quotas' guarantees in its unit."""

    def __str__(self) -> str:
        return f"{self.unit} of {self.name}"

    @property
    def in_tree(self) -> bool:
        return self.unit.endswith(_CARDS)

    def counts(self, model: str) -> bool:
        return not self.in_tree or self.unit in _card_units(model)


def read_limits(quotas: Sequence[Json]) -> list[Limit]:
    """Of Teams, and of ResourceQuotas and ElasticQuotas with HAMi's keys, in plain numbers."""
    tree = {each["metadata"]["name"]: each["spec"] for each in quotas if "limit" in each["spec"]}
    limits, guaranteed, elastic = list(_of_tree(tree)), Counter[str](), defaultdict(set)
    for quota in (each for each in quotas if "limit" not in each["spec"]):
        spec, team = quota["spec"], team_of(quota)
        for key, text in (spec.get("hard") or spec["max"]).items():
            unit, least = _UNITS[key.removeprefix("limits.")], spec.get("min", {}).get(key, "0")
            limits.append(Limit(team, frozenset([team]), unit, _whole(text), _whole(least)))
        for key, text in spec.get("min", {}).items():
            guaranteed[_UNITS[key]] += _whole(text)
            elastic[_UNITS[key]].add(team)
    pools = guaranteed.items()
    return limits + [Limit("the pool", frozenset(elastic[u]), u, n, pooled=True) for u, n in pools]


def _of_tree(tree: Mapping[str, Json]) -> Iterator[Limit]:
    """Only a leaf has a guarantee of its own, on one key, and it has a limit on that key too."""

    def namespaces(name: str) -> frozenset[str]:
        below = (namespaces(child) for child, spec in tree.items() if spec.get("parent") == name)
        return frozenset(tree[name].get("namespaces", ())).union(*below)

    for name, spec in tree.items():
        for key, cards in spec["limit"].items():
            least = round(_CARD * spec.get("guarantee", {}).get(key, 0))
            yield Limit(name, namespaces(name), key + _CARDS, round(_CARD * cards), least)


def _whole(text: str) -> int:
    """The API server writes 2000 as `2k`."""
    return int(text.replace("k", "000"))


def _card_units(model: str) -> list[str]:
    return [key + _CARDS for key in (_ANY_MODEL, *re.findall(r"\w+", model))]


def _cost(node: NodeBook, card: str, use: CardUse) -> Cost:
    part = max(_CARD * use.mib // node.usable[card], _CARD * use.cores // 100)
    return Cost(dict.fromkeys(_card_units(node.model), part) | {"mib": use.mib, "cores": use.cores})


def dearest(books: Books, wish: Wish) -> Cost:
    """The most that it can cost on a card for which the audit can tell that it fits."""
    total = Cost()
    for ask in wish.asks:
        most = Cost()
        for node in books.nodes.values():
            for card in node.usable:
                for use in node.offers(card, ask):
                    most |= _cost(node, card, use._replace(cores=100 if ask.profile else ask.cores))
        total.update({u: ask.cards * n for u, n in most.items()})
    return total


class Quotas:
    def __init__(self, books: Books, limits: Sequence[Limit], findings: Findings) -> None:
        self.used = dict.fromkeys(limits, 0)
        self.peaks = dict.fromkeys(limits, 0)
        self.in_tree = {team for limit in limits if limit.in_tree for team in limit.teams}
        self.sharing = self.in_tree.union(*(limit.teams for limit in limits if limit.pooled))
        """The teams that lend and borrow."""
        self._books = books
        self._findings = findings

    def of(self, team: str) -> list[Limit]:
        return [limit for limit in self.used if team in limit.teams]

    def owed(self) -> set[str]:
        """The teams that use less than they are guaranteed."""
        return {min(limit.teams) for limit, used in self.used.items() if used < limit.guarantee}

    def guarantees(self, team: str, cost: Cost) -> bool:
        """Whether the team would be within a guarantee with this much more, on any card."""
        limits = [limit for limit in self.of(team) if limit.guarantee]
        return bool(limits) and all(
            limit.counts("") and self.used[limit] + cost[limit.unit] <= limit.guarantee
            for limit in limits
        )

    def borrows(self, team: str, nodes: Iterable[str]) -> bool:
        """Whether some of what it has on these nodes may be beyond its guarantee."""
        limits = [limit for limit in self.of(team) if limit.guarantee]
        return not limits or any(
            self.used[limit] > limit.guarantee
            or not all(limit.counts(self._books.nodes[node].model) for node in nodes)
            for limit in limits
        )

    def heeds(self, taker: str, team: str, nodes: Iterable[str]) -> bool:
        """A tree heeds no elastic quota, and a guarantee by name heeds none of any model."""
        if taker not in self.in_tree or team not in self.in_tree:
            return taker not in self.in_tree
        named = [each for each in self.of(taker) if each.guarantee and not each.counts("")]
        models = [self._books.nodes[node].model for node in nodes]
        return not any(each.counts(model) for each in named for model in models) or any(
            each.guarantee and not each.counts("") for each in self.of(team)
        )

    def may_evict(self, one: str, other: str, higher_by: int) -> bool:
        """Whether a job of one team, whose priority is so much higher, can have a right to it."""
        if one != other and one in self.sharing:
            return other in self.sharing or bool(self.in_tree) or higher_by >= 0
        return higher_by > 0

    def charge(self, pod: Json, times: int = 1) -> None:
        node = self._books.nodes[node_of(pod)]
        costs = [_cost(node, card, use) for card, use in self._books.uses(pod).items()]
        for limit in self.of(team_of(pod)):
            cost = sum(each[limit.unit] for each in costs)
            self.used[limit] += times * cost
            self.peaks[limit] = max(self.peaks[limit], self.used[limit])
            if times * cost > 0 and self.used[limit] > limit.most:
                text = f"takes the {limit} to {self.used[limit]}, past {limit.most}"
                self._findings.add(Violation.OVER_QUOTA, name_of(pod), text)


class _Tenure(NamedTuple):
    team: str
    cards: float
    start: float
    end: float = math.inf

    def gpu_seconds(self, until: float) -> float:
        return self.cards * max(0, min(self.end, until) - self.start)


class Hours:
    """A pod has its part of each card's memory, from bind to end."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self.tenures: dict[str, _Tenure] = {}

    def starts(self, pod: Json, now: float) -> None:
        usable, uses = self._books.nodes[node_of(pod)].usable, self._books.uses(pod)
        cards = sum(use.billed(usable[uuid]) for uuid, use in uses.items())
        if cards:
            self.tenures[name_of(pod)] = _Tenure(team_of(pod), cards, now)

    def ends(self, pod: Json, now: float) -> None:
        if tenure := self.tenures.get(name_of(pod)):
            self.tenures[name_of(pod)] = tenure._replace(end=now)

    def until(self, moment: float) -> dict[str, float]:
        """GPU-hours by team."""
        hours: dict[str, float] = {}
        for each in self.tenures.values():
            hours[each.team] = hours.get(each.team, 0) + each.gpu_seconds(moment) / 3600
        return hours


def deviations(audited: Mapping[str, float], reported: Mapping[str, float]) -> dict[str, float]:
    """By team: how far the report is from the audit, as a part of the audit's figure.

    The pods of staged preemptions live for a second or two, which is too short to time so well.
    """
    return {
        team: reported.get(team, 0) / audited[team] - 1 if audited.get(team) else math.inf
        for team in sorted({*audited, *reported}.difference(LARGE_TEAMS))
    }


def misreported(audited: Mapping[str, float], reported: Mapping[str, float]) -> dict[str, str]:
    found = deviations(audited, reported).items()
    return {team: f"is {part:+.2%} out" for team, part in found if abs(part) > HOURS_WITHIN}
