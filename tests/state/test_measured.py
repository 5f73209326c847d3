"""Free means really free."""

import pytest

from consumers.controllers.findings import findings
from consumers.state.refusals import Refusal
from tests.support.manifests import pod
from tests.support.usage import sample
from tests.support.world import SEEING, World


def card_state(world, index=0):
    state = world.view.node("a").cards[index]
    return state.free_mib, [
        (drift.kind, drift.pod_uid, drift.measured_mib) for drift in state.drift
    ]


@pytest.fixture
def world():
    world = World()
    world.add_node("a", 16384)
    world.schedule(pod("x", mem=4096))
    return world


# What is measured beside a booking of 4096 on 16384, and then what is free and what drifts.
SAMPLES = {
    "an idle pod keeps its booking": ({"x": 100}, 12288, []),
    "a pod at its share": ({"x": 4096}, 12288, []),
    "a pod over its share": ({"x": 5000}, 11384, [("over-share", "uid-x", 5000)]),
    "a foreign process hides in no idle share": ({"foreign": 2000}, 10288, [("unbooked", None, 2000)]),
    "a pod with no booking": ({"stray": 300}, 11988, [("unbooked", "uid-stray", 300)]),
    "memory of no process": ({"x": 100, "more": 700}, 11588, [("unbooked", None, 700)]),
    "the driver's bookkeeping": ({"x": 100, "more": 14}, 12288, []),
    "the MPS server": ({"x": 4096, "mps": 66}, 12288, []),
    "unattributed, within the bookings": ({"more": 4000, "attributed": False}, 12288, []),
    "unattributed, beyond them": ({"more": 6000, "attributed": False}, 10384, [("unbooked", None, 1904)]),
}  # fmt: skip


@pytest.mark.parametrize(("measured", "free", "drift"), SAMPLES.values(), ids=list(SAMPLES))
def test_samples(world, measured, free, drift):
    sample(world, **measured)
    assert card_state(world) == (free, drift)


def test_an_outside_process_is_not_sold_and_its_end_wakes_the_waiter():
    world = World()
    world.add_node("a", 16384)
    sample(world, foreign=8192)
    assert world.schedule(pod(mem=12288)) == {Refusal.UNBOOKED_USE}
    assert world.schedule(pod("whole", gpu=1)) == {Refusal.UNBOOKED_USE}
    assert world.due() == []
    sample(world, more=3)
    assert world.due() == ["p"]


def test_a_stopped_pods_sample_is_left_out_but_the_second_after_it_is_a_leak(world):
    sample(world, x=9000)
    world.view.pod_gone("uid-x")
    assert card_state(world) == (16384, [])
    sample(world, x=9000)
    sample(world, x=9000)
    assert card_state(world) == (7384, [("unbooked", "uid-x", 9000)])
    (finding,) = findings(world.view)
    assert (finding.pod, "pod uid-x, which has ended" in finding.message) == (None, True)


@pytest.mark.parametrize("attributed", [True, False])
@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("backlog", [0, 3])
def test_a_sample_that_is_on_its_way_when_a_pod_ends_accuses_nobody(
    world, attributed, earlier, backlog
):
    for _ in range(earlier):
        sample(world, x=4000, attributed=attributed)
    world.view.pod_gone("uid-x")
    for current in [*[frozenset()] * backlog, SEEING]:
        sample(world, x=4000, attributed=attributed, current=current)
        assert (card_state(world), list(findings(world.view))) == ((16384, []), [])


def test_a_sample_and_the_kubelets_list_may_come_in_either_order():
    world = World()
    agent = world.add_node("a", 16384, mode="observe")
    world.schedule(pod("x", gpu=1))
    sample(world, x=16000)
    for given in ({}, {"x": ("a-0",)}, {}):
        agent.given = given
        world.tick(agent.pod_resources())
        assert list(findings(world.view)) == []
    sample(world, stray=100)
    assert [finding.subject.pod_uid for finding in findings(world.view)] == ["uid-stray"]


def test_a_stopped_pod_excuses_only_its_own_part_of_unattributed_memory(world):
    sample(world, more=10000, attributed=False)
    world.view.pod_gone("uid-x")
    assert card_state(world)[0] == 16384 - (10000 - 4096)


def test_a_pod_on_another_card_is_charged_on_both():
    world = World()
    world.add_node("a", 16384, 16384)
    assert world.schedule(pod("x", mem=4096)) == {"main": [("a-0", 4096)]}
    sample(world, index=1, x=1000)
    assert [card_state(world, i) for i in (0, 1)] == [
        (12288, []),
        (15384, [("wrong-card", "uid-x", 1000)]),
    ]


def test_on_an_observed_node_a_pods_own_card_is_no_drift_and_a_used_one_is_not_offered():
    world = World()
    agent = world.add_node("a", 16384, 16384, 16384, mode="observe")
    world.schedule(pod("x", gpu=1))
    agent.given = {"x": ("a-0",)}
    world.tick(agent.pod_resources())
    sample(world, x=16000)
    assert card_state(world) == (0, [])
    sample(world, index=1, foreign=500)
    assert world.schedule(pod(gpu=1)) == {Refusal.KUBELET_PICKS}


def test_a_sample_in_line_with_the_bookings_spoils_no_cache(world):
    before = world.view.node("a")
    sample(world, x=1234)
    assert world.view.node("a") is before
