"""Servers that were told nothing about an election."""

import asyncio
import contextlib

import pytest

from consumers.extender.admission import webhook_configuration
from consumers.leadership.home import find_namespace, leases_path
from consumers.leadership.settings import DEFAULT_NAMESPACE, ElectionSettings
from gpubus.cli import serve as command_module
from gpubus.local.process import HOST, free_port
from gpubus.server import ServerSettings, serve
from gpubus.sim.fleet import run_fleet
from pipeline.bus.memory import MemoryBus
from pipeline.kube.webhooks import REGISTRATION, WEBHOOKS
from tests.support.cluster import Cluster, binding
from tests.support.manifests import pod
from tests.support.servers import background, until
from tests.support.service import node


@pytest.fixture
async def start(plane, api):
    bus = MemoryBus()
    await api.call("DELETE", leases_path(DEFAULT_NAMESPACE))
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(background(run_fleet([node("a", 16384)], plane.kubeconfig, bus, free_port())))

        async def start(**given):
            settings = ServerSettings(kubeconfig=plane.kubeconfig, port=free_port(), **given)
            await enter(background(serve(settings, bus)))
            server = Cluster(api, f"http://{HOST}:{settings.port}")
            await server.until_alive({"a"})
            return server

        yield start


async def test_they_agree_on_one_leader_also_with_one_that_has_a_namespace(start, namespace):
    servers = await asyncio.gather(start(), start())

    async def leads():
        return [await each.metric("leader") for each in servers]

    async def elected():
        return sum(await leads()) == 1

    rivals = await servers[0].create(*(pod(name, mem=10000) for name in "ab"))
    await until(elected)
    calls = (s.verb("bind", binding(p, "a")) for s, p in zip(servers, rivals, strict=True))
    errors = sorted(reply["Error"] for reply in await asyncio.gather(*calls))
    assert errors == ["", "not enough free GPU memory"]

    servers.append(await start(election=ElectionSettings(namespace=namespace)))
    await until(lambda: servers[2].metric("leader"))
    assert await leads() == [0, 0, 1]


async def test_a_server_joins_the_charts_election(api, namespace):
    registration = webhook_configuration(
        {"service": {"namespace": namespace, "name": "gpubus", "path": "/admit"}}
    )
    for hook in registration["webhooks"]:
        hook["objectSelector"] = {"matchLabels": {"only": namespace}}
    await api.call("POST", WEBHOOKS, registration)
    try:
        assert await find_namespace(api) == namespace
    finally:
        await api.call("DELETE", REGISTRATION)


@pytest.mark.parametrize(
    ("flags", "lease_s"),
    [("", 15), ("--leader-elect", 15), ("--host=0.0.0.0 --bind-deadline-seconds=25", 28)],
)
async def test_the_command_elects_with_no_further_flag(command, monkeypatch, flags, lease_s):
    started = []
    monkeypatch.setattr(command_module, "tune_collector", lambda: None)
    monkeypatch.setattr(command_module, "run_on_kafka", lambda _, work, __: started.append(work))
    await command(f"serve --kafka={HOST}:1 {flags}")
    (settings,) = started[0].args
    assert (settings.election, settings.lease_s) == (ElectionSettings(), lease_s)


async def test_a_server_finds_the_address_that_a_standby_can_call(api):
    assert await api.own_address() == HOST
