"""A gang between its plan and its commit, and one that was left partial."""

import msgspec
import pytest

from consumers.scheduler import gang_plans
from consumers.scheduler.actions import Annotate
from consumers.state.ledger import Stage
from consumers.state.refusals import Refusal
from pipeline.evictions import Cause
from pipeline.gangs import EVICTION_ANNOTATION, GangEviction
from pipeline.pod_groups import PodGroup
from tests.support.gangs import commit, gather, members
from tests.support.manifests import waiter
from tests.support.quotas import capped, member
from tests.support.site import HOST, ZONE, near, spread
from tests.support.stepping import Stepper


def planned(*widths, gang=None):
    """The gang g has its room, and only its last member has passed."""
    rig, gang = Stepper(), gang or members("g", 2, gpu=1)
    for name, width in zip("abcd", widths, strict=False):
        rig.add(name, width)
    gather(rig.world, gang)
    return rig, gang, rig.scheduler.plans.of("uid-g0")


def pause(rig):
    """Abort the gang's plan. Returns the seconds until it has the next."""
    plans, began = rig.scheduler.plans, rig.world.now
    plans.abort(plans.of("uid-g0"), "a bind failed", pause_from=began)
    rig.wait(*(rig.world.manifests[name] for name in ("g0", "g1")))
    while not plans.of("uid-g0"):
        rig.later(1)
        rig.world.due()
    return rig.world.now - began


def test_the_pause_after_an_abort_doubles_up_to_a_minute():
    rig, _, _ = planned(2)
    assert [pause(rig) for _ in range(7)] == [2, 4, 8, 16, 32, 60, 60]


@pytest.mark.parametrize("end", ["it starts", "it is deleted"])
def test_a_gangs_setbacks_are_forgotten(end):
    rig, gang, _ = planned(2)
    pause(rig)
    commit(rig.world, gang) if end == "it starts" else rig.world.end("g0", "g1")
    rig.world.due()
    assert rig.scheduler.plans.setbacks == {}


def test_after_an_abort_other_nodes_are_tried_first():
    rig, _, _ = planned(2, 4)
    (first,) = set(rig.held().values())
    pause(rig)
    assert set(rig.held().values()) == {"a", "b"} - {first}


def test_a_gang_that_pauses_holds_no_room_evicts_nobody_and_lets_a_like_gang_pass():
    rig, gang, plan = planned(2, gang=members("g", 2, age=9, priority=5, gpu=1))
    rig.scheduler.plans.abort(plan, "a bind failed", pause_from=0)
    rig.wait(*gang)
    assert rig.earmarks() == {}
    rig.start("a", waiter("low", gpu=1))
    assert rig.victims() is None
    gather(rig.world, members("h", 2, priority=5, gpu=1))
    rig.world.end("low")
    rig.world.due()
    assert rig.held() == {"h0": "a", "h1": "a"}


TROUBLES = {
    "a member was deleted": lambda rig: rig.stop("g0"),
    "g0 did not come in time": lambda rig: rig.later(60),
    "a pod of higher priority needs its room": lambda rig: rig.view.release("uid-g0", Stage.HELD),
    "the scheduler refused g0: 0/1 nodes are available: 1 odd.": lambda rig: [rig.turn_away(rig.world.manifests[n], "1 odd") for n in ("g1", "g0")],
}  # fmt: skip


@pytest.mark.parametrize("cause", TROUBLES)
def test_an_abort_gives_its_cause_once_and_frees_the_room(cause):
    rig, _, plan = planned(3, gang=members("g", 3, gpu=1))
    TROUBLES[cause](rig)
    rig.world.due()
    rig.scheduler.plans.abort(plan, "another cause", pause_from=0)
    aborts = rig.scheduler.plans.aborts.take(9)
    assert [(each.gang, each.cause) for each in aborts] == [("default/g", cause)]
    assert (plan.failure, rig.held()) == (cause, {})


def test_a_gang_whose_members_have_all_passed_can_still_be_late():
    rig, gang, plan = planned(2)
    rig.filter(gang[0])
    rig.later(60)
    assert rig.placer.begin_gang_bind(plan, now=60) == "its members did not come in time"


