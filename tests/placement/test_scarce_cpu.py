"""Which nodes are short of CPU follows from what the GPU pods ask."""

import msgspec
import pytest

from consumers.placement.scarce_cpu import scarcity
from pipeline.kube.objects import Node
from pipeline.kube.selectors import NodeRules
from pipeline.routing import CPU_TAINT, review
from pipeline.slices import result_of
from tests.support.manifests import waiter
from tests.support.reclaiming import ReclaimingRig


def cluster(cores_a_gpu=None):
    """Nodes of 8, 16 and 48 cores for each card."""
    rig = ReclaimingRig()
    for name, cores in (("lean", 32), ("middle", 64), ("rich", 192)):
        rig.node(name, [16000] * 4, host={"cpu": str(cores), "memory": "64Gi"})
    for n in range(4 if cores_a_gpu else 0):
        rig.put(waiter(f"p{n}", gpu=1, cpu=cores_a_gpu), "rich")
    return rig


@pytest.mark.parametrize(
    ("cores", "short"),
    [(None, {"lean", "middle"}), (2, set()), (8, {"lean"}), (16, {"lean", "middle"})],
)
async def test_the_threshold_follows_the_mix(cores, short):
    assert await result_of(scarcity(cluster(cores).view)) == (short, [])


async def test_a_node_is_starved_once_plain_pods_have_taken_a_cards_cpu():
    rig = cluster(8)
    for node in ("lean", "middle"):
        rig.world.offer(waiter(f"plain-{node}", cpu=20, spec={"nodeName": node}))
    assert (await result_of(scarcity(rig.view))).starved == ["lean"]


def test_routed_pods_tolerate_the_taint_and_keep_their_shortlist():
    rig = cluster()
    rig.nodes["lean"]["spec"]["taints"] = [msgspec.to_builtins(CPU_TAINT)]
    rig.view.node_seen(msgspec.convert(rig.nodes["lean"], Node))
    assert rig.view.shunned == set()
    rules = msgspec.convert(review(waiter("p", gpu=1)).pod["spec"], NodeRules)
    assert any(toleration.covers(CPU_TAINT) for toleration in rules.tolerations)
