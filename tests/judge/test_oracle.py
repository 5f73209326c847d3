"""Made-up records. Each check fails on a bad one, and passes the good one beside it."""

import ast
import sys
from pathlib import Path

import pytest

import benchmarks.judge
from benchmarks.judge.case import H100, HOSTNAME, ZONE
from benchmarks.judge.manifests import PULLING, UNGATE, UNREADY, Size, Workload
from benchmarks.judge.record import Aborted
from tests.judge.script import CARD, Script


def full(**fields):
    """Two cards, each with a pod of `low`."""
    return Script(2).create("low", [CARD] * 2, on=[(0, 0), (0, 1)], **fields)


@pytest.mark.parametrize(
    ("first", "second", "node"),
    [
        ({"sizes": [Size(cpu=40)]}, {"sizes": [Size(cpu=40)]}, {}),
        ({"sizes": [Size(memory_gib=200)]}, {"sizes": [Size(memory_gib=200)]}, {}),
        ({"sizes": [Size(storage_gib=300)]}, {"sizes": [Size(storage_gib=300)]}, {}),
        ({"sizes": [Size(rdma=1)]}, {"sizes": [Size(rdma=1)]}, {"rdma": 1}),
        ({}, {}, {"pods": 1}),
        ({"port": 80}, {"port": 80}, {}),
        ({"apart": ("job", HOSTNAME)}, {}, {}),
        ({}, {"apart": ("first", ZONE)}, {}),
        ({}, {"zone": "b"}, {}),
    ],
)
@pytest.mark.parametrize(
    ("place", "kind"), [((0, 1), "over-booked"), ((1, 0), None), (None, "no-start")]
)
def test_a_filter_keeps_a_pod_off_one_node_and_not_the_other(first, second, node, place, kind):
    script = Script(2, 2, **node).create("first", on=[(0, 0)], **first).create("job", **second)
    assert (script.bind("job-0", *place) if place else script).finding() == kind


@pytest.mark.parametrize(("node", "kind"), [(0, None), (1, "over-booked")])
def test_taints_volumes_affinity_and_spread_bind(node, kind):
    script = Script(2)
    script.nodes.append(script.b.node(2, tainted=True))
    assert script.create("job").bind("job-0", node, 0).finding() == kind
    script = Script(2, 2)
    volume = script.b.volume("ml", script.nodes[0])
    assert script.create("job", volume=volume).bind("job-0", node, 0).finding() == kind
    script = Script(2, 2).create("first", on=[(0, 0)]).create("job", near=("first", HOSTNAME))
    assert script.bind("job-0", node, 1).finding() == kind
    script = Script(2, 2).create("job", [CARD] * 2, spread=ZONE).bind("job-0", 1, 0)
    assert script.bind("job-1", node, 1).finding() == kind


@pytest.mark.parametrize(
    ("size", "kind"),
    [
        (Size(mib=7000, cores=50), None),
        (CARD, "over-booked"),
        (Size(mib=8000), "over-booked"),
        (Size(mib=1000, cores=60), "over-booked"),
    ],
)
def test_a_card_is_not_over_booked(size, kind):
    assert (
        Script(1).create("job", [size] * 2).bind("job-0", 0, 0).bind("job-1", 0, 0).finding()
        == kind
    )


@pytest.mark.parametrize(("start", "kind"), [(4, None), (2, "over-booked"), (5, "over-booked")])
def test_instances_neither_overlap_nor_start_anywhere(start, kind):
    script = Script(1, model=H100, mig_cards=1).create(
        "first", [Size(profile="3g.40gb")], on=[(0, 0)]
    )
    assert (
        script.create("job", [Size(profile="2g.20gb")]).bind("job-0", 0, 0, start=start).finding()
        == kind
    )


@pytest.mark.parametrize(
    ("quotas", "kind"),
    [
        ({"a": (1,), "b": (1,)}, None),
        ({"a": (1,)}, "over-quota"),
        ({"a": (1, 1), "b": (1,)}, "over-quota"),
    ],
)
def test_a_team_borrows_only_what_is_lent_and_up_to_its_max(quotas, kind):
    assert (
        Script(2, quotas=quotas).create("job", [Size(2)], team="a").bind("job-0", 0, 0, 1).finding()
        == kind
    )


