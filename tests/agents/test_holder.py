"""The holder as the kubelet sees it, with an agent that comes and goes."""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import grpc
import pytest

from agents.errors import HandoverError
from agents.plugin import holder
from agents.plugin.desk import SOCKET_NAME, Desk
from agents.plugin.line import answering, ask_at
from agents.plugin.offers import BLANK, TICKET
from agents.plugin.wire import SERVICE, wire
from pipeline.errors import GpubusError
from tests.agents.test_handover import CARDS
from tests.support.servers import background, until


class Agent:
    """Stands in for the hand-over behind a real desk."""

    held_slots = ()

    def __init__(self):
        self.found, self.desk = CARDS, Desk(self, 2)

    def cards(self):
        return self.found

    def blank_ticket(self):
        return wire.Answer(envs=[{"key": TICKET, "value": BLANK}]).SerializeToString().hex()

    async def verify(self, ids):
        if ids == ["wrong"]:
            raise HandoverError("over-booked")


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(holder, "POLL_S", 0.01)
    with tempfile.TemporaryDirectory() as name:  # A socket's path must be short.
        yield Path(name)


def running(folder):
    return background(holder.Holder(folder, partial(ask_at, folder)).run())


@contextlib.asynccontextmanager
async def kubelet(folder):
    await until((folder / SOCKET_NAME).exists)
    async with grpc.aio.insecure_channel(f"unix:{folder / SOCKET_NAME}") as channel:
        yield channel


def call(channel, method, request):
    unary = channel.unary_unary(f"/{SERVICE}/{method}")
    return unary(request.SerializeToString(), timeout=60, wait_for_ready=True)


async def test_it_offers_nothing_before_an_agent_says_so_nor_after_one_withdraws(folder, caplog):
    agent = Agent()
    async with running(folder):
        await until(lambda: "agent is down" in caplog.text)
        assert not (folder / SOCKET_NAME).exists()
        async with answering(folder, agent.desk.ask):
            await until((folder / SOCKET_NAME).exists)
            await agent.desk.withdraw()
            await until(lambda: not (folder / SOCKET_NAME).exists())


async def test_without_the_agent_it_gives_tickets_and_a_start_waits(folder, monkeypatch):
    async with running(folder), contextlib.AsyncExitStack() as stack:
        async with answering(folder, Agent().desk.ask):
            channel = await stack.enter_async_context(kubelet(folder))
        request = wire.AllocateRequest(containers=[{"ids": ["s0"]}])
        replies = [await call(channel, "Allocate", request) for _ in range(2)]
        assert len({wire.AllocateResponse.FromString(r).containers[0].envs[0].value for r in replies} - {BLANK}) == 2  # fmt: skip
        with monkeypatch.context() as patch:
            patch.setattr(holder, "PATIENCE_S", 0.05)
            with pytest.raises(grpc.aio.AioRpcError, match="starts once it does"):
                await call(channel, "PreStartContainer", wire.DeviceIds(ids=["s0"]))
        right, wrong = (call(channel, "PreStartContainer", wire.DeviceIds(ids=[each])) for each in ("s0", "wrong"))  # fmt: skip
        await call(channel, "Allocate", request)
        assert not right.done()
        async with answering(folder, Agent().desk.ask):
            await right
            with pytest.raises(grpc.aio.AioRpcError, match="gpubus: over-booked"):
                await wrong


async def test_an_agent_that_cannot_read_its_cards_takes_no_slot_away(folder):
    agent, polls = Agent(), asyncio.Queue()

    async def ask(method, arguments):
        polls.put_nowait(agent.found)
        return await agent.desk.ask(method, arguments)

    async with running(folder), answering(folder, ask), kubelet(folder) as channel:
        agent.found = ()
        while await polls.get():
            pass
        await polls.get()
        listing = channel.unary_stream(f"/{SERVICE}/ListAndWatch")(b"", timeout=60, wait_for_ready=True)  # fmt: skip
        assert len(wire.DeviceList.FromString(await listing.read()).devices) == 2 * len(CARDS)


async def test_a_second_agent_is_refused(folder):
    async with answering(folder, Agent().desk.ask):
        with pytest.raises(GpubusError, match="one on each node"):
            await answering(folder, Agent().desk.ask).__aenter__()


def test_it_loads_none_of_the_agents_libraries():
    script = "import sys, gpubus.holder; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()
    heavy = {"aiohttp", "aiokafka", "msgspec", "numpy", "pynvml", "rich", "typer", "uvloop", "yaml"}
    assert ("grpc" in loaded, heavy & set(loaded)) == (True, set())
