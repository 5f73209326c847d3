"""The cause that `why` puts first, and the remedy that goes with it."""

import msgspec
import pytest

from consumers.explain.outside import outside
from pipeline.kube.objects import Node, Taint
from tests.explain.test_diagnosis import diagnose, node_with, steps
from tests.inputs.test_workloads import required, term
from tests.support.manifests import pod
from tests.support.world import World, card, kube_node

TAINTED = {"taints": [{"key": "repair", "effect": "NoSchedule"}]}
NODES = {
    "a": ({"pool": "serving", "zone": "east"}, {}),
    "b": ({"pool": "training", "zone": "west"}, TAINTED),
    "c": ({"pool": "batch"}, {}),
    "web": ({"pool": "web"}, {}),
}
H100 = "NVIDIA H100 80GB HBM3"


def explained(**options):
    world = World()
    for name, each in {"a": card(100, H100), "b": card(900, "A10"), "c": card(100, "A10")}.items():
        world.add_node(name, each)
    traits = {
        name: msgspec.convert({"metadata": {"name": name, "labels": labels}, "spec": spec}, Node)
        for name, (labels, spec) in NODES.items()
    }
    return diagnose(world, pod(**{"mem": 10} | options), traits=traits)


def selecting(**labels):
    return {"spec": {"nodeSelector": labels}}


# fmt: off
CASES = {
    "pinned to a tainted node": (selecting(pool="training"), "on b, the nearest node that its selector allows: node has an untolerated taint (tainted repair:NoSchedule)", "tolerate the taint repair:NoSchedule"),
    "a taint before cards that could never do": ({"mem": 800}, "on b, the nearest node: node has an untolerated taint", "tolerate the taint repair:NoSchedule"),
    "a misspelt value": (selecting(pool="servng"), "no node matches pool=servng in its selector; the nearest is pool=serving, on a", "change pool=servng to pool=serving"),
    "a misspelt key": (selecting(pol="batch"), "the nearest is pool=batch, on c", "change pol=batch to pool=batch"),
    "a label like no other": (selecting(disk="ssd"), "no node matches disk=ssd in its selector", "drop disk=ssd"),
    "labels that no node has together": (selecting(pool="batch", zone="east"), "together with the rest", "change pool=batch to pool=serving"),
    "affinity": ({"spec": required(term("zone", "In", "eastt", "north"))}, "no node matches zone In eastt,north", "change zone In eastt,north to zone=east"),
    "only nodes without GPUs": (selecting(pool="web"), "allows only nodes with no GPU agent: web", "change pool=web to pool="),
    "a misspelt model": ({"annotations": {"nvidia.com/gpu.model": "H100 80G HBM3"}}, "the nearest is 'H100 80GB HBM3'", "write the model as 'H100 80GB HBM3'"),
    "a model like no other": ({"annotations": {"nvidia.com/use-gputype": "Radeon"}}, "they have A10, H100 80GB HBM3", "drop its model"),
}
# fmt: on


def test_a_huge_selector_is_not_compared_with_every_label():
    zones = term("zone", "In", *(f"east{number}" for number in range(100)))
    found = explained(spec=required(zones))
    assert (found.cause, found.remedies) == ("its node affinity matches no node", [])


@pytest.mark.parametrize(("options", "cause", "remedy"), CASES.values(), ids=list(CASES))
def test_the_cause_and_the_first_remedy(options, cause, remedy):
    found = explained(**options)
    assert cause in found.cause
    assert steps(found)[0][0].startswith(remedy)


@pytest.mark.parametrize("written", [H100, "H100 80GB HBM3"])
def test_a_model_is_accepted_as_tables_print_it(written):
    assert explained(annotations={"nvidia.com/gpu.model": written}).fits_on == ["a"]


MESSAGES = {
    "1 node(s) didn't find available persistent volumes to bind": "volume",
    "1 node(s) exceed max volume count": "volume",
    "pod has unbound immediate PersistentVolumeClaims": "volume",
    "1 node(s) didn't have free ports for the requested pod ports": None,
    "1 Insufficient memory, 1 not enough free GPU memory": None,
}


@pytest.mark.parametrize(("message", "kind"), MESSAGES.items())
def test_what_only_the_scheduler_sees(message, kind):
    found = outside(f"0/2 nodes are available: {message}")
    assert (found and found.step.kind) == kind


@pytest.mark.parametrize(
    ("condition", "ready", "step"),
    [
        ("unreachable", False, "make node a ready"),
        ("not-ready", False, "make node a ready"),
        ("disk-pressure", True, "end the disk-pressure of node a"),
    ],
)
def test_a_taint_that_stands_for_a_nodes_trouble_is_not_to_be_tolerated(condition, ready, step):
    world, node, key = (
        node_with([100]),
        kube_node("a", ready=ready),
        f"node.kubernetes.io/{condition}",
    )
    node.spec.taints = (Taint(key, "", "NoSchedule"), Taint(key, "", "NoExecute"))
    world.view.node_seen(node)
    found = diagnose(world, pod(mem=10), traits={"a": node})
    assert f"tainted {key}:NoSchedule" in found.cause
    assert steps(found) == [[step]]


@pytest.mark.parametrize(
    "taint",
    [
        Taint("ToBeDeletedByClusterAutoscaler", "1790000000", "NoSchedule"),
        Taint("karpenter.sh/disrupted", "", "NoSchedule"),
        Taint("karpenter.sh/disruption", "disrupting", "NoSchedule"),
        Taint("cloud.google.com/impending-node-termination", "", "NoSchedule"),
        Taint("aws-node-termination-handler/spot-itn", "x", "NoSchedule"),
    ],
    ids=lambda taint: taint.key,
)
def test_no_remedy_leads_to_a_node_that_is_being_removed(taint):
    world, going = node_with([100], {"mem": 100}), kube_node("b")
    world.add_node("b", 100)
    going.spec.taints, going.spec.unschedulable = (taint,), True
    found = diagnose(world, pod("x", mem=100), traits={"a": kube_node("a"), "b": going})
    assert steps(found) == [["remove default/t0"]]


@pytest.mark.parametrize("words", ["cannot fit resource", "cannot allocate all claims"])
def test_a_device_class_is_blamed_only_if_no_node_was_offered_to_us(words):
    found = outside(f"0/2 nodes are available: 2 {words}.")
    assert "extendedResourceName" in found.cause + found.step.text
    assert outside(f"0/2 nodes are available: 1 {words}, 1 the gang lacks members.") is None
