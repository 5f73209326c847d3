"""The series of what is booked and not used."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_BY_NAMESPACE = {
    "gpus": "GPUs that the namespace's running pods have booked",
    "idle_gpus": "GPUs booked by pods that have had no load for 10 minutes",
    "idle_pods": "Pods that have had no load for 10 minutes",
    "unknown_pods": "Running pods whose load is not known",
    "unused_mib": "GPU memory booked beyond the pods' peaks",
}


class WasteCollector(Collector):
    def __init__(self) -> None:
        self.namespaces: Mapping[str, object] = {}
        """Each one's `NamespaceWaste` of the last survey, which takes too long for a scrape."""

    def collect(self) -> Iterator[Metric]:
        for name, text in _BY_NAMESPACE.items():
            family = GaugeMetricFamily(f"gpubus_namespace_{name}", text, labels=["pod_namespace"])
            for namespace, waste in self.namespaces.items():
                family.add_metric([namespace], getattr(waste, name))
            yield family
