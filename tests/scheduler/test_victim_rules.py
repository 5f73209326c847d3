"""Whom each rule lets go, and which of several choices is the cheapest."""

import itertools
import random

import pytest

from consumers.scheduler.eviction.drain import leaving, tenants_of
from consumers.state.ledger import Stage
from gpubus.inputs.mig_tables import H100
from pipeline.consent import RECLAIM_ANNOTATION
from tests.support.gangs import members
from tests.support.manifests import waiter
from tests.support.quotas import elastic, member
from tests.support.reclaiming import movable, owned
from tests.support.stepping import Stepper, on_card
from tests.support.use import card_usage, report
from tests.support.world import card

MIB = {"key": "nvidia.com/gpumem"}


def urgent(rig, **asks):
    manifest, free = waiter("urgent", priority=10, **asks), rig.view.node("a").host_free
    rig.turn_away(manifest) if 1000 * asks.get("cpu", 0) > free.cpu_milli else rig.filter(manifest)
    return rig.victims()


def nodes(*pods, width=1, host=None, rig=None):
    """Nodes a, b…, each given as its pods."""
    rig = rig or Stepper()
    for name, manifests in zip("abcdefgh", pods, strict=False):
        rig.add(name, width, host=host)
        rig.start(name, *manifests)
    return rig


def shares(name, *pods):
    return [owned(f"{name}{n}", name, priority=p, mem=size) for n, (p, size) in enumerate(pods)]


COSTS = {
    "the lowest top priority": ([(2, 100)], [(1, 30), (1, 30), (1, 40)]),
    "then the fewest pods": ([(1, 30), (-9, 30), (-9, 40)], [(1, 50), (1, 50)]),
    "then the lowest priorities in all": ([(1, 10), (1, 10)], [(1, 50), (0, 50)]),
    "then the least memory": ([(0, 60)], [(0, 50)]),
}


@pytest.mark.parametrize(("dear", "cheap"), COSTS.values(), ids=list(COSTS))
@pytest.mark.parametrize("step", [1, -1])
def test_the_cheapest_victims_go(dear, cheap, step):
    rig = nodes(*[shares("x", *dear), shares("y", *cheap)][::step])
    assert urgent(rig, gpu=1) == [f"y{n}" for n in range(len(cheap))]


def test_a_pod_under_two_budgets_is_never_chosen_as_the_api_server_would_refuse():
    rig = nodes(shares("x", (0, 100)), shares("y", (5, 100)))
    for name in ("one", "other"):
        rig.budget("x", 9, name=name)
    assert urgent(rig, gpu=1) == ["y0"]


@pytest.mark.parametrize(("others", "want"), [(49, ["single"]), (50, ["pair0-0", "pair0-1"])])
def test_the_search_ends_after_fifty_nodes_that_would_do(others, want):
    rig = Stepper()
    for number in range(others):
        rig.add(f"n{number}", 1)
        rig.start(f"n{number}", *shares(f"pair{number}-", (0, 10), (0, 10)))
    nodes([waiter("single", gpu=1)], [waiter("peer", priority=10, gpu=1)], rig=rig)
    assert urgent(rig, gpu=1) == want


def test_the_nodes_with_the_cheapest_pods_are_among_those_fifty():
    rig = Stepper()
    for number in range(51):
        rig.add(f"n{number}", 1)
        rig.start(f"n{number}", *shares(f"x{number}-", (1, 50), (2, 50)))
    rig.add("z", 1)
    rig.start("z", *shares("y", (0, 50), (3, 50)))
    assert urgent(rig, mem=50) == ["y0"]


def enough(pods, gone, mem, cpu):
    left = [pod for pod in pods if pod not in gone]
    gaps = [100 - sum(pod["mem"] for pod in left if pod["card"] == at) for at in range(2)]
    return max(gaps) >= mem and 16 - sum(pod["cpu"] for pod in left) >= cpu


