"""Prometheus metrics. docs/monitoring.md lists them."""

from collections.abc import AsyncIterator, Collection, Sequence
from itertools import chain

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from consumers.exporter.cluster import ClusterCollector, WasteCollector
from consumers.exporter.fleet import FAMILIES, Fleet
from consumers.exporter.quotas import QuotaCollector
from consumers.state.agents import FOLDED_TOPICS
from consumers.state.view import View
from pipeline.slices import run_sliced, sliced

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_WAIT_BUCKETS = (2, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 72 * 3600)
_LAG_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 30, 120)


class Metrics:
    def __init__(self, view: View) -> None:
        self._fleet = Fleet(view)
        registry = self.registry = CollectorRegistry(auto_describe=True)
        """All but the series of single nodes and cards, which `scrape` adds."""
        ProcessCollector(registry=registry)
        registry.register(ClusterCollector(view, self._fleet))
        self.quotas = QuotaCollector()
        registry.register(self.quotas)
        self.waste = WasteCollector()
        registry.register(self.waste)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"gpubus_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"gpubus_{name}", text, labels, buckets=buckets, registry=registry)

        self.verb_seconds = histogram(
            "verb_seconds", "Time to answer kube-scheduler", _LATENCY_BUCKETS, "verb"
        )
        self.bus_lag_seconds = histogram(
            "bus_lag_seconds",
            "Time from the broker's stamp to the view, for each batch's oldest record",
            _LAG_BUCKETS,
        )
        self.wait_seconds = histogram(
            "wait_seconds", "Time from a pod's creation to its bind", _WAIT_BUCKETS
        )
        self.binds = counter("binds", "Binds: bound, refused, failed or unknown", "result")
        self.admissions = counter("admissions", "GPU pods allowed or rejected", "result")
        self.evictions = counter("evictions", "Pods evicted for staying over their share")
        self.preemptions = counter("preemptions", "Pods evicted for one of higher priority")
        self.waste_evictions = counter(
            "waste_evictions", "Pods idle, moved, drained, refused or on a failed card", "cause"
        )
        self.reclaims = counter("reclaims", "Pods evicted as they had borrowed quota")
        self.nudges = counter("nudges", "Waiting pods sent back to the scheduler")
        self.failed_nudges = counter("failed_nudges", "Such edits that failed, and are retried")
        self.gang_aborts = counter("gang_aborts", "Gangs that were planned, and then not bound")
        self.gang_evictions = counter("gang_evictions", "Pods evicted as their gang stayed partial")
        self.records = counter("records", "Records read from the bus")
        self.topic_records = counter("topic_records", "Records read, by topic", "topic")
        self.malformed_records = counter("malformed_records", "Records skipped", "topic")
        self.malformed_calls = counter("malformed_calls", "Scheduling calls refused", "verb")
        self.dropped_decisions = counter("dropped_decisions", "Decisions never published")
        self.forwarded = counter("forwarded_calls", "Scheduling calls passed to the leader")
        self.denied = counter("denied_calls", "Callers turned away: verbs or reads", "routes")
        self.takeovers = counter("takeovers", "Times that this server became the leader")
        self.dropped_watchers = counter("dropped_watchers", "Watchers cut off for being slow")
        self.mirror_writes = counter("mirror_writes", "Writes to custom resources", "result")

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"gpubus_{name}", text, labels, registry=registry)

        self.leader = gauge("leader", "1 on the server that binds")
        self.queue_jobs = gauge("queue_jobs", "Pods and gangs that wait", "kind", "state")
        self.nodes_wanted = gauge("nodes_wanted", "Nodes asked of an autoscaler", "pool")
        self.held_idle_gpus = gauge("held_idle_gpus", "Empty cards held for jobs that wait")
        self.scattered_gpus = gauge("scattered_gpus", "Whole cards that scattering costs")
        self.scattered_nodes = gauge("scattered_nodes", "Whole nodes that scattering costs")
        self.bus_lag_records = gauge("bus_lag_records", "Records on the bus not yet read")
        self.accounts_failing = gauge("accounts_failing", "1 if the leader cannot store accounts")
        self.watchers = gauge("watchers", "Open watches")
        self.certificate_expiry = gauge(
            "certificate_expiry_timestamp_seconds", "When a certificate ends", "certificate"
        )
        # Prometheus sees no increase in a counter that is born at 1.
        for family, values in (
            (self.binds, ("bound", "refused", "failed", "unknown")),
            (self.admissions, ("allowed", "rejected")),
            (self.malformed_calls, ("filter", "prioritize", "preempt", "bind", "admit")),
            (self.waste_evictions, ("idle", "moved", "drain", "fault", "refused")),
            (self.denied, ("verbs", "reads")),
            (self.topic_records, FOLDED_TOPICS),
            (self.malformed_records, FOLDED_TOPICS),
        ):
            for value in values:
                family.labels(value)

    async def exposition(self, names: Collection[str]) -> AsyncIterator[bytes]:
        """The text of these metrics, or of all, in pieces and in slices."""
        await run_sliced(self._fleet.refresh())
        yield generate_latest(self.registry.restricted_registry(names) if names else self.registry)
        families = (family for family in FAMILIES if not names or f"gpubus_{family}" in names)
        pieces = chain.from_iterable(map(self._fleet.pieces, families))
        async for piece in sliced(chain(pieces, self.quotas.team_pieces(names))):
            yield piece
