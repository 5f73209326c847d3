"""Numbers one node's records and decides when a snapshot is due."""

import uuid
from typing import Any

from pipeline.bus.base import Bus
from pipeline.events import NodeEvent, encode
from pipeline.topics import Topic

REPUBLISH_S = 15.0
"""Unchanged snapshots are sent again so often, since no writer hears of a recreated topic."""


class Publisher:
    """One send is in flight at a time, and nothing is queued: the next read is newer."""

    def __init__(self, bus: Bus, node: str) -> None:
        self._bus = bus
        self._node = node
        self._boot_id = uuid.uuid4().hex
        self.seq = dict.fromkeys(Topic, 0)
        self._stored: dict[Topic, tuple[dict[str, Any], float]] = {}

    async def send(self, topic: Topic, kind: type[NodeEvent], **fields: Any) -> None:
        self.seq[topic] += 1
        event = kind(node=self._node, boot_id=self._boot_id, seq=self.seq[topic], **fields)
        await self._bus.publish(topic, self._node, encode(event))

    async def send_if_due(
        self, topic: Topic, kind: type[NodeEvent], *, now: float, **fields: Any
    ) -> None:
        """Send a snapshot that has changed, or that a recreated topic may have lost."""
        stored = self._stored.get(topic)
        if stored is None or stored[0] != fields or now - stored[1] >= REPUBLISH_S:
            await self.send(topic, kind, **fields)
            self._stored[topic] = (fields, now)

    def forget(self) -> None:
        """Assume nothing of what the bus holds, so that every snapshot is sent again."""
        self._stored.clear()
