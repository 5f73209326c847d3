"""The agent's look at its cards between samples, and before a container starts."""

import asyncio

import pytest

from agents import lookout as module
from agents.errors import HandoverError
from agents.lookout import Lookout
from gpubus.sim.mig_nvml import SimulatedMigNvml
from gpubus.sim.nvml import cards_of
from gpubus.sim.processes import SimulatedProcesses
from pipeline.assignment import Share
from tests.support.servers import background, until
from tests.support.service import node

X, Y, STRAY = (f"00000000-0000-4000-8000-{n:012}" for n in range(3))


class Rig:
    """A card of 16384 MiB, half of it for each of two pods."""

    tenants = (X, Y)

    def __init__(self):
        nvml = SimulatedMigNvml(cards_of(node("a", 16384)))
        (self.card,), self.reports = nvml.cards, []
        self.use = (processes := SimulatedProcesses(nvml.cards)).use

        async def bookings():
            return {uid: {self.card.uuid: 8192} for uid in self.tenants}

        cards, report = lambda: [self.card.facts], lambda: self.reports.append(1)
        self.lookout = Lookout(nvml, processes, cards, bookings, report)

    async def start_y(self):
        await self.lookout.await_room(Y, [Share(self.card.uuid, 0, 8192, 0)])


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(module, "LOOK_S", 0.01)
    return Rig()


async def test_only_growth_on_a_card_with_a_harmful_pod_is_news(rig):
    steps = [(X, 8192, False), (X, 9000, True), (X, 9000, False), (Y, 500, True), (X, 100, False), (X, 9000, True)]  # fmt: skip
    for uid, mib, news in steps:
        rig.use(0, mib, uid)
        assert await rig.lookout.sees_danger() == news


async def test_a_pod_that_is_over_on_a_card_of_its_own_is_none(rig):
    rig.tenants = (X,)
    rig.use(0, 16000, X)
    assert not await rig.lookout.sees_danger()


async def test_news_earns_enough_samples_for_the_server(rig):
    async with background(rig.lookout.run()):
        rig.use(0, 12000, X)
        await until(lambda: len(rig.reports) == 3)


async def test_a_newcomer_waits_until_its_room_is_free(rig, monkeypatch):
    monkeypatch.setattr(module, "ROOM_WITHIN_S", 600)
    rig.use(0, 12000, X)
    starting = asyncio.create_task(rig.start_y())
    await until(lambda: len(rig.reports) > 1 or starting.done())
    assert not starting.done()
    rig.use(0, 0, X)
    await starting


async def test_if_that_takes_long_the_kubelet_is_told_why(rig, monkeypatch):
    monkeypatch.setattr(module, "ROOM_WITHIN_S", 0)
    rig.use(0, 12000, X)
    with pytest.raises(HandoverError, match="other pods use 3808 MiB of its share of GPU 0"):
        await rig.start_y()


@pytest.mark.parametrize(("owner", "mib"), [(X, 8500), (Y, 12000), (STRAY, 12000), (None, 12000)])
async def test_it_does_not_wait_for_memory_that_no_eviction_would_free(rig, monkeypatch, owner, mib):  # fmt: skip
    monkeypatch.setattr(module, "ROOM_WITHIN_S", 0)
    rig.use(0, mib, owner)
    await rig.start_y()
    assert rig.reports == []
