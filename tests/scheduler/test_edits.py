"""Pods are woken and annotated a few at a time, and an edit that fails is tried again."""

import pytest

from consumers.scheduler.actions import Annotate, Wake
from consumers.state.ledger import Stage
from consumers.state.refusals import Refusal
from tests.support.manifests import waiter
from tests.support.stepping import Stepper


def with_room(count=1):
    rig = Stepper(1)
    rig.wait(*(waiter(f"p{n:02}", gpu=1) for n in range(count)))
    rig.add("b", count)
    return rig


def test_a_pod_is_woken_once():
    rig = with_room()
    (wake,) = rig.actions()
    assert (type(wake), wake.uid, wake.pod, wake.again) == (Wake, "uid-p00", "default/p00", False)
    rig.scheduler.done(wake, 0)
    assert rig.actions(after=5) == []


def test_edits_that_are_alike_are_each_under_way_by_themselves():
    rig = Stepper(1)
    for _ in range(17):
        rig.view.unwritten["uid-a0"] = {"note": "x"}
        sent = rig.actions()
    assert sent == []


def test_a_new_pod_is_woken_only_if_it_has_not_come_within_a_second():
    rig = Stepper(1)
    rig.wait(waiter("big", gpu=2))
    rig.add("b", 1)
    rig.world.offer(waiter("new", gpu=1))
    assert [len(rig.actions(after=s)) for s in (0, 0.9, 0.1)] == [0, 0, 1]


@pytest.mark.parametrize("how", ["comes", "is deleted"])
def test_a_pod_is_not_woken_if_meanwhile_it(how):
    rig = with_room()
    rig.scheduler.allocator.allocate(0)
    rig.filter(rig.world.manifests["p00"]) if how == "comes" else rig.world.end("p00")
    assert rig.actions() == []


def test_sixteen_edits_of_either_kind_are_under_way_at_once():
    rig = with_room(20)
    rig.view.unwritten["uid-a0"] = {"note": "x"}
    first = rig.actions()
    assert ([type(each) for each in first], rig.actions()) == ([Wake] * 16, [])
    for wake in first[:5]:
        rig.scheduler.done(wake, 0)
    rig.view.unwritten["uid-p00"] = {"note": "x"}
    assert [type(each) for each in rig.actions()] == [Wake] * 4 + [Annotate]
    assert rig.actions() == []


def pauses(rig, action, times):
    found = []
    for _ in range(times):
        rig.scheduler.done(action, began := rig.world.now, failed=True)
        while not (actions := rig.actions()):
            rig.later(0.5)
        found.append(rig.world.now - began)
        (action,) = actions
    return found, action


def test_a_wake_that_fails_is_tried_again():
    rig = with_room()
    found, last = pauses(rig, *rig.actions(), 3)
    assert (found, last.again) == ([1, 2, 4], True)


def test_the_pause_doubles_up_to_half_a_minute_and_a_success_ends_that():
    rig = Stepper(1)
    rig.view.unwritten["uid-a0"] = {"note": "x"}
    found, last = pauses(rig, *rig.actions(), 7)
    assert (found, last.annotations) == ([1, 2, 4, 8, 16, 30, 30], {"note": "x"})
    rig.scheduler.done(last, rig.world.now)
    rig.view.unwritten["uid-a0"] = {"note": "y"}
    assert pauses(rig, *rig.actions(), 1)[0] == [1]


def test_a_failed_annotation_yields_to_a_newer_one_and_ends_with_its_pod():
    rig = Stepper(1)
    rig.view.unwritten["uid-a0"] = {"kept": "old", "changed": "old"}
    (first,) = rig.actions()
    rig.view.unwritten["uid-a0"] = {"changed": None}
    rig.scheduler.done(first, 0, failed=True)
    (second,) = rig.actions(after=1)
    assert (second.pod, second.annotations) == ("default/a0", {"kept": "old", "changed": None})
    rig.world.end("a0")
    rig.scheduler.done(second, 1, failed=True)
    assert rig.actions(after=60) == []


def test_a_pod_that_was_refused_for_its_own_bind_gets_one_try_once_that_is_settled():
    rig, manifest = Stepper(), waiter("p", gpu=1)
    rig.add("a", 1)
    rig.placer.begin_bind(rig.world.offer(manifest), "a", now=0)
    assert rig.world.filter(manifest).refused == {"a": Refusal.BIND_PENDING}
    assert rig.actions() == []
    rig.view.release("uid-p", Stage.BINDING)
    rig.start("a", waiter("urgent", priority=9, gpu=1))
    (wake,) = rig.actions()
    assert rig.actions() == []
    rig.scheduler.done(wake, 0, failed=True)
    assert rig.view.pods["uid-p"].refusals == {Refusal.BIND_PENDING: 1}
    (wake,) = rig.actions(after=1)
    rig.wait(manifest)
    rig.scheduler.done(wake, 1)
    assert (rig.actions(after=5), rig.view.pods["uid-p"].refusals) == ([], {Refusal.NO_WHOLE_CARD: 1})  # fmt: skip


def test_nothing_is_done_until_the_view_is_ready_and_then_the_refused_are_woken():
    rig = with_room()
    rig.view.await_list("quota")
    assert set(rig.world.filter(waiter("early", gpu=9)).refused.values()) == {Refusal.LOADING}
    assert (rig.actions(), rig.held(), rig.scheduler.tend()) == ([], {}, False)
    rig.view.listed("quota")
    assert {wake.uid for wake in rig.actions()} == {"uid-p00", "uid-early"}


def test_a_pod_that_passes_is_no_longer_owed_a_try():
    rig, manifest = Stepper(), waiter("p", gpu=1)
    rig.add("a", 1)
    rig.view.await_list("quota")
    rig.wait(manifest)
    rig.view.listed("quota")
    assert (rig.filter(manifest), rig.actions()) == (["a"], [])
