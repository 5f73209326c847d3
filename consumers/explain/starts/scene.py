"""All that an estimate rests on, as plain values. Times are seconds from now, and cards are in
thousandths."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple


class Kind(NamedTuple):
    """Jobs that tend to run for as long. Each field narrows those before it."""

    team: str
    cards: int
    person: str = ""
    family: str = ""

    @property
    def widths(self) -> list[tuple[object, ...]]:
        """From all jobs down to this kind."""
        return [(), self[:1], self[:2], *[self] * bool(self.person or self.family)]


class Party(NamedTuple):
    """What ranks a job among others' jobs."""

    users: tuple[int, ...]
    """Places in `Scene.uses`: its teams from the root down, and last its person."""
    priority: int = 0
    guarantee: int = 0
    share: int = 0


class Work(NamedTuple):
    """What like jobs have in common. The amounts are those of each pod."""

    party: Party
    pods: int
    devices: int
    part: int
    """Of each device."""
    cpu_milli: float = 0
    memory_mib: float = 0
    nodes: frozenset[int] | None = None
    """The places in `Scene.nodes` that it could use. None is all of them."""
    costs: tuple[tuple[int, int], ...] = ()
    """Places in `Scene.limits`, and what the whole job takes of each."""


class Seat(NamedTuple):
    """What a pod has of a node."""

    node: int
    whole: int
    shares: tuple[tuple[int, int], ...] = ()
    """A number for each card that it shares, and its part of that."""
    cpu_milli: float = 0
    memory_mib: float = 0
    since_s: float = 0


class Room(NamedTuple):
    """What a node has for GPU pods, with what those that run have taken."""

    cards: int
    """A count."""
    cpu_milli: float = inf
    memory_mib: float = inf


class Task(NamedTuple):
    """A job that has run, runs or waits."""

    kind: Kind | None
    """None if history says nothing of its end."""
    work: Work
    since_s: float
    """When it started, or began to wait."""
    most_s: float = inf
    """How long it ran, or else how long it can run in all."""
    seats: Sequence[Seat] = ()
    waited_s: float = 0
    """Before it started. It is 0 unless that was long."""


class Scene(NamedTuple):
    nodes: Sequence[Room]
    uses: Sequence[float]
    """The mean of the cards that each team and person has held of late."""
    limits: Sequence[int]
    """What is left of each."""
    running: Sequence[Task]
    waiting: Mapping[str, Task]
    ended: Sequence[Task]
    known_s: float
    """How far back `ended` reaches."""
    reserve_after_s: float
