"""The newest snapshots from one node's agent."""

from collections.abc import Container, Mapping
from typing import Generic, TypeVar

from pipeline.assignment import Load
from pipeline.events import (
    GpuSnapshot,
    Heartbeat,
    NodeEvent,
    PodResourcesSnapshot,
    UsageSnapshot,
)

E = TypeVar("E", bound=NodeEvent)

_RUNS_KEPT = 2
_STOPPED_KEPT = 500


class Newest(Generic[E]):
    """The newest record of one topic, for each of the last two runs of the agent.

    Runs have no order: a send that timed out can land after the next run's first record.
    So both are kept, and the heartbeat says which run is the present one.
    """

    __slots__ = ("_by_run",)

    def __init__(self) -> None:
        self._by_run: dict[str, E] = {}

    def offer(self, event: E, present_run: str | None) -> bool:
        """Keep the event unless it is a duplicate or was overtaken. Says whether it was kept."""
        held = self._by_run.get(event.boot_id)
        if held is not None and event.seq <= held.seq:
            return False
        self._by_run.pop(event.boot_id, None)
        self._by_run[event.boot_id] = event
        if len(self._by_run) > _RUNS_KEPT:
            del self._by_run[next(run for run in self._by_run if run != present_run)]
        return True

    def of(self, run: str | None) -> E | None:
        """That run's record, or else the one that arrived last."""
        return self._by_run.get(run or "") or next(reversed(self._by_run.values()), None)

    def has(self, run: str, seq: int) -> bool:
        return run in self._by_run and self._by_run[run].seq >= seq

    def clear(self) -> None:
        self._by_run.clear()

    def __bool__(self) -> bool:
        return bool(self._by_run)


class Reports:
    __slots__ = (
        "_sampled_since",
        "caught_up",
        "gpus",
        "heard_at",
        "heartbeats",
        "partition",
        "pod_resources",
        "run",
        "stopped",
        "usage",
    )

    def __init__(self, partition: int) -> None:
        self.partition = partition
        self.heard_at = 0.0
        self.run: str | None = None
        """The boot id of the heartbeat that arrived last."""
        self.gpus: Newest[GpuSnapshot] = Newest()
        self.pod_resources: Newest[PodResourcesSnapshot] = Newest()
        self.usage: Newest[UsageSnapshot] = Newest()
        self.stopped: tuple[tuple[str, Mapping[str, Load]], ...] = ()
        """The pods that may have ended after the usage sample was taken: UID and bookings."""
        self.caught_up: UsageSnapshot | None = None
        """The last sample behind which no other waited on the bus."""
        self._sampled_since: Container[str] = ()
        self.heartbeats: Newest[Heartbeat] = Newest()

    def pod_stopped(self, uid: str, loads: Mapping[str, Load]) -> None:
        self.stopped = (*self.stopped[-_STOPPED_KEPT:], (uid, loads))

    def sampled(self) -> None:
        """A sample has come, and no other waits on the bus.

        The first after a pod's end may have been on its way by then. The agent takes the next
        only once that one is stored, so a pod that the second still shows has leaked.
        """
        self.caught_up = self.usage.of(self.run)
        if self.stopped:
            self.stopped = tuple(pod for pod in self.stopped if pod[0] not in self._sampled_since)
            self._sampled_since = {uid for uid, _ in self.stopped}

    @property
    def complete(self) -> bool:
        """Whether the snapshots that the last heartbeat vouches for have arrived."""
        beat = self.heartbeats.of(self.run)
        return (
            beat is not None
            and self.gpus.has(beat.boot_id, beat.gpus_seq)
            and self.pod_resources.has(beat.boot_id, beat.pod_resources_seq)
        )
