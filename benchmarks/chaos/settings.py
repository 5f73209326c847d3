"""The settings of a campaign."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int = 1
    faults: int = 200
    pods: int = 10_000
    preemptions: int = 200
    gangs: int = 200
    requeues: int = 40
    """So many times, a batch Job is evicted and starts again."""
    largest_gang: int = 64
    teams: int = 7
    """So many of the seven have a quota, or a place in the tree."""
    minutes: int = 60
    """After so long, no count of pods, preemptions, gangs or requeues is waited for."""
    pods_per_s: float = 10
    nodes: int = 16
    lease_s: int = 5
    bind_deadline_s: int = 2
    calm_s: float = 20
    """Without faults, before the first."""
    spell_s: float = 300
    """Without faults, after the last, to follow one leader's memory. With 0 none is followed."""
    only: tuple[str, ...] = ()
    """Kinds of fault, to be injected one at a time."""
    fenced: bool = True
    leaky: bool = False
    roll_back: bool = True
    """Whether a gang is made to sit out its roll-back time."""
