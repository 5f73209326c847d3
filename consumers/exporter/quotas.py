"""The series of each quota and each team."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from consumers.exporter.node_series import quoted
from pipeline.slices import batches

_AMOUNTS = {
    "min": "What a quota guarantees",
    "max": "The most that a quota allows",
    "used": "What is booked or promised under a quota",
    "borrowed": "What a quota uses beyond its guarantee",
}
_TEAMS = {
    "guaranteed_gpus": ("guarantee", "Cards that a team is guaranteed"),
    "limit_gpus": ("limit", "The most cards that a team may have"),
    "used_gpus": ("used", "Cards that are booked or promised to a team"),
    "share_gpus": ("share", "Cards that are a team's share of the cluster"),
    "borrowed_gpus": ("borrowed", "Cards that a team uses beyond its guarantee"),
    "recent_gpus": ("recent_use", "A team's recent use, by which teams take turns"),
    "waiting_pods": ("waiting_pods", "Pods of a team that wait"),
    "problems": ("problems", "Mistakes in a team's object"),
}
_MOST_TEAMS, _MOST_MODELS = 5000, 8


class QuotaCollector(Collector):
    def __init__(self) -> None:
        self.items: Sequence[Any] = ()
        """The leader keeps it filled with the rows of `GET /v1/quotas`."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["quota", "kind"]
        named = [([item.key, _kind(item)], item) for item in self.items if not item.only_a_team]
        for name, text in _AMOUNTS.items():
            family = GaugeMetricFamily(f"gpubus_quota_{name}", text, labels=[*labels, "unit"])
            for values, item in named:
                for limit in item.limits:
                    if (amount := getattr(limit, name)) is not None:
                        family.add_metric([*values, limit.unit], amount)
            yield family
        text = "Pods that wait under a quota: all, those it stops, and those a budget blocks"
        pods = GaugeMetricFamily("gpubus_quota_pods", text, labels=[*labels, "state"])
        text = "1 for each namespace that a quota counts"
        members = GaugeMetricFamily(
            "gpubus_quota_namespace", text, labels=[*labels, "pod_namespace"]
        )
        for values, item in named:
            for state in ("waiting", "stopped", "blocked"):
                pods.add_metric([*values, state], getattr(item, f"{state}_pods"))
            for namespace in item.namespaces:
                members.add_metric([*values, namespace], 1)
        yield from (pods, members)

    def team_pieces(self, names: Collection[str]) -> Iterator[bytes]:
        """The text of these families of the teams, or of all. There are too many for `collect`."""
        teams = [item for item in self.items if item.cards and item.enforced]
        teams = sorted(teams, key=lambda item: item.depth)[:_MOST_TEAMS]
        for family, (field, text) in _TEAMS.items():
            name = f"gpubus_team_{family}"
            if not names or name in names:
                yield f"# HELP {name} {text}\n# TYPE {name} gauge\n".encode()
                for batch in batches(teams, 50):
                    yield "".join(s for item in batch for s in _lines(name, field, item)).encode()


def _lines(name: str, field: str, item: Any) -> Iterator[str]:
    own = f"team={quoted(item.key)},kind={quoted(_kind(item))},parent={quoted(item.parent)}"
    if hasattr(item, field):
        value = getattr(item, field)
        yield f"{name}{{{own}}} {len(value) if isinstance(value, list) else value}\n"
        return
    for model, cards in (("*", item.cards), *islice(item.models.items(), _MOST_MODELS)):
        if (value := getattr(cards, field)) is not None:
            yield f"{name}{{{own},model={quoted(model)}}} {value}\n"


def _kind(item: Any) -> str:
    """With its group, as two kinds have one name."""
    return f"{item.kind}.{item.api_version.rpartition('/')[0]}".rstrip(".")
