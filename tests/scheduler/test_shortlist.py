"""In a large cluster filter passes only the best nodes, unless the scheduler has a say."""

import pytest

from consumers.placement.policies import make_policy
from consumers.scheduler.verdicts import SCORED_NODES
from pipeline.kube.objects import Taint
from tests.support.manifests import pod
from tests.support.world import World, kube_node

NODES = 50
PREFERRED = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}
REQUIRED = {"requiredDuringSchedulingIgnoredDuringExecution": {}}


@pytest.fixture
def world():
    world = World()
    world.restart(make_policy("binpack"), shortlist_over=40)
    for number in reversed(range(NODES)):
        world.add_node(f"n{number}", 100 + 20 * number)
    return world


def test_the_shortlist_has_the_best_and_ends_in_the_same_place(world):
    assert world.filter(pod(mem=100)).passed[:3] == ["n0", "n1", "n2"]
    assert world.schedule(pod(mem=100)) == {"main": [("n0-0", 100)]}


def test_few_fits_all_pass(world):
    assert len(world.filter(pod(mem=300)).passed) == 40


SPECS = {
    "no preference": ({}, SCORED_NODES),
    "required affinity": ({"affinity": {"nodeAffinity": REQUIRED}}, SCORED_NODES),
    "preferred node affinity": ({"affinity": {"nodeAffinity": PREFERRED}}, NODES),
    "preferred anti-affinity": ({"affinity": {"podAntiAffinity": PREFERRED}}, NODES),
    "soft spread": (
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]},
        NODES,
    ),
}


@pytest.mark.parametrize(("spec", "count"), SPECS.values(), ids=list(SPECS))
def test_a_pod_with_preferences_gets_every_node(world, spec, count):
    assert len(world.filter(pod(mem=100, spec=spec)).passed) == count


def test_a_soft_taint_among_the_best_leaves_the_choice_to_the_scheduler(world):
    node = kube_node("n1")
    node.spec.taints = (Taint("draining", "", "PreferNoSchedule"),)
    world.view.node_seen(node)
    assert len(world.filter(pod(mem=100)).passed) == NODES
    world.view.node_seen(kube_node("n1"))
    assert len(world.filter(pod(mem=100)).passed) == SCORED_NODES
