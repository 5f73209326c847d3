"""Copies every topic from one broker to another.

How far each partition has been copied is stored on the source, as a consumer group's offsets, so
a copy that is cut short goes on where it was. At most its last batch comes twice.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import for_code

from pipeline.bus.kafka_client import admin_call, kafka_call, shut_down
from pipeline.bus.kafka_topics import partition_counts
from pipeline.bus.settings import KafkaSettings
from pipeline.topics import Topic, initial_config

_GROUP = "gpubus-migration"
_STAMPS = "message.timestamp.type"
_SET_ON_THE_TOPIC = 1
_PERISHABLE = (f".{Topic.HEARTBEATS}", f".{Topic.USAGE}")
_RECORDS_A_BATCH, _POLL_MS = 2000, 250
_CALL_S = 30


async def copy_history(source: KafkaSettings, target: KafkaSettings) -> None:
    """Copy what the source holds now, with each record's time. Nobody else may use the target."""
    async with _Copier(source, target).opened() as copier:
        await copier.configure({_STAMPS: "CreateTime"})
        await copier.catch_up()
        await copier.configure({})


async def restore_stamps(target: KafkaSettings) -> None:
    """After a copy that was abandoned, have the broker date our records again."""
    ours = tuple(f".{topic}" for topic in Topic)
    async with admin_call(target, _CALL_S) as admin:
        names = [name for name in await partition_counts(admin) if name.endswith(ours)]
        found = await _own_settings(admin, names)
        left = {name: own for name, own in found.items() if own.get(_STAMPS) == "CreateTime"}
        await _alter(admin, {name: own | {_STAMPS: "LogAppendTime"} for name, own in left.items()})


async def relay(source: KafkaSettings, target: KafkaSettings, done: Callable[[], bool]) -> None:
    """Pass records on as they come, until `done`. The target dates them, as it does any other."""
    while True:
        async with _Copier(source, target).opened() as copier:
            # With a new date, an old heartbeat would revive a dead node.
            await copier.skip_perishable()
            if done():
                return await copier.catch_up()
            while not done() and await copier.has_every_topic():
                await copier.copy_batch()


class _Copier:
    def __init__(self, source: KafkaSettings, target: KafkaSettings) -> None:
        self._source, self._target = source, target
        self._partitions: list[Any] = []
        self._configs: dict[str, dict[str, str]] = {}
        self._consumer = AIOKafkaConsumer(
            **source.client_options(),
            group_id=_GROUP,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=100,
            fetch_max_bytes=4 * 2**20,
        )
        self._producer = AIOKafkaProducer(
            **target.client_options(), acks="all", max_batch_size=256 * 1024
        )

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        try:
            await self._open()
            yield self
        finally:
            await asyncio.gather(shut_down(self._consumer.stop()), shut_down(self._producer.stop()))

    async def _open(self) -> None:
        async with admin_call(self._source, _CALL_S) as admin:
            counts = await partition_counts(admin)
            counts = {name: count for name, count in counts.items() if not name.startswith("__")}
            self._configs = await _own_settings(admin, counts)
            for name, own in self._configs.items():
                if name.endswith(f".{Topic.ACCOUNTS}"):  # It gets the settings that are new.
                    self._configs[name] = initial_config(Topic.ACCOUNTS) | own
            self._partitions = [TopicPartition(t, n) for t in counts for n in range(counts[t])]
            await self._consumer.start()
            if self._partitions:
                self._consumer.assign(self._partitions)
        async with admin_call(self._target, _CALL_S) as admin:
            if missing := counts.keys() - await partition_counts(admin):
                # Whatever was copied of these went to a volume that is gone.
                lost = [each for each in self._partitions if each.topic in missing]
                await self._move_to(await self._consumer.beginning_offsets(lost))
                new = [NewTopic(t, counts[t], 1, topic_configs=self._configs[t]) for t in missing]
                _check(code for _, code, _ in (await admin.create_topics(new)).topic_errors)
            await self._producer.start()

    async def configure(self, changes: Mapping[str, str]) -> None:
        """Give the target's topics the source's settings, with these changes."""
        wanted = {name: {**own, **changes} for name, own in self._configs.items()}
        async with admin_call(self._target, _CALL_S) as admin:
            await _alter(admin, wanted)
            await asyncio.sleep(1)  # The broker applies them a moment after it has answered.

    async def has_every_topic(self) -> bool:
        async with kafka_call(self._source, _CALL_S):
            return bool(await self._consumer.topics() <= self._configs.keys())

    async def skip_perishable(self) -> None:
        if perishable := [each for each in self._partitions if each.topic.endswith(_PERISHABLE)]:
            async with kafka_call(self._source, _CALL_S):
                await self._move_to(await self._consumer.end_offsets(perishable))

    async def catch_up(self) -> None:
        async with kafka_call(self._source, _CALL_S):
            ends = await self._consumer.end_offsets(self._partitions)
        while True:
            positions = await self.copy_batch()
            if all(positions[partition] >= end for partition, end in ends.items()):
                return

    async def copy_batch(self) -> dict[Any, int]:
        """Returns how far each partition has been copied."""
        if not self._partitions:
            return await asyncio.sleep(_POLL_MS / 1000, {})
        consumer = self._consumer
        async with kafka_call(self._source, _CALL_S):
            fetched = await consumer.getmany(timeout_ms=_POLL_MS, max_records=_RECORDS_A_BATCH)
            positions = {each: await consumer.position(each) for each in self._partitions}
        if fetched:
            async with kafka_call(self._target, _CALL_S):
                sent = [
                    await self._producer.send(r.topic, r.value, r.key, r.partition, r.timestamp)
                    for records in fetched.values()
                    for r in records
                ]
                await asyncio.gather(*sent)
            async with kafka_call(self._source, _CALL_S):
                await consumer.commit(positions)
        return positions

    async def _move_to(self, offsets: Mapping[Any, int]) -> None:
        for partition, offset in offsets.items():
            self._consumer.seek(partition, offset)
        await self._consumer.commit(dict(offsets))


async def _own_settings(admin: Any, topics: Iterable[str]) -> dict[str, dict[str, str]]:
    """By topic, the settings that it does not inherit from its broker."""
    wanted = [ConfigResource(ConfigResourceType.TOPIC, name) for name in topics]
    found = [each for reply in await admin.describe_configs(wanted) for each in reply.resources]
    _check(code for code, *_ in found)
    return {
        name: {key: value for key, value, _, origin, *_ in entries if origin == _SET_ON_THE_TOPIC}
        for *_, name, entries in found
    }


async def _alter(admin: Any, settings: Mapping[str, Mapping[str, str]]) -> None:
    """Replace all of each topic's own settings."""
    topics = [ConfigResource(ConfigResourceType.TOPIC, *each) for each in settings.items()]
    for reply in await admin.alter_configs(topics):
        _check(code for code, *_ in reply.resources)


def _check(codes: Iterable[int]) -> None:
    for code in filter(None, codes):
        raise for_code(code)()
