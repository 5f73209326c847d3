"""Publishes decisions, off the scheduling path."""

import asyncio
import contextlib
import logging
import sys

from consumers.metrics import Metrics
from consumers.state.outbox import Outbox
from pipeline.bus.base import Bus, BusError
from pipeline.events import Decision, encode
from pipeline.tasks import Outage
from pipeline.topics import Topic

log = logging.getLogger(__name__)

_BATCH = 500
_IDLE_S = 0.5
_FLUSH_S = 1.0


async def publish_decisions(bus: Bus, outbox: Outbox[Decision], metrics: Metrics) -> None:
    """At least once and in order, except for what the outbox sheds in a long outage."""
    outage = Outage(log, "publishing decisions")
    while True:
        batch = outbox.take(_BATCH)
        full = len(batch) == _BATCH
        metrics.dropped_decisions.inc(outbox.take_dropped())
        try:
            while batch := await _publish(bus, batch, outage):
                await asyncio.sleep(1)
                metrics.dropped_decisions.inc(outbox.take_dropped())
        finally:
            outbox.put_back(batch)  # If cancelled, for the last flush.
        if not full:
            await asyncio.sleep(_IDLE_S)


async def flush_decisions(bus: Bus, outbox: Outbox[Decision]) -> None:
    """One short try at what is left when the server stops."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FLUSH_S):
            await _publish(bus, outbox.take(sys.maxsize), Outage(log, "publishing decisions"))


async def _publish(bus: Bus, batch: list[Decision], outage: Outage) -> list[Decision]:
    """Returns those that have to be sent again."""
    sends = (bus.publish(Topic.DECISIONS, d.node or d.pod or "", encode(d)) for d in batch)
    results = await asyncio.gather(*sends, return_exceptions=True)
    for error in filter(None, results):
        if not isinstance(error, BusError):
            raise error
        outage.failed(str(error))
    if results and not any(results):
        outage.over()
    return [decision for decision, error in zip(batch, results, strict=True) if error]
