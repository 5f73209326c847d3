"""A plan chooses the models that the live server then does."""

import random
from unittest import mock

import pytest

from consumers.api import plan
from consumers.placement.policies import make_policy
from pipeline.events import encode
from pipeline.routing import RoutingSettings
from tests.placement.test_priced import asking, teach
from tests.support.manifests import gang_labels
from tests.support.reclaiming import owned
from tests.support.site import Site, job
from tests.support.world import World, card, kube_node

# They join in another order than that of their names, in which a plan takes them.
NODES = {
    "z": [card(81559, "H100")] * 8,
    "y": [card(16384, "V100")] * 2,
    "x": [card(16384, "P100")] * 2,
    "w": [card(15360)] * 2,
    "v": [card(81920, "A100")] * 8,
    "u": [card(23028, "A10")] * 4,
}
LIMITS = [{"mem": 2000}, {"mem": 6000}, {"mem": 30000}, {"percent": 50}, {"gpu": 1}, {"gpu": 2}]


def empty_cluster():
    world = World()
    for name, cards in NODES.items():
        world.add_node(name, *cards, host={"cpu": "64", "memory": "256Gi"})
        world.idle()
    return world


async def planned(world, manifests):
    planning = plan.Planning(
        world.view, None, lambda: make_policy("priced"), world.scheduler, RoutingSettings()
    )
    nodes = [encode(kube_node(name)) for name in NODES]
    question = plan.Question(pods=list(map(encode, manifests)))
    with mock.patch.object(plan, "list_all", return_value=nodes):
        return [each.node for each in (await planning._plan(question)).pods]


def placed(world, manifests):
    return [world.schedule(each)["main"][0][0][0] for each in manifests]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("at_once", [False, True], ids=["one by one", "all at once"])
async def test_on_a_fresh_cluster_at_whatever_pace_the_pods_come(at_once, seed):
    world = empty_cluster()
    manifests = [asking(cpu=2, **each) for each in random.Random(seed).choices(LIMITS, k=18)]
    want = await planned(world, manifests)
    for each in manifests if at_once else ():
        world.offer(each)
    assert placed(world, manifests) == want


async def test_on_a_cluster_that_is_empty_again_it_knows_the_pods_that_have_ended():
    world = empty_cluster()
    assert await planned(world, [asking(gpu=1)]) == ["w"]
    teach(world, 50, gpu=1, annotations={"nvidia.com/use-gputype": "T4"})
    for uid in list(world.view.pods):
        world.view.pod_gone(uid)
    manifests = [asking(gpu=1)]
    assert await planned(world, manifests) == placed(world, manifests) != ["w"]


@pytest.mark.parametrize("running", [0, 1])
async def test_it_parts_replicas_as_the_server_does(running):
    world = World()
    for name in "wx":
        world.add_node(name, 15360)
    manifests = [owned(f"r{n}", "web", mem=2000) for n in range(2)]
    first = placed(world, manifests[:running])
    want = await planned(world, manifests[running:])
    assert first + want == first + placed(world, manifests[running:]) == ["w", "x"]


@pytest.mark.parametrize(("size", "moved"), [(4, "aabb"), (3, "a")])
async def test_without_a_node_a_gang_moves_as_a_drain_would_take_it(size, moved):
    site = Site(2 if size == 4 else 1, 2 if size == 4 else 3)
    site.submit(job("g", 4, gpu=1, labels=gang_labels("g", size)))

    async def listed(_, path, selector=""):
        if path.endswith("nodes"):
            return [encode(node.manifest()) for node in site.cluster.nodes.values()]
        pods = site.cluster.pods.values()
        return [encode(pod) for pod in pods if selector == f"spec.nodeName={pod.spec.node_name}"]

    planning = plan.Planning(
        site.view, None, lambda: make_policy("priced"), site.scheduler, RoutingSettings()
    )
    with mock.patch.object(plan, "list_all", listed):
        found = await planning._plan(plan.Question(without=["a"]))
    assert "".join(sorted(each.moved_from for each in found.pods)) == moved
    assert not any(each.node for each in found.pods)
