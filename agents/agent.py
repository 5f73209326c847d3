"""The agent's loop: read the node, publish what changed, then send a heartbeat."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agents.blocking import BlockingCalls
from agents.clearances import Clearances
from agents.errors import ReadError
from agents.kubelet import Channel
from agents.nvml import Inventory, NvmlReader
from agents.pod_resources import read_pod_resources
from agents.publisher import Publisher
from pipeline.bus.base import Bus, BusError
from pipeline.events import (
    DEFAULT_SLOTS,
    Card,
    GpuSnapshot,
    Heartbeat,
    Mode,
    PodDevices,
    PodResourcesSnapshot,
    RefusedPod,
    UsageSnapshot,
)
from pipeline.tasks import Loop, Outage, supervise, wait_at_most
from pipeline.topics import Topic


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    node: str
    mode: Mode = "share"
    slots_per_card: int = DEFAULT_SLOTS
    heartbeat_s: float = 2.0
    usage_s: float = 10.0
    nvml_timeout_s: float = 5.0


class Agent:
    def __init__(
        self, settings: AgentSettings, bus: Bus, nvml: NvmlReader, kubelet: Channel
    ) -> None:
        self._settings = settings
        self._nvml = nvml
        self._kubelet = kubelet
        self._publisher = Publisher(bus, settings.node)
        self._driver = BlockingCalls("NVML", settings.nvml_timeout_s)
        self.cards: tuple[Card, ...] = ()
        self.clearances: Clearances | None = None
        self.precondition: Callable[[], None] = lambda: None
        """Called before each heartbeat. If it raises ReadError, none is sent."""
        self.obstacle: Callable[[], str | None] = lambda: None
        """Returns why a container would not get its card, if so. That closes the node."""
        self.refused: Callable[[], tuple[RefusedPod, ...]] = tuple
        self.limits: Callable[[], tuple[str | None, str | None]] = lambda: (None, None)
        """Returns what holds a share to its memory, and why the driver does not."""
        self.status_file: Path | None = None
        """For probes: written with every report, and empty unless there is an obstacle."""
        self.driver: str | None = None
        self._announcement: str | None = None
        self._announced = asyncio.Event()
        self._report_now = asyncio.Event()
        nvml.partitioner.on_change = self._report_now.set
        self._usage_due = 0.0
        self._pods: tuple[PodDevices, ...] = ()
        self._outage = Outage(__name__, f"no heartbeat from {settings.node}")

    def measure_soon(self) -> None:
        """Send usage with the next heartbeat, however recent the last sample is."""
        self._usage_due = 0.0

    def measure_now(self) -> None:
        self.measure_soon()
        self._report_now.set()

    async def announce(self, closed: str) -> None:
        """Close the node for the rest of this run. Returns once the bus has the record."""
        self._announcement = closed
        self._report_now.set()
        await self._announced.wait()

    async def read_cards(self, now: float) -> Inventory:
        cleared = self.clearances.fault_ids if self.clearances else {}
        inventory = await self._driver.run(lambda: self._nvml.inventory(now, cleared))
        self.driver, self.cards = inventory
        if self.clearances:
            self.clearances.refresh_for(self.cards)
        return inventory

    async def run(self) -> None:
        """Report until cancelled. While any step fails, no heartbeat goes out."""
        loops: dict[str, Loop] = {"reports": self._keep_reporting}
        if self.clearances:
            loops["clearances"] = self.clearances.run
        with contextlib.closing(self):
            await supervise(loops)

    def close(self) -> None:
        self._driver.close()

    async def _keep_reporting(self) -> None:
        while True:
            started = time.monotonic()
            self._report_now.clear()
            await asyncio.to_thread(self._write_status, self.obstacle())
            try:
                await self._report(started)
                self._outage.over()
            except ReadError as error:
                self._outage.failed(str(error))
            except BusError as error:
                self._outage.failed(str(error))
                self._publisher.forget()
                self.measure_soon()
            left_s = started + self._settings.heartbeat_s - time.monotonic()
            await wait_at_most(left_s, self._report_now.wait())

    def _write_status(self, obstacle: str | None) -> None:
        if self.status_file:
            with contextlib.suppress(OSError):  # Health reports a folder that is not writable.
                self.status_file.parent.mkdir(parents=True, exist_ok=True)
                self.status_file.write_text(obstacle or "")

    async def _report(self, now: float) -> None:
        settings, publisher = self._settings, self._publisher
        inventory, announcement = await self.read_cards(now), self._announcement
        limits, no_driver_limit = self.limits()
        # This goes first, so that a fault is known even while the kubelet is dead.
        await publisher.send_if_due(
            Topic.GPUS,
            GpuSnapshot,
            now=now,
            mode=settings.mode,
            slots_per_card=settings.slots_per_card,
            closed=announcement or self.obstacle(),
            limits=limits,
            no_driver_limit=no_driver_limit,
            **inventory._asdict(),
        )
        if announcement:
            self._announced.set()
        resources = await read_pod_resources(self._kubelet, allocatable=settings.mode == "observe")
        await publisher.send_if_due(
            Topic.POD_RESOURCES,
            PodResourcesSnapshot,
            now=now,
            refused=self.refused(),
            **resources._asdict(),
        )
        changed, self._pods = resources.pods != self._pods, resources.pods
        if changed or now >= self._usage_due:
            # The driver frees a pod's memory a moment after its end, so a change earns two samples.
            self._usage_due = now if changed else now + settings.usage_s - settings.heartbeat_s / 2
            cards = await self._driver.run(self._nvml.usage)
            await publisher.send(Topic.USAGE, UsageSnapshot, cards=cards)
        self.precondition()
        await publisher.send(
            Topic.HEARTBEATS,
            Heartbeat,
            gpus_seq=publisher.seq[Topic.GPUS],
            pod_resources_seq=publisher.seq[Topic.POD_RESOURCES],
        )
