"""For whom room is held, from whom, and where."""

from unittest.mock import patch

import pytest

from consumers.placement.trial import Trial
from gpubus.inputs.nodes import GpuSpec
from tests.support.gangs import commit, gather, members
from tests.support.manifests import waiter
from tests.support.quotas import capped, elastic, member
from tests.support.site import HOST, NEVER, Site, job, near
from tests.support.stepping import Stepper
from tests.support.world import card

HOURS = 3600
MIB = {"key": "nvidia.com/gpumem"}


def nodes_held(rig, **options):
    found = rig.earmarks(**options)
    return {name: "".join(dict.fromkeys(uuid[0] for uuid in each)) for name, each in found.items()}


def occupied(*nodes, host=None):
    """Each node has four cards. It is given as its pods, each as its age and its limits."""
    rig = Stepper()
    for name, pods in zip("abcd", nodes, strict=False):
        rig.add(name, 4, host=host, labels={HOST: name})
        for number, (age, limits) in enumerate(pods):
            rig.start(name, waiter(f"{name}{number}", **limits), age=age)
    return rig


def cards(*ages):
    return [(age, {"gpu": 1}) for age in ages]


def shares(*sizes, age=100):
    return [(age, {"mem": size}) for size in sizes]


CHOICES = {
    "fewer pods have to end": ({"gpu": 4}, cards(100, 100), cards(100)),
    "the pods are younger": ({"gpu": 4}, cards(900, 900), cards(800, 800)),
    "two young pods and not one old": ({"gpu": 4}, cards(900), cards(100, 100)),
    "among the very young their number counts": ({"gpu": 4}, cards(0, 0), cards(59)),
    "but only for a minute": ({"gpu": 4}, cards(61), cards(0, 0)),
    "more cards are free already": ({"gpu": 3}, cards(99, 99, 99, 99), cards(100, 100)),
    "only empty cards count for whole ones": ({"gpu": 2}, shares(51, 51, 51, 51), cards(100, 100, 100)),
    "a share needs one large gap": ({"percent": 60}, shares(70, 70, 70, 70), [*shares(100, 100, 100), *shares(50)]),
    "shares of two cards need much free in all": ({"gpu": 2, "percent": 60}, shares(100, 100, 100, 50), shares(75, 75, 75, 75)),
    "one more card is needed, and not two": ({"gpu": 2}, cards(100, 100, 100, 100), cards(250, 250, 250)),
    "unless its pods are more than twice as old": ({"gpu": 2}, cards(300, 300, 300), cards(100, 100, 100, 100)),
    "a share in MiB counts as half a card": ({"mem": 60}, shares(100, 100, 100, 100, age=0), shares(55, 55, 55, 55)),
    "one pod of two cards, and not two of one": ({"gpu": 4}, cards(100, 100), [(100, {"gpu": 2})]),
}  # fmt: skip


@pytest.mark.parametrize(("asks", "worse", "better"), CHOICES.values(), ids=list(CHOICES))
@pytest.mark.parametrize("want", "ab")
def test_room_is_held_where_the_least_and_the_youngest_have_to_end(asks, worse, better, want):
    rig = occupied(*([better, worse] if want == "a" else [worse, better]))
    rig.wait(waiter("big", priority=5, **asks))
    assert nodes_held(rig) == {"big": want}


def test_the_choice_follows_the_pods_that_end_and_the_nodes_that_come():
    rig = occupied(cards(9, 9), cards(9, 9, 9))
    rig.wait(waiter("big", priority=5, gpu=4))
    assert nodes_held(rig) == {"big": "a"}
    rig.world.end("b0", "b1")
    assert nodes_held(rig) == {"big": "b"}
    for number in range(70):  # The index grows.
        rig.add(f"n{number}", 1)
    assert nodes_held(rig) == {"big": "b"}


def test_the_cards_that_are_nearest_to_free_are_held():
    rig = Stepper()
    rig.node("a", [100, 400, 100])
    for name, (at, size) in {"x": (0, 60), "y": (1, 300), "z": (2, 30)}.items():
        rig.start("a", waiter(name, mem=size, annotations={"nvidia.com/use-gpuuuid": f"a-{at}"}))
    rig.wait(waiter("big", priority=5, gpu=2))
    assert rig.earmarks() == {"big": ["a-0", "a-2"]}


