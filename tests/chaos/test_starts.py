"""The check that each eviction is followed by the start of its job, and each of its excuses."""

import math

import pytest

from benchmarks.chaos.facts import LARGE_KINDS, LargeKind, Violation
from benchmarks.chaos.faults.scene import Scene
from benchmarks.chaos.report import Report
from benchmarks.chaos.settings import Settings
from benchmarks.chaos.starts import Outcome
from benchmarks.chaos.timeline import Span, Timeline
from benchmarks.chaos.workload import Workload
from tests.chaos.pods import bound, cluster, evict, found, quota, stop, waiting

VAIN = Outcome.VAIN


def judged(auditor, *spans, now=300):
    timeline = Timeline()
    timeline.spans = [Span(*span) for span in spans]
    outcomes = auditor.starts.judge(auditor.violations, timeline, now)
    assert found(auditor) == ({Violation.VAIN_EVICTION: ["big"]} if outcomes[VAIN] else {})
    return outcomes


def go(auditor, name, now, whom="big", **options):
    evict(auditor, name, now, whom, **options)
    auditor.gone(auditor.pods[name], now)


def crowded():
    """Eight shares fill the card that `big` has claimed."""
    shares = [bound(f"x{n}", 125) for n in range(8)]
    return cluster("ab", *shares, waiting("big", 1000, "a", priority=10))


@pytest.fixture
def evicted():
    """`x` has gone for `big` at 10 s."""
    auditor = cluster("ab", bound("x", 1000), waiting("big", 600, "a", priority=10))
    go(auditor, "x", 10)
    return auditor


@pytest.mark.parametrize("whom", ["big", None])
def test_victims_that_go_one_by_one_and_then_no_more_are_found(whom):
    auditor = crowded()
    for n, at in enumerate((0, 2, 6, 14)):
        go(auditor, f"x{n}", at, whom)
    auditor.seen(waiting("big", 1000, priority=10), 30)
    assert judged(auditor, now=30) == {Outcome.OPEN: 4}
    assert judged(auditor) == {VAIN: 4}
    story = auditor.violations[Violation.VAIN_EVICTION]["big"]
    assert "+14.0 s default/x3 of priority 0 is evicted from a" in story
    assert "+30.0 s big claims nothing" in story


@pytest.mark.parametrize(("at", "outcome"), [(40, Outcome.STARTED), (41, VAIN)])
def test_a_job_has_30_s_to_start(evicted, at, outcome):
    evicted.seen(bound("big", 600, priority=10), at)
    assert judged(evicted) == {outcome: 1}


@pytest.mark.parametrize(("at", "outcome"), [(40, Outcome.WITHDRAWN), (41, VAIN)])
def test_only_a_withdrawal_in_time_is_an_excuse(evicted, at, outcome):
    stop(evicted, "big", at)
    assert judged(evicted) == {outcome: 1}


FAULTS = {
    "one that ended under 30 s before": ([("servers", 20, 70)], Outcome.AFTER_FAULT),
    "one after another": ([("bus", 65, 70), ("servers", 0, 36)], Outcome.AFTER_FAULT),
    "one that ended longer before": ([("servers", 20, 69)], VAIN),
    "one that came too late": ([("servers", 41, 99)], VAIN),
    "30 s between two": ([("servers", 0, 20), ("bus", 51, 99)], VAIN),
}


@pytest.mark.parametrize(("spans", "outcome"), FAULTS.values(), ids=list(FAULTS))
def test_a_fault_begins_the_time_again(evicted, spans, outcome):
    evicted.seen(bound("big", 600, priority=10), 100)
    assert judged(evicted, *spans) == {outcome: 1}


def test_a_fault_that_is_still_in_force_is_not_taken_for_a_start(evicted):
    assert judged(evicted, ("servers", 20, math.inf)) == {Outcome.OPEN: 1}


TAKERS = {
    "a higher pod is bound in it": (bound("t", 500, priority=11), 12, Outcome.ROOM_TAKEN),
    "a higher pod claims it": (waiting("t", 500, "a", priority=11), 12, Outcome.ROOM_TAKEN),
    "an equal is bound in it": (bound("t", 500, priority=10), 12, VAIN),
    "a higher pod leaves enough": (bound("t", 400, priority=11), 12, VAIN),
    "a higher pod goes elsewhere": (bound("t", 500, "b", priority=11), 12, VAIN),
    "a higher pod only waits": (waiting("t", 500, priority=11), 12, VAIN),
    "a higher pod comes too late": (bound("t", 500, priority=11), 41, VAIN),
}


@pytest.mark.parametrize(("taker", "at", "outcome"), TAKERS.values(), ids=list(TAKERS))
def test_only_a_job_ahead_may_take_the_room(evicted, taker, at, outcome):
    evicted.seen(taker, at)
    assert judged(evicted) == {outcome: 1}


POOL = {
    "a guarantee takes the pool": ("blue", 500, Outcome.QUOTA_TAKEN),
    "a guarantee leaves enough": ("blue", 400, VAIN),
    "a borrower, which may be within its share": ("blue", 501, Outcome.QUOTA_TAKEN),
    "a team outside the pool": ("green", 500, VAIN),
}


@pytest.mark.parametrize(("team", "mib", "outcome"), POOL.values(), ids=list(POOL))
def test_only_a_job_ahead_may_take_the_quota(team, mib, outcome):
    quotas = [quota(name, min="500", max="1000") for name in ("red", "blue")]
    pods = bound("x", 1000, team="red"), waiting("big", 600, "a", team="red", priority=10)
    auditor = cluster("ab", *pods, quotas=quotas)
    go(auditor, "x", 10)
    auditor.seen(bound("t", mib, "b", team=team), 12)
    assert judged(auditor) == {outcome: 1}


