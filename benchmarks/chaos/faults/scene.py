"""What a fault is given."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.chaos.auditor import Auditor
from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.member import HANG_S
from benchmarks.chaos.settings import Settings
from benchmarks.chaos.timeline import Timeline
from benchmarks.progress import until
from pipeline.errors import GpubusError


class Failover(NamedTuple):
    signal: str
    signalled_at: float
    first_bind_at: float


@dataclass(frozen=True)
class Scene:
    settings: Settings
    cluster: Cluster
    auditor: Auditor
    timeline: Timeline = field(default_factory=Timeline)
    failovers: list[Failover] = field(default_factory=list)
    mishaps: list[str] = field(default_factory=list)
    """What went wrong that no pod event shows, such as a crash."""

    async def within(self, seconds: float, done: Callable[[], object]) -> bool:
        """Whether it comes true before so many seconds have passed without a fault."""
        since = time.monotonic()
        while not done() and time.monotonic() < self.timeline.calm_for(seconds, since):
            await asyncio.sleep(0.1)
        return bool(done())

    async def until(self, done: Callable[[], object], what: str) -> None:
        """For what a run of faults may hold up for any time."""
        if not await self.within(HANG_S, done):
            raise GpubusError(f"gave up waiting for {what} after {HANG_S} s without a fault")


Bites = Mapping[str, int]
Fault = Callable[[Scene, random.Random], Awaitable[Bites]]


async def once(done: Callable[[], object], what: str) -> None:
    await until(lambda: bool(done()), what, HANG_S)
