"""Steady arrivals, and the deletions that keep demand just above what the cards hold."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable

from benchmarks.audit import Json, has_ended
from benchmarks.chaos.auditor import Auditor
from benchmarks.chaos.facts import condition, is_stopping, job_of, name_of, priority_of
from benchmarks.chaos.owner import Owner
from benchmarks.chaos.shapes import gang, gang_sizes, gpu_pod, plain_pod
from benchmarks.chaos.teams import TEAMS
from pipeline.tasks import until_first

DEMAND = 1.1
_WAVE = DEMAND - 0.1, DEMAND + 0.15
"""Deletions come in waves, from the second down to the first. In between, room is scarce."""
_MOST_DEMAND = 1.5 / len(TEAMS)
"""Of one team. Its arrivals wait here, so one that its quota stops does not crowd out the rest."""
_MOST_UNHEARD = 8
"""Arrivals also wait while the scheduler has yet to look at so many pods."""
_LEAST_BOOKED = 0.7
_LULL_S = 1.0
"""Below that part of the cards, a pod is deleted only if nothing fits or has moved for so long."""
_PLAIN_SHARE = 0.2
_GANG_SHARE = 0.25
_HIGH_PRIORITY_ODDS = 4
"""Such a job ends so many times sooner, or there would soon be nobody left to evict."""
_WITHDRAWN_SHARE = 0.03
_WANTED_S = 5
"""A pod whose budget has refused its eviction is kept for so long."""
_FORCED_SHARE = 0.3
_CALLS_AT_ONCE = 12


class Workload:
    def __init__(
        self,
        owner: Owner,
        auditor: Auditor,
        seed: int,
        pods_per_s: float,
        cards: int,
        largest_gang: int = 64,
    ) -> None:
        self.arriving = True
        self.clearing = False
        """Every pod that may go is deleted."""
        self.gpu_pods = 0
        self.gang_sizes: list[int] = []
        self.withdrawn = 0
        """GPU pods deleted while they waited: in a race with their bind, or after a roll-back."""
        self.plain_asked_at: dict[str, float] = {}
        self.owner = owner
        self._auditor = auditor
        self._pods_per_s = pods_per_s
        self._cards = cards
        self._started_at = time.monotonic()
        self._shapes, self._chance = random.Random(seed), random.Random(seed + 1)
        self._sizes = (min(n, largest_gang) for n in gang_sizes(random.Random(seed + 2)))
        self._arrivals = 0
        self._gangs: dict[str, list[str]] = {}
        """The members of those that are not yet being deleted."""
        self._kept_until: dict[str, float] = {}
        self._live: dict[str, float] = {}
        """The size in cards of each pod that is not yet being deleted."""
        self._creating: set[str] = set()
        """Not to be deleted yet, or a retry could make a namesake."""
        self._deleting = 0
        self._ebbing = False
        self._deleted_at = 0.0
        self._teams: dict[str, str] = {}

    @property
    def created(self) -> int:
        return self.gpu_pods + len(self.plain_asked_at)

    @property
    def demand(self) -> float:
        return sum(self._live.values()) / self._cards

    @property
    def filling(self) -> bool:
        """The first GPU pods come in a burst."""
        return self._arrivals < self._cards

    @property
    def at_rest(self) -> bool:
        """Every pod that was asked for is bound or deleted."""
        return not self._deleting and self._live.keys() <= self._auditor.bound_at.keys()

    async def run(self) -> None:
        # Each kind has callers of its own, so that a hung webhook holds up no other call here.
        await until_first(
            self._paced(self._next_gpu_pod, self._gpu_pause),
            self._paced(self._next_plain_pod, lambda: 1 / (self._pods_per_s * _PLAIN_SHARE)),
            *(self._keep_deleting() for _ in range(4)),
        )

    def _gpu_pause(self) -> float:
        """Arrivals that an outage has held up are made good at twice the rate."""
        pause = 1 / (self._pods_per_s * (1 - _PLAIN_SHARE))
        behind = self._arrivals * pause < time.monotonic() - self._started_at
        return 0.02 if self.filling else pause / 2 if behind else pause

    async def _paced(
        self, arrive: Callable[[int], Awaitable[None]], pause: Callable[[], float]
    ) -> None:
        callers = asyncio.Semaphore(_CALLS_AT_ONCE)

        async def call(number: int) -> None:
            try:
                if self.arriving:
                    await arrive(number)
            finally:
                callers.release()

        async with asyncio.TaskGroup() as group:
            for number in itertools.count():
                await callers.acquire()
                group.create_task(call(number))
                await asyncio.sleep(pause())

    async def _next_plain_pod(self, number: int) -> None:
        if self.filling:
            return
        name = f"plain-{number}"
        self._live[name], self.plain_asked_at[name] = 0, time.monotonic()
        await self._create(plain_pod(name))

    async def _next_gpu_pod(self, _: int) -> None:
        if (team := self._next_team()) is None:
            return
        self._arrivals += 1
        if self._shapes.random() < _GANG_SHARE:
            await self._next_gang(team)
            return
        name = f"gpu-{self.gpu_pods}"
        self.gpu_pods += 1
        manifest, self._live[name] = gpu_pod(name, self._shapes, team)
        self._teams[name] = team
        withdraw, after_s = self._shapes.random() < _WITHDRAWN_SHARE, self._shapes.random() / 20
        await self._create(manifest)
        if withdraw and not self._auditor.budgets.covers(manifest):
            await asyncio.sleep(after_s)
            if name in self._live:
                await self._end(name)

    def _next_team(self) -> str | None:
        auditor, demand, unheard = self._auditor, dict.fromkeys(TEAMS, 0.0), 0
        for name in self._live.keys() & self._teams.keys():
            demand[self._teams[name]] += self._live[name] / self._cards
            if name not in auditor.bound_at:
                unheard += not (
                    name in auditor.pods and condition(auditor.pods[name], "PodScheduled")
                )
        able = [team for team in TEAMS if demand[team] < _MOST_DEMAND]
        return self._chance.choice(able) if able and unheard < _MOST_UNHEARD else None

    async def _next_gang(self, team: str) -> None:
        name = f"gang-{len(self.gang_sizes)}"
        members = gang(name, team, next(self._sizes), self._shapes)
        self.gang_sizes.append(len(members))
        self.gpu_pods += len(members)
        sizes = {name_of(manifest): size for manifest, size in members}
        self._gangs[name] = list(sizes)
        self._live |= sizes
        self._teams |= dict.fromkeys(sizes, team)
        self._creating |= sizes.keys()
        for manifest, _ in members:
            await self._create(manifest)

    async def _create(self, manifest: Json) -> None:
        self._creating.add(name_of(manifest))
        await self.owner.create(manifest)
        self._creating.remove(name_of(manifest))

    async def _keep_deleting(self) -> None:
        while True:
            await (self._end(name) if (name := self._next_to_go()) else asyncio.sleep(0.1))

    def _next_to_go(self) -> str | None:
        """Never a waiting pod or a partial gang, so what is stuck stays for the auditor to find."""
        auditor, running, odds = self._auditor, dict[str, float](), {}
        for name in self._gangs:
            gang = auditor.gangs.all.get(name)
            over = gang and gang.evicted and (not gang.running or name in auditor.gangs.given_up)
            if over and self._creating.isdisjoint(self._gangs[name]):
                return name
        for name, size in list(self._live.items()):
            pod = auditor.pods.get(name)
            if name not in auditor.bound_at or name in self._creating:
                continue
            if pod is None or is_stopping(pod):  # It was evicted, and is not replaced.
                del self._live[name]
            elif not size or has_ended(pod):
                return name
            else:
                running[job_of(pod)] = running.get(job_of(pod), 0) + size
                odds[job_of(pod)] = _HIGH_PRIORITY_ODDS if priority_of(pod) else 1
        able = [name for name in running if self._may_go(name)]
        if not (able and self._needs_room(running)):
            return None
        return self._chance.choices(able, [odds[name] for name in able])[0]

    def _may_go(self, name: str) -> bool:
        if gang := self._auditor.gangs.all.get(name):
            return len(gang.running) == gang.size and self._creating.isdisjoint(gang.running)
        return self._kept_until.get(name, 0) < time.monotonic()

    def _needs_room(self, running: dict[str, float]) -> bool:
        auditor = self._auditor
        none_fits = auditor.waiting > 0 and math.isinf(auditor.fitting_since)
        if not self.arriving:
            return none_fits or self.clearing
        full = sum(running.values()) > _LEAST_BOOKED * self._cards
        self._ebbing = self.demand > (_WAVE[0] if self._ebbing else _WAVE[1])
        moved_at = max(self._deleted_at, auditor.last_booking_at)
        return self._ebbing and (full or (none_fits and time.monotonic() - moved_at > _LULL_S))

    async def _end(self, name: str) -> None:
        """A pod, or all that is left of a gang."""
        names = [each for each in self._gangs.pop(name, [name]) if each in self._live]
        sizes = {each: self._live.pop(each) for each in names}
        self._auditor.dismissed.update(names)
        self.withdrawn += len(sizes.keys() - self._auditor.bound_at.keys())
        self._deleting += 1
        self._deleted_at = time.monotonic() if any(sizes.values()) else self._deleted_at
        for each, size in sizes.items():
            await self._delete(each, size)
        self._deleting -= 1

    async def _delete(self, name: str, size: float) -> None:
        """One that has a budget is evicted, so that only gpubus could exceed that."""
        forced = not size or self._chance.random() < _FORCED_SHARE
        if not ((pod := self._auditor.pods.get(name)) and self._auditor.budgets.covers(pod)):
            await self.owner.delete(name, grace_s=0 if forced else 30)
        elif not await self.owner.evict(name):
            self._live[name], self._kept_until[name] = size, time.monotonic() + _WANTED_S
            self._auditor.dismissed.remove(name)
