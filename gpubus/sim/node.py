"""One simulated node: a driver, a device manager, and the production agent on top of them."""

import asyncio
import logging
from typing import Any

import msgspec

from agents.agent import Agent, AgentSettings
from agents.clearances import Clearances
from agents.errors import HandoverError
from agents.fault_file import MemoryStorage
from agents.health import Health
from agents.mig import Partitioner
from agents.nvml import NvmlReader
from gpubus.inputs.nodes import NodeSpec
from gpubus.sim import lifecycle
from gpubus.sim.devices import AdmissionError, DeviceManager
from gpubus.sim.mig import ComputeInstance, MigHardware
from gpubus.sim.mig_nvml import SimulatedMigNvml
from gpubus.sim.nvml import cards_of
from gpubus.sim.processes import SimulatedProcesses
from pipeline.bus.base import Bus
from pipeline.errors import UsageError
from pipeline.events import encode
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Pod
from pipeline.manifests import GpushareUnit
from pipeline.request import GPU_RESOURCE

log = logging.getLogger(__name__)

CARDS_ANNOTATION = "sim.gpubus.io/cards"
"""The true inventory, so that an audit needs nothing but the API server."""


class SimulatedNode:
    def __init__(self, spec: NodeSpec, bus: Bus, gpushare_unit: GpushareUnit = "GiB") -> None:
        self.spec = spec
        self.nvml = SimulatedMigNvml(cards_of(spec))
        self._partitioner = Partitioner(self.nvml)
        self._given: dict[str, list[str]] = {}
        self.processes = SimulatedProcesses(self.nvml.cards)
        self._settings = AgentSettings(node=spec.name, mode=spec.mode)
        cards = [card.facts for card in self.nvml.cards]
        self.devices = DeviceManager(spec.mode, cards, self._settings.slots_per_card, gpushare_unit)
        if spec.dra:
            self.devices.devices = []
        self.api: KubeClient | None = None
        self._disk = MemoryStorage()
        self._bus = bus
        self._agent: asyncio.Task[None] | None = None
        self._reporter: Agent | None = None

    async def admit(self, pod: Pod) -> None:
        """Give the pod its devices, as the kubelet and the agent's Allocate do together."""
        if self.spec.dra:  # Its claims were allocated before it was bound.
            return
        if booking := self.devices.admit(pod):
            shares = booking.assignment.shares()
            try:
                uuids = await self._partitioner.provide(shares, booking.with_others)
            except HandoverError as error:
                self.devices.release(pod.metadata.uid)
                raise AdmissionError(str(error)) from error
            self._given[pod.metadata.uid] = uuids
        self._start_work(pod)

    def _start_work(self, pod: Pod) -> None:
        if not (percent := lifecycle.number(pod, lifecycle.MEMORY_ANNOTATION)):
            return
        load = min(100, round(lifecycle.number(pod, lifecycle.LOAD_ANNOTATION) or 0))
        given = self.devices.memory_of(pod.metadata.uid)
        for card in self.nvml.cards:
            free = card.facts.usable_mib - sum(card.processes.values())
            if (mib := min(free, int(given.get(card.uuid, 0) * percent / 100))) > 0:
                self.use(card.index, mib, pod.metadata.uid, load)

    def use(self, index: int, mib: int, pod_uid: str | None = None, load_percent: int = 0) -> None:
        """Set a process's memory on a card, and spare the user the wait for the next sample."""
        hardware = self.nvml.mig.get(self.nvml.cards[index])
        device = self._mig_device(hardware, pod_uid) if hardware and mib else None
        pid = self.processes.use(index, mib, pod_uid)
        if load_percent:
            self.nvml.cards[index].loads[pid] = load_percent
        if hardware:
            for other in hardware.devices:
                other.pids.discard(pid)
        if device:
            device.pids.add(pid)
        if self._reporter is not None:
            self._reporter.measure_soon()

    def _mig_device(self, hardware: MigHardware, pod_uid: str | None) -> ComputeInstance:
        """The pod's own. Any other process takes one that no pod has, if there is one."""
        own = self._given.get(pod_uid or "", ())
        given = {uuid for uuids in self._given.values() for uuid in uuids}
        if not hardware.devices:
            raise UsageError("--gpu: the card has no MIG instance to run on; run a pod on it first")
        return min(hardware.devices, key=lambda d: (d.uuid not in own, d.uuid in given))

    def end_pod(self, uid: str) -> None:
        self._given.pop(uid, None)
        self.processes.end(uid)
        self.devices.release(uid)

    def start_agent(self, delay_s: float = 0) -> None:
        if self._agent is None or self._agent.done():
            self._agent = asyncio.create_task(self._run_agent(delay_s))

    def stop_agent(self) -> None:
        if self._agent is not None:
            self._agent.cancel()
            self._agent = None

    async def _run_agent(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        try:
            nvml = NvmlReader(
                self.nvml,
                proc=self.processes,
                health=Health(self._disk),
                partitioner=self._partitioner,
                read_sysfs=self.nvml.read_sysfs,
            )
            self._reporter = Agent(self._settings, self._bus, nvml, self.devices)
            if self.api is not None:
                self._reporter.clearances = Clearances(self.api, self.spec.name)
            await self._reporter.run()
        except Exception:
            log.exception("the agent of %s has crashed", self.spec.name)

    def manifest(self, now: str) -> dict[str, Any]:
        spec = self.spec
        resources = {
            "cpu": spec.cpu,
            "memory": spec.memory,
            "ephemeral-storage": "1Ti",
            "pods": "250",
        }
        if self.devices.devices:
            resources[GPU_RESOURCE] = str(len(self.devices.devices))
        cards = [
            {"uuid": card.uuid, "model": card.spec.model, "usable_mib": card.facts.usable_mib}
            | ({"mig": card.facts.mig_profiles} if card.spec.mig else {})
            for card in self.nvml.cards
        ]
        ready = {"type": "Ready", "status": "True", "reason": "Simulated", "lastHeartbeatTime": now}
        return {
            "metadata": {
                "name": spec.name,
                "labels": spec.node_labels,
                "annotations": {CARDS_ANNOTATION: encode(cards).decode()},
            },
            "spec": {"taints": msgspec.to_builtins(spec.taints)},
            "status": {
                "capacity": resources,
                "allocatable": resources,
                "conditions": [ready],
                "nodeInfo": {"kubeletVersion": "simulated"},
            },
        }
