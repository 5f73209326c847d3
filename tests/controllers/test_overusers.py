"""Who is evicted for a neighbour's sake. The test plays the agent, and notes the evictions."""

import pytest

from consumers.api.models import node_item
from consumers.controllers.overusers import Overusers
from consumers.state.joined import ViewSettings
from consumers.state.overuse import culprits
from gpubus.sim.lifecycle import MEMORY_ANNOTATION
from pipeline.events import Card, GpuSnapshot
from pipeline.evictions import Cause
from pipeline.topics import Topic
from tests.state.test_inherited import placed
from tests.support.cluster import PODS, args, binding
from tests.support.inherited import by_gpushare
from tests.support.manifests import container, pod
from tests.support.servers import until
from tests.support.service import node, service
from tests.support.usage import sample
from tests.support.world import World, card


def node_with(*cards, **booked):
    world = World()
    world.add_node("a", *cards or [16384])
    for name, mib in booked.items():
        world.schedule(pod(name, mem=mib, annotations={"nvidia.com/use-gpuuuid": "a-0"}))
    return world


def guilty(world):
    found = culprits(world.view, world.view.node("a"))
    return [each.drift.pod_uid.removeprefix("uid-") for each in found]


HALVES = {"x": 8192, "y": 8192}
CASES = {
    "it has taken what its neighbour has yet to use": (HALVES, {"x": 14000, "y": 1000}, ["x"]),
    "its neighbour has not started": (HALVES, {"x": 9011}, ["x"]),
    "10% over on a card of its own": ({"x": 8192}, {"x": 9011}, []),
    "it has filled a card of its own": ({"x": 1024}, {"x": 16384}, []),
    "over, in memory that nobody booked": ({"x": 4096, "y": 4096}, {"x": 12288, "y": 9}, []),
    "a context over a tiny share": ({"x": 256, "y": 16128}, {"x": 650, "y": 9000}, []),
    "the same, once the card runs out": ({"x": 256, "y": 16128}, {"x": 650, "y": 15500}, ["x"]),
    "a full card with all at their shares": (HALVES, {"x": 8192, "y": 8192}, []),
    "the furthest over, not the largest": ({"x": 8192, "y": 1024, "z": 7168}, {"x": 8300, "y": 4000}, ["y"]),
    "a process in no pod has the memory": ({"x": 4096, "y": 8192}, {"x": 4200, "foreign": 9000}, []),
    "a pod with no booking has it": ({"x": 4096, "y": 8192}, {"x": 4200, "stray": 9000}, []),
    "the MPS server has it": (HALVES, {"x": 8192, "y": 7900, "mps": 66}, []),
    "nobody knows whose it is": (HALVES, {"x": 16000, "attributed": False}, []),
    "shared memory is listed twice": ({"x": 4096, "y": 8192}, {"x": 9000, "y": 4000, "more": -4000}, []),
}  # fmt: skip


@pytest.mark.parametrize(("booked", "measured", "found"), CASES.values(), ids=list(CASES))
def test_only_a_pod_that_harms_a_neighbour_is_a_culprit(booked, measured, found):
    world = node_with(**booked)
    sample(world, **measured)
    assert guilty(world) == found


def test_a_pod_on_a_card_that_is_not_its_own_is_one():
    world = node_with(16384, 16384, y=16384)
    world.schedule(pod("x", mem=4096))
    sample(world, x=3000)
    assert guilty(world) == ["x"]


@pytest.mark.parametrize("leaving", ["x", "y"])
def test_a_pod_that_is_ending_is_neither_culprit_nor_harmed(leaving):
    world = node_with(**HALVES)
    sample(world, x=14000)
    world.update(leaving, metadata={"deletionTimestamp": "2027-01-01T00:00:00Z"})
    assert guilty(world) == []


def inherit(world, name, gib):
    manifest = placed(by_gpushare(0, gib), container(gpushare=gib))
    manifest["metadata"] |= {"name": name, "uid": f"uid-{name}"}
    world.offer(manifest)


@pytest.mark.parametrize(
    ("own", "inherited", "found"),
    [({}, {"x": 8, "y": 8}, []), ({"y": 8192}, {"x": 8}, ["x"]), ({"y": 8192}, {"x": 12}, [])],
    ids=["among inherited pods", "beside a pod of ours", "on an over-sold card"],
)
def test_an_inherited_pod_goes_only_for_a_promise_of_ours(own, inherited, found):
    world = node_with(**own)
    for name, gib in inherited.items():
        inherit(world, name, gib)
    sample(world, x=14000)
    assert world.view.node("a").cards[0].drift[0].kind == "over-share"
    assert guilty(world) == found


