"""Watches over real connections, of a view that the test drives."""

import asyncio
import contextlib
import json
import socket
from unittest import mock

import aiohttp
import pytest
from aiohttp import web

from consumers.api.lists import watch_routes
from consumers.compat.gpu_scheduler_reads import FIRST, SECOND, model_reads
from consumers.explain.sight import Sight
from consumers.metrics import Metrics
from consumers.security.callers import CALLER, Caller
from consumers.watch import hub as hubs
from consumers.watch.hub import Hub
from gpubus.local.process import HOST, free_port
from pipeline.http import json_refusals, listening
from tests.support.manifests import pod
from tests.support.servers import background, until
from tests.support.world import World, card


class Served:
    def __init__(self, world, session):
        self.world, self.session, self.metrics = world, session, Metrics(world.view)
        self.port = free_port()

    async def get(self, path):
        return await self.session.get(f"http://{HOST}:{self.port}{path}")

    async def listed(self, path):
        return await (await self.get(path)).json()

    def metric(self, name):
        return self.metrics.registry.get_sample_value(f"gpubus_{name}")


def small_window(address):
    """So that a reader who stops is felt soon."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    return opened


@web.middleware
async def as_tenant(request, handler):
    if name := request.query.get("tenant"):
        request[CALLER] = Caller(name, Sight(frozenset([name])))
    return await handler(request)


@contextlib.asynccontextmanager
async def serving(world=None, **limits):
    connector = aiohttp.TCPConnector(socket_factory=small_window)
    async with aiohttp.ClientSession(connector=connector) as session:
        served = Served(world or World(), session)
        view, app = served.world.view, web.Application(middlewares=[json_refusals, as_tenant])
        hub = Hub(view, served.metrics)
        app.add_routes([*watch_routes(hub), *model_reads(view, hub, "gpus")])
        with contextlib.ExitStack() as changed:
            for name, value in limits.items():
                changed.enter_context(mock.patch.object(hubs, f"_{name.upper()}", value))
            async with listening(app, HOST, served.port), background(hub.run()) as served.hub:
                yield served


async def line(reply):
    return json.loads(await reply.content.readline())


async def change(reply):
    while (event := await line(reply))["type"] == "BOOKMARK":
        pass
    return event["type"], event["object"]


async def test_the_present_state_then_changes_then_keep_alives_then_the_end():
    async with serving(keep_alive_s=0.2) as served:
        world = served.world
        world.add_node("a", 8192)
        nodes, pods = [await served.get(f"/v1/{kind}?watch=true") for kind in ("nodes", "pods")]
        (listed,) = (await served.listed("/v1/nodes?watch=false"))["items"]
        assert await line(nodes) == {"type": "ADDED", "object": listed}
        assert await line(nodes) == {"type": "BOOKMARK", "object": {"items": 1}}
        assert await line(pods) == {"type": "BOOKMARK", "object": {"items": 0}}
        world.schedule(pod("web", mem=3000))
        kind, node = await change(nodes)
        assert (kind, node["gpus"][0]["booked_mib"]) == ("MODIFIED", 3000)
        kind, booked = await change(pods)
        assert (kind, booked["state"]) == ("ADDED", "booked")
        world.view.pod_gone("uid-web")
        assert await change(pods) == ("DELETED", booked)
        assert await line(pods) == {"type": "BOOKMARK", "object": {"items": 0}}
        nodes.close()
        await until(lambda: served.metric("watchers") == 1)
        served.hub.cancel()
        kind, why = await change(pods)
        assert (kind, why["reason"], await pods.content.read()) == ("ERROR", "Stopping", b"")
        assert (await served.get("/v1/pods?watch=true")).status == 503


async def test_a_watch_is_refused_with_its_cause():
    async with serving(World(start=False), most_watchers=1) as served:

        async def refusal(query):
            reply = await served.get(f"/v1/nodes?{query}")
            return reply.status, (await reply.json())["error"]

        assert await refusal("watch=true") == (503, "still waiting for the replay of the bus")
        served.world.tick()
        assert await refusal("watch=maybe") == (400, "watch is neither true nor false; give one")
        first = await served.get("/v1/pods?watch=1")
        assert await refusal("watch=true") == (
            429,
            "1 watches are open, which is the limit; close some",
        )
        first.close()
        await until(lambda: served.metric("watchers") == 0)
        assert (await served.get("/v1/nodes?watch=true")).status == 200


async def flood(served, healthy):
    """Change large nodes until a watcher is cut off. The healthy one must hear of each change."""
    turn = 0
    while not served.metric("dropped_watchers_total"):
        turn += 1
        for agent in served.world.agents.values():
            agent.cards = [card(8192, model=f"{turn:060000}")]
            served.world.tick(*agent.everything())
        for _ in served.world.agents:
            assert int((await change(healthy))[1]["gpus"][0]["model"].lstrip("0")) == turn


@contextlib.asynccontextmanager
async def stalled_watch(**limits):
    async with serving(**limits) as served:
        for number in range(40):
            served.world.add_node(f"n{number}", 8192)
        stalled, healthy = [await served.get("/v1/nodes?watch=true") for _ in range(2)]
        for _ in served.world.agents:
            await change(healthy)
        await flood(served, healthy)
        assert served.metric("dropped_watchers_total") == 1
        yield served, stalled


async def test_a_stalled_reader_is_cut_off_and_told_while_another_misses_nothing():
    async with stalled_watch(backlog_bytes=3 * 2**20) as (_, stalled):
        *events, last = map(json.loads, (await stalled.read()).splitlines())
        assert (last["type"], last["object"]["reason"]) == ("ERROR", "TooSlow")
        assert {event["type"] for event in events} == {"ADDED", "BOOKMARK", "MODIFIED"}


@pytest.mark.parametrize("cause", ["it never reads", "the server stops"])
async def test_a_reader_that_takes_no_farewell_gets_a_broken_reply(cause):
    farewell_s = 0 if cause == "it never reads" else 600
    async with stalled_watch(backlog_bytes=3 * 2**20, farewell_s=farewell_s) as (served, stalled):
        if farewell_s:
            served.hub.cancel()
        await until(lambda: served.metric("watchers") == (0 if farewell_s else 1))
        with pytest.raises((aiohttp.ClientPayloadError, ConnectionError)):
            await stalled.read()


async def test_a_reader_that_stalls_in_the_present_state_is_cut_off_by_its_age():
    async with serving(behind_s=0.2) as served:
        for number in range(20):
            served.world.add_node(f"n{number}", card(8192, model="x" * 900_000))
        stalled = await served.get("/v1/nodes?watch=true")
        await until(lambda: served.metric("dropped_watchers_total"))
        assert b'"TooSlow"' in (await stalled.read()).splitlines()[-1]


def untimed(item):
    if isinstance(item, dict):
        return {
            key: "T" if key.endswith("_time") and value != "UnKnow" else untimed(value)
            for key, value in item.items()
        }
    return [untimed(each) for each in item] if isinstance(item, list) else item


async def test_both_releases_of_nvidia_gpu_scheduler_list_and_watch():
    async with serving(keep_alive_s=0) as served:
        world = served.world
        agent = world.add_node(
            "a", card(8192, model=" Tesla T4", bus_id="0:1"), 8192, mode="observe"
        )
        world.schedule(pod("web", gpu=1))
        agent.given = {"web": ("a-0",)}
        world.tick(*agent.everything())
        first = {
            "device_id": "a-0",
            "device_model": " Tesla T4",
            "device_busid": "0:1",
            "device_node": "a",
        }
        second = {"device_id": "a-1", "device_model": "Tesla T4", "device_node": "a"}
        cards = {"device_infos": {"a-0": first, "a-1": second}, "device_models": {"tesla t4": ["a-0", "a-1"]}, "device_busy": ["a-0"], "report_time": "T"}  # fmt: skip
        names = {"pod_name": "web", "pod_namespace": "default"}
        spec = names | {"containers_device": [{"container_name": "main", "device_info": [first]}]}
        header, changed = (
            {"kind": "PodResource", "apiVersion": "v1alpha1"},
            {"last_changed_time": "T"},
        )
        old_pod = header | {"spec": spec, "status": changed}
        group, named = (
            "resources.scheduler.caden2016.github.io/v1",
            {"name": "default-web", "namespace": "gpus"},
        )
        metadata = named | {"labels": {"nvidia-gpu-scheduler.node": "a"}}
        new_pod = {"apiVersion": group, "kind": "GpuPod", "metadata": metadata, "spec": spec | {"node_name": "a"}, "status": changed}  # fmt: skip

        assert untimed(await served.listed(f"{FIRST}/podresources")) == {"kind": "List", "apiVersion": "v1", "items": [old_pod]}  # fmt: skip
        assert untimed(await served.listed(f"{SECOND}/gpupods"))["items"] == [new_pod]
        (info,) = untimed(await served.listed(f"{FIRST}/gpuinfos"))["items"]
        assert info["spec"] == cards | {"device_node": "a"}
        assert info["status"] == {"node_health": "True", "node_last_health_time": "T"}

        paths = (f"{FIRST}/podresources", f"{SECOND}/gpupods", f"{SECOND}/gpunodes")
        old, new, nodes = await asyncio.gather(
            *(served.get(f"{path}?watch=true") for path in paths)
        )
        assert untimed(await line(old)) == {"Type": "SYNCED", "Object": old_pod}
        assert untimed(await line(new)) == {"Type": "SYNCED", "GpuPod": new_pod}
        assert untimed(await line(nodes))["GpuNode"]["spec"] == cards
        world.view.pod_gone("uid-web")
        world.wait(9)
        assert await line(old) == {"Type": "DELETED", "Object": header | {"spec": names}}
        assert await line(new) == {"Type": "DELETED", "GpuPod": {"metadata": named}}
        silent = await line(nodes)
        assert (silent["Type"], silent["GpuNode"]["status"]["health"]) == ("SYNCED", "False")


@pytest.mark.parametrize(("prefix", "names"), [(FIRST, ["podresources", "gpuinfos"]), (SECOND, ["gpupods", "gpunodes"])])  # fmt: skip
async def test_discovery_names_what_is_served(prefix, names):
    async with serving() as served:
        found = await served.listed(prefix)
        assert (found["kind"], f"/apis/{found['groupVersion']}") == ("APIResourceList", prefix)
        assert [each["name"] for each in found["resources"]] == names
        assert [(await served.listed(f"{prefix}/{name}"))["items"] for name in names] == [[], []]
        missing = await served.get(f"{prefix}/other")
        assert (missing.status, (await missing.json())["msg"]) == (404, "api not found")


async def test_tenants_cannot_take_all_the_watches():
    async with serving(most_of_one=2, most_of_tenants=3) as served:
        names = ("ann", "ann", "ann", "bob", "cy", "")
        watches = [await served.get(f"/v1/pods?watch=true&tenant={name}") for name in names]
        assert [each.status for each in watches] == [200, 200, 429, 200, 429, 200]
        watches[0].close()
        await until(lambda: served.metric("watchers") == 3)
        assert (await served.get("/v1/pods?watch=true&tenant=cy")).status == 200