def test_each_job_holds_other_room_and_the_cheapest_that_is_left():
    rig = occupied(cards(9, 9, 9), cards(9, 9, 9, 9), cards(99, 99, 99, 99))
    rig.wait(*(waiter(f"p{n}", priority=5, gpu=2) for n in range(7)))
    found = rig.earmarks()
    assert len({uuid for each in found.values() for uuid in each}) == 12
    assert nodes_held(rig) == dict(zip([f"p{n}" for n in range(6)], "ababcc", strict=True))


def test_a_gangs_members_spread_to_where_the_least_has_to_end():
    rig = occupied(cards(9, 9, 9), cards(9, 9, 9), cards(9, 9, 9, 9))
    rig.wait(*members("g", 2, priority=5, gpu=2))
    assert nodes_held(rig) == {"g": "ab"}


@pytest.mark.parametrize("resource", ["cpu", "memory"])
def test_room_is_held_only_where_no_pod_without_gpus_is_in_the_way(resource):
    def needing(name, amount, **options):
        manifest = waiter(name, **options)
        amount = f"{amount}Gi" if resource == "memory" else str(amount)
        manifest["spec"]["containers"][0]["resources"]["requests"] = {resource: amount}
        return manifest

    rig, host = Stepper(), {"cpu": "8", "memory": "8Gi"}
    for number in range(20):
        rig.add(f"n{number}", 1, host=host)
        rig.start(f"n{number}", needing(f"plain{number}", 4, priority=9))
    rig.add("a", 2, host=host)
    rig.start("a", needing("x", 8, gpu=1, priority=9), age=HOURS)
    rig.turn_away(needing("big", 8, priority=5, gpu=1))
    assert nodes_held(rig) == {"big": "a"}


def test_the_first_32_jobs_of_each_priority_hold_room():
    rig = Stepper()
    rig.add("a", 40)
    rig.start("a", waiter("x", gpu=40, priority=9))
    rig.wait(waiter("high", priority=6, gpu=1))
    rig.wait(*(waiter(f"p{n:02}", priority=5, mem=98 + n % 2) for n in range(34)))
    assert list(rig.earmarks()) == ["high", *(f"p{n:02}" for n in range(32))]


def test_a_job_that_cannot_hold_room_leaves_the_rest_to_those_behind():
    rig = Stepper(3)
    rig.wait(*(waiter(f"huge{n}", priority=5, age=99, gpu=4) for n in range(33)))
    rig.wait(waiter("first", priority=6, gpu=2), waiter("second", priority=6, gpu=2))
    rig.wait(waiter("small", priority=5, gpu=1))
    assert list(rig.earmarks()) == ["first", "small"]


@pytest.mark.parametrize(("priority", "age", "starts"), [(6, 0, True), (5, 0, True), (5, 99, True), (4, 99, False)])  # fmt: skip
def test_a_young_job_holds_room_only_from_lower_priorities(priority, age, starts):
    rig = Stepper(2)
    rig.wait(
        waiter("big", priority=5, age=9, gpu=2), waiter("p", priority=priority, age=age, gpu=1)
    )
    rig.world.end("a0")
    assert rig.world.due() == ["p"] * starts


@pytest.mark.parametrize(("age", "starts"), [(14 * HOURS, True), (12 * HOURS, False), (0, False)])
def test_an_overdue_job_holds_room_only_from_those_behind_it(age, starts):
    rig = Stepper(2)
    rig.wait(waiter("big", age=13 * HOURS, gpu=2), waiter("p", age=age, gpu=1))
    rig.world.end("a0")
    assert rig.world.due() == ["p"] * starts


def test_only_the_oldest_overdue_job_of_each_set_of_nodes_holds_room_from_its_equals():
    rig = occupied(*[cards(9, 9, 9, 9)] * 2)
    for number, (node, count) in enumerate([("a", 2), ("a", 2), ("a", 1), ("b", 2), (None, 2)]):
        manifest = waiter(f"p{number}", age=20 * HOURS - number, gpu=count, on=node)
        assert rig.filter(manifest, node and [node]) == []
    assert nodes_held(rig, from_equals=True) == {"p0": "a", "p3": "b"}
    assert list(rig.earmarks()) == ["p0", "p3", "p1", "p4"]


