"""Elastic quotas by docs/quota.md. A case's quotas share one key, and its cards one model."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

from benchmarks.judge.case import GPU, USABLE_MIB, Case
from benchmarks.judge.pods import Pod

Use = Counter[str]
"""By namespace."""


class Quotas:
    def __init__(self, case: Case) -> None:
        self.least: dict[str, int] = {}
        self.most: dict[str, int] = {}
        self._in_cards = False
        self._card_mib = USABLE_MIB[case.nodes[0].model]
        for quota in case.of_kind("ElasticQuota"):
            team, spec = quota["metadata"]["namespace"], quota["spec"]
            ((resource, least),) = spec["min"].items()
            self._in_cards, self.least[team] = resource == GPU, int(least)
            if "max" in spec:
                self.most[team] = int(spec["max"][resource])

    def use(self, pods: Iterable[Pod]) -> Use:
        used = Use()
        for pod in pods:
            if pod.namespace in self.least:
                each = 1 if self._in_cards else pod.ask.mib or self._card_mib
                used[pod.namespace] += pod.ask.cards * each
        return used

    def within(self, team: str, used: Use) -> bool:
        return team in self.least and used[team] <= self.least[team]

    def allows(self, team: str, used: Use) -> bool:
        """Whether the team may be the one that brings all use to this."""
        if team not in self.least:
            return True
        under_max = used[team] <= self.most.get(team, used[team])
        return under_max and used.total() <= sum(self.least.values())

    def fair_limit(self, team: str, used: Use) -> Fraction:
        """Its guarantee, and its part of the guarantees that are unused."""
        unused = sum(max(0, least - used[each]) for each, least in self.least.items())
        return self.least[team] * (1 + Fraction(unused, sum(self.least.values())))