@pytest.mark.parametrize(("cards", "kind"), [((4, 3, 3, 2, 2, 2), "no-start"), ((5, 5, 5), None)])
def test_a_gang_starts_if_any_arrangement_exists(cards, kind):
    assert (
        Script(8, 8).create("job", [Size(n) for n in cards], gang_size=len(cards)).finding() == kind
    )


def test_a_gang_starts_whole_and_goes_whole():
    assert (
        Script(1).create("job", [CARD] * 2, gang_size=2).bind("job-0", 0, 0).finding()
        == "partial-gang"
    )
    assert full(gang_size=2).create("job", priority=1).evict("low-0").finding() == "partial-gang"
    assert full(gang_size=2).create("job", priority=1).evict("low-0", "low-1").finding() is None
    assert full(gang_size=1).create("job", priority=1).evict("low-0").finding() is None
    assert (
        full(gang_size=1).create("job", priority=1).evict("low-0", "low-1").finding()
        == "needless-victim"
    )
    assert (
        full().add(Aborted("t-ml/low-0", "its GPUs are no longer free")).finding() == "gang-aborted"
    )


@pytest.mark.parametrize(
    ("job", "victims", "kind"),
    [
        ({"priority": 1}, ["low-0"], None),
        ({"priority": 1}, [], "no-preemption"),
        ({"priority": 1}, ["low-0", "low-1"], "needless-victim"),
        ({"priority": 1, "sizes": [Size(2)]}, ["low-0"], "evicted-in-vain"),
        ({"priority": 1, "sizes": [Size(3)]}, [], None),
        ({"priority": 0}, [], None),
        ({"priority": 0}, ["low-0"], "forbidden-victim"),
        ({"priority": 1, "never_preempts": True}, [], None),
        ({"priority": 1, "never_preempts": True}, ["low-0"], "forbidden-victim"),
        ({"priority": 1, "gated": True}, ["low-0"], "forbidden-victim"),
    ],
)
def test_preemption_takes_all_that_it_needs_and_no_more(job, victims, kind):
    assert full().create("job", **job).evict(*victims).finding() == kind


@pytest.mark.parametrize(("victim", "kind"), [("low-0", None), ("middle-0", "victim-too-high")])
def test_the_lowest_priority_goes(victim, kind):
    script = Script(2).create("low", on=[(0, 0)]).create("middle", on=[(0, 1)], priority=5)
    assert script.create("job", priority=9).evict(victim).finding() == kind


@pytest.mark.parametrize(
    ("owner", "evicts", "kind"),
    [
        ("", True, None),
        ("", False, "no-preemption"),
        ("DaemonSet", True, "forbidden-victim"),
        ("Node", False, None),
    ],
)
def test_a_pod_without_gpus_is_a_victim_unless_it_belongs_to_its_node(owner, evicts, kind):
    script = Script(1).create("plain", [Size(0, cpu=64)], on=[(0,)], owner=owner)
    assert script.create("job", priority=1).evict(*["plain-0"] * evicts).finding() == kind


@pytest.mark.parametrize(
    ("budgets", "status", "allowed"),
    [
        ([(1,)], None, True),
        ([(2,)], None, False),
        ([(0,), (0,)], None, False),
        ([(2,), (2,)], PULLING, True),
        ([(2,)], UNREADY, False),
        ([(1,)], UNREADY, True),
        ([(2, "AlwaysAllow")], UNREADY, True),
    ],
)
@pytest.mark.parametrize("evicts", [True, False])
def test_budgets_are_as_the_eviction_api_has_them(budgets, status, allowed, evicts):
    script = full()
    for budget in budgets:
        script.b.budget("ml", {"app": "low"}, *budget)
    script.edit("low-0", status or {}).rest().create("job", priority=1).evict(*["low-0"] * evicts)
    assert script.finding() == (
        None if allowed == evicts else "budget-broken" if evicts else "no-preemption"
    )


