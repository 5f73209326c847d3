"""What the leader does for `gpubus drain` and `gpubus defrag`."""

import json
from pathlib import Path

import pytest

from consumers.controllers.emptying import EmptyingController
from consumers.scheduler.eviction.drain import leaving, tenants_of
from pipeline.cordon import DRAIN_AT_PREFIX, EMPTY_PREFIX, PlannedDrain, drain_marks
from tests.support.manifests import waiter
from tests.support.quotas import capped, typed
from tests.support.reclaiming import ReclaimingRig, movable, owned
from tests.support.world import card

TWO = [16000] * 2


def mark(rig, text, *uuids):
    for uuid in uuids:
        rig.edit(uuid[0], annotations={EMPTY_PREFIX + uuid: text})


async def obstacles(rig, *uuids):
    charges = tenants_of(rig.view, "a", uuids)
    found = leaving(rig.view, charges, force=False)
    return {each.charges[0].pod: each.obstacle for each in found if each.obstacle}


async def test_a_drain_evicts_one_cards_pods_as_fast_as_their_budget_allows():
    rig = ReclaimingRig()
    web = [owned(f"web-{n}", owner="web", kind="Job", mem=8000) for n in range(2)]
    rig.node("a", TWO, *web, owned("beside", mem=8000))
    rig.budget("web", 1)
    mark(rig, "drain", "a-0")
    await rig.empty(1)
    assert rig.events == [("web-0", "Drained", "Evicted as an operator drains GPUs of a")]
    rig.budget("web", 0)
    await rig.empty()
    assert "disruption budget" in (await obstacles(rig, "a-0"))["default/web-1"]
    rig.budget("web", 1)
    await rig.empty()
    assert (rig.evicted, list(rig.view.emptying)) == (["web-0", "web-1"], ["a"])
    rig.world.end("web-0", "web-1")
    await rig.empty()
    assert rig.view.emptying == {}


async def test_a_drains_reason_is_told_under_the_jobs_name():
    rig, worker = ReclaimingRig(), owned("w", kind="Job", gpu=1)
    worker["metadata"]["ownerReferences"][0]["name"] = "train"
    rig.node("a", TWO, worker)
    rig.edit("a", annotations=drain_marks({"a-0": None}, "new firmware", force=False))
    await rig.empty(1)
    [evicted] = (each for each in rig.view.decisions.take(99) if each.kind == "evicted")
    assert (evicted.jobs, evicted.cause) == (("job/train",), "Drained")
    assert evicted.reason == "Evicted as an operator drains GPUs of a: new firmware"


async def test_a_pod_without_a_controller_is_drained_only_by_force():
    rig = ReclaimingRig()
    rig.node("a", TWO, waiter("bare", gpu=1))
    mark(rig, "drain", "a-0", "a-1")
    await rig.empty()
    assert rig.evicted == []
    assert "--force" in (await obstacles(rig, "a-0"))["default/bare"]
    mark(rig, "drain,force", "a-0", "a-1")
    await rig.empty()
    assert rig.evicted == ["bare"]


async def test_the_api_servers_refusal_is_kept_for_the_operator():
    rig = ReclaimingRig()
    rig.node("a", TWO, owned("guarded", gpu=1), owned("web", gpu=1))
    rig.refuse = lambda name, dry_run: name == "guarded"
    mark(rig, "drain", "a-0", "a-1")
    await rig.empty()
    assert (rig.evicted, rig.emptying.refusals) == (["web"], {"uid-guarded": "refused"})


@pytest.mark.parametrize(("allowed", "evicted"), [(2, ["m0", "m1"]), (1, [])])
async def test_a_drain_takes_all_of_a_gang_or_none(allowed, evicted):
    rig = ReclaimingRig()
    rig.gang_on_two_nodes()
    rig.budget("job", allowed)
    mark(rig, "drain", "a-0")
    await rig.empty()
    assert sorted(rig.evicted) == evicted


