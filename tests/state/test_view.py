"""Records, nodes and pods, in every order in which they can come."""

import json

import pytest

from consumers.state.facts import KubeNode, NodeFacts
from consumers.state.ledger import Stage
from consumers.state.nodes import join
from consumers.state.outbox import Outbox
from consumers.state.refusals import Refusal
from pipeline.assignment import ASSIGNMENT_ANNOTATION
from pipeline.bus.base import Record
from pipeline.events import GpuSnapshot
from pipeline.topics import COMPACTED, Topic
from tests.support.manifests import container, decoded, pod
from tests.support.preempting import Rig
from tests.support.world import EPOCH_MS, FakeAgent, World, card, kube_node


@pytest.fixture
def world():
    world = World()
    world.add_node("a", 16384)
    return world


def sizes(world):
    return [state.usable_mib for state in world.view.node("a").cards]


def test_the_newest_snapshot_wins(world):
    agent = world.agents["a"]
    older, agent.cards = agent.gpus(), [card(8192)]
    world.tick(agent.gpus(), older)
    assert sizes(world) == [8192]


def test_a_restarted_agent_is_believed_and_its_old_run_is_not(world):
    old = world.agents["a"]
    world.agents["a"] = FakeAgent("a", [8192], run="run-2")
    world.tick(*world.agents["a"].everything(), old.gpus())
    world.wait(20, beating="a")
    assert (sizes(world), world.alive("a")) == ([8192], True)


def test_a_repeated_snapshot_spoils_no_cache_and_wakes_nobody(world):
    before = world.view.node("a")
    reader = world.view.reader()
    world.tick(*world.agents["a"].everything())
    assert world.view.node("a") is before
    assert reader.take_roomier() == set()


def spoiled(**changes):
    good = json.loads(FakeAgent("a", [1], run="other").gpus().value)
    return json.dumps(good | changes).encode()


TWIN = {"index": 0, "uuid": "same", "model": "m"}
MALFORMED = {
    "empty": (b"a", b""),
    "not JSON": (b"a", b"{"),
    "not UTF-8": (b"a", b'{"node": "\xff"}'),
    "null": (b"a", b"null"),
    "very deep": (b"a", b'{"x":' + b"[" * 100_000),
    "no key": (None, spoiled()),
    "another node's key": (b"b", spoiled()),
    "an unknown version": (b"a", spoiled(version=2)),
    "a negative size": (b"a", spoiled(cards=[TWIN | {"memory_mib": -1}])),
    "one card twice": (b"a", spoiled(cards=[TWIN, TWIN])),
    "too many cards": (b"a", spoiled(cards=[TWIN | {"uuid": str(i)} for i in range(65)])),
}


@pytest.mark.parametrize(("key", "value"), MALFORMED.values(), ids=list(MALFORMED))
def test_a_malformed_record_is_skipped_and_the_next_is_not(world, key, value):
    world.agents["a"].cards = [card(8192)]
    bad = Record(Topic.GPUS, 0, key, value, EPOCH_MS)
    skipped = world.tick(bad, world.agents["a"].gpus())
    assert [entry.record for entry in skipped] == [bad]
    assert (sizes(world), list(world.view.agents.reports)) == ([8192], ["a"])


def test_a_new_log_drops_the_reports_but_no_booking(world):
    world.schedule(pod("kept", mem=4096))
    world.tick(reset=True, replayed=False)
    assert world.schedule(pod(mem=1)) == {Refusal.LOADING}
    world.tick(*world.agents["a"].everything())
    assert world.charged("a") == [4096]


async def test_a_pod_refused_while_loading_is_tried_again_even_if_it_does_not_fit():
    rig = Rig()
    rig.node("a", [16384])
    rig.world.tick(replayed=False)
    assert rig.world.schedule(pod(mem=99999)) == {Refusal.LOADING}
    await rig.step()
    assert rig.patched == []
    rig.world.tick()
    await rig.step()
    assert len(rig.patched) == 1


def test_a_removed_node_is_hidden_at_once_and_erased_once_its_agent_has_stopped(world):
    world.view.nodes_listed(set())
    assert list(world.view.nodes()) == []
    world.wait(20, beating="a")
    assert world.view.orphans() == []
    world.wait(8)
    assert world.view.orphans() == ["a"]
    world.tick(*(Record(topic, 0, b"a", None, EPOCH_MS) for topic in COMPACTED))
    assert (world.view.orphans(), world.view.agents.reports) == ([], {})


