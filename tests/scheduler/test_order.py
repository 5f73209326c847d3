"""Each rule of the queue's order, at its edge."""

import pytest

from tests.support.gangs import commit, gather, members
from tests.support.manifests import waiter
from tests.support.quotas import capped, elastic, member
from tests.support.stepping import Stepper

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


def test_a_team_goes_first_only_until_it_has_used_up_its_guarantee():
    rig, card = Stepper(1), {"key": "nvidia.com/gpumem"}
    rig.quotas(elastic("x", 100, **card), elastic("y", 100, **card), elastic("z", 900, **card))
    rig.wait(member("x1", age=9, gpu=1), member("x2", age=8, mem=99), member("y1", gpu=1))
    rig.add("b", 2)
    assert rig.world.due() == ["x1", "y1"]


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
