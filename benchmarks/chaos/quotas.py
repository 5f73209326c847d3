"""Each team's use against its quota, and its GPU time. It has no I/O and no clock."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.audit import Books, CardUse, Json, Wish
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


class Limit(NamedTuple):
    teams: frozenset[str]
    unit: str
    """A field of `CardUse`."""
    most: int
    guarantee: int = 0
    pooled: bool = False
    """It is the sum of the elastic quotas' guarantees in its unit."""

    def __str__(self) -> str:
        return f"{self.unit} of {'the pool' if self.pooled else min(self.teams)}"

    def of(self, use: CardUse) -> int:
        return int(getattr(use, self.unit))


def read_limits(quotas: Iterable[Json]) -> list[Limit]:
    """Of ResourceQuotas and ElasticQuotas with HAMi's keys, in plain numbers."""
    limits, guaranteed, elastic = [], Counter[str](), defaultdict(set)
    for quota in quotas:
        spec, team = quota["spec"], team_of(quota)
        for key, text in (spec.get("hard") or spec["max"]).items():
            unit, least = _UNITS[key.removeprefix("limits.")], spec.get("min", {}).get(key, "0")
            limits.append(Limit(frozenset([team]), unit, _whole(text), _whole(least)))
        for key, text in spec.get("min", {}).items():
            guaranteed[_UNITS[key]] += _whole(text)
            elastic[_UNITS[key]].add(team)
    return limits + [Limit(frozenset(elastic[u]), u, n, pooled=True) for u, n in guaranteed.items()]


def _whole(text: str) -> int:
    """The API server writes 2000 as `2k`."""
    return int(text.replace("k", "000"))


def dearest(books: Books, wish: Wish) -> CardUse:
    """The most that it can cost on a card for which the audit can tell that it fits."""
    total = CardUse()
    for ask in wish.asks:
        offers = [
            u
            for node in books.nodes.values()
            for card in node.usable
            for u in node.offers(card, ask)
        ]
        mib, cores = max((u.mib for u in offers), default=0), 100 if ask.profile else ask.cores
        total = total.plus(CardUse(mib, cores), ask.cards)
    return total


class Quotas:
    def __init__(self, books: Books, limits: Sequence[Limit], findings: Findings) -> None:
        self.used = dict.fromkeys(limits, 0)
        self.peaks = dict.fromkeys(limits, 0)
        self._books = books
        self._findings = findings

    def of(self, team: str) -> list[Limit]:
        return [limit for limit in self.used if team in limit.teams]

    def owed(self) -> set[str]:
        """The teams that use less than they are guaranteed."""
        return {min(limit.teams) for limit, used in self.used.items() if used < limit.guarantee}

    def guarantees(self, team: str, cost: CardUse | None = None, times: int = 1) -> bool:
        """Whether the team is within a guarantee, and would be with this much more."""
        limits = [limit for limit in self.of(team) if limit.guarantee]
        return bool(limits) and all(
            self.used[limit] + times * limit.of(cost or CardUse()) <= limit.guarantee
            for limit in limits
        )

    def lend(self, one: str, other: str) -> bool:
        """Whether these are two teams that borrow from each other."""
        return one != other and any(limit.pooled and other in limit.teams for limit in self.of(one))

    def charge(self, pod: Json, times: int = 1) -> None:
        for limit in self.of(team_of(pod)):
            cost = sum(map(limit.of, self._books.uses(pod).values()))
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
