"""The agent's loop, on the simulated driver and a kubelet socket with real gRPC."""

import asyncio
import contextlib
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from agents import publisher
from agents.agent import Agent, AgentSettings
from agents.blocking import MAX_STUCK_THREADS, BlockingCalls
from agents.errors import ReadError
from agents.kubelet import KubeletChannel
from agents.pod_resources import wire
from gpubus.sim.nvml import SimulatedNvml, cards_of
from pipeline.bus.base import BusError
from pipeline.bus.memory import MemoryBus
from pipeline.topics import Topic
from tests.support.bus import events
from tests.support.nvml import nvml_reader
from tests.support.servers import background, until
from tests.support.service import node

BEAT_S = 0.05


class Kubelet:
    def __init__(self, socket):
        self.socket, self.listing, self.busy_for = socket, wire.ListResponse(), 0

    async def start(self):
        async def listing(request, context):
            if self.busy_for:
                self.busy_for -= 1
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED)
            return self.listing.SerializeToString()

        async def allocatable(request, context):
            devices = [{"resource_name": "nvidia.com/gpu", "device_ids": [i]} for i in ("G1", "G0")]
            return wire.AllocatableResponse(devices=devices).SerializeToString()

        methods = {"List": listing, "GetAllocatableResources": allocatable}
        handlers = {name: grpc.unary_unary_rpc_method_handler(f) for name, f in methods.items()}
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", handlers)
        self.server = grpc.aio.server(handlers=[service])
        self.server.add_insecure_port(f"unix:{self.socket}")
        await self.server.start()


class FlakyBus(MemoryBus):
    down = False

    async def publish(self, topic, key, value):
        if self.down:
            raise BusError("down")
        await super().publish(topic, key, value)


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(publisher, "REPUBLISH_S", 600)  # A slow machine must not add a record.
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        kubelet, bus = Kubelet(Path(folder, "kubelet.sock")), FlakyBus()
        nvml = SimulatedNvml(cards_of(node("a", 16384)))
        settings = AgentSettings(
            node="a", mode="observe", heartbeat_s=BEAT_S, usage_s=3600, nvml_timeout_s=1
        )
        await kubelet.start()
        async with (
            contextlib.aclosing(KubeletChannel(kubelet.socket)) as channel,
            background((agent := Agent(settings, bus, nvml_reader(nvml), channel)).run()),
        ):
            rig = SimpleNamespace(kubelet=kubelet, bus=bus, nvml=nvml, agent=agent)
            await more_beats(rig)
            yield rig
        await kubelet.server.stop(None)


async def seq(rig, topic=Topic.HEARTBEATS):
    return max((event["seq"] for event in await events(rig.bus, topic)), default=0)


async def more_beats(rig):
    first = await seq(rig)

    async def advanced():
        return await seq(rig) >= first + 3

    await until(advanced)


async def assert_silent(rig, seconds):
    await asyncio.sleep(5 * BEAT_S)
    last = await seq(rig)
    await asyncio.sleep(seconds)
    assert await seq(rig) == last


async def test_a_sample_goes_out_when_asked_for_and_the_cards_record_has_the_limits(rig):
    before = await seq(rig, Topic.USAGE)
    rig.agent.limits = lambda: ("mps", "an old driver")
    rig.agent.measure_now()
    await more_beats(rig)
    assert await seq(rig, Topic.USAGE) == before + 1
    said = (await events(rig.bus, Topic.GPUS))[-1]
    assert (said["limits"], said["no_driver_limit"]) == ("mps", "an old driver")


