"""`GET /v1/queue`, and the metrics that need the same walk through it."""

import asyncio
import time
from collections import Counter

from aiohttp import web

from consumers.api.models import Listing
from consumers.api.throttle import require_ready
from consumers.explain.queue import QueueItem, QueueReport, Turn
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.slices import sliced

_STATES = ("placing", "preempting", "waiting", "paused", "incomplete", "stopped")
_MEASURE_EVERY_S = 5.0


class QueueReads:
    def __init__(self, view: View, scheduler: Scheduler) -> None:
        self._view = view
        self.scheduler = scheduler

    async def answer(self, _: web.Request) -> Listing[QueueItem]:
        require_ready(self._view)
        return Listing([item async for _, item in sliced(self._report().items())])

    async def turn(self, pod: GpuPod) -> Turn | None:
        report = self._report()
        return report.turn(pod, [each async for each in sliced(report.items())])

    async def measure(self, metrics: Metrics) -> None:
        """A leader's loop: only it knows of holds and plans."""
        try:
            while True:
                if self._view.ready:
                    report = self._report()
                    counts = Counter([each async for each in sliced(report.states())])
                    _set(metrics, counts, report.idle_gpus())
                await asyncio.sleep(_MEASURE_EVERY_S)
        finally:
            _set(metrics, Counter(), 0)

    def _report(self) -> QueueReport:
        return QueueReport(self._view, self.scheduler, time.monotonic())


def _set(metrics: Metrics, counts: Counter[tuple[str, str]], idle_gpus: int) -> None:
    metrics.held_idle_gpus.set(idle_gpus)
    for kind in ("pod", "gang"):
        for state in _STATES:
            metrics.queue_jobs.labels(kind, state).set(counts[kind, state])
