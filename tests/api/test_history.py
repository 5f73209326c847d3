"""History comes from the bus, so a server that has just started has all of it."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from consumers.api.history import Historian, History
from consumers.api.throttle import MAX_CALLERS, in_turn
from consumers.state.view import View
from gpubus.client.server import ServerClient
from gpubus.local.process import HOST, free_port
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.memory import MemoryBus
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import GpubusError
from pipeline.events import Decision, encode
from pipeline.http import listening
from pipeline.topics import Topic


@contextlib.asynccontextmanager
async def asking(answer):
    app, port = web.Application(), free_port()
    app.router.add_get("/", in_turn(answer))
    async with listening(app, HOST, port):
        yield lambda query="": ServerClient(f"http://{HOST}:{port}").fetch(f"/?{query}", History)


@pytest.mark.parametrize("kind", ["memory", "kafka"])
async def test_the_newest_matches_come_in_order(kind, kafka_settings):
    bus = MemoryBus() if kind == "memory" else KafkaBus(kafka_settings)
    async with contextlib.aclosing(bus), asking(Historian(View(), bus).answer) as ask:
        for number in range(9):
            decision = Decision(
                kind="bound", node=f"n{number % 3}", pod=f"ns/p{number}", gpus=("g",)
            )
            await bus.publish(Topic.DECISIONS, decision.node, encode(decision))
        await bus.publish(Topic.DECISIONS, "n0", b"not JSON")
        newest = await ask("limit=4")
        assert [entry.pod for entry in newest.items] == ["ns/p5", "ns/p6", "ns/p7", "ns/p8"]
        assert (newest.matched, newest.malformed, newest.items[0].gpu_indexes) == (9, 1, (None,))
        assert [e.pod for e in (await ask("node=n1&namespace=ns")).items] == [
            "ns/p1",
            "ns/p4",
            "ns/p7",
        ]


async def test_a_history_of_many_batches_is_read_to_its_end(kafka_settings):
    bus, record = KafkaBus(kafka_settings), encode(Decision(kind="bound"))
    async with contextlib.aclosing(bus), asking(Historian(View(), bus).answer) as ask:
        await bus.start()
        await asyncio.gather(
            *(bus.publish(Topic.DECISIONS, f"n{n % 9}", record) for n in range(4500))
        )
        assert (await ask()).matched == 4500


async def test_since_leaves_out_what_is_older(monkeypatch):
    bus = MemoryBus()
    with monkeypatch.context() as past:
        past.setattr("time.time", lambda: 1_700_000_000)
        await bus.publish(Topic.DECISIONS, "a", encode(Decision(kind="node-silent", node="a")))
    await bus.publish(Topic.DECISIONS, "a", encode(Decision(kind="node-alive", node="a")))
    async with asking(Historian(View(), bus).answer) as ask:
        assert [entry.kind for entry in (await ask("since=3600")).items] == ["node-alive"]


@pytest.mark.parametrize(
    ("limit", "cure"),
    [("_SILENCE_S", "check that Kafka runs"), ("_MOST_S", "shorten --since")],
)
async def test_a_read_that_does_not_end_is_an_error(monkeypatch, limit, cure):
    monkeypatch.setattr(f"consumers.api.history.{limit}", 0.01)
    bus = KafkaBus(KafkaSettings(address=f"{HOST}:{free_port()}"))
    async with asking(Historian(View(), bus).answer) as ask:
        with pytest.raises(GpubusError, match=cure):
            await ask()


async def test_callers_beyond_the_queue_are_turned_away():
    go = asyncio.Event()

    async def slow(_):
        await go.wait()
        return History(items=[], matched=0)

    async with asking(slow) as ask:
        calls = [asyncio.ensure_future(ask()) for _ in range(MAX_CALLERS + 1)]
        (refused,), waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        go.set()
        assert "try again" in str(refused.exception())
        assert [each.matched for each in await asyncio.gather(*waiting)] == [0] * MAX_CALLERS