def test_no_borrower_is_ahead_of_a_job_within_its_guarantee():
    quotas = [quota(name, min="500", max="1000") for name in ("red", "blue")]
    pods = bound("x", 1000, team="blue"), waiting("big", 500, "a", team="red")
    auditor = cluster("ab", *pods, quotas=quotas)
    go(auditor, "x", 10)
    auditor.seen(bound("t", 501, "b", team="blue"), 12)
    assert judged(auditor) == {VAIN: 1}


@pytest.mark.parametrize(
    ("target", "claim", "outcome"),
    [("agents", None, Outcome.NODE_LOST), ("agents", "a", VAIN), ("servers", None, VAIN)],
)
def test_a_claim_may_end_with_its_nodes_lease(evicted, target, claim, outcome):
    evicted.seen(waiting("big", 600, claim, priority=10), 20)
    assert judged(evicted, (target, 11, 21)) == {outcome: 1}


@pytest.mark.parametrize(("members", "outcome"), [(2, Outcome.STARTED), (1, VAIN)])
def test_a_gang_has_started_only_when_it_is_whole(members, outcome):
    gang = {"gang": "big", "size": 2, "priority": 10}
    auditor = cluster("a", bound("x", 1000), *(waiting(f"g{n}", 500, "a", **gang) for n in (0, 1)))
    go(auditor, "x", 10)
    for n in range(members):
        auditor.seen(bound(f"g{n}", 500, **gang), 11)
    assert judged(auditor) == {outcome: 1}


ENDS = {
    "its own end leaves the team within it": (stop, 400, "a", Outcome.RIGHT_LOST),
    "the team still borrows": (stop, 501, "a", VAIN),
    "the team has nothing on the claimed node": (stop, 400, "b", VAIN),
    "the job's own eviction does": (go, 400, "a", VAIN),
}


@pytest.mark.parametrize(("end", "mib", "node", "outcome"), ENDS.values(), ids=list(ENDS))
def test_a_reclaim_may_stop_short_of_a_guarantee(end, mib, node, outcome):
    quotas = [quota(name, min="500", max="2000") for name in ("red", "blue", "green")]
    red = ("x", 100, "a"), ("y", mib, node), ("z", 300, "b")
    pods = (bound(*each, team="red") for each in red)
    auditor = cluster("ab", *pods, waiting("big", 500, "a", team="blue"), quotas=quotas)
    go(auditor, "x", 10, reason="Reclaimed")
    end(auditor, "z", 11)
    assert list(judged(auditor)) == [outcome]


def test_a_reclaim_is_held_to_the_same():
    quotas = [quota(name, min="500", max="1000") for name in ("red", "blue")]
    pods = bound("x", 1000, team="red"), waiting("big", 500, "a", team="blue")
    auditor = cluster("a", *pods, quotas=quotas)
    go(auditor, "x", 10, reason="Reclaimed")
    assert judged(auditor) == {VAIN: 1}


@pytest.mark.parametrize(("victims", "starts", "counted"), [(8, 1, 1), (7, 1, 0), (8, 0, 0)])
def test_a_large_preemption_counts_if_it_evicted_eight_and_started(victims, starts, counted):
    auditor = crowded()
    for n in range(victims):
        go(auditor, f"x{n}", 1)
    if starts:
        auditor.seen(bound("big", 1000, priority=10), 2)
    assert auditor.starts.large()[LargeKind("Preempted", "shares")] == counted


@pytest.mark.parametrize(("rivals", "counted"), [([], 1), (["rival"], 0)])
def test_a_victim_without_an_event_counts_for_the_only_job_that_claimed_its_node(rivals, counted):
    auditor = crowded()
    for name in rivals:
        auditor.seen(waiting(name, 100, "a", priority=10), 0)
    for n in range(8):
        go(auditor, f"x{n}", 1, "big" if n else None)
    auditor.seen(bound("big", 1000, priority=10), 2)
    assert auditor.starts.large()[LargeKind("Preempted", "shares")] == counted


def test_even_the_shortest_campaign_waits_for_one_of_everything():
    auditor = cluster("a", *(bound(f"g{n}", 100, gang="g", size=2) for n in (0, 1)))
    workload = Workload(None, auditor, seed=1, pods_per_s=1, cards=2)
    report = Report(Scene(Settings(pods=1, gangs=1, preemptions=1), None, auditor), workload)
    wanted = ("pods without GPUs", "large preemptions", "gangs that ran to their end")
    lines = {f"only 0 {what}, of 1" for what in wanted}
    assert lines <= set(report.short_of())
    for name in ("g0", "g1"):
        stop(auditor, name, 1)
    assert lines - set(report.short_of()) == {"only 0 gangs that ran to their end, of 1"}


def test_a_campaign_with_too_few_large_preemptions_falls_short():
    auditor = crowded()
    for n in range(8):
        go(auditor, f"x{n}", 1)
    auditor.seen(bound("big", 1000, priority=10), 2)
    workload = Workload(None, auditor, seed=1, pods_per_s=1, cards=2)
    scene = Scene(Settings(pods=0, gangs=0, preemptions=40), None, auditor)
    short = [line for line in Report(scene, workload).short_of() if "8 evictions" in line]
    assert len(short) == len(LARGE_KINDS) - 1
    assert "only 0 starts after 8 evictions (reclaimed shares), of 1" in short
