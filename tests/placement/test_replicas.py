"""A workload's replicas are not all on one card while another could take one."""

import pytest

from gpubus.inputs.mig_tables import mig_table
from tests.placement.test_links import got
from tests.placement.test_right_card import H100, T4, cluster
from tests.support.reclaiming import owned

MIG = H100 | {"mig": True, "mig_profiles": mig_table("H100")}
STOPPING = {"deletionTimestamp": "2027-01-01T00:00:00Z"}
CLUSTERS = {
    "one node": {"a": [T4] * 2},
    "two nodes": {"a": [T4], "b": [T4]},
    "the other card is dearer": {"a": [T4], "b": [H100] * 8},
}


def replica(name, owner="web", **options):
    return owned(name, owner, **({"percent": 20} | options))


def cards(world, count, **options):
    return [got(world, replica(f"r{n}", **options))[0] for n in range(count)]


@pytest.mark.parametrize("kind", ["ReplicaSet", "StatefulSet"])
@pytest.mark.parametrize("policy", ["priced", "binpack"])
@pytest.mark.parametrize("nodes", CLUSTERS.values(), ids=list(CLUSTERS))
def test_the_second_replica_takes_another_card(nodes, policy, kind):
    assert len(set(cards(cluster(policy, **nodes), 2, kind=kind))) == 2


def test_so_it_does_with_instances():
    world = cluster(a=[MIG] * 2)
    asks = {"nvidia.com/mig-1g.10gb": 1}
    assert {got(world, owned(name, "web", **asks))[0] for name in "xy"} == {"a-0", "a-1"}


def test_further_replicas_are_packed():
    assert len(set(cards(cluster(a=[T4] * 8), 6))) == 2


def test_a_used_card_is_better_than_an_empty_one_beside_the_first_replica():
    world = cluster(a=[T4] * 2)
    first = got(world, replica("r0"))
    world.add_node("b", T4)
    world.offer(replica("other", "db"))
    world.bind("other", "b")
    assert (first, got(world, replica("r1"))) == (["a-0"], ["b-0"])


def test_they_share_the_only_card_that_has_room():
    world = cluster(a=[T4], b=[T4])
    got(world, owned("whole", gpu=1))
    assert len(set(cards(world, 2))) == 1


PACKED = {
    "a Job's pods": {"kind": "Job"},
    "pods that ask for it": {"annotations": {"hami.io/gpu-scheduler-policy": "binpack"}},
}


@pytest.mark.parametrize("options", PACKED.values(), ids=list(PACKED))
def test_some_pods_are_packed_from_the_start(options):
    assert len(set(cards(cluster(a=[T4] * 2), 2, **options))) == 1


def test_so_are_those_of_different_workloads():
    world = cluster(a=[T4] * 2)
    assert got(world, replica("x", "web")) == got(world, replica("y", "db"))


def test_a_replica_that_is_stopping_or_gone_does_not_count():
    world = cluster("binpack", a=[T4] * 3)
    first, second = cards(world, 2)
    got(world, replica("filler", "db", annotations={"nvidia.com/use-gpuuuid": first}))
    world.update("r1", metadata=STOPPING)
    assert got(world, replica("r2")) == [second]
    world.end("r1", "r2")
    assert got(world, replica("r3")) != [first]


SOFT_SPREAD = {"topologySpreadConstraints": [{"topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}]}  # fmt: skip


@pytest.mark.parametrize("spec", [{}, SOFT_SPREAD], ids=["plain", "with a preference"])
def test_the_scheduler_is_not_offered_the_crowded_node_and_a_hold_counts(spec):
    world = cluster(a=[T4], b=[T4], c=[T4])
    assert world.filter(replica("r0"), ["b"]).passed == ["b"]
    assert world.filter(replica("r1", spec=spec)).passed == ["a", "c"]


def test_replicas_that_waited_are_parted_too():
    world = cluster(a=[T4], b=[T4])
    for name in "xy":
        got(world, owned(name, gpu=1))
    for name in ("r0", "r1"):
        assert world.filter(replica(name)).passed == []
    world.end("x", "y")
    assert world.due() == ["r0", "r1"]
    assert {charge.node for charge in world.view.ledger.tentative.values()} == {"a", "b"}
