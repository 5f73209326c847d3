"""Loops that are cancelled, or fail."""

import asyncio

from consumers.controllers.decisions import flush_decisions, publish_decisions
from consumers.metrics import Metrics
from consumers.state.view import View
from pipeline.bus.memory import MemoryBus
from pipeline.events import Decision
from pipeline.tasks import restarting, supervise
from pipeline.topics import Topic
from tests.support.bus import events
from tests.support.servers import background, until


async def test_a_minor_loop_that_fails_starts_again(caplog):
    runs = []

    async def fail():
        runs.append(1)
        raise KeyError("odd input")

    async with background(supervise(restarting({"mirror": fail}, pause_s=0))):
        await until(lambda: len(runs) > 1, every=0)
    assert "mirror failed, and starts again" in caplog.text


async def test_decisions_under_way_at_a_stop_are_flushed_in_order():
    view, bus, sending = View(), MemoryBus(), asyncio.Event()

    class Slow:
        async def publish(self, *_):
            sending.set()
            await asyncio.Future()

    view.decisions.put(Decision(kind="started", node="a"))
    async with background(publish_decisions(Slow(), view.decisions, Metrics(view), None)):
        await sending.wait()
        view.decisions.put(Decision(kind="stopped", node="a"))
    await flush_decisions(bus, view.decisions)
    assert [each["kind"] for each in await events(bus, Topic.DECISIONS)] == ["started", "stopped"]
