"""Trees of teams: splits, guarantees by model, limits, victims, marks and windows."""

import random
import time

import pytest

from consumers.scheduler.actions import Evict
from consumers.scheduler.division import Claimant, divide
from pipeline.quotas import TEAM
from tests.support.quotas import PLUGINS, capped, elastic, kai_queue, team
from tests.support.site import HOST, NEVER
from tests.support.teams import H100, HOUR, KEEP, T4, Org

DEVICES = {"key": "nvidia.com/gpu"}


def cards(count):
    return {"*": count}


TREE = {
    "Queue": [
        kai_queue("x", 12, 1), kai_queue("y", 8, 2), kai_queue("a", 8, 1, parentQueue="x"),
        kai_queue("b", 4, 3, parentQueue="x"), kai_queue("c", 8, 1, parentQueue="y"),
    ],
    "Team": [
        team("x", guarantee=cards(12)), team("y", guarantee=cards(8), weight=2),
        team("a", parent="x", guarantee=cards(8)), team("c", parent="y"),
        team("b", parent="x", guarantee=cards(4), weight=3),
    ],
}  # fmt: skip


@pytest.mark.parametrize("gate_over", [0, 8])
@pytest.mark.parametrize("kind", TREE)
def test_a_tree_gives_kais_splits_and_no_end_evicts(kind, gate_over):
    org = Org(8, 8, 8, 8, objects=TREE[kind], gate_over=gate_over)
    seen = []
    for name in "abc":
        org.ask(name, 40, queue=name)
        seen.append((org.split(), len(org.evicted)))
    assert seen == [({"a": 32}, 0), ({"a": 13, "b": 19}, 19), ({"a": 9, "b": 7, "c": 16}, 35)]
    assert (org.churn(64), org.split()) == ([], {"a": 9, "b": 7, "c": 16})


@pytest.mark.parametrize("order", ["abc", "cba", "bca"])
def test_a_queue_of_higher_priority_fills_its_limit_first(order):
    queues = kai_queue("a", 4, 1), kai_queue("b", 4, 3), kai_queue("c", 4, 1, 10, priority=200)
    org = Org(8, 8, 8, 8, objects=queues)
    for name in order:
        org.ask(name, 40, queue=name)
    assert (org.churn(32), org.split()) == ([], {"a": 8, "b": 14, "c": 10})


@pytest.mark.parametrize("seed", range(50))
def test_a_division_gives_out_all_that_is_wanted_and_keeps_to_the_weights(seed):
    draw = random.Random(seed).randrange
    teams = [Claimant(draw(5), draw(30), 1 + draw(4)) for _ in range(1 + draw(6))]
    owed = [min(each.guarantee, each.demand) for each in teams]
    shares = divide(amount := sum(owed) + draw(40), teams)
    assert sum(shares) == min(amount, sum(each.demand for each in teams))
    for each, least, share in zip(teams, owed, shares, strict=True):
        assert least <= share <= each.demand
        for other, others_least, others in zip(teams, owed, shares, strict=True):
            if share < each.demand:
                assert (others - others_least - 1) / other.weight < (
                    share - least + 1
                ) / each.weight


def test_an_unused_guarantee_goes_to_a_sibling_before_a_cousin():
    teams = (
        team("idle", parent="x", guarantee=cards(6)),
        team("a", parent="x"),
        team("x"),
        team("b"),
    )
    org = Org(8, objects=teams)
    org.ask("b", 9), org.ask("a", 9)
    assert org.split()["a"] == 7
    org.ask("idle", 6)
    assert org.split() == {"idle": 6, "a": 1, "b": 1}


def test_a_parents_own_pods_have_what_its_children_leave():
    org = Org(8, objects=[team("x", guarantee=cards(8)), team("a", parent="x", guarantee=cards(6))])
    org.ask("a", 9), org.ask("x", 9)
    assert org.split() == {"a": 6, "x": 2}


