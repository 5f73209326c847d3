"""A fault's way from the driver to the extender and back, with the real API server."""

import asyncio
import contextlib

import pytest

from gpubus.client.server import ServerClient
from gpubus.local.process import HOST, free_port
from gpubus.server import ServerSettings, serve
from gpubus.sim.fleet import run_fleet
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.memory import MemoryBus
from pipeline.cordon import CLEAR_PREFIX
from pipeline.topics import Topic
from tests.support.bus import events
from tests.support.cluster import Cluster
from tests.support.manifests import pod
from tests.support.servers import background, until
from tests.support.service import node


async def inject(port, kind, **fields):
    body = {"node": "a", "kind": kind} | fields
    await ServerClient(f"http://{HOST}:{port}").fetch("/fault", dict[str, str], body)


class OneMoreBeat(KafkaBus):
    """Once armed: logs an Xid just after the cards were read, and lets one more heartbeat pass."""

    def __init__(self, settings, fault_port):
        super().__init__(settings)
        self.fault_port, self.armed, self.beats = fault_port, False, 0

    async def publish(self, topic, key, value):
        await super().publish(topic, key, value)
        if self.armed and topic is Topic.HEARTBEATS:
            self.beats += 1
            if self.beats == 1:
                await inject(self.fault_port, "xid", gpu=0, code=79)
            else:
                await asyncio.Event().wait()


async def test_a_fatal_xid_stops_placement_within_one_heartbeat(plane, api, kafka_settings):
    # The lease outlasts the test, so it is not the agent's silence that stops placement.
    settings = ServerSettings(kubeconfig=plane.kubeconfig, port=free_port(), node_lease_s=3600)
    cluster = Cluster(api, f"http://{HOST}:{settings.port}")
    async with (
        contextlib.aclosing(OneMoreBeat(kafka_settings, free_port())) as agents,
        contextlib.aclosing(KafkaBus(kafka_settings)) as bus,
        background(run_fleet([node("a", 16384)], plane.kubeconfig, agents, agents.fault_port)),
        background(serve(settings, bus)),
    ):
        await cluster.until_alive({"a"})
        (created,) = await cluster.create(pod(mem=1024))

        async def refusals():
            reply = await cluster.verb("filter", {"Pod": created, "NodeNames": ["a"]})
            return reply["FailedAndUnresolvableNodes"]

        assert await refusals() == {}
        agents.armed = True
        assert await until(refusals) == {"a": "GPU is unhealthy"}


@pytest.mark.parametrize("mode", ["share", "observe"])
async def test_a_fatal_fault_outlasts_its_agent_until_the_node_is_annotated(plane, api, mode):
    bus, port = MemoryBus(), free_port()

    async def card(holds, after_run=None):
        async def probe():
            for snapshot in await events(bus, Topic.GPUS):
                if snapshot["boot_id"] != after_run and holds(snapshot["cards"][0]):
                    return snapshot["cards"][0], snapshot["boot_id"]
            return None

        return await until(probe)

    async with background(run_fleet([node("a", 16384, mode=mode)], plane.kubeconfig, bus, port)):
        await card(bool)
        await inject(port, "xid", gpu=0, code=48)
        out, run = await card(lambda card: "fault" in card)
        await inject(port, "stop")
        await inject(port, "start")
        assert (await card(bool, after_run=run))[0] == out
        clearance = {CLEAR_PREFIX + out["uuid"]: out["fault_id"]}
        await api.call("PATCH", "/api/v1/nodes/a", {"metadata": {"annotations": clearance}})
        await card(lambda card: "fault" not in card)
