"""What `/metrics` says of a view, read with prometheus-client's own parser."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from consumers.api.probes import probe_routes
from consumers.exporter.fleet import Fleet
from consumers.feed import follow_bus
from consumers.metrics import Metrics
from gpubus.inputs.mig_tables import mig_table
from pipeline.bus.kafka import KafkaBus
from pipeline.topics import Topic
from tests.support.inherited import by_gpushare
from tests.support.manifests import container, pod
from tests.support.servers import background, until
from tests.support.usage import sample
from tests.support.world import FakeAgent, World, card

H100 = "NVIDIA H100 80GB HBM3"


class Scrape:
    def __init__(self, text):
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]
        keys = [(s.name, *sorted(s.labels.items())) for s in self.samples]
        assert len(keys) == len(set(keys))

    def by(self, name, label=None):
        return {s.labels.get(label): s.value for s in self.samples if s.name == f"gpubus_{name}"}

    def nonzero(self, name, label):
        return {key: value for key, value in self.by(name, label).items() if value}

    def __getitem__(self, name):
        return self.by(name)[None]


async def scrape(metrics):
    return Scrape(b"".join([each async for each in metrics.exposition(())]).decode())


def in_namespace(namespace, manifest):
    manifest["metadata"]["namespace"] = namespace
    return manifest


async def test_booked_stands_beside_measured_by_cluster_model_namespace_and_card():
    world = World()
    metrics = Metrics(world.view)
    world.add_node("a", 16000, card(24000, "A10"))
    world.schedule(in_namespace("red", pod("p", mem=4000, cores=30)))
    world.schedule(in_namespace("blue", pod("q", mem=24000)))
    sample(world, p=5000, foreign=700)
    seen = await scrape(metrics)
    totals = [seen[f"{kind}_mib"] for kind in ("usable", "booked", "measured", "available")]
    assert totals == [40000, 28000, 5700, 10300]
    assert seen.by("model_booked_mib", "model") == {"Tesla T4": 4000, "A10": 24000}
    assert seen.by("namespace_booked_mib", "pod_namespace") == {"red": 4000, "blue": 24000}
    assert seen.by("namespace_measured_mib", "pod_namespace") == {"red": 5000, "blue": 0}
    assert seen.by("gpu_booked_compute_percent", "gpu") == {"0": 30, "1": 0}
    assert seen.by("gpu_measured_mib", "uuid") == {"a-0": 5700}
    assert seen.by("gpu_utilization_percent") == {}
    assert seen.by("drift_mib", "kind") == {"over-share": 1000, "unbooked": 700}

    world.view.pod_gone("uid-q")
    seen = await scrape(metrics)
    assert seen.by("namespace_booked_mib", "pod_namespace") == {"red": 4000}
    assert seen.by("model_unused_gpus", "model") == {"Tesla T4": 0, "A10": 1}

    world.view.node_gone("a")
    seen = await scrape(metrics)
    assert (seen["gpus"], seen["measured_mib"]) == (0, 0)
    assert [s for s in seen.samples if {"node", "model", "pod_namespace"} & s.labels.keys()] == []


async def test_a_whole_card_of_an_observe_node_counts_for_its_namespace():
    world = World()
    agent = world.add_node("a", 16000, 16000, mode="observe")
    world.schedule(pod("p", gpu=1))
    agent.given["p"] = ("a-1",)
    world.tick(agent.pod_resources())
    seen = await scrape(Metrics(world.view))
    assert seen.by("namespace_booked_mib", "pod_namespace") == {"default": 16000}

    world.offer(
        in_namespace(
            "old", pod("q", gpushare=2, annotations=by_gpushare(0, 2, 15), spec={"nodeName": "a"})
        )
    )
    world.add_node("b", MIG_CARD)
    seen = await scrape(Metrics(world.view))
    assert seen.by("namespace_booked_mib", "pod_namespace") == {"default": 16000, "old": 2048}
    assert seen.by("model_unused_gpus", "model")[H100] == 0


MIG_CARD = card(81079, H100, mig=True, mig_profiles=mig_table(H100))
HOST = {"host": {"cpu": "4", "memory": "8Gi"}}
ALL_CPUS = container(mem=1000)
ALL_CPUS["resources"]["requests"] = {"cpu": "4"}
STRANDED = {
    "a half-full card strands nothing": (16000, HOST, [pod(mem=8000, cores=50)], {}),
    "all compute is booked": (16000, {}, [pod(mem=4000, cores=100)], {"compute": 12000}),
    "no slot is left": (16000, {"slots": 1}, [pod(mem=4000)], {"slots": 12000}),
    "too little is left": (16000, {}, [pod(mem=15500)], {"sliver": 500}),
    "no CPU is left": (16000, HOST, [pod("p", ALL_CPUS)], {"host": 15000}),
    "the card has failed": (card(16000, fault="Xid 79"), {}, [], {"unhealthy": 16000}),
    "an instance still fits": (MIG_CARD, {}, [pod(**{"nvidia.com/mig-4g.40gb": 1})], {}),
    "no instance fits": (MIG_CARD, {}, [pod(**{"nvidia.com/mig-1g.10gb": 7})], {"mig": 81079 - 7 * mig_table(H100)[0].memory_mib}),
}  # fmt: skip


@pytest.mark.parametrize(("gpu", "node", "pods", "want"), STRANDED.values(), ids=list(STRANDED))
async def test_stranded_memory(gpu, node, pods, want):
    world = World()
    world.add_node("a", gpu, **node)
    for manifest in pods:
        assert isinstance(world.schedule(manifest), dict)
    seen = await scrape(Metrics(world.view))
    assert seen.nonzero("stranded_mib", "reason") == seen.by("gpu_stranded_mib", "reason") == want
    assert seen["booked_mib"] + seen["available_mib"] + sum(want.values()) == seen["usable_mib"]


async def test_a_silent_node_loses_its_lease_and_its_readings():
    world = World()
    metrics = Metrics(world.view)
    world.add_node("a", 16000)
    world.add_node("b", 16000)
    sample(world, foreign=100)
    world.wait(3, beating="b")
    seen = await scrape(metrics)
    assert seen.by("node_lease_seconds", "node") == {"a": 5, "b": 8}
    assert (seen["lease_expiries_total"], seen["measured_mib"]) == (0, 100)
    world.wait(6, beating="b")
    seen = await scrape(metrics)
    assert seen.by("node_alive", "node") == {"a": 0, "b": 1}
    assert seen.by("node_refusing", "reason") == {"agent_silent": 1}
    assert seen.nonzero("stranded_mib", "reason") == {"node": 15900}
    assert (seen["lease_expiries_total"], seen.by("gpu_measured_mib")) == (1, {})


MESSAGES = {
    "1 GPU memory is smaller than the request, 1 node gives out whole GPUs only, 1 not enough free GPU memory": "memory",
    "40 no GPU agent has reported, 2 too few GPUs of the requested model": "model",
    "1 GPU agent is silent, 2 too few GPUs of the requested model": "agent_silent",
    "1 other pods are stopping to make room, 5 not enough unused GPUs": "preempting",
    "3 Insufficient cpu, 40 no GPU agent has reported": "host",
    "3 node(s) had untolerated taint {team: red}": "other",
}  # fmt: skip


@pytest.mark.parametrize(("message", "reason"), MESSAGES.items())
async def test_a_standby_reads_the_reason_from_the_schedulers_message(message, reason):
    world = World()
    text = f"0/43 nodes are available: {message}."
    status = {"conditions": [{"type": "PodScheduled", "status": "False", "message": text}]}
    world.offer(pod(mem=1000) | {"status": status})
    assert (await scrape(Metrics(world.view))).nonzero("pods_waiting", "reason") == {reason: 1}


async def test_each_waiting_pod_has_one_reason_and_no_text_of_its_own():
    world = World()
    world.add_node("a", 16000)
    world.add_node("b", 8000)
    world.schedule(pod("first", mem=16000))
    second = pod("second", mem=9000)
    second["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    world.schedule(second)
    world.schedule(pod("wrong", mem=1000, percent=10))
    seen = await scrape(Metrics(world.view))
    assert seen.nonzero("pods_waiting", "reason") == {"memory": 1, "invalid_request": 1}
    assert seen["waiting_pods"] == 2
    assert seen["longest_wait_seconds"] > 365 * 86400


async def test_any_model_name_survives():
    world, model = World(), 'a "b" \\n\n{c} ü'
    world.add_node("a", card(1000, model))
    assert (await scrape(Metrics(world.view))).by("gpu_info", "model") == {model: 1}


async def test_a_server_that_is_still_replaying_shows_no_node():
    world = World()
    world.add_node("a", 16000)
    world.tick(replayed=False)
    seen = await scrape(Metrics(world.view))
    assert (seen["ready"], seen["nodes"], seen.by("node_alive")) == (0, 0, {})


def test_only_nodes_that_changed_take_work():
    world = World()
    for name in "abc":
        world.add_node(name, 16000)
    fleet = Fleet(world.view)
    assert len(list(fleet.refresh())) == 3
    world.wait(2, beating="abc")
    assert list(fleet.refresh()) == []
    world.schedule(pod(mem=1000))
    assert len(list(fleet.refresh())) == 1


async def test_a_node_may_leave_in_the_middle_of_a_scrape():
    world = World()
    for name in "abc":
        world.add_node(name, 16000)
    metrics, fleet = Metrics(world.view), Fleet(world.view)
    steps = fleet.refresh()
    next(steps)
    world.view.node_gone("b")
    world.tick(reset=True)
    list(steps)
    list(fleet.refresh())
    assert (fleet.totals, (await scrape(metrics))["nodes"]) == ({}, 0)


async def test_the_route_compresses_on_request_and_selects_by_name():
    world = World()
    world.add_node("a", 16000)
    app = web.Application()
    app.add_routes(probe_routes(world.view, Metrics(world.view)))
    async with TestClient(TestServer(app)) as client:
        for encoding, want in (("gzip", "gzip"), ("identity", None)):
            reply = await client.get("/metrics", headers={"Accept-Encoding": encoding})
            assert reply.headers.get("Content-Encoding") == want
            assert Scrape(await reply.text())["gpu_usable_mib"] == 16000
        reply = await client.get("/metrics?name[]=gpubus_gpus&name[]=gpubus_node_alive")
        names = [s.name for s in Scrape(await reply.text()).samples]
        assert names == ["gpubus_gpus", "gpubus_node_alive"]


async def test_lag_is_measured_on_live_records_and_not_on_a_replay(kafka_settings):
    view, agent = World(start=False).view, FakeAgent("a", [16000])
    metrics = Metrics(view)

    def value(name):
        return metrics.registry.get_sample_value(f"gpubus_{name}")

    async with contextlib.aclosing(KafkaBus(kafka_settings)) as bus:
        await bus.publish(Topic.GPUS, "a", agent.gpus().value)
        async with background(follow_bus(bus, view, metrics)):
            await until(lambda: view.ready)
            assert (value("records_total"), value("bus_lag_seconds_count")) == (1, 0)
            await bus.publish(Topic.HEARTBEATS, "a", agent.heartbeat().value)
            await until(lambda: value("bus_lag_seconds_count") == 1)


async def test_a_backlog_is_counted_down_to_nothing(kafka_settings):
    async with contextlib.aclosing(KafkaBus(kafka_settings)) as bus:
        await asyncio.gather(*(bus.publish(Topic.USAGE, "a", bytes(900_000)) for _ in range(8)))
        read, steps = 0, []
        async with contextlib.aclosing(bus.follow([Topic.USAGE])) as batches:
            while read < 8:
                if (batch := await anext(batches)).records:
                    read += len(batch.records)
                    steps.append((read, batch.unread))
    assert len(steps) > 1
    assert [unread for _, unread in steps] == [8 - read for read, _ in steps]
