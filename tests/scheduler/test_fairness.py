"""The order between teams and between people, with no object at all."""

import pytest

from consumers.state.recent import HALF_LIFE_S, Recent
from pipeline.teams import Payer
from tests.support.quotas import team
from tests.support.teams import HOUR, Org

gated = pytest.mark.parametrize("gate_over", [0, 8])


def next_after(org, name):
    """The pods that start when this one ends."""
    before = set(org.running())
    org.end(name)
    return sorted(set(org.running()) - before)


@gated
def test_another_team_is_next_after_a_flood_and_nobody_is_evicted(gate_over):
    org = Org(4, gate_over=gate_over)
    first, *_ = org.ask("a", 100)
    modest = org.ask("b")
    assert (next_after(org, first), org.evicted) == (modest, [])


@gated
def test_a_teammate_is_next_after_a_sweep(gate_over):
    org = Org(4, gate_over=gate_over)
    first, *_ = org.ask("a", 100, user="ana")
    modest = org.ask("a", user="ben")
    assert next_after(org, first) == modest


def test_more_people_buy_their_team_no_more_turns():
    org = Org(4)
    filler = org.ask("z", 4)
    for user in "pqrs":
        org.ask("a", 4, user=user)
    org.ask("b", 9)
    org.end(*filler)
    assert org.split() == {"a": 2, "b": 2}


def test_a_flood_that_has_waited_for_days_still_lets_others_pass():
    org = Org(2)
    org.ask("a", 100)
    for _ in range(48):
        org.run(HOUR, every=HOUR)
        org.end(org.running()[0])
    modest = org.ask("b", 2)
    assert next_after(org, org.running()[0]) == modest[:1]


def test_priority_comes_before_recent_use():
    org = Org(1)
    first, urgent = org.ask("a", 2, priority=5)
    org.ask("b")
    assert next_after(org, first) == [urgent]


@pytest.mark.parametrize(("hours", "goes"), [(1, "b"), (5 * 24, "a")])
def test_past_use_fades(hours, goes):
    org = Org(8)
    heavy = org.ask("a", 8)
    org.run(4 * HOUR, every=HOUR)
    org.end(*heavy)
    org.run(hours * HOUR, every=HOUR)
    light = org.ask("b", 8)
    org.run(HOUR, every=HOUR)
    org.end(*light)
    filler = org.ask("z", 8)
    org.ask("a"), org.ask("b")
    assert next_after(org, filler[0])[0][0] == goes


def test_a_heavy_users_job_runs_in_the_end_under_a_light_teams_endless_stream():
    org = Org(8, 2)
    org.ask("a", gpu=8)
    org.ask("b", 40)
    (starving,) = org.ask("a", gpu=2)
    hours = 0
    while hours < 30 and starving not in org.running():
        org.run(HOUR, every=600)
        org.end(org.running("b")[0])
        hours += 1
    assert 12 <= hours <= 14


def test_in_a_tree_branches_take_turns_before_their_teams():
    parents = team("x", weight=0), team("y", weight=0)
    org = Org(
        4, objects=[*parents, team("a", parent="x"), team("b", parent="x"), team("c", parent="y")]
    )
    filler = org.ask("z", 4)
    for name in "abc":
        org.ask(name, 9)
    org.end(*filler)
    assert org.split() == {"a": 1, "b": 1, "c": 2}


def test_use_that_is_recalled_after_a_restart_counts():
    org = Org(1)
    org.view.quotas.recall(Payer("a"), "", 8, org.view.now - 2 * HOUR, org.view.now - HOUR)
    (filler,) = org.ask("z")
    org.ask("a")
    modest = org.ask("b")
    assert next_after(org, filler) == modest


def test_recent_use_outlasts_an_edit_of_the_teams():
    org = Org(1)
    (first, _) = org.ask("a", 2)
    org.run(HOUR, every=HOUR)
    modest = org.ask("b")
    org.apply(team("other"))
    assert next_after(org, first) == modest


@pytest.mark.parametrize("step", [1, -1])
def test_the_mean_halves_in_a_day_in_whatever_order_it_is_told(step):
    recent = Recent()
    for cards, at in [(1000, 0), (-1000, HALF_LIFE_S)][::step]:
        recent.change(cards, at)
    assert [recent.mean(days * HALF_LIFE_S) for days in (1, 2)] == pytest.approx([500, 250])
