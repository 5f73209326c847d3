"""Use over time. Unknown is never idle."""

import pytest

from pipeline.events import ForeignProcess, UsageSnapshot
from pipeline.topics import Topic
from tests.support.use import card_usage, report, run_pod
from tests.support.world import World

IDLE, BUSY = card_usage(0, p=(3000, None)), card_usage(80, p=(3500, 50))
BLIND = card_usage(None, p=(3000, None))
STRANGER = {"foreign": (ForeignProcess(pid=9, memory_mib=100),)}


@pytest.fixture
def world():
    made = World()
    made.add_node("a", 16000)
    run_pod(made, "p", mem=4000)
    return made


def idle_for(world):
    return world.view.use.idle_for("uid-p", world.now)


READINGS = {
    "a card with no load has no busy pod": (IDLE, 20),
    "its own load makes it busy": (BUSY, 0),
    "even if the card was at rest at that instant": (card_usage(0, p=(3000, 4)), 0),
    "a neighbour explains the card's load": (card_usage(80, p=(3000, None), q=(100, 80)), 20),
    "nobody explains it": (card_usage(80, p=(3000, None), q=(100, None)), None),
    "alone on a busy card": (card_usage(80, p=(3000, None)), 0),
    "a stranger may explain it": (card_usage(80, facts=STRANGER, p=(3000, None)), None),
    "MPS may hide its work": (card_usage(80, facts={"mps_mib": 66}, p=(1, None), q=(1, 9)), None),
    "it has no process": (card_usage(80, q=(100, None)), 20),
    "the card has no reading of load": (BLIND, None),
    "a busy card that names no process": (card_usage(80, facts={"pods": None}), None),
    "an idle card that names no process": (card_usage(0, facts={"pods": None}), 20),
    "its card is not in the sample": (card_usage(0, "a-7"), None),
}


@pytest.mark.parametrize(("usage", "want"), READINGS.values(), ids=list(READINGS))
def test_what_three_like_samples_say(world, usage, want):
    report(world, usage, times=3)
    assert idle_for(world) == want


def test_totals_and_peak(world):
    assert idle_for(world) is None
    report(world, BUSY, times=7)
    report(world, IDLE, times=12)
    use = world.view.use.of("uid-p")
    assert (use.measured_s, use.used_gpu_s, use.idle_s, use.peak_mib) == (180, 30, 120, 3500)
    assert idle_for(world) == 120


@pytest.mark.parametrize(
    ("usage", "every", "want"), [(BUSY, 10, 20), (BLIND, 10, 10), (IDLE, 61, 20)]
)
def test_work_an_unknown_reading_or_a_gap_starts_the_count_again(world, usage, every, want):
    report(world, IDLE, times=30)
    report(world, usage, every=every)
    report(world, IDLE, times=2)
    assert idle_for(world) == want


def test_a_busy_sample_in_the_middle_of_a_batch_counts(world):
    report(world, IDLE, times=30)
    agent, at = world.agents["a"], world.wall_ms
    samples = [(at + 10_000, BUSY), (at + 20_000, IDLE)]
    records = [agent.record(Topic.USAGE, UsageSnapshot, ms, cards=(c,)) for ms, c in samples]
    world.tick(*records, *records, after=20)
    assert (idle_for(world), world.view.use.of("uid-p").used_gpu_s) == (10, 5)


def test_an_old_sample_or_a_backlog_says_nothing_of_the_present(world):
    report(world, IDLE, times=3)
    world.wait(31, beating=["a"])
    assert idle_for(world) is None
    report(world, IDLE, current=frozenset())
    assert idle_for(world) is None
    report(world, IDLE)
    assert idle_for(world) == 71


def test_a_pod_is_busy_if_any_card_is_booked_or_not():
    world = World()
    world.add_node("a", 16000, 16000)
    run_pod(world, "p", mem=4000)
    (own,) = world.view.ledger.get("uid-p").loads
    (other,) = {"a-0", "a-1"} - {own}
    report(world, card_usage(0, own, p=(10, None)), card_usage(30, other, p=(99, 30)), times=3)
    assert (idle_for(world), world.view.use.of("uid-p").peak_mib) == (0, 99)


def test_a_mig_card_gives_memory_and_no_load(world):
    world.agents["a"].cards[0]["mig"] = True
    world.tick(world.agents["a"].gpus())
    report(world, IDLE, times=3)
    use = world.view.use.of("uid-p")
    assert (idle_for(world), use.idle_s, use.peak_mib, use.watched_s) == (None, 0, 3000, 20)


def test_a_whole_card_of_the_kubelets_choice_speaks_for_its_pod():
    world = World()
    agent = world.add_node("a", 16000, 16000, mode="observe")
    run_pod(world, "p", gpu=1)
    hidden = {"pods": None, "memory_used_mib": 700}
    cards = card_usage(0, "a-0", facts=hidden), card_usage(40, "a-1", facts=hidden)
    report(world, *cards)
    assert idle_for(world) is None
    agent.given = {"p": ("a-1",)}
    world.tick(agent.pod_resources())
    report(world, *cards)
    assert (idle_for(world), world.view.use.of("uid-p").peak_mib) == (0, 700)


def test_a_sample_that_comes_during_a_replay_is_folded_after_it(world):
    report(world, IDLE, times=30)
    use, stored = world.view.use, world.view.use.of("uid-p")
    use.rewind()
    report(world, BUSY)
    use.restore("uid-p", stored)
    assert idle_for(world) is None
    list(use.resume())
    assert (idle_for(world), use.of("uid-p").idle_s) == (0, 290)


def test_an_ended_pod_is_forgotten(world):
    report(world, IDLE, times=3)
    world.view.pod_gone("uid-p")
    report(world, IDLE)
    assert (world.view.use.of("uid-p"), idle_for(world)) == (None, None)
