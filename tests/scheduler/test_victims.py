"""Choosing victims, and keeping their room for the preemptor."""

import pytest

from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import H100
from tests.support.manifests import pod
from tests.support.preempting import READY, budget
from tests.support.world import World, card

STOPPING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def ranked(name, priority, **options):
    manifest = pod(name, spec={"priority": priority}, **options)
    manifest["metadata"]["labels"] = {"app": name[0]}
    return manifest


def world_with(*cards):
    """One node of 100 MiB cards, each given as its pods: `{name: (priority, MiB)}`."""
    world = World()
    world.add_node("a", *[100] * len(cards))
    for index, pods in enumerate(cards):
        for name, (priority, size) in pods.items():
            world.schedule(
                ranked(
                    name, priority, mem=size, annotations={"nvidia.com/use-gpuuuid": f"a-{index}"}
                )
            )
            world.update(name, status=READY)
    return world


def claimed(world, name="urgent", priority=10, **options):
    """The names of the victims, who are not evicted yet; or None if it can claim no room."""
    world.filter(ranked(name, priority, **(options or {"mem": 80})))
    return world.search()


CASES = {
    "the one that fills the card": ([{"x": (0, 100)}], {"mem": 1}, {"x"}),
    "none of equal priority": ([{"x": (10, 100)}], {"mem": 1}, None),
    "none unless one card then has room": ([{"x": (0, 40), "k": (99, 60)}, {"y": (0, 40), "l": (99, 60)}], {"mem": 50}, None),
    "no more than needed": ([{"x": (0, 30), "y": (1, 30), "z": (2, 40)}], {"mem": 50}, {"x", "y"}),
    "one large before two small": ([{"x": (0, 25), "y": (0, 25), "z": (0, 50)}], {"mem": 50}, {"z"}),
    "the smallest that is enough": ([{"x": (0, 25), "y": (0, 30), "z": (0, 45)}], {"mem": 28}, {"y"}),
    "two unimportant before one important": ([{"x": (5, 100)}, {"y": (0, 50), "z": (0, 50)}], {"gpu": 1}, {"y", "z"}),
    "the cheaper card": ([{"x": (0, 50), "y": (0, 50)}, {"z": (0, 100)}], {"mem": 80}, {"z"}),
    "two cards for two": ([{"x": (0, 100)}, {"k": (99, 100)}, {"z": (1, 10)}], {"gpu": 2}, {"x", "z"}),
}  # fmt: skip


@pytest.mark.parametrize(("cards", "limits", "want"), CASES.values(), ids=list(CASES))
def test_victims(cards, limits, want):
    assert claimed(world_with(*cards), **limits) == want


def test_the_cheapest_node_wins():
    world = World()
    for name, priority in {"a": 3, "b": 1, "c": 2}.items():
        world.add_node(name, 100)
        world.schedule(ranked(f"on-{name}", priority, gpu=1))
    assert claimed(world, mem=1) == {"on-b"}


def test_a_pod_that_is_stopping_anyway_spares_the_others():
    world = world_with({"x": (0, 100)}, {"k": (99, 100)})
    world.update("k", metadata=STOPPING)
    assert claimed(world, gpu=1) == set()


@pytest.mark.parametrize(("allowed", "want"), [(2, {"x1", "x2"}), (1, {"y"}), (0, {"y"})])
def test_a_budget_counts_all_of_its_victims(allowed, want):
    world = world_with({"x1": (0, 50), "x2": (0, 50)}, {"y": (5, 100)})
    budget(world.view, "x", allowed)
    assert claimed(world, gpu=1) == want


def test_only_the_instances_in_the_way_are_evicted():
    world = World()
    world.add_node("a", card(81559, mig=True, mig_profiles=H100))
    for name, profile in {"right": "3g.40gb", "left1": "2g.20gb", "left2": "2g.20gb"}.items():
        world.schedule(ranked(name, 0, **{f"nvidia.com/mig-{profile}": 1}))
    assert claimed(world, **{"nvidia.com/mig-4g.40gb": 1}) == {"left1", "left2"}


def test_never_means_never():
    world = world_with({"x": (0, 100)})
    world.filter(pod("polite", mem=1, spec={"priority": 10, "preemptionPolicy": "Never"}))
    assert (world.search(), claimed(world, "peer", 0), claimed(world)) == (None, None, {"x"})


def test_a_claim_keeps_the_room_from_small_pods_and_for_its_owner():
    world = world_with({"x": (0, 60), "y": (0, 40)})
    claimed(world)
    world.view.pod_gone("uid-x")
    assert world.schedule(ranked("small", 0, mem=30)) == {Refusal.MEMORY}
    assert world.schedule(ranked("urgent", 10, mem=80)) == {Refusal.PREEMPTING}
    world.view.pod_gone("uid-y")
    assert world.schedule(ranked("small", 0, mem=30)) == {Refusal.MEMORY}
    assert world.schedule(ranked("urgent", 10, mem=80)) == {"main": [("a-0", 80)]}
    assert (world.charged("a"), world.view.ledger.claims) == ([80], set())


def test_a_claim_gives_way_to_a_higher_pod_only():
    world = world_with({"x": (0, 100)})
    claimed(world)
    world.update("x", metadata=STOPPING)
    assert claimed(world, "peer") is None
    claimed(world, "boss", 20)
    assert world.view.ledger.claims == {"uid-boss"}
    assert "uid-x" in world.view.ledger.get("uid-boss").victims


def test_a_claim_ends_with_its_pod_or_when_room_appears_elsewhere():
    world = world_with({"x": (0, 100)})
    claimed(world)
    world.filter(ranked("urgent", 10, mem=80))
    world.add_node("b", 100)
    assert world.due() == ["urgent"]
    assert world.schedule(ranked("urgent", 10, mem=80)) == {"main": [("b-0", 80)]}
    claimed(world, "other")
    assert world.charged("a") == [180]
    world.view.pod_gone("uid-other")
    assert world.charged("a") == [100]


@pytest.mark.parametrize("node_is_late", [False, True])
def test_a_restarted_server_claims_again_before_its_first_answer(node_is_late):
    world = World()
    world.offer(ranked("urgent", 10, mem=80, annotations={"gpubus.io/claim": "a"}))
    if node_is_late:
        world.idle()
    world.add_node("a", 100)
    assert world.schedule(ranked("small", 0, mem=30)) == {Refusal.MEMORY}
