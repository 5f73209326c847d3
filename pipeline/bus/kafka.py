"""The bus on Kafka."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from aiokafka import AIOKafkaProducer

from pipeline.bus.base import Batch, BusError, check_size
from pipeline.bus.kafka_client import REBUILD_AFTER_S, kafka_call, shut_down
from pipeline.bus.kafka_reader import KafkaReader
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.bus.settings import KafkaSettings
from pipeline.topics import ESSENTIAL, Topic

_SEND_TIMEOUT_S = 5.0
_RECONNECT_PAUSE_S = 0.5


class KafkaBus:
    """Connects on first use and again after an outage. Many tasks may share one."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self._producer: Any = None
        self._connecting = asyncio.Lock()
        self._refused: tuple[float, str] | None = None
        self._failing_since: float | None = None
        self._ensured = set(ESSENTIAL)

    async def start(self) -> None:
        async with self._connecting:
            if self._producer is not None:
                return
            # Callers that queued behind a failed attempt share its result.
            if self._refused and time.monotonic() - self._refused[0] < _RECONNECT_PAUSE_S:
                raise BusError(self._refused[1])
            try:
                self._producer = await self._connect()
            except BusError as error:
                self._refused = (time.monotonic(), str(error))
                raise
            self._failing_since = None

    async def _connect(self) -> Any:
        await ensure_topics(self.settings)
        # An idempotent producer hangs in an outage and can stay broken after it.
        # Records carry sequence numbers instead, which makes duplicates harmless.
        producer = AIOKafkaProducer(
            **self.settings.client_options(),
            acks="all",
            enable_idempotence=False,
            linger_ms=10,
            max_batch_size=256 * 1024,
        )
        try:
            async with kafka_call(self.settings, 10):
                await producer.start()
        except BaseException:
            await shut_down(producer.stop())
            raise
        return producer

    async def publish(self, topic: Topic, key: str, value: bytes | None) -> None:
        check_size(topic, value)
        if self._producer is None:
            await self.start()
        if topic not in self._ensured:
            # The producer must not hear of a topic that it may not have, or that a broker
            # would create with its own settings.
            await ensure_topics(self.settings, [topic])
            self._ensured.add(topic)
            await self.start()
        name = self.settings.topic_name(topic)
        try:
            async with kafka_call(self.settings, _SEND_TIMEOUT_S):
                await self._producer.send_and_wait(name, value, key.encode())
        except BusError:
            if topic not in ESSENTIAL:
                self._ensured.discard(topic)
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > REBUILD_AFTER_S - _SEND_TIMEOUT_S:
                await self.aclose()
            raise
        self._failing_since = None

    def follow(
        self, topics: Sequence[Topic], *, history_s: float | None = None
    ) -> AsyncGenerator[Batch]:
        return KafkaReader(self.settings, topics, history_s).batches()

    async def aclose(self) -> None:
        producer, self._producer, self._failing_since = self._producer, None, None
        if producer is not None:
            await shut_down(producer.stop())
