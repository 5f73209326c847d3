"""The in-process bus: one partition per topic, for the local stack and for tests."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from itertools import takewhile

from pipeline.bus.base import Batch, Record, check_size
from pipeline.tasks import wait_at_most
from pipeline.topics import Topic

_IDLE_S = 0.25
_GATHER_S = 0.02


class MemoryBus:
    """Compacted topics keep each key's last record; the others keep the last `retained`."""

    def __init__(self, *, retained: int = 20_000) -> None:
        self._retained = retained
        self._offset = 0
        # Insertion order is offset order. The key is the record's, or its offset if none may go.
        self._logs: dict[Topic, dict[str | int, tuple[int, Record]]] = {t: {} for t in Topic}
        self._grew = asyncio.Event()

    async def start(self) -> None:
        """The topics exist from construction."""

    async def aclose(self) -> None:
        """Nothing is held open."""

    async def publish(self, topic: Topic, key: str, value: bytes | None) -> None:
        check_size(topic, value)
        self._offset += 1
        log = self._logs[topic]
        slot = key if topic.compacted else self._offset
        log.pop(slot, None)
        log[slot] = (self._offset, Record(topic, 0, key.encode(), value, int(time.time() * 1000)))
        if not topic.compacted and len(log) > self._retained:
            del log[next(iter(log))]
        self._grew.set()
        self._grew = asyncio.Event()

    async def follow(
        self, topics: Sequence[Topic], *, history_s: float | None = None
    ) -> AsyncGenerator[Batch]:
        since_ms = 0 if history_s is None else (time.time() - history_s) * 1000
        position = 0
        while True:
            records = [
                record
                for topic in topics
                for record in self._after(topic, position)
                if position or topic.compacted or record.appended_ms >= since_ms
            ]
            position, grew = self._offset, self._grew
            yield Batch(records, current=frozenset({0}), replayed=True)
            await wait_at_most(_IDLE_S, grew.wait())
            await asyncio.sleep(_GATHER_S)

    def _after(self, topic: Topic, position: int) -> list[Record]:
        newest = takewhile(lambda entry: entry[0] > position, reversed(self._logs[topic].values()))
        return [record for _, record in newest][::-1]
