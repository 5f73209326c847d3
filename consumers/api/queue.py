"""`GET /v1/queue`, `/v1/free` and `/v1/quotas`, and the same figures as metrics."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from aiohttp import web

from consumers.api.items import Listing
from consumers.api.starts import StartTimes
from consumers.api.throttle import require_ready
from consumers.explain.answers import QueueItem, Turn
from consumers.explain.free import FreeCards
from consumers.explain.free_model import FreeModel
from consumers.explain.queue import QueueReport
from consumers.explain.quota_items import quota_items
from consumers.explain.sight import EVERYTHING, Sight
from consumers.explain.standings import QuotaItem, Standings
from consumers.metrics import Metrics
from consumers.scheduler.lines import Job
from consumers.scheduler.scheduler import Scheduler
from consumers.security.callers import sight_of
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.slices import result_of, run_sliced, sliced

_STATES = ("placing", "preempting", "waiting", "paused", "incomplete", "stopped")
_QUEUE_EVERY_S, _QUOTAS_EVERY_S = 5.0, 15.0
_FEW_QUOTAS = 50
"""So many cost little, and are measured more often."""


class QueueReads:
    def __init__(
        self, view: View, scheduler: Scheduler, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._view, self._clock = view, clock
        self.scheduler = scheduler
        self._free = FreeCards(scheduler)
        self._starts = StartTimes(view, scheduler, clock)

    async def answer(self, request: web.Request) -> Listing[QueueItem]:
        require_ready(self._view)
        items, sight = await self._items(self._report()), sight_of(request)
        return Listing([item for _, item in items if sight.sees(item.namespace)])

    async def turn(self, pod: GpuPod, sight: Sight = EVERYTHING) -> Turn | None:
        report = self._report()
        return report.turn(pod, await self._items(report), sight)

    async def _items(self, report: QueueReport) -> list[tuple[Job, QueueItem]]:
        await run_sliced(report.sort())
        items = [each async for each in sliced(report.items())]
        await self._starts.fill(items)
        return items

    async def measure(self, metrics: Metrics) -> None:
        """A leader's loop: only it knows of holds and plans."""
        try:
            while True:
                if self._view.ready:
                    report = self._report()
                    counts = Counter([each async for each in sliced(report.states())])
                    _set(metrics, counts, report.idle_gpus())
                await asyncio.sleep(_QUEUE_EVERY_S)
        finally:
            _set(metrics, Counter(), 0)

    async def free(self, _: web.Request) -> Listing[FreeModel]:
        require_ready(self._view)
        return Listing(await result_of(self._free.by_model(self._clock())))

    async def quotas(self, request: web.Request) -> Standings:
        require_ready(self._view)
        sight = sight_of(request)
        notes = self._view.team_notes() if sight.everything else []
        return Standings(await self._quota_items(sight), notes)

    async def measure_quotas(self, metrics: Metrics) -> None:
        """A leader's loop: only it knows of holds and claims."""
        series = metrics.quotas
        try:
            while True:
                while not self._view.ready:
                    await asyncio.sleep(1)
                series.items = await self._quota_items(EVERYTHING)
                await asyncio.sleep(_QUOTAS_EVERY_S if len(series.items) > _FEW_QUOTAS else 2)
        finally:
            series.items = []

    async def _quota_items(self, sight: Sight) -> list[QuotaItem]:
        self.scheduler.allocator.sync(self._clock())
        return [item async for item in sliced(quota_items(self.scheduler, sight)) if item]

    def _report(self) -> QueueReport:
        return QueueReport(self._view, self.scheduler, self._clock())


def _set(metrics: Metrics, counts: Counter[tuple[str, str]], idle_gpus: int) -> None:
    metrics.held_idle_gpus.set(idle_gpus)
    for kind in ("pod", "gang"):
        for state in _STATES:
            metrics.queue_jobs.labels(kind, state).set(counts[kind, state])
