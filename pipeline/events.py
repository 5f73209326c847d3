"""The records on the bus. This is a stored, public format: see docs/formats.md.

Add fields only with defaults, and carry open sets as `str`, so that old and new readers agree.
"""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from pipeline.mig import MAX_SLICES, MigInstance, MigTable
from pipeline.nesting import flattened

MAX_CARDS = 64
DEFAULT_SLOTS = 48
STOPPING = "stopping"

Mode = Literal["share", "observe"]
Name = Annotated[str, Meta(min_length=1, max_length=253)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Timestamp = Annotated[str, Meta(max_length=40, description="A time in RFC 3339 form.")]


class NodeEvent(Struct, frozen=True, kw_only=True):
    """What an agent says of its node. `seq` rises within one topic and one `boot_id`."""

    version: Literal[1] = 1
    node: Name
    boot_id: Name
    """Names one run of the agent, not one boot of the machine."""
    seq: Count


class Links(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """How a card is joined to the others. Its lists go by the other card's `index`."""

    numa: Count | None = None
    switch_links: Annotated[int, Meta(ge=0, le=1024)] = 0
    """NVLinks that end at a switch, through which it reaches every card that has some."""
    nvlinks: tuple[Annotated[int, Meta(ge=0, le=1024)], ...] = ()
    """NVLinks that end at the other card."""
    pcie: tuple[Count | None, ...] = ()
    """NVML's distance: 0 is one board, 10 PIX, 20 PXB, 30 PHB, 40 NODE and 50 SYS."""


class Card(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One GPU. A fact that the card does not report is absent."""

    index: Count
    uuid: Name
    model: str
    memory_mib: Count | None = None
    reserved_mib: Count | None = None
    bus_id: str | None = None
    mig: bool = False
    mig_profiles: Annotated[MigTable, Meta(max_length=64)] = ()
    """The card's own table. Like the instances, it is given only while MIG is on."""
    mig_instances: Annotated[tuple[MigInstance, ...], Meta(max_length=MAX_SLICES)] = ()
    fault: str | None = None
    """Why the card takes no new pods; absent on a healthy card."""
    fault_id: str | None = None
    """Names this occurrence of a fault that an operator can clear."""
    links: Links | None = None

    @property
    def numa(self) -> int | None:
        return self.links.numa if self.links else None

    @property
    def usable_mib(self) -> int:
        return max(0, (self.memory_mib or 0) - (self.reserved_mib or 0))


class GpuSnapshot(NodeEvent, frozen=True, kw_only=True):
    mode: Mode
    slots_per_card: Annotated[int, Meta(ge=1, le=1024)] = DEFAULT_SLOTS
    driver: str | None = None
    cards: Annotated[tuple[Card, ...], Meta(max_length=MAX_CARDS)]
    closed: str | None = None
    """Why the node takes no new pods: `stopping`, or what keeps cards from reaching containers."""
    limits: str | None = None
    """What holds a new share to its memory: `driver` or `mps`."""
    no_driver_limit: str | None = None
    """Why the driver does not."""

    def __post_init__(self) -> None:
        if len({card.uuid for card in self.cards}) != len(self.cards):
            raise ValueError("two cards have the same uuid")


class ContainerDevices(Struct, frozen=True, kw_only=True, gc=False):
    name: str
    resource: str
    device_ids: tuple[str, ...]


class PodDevices(Struct, frozen=True, kw_only=True, gc=False):
    namespace: str
    name: str
    containers: tuple[ContainerDevices, ...]


class RefusedPod(Struct, frozen=True, kw_only=True):
    uid: Name
    cause: str


class PodResourcesSnapshot(NodeEvent, frozen=True, kw_only=True):
    """The kubelet's own account of the GPU devices that it has given out."""

    pods: tuple[PodDevices, ...]
    allocatable: tuple[str, ...] = ()
    """UUIDs of the whole cards that the kubelet may hand out, in use or not."""
    refused: tuple[RefusedPod, ...] = ()
    """Pods that the kubelet has admitted and that the agent will not give their cards."""


class Heartbeat(NodeEvent, frozen=True, kw_only=True):
    """Says that the snapshots with these sequence numbers were true a moment ago."""

    gpus_seq: Count
    pod_resources_seq: Count


class PodUsage(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One pod's processes on one card, added up."""

    uid: Name
    memory_mib: Count
    processes: Count = 1
    utilization_percent: Count | None = None


class ForeignProcess(Struct, frozen=True, kw_only=True):
    """A process on a card that is in no pod."""

    pid: Count
    memory_mib: Count


class CardUsage(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Readings of one card. One that the card does not support is absent, not zero."""

    uuid: Name
    memory_used_mib: Count | None = None
    utilization_percent: Count | None = None
    temperature_c: int | None = None
    power_w: Count | None = None
    pods: tuple[PodUsage, ...] | None = None
    """Absent if the card's memory cannot be attributed to processes."""
    foreign: tuple[ForeignProcess, ...] = ()
    mps_mib: Count = 0
    """The MPS server's own memory, which is in the card's use but in neither list."""


class UsageSnapshot(NodeEvent, frozen=True, kw_only=True):
    cards: Annotated[tuple[CardUsage, ...], Meta(max_length=MAX_CARDS)]


class Decision(Struct, frozen=True, kw_only=True):
    """Something that the server decided or concluded. docs/formats.md lists the kinds."""

    version: Literal[1] = 1
    kind: str
    node: str | None = None
    pod: str | None = None
    pod_uid: str | None = None
    jobs: tuple[str, ...] = ()
    """What the pod is a part of, such as `job/train` and `gang/train`."""
    queued_s: Annotated[int, Meta(ge=0, le=2**35)] | None = None
    """When the pod began to wait, in seconds since 1970."""
    gpus: tuple[str, ...] = ()
    cause: str | None = None
    """Of an eviction, the reason of its event. Of `stopped`, how the pod ended."""
    reason: str = ""
    gpu_share: Annotated[float, Meta(ge=0)] | None = None
    """Of `started` and `stopped`: how many GPUs the pod has booked, with shares as fractions."""
    started_at: Timestamp | None = None
    stopped_at: Timestamp | None = None
    for_job: str | None = None
    """Of an eviction: the pod or gang that got the room, as `namespace/name`, or "" for none."""


class MalformedError(ValueError):
    """Bytes from outside are not the JSON that they should be."""


T = TypeVar("T")


def decode(data: bytes | str | msgspec.Raw, kind: type[T], *, deep: bool = True) -> T:
    """Parse and validate JSON that came from another process.

    Without `deep`, what is nested past Python's stack is refused, and not cut out.
    """
    try:
        try:
            return msgspec.json.decode(data, type=kind)
        except RecursionError:
            if not deep:
                raise ValueError("JSON is nested too deeply; keep it under 500 levels") from None
            whole = data.encode() if isinstance(data, str) else bytes(data)
            return msgspec.json.decode(flattened(whole), type=kind)
    except ValueError as error:
        raise MalformedError(str(error)) from error


encode = msgspec.json.encode
