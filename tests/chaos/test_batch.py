"""The checks of batch Jobs can fail, and let pass a Job that is evicted and starts again."""

import pytest

from benchmarks.chaos.facts import JobKind, Violation
from benchmarks.chaos.timeline import Span, Timeline
from tests.chaos.pods import bound, cluster, edited, evict, found, waiting

PAIR = JobKind(2, "Never")


def worker(name, state=bound):
    manifest = state(name, 500, gang="job-0", size=2)
    return edited(manifest, "metadata", ownerReferences=[{"kind": "Job", "name": "job-0"}])


def job(suspend=False, **status):
    return {"metadata": {"name": "job-0"}, "spec": {"suspend": suspend}, "status": status}


def go(auditor, now, *names):
    for name in names:
        evict(auditor, name, now)
        auditor.gone(auditor.pods[name], now)


def judged(auditor, now, *spans):
    timeline = Timeline()
    timeline.spans = [Span(*span) for span in spans]
    auditor.batch.tick(now, timeline)
    auditor.gangs.tick(now, timeline.touches)
    auditor.evictions.judge(auditor.violations, timeline.touches)
    return found(auditor)


@pytest.fixture
def running():
    auditor = cluster("a")
    auditor.batch.add(PAIR)
    for name in "xy":
        auditor.seen(worker(name), 0)
    return auditor


@pytest.fixture
def evicted(running):
    """Both workers have gone at 10 s, for a failed card."""
    running.stranded.add("job-0")
    go(running, 10, "x", "y")
    return running


def test_a_job_that_starts_again_passes_and_is_counted(evicted):
    for state, now in ((waiting, 12), (bound, 100)):
        assert not evicted.batch.restarts
        for name in "pq":
            evicted.seen(worker(name, state), now)
    assert judged(evicted, 200) == {}
    assert (evicted.batch.restarts, evicted.batch.requeued_s) == ({PAIR: 1}, [2])


@pytest.mark.parametrize(
    ("now", "spans", "late"),
    [(40, [], False), (41, [], True), (56, [("servers", 20, 26)], False), (57, [("bus", 20, 26)], True)],
)  # fmt: skip
def test_all_of_its_pods_must_be_back_in_30_s_without_a_fault(evicted, now, spans, late):
    evicted.seen(worker("p", waiting), 11)
    assert judged(evicted, now, *spans) == ({Violation.NOT_REQUEUED: ["job-0"]} if late else {})


@pytest.mark.parametrize("resumed", [True, False])
def test_a_job_that_is_left_suspended_is_found(running, resumed):
    running.batch.job_seen(job(suspend=True), 1)
    running.batch.job_seen(job(suspend=not resumed), 20)
    assert judged(running, 32) == ({} if resumed else {Violation.NOT_REQUEUED: ["job-0"]})


@pytest.mark.parametrize("kind", ["FailureTarget", "Failed"])
def test_a_spent_retry_and_a_failure_are_found(running, kind):
    running.batch.job_seen(job(active=2), 1)
    assert found(running) == {}
    running.batch.job_seen(job(failed=1), 2)
    assert found(running) == {Violation.RETRY_SPENT: ["job-0"]}
    end = {"type": kind, "status": "True", "message": "it has reached its backoff limit"}
    running.batch.job_seen(job(failed=7, conditions=[end]), 3)
    assert found(running)[Violation.JOB_FAILED] == ["job-0"]


def test_each_eviction_of_a_job_needs_its_own_reason(evicted):
    for name in "pq":
        evicted.seen(worker(name), 12)
    evicted.stranded.clear()
    go(evicted, 20, "p", "q")
    assert judged(evicted, 21) == {Violation.BOOKING_LOST: ["p"]}


@pytest.mark.parametrize(("now", "late"), [(77, False), (78, True)])
def test_a_gang_that_starts_again_has_the_roll_back_time_again(evicted, now, late):
    evicted.seen(worker("q", waiting), 12)
    evicted.seen(worker("p"), 12)
    assert judged(evicted, now) == ({Violation.PARTIAL_GANG: ["job-0"]} if late else {})


@pytest.mark.parametrize("dismissed", [True, False])
def test_pods_go_without_an_eviction_only_with_their_job(running, dismissed):
    running.batch.all["job-0"].dismissed = dismissed
    for name in "xy":
        running.gone(running.pods[name], 1)
    lost = {Violation.BOOKING_LOST: ["x", "y"], Violation.NOT_REQUEUED: ["job-0"]}
    assert judged(running, 99) == ({} if dismissed else lost)
