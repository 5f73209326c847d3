"""Preemptions that need eight victims or more, on nodes and quotas that nothing else uses.

No pod there ends or is deleted while the preemptor waits, so only its evictions can start it.
"""

import asyncio
import itertools
from collections.abc import Callable

from benchmarks.audit import Json
from benchmarks.chaos.facts import LARGE_KINDS, START_WITHIN_S, LargeKind, is_stopping, name_of
from benchmarks.chaos.faults.scene import Scene
from benchmarks.chaos.owner import Owner
from benchmarks.chaos.shapes import large_preemption

_PAUSE_S = 2
_PATIENCE_S = START_WITHIN_S + 15
"""Without a fault, for the first eviction and then for the start. It outlasts the audit's."""


class LargePreemptions:
    def __init__(self, scene: Scene, owner: Owner, arriving: Callable[[], bool]) -> None:
        self.at_rest = True
        self.given_up: list[str] = []
        self._scene = scene
        self._owner = owner
        self._arriving = arriving

    @property
    def broken(self) -> bool:
        """More have been given up than a slow machine would explain."""
        return len(self.given_up) >= len(LARGE_KINDS)

    async def run(self) -> None:
        for number, kind in enumerate(itertools.cycle(LARGE_KINDS)):
            while not self._arriving():
                await asyncio.sleep(0.2)
            self.at_rest = False
            await self._play(f"large-{number}", kind)
            self.at_rest = True
            await asyncio.sleep(_PAUSE_S)

    async def _play(self, job: str, kind: LargeKind) -> None:
        scene, auditor = self._scene, self._scene.auditor
        victims, members = large_preemption(job, kind)
        await self._create(victims)
        await scene.until(lambda: self._bound(victims), f"the victims of {job} to be bound")
        await self._create(members)
        if not await scene.within(_PATIENCE_S, lambda: self._any_stops(victims)):
            self.given_up.append(f"{job} ({kind}) evicted nobody in {_PATIENCE_S} s")
        elif not await scene.within(
            _PATIENCE_S, lambda: self._bound(members) or self._rolled_back(job)
        ):
            self.given_up.append(f"{job} ({kind}) did not start in {_PATIENCE_S} s")
        names = [name_of(pod) for pod in (*members, *victims)]
        auditor.dismissed.update(names)
        for name in filter(auditor.pods.__contains__, names):
            await self._owner.delete(name, grace_s=0)
        await scene.until(lambda: auditor.pods.keys().isdisjoint(names), f"the pods of {job} to go")

    async def _create(self, manifests: list[Json]) -> None:
        for manifest in manifests:
            await self._owner.create(manifest)

    def _any_stops(self, manifests: list[Json]) -> bool:
        pods = (self._scene.auditor.pods.get(name_of(each)) for each in manifests)
        return any(pod is None or is_stopping(pod) for pod in pods)

    def _bound(self, manifests: list[Json]) -> bool:
        return all(name_of(pod) in self._scene.auditor.bound_at for pod in manifests)

    def _rolled_back(self, job: str) -> bool:
        gang = self._scene.auditor.gangs.all.get(job)
        return bool(gang and gang.evicted and not gang.running)
