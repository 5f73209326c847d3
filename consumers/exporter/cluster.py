"""The series of the cluster as a whole."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from consumers.exporter.fleet import Fleet
from consumers.exporter.stranded import Stranded
from consumers.exporter.waiting import REASONS, reason_for
from consumers.state.gang_reasons import GangReasons
from consumers.state.view import View

_TOTALS = {
    "nodes": "Nodes that have an agent",
    "nodes_alive": "Nodes whose lease holds",
    "gpus": "Cards",
    "gpus_healthy": "Cards with no fault",
    "gpus_cordoned": "Cards cordoned",
    "usable_mib": "GPU memory for sale",
    "booked_mib": "GPU memory booked",
    "available_mib": "GPU memory that is free and not stranded",
    "measured_mib": "GPU memory in use",
}
_BY_MODEL = {
    "model_gpus": "Cards of the model",
    "model_unused_gpus": "Cards of the model that a pod could have whole",
    "model_usable_mib": "The model's memory for sale",
    "model_booked_mib": "The model's memory that is booked",
}
_BY_NAMESPACE = {
    "namespace_booked_mib": "GPU memory booked by the namespace's pods",
    "namespace_measured_mib": "GPU memory that the namespace's pods use",
}
_WASTE = {
    "gpus": "GPUs that the namespace's running pods have booked",
    "idle_gpus": "GPUs booked by pods that have had no load for 10 minutes",
    "idle_pods": "Pods that have had no load for 10 minutes",
    "unknown_pods": "Running pods whose load is not known",
    "unused_mib": "GPU memory booked beyond the pods' peaks",
}


class ClusterCollector(Collector):
    def __init__(self, view: View, fleet: Fleet) -> None:
        self._view = view
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        view = self._view
        yield _gauge("ready", "1 once the bus is replayed and the lists are read", view.ready)
        yield _gauge(
            "bus_blind_seconds", "Time since the bus was last current", view.agents.blind_for
        )
        yield CounterMetricFamily(
            "gpubus_lease_expiries", "Nodes that fell silent", value=view.agents.expiries
        )
        yield from self._totals()
        yield from self._waiting()

    def _totals(self) -> Iterator[Metric]:
        deque(self._fleet.refresh(), maxlen=0)
        totals = self._fleet.totals
        for name, text in _TOTALS.items():
            yield _gauge(name, text, totals[name, ""])
        yield _labelled(
            "stranded_mib",
            "Free GPU memory that an ordinary pod cannot have",
            "reason",
            ((cause, totals["stranded_mib", cause]) for cause in Stranded),
        )
        # `namespace` is taken: Prometheus gives it to every series scraped in Kubernetes.
        for label, families in (("model", _BY_MODEL), ("pod_namespace", _BY_NAMESPACE)):
            values = sorted({value for name, value in totals if name in families})
            for name, text in families.items():
                yield _labelled(name, text, label, ((v, totals[name, v]) for v in values))

    def _waiting(self) -> Iterator[Metric]:
        pods = [pod for pod in self._view.unbound.values() if pod.waiting]
        counts = Counter(map(reason_for, map(GangReasons(self._view).current, pods)))
        yield _gauge("waiting_pods", "GPU pods turned away", len(pods))
        yield _labelled(
            "pods_waiting",
            "GPU pods turned away, each under its most telling reason",
            "reason",
            ((reason, counts[reason]) for reason in REASONS),
        )
        oldest = min((pod.created for pod in pods if pod.created), default=None)
        age = time.time() - datetime.fromisoformat(oldest).timestamp() if oldest else 0
        yield _gauge("longest_wait_seconds", "Age of the oldest waiting pod", max(0, age))


class WasteCollector(Collector):
    def __init__(self) -> None:
        self.namespaces: Mapping[str, object] = {}
        """Each one's `NamespaceWaste` of the last survey, which takes too long for a scrape."""

    def collect(self) -> Iterator[Metric]:
        for name, text in _WASTE.items():
            values = ((space, getattr(waste, name)) for space, waste in self.namespaces.items())
            yield _labelled(f"namespace_{name}", text, "pod_namespace", values)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gpubus_{name}", text, value=value)


def _labelled(name: str, text: str, label: str, values: Iterable[tuple[str, int]]) -> Metric:
    family = GaugeMetricFamily(f"gpubus_{name}", text, labels=[label])
    for key, value in values:
        family.add_metric([key], value)
    return family
