"""What an autoscaler buys and removes while gpubus asks it for nodes."""

import pytest

from consumers.controllers import scale_down
from tests.support.growing import Cloud, pools_in
from tests.support.manifests import waiter

CARD = {"model": "Tesla T4", "memory_mib": 800}
BIG = {"name": "big", "cpu": "64", "labels": {"pool": "big"}, "gpus": [CARD] * 8}
CHEAP = BIG | {"name": "cheap", "gpus": [CARD]}
RECORD = "scale-up.gpubus.io/big"
failovers = pytest.mark.parametrize("failovers", [False, True], ids=["one leader", "failovers"])


@pytest.fixture
def pools(tmp_path, monkeypatch):
    monkeypatch.setattr(scale_down, "_PAUSE_S", 0)
    return pools_in(tmp_path, [BIG])


def wanting_a_device(name):
    manifest = waiter(name, gpu=1)
    manifest["spec"]["containers"][0]["resources"]["requests"]["rdma/hca"] = "1"
    return manifest


def told(cloud):
    return [(e["reason"], e["involvedObject"]["name"], e["message"]) for e in cloud.events.values()]


SMALLER = {
    "cards": (CHEAP, "cheap-1 has 1 GPU(s), not 8"),
    "their memory": (BIG | {"gpus": [CARD | {"memory_mib": 400}] * 8}, "big-1 has 400 MiB on a GPU, not 800"),
    "CPU": (BIG | {"cpu": "32"}, "big-1 has 32000m of cpu, not 64000m"),
}  # fmt: skip


@failovers
@pytest.mark.parametrize(("sold", "words"), SMALLER.values(), ids=list(SMALLER))
async def test_one_node_that_is_too_small_ends_the_asking(pools, sold, words, failovers):
    cloud = Cloud(pools, [sold, BIG])
    cloud.submit(waiter("p", gpu=8, mem=600, cpu=40))
    await cloud.run(60, failovers=failovers)
    assert (len(cloud.bought), cloud.nodes, cloud.pods) == (1, {}, {})
    ((reason, about, message),) = told(cloud)
    assert (reason, about, words in message) == ("NodePoolGivenUp", "p", True)
    assert message.endswith(f"kubectl -n ops annotate configmap gpubus-node-pools {RECORD}-")


@failovers
async def test_a_useless_node_that_is_removed_is_not_bought_again_for_ever(pools, failovers):
    cloud = Cloud(pools, [BIG])
    cloud.submit(wanting_a_device("p"))
    await cloud.run(4500, step_s=50, failovers=failovers)
    assert (len(cloud.bought), cloud.nodes, len(told(cloud))) == (3, {}, 1)


@failovers
async def test_nodes_whose_driver_never_starts_do_not_pile_up(pools, failovers):
    cloud = Cloud(pools, [BIG], driver_s=10**6)
    cloud.submit(waiter("p", gpu=8))
    await cloud.run(4500, step_s=50, failovers=failovers)
    assert (len(cloud.bought), cloud.nodes, len(told(cloud))) == (3, {}, 1)


@failovers
async def test_new_nodes_live_until_their_driver_is_ready(pools, failovers):
    cloud = Cloud(pools, [BIG], driver_s=600)
    cloud.submit(*(waiter(f"p{n}", gpu=8) for n in range(4)))
    await cloud.run(700, step_s=10, failovers=failovers)
    assert (cloud.waiting, len(cloud.bought), len(cloud.nodes), told(cloud)) == ([], 4, 4, [])
    assert cloud.configmaps["gpubus-node-pools"]["metadata"]["annotations"] == {}
    cloud.end(*(f"p{n}" for n in range(4)))
    await cloud.run(30, step_s=10)
    assert cloud.nodes == {}


async def test_nodes_for_pods_that_were_withdrawn_go_and_count_against_nobody(pools):
    cloud = Cloud(pools, [BIG], driver_s=600)
    for name in "abcde":
        cloud.wait(waiter(name, gpu=8))
        await cloud.run(20)
        assert len(cloud.nodes) == 1
        cloud.world.end(name)
        await cloud.run(20)
        assert cloud.nodes == {}
    assert told(cloud) == []


async def test_a_smaller_node_that_serves_is_no_reason_to_stop(pools):
    cloud = Cloud(pools, [BIG | {"cpu": "63"}])
    cloud.submit(*(waiter(f"p{n}", gpu=4, cpu=32) for n in range(8)))
    await cloud.run(60)
    assert (cloud.waiting, len(cloud.bought), told(cloud)) == ([], 8, [])


@pytest.mark.parametrize("how", ["the command", "an edit of the pool", "another pod"])
async def test_a_pool_is_tried_again(pools, tmp_path, how):
    cloud = Cloud(pools, [CHEAP])
    cloud.wait(waiter("p", gpu=8))
    await cloud.run(30)
    assert len(cloud.bought) == 1
    if how == "the command":
        del cloud.configmaps["gpubus-node-pools"]["metadata"]["annotations"][RECORD]
    elif how == "another pod":
        cloud.world.end("p")
        cloud.wait(waiter("q", gpu=8))
    else:
        cloud.pools = pools_in(tmp_path, [BIG | {"cpu": "63"}])
        cloud.lead()
    await cloud.run(30)
    assert (len(cloud.bought), len(told(cloud))) == (2, 2)


async def test_another_pool_is_asked_in_place_of_one_that_was_given_up(pools, tmp_path):
    other = BIG | {"name": "other", "labels": {"pool": "other"}}
    cloud = Cloud(pools_in(tmp_path, [BIG, other]), [CHEAP, other])
    cloud.submit(waiter("p", gpu=8))
    await cloud.run(40)
    assert (cloud.waiting, cloud.bought) == ([], ["cheap-1", "other-2"])


@pytest.mark.parametrize(("limits", "nodes"), [({"nvidia.com/gpu": 32}, 1), ({"cpu": 256}, 2)])
async def test_a_limit_on_gpus_counts_slots_and_the_pod_is_told_so(pools, limits, nodes):
    cloud = Cloud(pools, [BIG], limits=limits)
    for name in "pq":
        cloud.submit(waiter(name, gpu=8))
        await cloud.run(20)
    assert len(cloud.nodes) == nodes
    said = cloud.world.view.growth.sentences("uid-q")
    assert ["limit the pool by CPU" in each for each in said] == [True] * (2 - nodes)


async def test_a_gang_counts_on_nodes_whose_cards_are_larger_than_stated(pools):
    cloud = Cloud(pools, [BIG | {"cpu": "63", "gpus": [CARD | {"memory_mib": 1600}] * 8}])
    cloud.wait(*(waiter(f"p{n}", mem=400, cpu=40, gang="g", size=3) for n in range(3)))
    await cloud.run(2)
    cloud.booting["big-3"] = 100, cloud.booting["big-3"][1]
    await cloud.run(20)
    assert (len(cloud.bought), len(cloud.nodes), told(cloud)) == (3, 3, [])
