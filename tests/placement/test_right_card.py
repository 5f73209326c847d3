"""The right card from the first pod."""

import itertools

import pytest

from gpubus.inputs.mig_tables import mig_table
from tests.placement.test_links import got, on
from tests.placement.test_priced import choice, teach
from tests.support.manifests import container, pod
from tests.support.world import World, card

T4, H100 = card(15360), card(81559, "NVIDIA H100 80GB HBM3")
A100, DISPLAY = card(81920, "NVIDIA A100-SXM4-80GB"), card(4096, "NVIDIA T400")
L40S = card(46068, "NVIDIA L40S")
MODELS = {"h100": H100, "l40s": L40S, "t4": T4}
MIG = H100 | {"mig": True, "mig_profiles": mig_table("H100")}


def cluster(policy="priced", **nodes):
    world = World(policy=policy)
    for name, cards in nodes.items():
        world.add_node(name, *cards, host={"cpu": "64", "memory": "256Gi"})
    return world


@pytest.mark.parametrize("limits", [{"mem": 1000}, {"mem": 6000}, {"percent": 50}, {"gpu": 1}])
def test_the_first_pods_take_the_least_valuable_cards(limits):
    world = cluster(big=[H100] * 8, single=[H100], t4=[T4] * 8)
    assert {got(world, pod(f"p{n}", **limits))[0][:2] for n in range(8)} == {"t4"}


def test_so_they_do_within_a_node():
    assert got(cluster(a=[H100, T4]), pod(mem=4000)) == on("a", 1)


def test_a_share_that_no_small_card_holds_spares_the_empty_node():
    world = cluster(big=[H100] * 8, t4=[T4], pair=[H100] * 2)
    assert [got(world, pod(f"p{n}", mem=30000))[0] for n in range(4)] == on("pair", 0, 0, 1, 1)


def test_the_first_pod_leaves_no_free_card_without_cpu():
    world = cluster(b=[T4] * 4)
    world.add_node("a", *[T4] * 2, host={"cpu": "8", "memory": "256Gi"})
    assert [choice(world, gpu=1, cpu=cpu) for cpu in (4, 8)] == ["a", "b"]


def test_shares_in_mib_stay_on_small_cards_until_a_long_mix_wants_no_large_one():
    world = cluster(big=[H100] * 8, t4=[T4] * 8)
    teach(world, 200, mem=4000)
    assert choice(world, mem=4000) == "t4"
    teach(world, 900, mem=4000)
    assert choice(world, mem=4000) == "big"


def test_they_leave_small_cards_to_pods_that_want_nothing_else():
    world = cluster(big=[H100] * 8, l40s=[L40S] * 8, t4=[T4] * 8)
    teach(world, 3, mem=4000, annotations={"nvidia.com/use-gputype": "T4"})
    assert choice(world, mem=4000) == "l40s"


def young(named, count, limits):
    """A cluster on which this many pods have named each of these models."""
    world = cluster(**{f"{name}{n}": [model] * 8 for name, model in MODELS.items() for n in range(3)})  # fmt: skip
    for name, n in itertools.product(named, range(count)):
        got(world, pod(f"{name}-{n}", annotations={"nvidia.com/use-gputype": name}, **limits))
    return world


def empty(world, model):
    return sum(not mib for n in range(3) for mib in world.charged(f"{model}{n}"))


@pytest.mark.parametrize("share", [{"mem": 6000}, {"percent": 10}, {"mem": 500, "cores": 30}], ids=str)  # fmt: skip
@pytest.mark.parametrize(("count", "limits"), [(1, {"gpu": 1}), (8, {"gpu": 2}), (8, {"mem": 9000})], ids=str)  # fmt: skip
@pytest.mark.parametrize("named", ["h100 l40s", "h100", "t4", "t4 l40s", "h100 l40s t4"])
def test_small_shares_leave_empty_h100s_alone_whatever_was_named(named, count, limits, share):
    world = young(named.split(), count, limits)
    before = empty(world, "h100")
    for n in range(8):
        got(world, pod(f"p{n}", **share))
    assert empty(world, "h100") == before


@pytest.mark.parametrize(("named", "count"), [("h100 l40s", 1), ("h100 l40s", 20), ("h100", 20)])
def test_they_go_to_the_smallest_cards_that_nobody_has_named(named, count):
    world = young(named.split(), count, {"gpu": 1})
    assert {got(world, pod(f"p{n}", mem=6000))[0][:2] for n in range(8)} == {"t4"}


def test_nor_do_they_open_one_in_mig_mode():
    world = cluster(mig=[MIG] * 2, t4=[T4] * 8)
    assert {got(world, pod(f"p{n}", mem=6000))[0][:2] for n in range(9)} == {"t4"}


def test_a_share_opens_the_h100_of_a_mixed_node_last():
    world = cluster(a=[H100, T4])
    teach(world, 3, mem=4000, annotations={"nvidia.com/use-gputype": "T4"})
    assert [got(world, pod(f"p{n}", mem=7000))[0] for n in range(3)] == on("a", 1, 1, 0)


@pytest.mark.parametrize("policy", ["priced", "binpack", "spread"])
def test_no_mig_instance_far_too_large_while_a_plain_card_has_room(policy):
    world = cluster(policy, mig=[MIG], plain=[T4])
    teach(world, 50, mem=14000)
    assert got(world, pod("x", mem=1000)) == on("plain", 0)
    world.view.node_gone("plain")
    assert got(world, pod("y", mem=1000)) == on("mig", 0)


@pytest.mark.parametrize("policy", ["priced", "binpack", "spread"])
def test_several_whole_cards_are_of_one_model_where_they_can_be(policy):
    world = cluster(policy, a=[DISPLAY, *[A100] * 4])
    assert got(world, pod(gpu=4)) == on("a", 1, 2, 3, 4)
    world = cluster(policy, a=[DISPLAY, *[A100] * 4])
    two = pod("p", container("x", gpu=2), container("y", gpu=2))
    assert "a-0" not in {uuid for own in world.schedule(two).values() for uuid, _ in own}
    world = cluster(policy, mixed=[DISPLAY, T4], big=[H100] * 2)
    assert [got(world, pod(name, gpu=2)) for name in "xy"] == [on("big", 0, 1), on("mixed", 0, 1)]