def test_two_teams_share_one_card():
    org = Org(1, objects=[team("a"), team("b")])
    org.ask("a", 6, mem=4096), org.ask("b", 6, mem=4096)
    assert org.split() == {"a": 2, "b": 2}


def test_the_odd_card_goes_to_the_largest_remainder():
    org = Org(8, objects=[team("a", guarantee=cards(3), weight=2), team("b", guarantee=cards(4))])
    org.ask("b", 9), org.ask("a", 9)
    assert org.split() == {"a": 4, "b": 4}


def test_more_teams_than_cards_take_turns():
    org, seen = Org(2, objects=[team(name) for name in "abc"]), set()
    for name in "abc":
        org.ask(name, 5)
    for _ in range(4):
        assert org.churn(1) == []
        seen.update(org.split())
    assert seen == set("abc")


@pytest.mark.parametrize("ask", [{"gpu": 16}, {"spec": {"nodeSelector": {"pool": "typo"}}}])
def test_a_job_that_can_never_run_is_no_demand(ask):
    org = Org(8, objects=[team("a"), team("b"), team("c", guarantee=cards(6))])
    org.ask("c", 6, **ask), org.ask("a", 9), org.ask("b", 9)
    assert org.split() == {"a": 4, "b": 4}


def test_cards_that_no_waiting_job_may_use_are_in_no_share():
    org, here = Org(8, 8, objects=[team("a"), team("b")]), {"nodeSelector": {HOST: "a"}}
    org.ask("a", 9, spec=here), org.ask("b", 9, spec=here)
    assert org.split() == {"a": 4, "b": 4}