class Judge:
    def __init__(self, world):
        self.world, self.evicted = world, []
        self.overusers = Overusers(world.view, self)

    async def evict(self, action):
        assert action.cause is Cause.OVER_SHARE
        assert action.needed()
        self.evicted += action.victims
        self.world.view.pod_evicted(*action.victims)

    async def sees(self, **measured):
        if measured:
            sample(self.world, **measured)
        await self.overusers.inspect(["a"])
        return self.evicted


async def test_it_takes_two_samples_in_a_row_and_one_victim_is_enough():
    judge = Judge(node_with(x=4096, y=4096, z=8192))
    assert await judge.sees(x=9000, y=5000) == []
    assert await judge.sees() == []  # The same sample again.
    assert await judge.sees(x=100) == []
    assert await judge.sees(x=9000, y=5000) == []
    assert await judge.sees(x=9000, y=5000) == ["uid-x"]
    for _ in range(3):
        assert await judge.sees(x=9000, y=5000) == ["uid-x"]


async def test_samples_that_have_waited_on_the_bus_convict_nobody():
    judge = Judge(node_with(**HALVES))
    for mib in (14000, 14001, 14002):
        assert await judge.sees(x=mib, current=frozenset()) == []


async def test_nor_do_those_of_a_node_that_sends_no_heartbeat():
    judge = Judge(world := node_with(**HALVES))
    while world.alive("a"):
        world.tick(after=1)
    for mib in (14000, 14001, 14002):
        assert await judge.sees(x=mib) == []


async def test_a_newcomer_that_was_booked_before_the_overuse_showed_is_protected():
    judge = Judge(world := node_with(x=4096))
    world.schedule(pod("new", mem=8192))
    await judge.sees(x=12000)
    assert await judge.sees(x=12000) == ["uid-x"]


LEVELS = {
    "the driver's limit": ({"limits": "driver"}, True, "driver"),
    "MPS": ({"limits": "mps"}, True, "mps"),
    "an agent that says nothing": ({}, True, "eviction"),
    "memory with no owner": ({}, False, "none"),
    "only MIG cards": ({"cards": (Card(index=0, uuid="a-0", **card(16384, mig=True)),)}, False, "mig"),
    "an observe node": ({"mode": "observe"}, True, None),
}  # fmt: skip


@pytest.mark.parametrize(("said", "attributed", "level"), LEVELS.values(), ids=list(LEVELS))
def test_each_node_shows_its_protection(said, attributed, level):
    world = node_with()
    fields = {"mode": "share", "cards": world.view.cards("a")} | said
    world.tick(world.agents["a"].record(Topic.GPUS, GpuSnapshot, 0, **fields))
    sample(world, attributed=attributed)
    assert node_item(world.view, world.view.node("a")).protection == level


def test_without_the_eviction_there_is_none():
    world = node_with()
    world.view.settings = ViewSettings(evict_overusers=False)
    assert node_item(world.view, world.view.node("a")).protection == "none"


async def test_by_default_a_server_evicts_the_harmful_pod_and_no_other(plane, api):
    async def run(name, percent, host):
        marks, spec = {MEMORY_ANNOTATION: str(percent)}, {"schedulerName": "gpubus"}
        (created,) = await cluster.create(pod(name, gpu=1, mem=8192, annotations=marks, spec=spec))
        assert (await cluster.verb("filter", args(created, host)))["NodeNames"] == [host]
        assert not (await cluster.verb("bind", binding(created, host)))["Error"]

    async def staying():
        found = (each["metadata"] for each in await cluster.items(PODS))
        return {each["name"] for each in found if "deletionTimestamp" not in each}

    async def is_over(name):
        return name in {each["pod"] for n in (await cluster.nodes()).values() for g in n["gpus"] for each in g["drift"]}  # fmt: skip

    async def greedy_has_gone():
        return "greedy" not in await staying()

    async with service(plane, api, [node("a", 16384), node("b", 16384)]) as cluster:
        await run("alone", 110, "a")
        await run("neighbour", 10, "b")
        await until(lambda: is_over("default/alone"))
        await run("greedy", 170, "b")
        await until(greedy_has_gone)
        assert await staying() == {"alone", "neighbour"}