def test_a_gang_that_is_committed_is_never_aborted():
    rig, gang, plan = planned(2)
    rig.filter(gang[0])
    rig.placer.begin_gang_bind(plan, now=0)
    rig.later(99)
    rig.world.due()
    assert (plan.failure, rig.held()) == (None, {})
    assert rig.world.charged("a") == [100, 100]


def test_a_gang_that_gives_way_to_a_higher_pod_is_not_at_fault():
    rig, gang, plan = planned(2)
    rig.filter(waiter("urgent", priority=5, gpu=1))
    assert "urgent" in rig.world.due()
    assert plan.failure == "a pod of higher priority needs its room"
    rig.wait(*gang)
    rig.world.end("urgent")
    assert (rig.world.due(), rig.scheduler.plans.aborts.take(9)) == (["g0", "g1"], [])


def test_a_card_that_fails_before_the_commit_aborts_the_gang_and_pauses_it():
    rig, _, plan = planned(2)
    rig.world.agents["a"].cards[1]["fault"] = "Xid 79"
    rig.world.tick(*rig.world.agents["a"].everything())
    assert rig.placer.begin_gang_bind(plan, now=0) == "its GPUs are no longer free"
    assert [each.cause for each in rig.scheduler.plans.aborts.take(9)] == [plan.failure]


def test_a_server_that_stands_by_gives_up_every_promise():
    rig, _, plan = planned(3)
    rig.filter(waiter("single", gpu=1))
    rig.wait(waiter("waits", gpu=1))
    rig.scheduler.stand_by()
    assert (plan.failure, rig.held()) == ("gpubus is changing its leader", {})
    assert (rig.view.unbound["uid-waits"].refusals, rig.scheduler.queue.due) == (None, {})


def test_a_server_that_stands_by_forgets_who_has_asked():
    rig = Stepper(1)
    rig.wait(waiter("p", gpu=1))
    assert rig.order() == ["p"]
    rig.scheduler.stand_by()
    rig.wait(waiter("q", gpu=1))
    assert (rig.order(), rig.scheduler.queue.entries["uid-p"].tried) == (["p", "q"], False)