@pytest.mark.parametrize("large", ["a", "n"])
def test_a_job_that_is_larger_than_its_share_has_its_turn_once_it_is_overdue(large):
    org = Org(4, objects=[team("a"), team("b")])
    org.ask("b", 99)
    (name,) = org.ask(large, gpu=4)
    hours_run = []
    for hour in range(55):
        org.run(HOUR, every=HOUR // 2)
        for each in org.running("b")[:1]:
            org.end(each)
        hours_run += [hour] * (name in org.running())
    assert 11 <= hours_run[0] <= 16
    # Only a guarantee would evict a namespace that is in no team.
    assert hours_run[-1] in ((46, 47, 48) if large == "a" else [54])


def test_an_end_that_brings_a_gang_within_its_share_holds_room_but_evicts_nobody():
    org = Org(12, objects=[team(name) for name in "abc"])
    first, second, *_ = org.ask("a", 4)
    org.ask("c", 20), org.ask("b", size=5)
    org.end(first, second)
    org.run(200, every=10)
    assert (org.split(), org.evicted) == ({"a": 2, "c": 8}, [])
    org.end(*org.running("c")[:3])
    assert org.split() == {"a": 2, "b": 5, "c": 5}


def test_priority_still_orders_namespaces_in_no_team():
    org = Org(4, objects=[team("unrelated")])
    org.ask("high", 20, priority=10), org.ask("low", 20)
    for _ in range(8):
        org.end(org.running()[0])
    assert (org.split(), org.evicted) == ({"high": 4}, [])


def test_a_team_of_weight_0_uses_only_what_nobody_else_wants():
    org = Org(4, objects=[team("a", weight=0), team("b")])
    org.ask("a", 4), org.ask("b", 3)
    assert org.split() == {"a": 1, "b": 3}


# Models.


def mixed(*objects, **settings):
    """The node a has the T4s, and b the H100s."""
    return Org([T4] * 4, [H100] * 4, objects=objects, **settings)


def test_a_team_that_paid_for_t4s_gives_h100s_back():
    org = mixed(team("t", guarantee={"T4": 4}), team("h", guarantee={"H100": 4}))
    org.ask("t", 4, model="H100", priority=10)
    org.ask("h", 4, model="H100")
    assert org.split("b") == {"h": 4}


@pytest.mark.parametrize("gate_over", [0, 1])
def test_pods_that_accept_any_card_take_their_own_teams_model(gate_over):
    org = mixed(
        team("t", guarantee={"t4": 4}), team("h", guarantee={"H100": 4}), gate_over=gate_over
    )
    for _ in range(4):
        org.ask("h"), org.ask("t")
    assert (org.split("a"), org.split("b"), org.evicted) == ({"t": 4}, {"h": 4}, [])


def test_borrowing_one_model_costs_no_guarantee_of_another():
    org = mixed(team("t", guarantee={"T4": 4}))
    org.ask("t", 4, model="H100"), org.ask("n", 4), org.ask("t", 4)
    assert org.split() == {"t": 8}


def test_a_guarantee_of_t4s_does_not_go_first_for_an_h100():
    org = mixed(team("t", guarantee={"T4": 4}), team("h", guarantee={"H100": 4}))
    org.ask("n", 4, model="T4", priority=2_000_000_000)
    first, *_ = org.ask("h", 5, model="H100")
    org.ask("t")
    org.end(first)
    org.rest()
    assert (org.split("b"), org.evicted) == ({"h": 4}, [])


def test_a_guarantee_of_any_model_makes_way_for_one_by_name():
    org = mixed(team("a", guarantee=cards(4)), team("h", guarantee={"H100": 4}))
    fillers = org.ask("n", 4, model="T4")
    org.ask("a", 4, model="H100")
    org.end(*fillers)
    org.ask("h", 4, model="H100")
    assert (org.split("b"), len(org.evicted)) == ({"h": 4}, 4)


def test_a_guarantee_of_t4s_takes_no_claim_on_an_h100():
    teams = team("a", parent="x", guarantee={"T4": 3}), team("b", parent="x"), team("c"), team("x")
    org = mixed(*teams)
    org.ask("b", 2), org.ask("a", 5), org.ask("c")
    org.apply(*org.pods("c", 5, model="H100"))
    org.run(90)
    assert (org.split("b"), len(org.evicted)) == ({"a": 2, "c": 2}, 2)


def test_a_share_counts_by_its_compute_if_that_is_more():
    org = Org(4, objects=[team("t", limit=cards(1))])
    org.ask("t", 4, mem=1024, cores=99)
    assert org.split() == {"t": 1}


def test_idle_t4s_do_not_hide_that_one_team_has_all_h100s():
    org = mixed(team("a"), team("b"))
    org.ask("a", 4, model="H100"), org.ask("b", 4, model="H100")
    assert (org.split(), org.churn(8, model="H100")) == ({"a": 2, "b": 2}, [])


def test_teams_that_accept_any_card_do_not_swap_models():
    org = mixed(team("a"), team("b"))
    org.ask("a", 4, model="T4"), org.ask("b", 4, model="H100")
    org.ask("a", 9), org.ask("b", 9)
    assert org.evicted == []


LIMITS = {
    "one model": ({"H100": 1}, {"a": 4, "b": 1}),
    "none of a model": ({"H100": 0}, {"a": 4}),
    "each model": ({"H100": 1, "T4": 2}, {"a": 2, "b": 1}),
    "all cards, and one model": ({"T4": 0, "*": 3}, {"b": 3}),
    "a model that is not there": ({"A100": 0}, {"a": 4, "b": 4}),
}


@pytest.mark.parametrize(("limit", "want"), LIMITS.values(), ids=list(LIMITS))
def test_a_limit_by_model(limit, want):
    org = mixed(team("t", limit=limit))
    org.ask("t", 9)
    assert {node: org.split(node)["t"] for node in "ab" if org.split(node)} == want


def test_what_a_limit_stops_takes_nothing_from_the_others_shares():
    org = mixed(team("t", limit={"H100": 0}), team("a"), team("b"))
    org.ask("t", 9, model="H100"), org.ask("a", 9), org.ask("b", 9)
    assert org.split() == {"a": 4, "b": 4}


def test_a_limit_holds_on_a_node_of_two_models():
    org = Org([H100, H100, T4, T4], objects=[team("t", limit={"T4": 1, "H100": 1})])
    org.ask("t", 4)
    assert org.split() == {"t": 2}


def test_a_key_that_names_two_models_limits_a_gang_across_both():
    small = type(H100)(model="NVIDIA H100 PCIe", memory_mib=81920)
    org = Org([H100] * 2, [small] * 2, objects=[team("t", limit={"H100": 3})])
    org.ask("t", size=4)
    assert org.split() == {}
    org.ask("t", size=3)
    assert org.split() == {"t": 3}


def test_a_share_is_its_part_of_the_card():
    org = mixed(team("t", limit={"H100": 0.5, "T4": 1.5}))
    org.ask("t", 20, mem=8192)
    assert (org.split("a"), org.split("b")) == ({"t": 3}, {"t": 5})


def test_a_parents_limit_bounds_its_children_together_and_a_guarantee_takes_its_part():
    teams = (
        team("x", limit=cards(4)),
        team("a", parent="x"),
        team("b", parent="x", guarantee=cards(3)),
    )
    org = Org(8, objects=teams)
    org.ask("a", 9)
    assert org.split() == {"a": 4}
    org.ask("b", size=3)
    assert org.split() == {"a": 1, "b": 3}


def test_what_borrowers_free_under_a_parents_limit_is_kept_for_the_owner():
    teams = (
        team("x", limit=cards(4)),
        team("a", parent="x"),
        team("b", parent="x", guarantee=cards(3)),
    )
    org = Org(8, objects=teams)
    names = org.ask("a", 9)
    org.ask("b", size=3, spec=NEVER)
    for name in names[:3]:
        org.end(name)
    assert org.split() == {"a": 1, "b": 3}


@pytest.mark.parametrize("barred", ["z", "c"])
def test_nothing_is_kept_for_a_job_that_a_limit_bars_for_good(barred):
    specs = {"z": {"parent": "x"}, "c": {"parent": "z", "guarantee": cards(1)}}
    specs[barred]["limit"] = {"T4": 0}
    teams = [team(name, **spec) for name, spec in specs.items()]
    org = Org(8, objects=[team("x", limit={"T4": 3}), team("a", parent="x"), *teams])
    org.ask("c"), org.ask("a", 4)
    assert org.split() == {"a": 3}


def test_a_resource_quota_and_an_elastic_max_still_cap_a_teams_namespace():
    objects = team("t", "a", "b"), capped("a", mem=16384), elastic("b", 99, 2, **DEVICES)
    org = Org(8, objects=objects[:2])
    org.apply(elastic("b", 2, 2, **DEVICES))
    org.ask("a", 4), org.ask("b", 4)
    assert org.split() == {"a": 1, "b": 2}


# Victims.


GUARANTEES = {
    "Team": lambda name, count: team(name, guarantee=cards(count)),
    "ElasticQuota": lambda name, count: elastic(name, count, **DEVICES),
}
guarantees = pytest.mark.parametrize("owner", GUARANTEES.values(), ids=list(GUARANTEES))


@guarantees
def test_a_gang_that_straddles_its_teams_guarantee_goes(owner):
    org = Org(8, objects=[owner("x", 1), owner("y", 7)])
    org.ask("x", size=8), org.ask("y", 4)
    assert (org.split(), len(org.evicted)) == ({"y": 4}, 8)


@guarantees
def test_an_idle_guarantee_is_split_evenly_as_pods_end(owner):
    org = Org(8, objects=[owner("x", 1), owner("y", 1), owner("z", 6)])
    org.ask("x", 20), org.ask("y", 8)
    for _ in range(6):
        org.end(org.running("x")[0])
    assert org.split() == {"x": 4, "y": 4}


@guarantees
def test_no_end_evicts_while_two_teams_flood(owner):
    org = Org(8, objects=[owner("x", 2), owner("y", 2), owner("z", 4)])
    org.ask("x", 40), org.ask("y", 40)
    assert (org.churn(64), org.split()) == ([], {"x": 4, "y": 4})


@guarantees
def test_the_least_work_is_lost(owner):
    org = Org(2, 2, objects=[owner("x", 0), owner("y", 4)])
    org.ask("x", gpu=2)
    org.run(HOUR, every=HOUR)
    young = org.ask("x", 2)
    org.ask("y", gpu=2)
    assert sorted(org.evicted) == young


@pytest.mark.parametrize(
    ("owner", "priority", "left"), [("Team", 9, 2), ("ElasticQuota", 0, 2), ("ElasticQuota", 9, 4)]
)
def test_a_namespace_in_no_team_yields_to_a_guarantee_and_to_no_more(owner, priority, left):
    org = Org(4, objects=[GUARANTEES[owner]("t", 2)])
    org.ask("n", 4, priority=priority), org.ask("t", 4)
    assert org.split()["n"] == left


def test_a_namespace_in_no_team_has_its_turns_but_evicts_nobody():
    org = Org(4, objects=[team("t")])
    org.ask("t", 20), org.ask("n", 20)
    assert (org.split(), org.churn(8), org.split()) == ({"t": 4}, [], {"t": 2, "n": 2})


def test_a_quota_that_a_tenant_wrote_is_no_shelter_from_a_team():
    org = Org(4, objects=[team("t", guarantee=cards(3)), elastic("n", 99, **DEVICES)])
    org.ask("n", 4), org.ask("t", 3)
    assert org.split() == {"t": 3, "n": 1}


def test_quotas_that_count_differently_do_not_affect_each_other():
    quotas = (
        elastic("a", 2, api=PLUGINS, **DEVICES),
        elastic("b", 32768, key="nvidia.com/gpumem", api=PLUGINS),
    )
    org = Org(8, objects=quotas)
    org.ask("a", 4), org.ask("b", 4)
    assert org.split() == {"a": 2, "b": 2}


@guarantees
@pytest.mark.parametrize(
    "exempt", [{"priority": 2_000_000_000}, {"spec": {"schedulerName": "other", "nodeName": "a"}}]
)
def test_system_critical_and_left_out_pods_are_no_victims(owner, exempt):
    org = Org(2, 2, objects=[owner("x", 0), owner("y", 4)])
    org.ask("x", 2, **exempt), org.ask("y", 4, priority=5)
    assert org.evicted == []


def test_priority_evicts_within_a_team_and_not_across_shares():
    org = Org(4, objects=[team("a"), team("b")])
    org.ask("a", 2), org.ask("b", 2)
    urgent = org.ask("a", 3, priority=9)
    assert (org.running("a"), org.split()["b"]) == (urgent[:2], 2)


@pytest.mark.parametrize(
    ("owner", "hours"), [(team("b"), 48), (team("b", guarantee=cards(2)), 0), (kai_queue("b"), 0)]
)
def test_only_a_teams_share_waits_two_days_before_it_takes_old_pods(owner, hours):
    org = Org(4, objects=[team("a"), owner])
    org.ask("a", 4)
    org.run(5 * HOUR, every=HOUR)
    org.ask("b", 2, queue="b")
    waited = 0
    while waited < 60 and not org.evicted:
        org.run(HOUR, every=HOUR), org.rest()
        waited += 1
    assert (waited, org.split()) == (hours, {"a": 2, "b": 2})


def test_a_pod_that_is_only_promised_room_makes_its_team_no_borrower():
    org = Org(2, 1, objects=[team("a", guarantee=cards(2)), team("b", guarantee=cards(1))])
    org.ask("a", 2, spec={"nodeSelector": {HOST: "a"}})
    org.apply(*(late := org.pods("a")))
    pod = org.view.unbound[late[0]["metadata"]["uid"]]
    assert org.scheduler.placer.filter(pod, ["b"], now=org.view.now).passed == ["b"]
    org.apply(*(owner := org.pods("b")))
    pod = org.view.unbound[owner[0]["metadata"]["uid"]]
    assert org.scheduler.placer.filter(pod, ["a", "b"], now=org.view.now).passed == []
    actions = [each for _ in range(9) for each in org.scheduler.step(org.view.now)]
    assert [each for each in actions if isinstance(each, Evict)] == []


def test_min_runtime_is_inherited_and_only_delays_an_eviction():
    teams = team("x", minRuntime="30m"), team("a", parent="x"), team("b", guarantee=cards(2))
    org = Org(2, objects=teams)
    org.ask("a", 2), org.ask("b", 2)
    org.run(1700, every=100)
    assert org.split() == {"a": 2}
    org.run(200, every=10)
    assert org.split() == {"b": 2}


def test_priority_does_not_get_round_a_queues_time_for_reclaim():
    org = Org(1, objects=[kai_queue("a", reclaimMinRuntime="30m"), kai_queue("b", 1)])
    org.ask("a", queue="a"), org.ask("b", queue="b", priority=50)
    assert org.evicted == []


def test_young_borrowers_cannot_keep_an_owners_gang_out_for_ever():
    org = Org(2, objects=[team("a", minRuntime="1h"), team("b", guarantee=cards(2))])
    first, second, *_ = org.ask("a", 9)
    org.ask("b", size=2)
    org.end(first), org.end(second)
    assert org.split() == {"b": 2}


# Marks.


@pytest.mark.parametrize("mark", [KEEP, {"volcano.sh/preemptable": "false"}])
def test_without_guarantees_a_marked_pod_starts_and_stays(mark):
    org = Org(2)
    kept = org.ask("a", labels=mark)
    org.ask("a"), org.ask("b", 2, priority=9)
    assert (org.running("a"), len(org.evicted)) == (kept, 1)


@guarantees
def test_with_guarantees_marked_pods_start_only_within_their_teams(owner):
    org = Org(8, objects=[owner("a", 2), owner("b", 6)])
    kept = org.ask("a", 4, labels=KEEP)
    assert org.split() == {"a": 2}
    org.ask("a", 6, priority=9), org.ask("b", 6)
    assert org.running("a") == kept[:2]


@pytest.mark.parametrize(("owner", "split"), [("Team", {}), ("ElasticQuota", {"n": 1})])
def test_only_an_administrators_guarantee_holds_back_a_marked_pod_in_no_team(owner, split):
    org = Org(2, objects=[GUARANTEES[owner]("a", 1)])
    org.ask("n", labels=KEEP)
    assert org.split() == split


@pytest.mark.parametrize(("guarantee", "split"), [(1, {"b": 4}), (4, {"a": 4})])
def test_one_marked_member_shelters_its_gang_only_within_the_guarantee(guarantee, split):
    org = Org(4, objects=[team("a", guarantee=cards(guarantee)), team("b", guarantee=cards(4))])
    org.apply(*(members := org.pods("a", size=4)))
    org.rest()
    members[0]["metadata"]["labels"] |= KEEP
    org.apply(members[0])
    org.ask("b", 4)
    assert org.split() == split


def test_marks_beyond_a_guarantee_are_no_shelter():
    org = Org(4)
    org.ask("a", 4, labels=KEEP)
    org.apply(team("a", guarantee=cards(1)), team("b", guarantee=cards(3)))
    org.ask("b", 4)
    assert org.split() == {"a": 1, "b": 3}


@pytest.mark.parametrize(
    ("labels", "runs"), [({}, 1), ({"kai.scheduler/preemptibility": "preemptible"}, 3)]
)
def test_in_a_queue_a_priority_of_100_is_a_mark(labels, runs):
    org = Org(4, objects=[kai_queue("q", 1)])
    org.ask("a", 3, queue="q", priority=100, labels=labels)
    assert org.split() == {"a": runs}


# Whose a pod is.


@pytest.mark.parametrize(
    ("labels", "runs"),
    [({"kai.scheduler/queue": "one", "project": "two"}, 1), ({"project": "two"}, 2), ({"project": "x"}, 3), ({}, 3)],
)  # fmt: skip
def test_a_pods_queue(labels, runs):
    limits = {"one": 1, "two": 2, "default-queue": 3}
    org = Org(8, objects=[kai_queue(name, limit=most) for name, most in limits.items()])
    org.ask("a", 8, labels=labels)
    assert org.split() == {"a": runs}


def test_a_label_gets_no_pod_out_of_its_team():
    org = Org(4, objects=[team("a", limit=cards(1)), kai_queue("open", 4)])
    org.ask("a", 4, queue="open")
    assert org.split() == {"a": 1}


def test_an_elastic_quota_counts_before_the_default_queue():
    org = Org(4, objects=[kai_queue("default-queue"), *(elastic(n, 2, **DEVICES) for n in "ab")])
    org.ask("a", 4), org.ask("b", 4)
    assert org.split() == {"a": 2, "b": 2}


def test_queues_that_kai_serves_are_not_enforced():
    org = Org(4, objects=[kai_queue("q", limit=1)])
    org.ask("a", 4, queue="q")
    org.view.quotas.kai_seen(runs=True)
    org.rest()
    assert org.split() == {"a": 4}


# Time, and mistakes.


def test_a_window_gives_cards_for_a_day_and_takes_nothing_by_itself():
    org = Org(8)
    since, until = (
        time.strftime("%FT%T+02:00", time.gmtime(org.view.now + h * HOUR)) for h in (3, 27)
    )
    window = {"from": since, "until": until, "guarantee": {"T4": 8}}
    org.apply(
        team("a", guarantee={"T4": 1}, limit={"T4": 2}, windows=[window]), team("b", weight=9)
    )
    org.ask("b", 9), org.ask("a", 9)
    assert org.split() == {"a": 2, "b": 6}
    org.run(HOUR, every=600), org.rest()
    assert org.split() == {"a": 8}
    org.run(24 * HOUR, every=HOUR), org.run(120, every=10)
    assert org.split() == {"a": 2, "b": 6}


MISTAKES = {
    "cycle (a, p)": [team("a", parent="p"), team("p", parent="a")],
    "cycle (a)": [team("a", parent="a")],
    "parent gone does not exist": [team("a", parent="gone")],
    "also in the Team z": [team("a"), team("z", "a")],
    "1 T4 beyond the cluster": [team("a", guarantee={"T4": 5})],
    "2 H100 beyond the cluster": [team("a", guarantee={"H100": 2})],
    "guaranteed 1 T4 more than it is": [team("a", guarantee={"T4": 1}), team("k", parent="a", guarantee={"T4": 2})],
    "'many', and counts as 0": [team("a", guarantee={"T4": "many"})],
    "names no model": [team("a", limit={"nvidia.com/gpu": 1})],
    "H10O fits none of the cluster's models": [team("a", limit={"H10O": 1})],
    "more than the limit of p": [team("a", parent="p", guarantee={"T4": 3}), team("p", limit={"*": 2})],
    "write a duration": [team("a", minRuntime=30)],
    "each with its zone": [team("a", windows=[{"from": "2027-03-04", "until": "2027-03-05"}])],
}  # fmt: skip


@pytest.mark.parametrize(("text", "objects"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_mistake_is_named_and_stops_nobody(text, objects):
    org = Org(4, objects=[*objects, team("ok", limit=cards(2))])
    org.ask("ok", 4), org.ask("a", 2)
    quotas = org.view.quotas
    assert org.split() == {"ok": 2, "a": 2}
    assert text in " ".join(quotas.problems(quotas.account(TEAM, "a")))
    assert quotas.problems(quotas.account(TEAM, "ok")) == []


def test_a_chain_of_any_length_is_read():
    chain = [team(f"t{n}", parent=f"t{n + 1}") for n in range(2000)]
    org = Org(2, objects=[*chain, team("t2000", limit=cards(1))])
    org.ask("t0", 2)
    assert org.split() == {"t0": 1}
