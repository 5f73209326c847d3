"""Quotas at filter and bind, in the queue, and in reclaim."""

import pytest

from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import H100
from pipeline.quotas import NOS_QUOTA
from pipeline.teams import Payer
from tests.placement.test_mig import h100
from tests.support.manifests import container
from tests.support.quotas import GB, PLUGINS, Teams, capped, elastic, member
from tests.support.world import World, card

GIB = 1024
OVER, DRY = {Refusal.QUOTA}, {Refusal.NOTHING_TO_BORROW}


def teams(*quotas, nodes=((16 * GIB,) * 2,), **settings):
    rig = Teams(*quotas, **settings)
    for number, sizes in enumerate(nodes):
        rig.node(f"n{number}", sizes)
    return rig


def shares(names, gib, **options):
    return [member(name, mem=gib * GIB, **options) for name in names.split()]


SPELLINGS = {
    "a size": {"mem": 12 * GIB},
    "a percentage": {"percent": 75},
    "a whole card": {"gpu": 1},
    "a count": {"gpu": 2, "mem": 6 * GIB},
    "gpushare": {"gpushare": 12},
    "a nos slice": {"nvidia.com/gpu-12gb": 1},
    "a sidecar": {"mem": 6 * GIB, "init": [container("side", sidecar=True, mem=6 * GIB)]},
    "an init container": {"mem": GIB, "init": [container("first", mem=12 * GIB)]},
}


@pytest.mark.parametrize("ask", SPELLINGS.values(), ids=list(SPELLINGS))
def test_no_spelling_gets_round_a_quota_and_raising_it_lets_the_pod_in(ask):
    rig = teams(capped("a", mem=11 * GIB))
    assert rig.submit(member("a1", **ask)) == OVER
    rig.apply(capped("a", mem="16Gi"))
    rig.drain()
    assert rig.bound() == ["a1"]


@pytest.mark.parametrize(("gib", "bound"), [(45, []), (50, ["a1"])])
def test_an_init_containers_own_instance_counts_for_the_pods_whole_life(gib, bound):
    rig = teams(capped("a", mem=gib * GIB), nodes=([h100()],))
    first = container("first", **{"nvidia.com/mig-3g.40gb": 1})
    rig.submit(member("a1", init=[first], **{"nvidia.com/mig-1g.10gb": 1}))
    assert rig.bound() == bound


def test_holds_count_in_a_burst_and_bind_checks_again():
    rig = teams(capped("a", mem=10 * GIB))
    assert [rig.filter(each) for each in shares("a1 a2 a3", 4)] == [["n0"], ["n0"], []]
    assert rig.world.bind("a3", "n0") == Refusal.QUOTA
    rig.apply(capped("a", mem=5 * GIB))
    assert rig.world.bind("a2", "n0") == Refusal.QUOTA


@pytest.mark.parametrize("nodes", [[[80 * GIB], [16 * GIB]], [[80 * GIB, 16 * GIB]]])
def test_a_whole_card_goes_where_the_quota_can_pay_for_it(nodes):
    rig = teams(capped("a", mem=20 * GIB), nodes=nodes)
    rig.submit(member("a1", gpu=1))
    assert rig.world.view.quotas.seat(Payer("a")).accounts[-1].used["memory_mib"] == 16 * GIB


def test_a_set_figure_replaces_the_real_memory_of_a_whole_card():
    rig = teams(elastic("a", 64), nodes=[[80 * GIB] * 3], quota_card_gb=32)
    assert rig.submit(*(member(f"a{n}", gpu=1) for n in range(3))) == DRY
    assert rig.bound() == ["a0", "a1"]


def test_the_kubelets_cards_cost_as_the_largest_even_if_booked_before_the_agent_reports():
    rig = Teams(capped("a", mem=50 * GIB))
    rig.world.offer(member("a1", gpu=1, spec={"nodeName": "n0"}))
    rig.world.add_node("n0", card(16 * GIB), card(40 * GIB), mode="observe")
    assert rig.submit(member("a2", gpu=1)) == OVER