def planned(rig, uuid, after_s, **options):
    text = PlannedDrain(rig.world.wall_ms // 1000 + after_s, **options).text
    rig.edit(uuid[0], annotations={DRAIN_AT_PREFIX + uuid: text})


async def test_a_planned_drain_becomes_an_ordinary_one_at_its_time_under_any_leader():
    rig = ReclaimingRig()
    rig.node("a", TWO, waiter("bare", gpu=1), owned("later", gpu=1))
    planned(rig, "a-0", 60, force=True, reason="new firmware, 2")
    planned(rig, "a-1", 3600)
    await rig.empty(59)
    assert (rig.evicted, rig.view.kube_node("a").cordons) == ([], {})
    rig.emptying = EmptyingController(rig.view, rig.world.scheduler, rig, rig.evictor)
    await rig.empty()
    kube = rig.view.kube_node("a")
    assert (rig.evicted, kube.cordons) == (["bare"], {"a-0": "new firmware, 2"})
    assert list(kube.drains_at) == ["a-1"]


@pytest.mark.parametrize("text", ["", "drain", "12", "1800000000,now", "2027-01-15T08:00:00Z"])
async def test_a_plan_that_cannot_be_read_drains_nothing(text):
    rig = ReclaimingRig()
    rig.node("a", TWO, owned("web", gpu=1))
    rig.edit("a", annotations={DRAIN_AT_PREFIX + "a-0": text})
    await rig.empty()
    assert (rig.evicted, rig.view.kube_node("a").drains_at) == ([], {})


def test_the_stored_marks_still_open():
    rig = ReclaimingRig()
    rig.node("a", TWO)
    stored = Path(__file__).parents[1] / "fixtures/v1/node-marks.json"
    rig.edit("a", annotations=json.loads(stored.read_text()))
    plans = {"a-0": (1804147200, False, ""), "a-1": (1804150800, True, "new firmware")}
    assert rig.view.planned_drains["a"][1] == plans
    assert rig.view.kube_node("a").evacuated_at == 1800000000


def six_nodes(make=movable):
    rig = ReclaimingRig()
    for node in "abcdef":
        rig.node(node, TWO, make(f"on-{node}", mem=5000))
    return rig


async def plan(rig, goal="cards", force=False):
    found, left = await rig.emptying.plan(goal, force=force)
    return {p.pod.name: p.node for each in found for p in each.places}, left


@pytest.mark.parametrize("goal", ["cards", "nodes"])
@pytest.mark.parametrize(("size", "moved"), [({"percent": 45}, 0), ({"mem": 7000}, 2)])
async def test_a_move_never_changes_the_size_of_a_share(goal, size, moved):
    rig = ReclaimingRig()
    rig.node("a", [16000], owned("one", **size), owned("two", **size))
    rig.node("b", [card(81559, "H100")], waiter("bare", mem=1000))
    moves, left = await plan(rig, goal, force=True)
    assert len(moves) == moved
    assert any("of the same model" in reason for reason in left) == (not moved)


@pytest.mark.parametrize("goal", ["cards", "nodes"])
async def test_the_youngest_pods_join_the_others_and_none_moves_twice(goal):
    moves, _ = await plan(six_nodes(), goal)
    assert len(moves) == (4 if goal == "cards" else 5)
    assert "on-f" in moves
    assert {f"on-{node}" for node in moves.values()}.isdisjoint(moves)


async def test_a_whole_card_pod_moves_only_to_empty_a_node():
    rig = ReclaimingRig()
    rig.node("a", TWO, movable("old", gpu=1))
    rig.node("b", TWO, movable("young", gpu=1))
    rig.node("c", TWO)
    assert await plan(rig) == ({}, {})
    assert await plan(rig, "nodes") == ({"young": "a"}, {})


async def test_a_plan_says_why_cards_stay():
    rig = six_nodes(lambda name, **size: owned(name, owner="web", **size))
    assert await plan(rig) == ({}, {"a pod is not marked as movable": 6})
    rig.view.quota_seen(*(quota := typed(capped("default", mem=30000))))
    assert "quota" in next(iter((await plan(rig, force=True))[1]))
    rig.view.quota_seen(*quota, gone=True)
    rig.budget("web", 1)
    moves, left = await plan(rig, force=True)
    assert (list(moves), left) == (["on-f"], {"a disruption budget forbids it": 4})


async def test_defragmentation_puts_no_workload_on_one_card():
    rig = ReclaimingRig()
    for node in "abc":
        rig.node(node, TWO, movable(f"on-{node}", owner="web", mem=2000))
    moves, _ = await plan(rig)
    assert len(moves) == 1


async def test_a_card_is_closed_until_the_replacement_has_its_place():
    rig = ReclaimingRig()
    rig.node("a", TWO, movable("old", mem=5000))
    rig.node("b", TWO, movable("young", mem=5000))
    mark(rig, "cards", "b-0")
    await rig.empty()
    assert rig.events == [("young", "Moved", "Moved as an operator asked to empty GPU 0 of b")]
    rig.world.end("young")
    await rig.empty()
    assert (rig.held(), list(rig.view.emptying)) == ({"young's replacement": "a"}, ["b"])
    assert rig.world.schedule(movable("y-2", owner="young", mem=5000)) == {"main": [("a-0", 5000)]}
    await rig.empty()
    assert [card.cordon for card in rig.view.node("b").cards] == [None, None]


async def test_a_card_that_cannot_be_emptied_opens_again():
    rig = ReclaimingRig()
    rig.node("a", TWO, movable("alone", mem=5000))
    mark(rig, "cards", "a-0")
    await rig.empty()
    assert (rig.evicted, rig.view.emptying) == ([], {})


async def test_a_drain_that_is_asked_for_during_a_defragmentation_is_not_forgotten():
    rig = ReclaimingRig()
    rig.node("a", TWO, movable("alone", mem=5000))
    mark(rig, "cards", "a-0")
    plan = rig.emptying.plan

    async def meanwhile(*arguments, **options):
        mark(rig, "drain", "a-0")
        return await plan(*arguments, **options)

    rig.emptying.plan = meanwhile
    await rig.empty(3)
    assert rig.evicted == ["alone"]


def to_be_moved():
    rig = ReclaimingRig()
    rig.node("a", TWO, movable("old", mem=5000))
    rig.node("b", TWO, movable("young", mem=5000))
    return rig


@pytest.mark.parametrize("failover", [False, True])
async def test_a_card_is_closed_for_15_minutes_at_most(failover):
    rig = to_be_moved()

    async def after(seconds):
        rig.world.tick(after=seconds - 2)
        await rig.empty(2)
        return rig.nodes["b"]["metadata"]["annotations"]

    mark(rig, "cards", "b-0")
    await after(2)
    assert rig.evicted == ["young"]
    await after(600)
    if failover:
        rig.emptying = EmptyingController(rig.view, rig.world.scheduler, rig, rig.evictor)
    assert EMPTY_PREFIX + "b-0" in await after(290)
    assert await after(15) == {}


async def test_a_defragmentation_does_not_inherit_the_time_of_one_that_was_called_off():
    rig = to_be_moved()
    mark(rig, "cards", "b-0")
    await rig.empty()
    mark(rig, None, "b-0")
    await rig.empty(1)
    rig.world.tick(after=1000)
    mark(rig, "cards", "b-0")
    await rig.empty(3)
    assert list(rig.view.emptying) == ["b"]
