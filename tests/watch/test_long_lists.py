"""Lists are made while they are sent, and the view does not wait for them."""

import contextlib
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from consumers.api.lists import watch_routes
from consumers.api.probes import probe_routes
from consumers.compat.gpu_scheduler_reads import FIRST, SECOND, model_reads
from consumers.compat.gpushare_routes import gpushare_reads
from consumers.metrics import Metrics
from consumers.watch.hub import Hub
from pipeline import slices
from pipeline.events import encode
from tests.support.lists import list_nodes, list_pods
from tests.support.manifests import pod
from tests.support.world import World, card

LISTS = ["/v1/nodes", "/v1/pods", "/gpushare-scheduler/inspect", f"{FIRST}/podresources", f"{FIRST}/gpuinfos", f"{SECOND}/gpupods", f"{SECOND}/gpunodes"]  # fmt: skip


@pytest.fixture
def world():
    world = World()
    for name in "cab":
        world.add_node(name, card(1000, '100% "odd"\n(0)b'))
        world.schedule(pod(name, gpu=1))
    return world


@contextlib.asynccontextmanager
async def client_of(view):
    app, metrics = web.Application(), Metrics(view)
    hub = Hub(view, metrics)
    app.add_routes([*watch_routes(hub), *model_reads(view, hub, "gpus")])
    app.add_routes([*gpushare_reads(view), *probe_routes(view, metrics)])
    async with TestClient(TestServer(app)) as client:
        yield client


def at_pause(monkeypatch, number, act):
    """Every item ends a slice, and this is done in one of the pauses. Returns those so far."""
    pauses = []

    async def pause():
        pauses.append(None)
        if len(pauses) == number:
            act()

    monkeypatch.setattr(slices, "_SLICE_S", -1)
    monkeypatch.setattr(slices, "pause", pause)
    return pauses


async def test_a_list_that_is_sent_in_pieces_is_the_list(world):
    async with client_of(world.view) as client:
        for path, listing in (("/v1/nodes", list_nodes), ("/v1/pods", list_pods)):
            assert await (await client.get(path)).read() == encode(listing(world.view))
            assert await (await client.head(path)).read() == b""
        text = await (await client.get("/metrics")).text()
    assert r'uuid="a-0",model="100% \"odd\"\n(0)b",mig="false"} 1' in text


@pytest.mark.parametrize("path", LISTS)
@pytest.mark.parametrize("number", [1, 2, 3])
async def test_pods_and_nodes_may_leave_in_any_pause(world, monkeypatch, path, number):
    def leave():
        for name in "abc":
            world.view.pod_gone(f"uid-{name}")
            world.view.node_gone(name)

    pauses = at_pause(monkeypatch, number, leave)
    async with client_of(world.view) as client:
        listed = json.loads(await (await client.get(path)).read())
    assert len(pauses) >= number
    assert len(listed.get("items", listed.get("nodes"))) <= number


async def test_a_list_is_cut_short_if_the_bus_is_replaced_meanwhile(world, monkeypatch):
    at_pause(monkeypatch, 2, lambda: world.tick(reset=True))
    async with client_of(world.view) as client:
        with pytest.raises(aiohttp.ClientError):
            await (await client.get("/v1/nodes")).read()
