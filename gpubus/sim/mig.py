"""The instances of a simulated MIG card, and the rules by which its driver makes them."""

import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

import pynvml

from pipeline.mig import MigProfile, MigSlot, MigTable

# The index and the id of each row of a table, by the card's compute slices.
_NUMBERS = {
    7: ((0, 19), (7, 20), (9, 15), (1, 14), (2, 9), (3, 5), (4, 0)),
    4: ((0, 14), (7, 21), (1, 5), (8, 6), (3, 0)),
}


class Row(NamedTuple):
    position: int
    """The index by which the profile is asked for."""
    id: int
    profile: MigProfile


@dataclass(eq=False, kw_only=True)
class GpuInstance:
    id: int
    row: Row
    start: int
    engines: list[int]
    computes: dict[int, "ComputeInstance"] = field(default_factory=dict)

    @property
    def slot(self) -> MigSlot:
        return MigSlot(self.row.profile.name, self.start)

    @property
    def slices(self) -> set[int]:
        return set(range(self.start, self.start + self.row.profile.memory_slices))


@dataclass(eq=False, kw_only=True)
class ComputeInstance:
    """Also the handle of its MIG device."""

    id: int
    parent: GpuInstance
    profile_id: int
    engines: list[int]
    uuid: str
    pids: set[int] = field(default_factory=set)
    """Those that have opened it. One that the card no longer lists has ended."""


class MigHardware:
    """As in NVIDIA's kernel module, a device's UUID is a hash of the card, the instance's position
    and its first compute engine. Engines go out lowest first, so the order of creation matters.
    """

    def __init__(self, card_uuid: str, table: MigTable, processes: dict[int, int]) -> None:
        self._card_uuid = card_uuid
        self._processes = processes
        self.engines = max((profile.compute_slices for profile in table), default=0)
        numbers = _NUMBERS.get(self.engines, ())
        self.rows = [Row(*pair, profile) for pair, profile in zip(numbers, table, strict=True)]
        self.instances: dict[int, GpuInstance] = {}

    @property
    def devices(self) -> list[ComputeInstance]:
        instances = sorted(self.instances.copy().items())
        return [compute for _, one in instances for compute in one.computes.copy().values()]

    def row(self, profile_id: int) -> Row:
        for row in self.rows:
            if row.id == profile_id:
                return row
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)

    def create(self, profile_id: int, start: int, size: int) -> GpuInstance:
        row = self.row(profile_id)
        profile, others = row.profile, self.instances.values()
        if start not in profile.starts or size != profile.memory_slices:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        free = sorted(set(range(self.engines)).difference(*(other.engines for other in others)))
        # The whole card is 0, its halves are 1 and 2, its quarters 3 to 6, and so on.
        whole = max(other.profile.memory_slices for other in self.rows)
        instance = GpuInstance(
            id=(whole + start) // size - 1,
            row=row,
            start=start,
            engines=free[: profile.compute_slices],
        )
        if (
            len(free) < profile.compute_slices
            or any(other.slices & instance.slices for other in others)
            or sum(other.row == row for other in others) >= profile.max_instances
        ):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        self.instances[instance.id] = instance
        return instance

    def destroy(self, instance: GpuInstance) -> None:
        if instance.computes:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_IN_USE)
        del self.instances[instance.id]

    def create_compute(self, parent: GpuInstance, profile_id: int, slices: int) -> ComputeInstance:
        free = sorted(
            set(parent.engines).difference(*(c.engines for c in parent.computes.values()))
        )
        if len(free) < slices:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        name = uuid.uuid5(uuid.NAMESPACE_OID, f"{self._card_uuid}/{parent.id}/{free[0]}")
        compute = ComputeInstance(
            id=parent.engines.index(free[0]),
            parent=parent,
            profile_id=profile_id,
            engines=free[:slices],
            uuid=f"MIG-{name}",
        )
        parent.computes[compute.id] = compute
        return compute

    def destroy_compute(self, compute: ComputeInstance) -> None:
        if self.running_on(compute):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_IN_USE)
        del compute.parent.computes[compute.id]

    def running_on(self, compute: ComputeInstance) -> set[int]:
        return compute.pids & self._processes.copy().keys()
