"""The checks of trees pass the scheduler, and fail on a misled one or a made-up record."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.judge.case import ANY, H100, SYSTEM_CRITICAL, merged
from benchmarks.judge.in_process import InProcessDriver, run_in_process
from benchmarks.judge.manifests import Size
from benchmarks.judge.named import NAMED
from benchmarks.judge.player import play
from benchmarks.judge.quotas import Charge, Quotas
from benchmarks.judge.show import story
from benchmarks.judge.tree_generator import generate_flood, generate_tree
from tests.judge.script import CARD, Script

HARD = {"a job beside its own claim": 758, "a gang that needs one straddling victim": 1089}


@pytest.mark.parametrize("seed", HARD.values(), ids=list(HARD))
def test_a_hard_tree_has_no_finding(seed):
    outcome = run_in_process(generate_tree(seed))
    assert not outcome.verdict.findings, story(outcome)


def test_generated_trees_have_no_finding_and_reach_each_kind_of_reclaim():
    outcomes = [
        *map(run_in_process, [*map(generate_tree, range(40)), *map(generate_flood, range(6))])
    ]
    assert not [story(each) for each in outcomes if each.verdict.findings]
    assert set().union(*(each.verdict.seen for each in outcomes)) >= {
        "a reclaim for a team's guarantee",
        "a reclaim for a team's share",
        "a reclaim from a relative",
        "a reclaim among several models",
        "an eviction in a flood",
    }


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("two-roots-of-teams", {"a": 13, "b": 19}),
        ("two-roots-of-queues", {"a": 9, "b": 7, "c": 16}),
        ("queue-with-a-priority", {"a": 8, "b": 14, "c": 10}),
    ],
)
def test_the_oracle_divides_as_kai_was_seen_to(name, split):
    quotas = Quotas(NAMED[name])
    seats = {seat[-1]: seat for seat in quotas.teams}
    demand = Counter({Charge(seats[team], "T4", False): 40_000 for team in split})
    shares = quotas.shares(demand, "T4")
    assert {team: shares[seats[team]] / 1000 for team in split} == split


MISLED = {
    "no limit": ("queue-with-a-priority", {"resources": {"gpu": {"limit": -1}}}, "over-quota"),
    "equal weights": ("two-roots-of-teams", {"weight": 1}, "wrong-split"),
    "no parents": ("two-roots-of-teams", {"parent": None}, "wrong-split"),
    "no guarantee": ("outsider-yields-to-a-guarantee", {"guarantee": None}, "no-reclaim"),
    "a larger one": ("outsider-yields-to-a-guarantee", {"guarantee": {ANY: 4}}, "forbidden-victim"),
    "a sheltered gang": ("gang-straddles-a-guarantee", {"guarantee": {ANY: 8}}, "no-reclaim"),
    "any model": ("guarantee-knows-its-model", {"guarantee": {ANY: 2}}, "no-reclaim"),
}


@pytest.mark.parametrize(("name", "spec", "kind"), MISLED.values(), ids=list(MISLED))
def test_a_scheduler_that_is_shown_another_tree_is_found_out(name, spec, kind):
    case = NAMED[name]
    shown = [merged(each, {"spec": spec}) if each in case.tree else each for each in case.objects]
    outcome = asyncio.run(play(case, InProcessDriver(replace(case, objects=shown))))
    assert outcome.verdict.findings[0].kind == kind


def lent(low=None, **teams):
    """Team a has both cards. Each team is given as its guarantee, and further fields."""
    script = Script(2)
    for name, (cards, spec) in ({"a": (1, {}), "b": (1, {})} | teams).items():
        script.b.team(name, guarantee={ANY: cards}, **spec)
    return script.create("low", [CARD] * 2, on=[(0, 0), (0, 1)], team="a", **(low or {}))


RIGHTS = {
    "a borrower": ({}, {}, True),
    "a team within its guarantee": ({"a": (2, {})}, {}, False),
    "a higher priority": ({}, {"priority": 9}, True),
    "a system-critical pod": ({}, {"priority": SYSTEM_CRITICAL}, False),
    "a young pod": ({"a": (1, {"minRuntime": "300s"})}, {}, False),
    "for a share": ({"a": (0, {}), "b": (0, {})}, {}, True),
    "for a team of weight 0": ({"a": (0, {}), "b": (0, {"weight": 0})}, {}, False),
    "a marked pod": ({"a": (0, {}), "b": (0, {})}, {"marked": True}, False),
}


@pytest.mark.parametrize("evicts", [True, False])
@pytest.mark.parametrize(("teams", "low", "allowed"), RIGHTS.values(), ids=list(RIGHTS))
def test_a_team_takes_back_just_what_it_may(teams, low, allowed, evicts):
    script = lent(low, **teams).create("job", team="b")
    kind = None if allowed == evicts else "forbidden-victim" if evicts else "no-reclaim"
    assert script.evict(*["low-0"] * evicts, cause="Reclaimed").finding() == kind


@pytest.mark.parametrize(("spare", "kind"), [(0, None), (1, "forbidden-victim")])
def test_a_parents_guarantee_shelters_its_children(spare, kind):
    script = Script(2)
    script.b.team("x", listed=False, guarantee={ANY: 1 + spare})
    script.b.team("a", "x")
    script.b.team("b", guarantee={ANY: 1})
    script.create("low", [CARD] * 2, on=[(0, 0), (0, 1)], team="a").create("job", team="b")
    assert script.evict("low-0", cause="Reclaimed").finding() == kind


@pytest.mark.parametrize(("node", "kind"), [(0, None), (1, "over-quota")])
def test_a_parents_limit_binds_on_its_model(node, kind):
    script = Script(1)
    script.nodes.append(script.b.node(1, model=H100))
    script.b.team("x", listed=False, limit={"H100": 0})
    script.b.team("a", "x")
    assert script.create("job", team="a").bind("job-0", node, 0).finding() == kind


@pytest.mark.parametrize(("cards", "kind"), [((0,), None), ((0, 1), "over-quota")])
def test_a_marked_pod_starts_only_within_its_guarantee(cards, kind):
    script = Script(2)
    script.b.team("a", guarantee={ANY: 1})
    script.create("job", [Size(len(cards))], team="a", marked=True)
    assert script.bind("job-0", 0, *cards).finding() == kind


@pytest.mark.parametrize(("seconds", "kind"), [(40, None), (70, "no-start")])
def test_a_pod_that_outstays_its_grace_period_frees_its_quota(seconds, kind):
    script = Script(2)
    script.b.team("a", limit={ANY: 1})
    script.create("low", on=[(0, 0)], team="a", grace=30).delete("low-0")
    script.create("job", team="a").rest().now += seconds
    assert script.finding() == kind


@pytest.mark.parametrize(("victim", "kind"), [("young-0", None), ("old-0", "victim-too-old")])
def test_a_reclaim_loses_the_least_work(victim, kind):
    script = Script(2)
    script.b.team("b", guarantee={ANY: 1})
    script.create("old", on=[(0, 0)]).rest(600).create("young", on=[(0, 1)])
    assert script.create("job", team="b").evict(victim, cause="Reclaimed").finding() == kind


def test_teams_that_evict_each_other_are_found():
    script = lent().create("job", team="b").evict("low-0", cause="Reclaimed").rest()
    script.gone("low-0").bind("job-0", 0, 0).create("again", team="a").rest()
    assert script.evict("job-0", job="again-0", cause="Reclaimed").finding() == "in-turn"


def test_an_end_in_a_flood_may_evict_nobody():
    script = lent(b=(0, {"weight": 0})).create("job", team="b").rest()
    script.b.case = replace(script.b.case, flood=True, steps=[])
    assert script.delete("low-0").evict("low-1").finding() == "evicted-for-an-end"


@pytest.mark.parametrize("other", [{"team": "lab"}, {"person": "bob"}])
@pytest.mark.parametrize(("starts", "kind"), [("job-0", None), ("older-0", "out-of-turn")])
def test_who_has_used_less_goes_before_an_older_job(other, starts, kind):
    script = Script(2).create("low", [CARD] * 2, on=[(0, 0), (0, 1)])
    script.create("older").rest().create("job", **other).rest()
    assert script.gone("low-0").bind(starts, 0, 0).finding() == kind
