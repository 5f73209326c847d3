"""Booking MIG instances."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.admission import check_booking
from consumers.compat.nos import status
from consumers.state.partitioning import PartitioningState
from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import A30, H100
from pipeline.manifests import read_request
from pipeline.mig import MigInstance, MigSlot, describe_layout, profile_named
from pipeline.request import RequestError
from tests.support.manifests import container, decoded, pod
from tests.support.world import World, card, kube_node


def h100(*instances, **facts):
    return card(
        81559,
        "H100",
        reserved_mib=480,
        mig=True,
        mig_profiles=H100,
        mig_instances=instances,
        **facts,
    )


def mig(profile, count=1):
    return {f"nvidia.com/mig-{profile}": count}


def world_of(*cards):
    world = World()
    world.add_node("a", *cards)
    return world


def layouts(world, node="a"):
    return [describe_layout(state.booked_instances) for state in world.view.node(node).cards]


def fill(world, *requests):
    return [world.schedule(pod(f"p{len(world.manifests)}", **limits)) for limits in requests]


@pytest.mark.parametrize(
    ("limits", "want"),
    [(mig("1g.10gb", 2), (2, "1g.10gb")), (mig("1g.10gb.me"), (1, "1g.10gb+me")), (mig("3g.40gb") | {"gpu": 2}, (2, "3g.40gb")), (mig("3g.40gb", 2) | {"gpu": 2}, (2, "3g.40gb"))],
)  # fmt: skip
def test_requests(limits, want):
    (ask,) = read_request(decoded(pod(**limits))).asks
    assert (ask.count, ask.profile) == want


@pytest.mark.parametrize(
    ("limits", "cure"),
    [(mig("big"), "write it as"), (mig("1g.10gb") | {"mem": 1}, "keep one"), (mig("1g.10gb") | mig("2g.20gb"), "keep one"), (mig("1g.10gb", 2) | {"gpu": 3}, "different counts")],
)  # fmt: skip
def test_ambiguous_requests(limits, cure):
    with pytest.raises(RequestError, match=cure):
        read_request(decoded(pod(**limits)))


def test_starts_keep_the_largest_profiles_possible():
    world = world_of(h100())
    fill(world, mig("1g.10gb"), mig("2g.20gb"), mig("4g.40gb"))
    assert layouts(world) == ["4g.40gb@0 2g.20gb@4 1g.10gb@6"]
    assert fill(world, mig("1g.10gb")) == [{Refusal.MIG_ROOM}]


def test_small_instances_gather_so_that_another_card_stays_whole():
    world = world_of(h100())
    world.add_node("b", h100())
    fill(world, mig("1g.10gb"), mig("1g.10gb"), mig("1g.10gb"), mig("7g.80gb"))
    assert layouts(world, "b") == ["7g.80gb@0"]
    assert world.charged("b") == [81079]


SMALLEST = {
    "a little": ({"mem": 100}, "1g.10gb"),
    "exactly a profile": ({"mem": 9984}, "1g.10gb"),
    "one MiB more": ({"mem": 9985}, "1g.20gb"),
    "compute counts too": ({"mem": 100, "cores": 20}, "2g.20gb"),
    "a percentage": ({"percent": 30}, "3g.40gb"),
    "gpushare": ({"gpushare": 60}, "7g.80gb"),
}


@pytest.mark.parametrize(("limits", "want"), SMALLEST.values(), ids=list(SMALLEST))
def test_plain_memory_takes_the_smallest_profile_that_holds_it(limits, want):
    world = world_of(h100())
    fill(world, limits)
    assert layouts(world)[0].partition("@")[0] == want


REASONS = {
    "a profile on a plain card": ([16384], mig("1g.10gb"), Refusal.NO_PROFILE),
    "another model's profile": ([h100()], mig("1g.6gb"), Refusal.NO_PROFILE),
    "a whole card": ([h100()], {"gpu": 1}, Refusal.MIG),
    "more than the card": ([h100()], {"mem": 90000}, Refusal.TOO_SMALL),
    "a failed card": ([h100(fault="Xid 79")], mig("1g.10gb"), Refusal.UNHEALTHY),
    "more than the profile's limit": ([h100()], mig("1g.10gb.me", 2), Refusal.MIG_ROOM),
    "an instance in unbooked use": ([h100(MigInstance(profile="1g.10gb", start=0, in_use=True))], mig("4g.40gb"), Refusal.UNBOOKED_USE),
}  # fmt: skip


@pytest.mark.parametrize(("cards", "limits", "want"), REASONS.values(), ids=list(REASONS))
def test_reasons(cards, limits, want):
    assert fill(world_of(*cards), limits) == [{want}]


def test_an_idle_instance_is_in_nobodys_way():
    world = world_of(h100(MigInstance(profile="1g.10gb", start=0)))
    fill(world, mig("7g.80gb"))
    assert layouts(world) == ["7g.80gb@0"]


def test_an_init_container_hands_its_instance_on_but_another_shape_needs_its_own():
    world = world_of(h100(), h100())
    world.schedule(pod("same", init=[container("i", **mig("7g.80gb"))], **mig("7g.80gb")))
    world.schedule(pod("other", init=[container("i", **mig("4g.40gb"))], **mig("3g.40gb")))
    assert layouts(world) == ["7g.80gb@0", "4g.40gb@0 3g.40gb@4"]


def test_a_pod_may_use_plain_and_mig_cards_of_one_node():
    world = world_of(card(16384), h100())
    containers = [
        container("a", mem=12000),
        container("b", mem=12000),
        container("c", **mig("1g.10gb")),
    ]
    placed = world.schedule(pod("p", *containers))
    assert placed == {"a": [("a-0", 12000)], "b": [("a-1", 20096)], "c": [("a-1", 9984)]}


def test_bookings_keep_their_positions_across_a_restart():
    world = world_of(h100())
    fill(world, mig("3g.40gb"))
    restarted = world_of(h100())
    restarted.offer(world.manifests["p0"])
    assert layouts(restarted) == layouts(world) == ["3g.40gb@4"]
    assert '"mig":{"profile":"3g.40gb","start":4}' in str(world.manifests["p0"])


def overlap(table, slots):
    slices = [
        s.start + n for s in slots for n in range(profile_named(table, s.profile).memory_slices)
    ]
    return len(slices) != len(set(slices))


STEPS = st.lists(
    st.one_of(st.tuples(st.sampled_from(H100), st.integers(1, 2)), st.integers(0, 9)), max_size=14
)


@settings(max_examples=150)
@given(STEPS, st.sampled_from([(), (MigInstance(profile="2g.20gb", start=2, in_use=True),)]))
def test_instances_never_overlap_or_disturb_one_in_use_and_a_refusal_is_true(steps, foreign):
    world, live = world_of(h100(*foreign)), {}
    for number, step in enumerate(steps):
        if isinstance(step, int):
            if live:
                world.view.pod_gone(f"uid-{(name := list(live)[step % len(live)])}")
                del live[name]
            continue
        profile, count = step
        taken = [i.slot for i in foreign] + [slot for slots in live.values() for slot in slots]
        room = sum(
            s.profile == profile.name for s in taken
        ) + count <= profile.max_instances and any(
            not overlap(H100, taken + [MigSlot(profile.name, start) for start in starts])
            for starts in itertools.combinations(profile.starts, count)
        )
        placed = world.schedule(pod(f"p{number}", **mig(profile.name.replace("+", "."), count)))
        assert isinstance(placed, dict) == room
        if not room:  # Or it would be ahead of the later ones.
            world.view.pod_gone(f"uid-p{number}")
        else:
            slots = [
                share.mig for share in world.view.ledger.get(f"uid-p{number}").assignment.shares()
            ]
            assert [(s.profile, s.start in profile.starts) for s in slots] == [
                (profile.name, True)
            ] * count
            assert not overlap(H100, taken + slots)
            live[f"p{number}"] = slots


def test_desired_stands_beside_observed():
    world = world_of(h100(), card(24576, "A30", mig=True, mig_profiles=A30))
    assert not PartitioningState.desired(world.view.nodes()).nodes
    fill(world, mig("3g.40gb"), mig("4g.40gb"))
    desired = PartitioningState.desired(world.view.nodes())
    assert (not desired.nodes, desired == PartitioningState.observed(world.view.nodes())) == (
        False,
        False,
    )
    made = [MigInstance(profile="3g.40gb", start=4), MigInstance(profile="4g.40gb", start=0)]
    for instances in (made, made[::-1]):
        world.agents["a"].cards[0] = h100(*instances)
        world.tick(world.agents["a"].gpus())
        assert PartitioningState.observed(world.view.nodes()) == desired
    assert [d.reason for d in world.view.decisions.take(99) if d.kind == "layout"] == [
        "4g.40gb@0 3g.40gb@4"
    ]


@pytest.mark.parametrize("domain", ["nos.nebuly.com", "n8s.nebuly.ai"])
def test_nos_status(domain):
    instances = [
        MigInstance(profile="3g.40gb", start=4),
        MigInstance(profile="1g.10gb+me", start=0),
    ]
    world, node = world_of(h100(*instances), card(16384)), kube_node("a")
    node.metadata.labels = {f"{domain}/gpu-partitioning": "mig"}
    world.view.node_seen(node)
    fill(world, mig("3g.40gb"), {"nvidia.com/gpu-2gb": 1})
    keys = ("0-3g.40gb-used", "0-1g.10gb.me-free", "1-2gb-used")
    assert status(world.view.facts("a"), world.view.node("a")) == {
        f"{domain}/status-gpu-{key}": "1" for key in keys
    }


def in_mode(mode, name="p", **limits):
    return pod(name, annotations={"nvidia.com/vgpu-mode": mode}, **limits)


@pytest.mark.parametrize(
    ("limits", "want"),
    [({"mem": 8000}, "1g.10gb@6"), ({"gpu": 2, "mem": 8000}, "1g.10gb@4 1g.10gb@6"), ({"gpu": 1}, "7g.80gb@0")],
)  # fmt: skip
def test_hamis_mig_mode_gets_instances_while_plain_cards_are_idle(limits, want):
    world = world_of(81559, h100())
    world.add_node("plain", 81559, 81559)
    world.schedule(in_mode("mig", **limits))
    assert layouts(world) == ["empty", want]
    cards = {each.uuid: each for each in world.view.cards("a")}
    check_booking(decoded(world.manifests["p"]), cards, [], "GiB")


def test_a_mode_waits_rather_than_take_the_other_kind_of_card():
    assert world_of(81559).schedule(in_mode("mig", mem=8000)) == {Refusal.NO_PROFILE}
    for mode in ("hami-core", "mps"):
        assert world_of(h100()).schedule(in_mode(mode, mem=8000)) == {Refusal.MIG}


def test_a_whole_card_on_a_mig_node_is_told_what_to_write():
    (reason,) = world_of(h100()).schedule(pod(gpu=1))
    assert "ask for nvidia.com/gpumem or a nvidia.com/mig- profile" in reason