def test_a_node_with_no_agent_or_no_plugin_is_refused(world):
    world.view.node_seen(kube_node("a", slots=0))
    refused = world.filter(pod(mem=1), ["a", "unknown"]).refused
    assert refused == {"a": Refusal.NO_PLUGIN, "unknown": Refusal.NO_AGENT}


@pytest.mark.parametrize(("closed", "refusal"), [("stopping", Refusal.AGENT_STOPPING), ("CDI is off", Refusal.NO_HANDOVER)])  # fmt: skip
def test_a_node_that_its_agent_has_closed_is_refused(closed, refusal):
    gpus = GpuSnapshot(node="a", boot_id="b", seq=1, mode="share", cards=(), closed=closed)
    assert join(NodeFacts(gpus=gpus, kube=KubeNode(ready=True))).refusal is refusal


def test_bookings_are_rebuilt_from_annotations_at_the_pods_peak(world):
    world.schedule(pod(init=[container("init", mem=10240)], mem=4096))
    restarted = World()
    restarted.offer(world.manifests["p"])
    restarted.add_node("a", 16384)
    assert restarted.charged("a") == [10240]


def test_editing_the_annotation_frees_nothing(world):
    world.schedule(pod(mem=4096))
    world.update("p", metadata={"annotations": {ASSIGNMENT_ANNOTATION: "{}"}})
    assert world.charged("a") == [4096]


@pytest.mark.parametrize("annotations", [{}, {ASSIGNMENT_ANNOTATION: "{"}], ids=["none", "garbled"])
def test_a_pod_with_no_readable_booking_closes_its_node_while_it_lives(world, annotations):
    world.offer(pod("stray", mem=1, annotations=annotations, spec={"nodeName": "a"}))
    assert world.schedule(pod(mem=1)) == {Refusal.UNBOOKED_POD}
    world.update("stray", status={"phase": "Failed"})
    assert world.due() == ["p"]


def test_a_stale_copy_neither_unbinds_nor_revives_a_pod(world):
    world.schedule(pod(mem=4096))
    world.view.pod_seen(decoded(pod(mem=4096)), now=0)
    assert world.charged("a") == [4096]
    world.view.pod_gone("uid-p")
    world.update("p")
    assert (world.charged("a"), world.view.pods) == ([0], {})


def test_a_list_older_than_a_bind_does_not_free_it(world):
    world.now = 2
    world.placer.begin_bind(world.offer(pod(mem=4096)), "a", now=2)
    world.view.pods_listed(set(), started_at=1)
    assert world.charged("a") == [4096]


def test_a_hold_expires_and_a_bind_of_unknown_outcome_does_not(world):
    world.filter(pod("held", mem=8192))
    world.placer.begin_bind(world.offer(pod("doubt", mem=4096)), "a", now=0)
    assert world.schedule(pod("waits", mem=8192)) == {Refusal.MEMORY}
    world.wait(31, beating="a")
    assert (world.charged("a"), world.due()) == ([4096], ["waits"])
    assert world.filter(pod("doubt", mem=4096)).refused == {"a": Refusal.BIND_PENDING}
    assert world.charged("a") == [4096 + 8192]
    world.view.release("uid-doubt", Stage.BINDING)
    assert world.charged("a") == [8192]
    assert "doubt" in world.due()


def test_a_full_outbox_sheds_the_oldest_and_counts_it():
    outbox = Outbox(limit=2)
    for item in "abc":
        outbox.put(item)
    assert (outbox.take(9), outbox.take_dropped(), outbox.take_dropped()) == (["b", "c"], 1, 0)


def test_only_real_room_on_an_offered_node_wakes_a_waiter(world):
    world.add_node("b", 16384)
    world.offer(pod("full", gpu=1))
    world.bind("full", "a")
    world.schedule(pod("elsewhere", mem=1))
    reader = world.view.reader()
    assert world.filter(pod("pinned", mem=1), ["a"]).passed == []
    world.schedule(pod("another", mem=1))
    assert reader.take_roomier() == set()
    world.view.pod_gone("uid-elsewhere")
    assert world.due() == []
    world.view.pod_gone("uid-full")
    assert world.due() == ["pinned"]
