"""Reads every partition of some topics, and tells an outage from silence."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from pipeline.bus.base import Batch, BusError, Record
from pipeline.bus.kafka_client import REBUILD_AFTER_S, kafka_call, shut_down
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.bus.settings import KafkaSettings
from pipeline.tasks import Outage
from pipeline.topics import ESSENTIAL, Topic

log = logging.getLogger(__name__)

_POLL_MS = 250
_FETCHED_WITHIN_S = 1.5
_RECORDS_A_BATCH, _COMPACTED_A_BATCH = 2000, 20_000
"""Making a batch holds the loop and takes memory. In a larger one, though, a replay can skip more
of the records that compaction has yet to drop."""
_ACCOUNTS_A_BATCH = 40
"""Fewer of these, since each lists up to a hundred pods and has to be decompressed."""


class KafkaReader:
    """One pass over the log. It keeps its place when the client has to be replaced."""

    def __init__(
        self, settings: KafkaSettings, topics: Sequence[Topic], history_s: float | None
    ) -> None:
        self._settings = settings
        self._history_s = history_s
        self._topics = {
            TopicPartition(settings.topic_name(topic), number): topic
            for topic in topics
            for number in range(settings.partitions)
        }
        compacted = any(topic.compacted for topic in topics)
        self._most = _COMPACTED_A_BATCH if compacted else _RECORDS_A_BATCH
        if Topic.ACCOUNTS in topics:
            self._most = _ACCOUNTS_A_BATCH
        self._positions: dict[Any, int] = {}
        self._replay_ends: dict[Any, int] = {}
        self._fetches: dict[Any, tuple[int | None, float]] = {}
        self._outage = Outage(log, "reading the bus")

    async def batches(self) -> AsyncGenerator[Batch]:
        while True:
            consumer = AIOKafkaConsumer(
                **self._settings.client_options(),
                group_id=None,
                enable_auto_commit=False,
                auto_offset_reset="none",
                # Let the broker gather for a moment: a fetch per heartbeat would cost a core.
                fetch_min_bytes=256 * 1024,
                fetch_max_wait_ms=100,
                max_partition_fetch_bytes=4 * 2**20,
                # For all partitions together. A reply is copied several times as it is read.
                fetch_max_bytes=4 * 2**20,
            )
            opening = asyncio.ensure_future(self._open(consumer))
            try:
                while not (await asyncio.wait([opening], timeout=_POLL_MS / 1000))[0]:
                    yield Batch(replayed=self._replayed())
                opening.result()
                while True:
                    yield await self._poll(consumer)
            except BusError as error:
                if isinstance(error.__cause__, OffsetOutOfRangeError):
                    log.warning("a topic was recreated or has moved past us; replaying the bus")
                    self._positions.clear()
                    self._replay_ends.clear()
                    yield Batch(reset=True)
                else:
                    self._outage.failed(str(error))
                    yield Batch(replayed=self._replayed())
            finally:
                opening.cancel()
                await shut_down(_stop(consumer))
            await asyncio.sleep(0.5)

    async def _open(self, consumer: Any) -> None:
        await ensure_topics(self._settings, dict.fromkeys((*ESSENTIAL, *self._topics.values())))
        partitions = list(self._topics)
        async with kafka_call(self._settings, 15):
            await consumer.start()
            consumer.assign(partitions)
            if not self._positions:
                ends = await consumer.end_offsets(partitions)
                self._positions = await self._starts(consumer, ends)
                self._replay_ends = ends
            for partition, offset in self._positions.items():
                consumer.seek(partition, offset)
        opened = time.monotonic() - _FETCHED_WITHIN_S
        self._fetches = dict.fromkeys(partitions, (None, opened))

    async def _starts(self, consumer: Any, ends: dict[Any, int]) -> dict[Any, int]:
        starts: dict[Any, int] = await consumer.beginning_offsets(list(ends))
        timed = [partition for partition, topic in self._topics.items() if not topic.compacted]
        if self._history_s is not None and timed:
            since_ms = int((time.time() - self._history_s) * 1000)
            found = await consumer.offsets_for_times(dict.fromkeys(timed, since_ms))
            starts |= {p: found[p].offset if found[p] else ends[p] for p in timed}
        return starts

    async def _poll(self, consumer: Any) -> Batch:
        async with kafka_call(self._settings, REBUILD_AFTER_S):
            fetched = await consumer.getmany(timeout_ms=_POLL_MS, max_records=self._most)
            # The position, unlike the last record's offset, steps over compaction gaps.
            positions = {p: await consumer.position(p) for p in self._topics}
        now = time.monotonic()
        behind, unread = set(), 0
        for partition, position in positions.items():
            # An outage looks like silence, except that this stamp stops changing.
            stamp = consumer.last_poll_timestamp(partition)
            if stamp != self._fetches[partition][0]:
                self._fetches[partition] = (stamp, now)
            stale = now - self._fetches[partition][1] >= _FETCHED_WITHIN_S
            left = max(0, (consumer.highwater(partition) or 0) - position)
            unread += left
            if stale or left:
                behind.add(partition.partition)
        # A partition that stays down must not keep us from the records of the others.
        if not fetched and now - min(at for _, at in self._fetches.values()) > REBUILD_AFTER_S:
            raise BusError(f"Kafka at {self._settings.address} answers no fetch")
        if not behind:
            self._outage.over()
        self._positions = positions
        records = [
            Record(self._topics[partition], r.partition, r.key, r.value, r.timestamp)
            for partition, messages in fetched.items()
            for r in messages
        ]
        current = frozenset(range(self._settings.partitions)) - behind
        return Batch(records, current, self._replayed(), unread=unread)

    def _replayed(self) -> bool:
        ends = self._replay_ends
        return bool(ends) and all(self._positions[p] >= end for p, end in ends.items())


async def _stop(consumer: Any) -> None:
    try:
        await consumer.stop()
    finally:  # When stop() leaks a cancellation it skips this, and there is no public way to it.
        await consumer._client.close()