@pytest.mark.parametrize(("free", "want"), [(3, 0), (4, 1), (5, 2), (6, 2)])
def test_a_job_of_ten_minutes_holds_room_while_twice_its_cards_are_free_beside_other_holds(free, want):  # fmt: skip
    rig = Stepper(*[2] * 6)
    rig.wait(waiter("p", age=700, gpu=2), waiter("q", age=600, gpu=2), waiter("young", gpu=2))
    rig.world.end(*(f"{node}0" for node in "abcdef"[:free]))
    assert list(rig.earmarks(from_equals=True)) == ["p", "q"][:want]


NARROW = {
    "a model": ({"annotations": {"nvidia.com/use-gputype": "T4"}}, card(100, "A10"), {"pool": "x"}),
    "a selector": ({"spec": {"nodeSelector": {"pool": "x"}}}, 100, {}),
}


@pytest.mark.parametrize(("wants", "other", "labels"), NARROW.values(), ids=list(NARROW))
@pytest.mark.parametrize("own", [2, 3])
def test_only_cards_that_a_job_accepts_count_as_spare(wants, other, labels, own):
    rig = Stepper()
    rig.add("a", 2, labels={"pool": "x"})
    rig.start("a", waiter("x", gpu=1))
    rig.node("other", [other] * 8, labels=labels)
    for number in range(own):
        rig.add(f"small{number}", 1, labels={"pool": "x"})
    rig.turn_away(waiter("big", age=700, gpu=2, **wants))
    rig.filter(rig.world.manifests["big"], [name for name in rig.nodes if name != "other"])
    assert list(rig.earmarks(from_equals=True)) == ["big"] * (own == 3)


def test_no_more_is_held_for_a_team_than_its_quota_lets_it_take():
    rig = Stepper(8)
    rig.quotas(capped("x", mem=250), capped("y", mem=900))
    rig.wait(*(member(f"{team}{n}", priority=5, gpu=1) for team in "xy" for n in range(3)))
    assert sorted(rig.earmarks()) == ["x0", "x1", "y0", "y1", "y2"]


def test_a_team_is_ahead_of_others_only_as_far_as_its_guarantee_goes():
    rig = Stepper(8)
    rig.quotas(elastic("x", 200, **MIB), elastic("y", 900, **MIB))
    rig.wait(*(member(f"x{n}", gpu=1) for n in range(4)))
    assert list(rig.earmarks()) == ["x0", "x1"]


def test_a_job_that_has_a_claim_holds_no_other_room():
    rig = Stepper(2, 2)
    rig.wait(waiter("urgent", priority=5, gpu=2))
    assert list(rig.earmarks()) == ["urgent"]
    rig.carry_out(rig.eviction())
    assert rig.earmarks() == {}


def test_a_job_holds_room_as_soon_as_a_node_could_take_it():
    rig = Stepper(1)
    rig.wait(waiter("big", priority=5, gpu=2))
    assert rig.earmarks() == {}
    rig.add("b", 2)
    rig.start("b", waiter("x", priority=9, gpu=1))
    assert nodes_held(rig) == {"big": "b"}


def test_a_job_holds_room_within_ten_seconds_of_a_plain_pods_end():
    rig = Stepper(2, host={"cpu": "8"})
    rig.start("a", waiter("plain", priority=9, cpu=8))
    rig.turn_away(waiter("big", priority=5, gpu=2, cpu=1))
    assert rig.earmarks() == {}
    rig.world.end("plain")
    rig.later(10)
    assert nodes_held(rig) == {"big": "a"}


def test_the_neighbour_that_a_job_needs_keeps_its_card():
    rig = occupied(cards(9, 9, 9, 9), cards(1))
    rig.world.update("a2", metadata={"labels": {"app": "cache"}})
    (kept,) = rig.view.ledger.get("uid-a2").loads
    for count in (3, 4):
        rig.filter(waiter(f"p{count}", priority=count, gpu=count, spec=near("cache")), ["a"])
    assert rig.earmarks() == {"p3": sorted({f"a-{n}" for n in range(4)} - {kept})}


