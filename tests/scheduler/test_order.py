"""Each rule of the queue's order, at its edge."""

import random

import pytest

from gpubus.inputs.mig_tables import H100
from tests.support.gangs import commit, gather, members
from tests.support.manifests import container, waiter
from tests.support.quotas import capped, elastic, member
from tests.support.stepping import Stepper
from tests.support.world import card

HOURS = 3600

ORDERS = {
    "fewest cards, and then age": [(1, 5), (1, 1), (2, 9), (4, 60)],
    "several cards go first after ten minutes": [(2, 600), (1, HOURS)],
    "and not a second earlier": [(1, 1), (2, 599)],
    "each for its own wait": [(2, 700), (2, 600), (1, 1), (2, 599)],
    "among those, eight cards go first": [(8, 600), (2, 700), (7, 800)],
    "only eight of them": [*((2, 900 - n) for n in range(8)), (1, 1), (2, 700)],
    "even of unlike sizes": [(2, 890), *((3, 900 - n) for n in range(7)), (1, 1), (4, 700)],
    "a big one is among the eight": [(8, 600), *((2, 900 - n) for n in range(7)), (1, 1), (2, 700)],
    "seven cards are not big": [*((2, 900 - n) for n in range(8)), (1, 1), (7, 700)],
    "a job that can never run does not go first": [(1, 1), (9, 700)],
    "twelve hours come before all that, by age": [(4, 13 * HOURS), (1, 12 * HOURS), (8, 700)],
    "and not a second earlier either": [(8, 700), (1, 12 * HOURS - 1)],
}


@pytest.mark.parametrize("jobs", ORDERS.values(), ids=list(ORDERS))
def test_the_order_within_a_priority(jobs):
    """Each job is its cards and its age."""
    rig = Stepper(8)
    rig.wait(*(waiter(f"p{-n}", gpu=cards, age=age) for n, (cards, age) in enumerate(jobs)))
    assert rig.order() == [f"p{-n}" for n in range(len(jobs))]


def test_a_share_gets_new_room_before_an_older_pod_of_four_cards():
    rig = Stepper(4)
    rig.wait(waiter("four", age=60, gpu=4), waiter("share", mem=10))
    rig.add("b", 4)
    assert rig.world.due() == ["share"]


def test_time_alone_changes_the_order():
    rig = Stepper(2)
    rig.wait(waiter("two", age=599, gpu=2), waiter("one", gpu=1))
    assert rig.order() == ["one", "two"]
    rig.later(1)
    assert rig.order() == ["two", "one"]


def test_each_priority_has_its_own_eight():
    rig = Stepper(2)
    rig.wait(*(waiter(f"high{n}", age=900, priority=1, gpu=2) for n in range(8)))
    rig.wait(waiter("one", gpu=1), waiter("two", age=700, gpu=2))
    assert rig.order()[-2:] == ["two", "one"]


def test_a_gang_has_its_lowest_priority_its_oldest_age_and_all_of_its_cards():
    rig, gang = Stepper(4), {"gang": "g", "size": 2, "gpu": 1}
    rig.wait(waiter("g0", age=1, priority=9, **gang), waiter("g1", age=50, **gang))
    rig.wait(waiter("old", age=51, gpu=2), waiter("young", age=49, gpu=2), waiter("one", gpu=1))
    assert rig.order() == ["one", "old", "g", "young"]


def test_a_replacement_goes_before_the_overdue_for_half_an_hour():
    rig, gang = Stepper(), members("g", 2, gpu=1)
    rig.add("a", 2)
    gather(rig.world, gang)
    commit(rig.world, gang)
    rig.stop("g1")
    rig.wait(waiter("overdue", age=13 * HOURS, gpu=1), waiter("again", gang="g", size=2, gpu=1))
    rig.later(1799)
    assert rig.order() == ["again", "overdue"]
    rig.later(1)
    assert rig.order() == ["overdue", "again"]


@pytest.mark.parametrize("quotas", ["from the start", "later"])
def test_a_pod_does_not_wait_behind_another_teams_like_pod_that_is_over_quota(quotas):
    rig, caps = Stepper(1), [capped("x", mem=0), capped("y", mem=100)]
    rig.quotas(*caps * (quotas == "from the start"))
    rig.wait(member("x1", age=9, gpu=1), member("y1", gpu=1))
    rig.world.due()
    rig.quotas(*caps)
    rig.world.end("a0")
    assert rig.world.due() == ["y1"]


