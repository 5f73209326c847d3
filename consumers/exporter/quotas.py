"""The series of each quota."""

from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_AMOUNTS = {
    "min": "What a quota guarantees",
    "max": "The most that a quota allows",
    "used": "What is booked or promised under a quota",
    "borrowed": "What a quota uses beyond its guarantee",
}


class QuotaCollector(Collector):
    def __init__(self) -> None:
        self.items: Sequence[Any] = ()
        """The leader keeps it filled with the rows of `GET /v1/quotas`."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["quota", "kind"]
        named = [([item.key, _kind(item)], item) for item in self.items]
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


def _kind(item: Any) -> str:
    """With its group, as two kinds have one name."""
    return f"{item.kind}.{item.api_version.rpartition('/')[0]}".rstrip(".")