async def test_a_snapshot_goes_out_only_on_change_and_the_heartbeat_names_it(rig):
    assert await seq(rig, Topic.POD_RESOURCES) == 1
    devices = [
        {"resource_name": "nvidia.com/gpu", "device_ids": ["G1"]},
        {"resource_name": "example.com/nic", "device_ids": ["eth1"]},
        {"resource_name": "nvidia.com/gpu", "device_ids": ["G0"]},
    ]
    pods = rig.kubelet.listing.pod_resources
    pods.add(name="web", namespace="ns", containers=[{"name": "main", "devices": devices}])
    pods.add(name="no-gpu", namespace="ns", containers=[{"name": "main"}])
    await more_beats(rig)
    (snapshot,) = await events(rig.bus, Topic.POD_RESOURCES)
    main = {"name": "main", "resource": "nvidia.com/gpu", "device_ids": ["G0", "G1"]}
    assert snapshot["pods"] == [{"namespace": "ns", "name": "web", "containers": [main]}]
    assert snapshot["allocatable"] == ["G0", "G1"]
    (beat,) = await events(rig.bus, Topic.HEARTBEATS)
    assert (beat["gpus_seq"], beat["pod_resources_seq"]) == (1, 2)


async def test_usage_is_measured_twice_when_a_pods_devices_change_and_then_rests(rig):
    before = await seq(rig, Topic.USAGE)
    devices = [{"resource_name": "nvidia.com/gpu", "device_ids": ["G0"]}]
    rig.kubelet.listing.pod_resources.add(name="web", containers=[{"devices": devices}])
    await more_beats(rig)
    await more_beats(rig)
    assert await seq(rig, Topic.USAGE) == before + 2


async def test_an_unchanged_snapshot_is_repeated_in_time(rig, monkeypatch):
    monkeypatch.setattr(publisher, "REPUBLISH_S", BEAT_S / 2)
    await more_beats(rig)
    assert await seq(rig, Topic.GPUS) > 1


async def test_a_hung_driver_stops_the_heartbeat_until_it_answers(rig):
    rig.nvml.responsive.clear()
    await assert_silent(rig, 1.5)
    rig.nvml.responsive.set()
    await more_beats(rig)


async def test_a_dead_kubelet_stops_the_heartbeat_but_not_the_news_of_a_fault(rig):
    await rig.kubelet.server.stop(None)
    await assert_silent(rig, 0.5)
    rig.nvml.log_xid(0, 79)

    async def fault_is_published():
        return "fault" in (await events(rig.bus, Topic.GPUS))[0]["cards"][0]

    await until(fault_is_published)
    await rig.kubelet.start()
    await more_beats(rig)


async def test_the_kubelets_rate_limit_is_no_failure(rig):
    rig.kubelet.busy_for = 3
    await more_beats(rig)
    assert (rig.kubelet.busy_for, await seq(rig, Topic.GPUS)) == (0, 1)


async def test_after_a_bus_outage_everything_is_sent_again(rig):
    rig.bus.down = True
    await assert_silent(rig, 0.2)
    rig.bus.down = False
    await more_beats(rig)
    assert min(await seq(rig, Topic.GPUS), await seq(rig, Topic.POD_RESOURCES)) > 1


async def test_the_time_in_which_the_agent_was_frozen_is_not_held_against_the_driver():
    release = threading.Event()
    call = asyncio.create_task(BlockingCalls("NVML", 2).run(release.wait))
    await asyncio.sleep(0)
    threading.Event().wait(2.1)  # The loop stands still.
    await asyncio.sleep(0.01)
    release.set()
    assert await call is True


async def test_a_call_that_never_returns_costs_one_thread_and_their_number_is_bounded():
    release, entered = threading.Event(), []
    calls = BlockingCalls("NVML", 0.2)

    def hang():
        entered.append(threading.get_ident())
        release.wait()

    with pytest.raises(ReadError, match="has not answered"):
        await calls.run(hang)
    assert await calls.run(lambda: "a fresh thread") == "a fresh thread"
    for _ in range(2 * MAX_STUCK_THREADS):
        with pytest.raises(ReadError):
            await calls.run(hang)
    assert len(set(entered)) == MAX_STUCK_THREADS
    release.set()
    await asyncio.sleep(0.2)
    assert await calls.run(lambda: "recovered") == "recovered"
    calls.close()