def test_a_replacement_holds_a_card_that_its_fellows_do_not_have():
    rig, gang = Stepper(), members("g", 2, gpu=1)
    rig.add("a", 2)
    gather(rig.world, gang)
    commit(rig.world, gang)
    rig.stop("g1")
    rig.wait(waiter("again", gang="g", size=2, gpu=1))
    assert rig.earmarks(from_equals=True) == {"again": [*rig.view.ledger.get("uid-g1").loads]}


def test_a_job_is_told_of_the_holds_that_bind_it_and_operators_of_those_that_bind_anyone():
    rig = Stepper(6)
    rig.wait(waiter("high", priority=5, gpu=2), waiter("overdue", age=13 * HOURS, gpu=2))
    rig.wait(waiter("last", gpu=1))
    rig.world.due()
    allocator, jobs = rig.scheduler.allocator, rig.scheduler.queue.jobs

    def names(job=None):
        return [each.job.pods[0].name for each in allocator.ranking.binding(0, job)]

    assert [names(jobs[f"uid-{n}"]) for n in ("high", "overdue")] == [[], ["high"]]
    assert names() == names(jobs["uid-last"]) == ["high", "overdue"]
    rig.wait(waiter("lowest", priority=-1, gpu=9))
    assert names() == ["high", "overdue", "last"]


def test_room_that_a_hold_leaves_goes_to_the_pod_that_it_kept_out():
    rig = occupied(cards(9, 9, 9), cards(99, 99, 99, 99))
    rig.wait(waiter("big", priority=5, gpu=4))
    assert rig.filter(waiter("low", gpu=1, on="a"), ["a"]) == []
    rig.wait(*members("peer", 2, priority=5, gpu=1))
    assert rig.world.due() == []
    rig.world.end("peer0", "peer1")
    rig.world.end("big")
    assert rig.world.due() == ["low"]


def test_a_pod_that_becomes_overdue_gets_the_room_that_was_held_from_it():
    rig = Stepper(2, 2, 2, 2, reserve_after_s=1000)
    rig.wait(waiter("big", age=700, gpu=2))
    rig.world.end("a0", "b0", "c0", "d0")
    (node,) = nodes_held(rig, from_equals=True)["big"]
    rig.edit(node, labels={HOST: node})
    assert rig.filter(waiter("small", age=990, gpu=1, on=node), [node]) == []
    rig.later(9)
    assert rig.world.due() == []
    rig.later(1)
    assert rig.world.due() == ["small"]


def test_a_hold_does_not_bind_an_equal_even_once_a_lower_pod_has_met_it():
    rig = Stepper(2)
    rig.wait(waiter("big", priority=5, gpu=2), waiter("low", gpu=1))
    rig.world.end("a0")
    assert list(rig.earmarks()) == ["big"]
    equal = rig.scheduler.queue.job_of(rig.world.offer(waiter("equal", priority=5, gpu=1)))
    assert rig.scheduler.ranking.binding(0, equal) == []


def test_a_node_is_passed_over_once_too_much_of_it_is_held():
    rig = Stepper()
    for number in range(20):
        rig.add(f"n{number:02}", 2)
        rig.start(f"n{number:02}", waiter(f"x{number}", priority=9, gpu=2), age=number)
    rig.wait(*(waiter(f"p{n:02}", priority=5, gpu=2) for n in range(20)))
    with patch.object(Trial, "ways", autospec=True, side_effect=Trial.ways) as fits:
        assert len(rig.earmarks()) == 20
    assert fits.call_count <= 21


@pytest.mark.parametrize("asker", ["binding", "all_earmarks"])
def test_what_is_held_is_told_as_it_is_now_even_between_steps(asker):
    rig = occupied(cards(9, 9), cards(9, 9, 9))
    rig.wait(waiter("big", priority=5, gpu=4))
    assert nodes_held(rig) == {"big": "a"}
    rig.world.end("b0", "b1")
    (found,) = getattr(rig.scheduler.ranking, asker)(1)
    assert found.charges[0].node == "b"


