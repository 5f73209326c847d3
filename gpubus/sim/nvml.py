"""A simulated NVML, with the functions, answers and errors of `pynvml` that the agent uses."""

import threading
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pynvml

from gpubus.inputs.boards import links_of
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from pipeline.events import Card, Links
from pipeline.quantity import MIB

_NO_INSTANCE = 2**32 - 1
_SWITCH = 200
"""Stands where a card's index would, at the far end of a link."""


@dataclass(eq=False, kw_only=True)
class SimulatedCard:
    """A card, which is also its own NVML handle."""

    uuid: str
    index: int
    spec: GpuSpec
    links: Links = field(default_factory=Links)
    processes: dict[int, int] = field(default_factory=dict)
    """MiB by process id."""
    loads: dict[int, int] = field(default_factory=dict)
    """Percent of compute by process id."""
    capability: tuple[int, int] = (8, 0)
    ecc_errors: int = 0
    remapping_pending: bool = False
    remapping_failed: bool = False
    errors: dict[str, int] = field(default_factory=dict)
    """NVML error codes by query, such as `MemoryInfo`. `*` fails them all."""

    @property
    def facts(self) -> Card:
        return self.spec.card(self.index, self.uuid)

    @property
    def busy_percent(self) -> int:
        return min(100, sum(self.loads.copy().values()))

    def answer(self, query: str, value: Any) -> Any:
        if code := self.errors.get(query, self.errors.get("*")):
            raise pynvml.NVMLError(code)
        return value


def cards_of(node: NodeSpec) -> list[SimulatedCard]:
    """UUIDs follow from the node's name, so that they outlast a restart."""
    return [
        SimulatedCard(
            uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node.name}/{index}')}",
            index=index,
            spec=spec,
            links=links or Links(),
        )
        for index, (spec, links) in enumerate(zip(node.gpus, links_of(node.gpus), strict=True))
    ]


def _pci_info(index: int) -> SimpleNamespace:
    return SimpleNamespace(busId=f"00000000:{index + 1:02X}:00.0")


def _far_end(card: SimulatedCard, link: int) -> int:
    ends = [peer for peer, count in enumerate(card.links.nvlinks) for _ in range(count)]
    ends += [_SWITCH] * card.links.switch_links
    if link >= len(ends):
        code = pynvml.NVML_ERROR_INVALID_ARGUMENT if ends else pynvml.NVML_ERROR_NOT_SUPPORTED
        raise pynvml.NVMLError(code)
    return ends[link]


