"""NVML's MIG calls for one card. Every method blocks, and raises NVMLError."""

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pynvml

from agents.nvml_calls import mig_handles, reading, running_processes, supported
from pipeline.mig import MAX_SLICES, MigInstance, MigProfile, MigSlot, MigTable

# More than any driver has, so that one which is newer than pynvml is read in full.
_PROFILE_INDEXES = range(32)


class _Row(NamedTuple):
    id: int
    """The id that NVML's other calls take. It differs from the profile's index."""
    profile: MigProfile


class _Device(NamedTuple):
    """A compute instance, seen as the MIG device that it makes."""

    compute_id: int
    uuid: str
    compute_slices: int


class Existing(NamedTuple):
    facts: MigInstance
    handle: Any
    compute_ids: tuple[int, ...]


class MigDriver:
    """Reads the card's table once, as that takes some thirty slow calls."""

    def __init__(self, nvml: Any, uuid: str) -> None:
        self._nvml = nvml
        self._card = nvml.nvmlDeviceGetHandleByUUID(uuid)
        rows = sorted(self._read_rows(), key=_smallest_first)
        self._rows = {row.profile.name: row for row in rows}
        self.table: MigTable = tuple(row.profile for row in self._rows.values())

    def instances(self) -> dict[MigSlot, Existing]:
        """The card's instances, in the order of their first slices."""
        nvml, found = self._nvml, []
        devices = self._devices()
        busy = {process.gpuInstanceId for process in running_processes(nvml, self._card)}
        for profile_id, profile in self._rows.values():
            query, kind = nvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t
            for handle in self._listed(query, profile_id, kind):
                info = nvml.nvmlGpuInstanceGetInfo(handle)
                own = devices[info.id]
                # One that somebody has split further has no device that is all of it.
                whole = (d.uuid for d in own if d.compute_slices == profile.compute_slices)
                facts = MigInstance(
                    profile=profile.name,
                    start=info.placement.start,
                    uuid=next(whole, None),
                    in_use=info.id in busy,
                )
                found.append(Existing(facts, handle, tuple(d.compute_id for d in own)))
        return {one.facts.slot: one for one in sorted(found, key=lambda one: one.facts.start)}

    def create(self, slot: MigSlot) -> str:
        """Returns the UUID of the new device. After a failure nothing of it is left."""
        nvml = self._nvml
        profile_id, profile = self._rows[slot.profile]
        placement = pynvml.c_nvmlGpuInstancePlacement_t(slot.start, profile.memory_slices)
        # The first failure is the one to report, so `reading` drops any failure of the undoing.
        with contextlib.ExitStack() as undo:
            instance = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                self._card, profile_id, ctypes.byref(placement)
            )
            undo.callback(reading, nvml.nvmlGpuInstanceDestroy, instance)
            compute = nvml.nvmlGpuInstanceCreateComputeInstance(
                instance, self._whole_compute_profile(instance, profile)
            )
            undo.callback(reading, nvml.nvmlComputeInstanceDestroy, compute)
            devices = self._devices()[nvml.nvmlGpuInstanceGetInfo(instance).id]
            if not devices:  # The driver hides the devices that the caller may not open.
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
            undo.pop_all()
            return devices[0].uuid

    def destroy(self, instance: Existing) -> None:
        nvml = self._nvml
        for compute_id in instance.compute_ids:
            compute = nvml.nvmlGpuInstanceGetComputeInstanceById(instance.handle, compute_id)
            nvml.nvmlComputeInstanceDestroy(compute)
        nvml.nvmlGpuInstanceDestroy(instance.handle)

    def _read_rows(self) -> Iterator[_Row]:
        nvml = self._nvml
        for info in _offered(lambda i: nvml.nvmlDeviceGetGpuInstanceProfileInfo(self._card, i)):
            query = nvml.nvmlDeviceGetGpuInstancePossiblePlacements
            placements = self._listed(query, info.id, pynvml.c_nvmlGpuInstancePlacement_t)
            if placements and info.instanceCount:
                profile = MigProfile(
                    name=info.name.removeprefix("MIG "),
                    memory_mib=info.memorySizeMB,
                    compute_slices=info.sliceCount,
                    memory_slices=placements[0].size,
                    starts=tuple(sorted(placement.start for placement in placements)),
                    max_instances=info.instanceCount,
                )
                yield _Row(info.id, profile)

    def _listed(self, query: Callable[..., Any], profile_id: int, kind: Any) -> list[Any]:
        """For the calls that fill the caller's array."""
        items, count = (kind * MAX_SLICES)(), ctypes.c_uint(MAX_SLICES)
        query(self._card, profile_id, items, ctypes.byref(count))
        return list(items[: count.value])

    def _devices(self) -> defaultdict[int, list[_Device]]:
        """By the id of their GPU instance."""
        nvml, devices = self._nvml, defaultdict(list)
        for handle in mig_handles(nvml, self._card):
            device = _Device(
                nvml.nvmlDeviceGetComputeInstanceId(handle),
                nvml.nvmlDeviceGetUUID(handle),
                nvml.nvmlDeviceGetAttributes(handle).computeInstanceSliceCount,
            )
            devices[nvml.nvmlDeviceGetGpuInstanceId(handle)].append(device)
        return devices

    def _whole_compute_profile(self, instance: Any, profile: MigProfile) -> int:
        """Two profiles can have all of its slices, and only one all of its multiprocessors."""
        query = self._nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
        shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
        offered = _offered(lambda index: query(instance, index, shared))
        whole = [info for info in offered if info.sliceCount == profile.compute_slices]
        if not whole:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return int(max(whole, key=lambda info: info.multiprocessorCount).id)


def _offered(query: Callable[[int], Any]) -> Iterator[Any]:
    """The profiles that exist. An index that the card lacks, or the driver does, is an error."""
    for index in _PROFILE_INDEXES:
        with contextlib.suppress(pynvml.NVMLError_InvalidArgument):
            if (info := supported(query, index)) is not None:
                yield info


def _smallest_first(row: _Row) -> tuple[int, int, str]:
    return row.profile.compute_slices, row.profile.memory_slices, row.profile.name
