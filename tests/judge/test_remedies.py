"""The quick part of `make judge-remedies`, and that it catches each kind of false remedy."""

import asyncio

import pytest

from benchmarks.judge.case import H100
from benchmarks.judge.in_process import InProcessDriver
from benchmarks.judge.manifests import Builder, Size, Workload
from benchmarks.judge.remedies.cases import Trial, draw
from benchmarks.judge.remedies.check import check
from benchmarks.judge.remedies.report import Tally, account
from benchmarks.judge.remedies.runs import in_process
from consumers.api.why import Why

SEEDS = [*range(30), 37, 128, 148, 285, 308, 359, 473, 487, 704, 1177]
"""The last ones are hard: a race, an order of ends, a mark by priority, a gated member."""


def test_the_first_remedy_starts_the_pod_in_generated_cases():
    tally = Tally()
    for seed in SEEDS:
        tally.add(seed, result := in_process(draw(seed)))
        assert not result.findings, f"--seed {seed}\n{account(result)}"
    assert tally.followed >= 0.7 * len(SEEDS), tally.totals()
    assert {"remove", "outrank", "ask-less"} <= set(tally.steps), tally.totals()


def test_a_question_that_changes_the_cluster_is_a_finding(monkeypatch):
    answer = Why.answer

    async def meddling(self, *arguments):
        found = await answer(self, *arguments)
        self._view.pod_gone("t-ml/old-0")
        return found

    trial = Trial(cluster(1, one("old"), one("wish")).case, earliest=1)
    assert not in_process(trial).findings
    monkeypatch.setattr(Why, "answer", meddling)
    assert in_process(trial).findings[0].kind == "disturbed"


def followed(builder, *steps, stops=()):
    """The waiting pod whose name sorts last is given this remedy."""

    class Adviser(InProcessDriver):
        async def why(self, key):
            remedy = {"node": "t-n0", "steps": [s | {"text": ""} for s in steps], "stops": stops}
            return {"state": "waiting", "cut_short": False, "remedies": [remedy] * bool(steps)}

    trial = Trial(builder.case, earliest=len(builder.case.steps) - 1, choice=-1)
    return asyncio.run(check(trial, Adviser(builder.case)))


def kinds(*arguments, **options):
    return [finding.kind for finding in followed(*arguments, **options).findings]


def cluster(cards, *workloads, **node):
    builder = Builder("made-up", "t")
    builder.node(cards, **node)
    for work in workloads:
        builder.create(work)
    return builder


def one(name, **options):
    return Workload(name, [Size()], **options)


def remove(name):
    return {"kind": "remove", "pod": f"t-ml/{name}"}


def test_a_true_remedy_has_no_finding():
    assert kinds(cluster(1, one("old"), one("wish")), remove("old-0")) == []


def test_a_removal_that_frees_too_little_is_false():
    builder = cluster(2, one("a"), one("b"), Workload("wish", [Size(2)]))
    assert kinds(builder, remove("a-0")) == ["no-start"]


def test_room_that_goes_to_one_ahead_is_false_and_is_printed():
    result = followed(cluster(1, one("old"), one("ahead"), one("wish")), remove("old-0"))
    assert "Finding, another-started: it waits, and ml/ahead-0 started" in account(result)
    (tally := Tally()).add(7, result)
    assert "1 failed:\n      1  another-started (remove): 7" in tally.totals()


def test_a_pod_that_is_changed_loses_its_place():
    big = Workload("wish", [Size(cpu=2)])
    builder = cluster(1, one("old"), big, one("behind"))
    assert kinds(builder, remove("old-0")) == []
    less = {"kind": "ask-less", "resource": "cpu", "value": 1500}
    assert kinds(builder, less, remove("old-0")) == ["another-started"]


def test_a_removed_pod_is_replaced_by_its_controller():
    builder = cluster(1, one("old", owner="ReplicaSet", priority=10), one("wish"))
    assert kinds(builder, remove("old-0")) == ["replacement-came-back"]
    assert kinds(builder, remove("old-0") | {"replaced": True}) == []


def test_a_gang_must_start_whole():
    gang = Workload("wish", [Size()] * 2, gang_size=2)
    builder = cluster(2, one("a"), one("b"), gang)
    assert kinds(builder, remove("a-0")) == ["no-start"]
    assert kinds(builder, remove("a-0"), remove("b-0")) == []


def test_a_pod_that_stops_must_have_been_named():
    builder, outrank = cluster(1, one("old"), one("wish")), {"kind": "outrank", "value": 0}
    assert kinds(builder, outrank) == ["untold-stop"]
    assert kinds(builder, outrank, stops=["t-ml/old-0"]) == []


def test_a_sibling_is_no_price_to_pay():
    builder = cluster(1, Workload("web", [Size()] * 2, owner="ReplicaSet"))
    assert kinds(builder, remove("web-0")) == ["own-sibling"]


def test_a_removal_must_keep_the_budget():
    builder = cluster(1, one("old"), one("wish"))
    builder.budget("ml", {"app": "old"}, 1)
    assert kinds(builder, remove("old-0")) == ["budget-broken"]


def test_a_whole_card_must_not_become_an_instance():
    builder = cluster(1, one("wish"), model=H100, mig_cards=1)
    share = {"kind": "ask-less", "resource": "nvidia.com/gpumem-percentage", "value": 99}
    assert kinds(builder, share) == ["became-an-instance"]


@pytest.mark.parametrize(
    "step",
    [
        {"kind": "pray"},
        {"kind": "remove"},
        remove("nobody-0"),
        {"kind": "wait", "pod": "t-ml/old-0"},
        {"kind": "port"},
        {"kind": "outrank", "value": 2_000_000_000},
    ],
)
def test_a_step_that_cannot_be_followed_is_a_finding(step):
    assert kinds(cluster(1, one("old"), one("wish")), step) == ["unusable"]


def test_an_answer_without_a_remedy_is_counted():
    (tally := Tally()).add(7, followed(cluster(1, one("old"), one("wish"))))
    assert (tally.asked, tally.followed, tally.silent) == (1, 0, {"waiting": ["7"]})


def test_a_seed_always_gives_the_same_trial():
    assert draw(7) == draw(7) != draw(8)
