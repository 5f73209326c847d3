"""Decisions reach the bus in order, whichever sends fail."""

import asyncio

import pytest

from consumers.controllers.decisions import flush_decisions, publish_decisions
from consumers.metrics import Metrics
from consumers.state.view import View
from pipeline.bus.base import BusError
from pipeline.events import Decision, decode
from tests.support.servers import background, until

KINDS = ["node-silent", "node-alive", "bound"]


class Flaky:
    """Fails the first send of one decision of node `a`, or never answers it."""

    def __init__(self, kind, *, hangs):
        self.kind, self.hangs, self.stored = kind, hangs, {"a": [], "b": []}

    async def publish(self, topic, key, value):
        kind = decode(value, Decision).kind
        if (key, kind) == ("a", self.kind):
            self.kind = None
            if self.hangs:
                await asyncio.Event().wait()
            raise BusError("no leader")
        self.stored[key].append(kind)


def view_with_decisions():
    view = View()
    for kind in KINDS:
        for node in "ab":
            view.decisions.put(Decision(kind=kind, node=node))
    return view


async def test_nothing_overtakes_a_decision_that_is_sent_again():
    view, bus = view_with_decisions(), Flaky("node-silent", hangs=False)
    async with background(publish_decisions(bus, view.decisions, Metrics(view), None)):
        await until(lambda: len(bus.stored["a"]) >= len(KINDS))
    assert bus.stored == {"a": KINDS, "b": KINDS}


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("kind", KINDS)
async def test_the_last_flush_goes_on_where_publishing_was_stopped(kind, hangs):
    view, bus = view_with_decisions(), Flaky(kind, hangs=hangs)
    async with background(publish_decisions(bus, view.decisions, Metrics(view), None)):
        await until(lambda: bus.stored["b"] == KINDS)
    await flush_decisions(bus, view.decisions)
    assert bus.stored == {"a": KINDS, "b": KINDS}