def grouped(rig, name, task="", **spec):
    group = msgspec.convert({"metadata": {"name": "g"}, "spec": {"minMember": 2} | spec}, PodGroup)
    rig.view.group_seen("scheduling.volcano.sh", "default/g", group)
    notes = {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": task}
    return waiter(name, annotations=notes, gpu=1)


@pytest.mark.parametrize(("timeout", "want"), [(0, 60), (-5, 60), (10, 10), (600, 60)])
def test_members_wait_for_each_other_a_minute_or_their_shorter_timeout(timeout, want):
    rig = Stepper()
    rig.add("a", 2)
    gather(rig.world, [grouped(rig, f"g{n}", scheduleTimeoutSeconds=timeout) for n in range(2)])
    rig.later(want - 0.5)
    assert len(rig.held()) == 2
    rig.later(0.5)
    assert rig.held() == {}


def test_a_gang_starts_with_the_least_of_each_task_and_then_its_oldest():
    rig = Stepper(5)
    tasks = {"a": "ps", "b": "ps", "c": "", "d": "worker", "e": "chief"}
    least = {"minMember": 3, "minTaskMember": {"chief": 1, "ps": 1}}
    rig.wait(*(grouped(rig, name, task, **least) for name, task in tasks.items()))
    rig.world.end("a0", "a1", "a2")
    assert sorted(rig.world.due()) == ["a", "b", "e"]


def test_members_that_succeeded_do_not_stand_in_for_one_that_waits():
    rig = Stepper(2)
    rig.wait(*members("g", 2, size=3, gpu=1))
    rig.view.succeeded_seen("default/g", {"": 2})
    rig.world.end("a0")
    assert rig.world.due() == []
    rig.world.end("a1")
    assert sorted(rig.world.due()) == ["g0", "g1"]


@pytest.mark.parametrize(("most", "want"), [(3, 2), (4, 4)])
def test_only_so_many_members_wait_in_bind_at_once(monkeypatch, most, want):
    monkeypatch.setattr(gang_plans, "MAX_MEMBERS", most)
    rig, gang, _ = planned(4)
    gather(rig.world, members("h", 2, gpu=1))
    assert len(rig.held()) == want
    commit(rig.world, gang)
    rig.actions(after=1)
    assert rig.held().keys() == {"h0", "h1"}


def test_a_member_whose_node_is_not_offered_moves_alone_if_it_can():
    rig, gang, plan = planned(3, 4, gang=members("g", 3, gpu=1))
    (home,) = set(plan.nodes.values())
    (other,) = {"a", "b"} - {home}
    assert rig.filter(gang[0], [other]) == [other]
    assert rig.held() == {"g0": other, "g1": home, "g2": home}


def test_a_member_trades_places_with_one_that_has_yet_to_pass():
    rig, gang, _ = planned(1, 1, 1, gang=members("g", 3, gpu=1))
    before = rig.held()
    assert rig.filter(gang[0], [before["g1"]]) == [before["g1"]]
    assert rig.held() == before | {"g0": before["g1"], "g1": before["g0"]}


def test_a_member_is_never_scored_or_bound_by_itself():
    rig, _, _ = planned(2, 2)
    held = rig.held()
    assert rig.placer.prioritize(rig.view.pods["uid-g0"], ["a", "b"], now=0) == {}
    assert (rig.world.bind("g0", held["g0"]), rig.held()) == (Refusal.GANG_ROOM, held)


def partial_gang():
    """Two of its three members are bound, and the first carries the plan."""
    rig, gang, _ = planned(3, gang=members("g", 3, gpu=1))
    commit(rig.world, gang, bound=2)
    assert rig.eviction() is None
    return rig


def test_a_partial_gang_is_rolled_back_after_a_minute_and_again_every_five_seconds():
    rig = partial_gang()
    assert rig.eviction(after=59.5) is None
    action = rig.eviction(after=0.5)
    assert (action.cause, action.victims) == (Cause.ROLL_BACK, ["uid-g1", "uid-g0"])
    assert "still lacked 1 of its members 60 s after" in action.text
    assert [rig.victims(after=s) for s in (4.5, 0.5)] == [None, ["g0", "g1"]]
    assert action.needed()
    rig.world.update("g2", spec={"nodeName": "a"})
    assert not action.needed()


def test_a_roll_back_leaves_the_head_and_a_gang_that_is_being_evicted():
    rig = partial_gang()
    rig.start("cpu", waiter("head", gang="g", size=3))
    rig.stop("g1")
    rig.view.gangs.being_evicted.append("default/g")
    assert rig.victims(after=60) is None
    rig.view.gangs.being_evicted.clear()
    assert rig.victims(after=5) == ["g0"]


def test_a_missing_member_gets_its_planned_node_before_a_better_one():
    rig, gang, _ = planned(4)
    commit(rig.world, gang, bound=1)
    rig.add("b", 4)
    rig.start("b", waiter("most", gpu=3))
    rig.view.release("uid-g1", Stage.BINDING)
    rig.world.due()
    assert rig.held() == {"g1": "a"}


def marked(event):
    rig, gang, _ = planned(2)
    commit(rig.world, gang)
    mark = GangEviction(uids=("uid-g0", "uid-g1"), event=event, text="why " * 999)
    notes = {EVICTION_ANNOTATION: msgspec.json.encode(mark).decode()}
    for name in ("g0", "g1"):
        rig.world.update(name, metadata={"annotations": notes})
    return rig


@pytest.mark.parametrize(("event", "cause"), [("Drained", Cause.DRAIN), ("?", Cause.ROLL_BACK)])
def test_an_eviction_that_was_cut_short_goes_on_with_its_cause(event, cause):
    rig = marked(event)
    rig.stop("g0")
    assert [rig.eviction(after=s) for s in (0, 4.5)] == [None, None]
    (action,) = rig.actions(after=0.5)
    assert (action.victims, action.cause, len(action.text)) == (["uid-g1"], cause, 1000)
    assert action.needed()


def test_the_mark_of_an_eviction_that_never_began_is_removed_once():
    rig = marked("Drained")
    rig.actions()
    edits = [(type(each), each.uid, each.annotations) for each in rig.actions(after=5)]
    assert edits == [(Annotate, f"uid-g{n}", {EVICTION_ANNOTATION: None}) for n in range(2)]
    assert rig.actions(after=5) == []


def test_a_member_keeps_off_the_node_that_it_was_not_offered_and_its_fellows_stay():
    rig, gang, plan = planned(3, 4, gang=members("g", 3, gpu=1))
    rig.filter(gang[0], ["b"])
    assert (plan.nodes, plan.passed) == ({"uid-g0": "b", "uid-g1": "a", "uid-g2": "a"}, {"uid-g0", "uid-g2"})  # fmt: skip
    assert rig.scheduler.queue.entries["uid-g0"].declined == {"a"}


def constrained(count, rule, zones):
    rig, gang = Stepper(), members("g", count, gpu=1, spec=rule)
    for name, zone in zip("abcd", zones, strict=False):
        rig.add(name, count, labels={HOST: name, ZONE: zone})
    for manifest in gang:
        manifest["metadata"]["labels"]["app"] = "g"
    gather(rig.world, gang)
    return rig, gang


def test_members_that_spread_are_planned_again_in_the_order_in_which_they_come():
    rig, gang = constrained(4, spread("g"), "xy")
    plan = rig.scheduler.plans.of("uid-g0")
    for manifest in gang[:3]:
        fewest = min("ab", key=[plan.nodes[uid] for uid in plan.passed].count)
        assert rig.filter(manifest, [fewest]) == [fewest]
    assert sorted(rig.held().values()) == list("aabb")
    assert not any(entry.declined for entry in rig.scheduler.queue.entries.values())


def test_a_member_that_needs_its_fellows_near_is_not_moved_away_from_those_that_have_passed():
    rig, gang = constrained(2, near("g", ZONE), "xxy")
    plan = rig.scheduler.plans.of("uid-g0")
    rig.filter(gang[0], ["c"])
    assert plan.failure == "the scheduler offers g0 no node that has room"


@pytest.mark.parametrize(("workers", "first"), [(1, "older"), (2, "again")])
def test_a_new_member_is_a_replacement_only_while_another_holds_gpus(workers, first):
    rig, gang = Stepper(), members("g", workers, size=workers + 1, gpu=1)
    rig.add("a", workers)
    rig.start("cpu", waiter("head", gang="g", size=workers + 1))
    gather(rig.world, gang)
    commit(rig.world, gang) if workers > 1 else rig.start("a", *gang)
    rig.stop("g0")
    rig.wait(waiter("older", age=9, gpu=1), waiter("again", gang="g", size=workers + 1, gpu=1))
    assert rig.order()[0] == first


def test_a_new_leader_gives_a_partial_gang_a_whole_minute():
    rig = partial_gang()
    rig.later(59)
    rig.scheduler.take_over()
    assert [rig.victims(after=s) for s in (0, 59, 1)] == [None, None, ["g0", "g1"]]


def test_a_missing_member_keeps_its_turn_against_a_higher_pod_and_evicts_none_of_its_gang():
    rig = partial_gang()
    rig.view.release("uid-g2", Stage.BINDING)
    rig.world.due()
    rig.wait(waiter("urgent", priority=9, gpu=1, spec={"preemptionPolicy": "Never"}))
    assert (rig.world.due(), rig.held()) == ([], {"g2": "a"})


def test_a_like_gang_behind_one_that_pauses_starts_and_so_does_the_next():
    rig, gang, plan = planned(4, gang=members("g", 2, age=9, gpu=1))
    rig.scheduler.plans.abort(plan, "a bind failed", pause_from=0)
    rig.wait(*gang)
    for manifest in [*members("h", 2, gpu=1), *members("i", 2, gpu=1)]:
        rig.world.offer(manifest)
    rig.world.due()
    assert rig.held().keys() == {"h0", "h1", "i0", "i1"}


def test_a_gang_that_is_over_quota_is_told_so_and_one_that_is_not_waits_for_room():
    rig = Stepper(2)
    for most, want in {199: Refusal.QUOTA, 200: Refusal.GANG_ROOM}.items():
        rig.quotas(capped("x", mem=most))
        gang = [member(f"x{n}", gang="g", size=2, gpu=1) for n in range(2)]
        assert gather(rig.world, gang)[-1] == {want}


def test_a_member_beyond_the_size_gets_room_as_soon_as_the_plan_is_finished():
    rig, _, plan = planned(3, gang=members("g", 3, size=2, gpu=1))
    rig.placer.begin_gang_bind(plan, now=0)
    rig.world.due()
    rig.scheduler.plans.finish(plan)
    assert rig.world.due() == ["g2"]
