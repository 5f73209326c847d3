"""The what-if copy of the view."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from consumers.placement.fit import fit
from consumers.placement.fit.card import gap
from consumers.state.snapshot import ClusterSnapshot, SnapshotError
from gpubus.inputs.mig_tables import H100
from pipeline.assignment import Assignment
from tests.support.manifests import container, pod
from tests.support.usage import sample
from tests.support.world import World, card

HOST = {"cpu": "4", "memory": "4Gi"}


def busy_world():
    world = World()
    world.add_node("a", 100, 100, host=HOST)
    world.add_node("b", 100, host=HOST)
    for number, size in enumerate((70, 60, 80)):
        world.schedule(pod(f"old{number}", mem=size))
    return world


def contents(snapshot):
    return [(snapshot.facts(name), snapshot.node(name)) for name in snapshot.names()]


def apply(snapshot, world, steps, tag):
    for number, (action, name, size) in enumerate(steps):
        node = snapshot.facts(name)
        if action == "add":
            new = world.offer(pod(f"{tag}{number}", mem=size))
            if isinstance(assignment := fit(snapshot.node(name), new.request, gap), Assignment):
                snapshot.add_pod(new, name, assignment)
        elif action == "remove" and node.charges:
            snapshot.remove_pod(node.charges[size % len(node.charges)].uid)
        elif action == "empty":
            snapshot.set_node(replace(node, charges=()))
        elif action == "buy":
            snapshot.set_node(
                replace(node, gpus=replace(node.gpus, node=f"{tag}{number}"), charges=())
            )


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["add", "add", "remove", "empty", "buy"]),
        st.sampled_from("ab"),
        st.integers(1, 50),
    ),
    max_size=8,
)


@given(STEPS, STEPS)
def test_commit_keeps_revert_restores_exactly_and_nothing_reaches_the_view(kept, dropped):
    world = busy_world()
    live = contents(ClusterSnapshot.of(world.view))
    snapshot, unforked = ClusterSnapshot.of(world.view), ClusterSnapshot.of(world.view)
    apply(unforked, world, kept, "k")
    for steps, tag, end in ((kept, "k", snapshot.commit), (dropped, "d", snapshot.revert)):
        snapshot.fork()
        apply(snapshot, world, steps, tag)
        contents(snapshot)
        end()
        assert contents(snapshot) == contents(unforked)
    for node, _ in contents(unforked):  # It knows again where each pod is.
        assert [snapshot.remove_pod(charge.uid) for charge in node.charges] == list(node.charges)
    assert contents(ClusterSnapshot.of(world.view)) == live


def test_the_view_does_not_reach_the_snapshot():
    world = busy_world()
    snapshot, before = ClusterSnapshot.of(world.view), list(world.view.nodes())
    world.view.pod_gone("uid-old0")
    assert list(snapshot.nodes()) == before


def test_a_fork_copies_only_what_it_touches():
    snapshot = ClusterSnapshot.of(busy_world().view)
    before = dict(zip("ab", contents(snapshot), strict=True))
    snapshot.take_changed()
    snapshot.fork()
    snapshot.remove_pod(snapshot.facts("b").charges[0].uid)
    assert snapshot.take_changed() == {"b"}
    assert snapshot.facts("a") is before["a"][0]
    assert snapshot.node("a") is before["a"][1]


def test_misuse():
    world = busy_world()
    snapshot, known = ClusterSnapshot.of(world.view), world.view.pods["uid-old0"]
    assignment = world.view.ledger.get(known.uid).assignment
    snapshot.commit()
    snapshot.revert()
    snapshot.fork()
    wrongs = {
        "already forked": snapshot.fork,
        "no node nope": lambda: snapshot.add_pod(known, "nope", assignment),
        "remove it first": lambda: snapshot.add_pod(known, "b", assignment),
        "no pod with UID": lambda: snapshot.remove_pod("nope"),
    }
    for message, wrong in wrongs.items():
        with pytest.raises(SnapshotError, match=message):
            wrong()


def test_a_removed_pod_takes_its_measured_memory_and_the_kubelets_entry_with_it():
    world = World()
    agent = world.add_node("a", 1000, mode="observe")
    world.schedule(pod("x", gpu=1))
    agent.given = {"x": ("a-0",)}
    world.tick(agent.pod_resources())
    sample(world, x=900)
    snapshot = ClusterSnapshot.of(world.view)
    snapshot.remove_pod("uid-x")
    assert snapshot.node("a").cards[0].free_mib == 1000


HUNGRY = container(mem=1) | {
    "resources": {"limits": {"nvidia.com/gpumem": "1"}, "requests": {"cpu": "6"}}
}
# The cards have 30, 40 and 20 MiB free.
LACKING = {
    "nothing": (pod(mem=40), {}),
    "room on different cards cannot be joined": (pod(mem=50), {"nvidia.com/gpumem": 10}),
    "whole cards": (pod(gpu=2), {"nvidia.com/gpu": 2}),
    "a larger card": (pod(mem=101), {"nvidia.com/gpu": 1}),
    "another model": (
        pod(mem=1, annotations={"nvidia.com/use-gputype": "L4"}),
        {"nvidia.com/gpu": 1},
    ),
    "an init container's peak": (
        pod(init=[container("i", mem=45)], mem=40),
        {"nvidia.com/gpumem": 5},
    ),
    "CPU": (pod("p", HUNGRY), {"cpu": 2000}),
    "a profile": (pod(**{"nvidia.com/mig-1g.10gb": 2}), {"nvidia.com/mig-1g.10gb": 2}),
}


@pytest.mark.parametrize(("manifest", "want"), LACKING.values(), ids=list(LACKING))
def test_lacking_resources(manifest, want):
    world = World()
    for name, size in {"a": 70, "b": 60, "c": 80}.items():
        world.add_node(name, 100, host=HOST)
        world.offer(pod(name, mem=size))
        world.bind(name, name)
    assert ClusterSnapshot.of(world.view).lacking_resources(world.offer(manifest)) == want


def test_lacking_instances_are_those_that_no_position_holds():
    world = World()
    world.add_node("a", card(81559, mig=True, mig_profiles=H100))
    wanted = world.offer(pod(**{"nvidia.com/mig-2g.20gb": 5}))
    assert ClusterSnapshot.of(world.view).lacking_resources(wanted) == {"nvidia.com/mig-2g.20gb": 2}
