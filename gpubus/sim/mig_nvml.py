"""The MIG functions of the simulated NVML. They take and give pynvml's own C types."""

import ctypes
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pynvml

from gpubus.sim.mig import ComputeInstance, GpuInstance, MigHardware
from gpubus.sim.nvml import SimulatedCard, SimulatedNvml

_PROFILE_INDEXES = 17
# Slices by the index of a compute profile, which is also its id.
_COMPUTE_SLICES = (1, 2, 3, 4, 7, 8, 6, 1)
_WIDE_SLICE = pynvml.NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1


class SimulatedMigNvml(SimulatedNvml):
    """Any call fails on demand through its card's `errors`, such as `CreateComputeInstance`."""

    def __init__(self, cards: Sequence[SimulatedCard]) -> None:
        super().__init__(cards)
        self.mig = {
            card: MigHardware(card.uuid, card.facts.mig_profiles, card.processes)
            for card in self.cards
            if card.spec.mig
        }
        self._addresses = itertools.count(8, 8)
        self._instances: dict[int | None, tuple[SimulatedCard, GpuInstance]] = {}

    def nvmlDeviceGetHandleByUUID(self, uuid: str) -> Any:
        for card in self.cards:
            if card.uuid == uuid:
                return card.answer("HandleByUUID", card)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetMinorNumber(self, handle: SimulatedCard) -> Any:
        """As on many real machines, it is not the card's index."""
        return handle.answer("MinorNumber", len(self.cards) - 1 - self.cards.index(handle))

    def nvmlDeviceGetUUID(self, card: SimulatedCard | ComputeInstance) -> Any:
        if isinstance(card, ComputeInstance):
            self._owner(card, "MigUUID")
            return card.uuid
        return super().nvmlDeviceGetUUID(card)

    def nvmlDeviceGetComputeRunningProcesses(self, card: SimulatedCard) -> Any:
        """A process is listed once for each instance that it uses, its memory spread over them."""
        listed = super().nvmlDeviceGetComputeRunningProcesses(card)
        if card not in self.mig:
            return listed
        entries = []
        for entry in listed:
            ids = {c.parent.id for c in self.mig[card].devices if entry.pid in c.pids}
            size = entry.usedGpuMemory // max(1, len(ids))
            own = [SimpleNamespace(pid=entry.pid, usedGpuMemory=size, gpuInstanceId=i) for i in ids]
            entries += own or [entry]
        return entries

    def nvmlDeviceGetProcessUtilization(self, card: SimulatedCard, since: int) -> Any:
        if card in self.mig:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return super().nvmlDeviceGetProcessUtilization(card, since)

    def nvmlDeviceGetGpuInstanceProfileInfo(
        self, device: SimulatedCard, profile: int, version: int = 2
    ) -> Any:
        rows = self._hardware(device, "GpuInstanceProfileInfo").rows
        if profile >= _PROFILE_INDEXES:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        for row in rows:
            if row.position == profile:
                info = pynvml.c_nvmlGpuInstanceProfileInfo_v2_t()
                info.id, info.name = row.id, f"MIG {row.profile.name}"
                info.sliceCount = row.profile.compute_slices
                info.instanceCount = row.profile.max_instances
                info.memorySizeMB = row.profile.memory_mib
                return info
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlDeviceGetGpuInstancePossiblePlacements(
        self, device: SimulatedCard, profileId: int, placementsRef: Any, countRef: Any
    ) -> None:
        profile = self._hardware(device, "GpuInstancePossiblePlacements").row(profileId).profile
        _fill(placementsRef, countRef, [(start, profile.memory_slices) for start in profile.starts])

    def nvmlDeviceGetGpuInstances(
        self, device: SimulatedCard, profileId: int, gpuInstancesRef: Any, countRef: Any
    ) -> None:
        row = self._hardware(device, "GpuInstances").row(profileId)
        known = self._instances.copy().items()
        own = [address for address, (card, one) in known if card is device and one.row == row]
        _fill(gpuInstancesRef, countRef, [_handle(address) for address in own])

    def nvmlDeviceCreateGpuInstanceWithPlacement(
        self, device: SimulatedCard, profileId: int, placement: Any
    ) -> Any:
        where = ctypes.cast(placement, ctypes.POINTER(pynvml.c_nvmlGpuInstancePlacement_t))[0]
        hardware = self._hardware(device, "CreateGpuInstanceWithPlacement")
        instance = hardware.create(profileId, where.start, where.size)
        address = next(self._addresses)
        self._instances[address] = device, instance
        return _handle(address)

    def nvmlGpuInstanceGetInfo(self, gpuInstance: Any) -> Any:
        _, instance = self._instance(gpuInstance, "GpuInstanceGetInfo")
        placement = (instance.start, instance.row.profile.memory_slices)
        return pynvml.c_nvmlGpuInstanceInfo_t(
            id=instance.id, profileId=instance.row.id, placement=placement
        )

    def nvmlGpuInstanceDestroy(self, gpuInstance: Any) -> None:
        hardware, instance = self._instance(gpuInstance, "GpuInstanceDestroy")
        hardware.destroy(instance)
        del self._instances[_address(gpuInstance)]

    def nvmlGpuInstanceGetComputeInstanceProfileInfo(
        self, device: Any, profile: int, engProfile: int, version: int = 2
    ) -> Any:
        _, instance = self._instance(device, "ComputeInstanceProfileInfo")
        if engProfile != pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        info = pynvml.c_nvmlComputeInstanceProfileInfo_v2_t()
        info.id, info.sliceCount = profile, _compute_slices(instance, profile)
        info.multiprocessorCount = 26 if profile == _WIDE_SLICE else 16 * info.sliceCount
        return info

    def nvmlGpuInstanceCreateComputeInstance(self, gpuInstance: Any, profileId: int) -> Any:
        hardware, instance = self._instance(gpuInstance, "CreateComputeInstance")
        return hardware.create_compute(instance, profileId, _compute_slices(instance, profileId))

    def nvmlGpuInstanceGetComputeInstanceById(
        self, gpuInstance: Any, computeInstanceId: int
    ) -> Any:
        _, instance = self._instance(gpuInstance, "ComputeInstanceById")
        if computeInstanceId not in instance.computes:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return instance.computes[computeInstanceId]

    def nvmlComputeInstanceDestroy(self, computeInstance: ComputeInstance) -> None:
        self._owner(computeInstance, "ComputeInstanceDestroy").destroy_compute(computeInstance)

    def nvmlDeviceGetMaxMigDeviceCount(self, device: SimulatedCard) -> Any:
        count = self.mig[device].engines if device in self.mig else 0
        return device.answer("MaxMigDeviceCount", count)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, device: SimulatedCard, index: int) -> Any:
        devices = self._hardware(device, "MigDeviceHandleByIndex").devices
        if index >= len(devices):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return devices[index]

    def nvmlDeviceGetGpuInstanceId(self, device: ComputeInstance) -> int:
        self._owner(device, "GpuInstanceId")
        return device.parent.id

    def nvmlDeviceGetComputeInstanceId(self, device: ComputeInstance) -> int:
        self._owner(device, "ComputeInstanceId")
        return device.id

    def nvmlDeviceGetAttributes(self, device: ComputeInstance) -> Any:
        self._owner(device, "Attributes")
        return pynvml.c_nvmlDeviceAttributes(
            gpuInstanceSliceCount=len(device.parent.engines),
            computeInstanceSliceCount=len(device.engines),
            memorySizeMB=device.parent.row.profile.memory_mib,
        )

    def _hardware(self, card: SimulatedCard, query: str) -> MigHardware:
        self.responsive.wait()
        card.answer(query, None)
        if card not in self.mig:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return self.mig[card]

    def _instance(self, handle: Any, query: str) -> tuple[MigHardware, GpuInstance]:
        if (known := self._instances.get(_address(handle))) is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return self._hardware(known[0], query), known[1]

    def _owner(self, compute: ComputeInstance, query: str) -> MigHardware:
        for card, hardware in self.mig.items():
            if compute in hardware.devices:
                return self._hardware(card, query)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)


def _compute_slices(instance: GpuInstance, index: int) -> int:
    if index >= len(_COMPUTE_SLICES):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    profile = instance.row.profile
    wide = (profile.compute_slices, profile.memory_slices) == (1, 2)
    if _COMPUTE_SLICES[index] > profile.compute_slices or (index == _WIDE_SLICE and not wide):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return _COMPUTE_SLICES[index]


def _fill(array: Any, count: Any, items: Sequence[Any]) -> None:
    array[: len(items)] = items
    ctypes.cast(count, ctypes.POINTER(ctypes.c_uint))[0] = len(items)


def _handle(address: int | None) -> Any:
    """An opaque pointer, which nobody follows."""
    return ctypes.cast(ctypes.c_void_p(address), pynvml.c_nvmlGpuInstance_t)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