def test_a_gang_is_checked_as_a_whole_and_starts_when_a_pod_of_its_team_ends_elsewhere():
    rig = teams(capped("a", mem=12 * GIB), nodes=[[4 * GIB], [16 * GIB]])
    rig.node("n0", [4 * GIB], *shares("a0", 4))
    assert rig.submit(*shares("a1 a2", 6, gang="g", size=2)) == OVER
    assert not rig.world.view.ledger.tentative
    rig.end("a0")
    assert rig.bound() == ["a1", "a2"]


def test_a_pod_that_its_quota_stops_holds_no_room():
    rig = teams(capped("a", mem=20 * GIB))
    rig.submit(member("b0", gpu=1), member("a1", gpu=2, priority=9, age=10**6))
    assert rig.submit(member("b1", gpu=1)) == set()


def test_only_unused_guarantees_are_lent_unless_the_setting_says_otherwise():
    quotas = elastic("a", 8, 20), elastic("b", 8)
    for lend, count, reason in (False, 4, DRY), (True, 5, OVER):
        rig = teams(*quotas, lend_unguaranteed=lend)
        assert rig.submit(*shares("a1 a2 a3 a4 a5 a6", 4)) >= reason
        assert len(rig.bound()) == count


def test_a_composite_counts_once_and_wins_over_a_plain_quota():
    rig = teams(elastic("a", 99), elastic("x", 8, over=["a", "b"]))
    assert rig.submit(*shares("a1 b1 b2", 4)) == DRY
    assert "keep one" in rig.world.view.quotas.account(NOS_QUOTA, "a/team").problems[0]


def test_work_within_a_guarantee_goes_before_older_and_higher_work_that_borrows():
    rig = teams(elastic("a", 16), elastic("b", 16), lend_unguaranteed=True)
    rig.submit(*shares("a1 c1", 16), *shares("a2", 16, age=99, priority=5), *shares("b1", 16))
    rig.end("c1")
    assert rig.bound() == ["a1", "b1"]


def test_a_borrower_gets_no_turn_that_its_bind_would_refuse():
    rig = teams(elastic("a", 0), elastic("b", 16), nodes=((16 * GIB,), (8 * GIB,)))
    rig.submit(*shares("z1", 16), *shares("z2", 8), *shares("b1", 16), *shares("a1", 8))
    rig.world.end("z2")
    assert rig.world.due() == []
    assert rig.attempt("a1") >= DRY


def test_quota_that_an_owner_waits_for_is_not_lent_again():
    rig = teams(elastic("a", 0), elastic("b", 8))
    patient = {"preemptionPolicy": "Never"}
    rig.submit(*shares("a1 a2 a3", 4), *shares("b1", 8, spec=patient))
    rig.end("a1")
    rig.end("a2")
    assert rig.bound() == ["b1"]


@pytest.mark.parametrize("api", [{}, {"api": PLUGINS}])
@pytest.mark.parametrize("lend", [False, True])
async def test_a_lender_gets_its_guarantee_back_and_the_borrower_cannot_return(api, lend):
    rig = teams(elastic("a", 16, **api), elastic("b", 16, **api), lend_unguaranteed=lend)
    rig.submit(*shares("a1 a2 a3 a4", 8, priority=5), *shares("b1", 8))
    await rig.run(1)
    assert len(rig.evicted) == 1
    rig.submit(*shares("a5", 8, priority=5))
    rig.end(*rig.evicted)
    assert await rig.settle(40) == []
    assert "b1" in rig.bound()


