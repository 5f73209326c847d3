"""The bus half of the fold: what each node's agent has said, and whether it still speaks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from consumers.state.leases import Leases
from consumers.state.reports import Newest, Reports
from pipeline.assignment import Load
from pipeline.bus.base import Batch, Record
from pipeline.events import (
    GpuSnapshot,
    Heartbeat,
    MalformedError,
    NodeEvent,
    PodResourcesSnapshot,
    UsageSnapshot,
    decode,
)
from pipeline.topics import Topic

_KINDS: dict[Topic, tuple[type[NodeEvent], str]] = {
    Topic.GPUS: (GpuSnapshot, "gpus"),
    Topic.POD_RESOURCES: (PodResourcesSnapshot, "pod_resources"),
    Topic.USAGE: (UsageSnapshot, "usage"),
    Topic.HEARTBEATS: (Heartbeat, "heartbeats"),
}
FOLDED_TOPICS = tuple(_KINDS)
_REPLAYED_PER_KEY = 2


class Skipped(NamedTuple):
    record: Record
    cause: str


class AgentReports:
    def __init__(self, lease_s: float, outage_limit_s: float) -> None:
        self._lease_s = lease_s
        self._outage_limit_s = outage_limit_s
        self._leases = Leases(lease_s)
        self._lost: set[int] = set()
        self._partitions: set[int] = set()
        self.reports: dict[str, Reports] = {}
        self._now = 0.0
        self.replayed = False
        self.expiries = 0
        self.resets = 0
        """How often the log was replaced, and every report with it."""
        self.samples: list[tuple[UsageSnapshot, int, bool]] = []
        """Of the last batch: each with its stamp, and whether no newer one waits on the bus."""

    def alive(self, node: str) -> bool:
        reports = self.reports.get(node)
        return reports is not None and self._leases.alive(node, reports.partition)

    def lease_left(self, node: str) -> float:
        reports = self.reports.get(node)
        return self._leases.left(node, reports.partition) if reports else 0.0

    def silent(self, node: str) -> bool:
        """We can see the node's partition, and its agent has said nothing for a lease."""
        reports = self.reports.get(node)
        if reports is None or not self._leases.sighted(reports.partition):
            return False
        # A new agent's snapshots come before its first heartbeat.
        return not self.alive(node) and self._now - reports.heard_at >= self._lease_s

    def lost(self, node: str) -> bool:
        """We have been blind to the node for longer than we trust an old view."""
        return node in self.reports and self.reports[node].partition in self._lost

    @property
    def blind_for(self) -> float:
        """Seconds since the partition that has been out longest was last current."""
        return max(map(self._leases.blind_for, self._partitions), default=0.0)

    def pod_stopped(self, node: str, uid: str, loads: Mapping[str, Load]) -> None:
        if reports := self.reports.get(node):
            reports.pod_stopped(uid, loads)

    def fold(self, batch: Batch, now: float, wall_ms: int) -> tuple[set[str], list[Skipped]]:
        """Returns the nodes whose state may have changed, and the records that were skipped."""
        changed: set[str] = set()
        skipped, sampled, self.samples = [], set(), []
        if batch.reset:
            self.resets += 1
            changed.update(self.reports)
            self.reports.clear()
            self._leases = Leases(self._lease_s)
        self._now, self.replayed = now, batch.replayed
        # No heartbeat can be aged until the newest stamp of every partition has been read.
        current = batch.current if batch.replayed else frozenset()
        self._partitions |= batch.current
        self._leases.advance(now, current)
        for record in batch.records if batch.replayed else _newest(batch.records):
            try:
                if node := self._fold_record(record, current):
                    changed.add(node)
                    if record.topic is Topic.USAGE and record.partition in current:
                        sampled.add(node)
            except MalformedError as error:
                skipped.append(Skipped(record, str(error)))
        for reports in filter(None, map(self.reports.get, sampled)):
            reports.sampled()
        turned = self._leases.settle(current, wall_ms)
        changed.update(turned)
        self.expiries += sum(not self.alive(node) for node in turned)
        lost = {p for p in self._partitions if self._leases.blind_for(p) > self._outage_limit_s}
        if flipped := lost ^ self._lost:
            changed.update(n for n, reports in self.reports.items() if reports.partition in flipped)
        self._lost = lost
        return changed, skipped

    def _fold_record(self, record: Record, current: frozenset[int]) -> str | None:
        node = (record.key or b"").decode(errors="replace")
        kind, slot = _KINDS[record.topic]
        if record.value is None:
            return self._bury(node, slot, record.partition)
        event = decode(record.value, kind)
        if event.node != node:
            raise MalformedError(f"it is about {event.node!r} but has another key")
        if (reports := self.reports.get(node)) is None:
            reports = self.reports[node] = Reports(record.partition)
        newest: Newest[Any] = getattr(reports, slot)
        if not newest.offer(event, reports.run):
            return None
        changed, reports.heard_at = True, self._now
        if isinstance(event, UsageSnapshot):
            self.samples.append((event, record.appended_ms, record.partition in current))
        if record.topic is Topic.HEARTBEATS:
            changed, reports.run = reports.run != event.boot_id, event.boot_id
            if record.partition != reports.partition:
                self._leases.forget(node, reports.partition)
                changed, reports.partition = True, record.partition
            self._leases.beat(node, reports.partition, record.appended_ms)
        if reports.complete:
            self._leases.vouch(node, reports.partition)
        return node if changed else None

    def _bury(self, node: str, slot: str, partition: int) -> str | None:
        if (reports := self.reports.get(node)) is None or partition != reports.partition:
            return None
        getattr(reports, slot).clear()
        if not reports.heartbeats:
            self._leases.forget(node, reports.partition)
            if not (reports.gpus or reports.pod_resources):
                del self.reports[node]
        return node


def _newest(records: Sequence[Record]) -> list[Record]:
    """Each key's last records. Most of a replay is heartbeats that compaction has yet to drop.

    More than one is kept, in case the last is malformed or a straggler.
    """
    counts: Counter[tuple[Topic, bytes | None]] = Counter()
    kept = []
    for record in reversed(records):
        key = record.topic, record.key
        if counts[key] < _REPLAYED_PER_KEY:
            counts[key] += 1
            kept.append(record)
    return kept[::-1]
