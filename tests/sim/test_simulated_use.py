"""`gpubus fault NODE use`, from the route to the bus."""

import pytest
from aiohttp.test_utils import TestClient, TestServer

from gpubus.sim.faults import fault_app
from gpubus.sim.node import SimulatedNode
from pipeline.bus.memory import MemoryBus
from pipeline.topics import Topic
from tests.support.bus import events
from tests.support.servers import until
from tests.support.service import node

UID = "0f8e6c1a-52b7-4d0e-9a41-7c3d2b6e90ff"


async def test_a_simulated_process_is_attributed_until_it_is_removed_or_its_pod_ends():
    bus = MemoryBus()
    simulated = SimulatedNode(node("a", 16384), bus)

    async def shown(pods, foreign):
        async def matches():
            cards = [event["cards"][0] for event in await events(bus, Topic.USAGE)]
            return cards and (pods, foreign) == (
                cards[-1]["pods"],
                [process["memory_mib"] for process in cards[-1].get("foreign", ())],
            )

        await until(matches)

    async with TestClient(TestServer(fault_app({"a": simulated}))) as client:
        use = {"node": "a", "kind": "use", "gpu": 0}
        await client.post("/fault", json=use | {"mib": 300, "pod_uid": UID})
        await client.post("/fault", json=use | {"mib": 8192})
        simulated.start_agent()
        await shown([{"uid": UID, "memory_mib": 300}], [8192])
        simulated.end_pod(UID)
        await client.post("/fault", json=use | {"mib": 0})
        await shown([], [])
    simulated.stop_agent()


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"gpu": 0}, "--mib 4096"),
        ({"gpu": 1, "mib": 1}, "index below 1"),
        ({"gpu": 0, "mib": 16385}, "has 16384 MiB"),
        ({"gpu": 0, "mib": 1, "pod_uid": "web"}, "metadata.uid"),
    ],
)
async def test_a_wrong_use_is_refused_with_its_cure(fields, phrase):
    nodes = {"a": SimulatedNode(node("a", 16384), MemoryBus())}
    async with TestClient(TestServer(fault_app(nodes))) as client:
        reply = await client.post("/fault", json={"node": "a", "kind": "use"} | fields)
        assert (reply.status, phrase in (await reply.json())["error"]) == (400, True)
