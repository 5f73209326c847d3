"""Free means really free: a card's measured memory, set against its bookings."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from pipeline.events import CardUsage

_SLACK_MIB = 32
_SLACK_PER_PROCESS_MIB = 16
"""A card's use is always a little more than its processes' (14 MiB with two, on an H100).

Counting that would make a whole card, or the last half of one, impossible to book.
"""


class DriftKind(StrEnum):
    OVER_SHARE = "over-share"
    WRONG_CARD = "wrong-card"
    UNBOOKED = "unbooked"


class Drift(Struct, frozen=True, gc=False):
    """Use of a card that its bookings do not cover."""

    kind: DriftKind
    pod_uid: str | None
    """None for memory that belongs to no pod."""
    measured_mib: int
    booked_mib: int = 0

    @property
    def excess_mib(self) -> int:
        return self.measured_mib - self.booked_mib


class Measured(NamedTuple):
    extra_mib: int = 0
    """Memory in use beyond the bookings, and so not for sale."""
    drift: tuple[Drift, ...] = ()


def reconcile(
    usage: CardUsage, booked: Mapping[str, int], placed: Collection[str], stopped: Mapping[str, int]
) -> Measured:
    """`booked` is this card's MiB by pod UID, and `placed` has the pods with any card on the node.

    `stopped` has the same of the pods that may have ended after the sample was taken. Any other
    ended pod that it shows has leaked its memory.
    """
    used = (usage.memory_used_mib or 0) - usage.mps_mib
    if usage.pods is None:  # The card does not say whose memory is whose.
        excess = used - sum(booked.values()) - sum(stopped.values())
        if excess <= _SLACK_MIB + _SLACK_PER_PROCESS_MIB * (len(booked) + len(stopped)):
            return Measured()
        return Measured(excess, (Drift(DriftKind.UNBOOKED, None, excess),))
    drift = []
    for pod in usage.pods:
        if pod.uid in booked:
            if pod.memory_mib > booked[pod.uid]:
                drift.append(Drift(DriftKind.OVER_SHARE, pod.uid, pod.memory_mib, booked[pod.uid]))
        elif pod.uid not in stopped and pod.memory_mib:
            kind = DriftKind.WRONG_CARD if pod.uid in placed else DriftKind.UNBOOKED
            drift.append(Drift(kind, pod.uid, pod.memory_mib))
    foreign = sum(process.memory_mib for process in usage.foreign)
    ownerless = used - foreign - sum(pod.memory_mib for pod in usage.pods)
    processes = len(usage.foreign) + sum(pod.processes for pod in usage.pods)
    if ownerless > _SLACK_MIB + _SLACK_PER_PROCESS_MIB * processes:
        foreign += ownerless
    if foreign:
        drift.append(Drift(DriftKind.UNBOOKED, None, foreign))
    return Measured(sum(each.excess_mib for each in drift), tuple(drift))
