"""A few cases through the real API server and kube-scheduler."""

from benchmarks.judge.compare import compare
from benchmarks.judge.live import run_live
from benchmarks.judge.named import NAMED
from benchmarks.judge.show import story

CASES = (
    "eight-victims",
    "borrower-holds-rdma",
    "gang-with-anti-affinity",
    "gang-volume-on-a-full-node",
    "gang-needs-rdma",
    "gang-of-unlike-members",
    "crashing-pod-under-a-budget",
    "forged-missing-member",
)


def test_live_cases_have_no_finding_and_end_as_they_do_in_process():
    outcomes = []
    run_live([NAMED[name] for name in CASES], outcomes.append)
    assert len(outcomes) == len(CASES)
    for outcome in outcomes:
        compared, differences = compare(outcome)
        assert outcome.verdict.findings + differences == [], story(outcome)
        assert compared
