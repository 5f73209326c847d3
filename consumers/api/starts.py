"""Start times for the queue's items. They are worked out only when asked for, and then kept."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from math import inf

from msgspec.structs import replace

from consumers.explain.answers import QueueItem, Start
from consumers.explain.starts import estimate
from consumers.explain.starts.reading import SceneReader, start_of_next, waits_for_room
from consumers.scheduler.lines import Job
from consumers.scheduler.scheduler import Scheduler
from consumers.state.view import View
from pipeline.slices import run_sliced, sliced

log = logging.getLogger(__name__)

_KEPT_S = 10.0
_REST = 50
"""After an estimate it rests for so many times the CPU that it took."""
_CREDIT_S = 60.0
"""A new job cuts a rest short by so much, which the next rest makes up for."""
_PATIENCE_S = 2.0
"""Callers wait for the first seconds of a new estimate, and after that they get the last."""
_USELESS_S = 600.0


class StartTimes:
    def __init__(
        self, view: View, scheduler: Scheduler, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._view, self._scheduler, self._clock = view, scheduler, clock
        self._starts: dict[str, Start] = {}
        self._asked: set[str] = set()
        self._made_at = self._rests_until = self._awaited_until = -inf
        self._work: asyncio.Task[None] | None = None

    async def fill(self, items: Sequence[tuple[Job, QueueItem]]) -> None:
        jobs = [job for job, item in items if waits_for_room(item)]
        now, known = self._clock(), self._asked.issuperset(job.name for job in jobs)
        due_at = (
            max(self._made_at + _KEPT_S, self._rests_until)
            if known
            else self._rests_until - _CREDIT_S
        )
        if jobs and now >= due_at and self._work is None:
            self._work = asyncio.create_task(run_sliced(self._renew(jobs)))
            self._awaited_until = now + _PATIENCE_S
        if work := self._work:
            await asyncio.wait([work], timeout=self._awaited_until - now)
        age_s = self._clock() - self._made_at
        async for job, item in sliced(items):
            if not waits_for_room(item):
                item.start = start_of_next(self._view, job, item)
            elif age_s < _USELESS_S and (start := self._starts.get(job.name)):
                item.start = _later(start, int(age_s))

    def _renew(self, jobs: Sequence[Job]) -> Iterator[None]:
        began_at, spent_s, since = self._clock(), 0.0, time.thread_time()
        try:
            for _ in self._estimate(jobs, began_at):
                spent_s += time.thread_time() - since
                yield None
                since = time.thread_time()
        except Exception:
            log.exception("estimating start times failed, so they are unknown")
            self._starts = {}
        finally:
            self._asked, self._made_at = {job.name for job in jobs}, began_at
            self._rests_until = max(self._rests_until, self._clock()) + _REST * spent_s
            self._work = None

    def _estimate(self, jobs: Sequence[Job], now: float) -> Iterator[None]:
        reader = SceneReader(self._view, self._scheduler, now)
        scene = yield from reader.read(jobs)
        self._starts = yield from estimate(scene, scene.waiting.keys() - reader.beyond_us)


def _later(start: Start, seconds: int) -> Start:
    latest = start.latest_seconds
    return replace(
        start,
        earliest_seconds=max(0, start.earliest_seconds - seconds),
        likely_seconds=max(0, start.likely_seconds - seconds),
        latest_seconds=latest and max(0, latest - seconds),
    )
