"""Failures that operators of other GPU-sharing systems have met, each with its right result.

tests/e2e/test_field_cases.py runs those that depend on the scheduler or the API server.
"""

import pytest

from consumers.state.refusals import Refusal
from tests.support.manifests import container, pod
from tests.support.world import World, card


def world_of(*cards):
    world = World()
    world.add_node("a", *cards)
    return world


def test_three_pods_pass_filter_before_any_binds_and_two_bind():
    world = world_of(24576)
    world.add_node("b", 24576)  # With two nodes left, filter holds nothing.
    for name in "xyz":
        assert world.filter(pod(name, mem=12288)).passed == ["a", "b"]
    results = [world.bind(name, "a") for name in "xyz"]
    assert [isinstance(result, str) for result in results] == [False, False, True]
    assert (results[2], world.charged("a")) == (Refusal.MEMORY, [24576])


def test_the_drivers_reserve_is_not_for_sale():
    world = world_of(card(15360, reserved_mib=450))
    assert world.schedule(pod("x", mem=7680)) == {"main": [("a-0", 7680)]}
    assert world.schedule(pod("y", mem=7680)) == {Refusal.MEMORY}
    assert world.schedule(pod("z", mem=7230)) == {"main": [("a-0", 7230)]}


def test_init_containers_are_charged_at_their_peak():
    world = world_of(16384)
    placed = world.schedule(pod(init=[container(f"i{n}", mem=10240) for n in range(3)], mem=4096))
    assert placed == {f"i{n}": [("a-0", 10240)] for n in range(3)} | {"main": [("a-0", 4096)]}
    assert world.charged("a") == [10240]


def test_a_sidecar_is_charged_for_the_pods_life():
    manifest = pod(init=[container("side", mem=4096, sidecar=True)], mem=4096)
    assert world_of(6144).schedule(manifest) == {Refusal.TOGETHER}
    world = world_of(16384)
    world.schedule(manifest)
    assert world.charged("a") == [8192]


@pytest.mark.parametrize(("order", "peak"), [(1, 12000), (-1, 10000)], ids=["before", "after"])
def test_a_sidecar_meets_only_the_init_containers_after_it(order, peak):
    world = world_of(16384)
    init = [container("side", mem=2000, sidecar=True), container("init", mem=10000)][::order]
    world.schedule(pod(init=init, mem=1000))
    assert world.charged("a") == [peak]


def test_containers_get_different_cards_or_the_pod_books_nothing():
    manifest = pod("p", container("big", mem=10240), container("small", mem=1024))
    placed = world_of(10240, 10240).schedule(manifest)
    assert placed == {"big": [("a-0", 10240)], "small": [("a-1", 1024)]}
    world = world_of(10240)
    assert (world.schedule(manifest), world.charged("a")) == ({Refusal.TOGETHER}, [0])


def test_only_the_container_that_asks_gets_a_card():
    containers = [container(f"c{n}", **({"mem": 1000} if n == 1 else {})) for n in range(5)]
    assert world_of(16384).schedule(pod("p", *containers)) == {"c1": [("a-0", 1000)]}


@pytest.mark.parametrize(("sizes", "larger"), [((12288, 16384), "a-1"), ((16384, 12288), "a-0")])
def test_mixed_cards_keep_their_own_sizes(sizes, larger):
    world = world_of(*sizes)
    assert world.schedule(pod(mem=14336)) == {"main": [(larger, 14336)]}
    assert sum(state.usable_mib for state in world.view.node("a").cards) == 28672


def test_the_next_list_frees_a_pod_whose_deletion_was_missed():
    world = world_of(*[16384] * 8)
    world.schedule(pod("x", gpu=8))
    assert world.schedule(pod("y", gpu=8)) == {Refusal.NO_WHOLE_CARD}
    world.view.pods_listed({"uid-y"}, started_at=1)
    assert (world.charged("a"), world.due()) == ([0] * 8, ["y"])


def test_a_terminating_pod_keeps_its_share():
    world = world_of(16384)
    world.schedule(pod("x", mem=12288))
    world.update("x", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    assert world.schedule(pod("y", mem=8192)) == {Refusal.MEMORY}
    world.view.pod_gone("uid-x")
    assert world.due() == ["y"]


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_pod_that_ends_just_after_the_schedulers_retry_wakes_the_waiter(phase):
    world = world_of(16384)
    world.schedule(pod("x", gpu=1))
    assert world.schedule(pod("y", mem=1)) == {Refusal.MEMORY}
    assert world.schedule(pod("huge", mem=99999)) == {Refusal.TOO_SMALL}
    assert world.due() == []
    world.update("x", status={"phase": phase})
    assert world.due() == ["y"]