@pytest.mark.parametrize("first", range(0, 60, 6))
def test_under_a_budget_victims_are_found_if_there_are_any_and_none_could_be_spared(first):
    for seed in range(first, first + 6):
        draw, rig = random.Random(seed), nodes([], width=2, host={"cpu": "16"})
        pods = [
            {"name": f"{draw.choice('xy')}{n}", "card": n % 2, "mem": draw.choice([20, 25, 33]), "cpu": draw.choice([1, 2, 3]) - (n < 2), "priority": draw.choice([0, 1, 2, 10])}
            for n in range(6)
        ]  # fmt: skip
        for pod in pods:
            asks = {key: pod[key] for key in ("mem", "cpu", "priority")}
            rig.start(
                "a", owned(pod["name"], pod["name"][0], **asks, **on_card(f"a-{pod['card']}"))
            )
        rig.budget("x", allowed := draw.choice([0, 1, 1, 2]))
        mem, cpu = draw.choice([45, 55, 70]), draw.choice([0, 8, 11])
        lower = [pod for pod in pods if pod["priority"] < 10]
        choices = [
            sorted(pod["name"] for pod in gone)
            for count in range(7)
            for gone in itertools.combinations(lower, count)
            if enough(pods, gone, mem, cpu) and sum(p["name"][0] == "x" for p in gone) <= allowed
        ]
        least = [each for each in choices if not any(set(c) < set(each) for c in choices)]
        assert urgent(rig, mem=mem, cpu=cpu) in (least or [None]), seed


def test_one_pod_with_much_cpu_goes_before_two_with_little():
    pods = [waiter(name, mem=10, cpu=cpu) for name, cpu in {"x": 2, "y": 2, "z": 4}.items()]
    assert urgent(nodes(pods, host={"cpu": "8"}), mem=10, cpu=4) == ["z"]


def test_a_budget_that_allows_one_gets_the_one_that_is_enough():
    rig = nodes(shares("x", (0, 25), (0, 25), (1, 50)))
    rig.budget("x", 1)
    assert urgent(rig, mem=50) == ["x2"]


def test_the_half_of_a_mig_card_with_fewer_instances_is_cleared():
    rig = Stepper()
    rig.node("a", [card(81559, mig=True, mig_profiles=H100)])
    rig.start("a", *(waiter(f"x{n}", **{"nvidia.com/mig-1g.10gb": 1}) for n in range(7)))
    assert len(urgent(rig, **{"nvidia.com/mig-3g.40gb": 1})) == 3


@pytest.mark.parametrize(("allowed", "want"), [(2, ["x0", "x1"]), (1, ["x0", "y0"]), (0, ["y0", "z0"])])  # fmt: skip
def test_the_victims_of_all_members_count_against_a_budget_together(allowed, want):
    x0, x1 = shares("x", (0, 100), (1, 100))
    rig = nodes([x0, *shares("z", (3, 100))], [x1, *shares("y", (2, 100))], width=2)
    rig.budget("x", allowed)
    rig.wait(*members("g", 2, priority=10, gpu=1))
    assert rig.victims() == want


def test_a_gang_uses_free_room_first_and_evicts_only_for_the_rest():
    rig = nodes([waiter("x", gpu=2)], [waiter("peer", priority=10, gpu=1)], [waiter("y", gpu=1)], width=2)  # fmt: skip
    rig.wait(*members("g", 3, priority=10, gpu=1))
    assert rig.victims() == ["y"]


@pytest.mark.parametrize(("cards", "want"), [(1, ["g2"]), (2, ["g0", "g1", "g2"])])
def test_a_gang_can_lose_only_its_surplus_without_going_whole(cards, want):
    rig = nodes([], [], width=2)
    rig.start("b", waiter("peer", priority=10, gpu=1))
    pods = [waiter(f"g{n}", priority=-n, gpu=1) for n in range(3)]
    rig.start("b", pods[0])
    rig.start("a", *pods[1:])
    for manifest, labelled in zip(pods, members("g", 3, size=2), strict=True):
        rig.world.update(manifest["metadata"]["name"], metadata={"labels": labelled["metadata"]["labels"]})  # fmt: skip
    assert urgent(rig, gpu=cards) == want


def teams(*pods, width=1, **guarantees):
    rig = Stepper()
    rig.quotas(elastic("w", 9999, **MIB), *(elastic(t, n, **MIB) for t, n in guarantees.items()))
    return nodes(*pods, width=width, rig=rig)


