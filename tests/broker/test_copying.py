"""Copying topics between two real brokers. `make test-upgrade` has the whole migration."""

import asyncio
import contextlib
import time
from dataclasses import replace

import pytest

from gpubus.broker import copying
from gpubus.local.broker import Broker
from pipeline.bus.base import BusError
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_client import admin_call
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError
from pipeline.topics import Topic
from tests.support.kafka import native
from tests.support.servers import background, until


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A broker of its own, since every topic on it is copied."""
    with native(Broker(tmp_path_factory.mktemp("source"))) as address:
        yield KafkaSettings(address=address)


@pytest.fixture
def ends(source, kafka_settings):
    return replace(source, topic_prefix=kafka_settings.topic_prefix), kafka_settings


async def publish(settings, topic, *values):
    async with contextlib.aclosing(KafkaBus(settings)) as bus:
        for number, value in enumerate(values):
            await bus.publish(topic, f"key-{number % 3}", value)


async def stored(settings, topic):
    """In each partition's order. It fails on a topic that the servers would refuse."""
    records = []
    async with contextlib.aclosing(KafkaBus(settings).follow([topic])) as batches:
        async for batch in batches:
            records += batch.records
            if batch.replayed:
                break
    return sorted(records, key=lambda record: record.partition)


async def test_a_broker_without_topics_has_nothing_to_give(ends):
    await copying.copy_history(*ends)
    await copying.relay(*ends, iter([False, False, True, True]).__next__)
    async with admin_call(ends[1], 30) as admin:
        assert [name for name in await admin.list_topics() if ends[1].topic_prefix in name] == []


async def test_a_copy_that_is_cut_short_ends_up_whole_with_every_time(ends, monkeypatch):
    old, new = ends
    await publish(old, Topic.ACCOUNTS, *(b"%d" % n for n in range(20)), b"x" * 999_000)
    accounts = old.topic_name(Topic.ACCOUNTS)
    async with admin_call(old, 30) as admin:  # An operator's choice, on an earlier release's topic.
        own = {"message.timestamp.type": "LogAppendTime", "retention.ms": "-1"}
        await copying._alter(admin, {accounts: own})
    await publish(old, Topic.GPUS, b"a", b"b", None)
    monkeypatch.setattr(copying, "_RECORDS_A_BATCH", 7)
    copy_batch = copying._Copier.copy_batch

    async def cut_short(copier):
        await copy_batch(copier)
        raise BusError("cut short")

    with monkeypatch.context() as patch:
        patch.setattr(copying._Copier, "copy_batch", cut_short)
        with pytest.raises(BusError, match="cut short"):
            await copying.copy_history(old, new)
    with pytest.raises(UsageError, match="CreateTime"):
        await ensure_topics(new)
    await copying.restore_stamps(new)  # As if the old broker had gone for good.
    await ensure_topics(new)
    await copying.copy_history(old, new)
    for topic in (Topic.ACCOUNTS, Topic.GPUS):
        assert await stored(new, topic) == await stored(old, topic) != []

    async with admin_call(new, 30) as admin:
        settings = (await copying._own_settings(admin, [accounts]))[accounts]
        assert (settings["retention.ms"], settings["flush.messages"]) == ("-1", "1")
        await admin.delete_topics([accounts])  # As when the new volume is replaced meanwhile.
    await copying.copy_history(old, new)
    assert await stored(new, Topic.ACCOUNTS) == await stored(old, Topic.ACCOUNTS)


async def test_the_relay_loses_no_account_and_passes_no_old_heartbeat(ends):
    old, new = ends
    await publish(old, Topic.DECISIONS, b"first")
    await copying.copy_history(old, new)
    await publish(old, Topic.HEARTBEATS, b"stale")
    await publish(old, Topic.DECISIONS, b"while no relay ran")
    began_ms, done = time.time() * 1000, asyncio.Event()

    async def heard():
        await publish(old, Topic.HEARTBEATS, b"fresh")
        return await stored(new, Topic.HEARTBEATS)

    async with background(copying.relay(old, new, done.is_set)) as relaying:
        beats = await until(heard)
        await publish(old, Topic.ACCOUNTS, b"on a new topic")
        done.set()
        await relaying
    assert {(beat.value, beat.appended_ms > began_ms) for beat in beats} == {(b"fresh", True)}
    values = [r.value for topic in (Topic.DECISIONS, Topic.ACCOUNTS) for r in await stored(new, topic)]  # fmt: skip
    assert values == [b"first", b"while no relay ran", b"on a new topic"]