@pytest.mark.parametrize("cards", [2, 3])
def test_a_team_goes_first_only_until_it_has_used_up_its_guarantee(cards):
    rig, card = Stepper(1), {"key": "nvidia.com/gpumem"}
    rig.quotas(elastic("x", 100, **card), elastic("y", 100, **card), elastic("z", 900, **card))
    rig.wait(member("x1", age=9, gpu=1), member("x2", age=8, mem=99), member("y1", gpu=1))
    rig.add("b", cards)
    assert rig.world.due() == ["x1", "y1", "x2"][:cards]


def test_a_pod_waits_no_longer_than_its_quota_is_used_on_a_node_that_it_cannot_have():
    rig = Stepper()
    rig.quotas(capped("x", mem=100))
    for name in "ab":
        rig.add(name, 1, labels={"kubernetes.io/hostname": name})
    rig.start("a", member("x2", gpu=1))
    assert rig.filter(member("x3", gpu=1, on="b"), ["b"]) == []
    assert rig.world.due() == []
    rig.world.end("x2")
    assert rig.world.due() == ["x3"]


def test_a_pod_that_loses_its_quota_during_a_pass_starts_when_that_comes_back_on_another_node():
    rig = Stepper(1, 1)
    rig.quotas(capped("x", mem=100))
    for name in "ab":
        rig.edit(name, labels={"kubernetes.io/hostname": name})
        assert rig.filter(member(f"x-{name}", gpu=1, on=name), [name]) == []
    rig.world.due()
    rig.world.end("a0", "b0")
    assert rig.world.due() == ["x-a"]
    rig.world.end("x-a")
    assert rig.world.due() == ["x-b"]


@pytest.mark.parametrize("seed", range(8))
def test_unlike_shares_fill_a_card_by_age_to_the_last_mib(seed):
    rig, draw = Stepper(1), random.Random(seed)
    sizes, ages = draw.sample(range(1, 41), 20), draw.sample(range(99), 20)
    rig.wait(
        *(waiter(f"p{size}", age=age, mem=size) for size, age in zip(sizes, ages, strict=True))
    )
    rig.world.due()
    rig.world.end("a0")
    free, want = 100, []
    for _, size in sorted(zip(ages, sizes, strict=True), reverse=True):
        if size <= free:
            free, want = free - size, [*want, f"p{size}"]
    assert rig.world.due() == want


@pytest.mark.parametrize("asks", [{"mem": 1}, {"percent": 1}], ids=str)
def test_a_gap_of_one_mib_is_given_out(asks):
    rig = Stepper()
    rig.add("a", 1)
    rig.start("a", waiter("most", mem=99), waiter("rest", mem=1))
    rig.wait(waiter("p", **asks), *members("g", 2, mem=1))
    rig.world.due()
    rig.world.end("rest")
    assert rig.world.due() == ["p"]


def test_a_higher_pod_takes_only_the_turn_that_is_in_its_way_whoever_else_runs():
    rig = Stepper(1, 1)
    rig.add("c", 1)
    rig.start("c", waiter("highest", priority=9, gpu=1))
    rig.wait(waiter("low1", gpu=1), waiter("low2", gpu=1))
    rig.world.end("a0", "b0")
    rig.world.due()
    rig.filter(waiter("high", priority=5, gpu=1))
    assert (rig.world.due(), len(rig.held())) == (["high"], 2)


def test_a_pod_that_gave_way_gets_the_rest_of_the_room_before_those_behind_it():
    rig = Stepper(1)
    rig.wait(
        waiter("first", age=9, priority=1, mem=40), waiter("second", age=5, priority=1, mem=41)
    )
    rig.wait(waiter("last", mem=42))
    rig.world.end("a0")
    assert rig.world.due() == ["first", "second"]
    rig.world.offer(waiter("high", priority=5, mem=50))
    rig.world.due()
    assert rig.held().keys() == {"high", "first"}


JOINS = {
    "one that names gpubus": ({}, True),
    "not one that is gated": ({"schedulingGates": [{}]}, False),
    "nor one of another scheduler that has not asked": ({"schedulerName": "other"}, False),
}