class SimulatedNvml:
    def __init__(self, cards: Sequence[SimulatedCard]) -> None:
        self.cards = list(cards)
        self.responsive = threading.Event()
        """While it is cleared, a call hangs as it does in a wedged driver."""
        self.responsive.set()
        self._initialized = False
        self._watched: set[SimulatedCard] = set()
        self._events: deque[SimpleNamespace] = deque(maxlen=1000)

    def log_xid(self, index: int, code: int) -> None:
        """As with the real driver, only a client that has registered by now hears of it."""
        if self.cards[index] in self._watched:
            self._events.append(SimpleNamespace(device=self.cards[index], eventData=code))

    def nvmlInit(self) -> None:
        self._initialized = True

    def nvmlShutdown(self) -> None:
        self._initialized = False

    def nvmlSystemGetDriverVersion(self) -> str:
        return "simulated"

    def nvmlDeviceGetCount(self) -> int:
        self.responsive.wait()
        if not self._initialized:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> Any:
        return self.cards[index].answer("HandleByIndex", self.cards[index])

    def nvmlDeviceGetUUID(self, card: SimulatedCard) -> Any:
        return card.answer("UUID", card.uuid)

    def nvmlDeviceGetName(self, card: SimulatedCard) -> Any:
        return card.answer("Name", card.spec.model)

    def nvmlDeviceGetCudaComputeCapability(self, card: SimulatedCard) -> Any:
        return card.answer("CudaComputeCapability", card.capability)

    def nvmlDeviceGetPciInfo(self, card: SimulatedCard) -> Any:
        return card.answer("PciInfo", _pci_info(card.index))

    def read_sysfs(self, path: Path) -> str:
        for card in self.cards:
            if path == Path(f"/sys/bus/pci/devices/0000:{card.index + 1:02x}:00.0/numa_node"):
                return f"{-1 if card.links.numa is None else card.links.numa}\n"
        raise FileNotFoundError(path)

    def nvmlDeviceGetTopologyCommonAncestor(self, card: SimulatedCard, other: SimulatedCard) -> Any:
        if not card.links.pcie or (distance := card.links.pcie[other.index]) is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card.answer("TopologyCommonAncestor", distance)

    def nvmlDeviceGetNvLinkState(self, card: SimulatedCard, link: int) -> Any:
        _far_end(card, link)
        return card.answer("NvLinkState", pynvml.NVML_FEATURE_ENABLED)

    def nvmlDeviceGetNvLinkRemotePciInfo(self, card: SimulatedCard, link: int) -> Any:
        return card.answer("NvLinkRemotePciInfo", _pci_info(_far_end(card, link)))

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, card: SimulatedCard, link: int) -> Any:
        kinds = pynvml.NVML_NVLINK_DEVICE_TYPE_GPU, pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
        return card.answer("NvLinkRemoteDeviceType", kinds[_far_end(card, link) == _SWITCH])

    def nvmlDeviceGetMigMode(self, card: SimulatedCard) -> Any:
        return card.answer("MigMode", [int(card.spec.mig)] * 2)

    def nvmlDeviceGetMemoryInfo(self, card: SimulatedCard, version: int | None = None) -> Any:
        total, reserved = (card.spec.memory_mib or 0) * MIB, (card.spec.reserved_mib or 0) * MIB
        used = sum(card.processes.copy().values()) * MIB
        sizes = {"used": used, "reserved": reserved} if version else {"used": used + reserved}
        memory = SimpleNamespace(total=total, free=total - reserved - used, **sizes)
        return card.answer("MemoryInfo", memory)

    def nvmlDeviceGetMemoryLimits_v1(self, card: SimulatedCard, limits: Any) -> None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    def nvmlDeviceGetComputeRunningProcesses(self, card: SimulatedCard) -> Any:
        listed = [
            SimpleNamespace(pid=pid, usedGpuMemory=mib * MIB, gpuInstanceId=_NO_INSTANCE)
            for pid, mib in card.processes.copy().items()
        ]
        return card.answer("ComputeRunningProcesses", listed)

    def nvmlDeviceGetGraphicsRunningProcesses(self, card: SimulatedCard) -> Any:
        return card.answer("GraphicsRunningProcesses", [])

    def nvmlDeviceGetMPSComputeRunningProcesses(self, card: SimulatedCard) -> Any:
        return card.answer("MPSComputeRunningProcesses", [])

    def nvmlDeviceGetProcessUtilization(self, card: SimulatedCard, since: int) -> Any:
        if not (loads := card.loads.copy()):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return [
            SimpleNamespace(pid=p, smUtil=load, timeStamp=since + 1) for p, load in loads.items()
        ]

    def nvmlDeviceGetUtilizationRates(self, card: SimulatedCard) -> Any:
        if card.spec.mig:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card.answer("UtilizationRates", SimpleNamespace(gpu=card.busy_percent, memory=0))

    def nvmlDeviceGetTemperature(self, card: SimulatedCard, sensor: int) -> Any:
        return card.answer("Temperature", 38 + card.busy_percent * 2 // 5)

    def nvmlDeviceGetPowerUsage(self, card: SimulatedCard) -> Any:
        return card.answer("PowerUsage", 70_000 + card.busy_percent * 1500)

    def nvmlDeviceGetTotalEccErrors(self, card: SimulatedCard, kind: int, counter: int) -> Any:
        return card.answer("TotalEccErrors", card.ecc_errors)

    def nvmlDeviceGetRemappedRows(self, card: SimulatedCard) -> Any:
        rows = (0, 0, int(card.remapping_pending), int(card.remapping_failed))
        return card.answer("RemappedRows", rows)

    def nvmlDeviceGetRetiredPagesPendingStatus(self, card: SimulatedCard) -> Any:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlEventSetCreate(self) -> object:
        self._watched.clear()
        self._events.clear()
        return self._events

    def nvmlDeviceRegisterEvents(self, card: SimulatedCard, kinds: int, events: object) -> None:
        self._watched.add(card.answer("RegisterEvents", card))

    def nvmlEventSetWait_v2(self, events: object, timeout_ms: int) -> Any:
        if not self._events:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return self._events.popleft()