@pytest.mark.parametrize(
    ("guarantees", "job", "victims", "kind"),
    [
        ((1, 1, 0), {}, ["low-0"], None),
        ((1, 1, 0), {}, [], "no-reclaim"),
        ((2, 1, 0), {}, [], None),
        ((2, 1, 0), {}, ["low-0"], "forbidden-victim"),
        ((1, 0, 1), {"priority": 9}, ["low-0"], "forbidden-victim"),
        ((1, 0, 1), {"priority": 9}, [], None),
    ],
)
def test_only_what_was_borrowed_is_taken_back(guarantees, job, victims, kind):
    script = Script(
        2, quotas={team: (least,) for team, least in zip("abc", guarantees, strict=True)}
    )
    script.create("low", [CARD] * 2, on=[(0, 0), (0, 1)], team="a").create("job", team="b", **job)
    assert script.evict(*victims, cause="Reclaimed").finding() == kind


@pytest.mark.parametrize(("own_first", "kind"), [(False, None), (True, "forbidden-victim")])
def test_a_team_may_take_itself_below_its_guarantee_after_a_reclaim(own_first, kind):
    script = Script(4, quotas={"a": (3,), "b": (1,)})
    script.create("low", on=[(0, 0)], team="a", priority=9)
    script.create("large", [Size(3)], on=[(0, 1, 2, 3)], team="a")
    script.create("job", team="b").create("own", team="a", priority=5)
    evictions = [("low-0", "job-0", "Reclaimed"), ("large-0", "own-0", "Preempted")]
    for victim, job, cause in reversed(evictions) if own_first else evictions:
        script.evict(victim, job=job, cause=cause)
    assert script.finding() == kind


@pytest.mark.parametrize(("claims", "kind"), [(True, None), (False, "held-room-taken")])
def test_a_claim_on_the_room_of_stopping_pods_counts_in_the_quota(claims, kind):
    script = Script(2, quotas={"a": (0,), "b": (2,)})
    script.create("low", [CARD] * 2, on=[(0, 0), (0, 1)])
    script.delete("low-0").create("job", team="a", never_preempts=not claims).rest()
    script.create("large", [Size(2)], team="a", priority=9, never_preempts=True).rest()
    assert script.gone("low-0").bind("job-0", 0, 0).finding() == kind


@pytest.mark.parametrize(("victims", "kind"), [([], "no-reclaim"), (["low-0"], None)])
def test_a_borrower_evicts_for_its_fair_part(victims, kind):
    script = Script(8, quotas={"a": (4,), "b": (1,), "idle": (3,)})
    script.create("own", [Size(4)], on=[(0, 0, 1, 2, 3)], team="a")
    script.create("low", [CARD] * 4, on=[(0, card) for card in range(4, 8)], team="b")
    assert script.create("job", team="a").evict(*victims, cause="Reclaimed").finding() == kind


@pytest.mark.parametrize(
    ("thief", "kind"),
    [
        ({"sizes": [Size(mib=100)]}, "evicted-in-vain"),
        ({"priority": 9, "never_preempts": True}, None),
    ],
)
def test_the_job_that_evicted_starts_unless_one_ahead_took_the_room(thief, kind):
    script = Script(1).create("low", on=[(0, 0)]).create("job", priority=1).evict("low-0").rest()
    script.create("thief", **({"priority": 1} | thief)).rest()
    assert script.gone("low-0").bind("thief-0", 0, 0).finding() == kind


@pytest.mark.parametrize(
    ("grace", "seconds", "kind"),
    [(30, 50, None), (30, 70, "no-preemption"), (9999, 320, None), (9999, 340, "no-preemption")],
)
def test_a_stopping_pod_is_counted_on_for_a_bounded_time(grace, seconds, kind):
    script = full(grace=grace).delete("low-0").create("job", priority=1).rest()
    script.now += seconds
    assert script.finding() == kind


def test_nobody_is_evicted_if_stopping_pods_make_the_room():
    assert (
        full().delete("low-0").rest().create("job", priority=1).evict("low-1").finding()
        == "needless-victim"
    )


