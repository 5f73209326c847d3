"""What gpubus reads of Dynamic Resource Allocation, for the devices of NVIDIA's driver."""

import contextlib
from typing import NamedTuple

from msgspec import field

from pipeline.kube.objects import KubeStruct, Named
from pipeline.quantity import MIB, parse_quantity

DRA = "/apis/resource.k8s.io/v1"
DRIVER = "gpu.nvidia.com"
"""Also the name of its class of whole cards. `compute-domain.nvidia.com` gives out no card."""
SELECTS_ANNOTATION = "gpubus.io/claim-selects"
"""On a pod whose claims take only some cards. We cannot tell which, so it evicts nobody."""


class _Attribute(KubeStruct):
    string: str = ""


class _Capacity(KubeStruct):
    value: str | int = 0


class _Device(KubeStruct):
    name: str
    attributes: dict[str, _Attribute] = field(default_factory=dict)
    capacity: dict[str, _Capacity] = field(default_factory=dict)


class _Pool(KubeStruct):
    name: str = ""


class _SliceSpec(KubeStruct):
    pool: _Pool
    node_name: str = ""
    devices: tuple[_Device, ...] | None = None


class Device(NamedTuple):
    card: str
    """The UUID of the card that it is, or that it is an instance of."""
    memory_mib: int
    whole: bool


class ResourceSlice(Named):
    spec: _SliceSpec

    def devices(self) -> dict[tuple[str, str], Device]:
        """By pool and name."""
        found = {}
        for each in self.spec.devices or ():
            texts = {key.rpartition("/")[2]: v.string for key, v in each.attributes.items()}
            sizes = {key.rpartition("/")[2]: v.value for key, v in each.capacity.items()}
            if card := texts.get("parentUUID") or texts.get("uuid"):
                whole = "parentUUID" not in texts
                found[self.spec.pool.name, each.name] = Device(
                    card, mib(sizes.get("memory")), whole
                )
        return found


class Result(KubeStruct):
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool | None = None
    consumed_capacity: dict[str, str | int] = field(default_factory=dict)


class _Results(KubeStruct):
    results: tuple[Result, ...] | None = None


class _Allocation(KubeStruct):
    devices: _Results = field(default_factory=_Results)


class Consumer(KubeStruct):
    uid: str = ""
    name: str = ""


class _ClaimStatus(KubeStruct):
    allocation: _Allocation | None = None
    reserved_for: tuple[Consumer, ...] | None = None


class ResourceClaim(Named):
    status: _ClaimStatus = field(default_factory=_ClaimStatus)

    @property
    def results(self) -> tuple[Result, ...]:
        """The driver's devices that it has. A monitor's admin access takes none."""
        given = self.status.allocation.devices.results if self.status.allocation else None
        return tuple(r for r in given or () if r.driver == DRIVER and not r.admin_access)


def mib(quantity: str | int | None) -> int:
    with contextlib.suppress(ValueError):
        return int(parse_quantity(quantity or 0).value // MIB)
    return 0
