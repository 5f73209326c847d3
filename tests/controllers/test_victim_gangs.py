"""A gang as a victim: its members without GPUs, and an eviction that is cut short."""

import pytest

from consumers.controllers.pdbs import read_budgets
from consumers.placement.drain import leaving, tenants_of
from pipeline.cordon import EMPTY_PREFIX
from tests.support.manifests import waiter
from tests.support.quotas import Teams, elastic, member
from tests.support.reclaiming import ReclaimingRig, owned

GANG = {"gang": "g", "size": 3}
ON_CPU = {"spec": {"nodeName": "cpu"}}


def with_head(make=owned, **head):
    """Two workers, on the nodes a and b, and their head."""
    rig = ReclaimingRig()
    rig.world.offer(make("head", **GANG, **ON_CPU, **head))
    workers = [owned(f"w{n}", owner="job", gpu=1, **GANG) for n in range(2)]
    for node in "ab":
        rig.node(node, [16000])
    for worker in workers:
        rig.filter(worker)
    rig.place_gang(workers)
    return rig


def drain(rig, text="drain"):
    rig.edit("a", annotations={EMPTY_PREFIX + "a-0": text})


@pytest.mark.parametrize(("priority", "want"), [(4, ["head", "w0", "w1"]), (5, []), (9, [])])
async def test_a_gang_goes_only_if_the_preemptor_outranks_its_head_too(priority, want):
    rig = with_head(priority=priority)
    rig.filter(waiter("urgent", gpu=1, priority=5))
    await rig.run(3)
    assert sorted(rig.evicted) == want


@pytest.mark.parametrize(("allowed", "want"), [(3, ["head", "w0", "w1"]), (2, [])])
@pytest.mark.parametrize("cause", ["preemption", "drain"])
async def test_a_head_counts_against_its_gangs_budget(cause, allowed, want):
    rig = with_head(owner="job")
    rig.budgets = {"job": allowed}
    drain(rig) if cause == "drain" else rig.filter(waiter("urgent", gpu=1, priority=5))
    await rig.run(3)
    await rig.empty()
    assert sorted(rig.evicted) == want


async def test_a_head_without_a_controller_is_drained_only_by_force():
    rig = with_head(waiter)
    drain(rig)
    await rig.empty()
    assert rig.evicted == []
    charges = tenants_of(rig.view, "a", ["a-0"])
    (found,) = leaving(rig.view, charges, await read_budgets(rig), force=False)
    assert "--force" in found.obstacle
    drain(rig, "drain,force")
    await rig.empty()
    assert sorted(rig.evicted) == ["head", "w0", "w1"]


@pytest.mark.parametrize(("least", "priority", "goes"), [(16, 9, True), (0, 0, True), (0, 9, False)])  # fmt: skip
async def test_a_heads_priority_is_no_shield_against_a_guarantee(least, priority, goes):
    """Without a guarantee, `b` has no quota and only its priority."""
    rig = Teams(elastic("a", 0), elastic("b" if least else "c", 16))
    rig.node("n", [16384])
    rig.world.offer(member("a-head", priority=priority, **GANG, **ON_CPU))
    rig.submit(*(member(name, mem=8192, **GANG) for name in ("a1", "a2")))
    rig.submit(member("b1", mem=16384, priority=5))
    assert sorted(await rig.settle()) == ["a-head", "a1", "a2"] * goes
