"""Reads cards from NVML. Every method blocks: call them through BlockingCalls."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace

from agents.errors import ReadError
from agents.health import Check, Health
from agents.links import LinkReader, ReadFile
from agents.mig import Partitioner
from agents.nvml_calls import memory_info, mib_up, reading, supported
from agents.processes import Proc
from agents.usage import Meter
from pipeline.errors import GpubusError
from pipeline.events import Card, CardUsage
from pipeline.quantity import MIB

FACTS_TTL_S = 30.0

_MAX_EVENTS_PER_READ = 1000


class Inventory(NamedTuple):
    driver: str | None
    cards: tuple[Card, ...]


class NvmlReader:
    """`library` is the `pynvml` module, or a simulated driver with the same functions."""

    def __init__(
        self,
        library: Any,
        *,
        assumed_memory_mib: int | None = None,
        proc: Proc,
        health: Health,
        partitioner: Partitioner | None = None,
        read_sysfs: ReadFile,
        excluded_models: Sequence[str] = (),
    ) -> None:
        self._links = LinkReader(library, read_sysfs)
        self._excluded = [_words(model) for model in excluded_models if model.strip()]
        self.partitioner = partitioner or Partitioner(library)
        self._nvml = library
        self._assumed_memory_mib = assumed_memory_mib
        self._facts: dict[str, tuple[Card, float]] = {}
        self._meter = Meter(library, proc)
        self._health = health
        self._known = self._health.faulty_cards
        self._handles: dict[str, Any] = {}
        self._open = False
        self._driver: str | None = None
        self._events: Any = None
        self._registered: dict[str, int | None] = {}

    def inventory(self, now: float, cleared: Mapping[str, str]) -> Inventory:
        """Every card ever seen. One that has stopped answering is listed with a fault.

        `cleared` has the ids of the faults that an operator has cleared, by UUID.
        """
        try:
            self._ensure_open()
            count = self._nvml.nvmlDeviceGetCount()
        except pynvml.NVMLError_LibraryNotFound as error:
            raise GpubusError(
                "NVML (libnvidia-ml.so.1) was not found; run the agent on a node with NVIDIA's "
                "driver, or try simulated nodes with `gpubus up`"
            ) from error
        except pynvml.NVMLError as error:
            self._close()
            raise ReadError(f"NVML failed ({error}); check the driver with nvidia-smi") from error
        handles = {}
        for index in range(count):
            with contextlib.suppress(pynvml.NVMLError):
                handle = self._nvml.nvmlDeviceGetHandleByIndex(index)
                card = self._card(handle, index, now)
                self._known[card.uuid] = card
                handles[card.uuid] = handle
        if count and not self._known:
            self._close()
            raise ReadError(f"none of NVML's {count} cards answers; check them with nvidia-smi")
        for uuid, card in list(self._known.items()):
            if any(words in _words(card.model) for words in self._excluded):
                del self._known[uuid]
                handles.pop(uuid, None)
        self._handles = handles
        self._drain_xids()
        checks = {uuid: self._check(handle) for uuid, handle in handles.items()}
        cards = self._health.review(self._known, checks, cleared, now)
        described = (self.partitioner.described(c) if c.uuid in handles else c for c in cards)
        in_order = sorted(described, key=lambda card: card.index)
        return Inventory(self._driver, tuple(self._links.described(in_order, handles, now)))

    def usage(self) -> tuple[CardUsage, ...]:
        """Readings of the cards that answered the last inventory."""
        return tuple(self._meter.measure(uuid, handle) for uuid, handle in self._handles.items())

    def _ensure_open(self) -> None:
        if not self._open:
            self._nvml.nvmlInit()
            self._driver = reading(self._nvml.nvmlSystemGetDriverVersion)
            self._events = reading(self._nvml.nvmlEventSetCreate)
            self._registered = {}
            self._open = True

    def _close(self) -> None:
        """Start afresh at the next read, as is needed after the driver was reloaded."""
        if self._open:
            self._open = False
            self._handles = {}
            reading(self._nvml.nvmlShutdown)

    def _card(self, handle: Any, index: int, now: float) -> Card:
        uuid = self._nvml.nvmlDeviceGetUUID(handle)
        facts = self._recent_facts(handle, uuid, now)
        # The UUID may come from the driver's memory; this call needs the card itself.
        try:
            memory_info(self._nvml, handle)
        except pynvml.NVMLError_GpuIsLost:
            raise
        except pynvml.NVMLError:
            pass
        return replace(facts, index=index)

    def _recent_facts(self, handle: Any, uuid: str, now: float) -> Card:
        """Facts hardly change. They are read again once old, and the last serve if that fails."""
        if uuid not in self._facts or now - self._facts[uuid][1] >= FACTS_TTL_S:
            try:
                self._facts[uuid] = self._read_facts(handle, uuid), now
            except pynvml.NVMLError:
                if uuid not in self._facts:
                    raise
        return self._facts[uuid][0]

    def _read_facts(self, handle: Any, uuid: str) -> Card:
        mig = supported(self._nvml.nvmlDeviceGetMigMode, handle)
        mig_on = bool(mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
        try:
            memory = supported(memory_info, self._nvml, handle)
        except pynvml.NVMLError_NoPermission:
            if not mig_on:
                raise
            memory = None  # With MIG on it takes privileges, and the card must still be listed.
        pci = supported(self._nvml.nvmlDeviceGetPciInfo, handle)
        return Card(
            index=0,
            uuid=uuid,
            model=self._nvml.nvmlDeviceGetName(handle),
            memory_mib=memory.total // MIB if memory else self._assumed_memory_mib,
            reserved_mib=mib_up(memory.reserved) if memory else None,
            bus_id=pci.busId if pci else None,
            mig=mig_on,
        )

    def _check(self, handle: Any) -> Check:
        nvml, failed = self._nvml, []

        def ask(query: Any, *arguments: int) -> Any:
            try:
                return supported(query, handle, *arguments)
            except pynvml.NVMLError as error:
                failed.append(error)
                return None

        uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        ecc_errors = ask(nvml.nvmlDeviceGetTotalEccErrors, *uncorrected)
        _, _, rows_pending, rows_failed = ask(nvml.nvmlDeviceGetRemappedRows) or [None] * 4
        pages_pending = ask(nvml.nvmlDeviceGetRetiredPagesPendingStatus)
        return Check(ecc_errors, rows_failed, not (failed or rows_pending or pages_pending))

    def _drain_xids(self) -> None:
        """The driver queues events, so asking once per read, without waiting, misses none."""
        if self._events is None:
            return
        register = self._nvml.nvmlDeviceRegisterEvents
        for uuid in self._handles.keys() - self._registered.keys():
            with contextlib.suppress(pynvml.NVMLError):
                kind = pynvml.nvmlEventTypeXidCriticalError
                supported(register, self._handles[uuid], kind, self._events)
                self._registered[uuid] = _address(self._handles[uuid])
        for _ in range(_MAX_EVENTS_PER_READ):
            event = reading(self._nvml.nvmlEventSetWait_v2, self._events, 0)
            if event is None:
                return
            if source := self._uuid_of(event.device):
                self._health.record_xid(source, event.eventData)

    def _uuid_of(self, handle: Any) -> str | None:
        """Look the handle up first, since a card that has fallen off the bus reports no UUID."""
        address = _address(handle)
        known = (uuid for uuid, registered in self._registered.items() if registered == address)
        return next(known, None) or reading(self._nvml.nvmlDeviceGetUUID, handle)


def _words(model: str) -> str:
    """Padded, so that `A10` is found in `NVIDIA A10` but not in `NVIDIA A100-SXM4-80GB`."""
    return f" {' '.join(model.lower().replace('-', ' ').split())} "


def _address(handle: Any) -> int | None:
    """pynvml wraps the same C pointer in a new object each time."""
    is_pointer = isinstance(handle, ctypes._Pointer)
    return ctypes.cast(handle, ctypes.c_void_p).value if is_pointer else id(handle)