async def test_where_cards_are_free_the_fewest_victims_go_for_the_sum_alone():
    rig = teams(elastic("a", 4), elastic("b", 12), nodes=[[16 * GIB], [16 * GIB]])
    rig.submit(*shares("a1 a2 a3 a4", 2), *shares("a5", 8))
    assert rig.submit(*shares("b1", 8)) == DRY
    await rig.run(2)
    rig.drain()
    assert (rig.evicted, "b1" in rig.bound()) == (["a5"], False)
    rig.end("a5")
    assert "b1" in rig.bound()


async def test_the_borrower_that_has_done_the_least_work_goes():
    rig = teams(elastic("a", 8), elastic("b", 4), elastic("c", 12))
    rig.submit(*shares("a1 a2 a3 b1 b2 b3", 4))
    for name, day in {"a1": 1, "a2": 2, "a3": 2, "b1": 1, "b2": 3, "b3": 2}.items():
        rig.world.update(name, status={"startTime": f"2026-01-0{day}T00:00:00Z"})
    rig.submit(*shares("c1", 4))
    assert await rig.settle() == ["b2"]


async def test_a_borrower_may_have_its_fair_part_as_in_the_example_of_nos():
    rig = teams(elastic("a", 40), elastic("b", 10), elastic("c", 30), nodes=[[80 * GIB] * 2])
    rig.submit(*shares("a1 a2 a3 a4 b1 b2 b3 b4 a5 a6", 10))
    assert [name[0] for name in await rig.settle(9)] == ["b"]
    assert [name for name in rig.bound() if name > "a4" and name < "b"] == ["a5"]


async def test_priority_does_not_defeat_a_guarantee_but_counts_within_a_team():
    rig = teams(elastic("a", 16), elastic("b", 16), lend_unguaranteed=True)
    rig.submit(*shares("a1", 16, priority=5), *shares("b1", 16))
    rig.submit(*shares("a2 c1", 16, priority=5))
    assert await rig.settle() == []
    rig.submit(*shares("a3", 16, priority=9))
    assert await rig.settle() == ["a1"]


async def test_a_higher_priority_evicts_its_own_namespaces_pod_for_their_cap():
    rig = teams(capped("a", mem=8 * GIB))
    rig.submit(*shares("b1 a1", 8), *shares("a2", 8, priority=1))
    assert await rig.settle() == ["a1"]
    assert rig.bound() == ["a2", "b1"]


@pytest.mark.parametrize("gang", [{}, {"gang": "g", "size": 2}], ids=["pods", "a gang"])
async def test_lower_pods_that_have_yet_to_start_give_up_their_quota_before_any_is_evicted(gang):
    rig = teams(capped("a", mem=16 * GIB))
    rig.submit(*shares("a1 a2", 8), *shares("a3 a4", 4, **gang))
    rig.world.end("a2")
    assert rig.world.due() == ["a3", "a4"]
    rig.world.offer(member("a5", mem=8 * GIB, priority=1))
    rig.attempt("a5")
    assert await rig.settle() == []
    assert rig.bound() == ["a1", "a5"]


async def test_a_gang_is_reclaimed_whole_for_a_gang():
    rig = teams(elastic("a", 0), elastic("b", 16), nodes=[[16 * GIB]] * 3)
    rig.submit(*shares("a1 a2 a3 a4", 4, gang="g", size=4))
    rig.submit(*shares("b1 b2", 2, gang="h", size=2))
    assert sorted(await rig.settle()) == ["a1", "a2", "a3", "a4"]
    assert rig.bound() == ["b1", "b2"]


async def test_lowering_a_quota_evicts_nobody():
    rig = teams(elastic("a", 16), elastic("b", 16))
    rig.submit(*shares("a1 a2", 16))
    rig.apply(elastic("a", 0, 0))
    assert await rig.settle() == []


def test_the_view_is_not_ready_before_the_quotas_are_listed():
    view = World().view
    view.await_list(NOS_QUOTA.resource)
    assert view.waiting_for == ["the elasticquotas.nos.nebuly.com list"]
    view.quotas_listed(NOS_QUOTA, set())
    assert view.ready