def owner(rig, name="o", **asks):
    rig.wait(member(name, **asks or {"gpu": 1}))
    return rig.victims()


@pytest.mark.parametrize("step", [1, -1])
def test_among_borrowers_the_furthest_over_loses_and_then_the_lowest_and_the_newest(step):
    def loser(*pods, ages=(9, 9, 9), **guarantees):
        rig = teams(*[[]] * len(pods), o=100, **guarantees)
        for node, manifest, age in zip("abc"[: len(pods)][::step], pods, ages, strict=False):
            rig.start(node, manifest, age=age)
        return owner(rig)

    x0, x1, y0 = member("x0", gpu=1), member("x1", priority=1, gpu=1), member("y0", priority=5, mem=90)  # fmt: skip
    assert loser(x0, x1, y0, x=50, y=0) == ["y0"]
    assert loser(x0, x1, ages=(99, 1), x=0) == ["x0"]
    assert loser(x0, member("x1", gpu=1), ages=(99, 1), x=0) == ["x1"]


def test_how_far_a_team_is_over_is_a_part_of_its_guarantee():
    pods = [[member(f"x{n}", gpu=1)] for n in range(5)] + [[member(f"y{n}", gpu=1)] for n in range(2)]  # fmt: skip
    assert owner(teams(*pods, o=100, x=300, y=100)) == ["y0"]


@pytest.mark.parametrize(("least", "want"), [(199, ["x0"]), (200, None)])
def test_a_pod_that_straddles_its_teams_guarantee_can_be_taken(least, want):
    assert owner(teams([member("x0", gpu=1)], [member("x1", gpu=1)], o=100, x=least)) == want


def test_what_a_team_is_already_giving_back_is_not_taken_twice():
    rig = teams([member("x0", gpu=1)], [member("x1", gpu=1)], o=200, x=100)
    rig.wait(member("o1", gpu=1), member("o2", mem=99))
    rig.carry_out(rig.eviction())
    assert rig.victims(after=5) is None


PRIORITY = {
    "an owner takes what is borrowed": ({"o": 100, "x": 0}, "x", True),
    "but no guarantee": ({"o": 100, "x": 100}, "x", False),
    "an owner takes from a pod of no team": ({"o": 100}, "x", True),
    "a borrower takes from its own team": ({"o": 0}, "o", True),
    "but from no other": ({"o": 0, "x": 0}, "x", False),
    "nor from a pod of no team": ({"o": 0}, "x", False),
    "a pod of no team takes what is borrowed": ({"x": 0}, "x", True),
    "but no guarantee either": ({"x": 100}, "x", False),
}


@pytest.mark.parametrize(("guarantees", "whose", "goes"), PRIORITY.values(), ids=list(PRIORITY))
def test_what_priority_can_do_between_teams(guarantees, whose, goes):
    rig = teams([member(f"{whose}-low", gpu=1)], **guarantees)
    assert bool(owner(rig, priority=5, gpu=1)) == goes


@pytest.mark.parametrize(("allowed", "size", "blocks"), [(0, 100, True), (1, 100, False), (0, 101, False)])  # fmt: skip
def test_a_budget_is_blamed_only_if_it_alone_keeps_an_owner_waiting(allowed, size, blocks):
    borrower = member("x0", mem=50)
    borrower["metadata"]["labels"]["app"] = "x"
    rig = teams([borrower], o=200, x=0)
    rig.budget("x", allowed, namespace="x")
    rig.wait(member("o1", age=9, mem=size), member("o2", mem=size))
    rig.actions()
    queue = rig.scheduler.queue
    assert queue.budget_blocks(queue.jobs["uid-o2"]) == blocks
    rig.budget("x", 1, namespace="x")
    rig.actions(after=2)
    assert not queue.budget_blocks(queue.jobs["uid-o1"])


QUOTA_VICTIMS = {
    "the smallest of those that are enough alone": ([(0, 20), (0, 40), (0, 30), (0, 10)], 25, ["x2"]),
    "the one that does most, and then the least": ([(0, 10), (0, 20), (0, 30), (0, 40)], 60, ["x1", "x3"]),
    "even for the last MiB": ([(0, 99), (0, 1)], 100, ["x0", "x1"]),
    "none if the lower ones are too few": ([(0, 20), (10, 80)], 21, None),
}  # fmt: skip


