"""Nodes on which NVIDIA's plugin stays and the kubelet picks the cards."""

import pytest

from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import H100
from pipeline.events import (
    CardUsage,
    ContainerDevices,
    PodDevices,
    PodResourcesSnapshot,
    PodUsage,
    UsageSnapshot,
)
from pipeline.mig import MigInstance
from pipeline.topics import Topic
from tests.support.manifests import container, pod
from tests.support.world import EPOCH_MS, World, card

A100_ONLY = {"nvidia.com/gpu.model": "A100"}
STARTED = {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}


def world_of(*cards):
    world = World()
    world.add_node("a", *cards, mode="observe")
    return world


def kubelet_lists(world, **given):
    world.agents["a"].given = {name: (f"a-{index}",) for name, index in given.items()}
    world.tick(world.agents["a"].pod_resources())


def test_a_pod_counts_once_before_and_after_the_kubelet_lists_it():
    world = world_of(100, 100, 100)
    assert world.schedule(pod("x", gpu=1)) == 1
    assert world.schedule(pod("all", gpu=3)) == {Refusal.NO_WHOLE_CARD}
    kubelet_lists(world, x=2)
    assert [state.pods for state in world.view.node("a").cards] == [(), (), ("default/x",)]
    assert world.schedule(pod("y", gpu=2)) == 2
    assert world.schedule(pod("z", gpu=1)) == {Refusal.NO_WHOLE_CARD}


def test_another_schedulers_pod_counts_too():
    world = world_of(100)
    world.offer(pod("theirs", gpu=1, spec={"nodeName": "a"}))
    assert world.schedule(pod(gpu=1)) == {Refusal.NO_WHOLE_CARD}


def test_a_card_is_free_only_when_the_kubelet_agrees():
    world = world_of(100)
    world.schedule(pod("x", gpu=1))
    kubelet_lists(world, x=0)
    world.view.pod_gone("uid-x")
    assert world.schedule(pod("y", gpu=1)) == {Refusal.NO_WHOLE_CARD}
    kubelet_lists(world)
    assert world.due() == ["y"]


def test_an_init_container_that_the_kubelet_never_lists_stays_counted():
    world = world_of(100, 100)
    assert world.schedule(pod("x", init=[container("init", gpu=2)], gpu=1)) == 2
    kubelet_lists(world, x=0)
    assert world.schedule(pod("y", gpu=1)) == {Refusal.NO_WHOLE_CARD}


