"""Reads a case's Teams, KAI Queues and elastic quotas as one tree, and divides as KAI does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import groupby

from benchmarks.judge.case import ANY, Case, Json

CARD = 1000
"""Trees count in thousandths of a card."""


@dataclass
class Team:
    name: str
    parent: str = ""
    guarantee: Counter[str] = field(default_factory=Counter)
    """By model, as the limit is."""
    limit: dict[str, int] = field(default_factory=dict)
    weight: int = 1
    rank: int = 100
    namespaces: Sequence[str] = ()
    min_runtime: int | None = None


def read_teams(case: Case) -> dict[str, Team]:
    """From the oldest to the newest. Only leaves have namespaces."""
    readers = {"Team": _team, "Queue": _queue, "ElasticQuota": _elastic}
    read = [readers[each["kind"]](each) for each in case.objects if each["kind"] in readers]
    for team in read[::-1]:  # A case writes each parent before its children.
        below = (each.guarantee for each in read if each.parent == team.name)
        team.guarantee = team.guarantee or sum(below, Counter[str]())
    return {team.name: team for team in read}


def _cards(amounts: Mapping[str, float]) -> dict[str, int]:
    return {model: round(cards * CARD) for model, cards in amounts.items() if cards >= 0}


def _seconds(text: str | None) -> int | None:
    return int(text.removesuffix("s")) if text else None


def _team(manifest: Json) -> Team:
    spec = manifest["spec"]
    return Team(
        manifest["metadata"]["name"],
        spec.get("parent", ""),
        Counter(_cards(spec.get("guarantee", {}))),
        _cards(spec.get("limit", {})),
        spec.get("weight", 1),
        namespaces=spec.get("namespaces", ()),
        min_runtime=_seconds(spec.get("minRuntime")),
    )


def _queue(manifest: Json) -> Team:
    spec, gpu = manifest["spec"], manifest["spec"]["resources"]["gpu"]
    return Team(
        manifest["metadata"]["name"],
        spec.get("parentQueue", ""),
        Counter(_cards({ANY: gpu["quota"]})),
        _cards({ANY: gpu["limit"]}),
        gpu["overQuotaWeight"],
        spec.get("priority", 100),
        min_runtime=_seconds(spec.get("reclaimMinRuntime")),
    )


def _elastic(manifest: Json) -> Team:
    """Its amounts stay in the unit of its one key."""
    name, spec = manifest["metadata"]["namespace"], manifest["spec"]
    (least,) = map(int, spec["min"].values())
    limit = {ANY: int(*spec["max"].values())} if "max" in spec else {}
    return Team(name, "", Counter({ANY: least}), limit, least, namespaces=[name])


def divide(
    teams: Sequence[Team],
    demand: Mapping[str, int],
    model: str,
    pool: int,
    card: int,
    *,
    parts: bool,
) -> Counter[str]:
    """Each team's share of a pool of one model. `demand` is that of the leaves.

    With `parts`, siblings split exactly if whole cards would leave one with a weight nothing.
    """

    def children(name: str) -> list[Team]:
        return [team for team in teams if team.parent == name]

    def wants(team: Team) -> int:
        total = demand.get(team.name, 0) + sum(map(wants, children(team.name)))
        return min(total, team.limit.get(model, total), team.limit.get(ANY, total))

    def among(siblings: list[Team], amount: int, step: int) -> Counter[str]:
        shares = Counter[str]()
        for team in siblings:
            shares[team.name] = min(wants(team), team.guarantee[model] + team.guarantee[ANY])
        for _, band in groupby(sorted(siblings, key=lambda t: -t.rank), key=lambda t: t.rank):
            unmet = [(team, wants(team) - shares[team.name]) for team in band if team.weight]
            shares += _by_weight(unmet, max(0, amount - shares.total()), step)
        return shares

    def below(name: str, amount: int) -> Counter[str]:
        shares = among(siblings := children(name), amount, card)
        if parts and any(t.weight and wants(t) and not shares[t.name] for t in siblings):
            shares = among(siblings, amount, 1)
        return sum((below(team.name, shares[team.name]) for team in siblings), shares)

    return below("", pool)


def _by_weight(unmet: list[tuple[Team, int]], surplus: int, card: int) -> Counter[str]:
    """In whole cards. What a satisfied team leaves is divided again, and then the odd cards go."""
    given, remainders, again = Counter[str](), dict[str, Fraction](), True
    while again and (
        hungry := [(t, want - given[t.name]) for t, want in unmet if want > given[t.name]]
    ):
        left, weights, again = surplus - given.total(), sum(t.weight for t, _ in hungry), False
        for team, want in hungry:
            part = Fraction(left * team.weight, weights)
            given[team.name] += want if want <= part else part // card * card
            remainders[team.name] = part % card
            again |= want < part
    for team, want in sorted(unmet, key=lambda each: -remainders.get(each[0].name, 0)):
        given[team.name] += min(card, want - given[team.name], surplus - given.total())
    return given
