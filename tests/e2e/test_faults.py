"""Killing the parts of a stack that runs over real Kafka."""

import asyncio
import contextlib
import os
import signal
import time
from functools import partial

import pytest

from pipeline.bus.kafka import KafkaBus
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.client import ApiError
from pipeline.topics import COMPACTED, Topic
from tests.support.bus import events, latest
from tests.support.cluster import assignment
from tests.support.manifests import pod
from tests.support.servers import until

FLAGS = ["--bus=kafka"]
NODES = [{"name": f"n{n}", "gpus": [{"model": "X", "memory_mib": 16384}] * 4} for n in range(8)]
NAMES = {node["name"] for node in NODES}


@pytest.fixture
async def bus(stack):
    async with contextlib.aclosing(KafkaBus(KafkaSettings(address=stack.info.kafka))) as bus:
        yield bus


async def kill(stack, child):
    """SIGKILL a child of the test's own stack, which then starts it again."""
    pid = stack.pid(child)
    os.kill(pid, signal.SIGKILL)
    await until(lambda: stack.pid(child) != pid)


async def test_a_server_killed_mid_burst_loses_no_booking(stack, cluster):
    async def bookings():
        pods = await cluster.items()
        return {p["metadata"]["name"]: assignment(p) for p in pods if p["spec"].get("nodeName")}

    async def under_way():
        return await cluster.metric("binds_total") >= 10

    # They ask for 109% of the memory.
    pods = [pod(f"p{n}", mem=(2048, 4096, 1024)[n % 3]) for n in range(240)]
    scheduler = stack.pid("gpu-scheduler")
    os.kill(scheduler, signal.SIGSTOP)  # No GPU pod can be created while the webhook is down.
    await cluster.create(*pods)
    os.kill(scheduler, signal.SIGCONT)
    await until(under_way, every=0.01)
    await kill(stack, "server")
    before = await bookings()
    result = await cluster.settled(240)
    after = await bookings()
    assert 10 <= len(before) < len(after) == result.bound
    assert before.items() <= after.items()
    assert (result.findings, result.waiting > 0) == ([], True)
    booked = sum(each["containers"]["main"][0]["memory_mib"] for each in after.values())
    assert await cluster.metric("booked_mib") == booked


async def test_a_silent_node_is_refused_and_returns_by_itself(cluster, gpubus, bus):
    gpubus("fault", "n0", "stop")
    await cluster.until_alive(NAMES - {"n0"})
    await cluster.create(pod(on="n0", mem=1024))
    await cluster.refused("p", "1 GPU agent is silent")
    gpubus("fault", "n0", "start")
    await cluster.bound("p")

    async def both_are_published():
        kinds = [d["kind"] for d in await events(bus, Topic.DECISIONS) if d["node"] == "n0"]
        return [kind for kind in kinds if kind.startswith("node")][-2:] == [
            "node-silent",
            "node-alive",
        ]

    await until(both_are_published, every=0.5)


async def test_a_broker_restart_kills_no_node_and_a_replay_revives_none(stack, cluster, gpubus):
    live = NAMES - {"n1"}
    gpubus("fault", "n1", "stop")
    await cluster.until_alive(live)

    async def hold_steady(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            assert await cluster.alive() == live
            await asyncio.sleep(0.1)

    async def sees_again():
        assert await cluster.alive() == live
        return await cluster.metric("bus_blind_seconds") == 0

    os.kill(stack.pid("kafka"), signal.SIGSTOP)  # Out for longer than a lease, then restarted.
    await hold_steady(10)
    assert await cluster.metric("bus_blind_seconds") > 5
    await cluster.create(pod("in-outage", mem=1024))
    await cluster.bound("in-outage")
    await kill(stack, "kafka")
    await until(sees_again)
    await hold_steady(10)

    await kill(stack, "server")
    assert "n1" not in await until(cluster.alive, every=0.01)
    await cluster.until_alive(live)
    gpubus("fault", "n1", "start")
    await cluster.until_alive(NAMES)


async def test_garbage_on_every_topic_stops_nothing(cluster, bus):
    for topic in (*COMPACTED, Topic.USAGE):
        await bus.publish(topic, "n2", b"\x00garbage")

    async def all_counted():
        return await cluster.metric("malformed_records_total") == 4

    await until(all_counted)
    await cluster.create(pod(on="n2", mem=1024))
    await cluster.bound("p")


async def test_a_removed_node_is_forgotten_on_the_bus_too(cluster, bus):
    await cluster.api.call("DELETE", "/api/v1/nodes/n7")

    async def erased():
        return all([(await latest(bus, topic))["n7"] is None for topic in COMPACTED])

    await until(erased, every=1)
    assert set(await cluster.nodes()) == NAMES - {"n7"}


async def test_with_the_server_hung_gpu_pods_fail_closed_and_others_never_notice(stack, cluster):
    os.kill(stack.pid("server"), signal.SIGSTOP)
    try:
        await cluster.create(
            pod("plain"), pod("zero", gpu=0), pod("ours", spec={"schedulerName": "gpubus"})
        )
        for name in ("plain", "zero", "ours"):
            await until(partial(cluster.node_of, name))
        with pytest.raises(ApiError, match="failed calling webhook"):
            await cluster.create(pod(mem=1))
    finally:
        os.kill(stack.pid("server"), signal.SIGCONT)