def test_a_pod_whose_replacements_keep_being_evicted_is_a_loop():
    script = Script(1).create("low", on=[(0, 0)])
    victim = "low-0"
    for number in range(1, 4):
        script.create(f"job{number}", priority=1).evict(victim, job=f"job{number}-0").rest()
        script.gone(victim, f"job{number}-0")
        victim = f"low-0.{number}"
        script.pods[victim] = script.pods["low-0"]
        script.edit(victim, {"metadata": {"name": victim}}).bind(victim, 0, 0).rest()
    assert script.create("job", priority=1).evict(victim).finding() == "loop"


@pytest.mark.parametrize(
    ("large", "starts", "kind"),
    [
        ({"priority": 9}, False, None),
        ({"priority": 9}, True, "held-room-taken"),
        ({"priority": 0}, False, "no-start"),
        ({"priority": 0}, True, None),
        ({"priority": 9, "sizes": [Size(2, rdma=1)]}, False, "held-in-vain"),
        ({"priority": 9, "sizes": [Size(2, rdma=1)]}, True, None),
    ],
)
def test_room_is_held_only_for_a_job_ahead_that_can_use_it(large, starts, kind):
    script = Script(2).create("low", on=[(0, 0)])
    script.create("large", **({"sizes": [Size(2)], "never_preempts": True} | large)).rest().create(
        "job"
    )
    assert (script.bind("job-0", 0, 1) if starts else script).finding() == kind


def test_no_more_room_is_held_than_the_job_needs():
    script = Script(2, 2).create("low", [CARD] * 2, on=[(0, 0), (1, 0)])
    script.create("large", [Size(2)], priority=9, never_preempts=True).rest()
    assert script.create("job").finding() == "no-start"


@pytest.mark.parametrize(("victims", "kind"), [([], None), (["low-0"], "held-room-taken")])
def test_held_room_binds_preemption(victims, kind):
    script = full().create("large", [Size(2)], priority=9, never_preempts=True).rest()
    assert script.create("job", priority=1).evict(*victims).finding() == kind


@pytest.mark.parametrize(("gated", "kind"), [(False, None), (True, "no-start")])
def test_a_wait_begins_when_the_gate_is_removed(gated, kind):
    script = (
        Script(2).create("low", on=[(0, 0)]).create("large", [Size(2)], gated=gated).rest(50_000)
    )
    assert script.edit("large-0", UNGATE).rest().create("job").finding() == kind


@pytest.mark.parametrize(("starts", "kind"), [("older-0", None), ("job-0", "out-of-turn")])
def test_the_oldest_of_like_pods_goes_first(starts, kind):
    script = full().create("older").rest().create("job").rest()
    assert script.gone("low-0").bind(starts, 0, 0).finding() == kind


@pytest.mark.parametrize(
    ("size", "seconds", "kind"),
    [(CARD, 5, "held-room-taken"), (CARD, 2000, None), (Size(mib=9000), 5, None)],
)
def test_only_a_true_and_recent_replacement_goes_before_its_elders(size, seconds, kind):
    script = full(gang_size=2, grace=9999).create("older").rest().delete("low-1").rest()
    work = Workload("low", [CARD, CARD, size], gang_size=2, grace=9999)
    script.b.create(work)
    script.pods["low-2"] = script.b.case.steps[-1].pods[2]
    script.edit("low-2", {}).rest(seconds)
    assert script.gone("low-1").bind("older-0", 0, 1).finding() == kind


def test_the_generator_and_the_oracle_import_nothing_of_gpubus():
    folder, left, checked = (
        Path(benchmarks.judge.__file__).parent,
        {"tree_generator", "named", "player"},
        set(),
    )
    while left:
        checked.add(module := left.pop())
        for node in ast.walk(ast.parse((folder / f"{module}.py").read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                ):
                    if name.split(".")[0] not in sys.stdlib_module_names:
                        assert name.startswith("benchmarks.judge."), f"{module} imports {name}"
                        left |= {name.split(".")[2]} - checked
    assert {"oracle", "starts", "evictions", "waits", "fit", "queue", "victims"} <= checked
