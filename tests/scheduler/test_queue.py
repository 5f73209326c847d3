"""Who gets freed room, and for whom it is held."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.placement.policies import make_policy
from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import H100
from pipeline.kube.objects import Taint
from tests.support.manifests import pod, waiter
from tests.support.world import World, card, kube_node

HOURS = 3600


def full(*widths, reserve_after_s=12 * HOURS, **options):
    """Nodes a, b… with so many cards, each taken whole by a pod named after it, such as a0."""
    world = World(policy="binpack")
    world.restart(Binpack(), reserve_after_s=reserve_after_s)
    for name, width in zip("abcdef", widths, strict=False):
        world.add_node(name, *[100] * width, **options)
        for index in range(width):
            world.offer(waiter(f"{name}{index}", gpu=1))
            world.bind(f"{name}{index}", name)
    return world


def wait(world, *manifests):
    for manifest in manifests:
        assert world.filter(manifest).passed == []


def said(world, name, message):
    text = f"0/9 nodes are available: {message}."
    world.update(name, status={"conditions": [{"type": "PodScheduled", "status": "False", "message": text}]})  # fmt: skip


def test_a_higher_pod_gets_the_card_whoever_is_asked_first():
    world, low = full(1), [waiter(f"low{n}", age=99, priority=10, mem=25) for n in range(3)]
    wait(world, *low, high := waiter("high", priority=1000, gpu=1))
    world.end("a0")
    wait(world, *low)
    assert world.due() == ["high"]
    assert world.schedule(high) == {"main": [("a-0", 100)]}


def test_a_higher_pod_takes_over_room_that_a_lower_one_has_yet_to_come_for():
    world = full(1)
    wait(world, low := waiter("low", gpu=1))
    world.end("a0")
    assert world.due() == ["low"]
    wait(world, high := waiter("high", priority=5, gpu=1))
    assert world.due() == ["high"]
    wait(world, low)
    assert world.schedule(high) == {"main": [("a-0", 100)]}


def test_the_oldest_of_equals_gets_each_card_and_nobody_else_is_woken():
    world = full(12)
    pods = [waiter(f"p{n}", age=(n * 37) % 100, gpu=1) for n in range(100)]
    wait(world, *pods)
    for index, oldest in enumerate(sorted(pods, key=lambda p: p["metadata"]["creationTimestamp"])[:12]):  # fmt: skip
        world.end(f"a{index}")
        assert world.filter(pods[0]).passed == []
        assert world.due() == [oldest["metadata"]["name"]]
        assert isinstance(world.schedule(oldest), dict)


def stream(world, big):
    """Free each card in turn, with a new small pod asking each time. Returns how many started."""
    started = 0
    for name in [f"{node}{index}" for index in range(8) for node in "abc"]:
        world.end(name)
        if big["metadata"]["name"] in world.due():
            assert isinstance(world.schedule(big), dict)
            return started
        small = waiter(f"after-{name}", gpu=1)
        if isinstance(world.schedule(small), dict):
            world.update(f"after-{name}", status={"startTime": "2027-01-15T08:00:00Z"})
            started += 1
        else:
            world.end(f"after-{name}")
    return None


BIG = {
    "of a higher priority": ({"priority": 5}, 14),
    "past the bound": ({"age": 13 * HOURS}, 14),
    "neither, so it starves for now": ({"age": 60}, None),
}


@pytest.mark.parametrize(("traits", "small_pods"), BIG.values(), ids=list(BIG))
def test_one_node_is_held_for_a_big_pod_and_the_others_stay_in_use(traits, small_pods):
    world = full(8, 8, 8)
    wait(world, big := waiter("big", gpu=8, **traits))
    assert stream(world, big) == small_pods


def test_the_bound_is_a_setting():
    world = full(2, reserve_after_s=30)
    wait(world, waiter("big", age=20, gpu=2))
    world.end("a0")
    assert world.filter(waiter("early", gpu=1)).passed == ["a"]
    world.end("early")
    world.wait(10, beating="a")
    assert world.schedule(waiter("late", gpu=1)) == {Refusal.RESERVED}


@pytest.mark.parametrize(("free", "held"), [(3, False), (4, True)])
def test_after_ten_minutes_room_is_held_while_twice_as_much_is_free(free, held):
    world = full(2, 2, 2, 2)
    wait(world, waiter("big", age=601, gpu=2))
    world.end(*[f"{node}0" for node in "abcd"[:free]])
    assert len(world.filter(waiter("small", gpu=1)).passed) == free - held


def test_cards_that_are_free_on_nodes_too_small_for_it_count_as_spare():
    world = full(2)
    for name in "wxy":
        world.add_node(name, 100)
    wait(world, waiter("big", age=601, gpu=2))
    world.end("a0")
    assert world.filter(waiter("small", gpu=1)).refused == {"a": Refusal.RESERVED}


@pytest.mark.parametrize(("size", "held"), [(1, True), (2, False)])
def test_a_node_that_one_pod_fills_is_the_last_to_be_held_except_for_a_gang(size, held):
    world = full(2)
    for name in "yz":
        world.add_node(name, 100, 100)
        world.schedule(waiter(f"young-{name}", gpu=2))
    for name in ("a0", "a1"):
        world.update(name, status={"phase": "Running", "startTime": "2000-01-01T00:00:00Z"})
    gang = {"gang": "g", "size": size} if size > 1 else {}
    wait(world, *(waiter(f"big{n}", priority=5, gpu=2, **gang) for n in range(size)))
    world.end("a0")
    assert world.filter(waiter("small", gpu=1)).passed == ["a"] * (not held)


def test_only_the_cards_that_are_needed_are_held():
    world = World(policy="binpack")
    world.add_node("a", 100, 100)
    for name, size in {"x": 70, "y": 40}.items():
        world.schedule(pod(name, mem=size))
    wait(world, waiter("whole", priority=5, gpu=1))
    assert world.schedule(waiter("fits-beside-x", mem=30)) == {"main": [("a-0", 30)]}
    assert world.schedule(waiter("would-fill-y", mem=30)) == {Refusal.RESERVED}
    assert world.schedule(waiter("peer", priority=5, mem=30)) == {"main": [("a-1", 30)]}


def test_cpu_is_held_too_and_a_pod_that_lacks_it_keeps_its_place():
    world = World()
    world.add_node("a", 100, 100, 100, host={"cpu": "10"})
    world.schedule(waiter("hog", cpu=6, gpu=1))
    world.offer(big := waiter("big", priority=5, cpu=8, gpu=1))
    said(world, "big", "1 Insufficient cpu")
    assert world.schedule(waiter("small", cpu=3, gpu=1)) == {Refusal.RESERVED}
    world.end("hog")
    assert world.due() == ["big"]
    assert isinstance(world.schedule(big), dict)


def test_a_mig_position_and_an_observe_nodes_count_are_held():
    world = World()
    world.add_node("m", card(81559, mig=True, mig_profiles=H100))
    world.add_node("o", 100, 100, mode="observe")
    small = {"nvidia.com/mig-1g.10gb": 1}
    world.schedule(waiter("slice", **small))
    world.schedule(waiter("card", gpu=1))
    wait(world, waiter("all", priority=5, **{"nvidia.com/mig-7g.80gb": 1}), waiter("both", priority=5, gpu=2))  # fmt: skip
    assert world.filter(waiter("p", **small)).refused["m"] == Refusal.RESERVED
    assert world.filter(waiter("q", gpu=1)).refused["o"] == Refusal.RESERVED


HOPELESS = {
    "too many cards": ({"gpu": 3}, None),
    "too much memory": ({"mem": 101}, None),
    "too much CPU": ({"gpu": 1, "cpu": 99}, "1 Insufficient cpu"),
    "a pool with no nodes": ({"gpu": 1, "on": "nowhere"}, "1 Insufficient cpu, 1 node(s) didn't match"),
    "a volume": ({"gpu": 1}, "pod has unbound immediate PersistentVolumeClaims"),
}  # fmt: skip


@pytest.mark.parametrize(("asks", "message"), HOPELESS.values(), ids=list(HOPELESS))
def test_a_pod_that_room_would_not_help_holds_up_nobody_and_is_never_woken(asks, message):
    world = full(2, host={"cpu": "8"})
    hopeless = waiter("hopeless", age=99 * HOURS, priority=9, **asks)
    world.offer(hopeless)
    said(world, "hopeless", message) if message else wait(world, hopeless)
    world.end("a0")
    assert world.due() == []
    assert world.filter(waiter("small", gpu=1)).passed == ["a"]


def test_a_taint_that_came_after_the_offer_is_heeded():
    world = full(1)
    wait(world, waiter("p", gpu=1))
    node = kube_node("a")
    node.spec.taints = (Taint("repair", "", "NoSchedule"),)
    world.view.node_seen(node)
    world.end("a0")
    assert world.due() == []
    world.view.node_seen(kube_node("a"))
    assert world.due() == ["p"]


def test_a_pod_that_does_not_come_for_its_room_loses_its_turn_until_it_asks_again():
    world = full(1)
    wait(world, first := waiter("first", age=9, gpu=1), waiter("second", gpu=1))
    world.end("a0")
    assert world.due() == ["first"]
    world.wait(31, beating="a")
    assert world.due() == ["second"]
    wait(world, first)
    world.end("second")
    assert world.due() == ["first"]


def test_a_node_that_the_scheduler_twice_will_not_offer_goes_to_the_next():
    world = full(1, 1)
    wait(world, first := waiter("first", age=9, gpu=1), waiter("second", gpu=1))
    world.end("a0")
    for woken in ("first", "first"):
        assert world.due() == [woken]
        assert world.filter(first, ["b"]).passed == []
    assert world.due() == ["second"]


def test_bind_keeps_the_order_when_filter_was_skipped():
    world = full(1)
    wait(world, waiter("old", age=9, gpu=1))
    world.end("a0")
    world.offer(waiter("new", gpu=1))
    assert world.bind("new", "a") == Refusal.NO_WHOLE_CARD


def test_a_new_leader_finds_the_order_again():
    world = full(1)
    for name, age in {"young": 1, "old": 9}.items():
        wait(world, waiter(name, age=age, gpu=1))
        said(world, name, f"1 {Refusal.NO_WHOLE_CARD}")
    world.scheduler.stand_by()
    world.end("a0")
    world.restart(make_policy("priced"))
    assert world.due() == ["old"]


def test_much_room_at_once_is_given_out_in_slices_and_in_order():
    world = full(1)
    wait(world, *(waiter(f"p{n:02}", age=99 - n, gpu=1) for n in range(60)))
    world.add_node("b", *[100] * 50)
    assert world.filter(waiter("new", gpu=1)).refused["b"] == Refusal.QUEUED
    assert world.due() == [f"p{n:02}" for n in range(50)]


SIZES = st.sampled_from([{"gpu": 1}, {"gpu": 2}, {"mem": 30}, {"mem": 60}, {"gpu": 2, "mem": 40}])


@settings(max_examples=60)
@given(st.lists(st.integers(0, 9) | st.tuples(SIZES, st.integers(0, 2), st.sampled_from([0, 700, 13 * HOURS])), min_size=8, max_size=40))  # fmt: skip
def test_no_pod_starts_where_a_higher_or_an_older_like_one_could_and_in_the_end_all_run(steps):
    world = World()
    world.add_node("a", 100, 100)
    world.add_node("b", 100, 70, 70)
    waiting, running = {}, []

    def settle():
        while due := world.due():
            for name in due:
                manifest, like = waiting.pop(name)
                assert isinstance(world.schedule(manifest), dict)
                running.append(name)
                stamp = manifest["metadata"]["creationTimestamp"]
                others = [m for n, (m, s) in waiting.items() if s == like and n not in due]
                assert all(m["metadata"]["creationTimestamp"] >= stamp for m in others)
        pods = sorted(world.view.unbound.values(), key=lambda p: -p.priority)
        top = [p for p in pods if p.priority == pods[0].priority]
        if not any(h.from_equals for h in world.scheduler.ranking.binding(world.now)):
            evaluation = world.scheduler.evaluation
            unserved = (p for p in top if world.view.ledger.get(p.uid) is None)
            assert not any(len(evaluation.fitting(p, evaluation.rows("ab"))) for p in unserved)

    for number, step in enumerate(steps):
        if isinstance(step, int):
            world.end(*(running and [running.pop(step % len(running))]))
        else:
            manifest = waiter(f"p{number}", age=step[2], priority=step[1], **step[0])
            if isinstance(world.schedule(manifest), dict):
                running.append(f"p{number}")
            else:
                waiting[f"p{number}"] = manifest, step[:2]
        settle()
    while running:
        world.end(running.pop(0))
        settle()
    assert waiting == {}


@pytest.mark.parametrize("end", ["deleted", "placed elsewhere"])
def test_room_that_is_no_longer_held_goes_to_the_next_at_once(end):
    world = full(2, 1)
    wait(world, big := waiter("big", priority=5, gpu=2), waiter("old", age=9, gpu=1))
    world.end("a0")
    assert world.due() == []
    if end == "deleted":
        world.end("big")
    else:
        world.add_node("c", 100, 100)
        assert isinstance(world.schedule(big), dict)
    wait(world, waiter("new", gpu=1))
    assert world.due() == ["old"]


def test_a_thousand_different_pods_that_cannot_use_a_gap_do_not_slow_its_giving_out():
    world = World()
    world.add_node("a", 4000)
    for name, size in {"x": 3900, "y": 100}.items():
        world.schedule(pod(name, mem=size))
    wait(
        world, *(waiter(f"p{n}", age=9, mem=200 + n) for n in range(1000)), waiter("small", mem=99)
    )
    world.due()
    world.end("y")
    assert not world.scheduler.allocator.allocate(world.now)
    assert world.due() == ["small"]


def test_a_repeated_refusal_follows_the_nodes_that_are_offered_and_their_room():
    world = full(1, 1)
    world.add_node("tiny", 10)
    first, second, third = (waiter(name, mem=50) for name in ("first", "second", "third"))
    assert world.filter(first, ["a", "b"]).refused.keys() == {"a", "b"}
    assert world.filter(second, ["tiny", "a"]).refused.keys() == {"a", "tiny"}
    world.end("b0")
    assert world.filter(third, ["tiny", "a"]).passed == []
    assert world.filter(third, ["b", "a"]).passed == ["b"]
