"""What is learnt from the nodes that kube-scheduler offers, and from what it says."""

import numpy as np
import pytest

from consumers.scheduler.offers import packed
from tests.support.gangs import gather, members
from tests.support.manifests import waiter
from tests.support.site import HOST, apart_from, near
from tests.support.stepping import Stepper

POD = waiter("p", gpu=1, cpu=4)


def full():
    """Every card is taken, and on c the CPU too."""
    rig = Stepper(1, 1, 1, host={"cpu": "8"})
    rig.start("c", waiter("plain", priority=9, cpu=8))
    return rig


def known(rig, name="p", *, proposed=False):
    """The nodes on which it may get room, and those on which pods may be evicted for it."""
    queue, pod = rig.scheduler.queue, rig.view.unbound[f"uid-{name}"]
    rig.world.due()
    found = queue.reach(pod), queue.sure_reach(pod, with_proposed=proposed)
    return tuple("".join(sorted(queue.evaluation.names(rows))) for rows in found)


OFFERS = {"abc": ("abc", "abc"), "ab": ("abc", "abc"), "a": ("ac", "a"), "b": ("bc", "b")}


@pytest.mark.parametrize(("offered", "want"), OFFERS.items())
def test_a_node_that_is_left_out_is_given_up_only_if_our_model_cannot_say_why(offered, want):
    rig = full()
    rig.filter(POD, list(offered))
    assert known(rig) == want
    queue = rig.scheduler.queue
    refused = [name for name in "abc" if queue.offers.refuses(queue.entries["uid-p"], name)]
    assert refused == sorted(set("abc") - set(want[0]))


def test_each_offer_replaces_the_last_and_a_like_pod_keeps_its_own():
    rig = full()
    rig.filter(POD, ["a"])
    rig.filter(waiter("q", gpu=1, cpu=4), ["b"])
    assert (known(rig), known(rig, "q")) == (("ac", "a"), ("bc", "b"))
    assert len(rig.scheduler.queue.lines) == 2
    rig.filter(POD, ["b"])
    assert (known(rig), len(rig.scheduler.queue.lines)) == (("bc", "b"), 1)


def test_a_refusal_that_our_model_explains_a_moment_later_no_longer_stops_evictions():
    rig = full()
    rig.filter(POD, ["a"])
    rig.start("b", waiter("late", cpu=8))
    assert known(rig) == ("ac", "abc")
    rig.filter(POD, ["a"])
    assert known(rig) == ("abc", "abc")


def test_a_new_node_is_within_reach():
    rig = full()
    rig.filter(POD, ["a"])
    rig.add("d", 1, host={"cpu": "1"})
    assert known(rig) == ("acd", "a")


def test_declined_nodes_add_up_and_each_stays_out_until_it_is_offered():
    rig = full()
    rig.filter(POD, ["a", "b"])
    queue = rig.scheduler.queue
    for name in "ac":
        queue.decline("uid-p", name)
    assert known(rig) == ("b", "b")
    assert [queue.offers.refuses(queue.entries["uid-p"], name) for name in "ab"] == [True, False]
    rig.filter(POD, ["a", "b"])
    assert known(rig) == ("ab", "ab")


def test_a_proposal_counts_as_a_try_and_vouches_for_its_nodes():
    rig = full()
    rig.propose(POD, c=["plain"])
    assert rig.order() == ["p"]
    rig.filter(POD, ["a"])
    assert (known(rig), known(rig, proposed=True)) == (("ac", "a"), ("ac", "ac"))


def test_a_proposal_for_a_pod_that_a_gate_stops_is_ignored():
    rig = full()
    rig.view.await_list("quota")
    rig.propose(POD, c=["plain"])
    assert "uid-p" not in rig.scheduler.queue.entries


MESSAGES = {
    "1 Insufficient cpu, 2 node(s) had a reason of their own": ("c", ""),
    "persistentvolumeclaim not found": ("", ""),
    "1 Insufficient cpu, 2 not enough unused GPUs": ("abc", "abc"),
}


@pytest.mark.parametrize(("message", "want"), MESSAGES.items())
def test_a_message_that_never_reached_us_is_an_offer_of_no_node_and_is_read_once(message, want):
    rig = full()
    rig.turn_away(POD, message)
    assert (known(rig), rig.order()) == (want, ["p"])
    rig.filter(rig.world.manifests["p"])
    rig.world.update("p", metadata={"labels": {"edited": "yes"}})
    assert known(rig) == ("abc", "abc")


def test_a_pod_that_let_its_turn_go_by_is_back_in_line_with_a_new_message():
    rig = Stepper(1, host={"cpu": "8"})
    rig.wait(POD)
    rig.world.end("a0")
    rig.world.due()
    rig.later(30)
    assert (rig.order(), rig.held()) == ([], {})
    rig.start("a", waiter("plain", cpu=8))
    rig.turn_away(POD)
    assert rig.order() == ["p"]


@pytest.mark.parametrize(("crowded", "want"), [(False, ""), (True, "a")])
@pytest.mark.parametrize("by", ["cpu", "a neighbour"])
def test_a_pods_own_hold_does_not_explain_why_its_node_is_left_out(by, crowded, want):
    rig, manifest = Stepper(), waiter("p", gpu=1, cpu=8, spec=apart_from("noisy"))
    rig.add("a", 1, host={"cpu": "8"}, labels={HOST: "a"})
    assert rig.filter(manifest) == ["a"]
    other = waiter("other", cpu=int(by == "cpu"))
    other["metadata"]["labels"]["app"] = "quiet" if by == "cpu" else "noisy"
    rig.start("a", *[other] * crowded)
    rig.turn_away(manifest)
    assert known(rig)[0] == want


def test_nothing_is_concluded_while_a_promised_neighbour_may_be_the_reason():
    rig, cache = Stepper(), waiter("cache", gpu=1)
    rig.add("a", 1, labels={HOST: "a"})
    cache["metadata"]["labels"]["app"] = "cache"
    rig.filter(cache)
    rig.turn_away(waiter("p", gpu=1, spec=near("cache")), "1 didn't match pod affinity rules")
    assert known(rig) == ("a", "a")


@pytest.mark.parametrize("evicted", [False, True])
def test_a_gang_gives_up_nodes_that_it_never_came_to_only_if_it_evicted_for_them(evicted):
    rig, gang = Stepper(2, 2), members("g", 2, priority=5, gpu=1)
    gather(rig.world, gang)
    if evicted:
        rig.carry_out(rig.eviction())
    rig.world.end("a0", "a1")
    rig.world.due()
    rig.later(60)
    assert known(rig, "g0")[0] == known(rig, "g1")[0] == ("b" if evicted else "ab")


def test_equal_sets_of_rows_are_packed_alike():
    assert packed(np.array([9, 1])) == packed(np.array([1, 9, 0, 9])) == bytes([64, 64])
    assert packed(np.array([0])) == packed(np.zeros(0, np.int64)) == b""


def test_a_pod_that_gives_up_a_node_does_not_keep_a_like_one_from_it():
    rig = Stepper(1)
    rig.wait(waiter("old", age=9, gpu=1), waiter("young", gpu=1))
    rig.world.due()
    rig.scheduler.queue.decline("uid-old", "a")
    rig.world.end("a0")
    assert rig.world.due() == ["young"]
