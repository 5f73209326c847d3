"""Publishes decisions, off the scheduling path."""

import asyncio
import sys
from collections import defaultdict

from consumers.controllers.endings import add_endings
from consumers.metrics import Metrics
from consumers.state.outbox import Outbox
from pipeline.bus.base import Bus, BusError
from pipeline.events import Decision, encode
from pipeline.kube.client import KubeClient
from pipeline.tasks import Outage, wait_at_most
from pipeline.topics import Topic

_BATCH = 500
_IDLE_S = 0.5
_FLUSH_S = 1.0


async def publish_decisions(
    bus: Bus, outbox: Outbox[Decision], metrics: Metrics, client: KubeClient
) -> None:
    """At least once and in order, except for what the outbox sheds in a long outage."""
    outage = Outage(__name__, "publishing decisions")
    while True:
        unsent = dict(enumerate(outbox.take(_BATCH)))
        full = len(unsent) == _BATCH
        try:
            await add_endings(client, unsent)
            while True:
                metrics.dropped_decisions.inc(outbox.take_dropped())
                await _publish(bus, unsent, outage)
                if not unsent:
                    break
                await asyncio.sleep(1)
        finally:
            outbox.put_back(list(unsent.values()))  # If cancelled, for the last flush.
        if not full:
            await asyncio.sleep(_IDLE_S)


async def flush_decisions(bus: Bus, outbox: Outbox[Decision]) -> None:
    """One short try at what is left when the server stops."""
    unsent = dict(enumerate(outbox.take(sys.maxsize)))
    await wait_at_most(_FLUSH_S, _publish(bus, unsent, Outage(__name__, "publishing decisions")))


async def _publish(bus: Bus, unsent: dict[int, Decision], outage: Outage) -> None:
    """Takes out those that were stored. None is sent until the earlier ones of its key are."""
    by_key = defaultdict(list)
    for place, decision in unsent.items():
        by_key[decision.node or decision.pod or ""].append(place)

    async def send(key: str) -> None:
        for place in by_key[key]:
            await bus.publish(Topic.DECISIONS, key, encode(unsent[place]))
            del unsent[place]

    for error in filter(None, await asyncio.gather(*map(send, by_key), return_exceptions=True)):
        if not isinstance(error, BusError):
            raise error
        outage.failed(str(error))
    if by_key and not unsent:
        outage.over()
