"""Gangs in racks: in placement, in holds, in preemption, in plans and in what `why` says."""

import pytest

from consumers.explain.planner import Candidate, Planner
from consumers.explain.queue import QueueReport
from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from tests.support.gangs import commit, gather, members
from tests.support.manifests import waiter
from tests.support.preempting import Rig
from tests.support.world import World, kube_node

REQUIRED = {"kueue.x-k8s.io/podset-required-topology": "rack"}
PREFERRED = {"kueue.x-k8s.io/podset-preferred-topology": "rack"}
KAI = {"kai.scheduler/topology-required-placement": "rack"}


def racks(*busy, world=None):
    """Rack a has four nodes of one card, b three and c two. Node x is in none."""
    world = world or World()
    for name in ["a1", "a2", "a3", "a4", "b1", "b2", "b3", "c1", "c2", "x"]:
        world.add_node(name, 100)
        node = kube_node(name)
        node.metadata.labels = {} if name == "x" else {"rack": name[0]}
        world.view.node_seen(node)
        if name in busy:
            world.offer(waiter(f"on-{name}", gpu=1))
            world.bind(f"on-{name}", name)
    return world


CASES = {
    "the tightest rack that has the room": (REQUIRED, 3, (), {"b"}),
    "by KAI's annotation": (KAI, 2, (), {"c"}),
    "tightest by what is free": (REQUIRED, 2, ("a1", "a2", "c1"), {"a"}),
    "none, though the cluster has the room": (REQUIRED, 4, ("a1",), None),
    "a preference is kept where it can be": (PREFERRED, 4, (), {"a"}),
    "and otherwise given up": (PREFERRED, 5, ("a1", "a2", "a3", "a4", "x"), {"b", "c"}),
}


@pytest.mark.parametrize(("notes", "size", "busy", "want"), CASES.values(), ids=list(CASES))
def test_where_a_gang_goes_and_that_a_plan_agrees(notes, size, busy, want):
    world, gang = racks(*busy), members("g", size, annotations=notes, gpu=1)
    traits = {name: world.view.kube_node(name).traits for name in world.agents}
    candidates = [Candidate(world.offer(manifest)) for manifest in gang]
    plan = Planner(ClusterSnapshot.of(world.view), traits, Binpack()).plan(candidates, [])
    assert ({pod.node[0] for pod in plan.pods if pod.node} or None) == want
    waits = Refusal.GANG_ROOM in gather(world, gang)[-1]
    assert (None if waits else {node[0] for node in commit(world, gang)}) == want


def test_a_replacement_and_a_member_that_is_planned_again_stay_in_the_rack():
    world, gang = racks("a1", "a2", "a3", "c1"), members("g", 2, annotations=REQUIRED, gpu=1)
    gather(world, gang)
    assert world.filter(gang[0], ["a4", "b3"]).passed == ["b3"]
    commit(world, gang)
    world.end("g0")
    spare = waiter("g2", gang="g", size=2, annotations=REQUIRED, gpu=1)
    assert world.filter(spare, ["a4", "x"]).passed == []
    assert world.bind("g2", "a4") == Refusal.DOMAIN
    assert world.schedule(spare)["main"][0][0][0] == "b"


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("rack", "4 member(s) have to share one rack, and the nearest, rack=b, has room for 3"),
        ("rak", "no GPU node that it could use has the label rak"),
    ],
)
def test_why_names_the_nearest_rack(key, words):
    world = racks("a1", "a2")
    gather(world, members("g", 4, annotations=dict.fromkeys(REQUIRED, key), gpu=1))
    report = QueueReport(world.view, world.scheduler, world.now)
    assert report.turn(world.view.pods["uid-g0"], list(report.items())).domain == words


def test_room_is_held_in_the_one_rack_that_could_ever_do():
    world = racks("a1", "a2")
    gather(world, members("g", 4, priority=5, annotations=REQUIRED, gpu=1))
    assert world.filter(waiter("small", gpu=1)).passed == ["b1", "b2", "b3", "c1", "c2", "x"]


async def test_victims_are_taken_within_one_rack():
    rig = Rig()
    racks("a1", "a2", "a3", "b1", "c1", world=rig.world)
    gather(rig.world, members("g", 3, priority=5, annotations=REQUIRED, gpu=1))
    await rig.run(3)
    assert rig.evicted == ["on-b1"]
    rig.world.end("on-b1")
    assert sorted(rig.world.due()) == ["g0", "g1", "g2"]
    assert {charge.node[0] for charge in rig.world.view.ledger.tentative.values()} == {"b"}
