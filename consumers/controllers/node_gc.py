"""Erases removed nodes from the bus, where compaction would keep them for ever."""

import asyncio

from consumers.state.view import View
from pipeline.bus.base import Bus, BusError
from pipeline.events import Decision
from pipeline.tasks import Outage
from pipeline.topics import COMPACTED


async def erase_removed_nodes(bus: Bus, view: View) -> None:
    """A node goes once its Node is deleted and its agent is silent, which would write it back."""
    outage = Outage(__name__, "erasing removed nodes")
    while True:
        await asyncio.sleep(1)
        try:
            for node in view.orphans():
                if view.is_orphan(node):  # It may have come back during the sends before it.
                    await asyncio.gather(*(bus.publish(topic, node, None) for topic in COMPACTED))
                    view.decisions.put(Decision(kind="node-removed", node=node))
                    outage.over()
        except BusError as error:
            outage.failed(str(error))
