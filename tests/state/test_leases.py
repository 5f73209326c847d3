"""Blind is not dead."""

import pytest

from consumers.state.refusals import Refusal
from pipeline.bus.base import Record
from pipeline.topics import Topic
from tests.support.manifests import pod
from tests.support.world import EPOCH_MS, FakeAgent, World, kube_node

BLIND = frozenset()
HOURS_8 = 8 * 3600 * 1000


@pytest.fixture
def world():
    world = World()
    world.add_node("a", 16384)
    return world


def test_a_silent_node_expires_after_one_lease_and_returns_by_itself(world):
    world.schedule(pod("kept", mem=4096))
    world.wait(7)
    assert world.alive("a")
    world.wait(1)
    assert world.schedule(pod(mem=1)) == {Refusal.AGENT_SILENT}
    assert world.charged("a") == [4096]
    assert world.due() == []
    world.wait(1, beating="a")
    assert world.due() == ["p"]
    kinds = [d.kind for d in world.view.decisions.take(9) if d.kind.startswith("node")]
    assert kinds == ["node-alive", "node-silent", "node-alive"]


@pytest.mark.parametrize("skew_ms", [HOURS_8, -HOURS_8], ids=["ahead", "behind"])
def test_timestamps_that_are_eight_hours_off_change_nothing(skew_ms):
    world, agent = World(), FakeAgent("a", [16384])
    world.tick(*agent.everything(world.wall_ms + skew_ms))
    for _ in range(20):
        world.tick(agent.heartbeat(world.wall_ms + skew_ms), after=1)
        assert world.alive("a")
    world.wait(7)
    assert world.alive("a")
    world.wait(1)
    assert not world.alive("a")


def test_a_redelivered_heartbeat_buys_no_time(world):
    beat = world.agents["a"].heartbeat()
    for _ in range(9):
        world.tick(beat, after=1)
    assert not world.alive("a")


@pytest.mark.parametrize("skew_ms", [0, HOURS_8], ids=["in step", "broker ahead"])
def test_a_replay_revives_no_dead_node(skew_ms):
    world, broker_ms = World(start=False), EPOCH_MS + skew_ms
    world.tick(*FakeAgent("dead", [1]).everything(broker_ms - 9000), replayed=False)
    world.tick(*FakeAgent("ailing", [1]).everything(broker_ms - 5000), replayed=False)
    world.tick(*FakeAgent("live", [1]).everything(broker_ms))
    assert [world.alive(name) for name in ("dead", "ailing", "live")] == [False, True, True]
    world.wait(3)
    assert [world.alive(name) for name in ("dead", "ailing", "live")] == [False, False, True]


def test_blindness_expires_nobody_and_is_followed_by_one_lease_of_grace(world):
    world.wait(7)
    world.wait(100, current=BLIND)
    assert world.schedule(pod(mem=1)) == {"main": [("a-0", 1)]}
    world.wait(8)
    assert world.alive("a")
    world.wait(1)
    assert not world.alive("a")


def test_a_pause_of_this_process_is_blindness(world):
    world.tick(after=60)
    assert world.alive("a")


def test_grace_and_a_stale_backlog_revive_no_dead_node(world):
    world.wait(8)
    brief_return = world.agents["a"].heartbeat(world.wall_ms)
    world.wait(60, current=BLIND)
    world.tick(brief_return)
    assert not world.alive("a")


def test_each_partition_has_its_own_clock(world):
    both = frozenset({0, 1})
    records = [
        Record(r.topic, 1, r.key, r.value, r.appended_ms) for r in FakeAgent("b", [1]).everything()
    ]
    world.tick(*records, current=both)
    world.wait(20, current=frozenset({1}))
    assert (world.alive("a"), world.alive("b")) == (True, False)


def test_a_long_outage_refuses_new_pods_and_says_why(world):
    world.wait(299, current=BLIND)
    assert world.filter(pod("early", mem=1)).passed == ["a"]
    world.wait(2, current=BLIND)
    assert world.schedule(pod("late", mem=1)) == {Refusal.BUS_OUTAGE}
    world.wait(1, beating="a")
    assert world.due() == ["late"]


def test_node_readiness_still_counts_in_an_outage(world):
    world.wait(5, current=BLIND)
    world.view.node_seen(kube_node("a", ready=False))
    assert world.schedule(pod(mem=1)) == {Refusal.NOT_READY}


def test_a_heartbeat_counts_only_once_its_snapshots_are_here(world):
    late = world.agents["a"].gpus()
    world.wait(8, beating="a")
    assert not world.alive("a")
    world.tick(late)
    assert world.alive("a")


def test_a_late_snapshot_does_not_freshen_an_old_heartbeat(world):
    late = world.agents["a"].gpus()
    world.wait(1, beating="a")
    world.wait(20)
    world.tick(late)
    assert not world.alive("a")


def test_a_tombstone_ends_the_lease(world):
    world.tick(Record(Topic.HEARTBEATS, 0, b"a", None, EPOCH_MS))
    assert not world.alive("a")