@pytest.mark.parametrize(("pods", "size", "want"), QUOTA_VICTIMS.values(), ids=list(QUOTA_VICTIMS))
def test_who_goes_for_a_quota_that_is_used_up_beside_free_cards(pods, size, want):
    rig = nodes([], [])
    rig.quotas(elastic("default", 100, 100, **MIB))
    rig.start("a", *shares("x", *pods))
    assert urgent(rig, mem=size) == want


def idle_for(seconds, **options):
    notebook = owned("nb", gpu=1, annotations={RECLAIM_ANNOTATION: "1m"}, **options)
    rig = nodes([notebook])
    report(rig.world, card_usage(0, nb=(10, 0)), times=seconds // 10 + 1)
    return rig


def test_an_idle_pod_goes_once_its_time_is_up_though_the_job_came_before():
    rig = idle_for(50)
    rig.wait(waiter("job", gpu=1))
    assert rig.victims() is None
    report(rig.world, card_usage(0, nb=(10, 0)))
    assert rig.victims() == ["nb"]


@pytest.mark.parametrize(("after", "evicts"), [(449, False), (450, True)])
def test_an_idle_pods_replacement_is_expected_for_seven_minutes_after_its_grace(after, evicts):
    rig = idle_for(60)
    rig.wait(waiter("job", gpu=1))
    rig.carry_out(rig.eviction())
    rig.later(after)
    assert rig.world.offer(owned("nb-2", "nb", gpu=1)).may_preempt == evicts


def scattered(*movers, **settings):
    """Nodes of two cards. One is taken on each, by a pod that can move."""
    return nodes([owned("fixed", gpu=1)], *([each] for each in movers), width=2, rig=Stepper(**settings))  # fmt: skip


@pytest.mark.parametrize(("after", "want"), [(3599, None), (3600, ["y"])])
def test_a_move_counts_for_an_hour(after, want):
    rig = scattered(movable("x", gpu=1), moves_per_hour=1)
    rig.wait(waiter("big", gpu=2))
    rig.carry_out(rig.eviction())
    rig.world.end("big", "x")
    rig.later(after)
    rig.start("b", movable("y", gpu=1))
    rig.wait(waiter("next", gpu=2))
    assert rig.victims() == want


def test_other_evictions_and_a_move_that_failed_do_not_count_as_moves():
    rig = scattered(movable("x", gpu=1), moves_per_hour=1)
    rig.add("c", 1)
    rig.start("c", waiter("low", priority=-1, gpu=1))
    rig.wait(waiter("first", gpu=1, **on_card("c-0")))
    rig.carry_out(rig.eviction())
    rig.wait(waiter("big", gpu=2))
    rig.carry_out(rig.eviction(), only=[], failed=True)
    assert rig.victims(after=2) == ["x"]


@pytest.mark.parametrize(("age", "want"), [(12 * 3600 - 1, None), (12 * 3600, ["x"])])
def test_a_pod_that_was_moved_is_left_in_peace_for_twelve_hours(age, want):
    rig, mover = scattered(), movable("x", gpu=1)
    mover["metadata"]["annotations"]["gpubus.io/replaces"] = "moved"
    rig.add("b", 2)
    rig.start("b", mover, age=age)
    rig.wait(waiter("big", gpu=2))
    assert rig.victims() == want


def test_two_movers_do_not_count_on_the_same_room():
    rig = nodes([movable("x", mem=30), movable("y", mem=30)], [owned("fixed", mem=50)], [owned("other", mem=80)])  # fmt: skip
    rig.wait(waiter("big", gpu=1))
    assert rig.victims() is None
    rig.world.end("other")
    rig.start("c", owned("smaller", priority=1, mem=70))
    assert rig.victims(after=2) == ["x", "y"]


def drained(rig, *uuids):
    found = leaving(rig.view, tenants_of(rig.view, "a", uuids), force=False)
    return [([c.pod[8:] for c in each.charges], len(each.victims), each.obstacle) for each in found]


def test_a_drain_says_of_each_pod_what_stops_it():
    rig = nodes([owned(f"x{n}", "x", gpu=1, **on_card(f"a-{n}")) for n in range(3)], width=5)
    rig.filter(waiter("held", gpu=1, **on_card("a-3")))
    rig.placer.begin_bind(rig.world.offer(waiter("binds", gpu=1)), "a", now=0)
    rig.budget("x", 1)
    rig.stop("x0")
    assert rig.view.ledger.get("uid-held").stage is Stage.HELD
    assert drained(rig, "a-2") == [(["x2"], 1, "")]
    assert drained(rig, *(f"a-{n}" for n in range(5))) == [
        (["binds"], 0, "it is being bound"),
        (["x0"], 0, ""),
        (["x1"], 1, ""),
        (["x2"], 0, "the disruption budget default/x does not let it go now"),
    ]


def test_a_drain_takes_a_gangs_members_together_and_those_on_the_cards_last():
    rig = nodes([owned(f"g{n}", "g", gpu=1, **on_card(f"a-{n}")) for n in range(2)], width=2)
    for name in ("g0", "g1"):
        rig.world.update(name, metadata={"labels": members("g", 2)[0]["metadata"]["labels"] | {"app": "g"}})  # fmt: skip
    (found,) = leaving(rig.view, tenants_of(rig.view, "a", ["a-0"]), force=False)
    assert found.victims == ["uid-g1", "uid-g0"]
    rig.budget("g", 1)
    text = "the disruption budget default/g does not let all 2 pods of its gang go now"
    assert drained(rig, "a-0", "a-1") == [(["g0", "g1"], 0, text)]


def test_a_gang_counts_for_a_quota_by_what_it_frees_for_each_of_its_pods():
    rig = nodes([], [])
    rig.quotas(elastic("default", 100, 100, **MIB))
    rig.start("a", *shares("g", (0, 20), (0, 20)), *shares("x", (0, 30), (0, 30)))
    for name in ("g0", "g1"):
        rig.world.update(name, metadata={"labels": members("g", 2)[0]["metadata"]["labels"]})
    assert urgent(rig, mem=50) == ["x0", "x1"]


@pytest.mark.parametrize(("most", "want"), [(200, ["small"]), (400, ["large"]), (499, ["large"])])
def test_victims_are_sought_first_on_cards_that_the_quota_can_pay_for(most, want):
    rig = Stepper()
    rig.quotas(elastic("o", most, most, **MIB))
    rig.node("a", [400], waiter("large", gpu=1))
    rig.node("b", [100], waiter("small", priority=1, gpu=1))
    assert owner(rig, priority=5, gpu=1) == want


def test_a_dearer_card_is_taken_if_a_victim_of_the_same_team_pays_for_it():
    rig = Stepper()
    rig.quotas(elastic("o", 500, 500, **MIB))
    rig.node("a", [400], member("o-low", gpu=1))
    rig.node("b", [100], waiter("peer", priority=6, gpu=1))
    assert owner(rig, priority=5, gpu=1) == ["o-low"]


def test_an_owner_takes_back_no_dearer_card_than_it_is_owed():
    rig = teams(o=100, x=0)
    rig.node("a", [400], member("x-large", gpu=1))
    rig.node("b", [100], member("x-small", priority=1, gpu=1))
    assert owner(rig) == ["x-small"]


def test_the_fewest_borrowers_go_before_those_of_the_team_that_is_furthest_over():
    pair, one = [member(f"x{n}", mem=50) for n in range(2)], [member("y0", gpu=1)]
    assert owner(teams(pair, one, [member("y1", priority=1, gpu=1)], o=100, x=0, y=100)) == ["y0"]


def test_a_borrower_that_has_yet_to_start_goes_before_one_that_runs():
    rig = teams([member("x0", gpu=1)], [], o=100, x=0)
    rig.world.offer(member("x1", gpu=1))
    rig.world.bind("x1", "b")
    assert owner(rig) == ["x1"]


def test_a_pod_without_gpus_goes_only_for_priority():
    rig = teams(o=100, x=0)
    rig.add("a", 2, host={"cpu": "8"})
    rig.start("a", member("x0", gpu=1), member("x-plain", cpu=8))
    rig.turn_away(member("o", gpu=1, cpu=1))
    assert rig.victims() is None


def test_a_gang_whose_members_disagree_on_its_size_has_no_surplus():
    rig = nodes(shares("g", (0, 50), (0, 50)))
    for size in (1, 2):
        labels = members("g", size)[0]["metadata"]["labels"]
        rig.world.update(f"g{size - 1}", metadata={"labels": labels})
    assert urgent(rig, mem=50) == ["g0", "g1"]


def test_a_pod_on_a_mig_card_is_not_moved():
    rig, one = Stepper(), {"nvidia.com/mig-1g.10gb": 1}
    for name, make in {"a": movable, "b": owned}.items():
        rig.node(name, [card(81559, mig=True, mig_profiles=H100), 100], make(f"on-{name}", **one))
    rig.wait(waiter("big", **{"nvidia.com/mig-7g.80gb": 1}))
    assert rig.victims() is None


def test_a_gang_goes_back_on_victims_that_leave_no_budget_for_its_next_member():
    rig, (x0, x1) = Stepper(), shares("x", (0, 100), (1, 100))
    rig.node("a", [100] * 3, x0, *shares("y", (0, 100), (3, 100)))
    rig.node("b", [100] * 2, x1, *shares("z", (1, 100)))
    rig.budget("x", 1)
    rig.wait(*members("g", 2, priority=10, gpu=2))
    assert rig.victims() == ["x1", "y0", "y1", "z0"]


@pytest.mark.parametrize(("others", "want"), [(15, ["z0", "z1", "z2"]), (16, None)])
def test_the_search_goes_on_after_choices_that_its_rule_turns_down_but_only_sixteen(others, want):
    """One card has a gap of 55 MiB. It can take either pod of a pair, but not both."""
    rig = nodes([owned("fixed", mem=45)])
    for number in range(others):
        rig.add(f"n{number}", 1)
        rig.start(f"n{number}", *(movable(f"x{number}-{n}", mem=49) for n in range(2)))
    rig.add("z", 1)
    rig.start("z", *(movable(f"z{n}", mem=18) for n in range(3)))
    rig.wait(waiter("big", mem=99))
    assert rig.victims() == want


def test_nobody_goes_whose_team_has_come_within_its_guarantee_since_the_choice():
    rig = teams([member("x0", gpu=1)], [member("x1", mem=10), waiter("peer", priority=1, mem=10)], o=100, x=100)  # fmt: skip
    rig.wait(member("o", gpu=1))
    action = rig.eviction()
    assert action.victims == ["uid-x0"]
    rig.world.end("x1")
    assert not action.needed()


@pytest.mark.parametrize("taker", [member("o", gpu=1), waiter("u", priority=5, gpu=1)], ids=["reclaim", "priority"])  # fmt: skip
@pytest.mark.parametrize("gone", [[], ["small"]])
@pytest.mark.parametrize("ends", [True, False])
def test_a_guarantee_is_checked_before_each_victim_and_the_largest_goes_last(taker, gone, ends):
    """The team has 130 MiB and is guaranteed 95, so it is within that once `large` has gone."""
    elsewhere = [member("x1", priority=9, mem=40), waiter("peer", priority=9, mem=10)]
    victims = [member("large", "x", mem=70), member("small", "x", mem=20)]
    rig = teams(victims, elsewhere, o=100, x=95)
    rig.wait(taker)
    action = rig.eviction()
    assert action.victims == ["uid-small", "uid-large"]
    for name in gone:
        assert action.needed()
        rig.view.pod_evicted(f"uid-{name}")
    if ends:
        rig.world.end("x1")
    assert action.needed() is not ends


def test_a_set_of_borrowers_is_as_dear_as_its_dearest():
    def pair(team, *priorities):
        return [member(f"x{team}{n}", priority=p, mem=50) for n, p in enumerate(priorities)]

    assert owner(teams(pair("a", 0, 5), pair("b", 3, 3), o=100, x=0)) == ["xb0", "xb1"]


def test_an_idle_pod_that_outranks_the_job_does_not_shield_another():
    agrees = {"annotations": {RECLAIM_ANNOTATION: "1m"}, "mem": 50}
    rig = nodes([owned("high", priority=9, **agrees), owned("low", **agrees)])
    report(rig.world, card_usage(0, high=(10, 0), low=(10, 0)), times=8)
    rig.wait(waiter("job", mem=50))
    assert rig.victims() == ["low"]


def test_the_last_half_of_a_mig_card_is_preferred_beside_other_cards_too():
    rig = Stepper()
    rig.node("a", [card(81559, mig=True, mig_profiles=H100), 100], host={"cpu": "7"})
    rig.start("a", *(waiter(f"x{n}", cpu=1, **{"nvidia.com/mig-1g.10gb": 1}) for n in range(7)))
    rig.start("a", waiter("share", mem=1, **on_card("a-1")))
    assert len(urgent(rig, cpu=1, **{"nvidia.com/mig-3g.40gb": 1})) == 3


def test_pods_that_no_budget_covers_are_found_among_many_that_one_does():
    guarded, free = shares("x", *[(0, 5)] * 10), shares("y", *[(1, 5)] * 10)
    rig = nodes([*guarded, *free])
    rig.budget("x", 9)
    found = urgent(rig, mem=50)
    assert (len(found), found[-1][0]) == (10, "y")


def test_a_pod_is_spared_if_the_victim_of_a_later_member_makes_room_for_both():
    rig = nodes([waiter("small", gpu=1)], [])
    rig.start("b", waiter("peer", priority=10, gpu=1))
    rig.node("c", [100] * 2, waiter("large", priority=1, gpu=2))
    rig.wait(*members("g", 2, priority=10, gpu=1))
    assert rig.victims() == ["large"]


def test_a_gang_is_spared_whole_if_a_later_victim_makes_room_for_every_member():
    rig = nodes(shares("v", (0, 100), (0, 100)), width=2)
    for name in ("v0", "v1"):
        rig.world.update(name, metadata={"labels": members("v", 2)[0]["metadata"]["labels"]})
    rig.node("b", [100] * 4, waiter("large", priority=1, gpu=4))
    rig.wait(*members("g", 2, priority=10, gpu=2))
    assert rig.victims() == ["large"]


def test_a_quota_that_is_over_by_a_small_part_of_the_job_takes_the_pod_that_is_just_enough():
    rig = Stepper()
    rig.node("a", [90000] * 2)
    rig.quotas(elastic("default", 80030, 80030, **MIB))
    rig.start("a", *shares("x", (0, 10), (0, 20), (0, 30)))
    assert urgent(rig, mem=80000) == ["x2"]


@pytest.mark.parametrize(("size", "goes"), [(100, True), (101, False)])
def test_a_borrower_takes_exactly_its_fair_part_of_what_is_lent(size, goes):
    """An idle team lends 400. A quarter of all guarantees is o's, and a quarter x's."""
    rig = Stepper()
    rig.quotas(*(elastic(t, n, **MIB) for t, n in {"o": 200, "x": 200, "idle": 400}.items()))
    rig.node("a", [800], member("o0", mem=200), *(member(f"x{n}", mem=100) for n in range(6)))
    assert bool(owner(rig, mem=size)) == goes


def test_a_victim_has_to_take_a_unit_in_which_its_team_is_over():
    rig, both = Stepper(), {"nvidia.com/gpumem": "900", "nvidia.com/gpucores": "0"}
    rig.quotas(elastic("o", 900, **MIB), elastic("x", 0) | {"spec": {"min": both}})
    rig.quotas(elastic("w", 0) | {"spec": {"min": both | {"nvidia.com/gpucores": "900"}}})
    nodes([member("x-plain", mem=60)], [member("x-cores", priority=1, mem=60, cores=10)], rig=rig)
    assert owner(rig) == ["x-cores"]


def test_a_static_pod_is_never_a_victim():
    static = waiter("static", gpu=1, annotations={"kubernetes.io/config.mirror": "x"})
    static["metadata"]["ownerReferences"] = [{"kind": "Node", "uid": "a", "controller": True}]
    assert urgent(nodes([static], [waiter("dearer", priority=5, gpu=1)]), gpu=1) == ["dearer"]