def test_a_model_is_promised_only_if_the_kubelet_cannot_pick_another():
    world = world_of(card(100, "T4"), card(100, "A100"))
    world.schedule(pod("x", gpu=1))
    assert world.schedule(pod(gpu=1, annotations=A100_ONLY)) == {Refusal.NO_WHOLE_CARD}
    kubelet_lists(world, x=0)
    assert world.schedule(pod(gpu=1, annotations=A100_ONLY)) == {Refusal.KUBELET_PICKS}
    assert world.due() == []
    world.update("x", status=STARTED)
    assert world.due() == ["p"]
    world.update("x", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    assert world.schedule(pod(gpu=1, annotations=A100_ONLY)) == {Refusal.KUBELET_PICKS}


def test_a_failed_card_that_the_kubelet_still_offers_closes_the_node():
    assert world_of(card(100, fault="Xid 79"), 100).schedule(pod(gpu=1)) == {Refusal.KUBELET_PICKS}


@pytest.mark.parametrize("limits", [{"gpu": 1, "mem": 10}, {"gpushare": 1}, {"percent": 100}])
def test_shares_are_refused(limits):
    assert world_of(100_000).schedule(pod(**limits)) == {Refusal.WHOLE_ONLY}


INSTANCES = tuple(MigInstance(profile="1g.10gb", start=n, uuid=f"MIG-{n}") for n in range(3))
SLICED = card(81559, "H100", mig=True, mig_profiles=H100, mig_instances=INSTANCES)
UNITS = {
    "time-slicing": ([1000], ["a-0::0", "a-0::1", "a-0::2"]),
    "time-slicing of one card of two": ([1000, 1000], ["a-0::0", "a-0::1", "a-1"]),
    "the single MIG strategy": ([SLICED], ["MIG-0", "MIG-1", "MIG-2"]),
    "time-sliced instances": ([SLICED], ["MIG-0::0", "MIG-0::1", "MIG-1::0"]),
    "GKE": ([1000, 1000, 1000], ["nvidia0", "nvidia1", "nvidia2"]),
    "GKE's time-sharing": ([1000], ["nvidia0/vgpu0", "nvidia0/vgpu1", "nvidia0/vgpu2"]),
}


def offering(cards, ids):
    world = world_of(*cards)
    world.agents["a"].offered = ids
    kubelet_lists(world)
    return world


def measure(world, uuid):
    used = CardUsage(uuid=uuid, memory_used_mib=500, pods=(PodUsage(uid="uid-x", memory_mib=500),))
    world.tick(world.agents["a"].record(Topic.USAGE, UsageSnapshot, EPOCH_MS, cards=(used,)))


@pytest.mark.parametrize(("cards", "ids"), UNITS.values(), ids=list(UNITS))
def test_other_devices_are_counted_as_the_kubelet_counts_them(cards, ids):
    world = offering(cards, ids)
    assert world.schedule(pod("x", gpu=1)) == 1
    assert world.schedule(pod("all", gpu=3)) == {Refusal.NO_WHOLE_CARD}
    world.agents["a"].given = {"x": (ids[0],)}
    world.tick(world.agents["a"].pod_resources())
    measure(world, "a-0")
    assert world.view.node("a").cards[0].drift == ()
    world.offer(pod("theirs", gpu=1, spec={"nodeName": "a"}))
    assert world.schedule(pod("y", gpu=1)) == 1
    assert world.schedule(pod("z", gpu=1)) == {Refusal.NO_WHOLE_CARD}
    world.view.pod_gone("uid-y")
    assert world.due() == ["z"]
    assert world.schedule(pod("share", gpu=1, mem=10)) == {Refusal.WHOLE_ONLY}


def test_nodes_that_differ_only_in_free_units_are_told_apart():
    world = offering([100], ["a-0::0"])
    world.add_node("b", 100, mode="observe").offered = ["b-0::0", "b-0::1"]
    world.tick(world.agents["b"].pod_resources())
    assert world.filter(pod(gpu=2)).passed == ["b"]


def test_a_model_holds_on_time_slices_too():
    cards = [card(100, "T4"), card(100, "A100")]
    wanted = pod(gpu=1, annotations=A100_ONLY)
    assert offering(cards, ["a-0::0"]).schedule(wanted) == {Refusal.MODEL}
    assert offering(cards, ["a-1::0"]).schedule(wanted) == 1
    assert offering(cards, ["nvidia0", "nvidia1"]).schedule(wanted) == {Refusal.KUBELET_PICKS}


def test_hamis_devices_take_no_pod_of_ours():
    assert offering([100], ["a-0-0", "a-0-1"]).schedule(pod(gpu=1)) == {Refusal.NO_WHOLE_CARD}


def test_a_pod_on_an_instance_of_the_mixed_strategy_takes_no_whole_card():
    world, resource = world_of(100, SLICED), "nvidia.com/mig-1g.10gb"
    world.offer(pod("x", spec={"nodeName": "a"}, **{resource: 1}))
    devices = ContainerDevices(name="main", resource=resource, device_ids=("MIG-0",))
    pods = (PodDevices(namespace="default", name="x", containers=(devices,)),)
    listing = {"pods": pods, "allocatable": ("a-0",)}
    world.tick(
        world.agents["a"].record(Topic.POD_RESOURCES, PodResourcesSnapshot, EPOCH_MS, **listing)
    )
    measure(world, "a-1")
    assert world.view.node("a").cards[1].drift == ()
    assert world.schedule(pod(gpu=1)) == 1
