"""What the oracle knows of a round, and carries over to the next."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from benchmarks.judge.fit import Placed
from benchmarks.judge.queue import Queue
from benchmarks.judge.record import Evicted, Round
from benchmarks.judge.world import Job, World


class Finding(NamedTuple):
    kind: str
    text: str


class Claim(NamedTuple):
    """A job has evicted, and has not started yet."""

    victims: frozenset[str]
    foreseen: frozenset[str]
    """The jobs whose held room it had to reckon with."""
    overtaken: bool = False
    """Something has happened since that the scheduler could not foresee or had to allow."""


@dataclass
class Verdict:
    """What the oracle knows after a round."""

    world: World
    findings: list[Finding] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)
    """The situations that the case has reached so far."""
    claims: dict[str, Claim] = field(default_factory=dict)
    robbed: frozenset[str] = frozenset()
    """The jobs that evicted, and whose room a pod of another scheduler may then have taken."""
    evictions: Counter[tuple[int, str]] = field(default_factory=Counter)
    takings: frozenset[tuple[int, str, str, str]] = frozenset()
    """The steps in which, on a model, one team evicted for itself from another."""


class Review:
    """One round, with its events folded in as far as the oracle has read them."""

    def __init__(self, last: Verdict, played: Round) -> None:
        self.before, self.played = last.world, played
        self.world = last.world.copy()
        self.result = Verdict(
            self.world,
            [],
            set(last.seen),
            dict(last.claims),
            last.robbed,
            last.evictions.copy(),
            last.takings,
        )
        self.seen, self.claims = self.result.seen, self.result.claims
        self.started: dict[str, Placed] = {}
        self.evicted: list[tuple[Evicted, Placed]] = []
        self.ends = 0

    @cached_property
    def unstarted(self) -> World:
        return self.without_starts(self.started)

    def without_starts(self, keys: Iterable[str]) -> World:
        world = self.world.copy()
        for key in keys:
            if key in world.placed and world.pods[key].ask.cards:
                del world.placed[key]
        return world

    def job_name(self, key: str) -> str:
        job = self.world.job_of(key) or self.unstarted.job_of(key)
        return job.name if job else key

    def known(self, job: Job) -> bool:
        """It waited before this round, so the scheduler cannot have been unaware of it."""
        return job in self.before.jobs()

    def holds(self, queue: Queue, job: Job, against: Job) -> bool:
        """It has to hold room from the other, and the scheduler knew of it before this round."""
        return job.name != against.name and self.known(job) and queue.must_hold(job, against)


def names(keys: Iterable[str]) -> str:
    return ", ".join(sorted(keys))
