"""`GET /v1/quotas`, and the same figures as metrics."""

import asyncio
import time

from aiohttp import web

from consumers.api.models import Listing
from consumers.api.throttle import require_ready
from consumers.explain.quotas import QuotaItem, quota_items
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.state.view import View
from pipeline.slices import sliced

_MEASURE_EVERY_S = 15.0
_FEW = 50
"""So many quotas cost little, and are measured more often."""


class QuotaReads:
    def __init__(self, view: View, scheduler: Scheduler, metrics: Metrics) -> None:
        self._series = metrics.quotas
        self._view = view
        self._scheduler = scheduler

    async def answer(self, _: web.Request) -> Listing[QuotaItem]:
        require_ready(self._view)
        return Listing(await self._items())

    async def measure(self) -> None:
        """A leader's loop: only it knows of holds and claims."""
        try:
            while True:
                while not self._view.ready:
                    await asyncio.sleep(1)
                self._series.items = await self._items() if self._view.quotas.objects else []
                await asyncio.sleep(_MEASURE_EVERY_S if len(self._series.items) > _FEW else 2)
        finally:
            self._series.items = []

    async def _items(self) -> list[QuotaItem]:
        self._scheduler.allocator.sync(time.monotonic())
        return [item async for item in sliced(quota_items(self._scheduler)) if item]