def test_a_borrower_holds_room_for_all_that_it_may_borrow():
    rig = Stepper(8)
    rig.quotas(elastic("x", 0, 200, **MIB), elastic("y", 900, **MIB))
    rig.wait(*(member(f"x{n}", gpu=1) for n in range(3)))
    assert list(rig.earmarks()) == ["x0", "x1"]


def test_jobs_that_are_over_quota_use_up_neither_the_32_holds_nor_the_eight_first_places():
    rig = Stepper(2)
    rig.quotas(capped("x", mem=0))
    rig.wait(*(member(f"x{n}", age=900, gpu=2) for n in range(32)))
    rig.wait(member("y-two", age=700, gpu=2), member("y-one", gpu=1))
    assert (rig.order()[:2], list(rig.earmarks())) == (["y-two", "y-one"], ["y-two"])


def test_a_gang_of_unlike_members_holds_room_where_each_can_be():
    rig = occupied(cards(9, 9, 9, 9), cards(99, 99, 99, 99))
    for number, node in enumerate("ab"):
        rig.filter(waiter(f"g{number}", gang="g", size=2, priority=5, gpu=1, on=node), [node])
    assert nodes_held(rig) == {"g": "ab"}


def test_a_device_is_held_on_a_node_that_has_it_among_many_that_have_not():
    rig = Stepper()
    for number in range(20):
        rig.add(f"n{number}", 1)
    rig.add("a", 1, host={"rdma/hca": "1"})
    rig.start("a", waiter("x", priority=9, gpu=1), age=HOURS)
    rig.filter(waiter("big", priority=5, gpu=1, **{"rdma/hca": 1}), ["a"])
    assert nodes_held(rig) == {"big": "a"}


def test_a_start_in_the_future_counts_as_now_and_so_does_none():
    rig = occupied(cards(-HOURS, 100), cards(10), cards())
    rig.world.offer(waiter("starting", gpu=1))
    rig.world.bind("starting", "c")
    rig.wait(*(waiter(f"p{n}", priority=5, gpu=4) for n in range(3)))
    assert nodes_held(rig) == {"p0": "c", "p1": "b", "p2": "a"}


def test_among_equally_free_cards_the_one_with_fewer_pods_is_held():
    rig = Stepper()
    rig.add("a", 2)
    for name, (at, size) in {"x": (0, 25), "y": (0, 25), "z": (1, 50)}.items():
        rig.start("a", waiter(name, mem=size, annotations={"nvidia.com/use-gpuuuid": f"a-{at}"}))
    rig.wait(waiter("big", priority=5, gpu=1))
    assert rig.earmarks() == {"big": ["a-1"]}


@pytest.mark.parametrize("size", [1, 2], ids=["pod", "gang"])
@pytest.mark.parametrize("nodes", [1, 2], ids=["filter alone", "with prioritize"])
def test_no_later_check_moves_a_share_onto_an_earmarked_card(size, nodes):
    cards = [GpuSpec(model=model, memory_mib=16384, reserved_mib=0) for model in "XY"]
    site = Site(*[cards, cards[1:]][:nodes], shortlist_over=0)
    only_x = {"nvidia.com/use-gputype": "X"}
    packed = {f"hami.io/{each}-scheduler-policy": "binpack" for each in ("gpu", "node")}
    site.submit(job("old", mem=8192, annotations=only_x))
    site.submit(job("big", gpu=1, priority=5, spec=NEVER, annotations=only_x))
    site.submit(job("small", size, mem=4096, annotations=packed))
    assert [card.load.memory_mib for card in site.view.node("a").cards] == [8192, 4096 * size]


def test_a_job_that_is_owed_memory_does_not_keep_compute_from_being_lent():
    site, cores = Site(1, 2), "nvidia.com/gpucores"
    site.apply(elastic("owner", least=16), elastic("lender", least=200, key=cores))
    site.apply(elastic("borrower", least=0, key=cores))
    site.submit(job("other", gpu=1, on="a"), job("owner/owed", gpu=1, on="a", spec=NEVER))
    site.submit(job("borrower/w", gpu=2, on="b"))
    assert site.nodes_of("w") == "b"
