"""Batch Jobs with default settings, which are preempted in turn on a node that nothing else uses.

Among the other pods, only a few in a hundred would ever be evicted.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable

from benchmarks.chaos.batch import BatchJob
from benchmarks.chaos.facts import JOB_KINDS, JobKind, owner_of
from benchmarks.chaos.faults.scene import Scene
from benchmarks.chaos.owner import Owner
from benchmarks.chaos.shapes import JOBS_POOL, batch_job, job_preemptor

_PAUSE_S = 2
_EVICTIONS = 2
"""Of each Job, so that its replacements are evicted too."""


@contextlib.asynccontextmanager
async def running_job(
    scene: Scene, owner: Owner, kind: JobKind, pool: str
) -> AsyncIterator[BatchJob]:
    auditor = scene.auditor
    job = auditor.batch.add(kind)
    await owner.create(batch_job(job.name, kind, pool))
    await scene.until(lambda: job.runs or job.failed, f"{job.name} to start")
    yield job
    job.dismissed = True
    await owner.delete(job.name, grace_s=0)
    await scene.until(
        lambda: job.name not in map(owner_of, auditor.pods.values()),
        f"the pods of {job.name} to go",
    )


class PreemptedJobs:
    def __init__(self, scene: Scene, owner: Owner, arriving: Callable[[], bool]) -> None:
        self.at_rest = True
        self._scene = scene
        self._owner = owner
        self._arriving = arriving

    async def run(self) -> None:
        for kind in itertools.cycle(JOB_KINDS):
            while not self._arriving():
                await asyncio.sleep(0.2)
            self.at_rest = False
            async with running_job(self._scene, self._owner, kind, JOBS_POOL) as job:
                for number in range(_EVICTIONS):
                    if self._arriving() and not job.failed:
                        await self._preempt(job, f"before-{job.name}-{number}")
            self.at_rest = True
            await asyncio.sleep(_PAUSE_S)

    async def _preempt(self, job: BatchJob, name: str) -> None:
        """The pod needs the whole node, and leaves it once the Job waits again."""
        scene, auditor = self._scene, self._scene.auditor
        await self._owner.create(job_preemptor(name))
        await scene.until(lambda: name in auditor.bound_at, f"{job.name} to be preempted")
        await scene.until(
            lambda: len(job.pods) == job.kind.workers or job.failed, f"{job.name} to wait again"
        )
        auditor.dismissed.add(name)
        await self._owner.delete(name, grace_s=0)
        await scene.until(lambda: name not in auditor.pods, f"{name} to go")
        await scene.until(lambda: job.runs or job.failed, f"{job.name} to start again")
