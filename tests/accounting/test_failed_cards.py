"""Nobody pays for a card that needs a repair."""

import pytest

from tests.accounting.test_teams import passes
from tests.support.use import run_pod
from tests.support.world import card


@pytest.mark.parametrize("standbys", [0, 1])
@pytest.mark.parametrize(("fault", "hours"), [("Xid 79", 2.0), ("Xid 94", 5.0)])
async def test_a_pod_that_stays_pays_until_the_fault_and_from_the_repair(
    rig, leader, standbys, fault, hours
):
    for _ in range(standbys):
        await rig.boot()
    rig.run("x/hit", gpu=1)
    rig.run("y/beside", "H100", gpu=1)
    await passes(rig, 1.5)
    rig.fail(fault)
    await passes(rig, 3)
    rig.fail(None)
    await passes(rig, 0.5)
    rig.end("hit")
    await passes(rig, 0)
    assert await rig.hours(server=leader) == {"x": hours, "y": 5.0}


async def test_a_pod_of_which_nothing_was_stored_pays_for_its_time_before_the_fault(rig, leader):
    rig.run("x/hit", gpu=1)
    rig.now += 900
    rig.fail()
    rig.now += 900
    rig.end("hit")
    await leader.round()
    assert await rig.hours() == {"x": 0.25}


async def test_a_new_server_does_not_bill_it_again(rig, leader):
    rig.run("x/hit", gpu=1)
    await passes(rig, 1)
    rig.fail()
    await passes(rig, 1)
    rig.servers.clear()
    new = await rig.boot()
    rig.fail()
    await new.lead()
    await passes(rig, 2)
    assert await rig.hours(server=new) == {"x": 1.0}


async def test_a_time_slice_is_free_only_once_all_of_its_nodes_cards_have_failed(rig, leader):
    agent = leader.world.add_node("b", card(16000, "T4"), card(16000, "T4"), mode="observe")
    agent.offered = [f"b-{each}::{n}" for each in range(2) for n in range(4)]
    leader.world.tick(agent.pod_resources())
    run_pod(leader.world, "p", gpu=1, on="b")
    for index in range(2):
        await passes(rig, 2)
        rig.fail(node="b", indexes=[index])
    await passes(rig, 2)
    assert await rig.hours(server=leader) == {"default": 1.0}
