"""The quick part of `make judge`."""

import pytest

from benchmarks.judge.compare import compare
from benchmarks.judge.generator import generate
from benchmarks.judge.in_process import run_in_process
from benchmarks.judge.named import NAMED
from benchmarks.judge.show import story
from consumers.scheduler.scheduler import Scheduler
from gpubus.replay.cluster import Cluster

SEEDS = range(150)


@pytest.mark.parametrize("name", NAMED)
def test_a_named_case_has_no_finding(name):
    outcome = run_in_process(NAMED[name])
    assert not outcome.verdict.findings, story(outcome)


@pytest.fixture(scope="module")
def outcomes():
    return [run_in_process(generate(seed)) for seed in SEEDS]


def test_generated_cases_have_no_finding(outcomes):
    assert not [story(each) for each in outcomes if each.verdict.findings]


@pytest.mark.parametrize(
    "situation",
    [
        "a preemption",
        "a reclaim",
        "a gang evicts",
        "a gang is evicted",
        "a victim under a budget",
        "a victim without GPUs",
        "an eviction for an instance",
        "a job kept out of held room",
        "a job over quota",
    ],
)
def test_generated_cases_reach(outcomes, situation):
    assert sum(situation in each.verdict.seen for each in outcomes) >= 3


def test_a_seed_always_gives_the_same_case():
    assert generate(7) == generate(7) != generate(8)


def test_a_scheduler_that_never_rests_is_a_finding(monkeypatch):
    monkeypatch.setattr(Scheduler, "busy", property(lambda _: True, lambda *_: None), raising=False)
    (finding,) = run_in_process(NAMED["eight-victims"]).verdict.findings
    assert finding.kind == "broke"
    assert "has not come to rest" in finding.text


def test_a_round_that_ends_otherwise_in_process_is_a_finding(monkeypatch):
    outcome = run_in_process(NAMED["eight-victims"])
    assert compare(outcome) == (2, [])
    monkeypatch.setattr(Cluster, "settle", lambda _: [])
    assert {finding.kind for finding in compare(outcome)[1]} == {"live-differs"}
