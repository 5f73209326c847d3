"""What happened in a case, in terms that every driver can give. Times are in seconds."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.judge.case import Json


class Share(NamedTuple):
    """A pod's part of one card."""

    card: int
    mib: int
    cores: int
    profile: str = ""
    start: int = 0


@dataclass(frozen=True)
class Applied:
    """A pod was created or edited."""

    manifest: Json


@dataclass(frozen=True)
class Bound:
    key: str
    node: str
    shares: tuple[Share, ...] = ()


@dataclass(frozen=True)
class Evicted:
    key: str
    cause: str
    """The reason of its event, such as `Preempted` or `Reclaimed`."""
    job: str
    """The key of a pod of the job for which it went, if the scheduler named one."""


@dataclass(frozen=True)
class Deleted:
    """Its owner told it to stop."""

    key: str


@dataclass(frozen=True)
class Gone:
    key: str


@dataclass(frozen=True)
class Aborted:
    """A gang had its room, and then none of it was bound."""

    key: str
    text: str


@dataclass(frozen=True)
class Broke:
    """The scheduler raised an exception, or never came to rest."""

    text: str


Event = Applied | Bound | Evicted | Deleted | Gone | Aborted | Broke


@dataclass(frozen=True)
class Round:
    """What the users and their controllers did, and all that followed until the cluster rested."""

    step: int
    began: float
    ended: float
    events: tuple[tuple[float, Event], ...]


def shares_of(assignment: Json) -> tuple[Share, ...]:
    """From the annotation `gpubus.io/assignment`, as docs/formats.md describes it."""
    return tuple(
        Share(share["index"], share["memory_mib"], share["cores"], **share.get("mig", {}))
        for shares in assignment["containers"].values()
        for share in shares
    )