@pytest.mark.parametrize("lend", [False, True])
async def test_a_victims_replacement_does_not_take_back_a_fair_part_by_its_priority(lend):
    quotas = elastic("a", 40), elastic("b", 10), elastic("c", 30)
    rig = teams(*quotas, nodes=[[80 * GIB]], lend_unguaranteed=lend)
    rig.submit(*shares("a1 a2 a3 a4", 10), *shares("b1 b2 b3 b4", 10, priority=5))
    rig.submit(*shares("a5", 10))
    await rig.run(1)
    rig.submit(*shares("b5", 10, priority=5))
    await rig.run(1)
    rig.end(*rig.evicted)
    await rig.settle(9)
    assert (len(rig.evicted), "a5" in rig.bound()) == (1, True)


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize("grace_s", [30, 120])
async def test_a_pod_that_never_stops_keeps_its_card_but_not_its_teams_quota(grace_s, lend):
    rig = teams(elastic("a", 16), elastic("b", 16), lend_unguaranteed=lend)
    rig.submit(*shares("a1 a2", 16, spec={"terminationGracePeriodSeconds": grace_s}))
    rig.submit(*shares("b1", 16))
    await rig.run(grace_s + 30)
    assert len(rig.evicted) == 1
    await rig.run(65)
    assert (len(rig.evicted), rig.bound()) == (1, ["a1", "a2"])
    assert rig.world.view.quotas.team(Payer("a")).used["devices"] == 1
    rig.node("new", [16 * GIB])
    rig.drain()
    assert "b1" in rig.bound()


def instances(names, profile):
    return [member(name, **{f"nvidia.com/mig-{profile}": 1}) for name in names.split()]


def on_mig(*quotas, **settings):
    return teams(*quotas, nodes=[[card(81559, mig=True, mig_profiles=H100)]], **settings)


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize(("key", "a", "b"), [(GB, 39, 41), ("nvidia.com/mig-3g.40gb", 1, 1)])
async def test_a_lender_gets_an_instance_back(key, a, b, lend):
    rig = on_mig(elastic("a", a, key=key), elastic("b", b, key=key), lend_unguaranteed=lend)
    rig.submit(*instances("a1 a2 b1", "3g.40gb"))
    assert rig.bound() == ["a1", "a2"]
    assert len(await rig.settle()) == 1
    rig.submit(*instances("a3", "3g.40gb"))
    assert await rig.settle(40) == []
    assert [name[0] for name in rig.bound()] == ["a", "b"]


@pytest.mark.parametrize(("least", "want"), [(20, 3), (50, 0)])
async def test_a_large_instance_is_won_only_from_borrowed_neighbours(least, want):
    """Of seven small ones, the last three are the fewest that clear half of the card."""
    rig = on_mig(elastic("a", least), elastic("b", 40), lend_unguaranteed=True)
    rig.submit(*instances("a1 a2 a3 a4 a5 a6 a7", "1g.10gb"), *instances("b1", "3g.40gb"))
    slots = {c.pod: slot.start for c in rig.world.view.ledger for load in c.loads.values() for slot in load.instances}  # fmt: skip
    assert sorted(slots.values()) == list(range(7))
    assert sorted(slots[f"a/{name}"] for name in await rig.settle()) == [4, 5, 6][:want]
    assert ("b1" in rig.bound()) == bool(want)


def test_whole_cards_count_after_a_restart_although_the_bus_has_lost_their_node():
    before = Teams(capped("a", mem=20 * GIB))
    before.world.add_node("observed", card(16 * GIB), mode="observe")
    assert before.submit(member("a1", gpu=1)) == set()
    after = Teams(capped("a", mem=20 * GIB))
    after.world.offer(before.world.manifests["a1"])
    after.node("shared", [16 * GIB])
    assert after.submit(member("a2", mem=8 * GIB)) == OVER
    assert after.submit(member("a3", mem=4 * GIB)) == set()
