"""What `/v1/nodes`, `/v1/pods` and `/v1/rights` return. A public format: see docs/api.md.

The command reads it, so it imports nothing of the server.
"""

from datetime import datetime
from typing import Generic, TypeVar

from msgspec import Struct

from pipeline.assignment import Share
from pipeline.events import Links
from pipeline.mig import MigInstance, MigSlot

T = TypeVar("T")


class Listing(Struct, Generic[T]):
    items: list[T]


class OwnRights(Struct, kw_only=True):
    user: str
    """Empty on a port that checks nobody."""
    namespaces: list[str] | None
    """Those whose work the caller sees. None is all."""


class DriftItem(Struct, kw_only=True):
    kind: str
    pod: str | None
    measured_mib: int
    booked_mib: int


class PlannedDrainItem(Struct, frozen=True, kw_only=True):
    at: datetime
    reason: str
    force: bool


class GpuItem(Struct, kw_only=True):
    index: int
    uuid: str
    model: str
    healthy: bool
    fault: str | None
    fault_id: str | None
    cordon: str | None
    mig: bool
    mig_desired: list[MigSlot]
    mig_observed: tuple[MigInstance, ...]
    usable_mib: int
    booked_mib: int
    booked_cores: int
    held_mib: int
    free_mib: int
    measured_mib: int | None
    utilization_percent: int | None
    pods: tuple[str, ...]
    drift: list[DriftItem]
    links: Links | None = None
    planned_drain: PlannedDrainItem | None = None
    """Until it begins."""
    teams: tuple[str, ...] = ()
    """The team of each of `pods`, named as in the queue."""


class NodeItem(Struct, kw_only=True):
    name: str
    alive: bool
    mode: str
    refusal: str | None
    unplaced_cards: int
    gpus: list[GpuItem]
    labels: dict[str, str] = {}
    unschedulable: bool = False
    """The whole node is cordoned, as by `kubectl cordon` or `kubectl drain`."""
    protection: str | None = None
    """What keeps pods to their shares: `mig`, `driver`, `mps`, `eviction` or `none`."""
    protection_note: str | None = None
    """Why it is no better."""


class PodGpu(Struct, frozen=True, kw_only=True, gc=False):
    """What a pod has booked and uses of one card. Use that is not known is None."""

    index: int
    uuid: str
    booked_mib: int
    booked_cores: int
    mig: tuple[MigSlot, ...]
    used_mib: int | None
    utilization_percent: int | None


class PodItem(Struct, kw_only=True):
    namespace: str
    name: str
    uid: str
    state: str
    """`booked`, `binding`, `waiting`, or `new` for a pod that was not turned away yet."""
    node: str | None
    containers: dict[str, tuple[Share, ...]]
    whole_cards: int
    reason: str | None
    refusals: dict[str, int]
    gpus: list[PodGpu] = []
    """The cards that it has booked, and any other that it uses."""
    labels: dict[str, str] = {}
    owner: str | None = None
    """What made it, such as `Job/train`."""
    created: str | None = None
    gang: str | None = None