@pytest.mark.parametrize(("spec", "joins"), JOINS.values(), ids=list(JOINS))
def test_which_pods_join_the_queue_from_the_watch(spec, joins):
    rig, manifest = Stepper(1), waiter("new", gpu=1)
    rig.world.offer(manifest | {"spec": manifest["spec"] | spec})
    assert rig.order() == []  # While nobody else waits, no order is at stake.
    rig.wait(waiter("old", age=9, gpu=1))
    assert rig.order() == ["old", "new"][: 1 + joins]
    rig.stop("new")
    assert (rig.order(), list(rig.scheduler.queue.entries)) == (["old"], ["uid-old"])


def test_a_pod_that_joins_a_gang_or_leaves_it_stands_in_line_once():
    rig, gang = Stepper(2), members("g", 2, gpu=1)
    rig.wait(waiter("g0", gpu=1), gang[1])
    assert rig.order() == ["g0"]
    rig.world.offer(gang[0])
    assert rig.order() == ["g"]
    rig.world.offer(waiter("g0", gpu=1))
    assert rig.order() == ["g0"]
    rig.world.end("g0", "g1")
    assert (rig.order(), rig.scheduler.queue.readiness, rig.scheduler.queue.lines) == ([], {}, {})


def lending():
    """Team x has no guarantee and has borrowed one of y's two cards. A third card is free."""
    rig, unit = Stepper(), {"key": "nvidia.com/gpumem"}
    rig.quotas(elastic("x", 0, **unit), elastic("y", 200, **unit))
    rig.add("a", 2)
    rig.add("b", 1)
    rig.start("a", member("x0", gpu=1))
    return rig


def test_quota_that_an_owner_waited_for_is_lent_again_once_it_has_gone():
    rig = lending()
    rig.wait(member("y", gpu=2))
    rig.world.due()
    assert rig.filter(member("x1", gpu=1), ["b"]) == []
    rig.world.end("x1")
    rig.world.end("y")
    rig.world.due()
    assert rig.filter(member("x2", gpu=1)) == ["a", "b"]


def test_an_owner_that_could_never_run_keeps_no_quota_from_borrowers():
    rig = lending()
    rig.wait(member("y", mem=150))
    assert rig.filter(member("x1", gpu=1)) != []


def test_a_higher_borrower_does_not_take_the_turn_of_a_pod_within_its_guarantee():
    rig = lending()
    rig.quotas(elastic("z", 900, key="nvidia.com/gpumem"))
    rig.start("a", member("x1", gpu=1))
    rig.start("b", member("x2", gpu=1))
    rig.wait(member("y", gpu=1))
    rig.world.end("x2")
    rig.world.due()
    rig.wait(member("x-high", priority=9, gpu=1))
    assert (rig.world.due(), rig.held()) == ([], {"y": "b"})


def test_a_freed_mig_instance_is_given_out_at_once():
    rig, half = Stepper(), {"nvidia.com/mig-3g.40gb": 1}
    rig.node(
        "a", [card(81559, mig=True, mig_profiles=H100)], waiter("x", **half), waiter("y", **half)
    )
    rig.wait(waiter("p", **half))
    rig.world.due()
    rig.world.end("x")
    assert rig.world.due() == ["p"]


def test_a_pod_with_two_containers_needs_only_as_many_empty_cards_as_it_has_at_once():
    rig, manifest = Stepper(2), waiter("p", gpu=1, init=[container("first", gpu=1)])
    rig.wait(manifest)
    rig.world.due()
    rig.world.end("a0")
    assert rig.world.due() == ["p"]


def test_a_gang_of_a_whole_card_and_a_share_needs_only_one_empty_card():
    rig = Stepper(2)
    rig.wait(waiter("g0", gang="g", size=2, gpu=1), waiter("g1", gang="g", size=2, mem=10))
    rig.world.end("a0")
    rig.start("a", waiter("share", priority=9, mem=10))
    rig.world.end("a1")
    assert rig.world.due() == ["g0", "g1"]


def test_a_borrower_that_waits_starts_once_the_owner_has_gone():
    rig = lending()
    rig.wait(member("y", gpu=2), member("x1", gpu=1))
    assert rig.world.due() == []
    rig.world.end("y")
    assert rig.world.due() == ["x1"]
