"""binpack and spread, for the service and through HAMi's annotations; and pods without GPUs."""

import pytest

from tests.support.manifests import container, pod
from tests.support.world import World

NODE, CARD = "hami.io/node-scheduler-policy", "hami.io/gpu-scheduler-policy"
CASES = {
    "binpack": ("binpack", {}, "a-0"),
    "spread": ("spread", {}, "b-1"),
    "spread nodes, pack cards": ("binpack", {NODE: "spread"}, "b-0"),
    "pack nodes, spread cards": ("spread", {NODE: "binpack"}, "a-1"),
    "both, over the default": ("priced", {NODE: " Spread", CARD: "spread"}, "b-1"),
    "the first known in a chain": ("spread", {CARD: "numa, binpack,spread"}, "b-0"),
    "none known": ("binpack", {NODE: "", CARD: "topology-aware"}, "a-0"),
}


@pytest.mark.parametrize(("policy", "annotations", "want"), CASES.values(), ids=list(CASES))
def test_node_and_card(policy, annotations, want):
    world = World(policy=policy)
    for name, used in {"a": 60, "b": 20}.items():
        world.add_node(name, 100, 100)
        world.offer(pod(name, mem=used))
        world.bind(name, name)
    assert world.schedule(pod(mem=10, annotations=annotations)) == {"main": [(want, 10)]}


def test_a_pod_without_gpus_is_expected_on_one_node_at_a_time():
    world = World()
    for name in "ab":
        world.add_node(name, 100, host={"cpu": "4"})
    world.offer(pod("plain", container() | {"resources": {"requests": {"cpu": "1"}}}))

    def free_after(names):
        world.scheduler.plain_pods.prioritize("uid-plain", names)
        return [world.view.node(name).host_free.cpu_milli for name in "ab"]

    assert free_after(["a", "b"]) == [3000, 4000]
    assert free_after(["b"]) == [4000, 3000]
    assert world.scheduler.plain_pods.prioritize("uid-plain", ["a", "no-gpus"]) == {
        "no-gpus": 10,
        "a": 5,
    }
    assert world.scheduler.plain_pods.prioritize("uid-unknown", ["a"]) == {}
