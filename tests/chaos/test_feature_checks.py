"""The checks of the queue, preemption, gangs, quotas, hours, MIG and observe nodes can fail."""

import json

import pytest

from benchmarks.audit import BOOKING
from benchmarks.chaos.auditor import Auditor
from benchmarks.chaos.bill import Differences
from benchmarks.chaos.facts import Violation
from benchmarks.chaos.quotas import misreported
from benchmarks.chaos.timeline import Span, Timeline
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.sim.node import SimulatedNode
from pipeline.accounts import HeldGpu, Tenure
from tests.chaos.pods import bound, cluster, edited, evict, found, quota, stop, waiting


def faults(*spans):
    timeline = Timeline()
    timeline.spans = [Span(*span) for span in spans]
    return timeline.touches


def judged(auditor, *spans):
    auditor.evictions.judge(auditor.violations, faults(*spans))
    return found(auditor)


def members(count, size, mib, **options):
    return [waiting(f"g{n}", mib, gang="g", size=size, **options) for n in range(count)]


AHEAD = {
    "nobody": ([], False),
    "an equal": ([waiting("big", 1000)] * 2, False),
    "a higher pod can hold only one node": ([waiting("big", 1000, priority=1)], False),
    "two higher pods": ([waiting(name, 1000, priority=1) for name in ("p", "q")], True),
    "a higher gang": (members(2, 2, 1000, priority=1), True),
    "a higher gang that lacks a member": (members(2, 3, 1000, priority=1), False),
    "claims on both nodes": ([waiting(node, 1000, claim=node) for node in "ab"], True),
    "claims on one node": ([waiting(name, 1000, claim="a") for name in "pq"], False),
}


@pytest.mark.parametrize(("ahead", "excused"), AHEAD.values(), ids=list(AHEAD))
def test_a_pod_may_wait_only_if_those_ahead_can_hold_all_the_room_that_it_fits(ahead, excused):
    auditor = cluster("ab", bound("x", 600), bound("y", 600, "b"), *ahead, waiting("w", 400))
    auditor.tick(31, recovered_at=0)
    assert found(auditor) == ({} if excused else {Violation.LEFT_WAITING: ["w"]})


@pytest.mark.parametrize(("count", "size", "stuck"), [(4, 4, True), (5, 5, False), (3, 4, False)])
def test_a_gang_is_stuck_if_all_its_members_have_come_and_fit(count, size, stuck):
    auditor = cluster("ab", *members(count, size, 500))
    auditor.tick(31, recovered_at=0)
    assert found(auditor) == ({Violation.LEFT_WAITING: ["g"]} if stuck else {})


@pytest.fixture
def full():
    running = [bound(name, 1000, node) for name, node in zip("xyz", "abc", strict=True)]
    return cluster("abc", *running, waiting("urgent", 1000, "a", priority=10))


def test_a_preemption_that_is_needed_passes(full):
    evict(full, "x", 10, "urgent")
    assert (judged(full), full.evictions.preemptors) == ({}, 1)


@pytest.mark.parametrize("gone", [True, False])
@pytest.mark.parametrize("whom", ["urgent", None])
def test_an_eviction_beside_room_that_is_free_or_about_to_be_is_found(full, gone, whom):
    stop(full, "y", 7)
    if gone:
        full.gone(full.pods["y"], 7)
    evict(full, "x", 10, whom)
    assert judged(full, ("bus", 0, 5)) == {}
    assert judged(full, ("servers", 0, 5)) == {Violation.NEEDLESS_EVICTION: ["x"]}


def test_room_that_is_new_or_that_an_equal_may_have_is_no_reason_to_spare_a_victim(full):
    full.seen(waiting("peer", 1000, priority=10), 0)
    stop(full, "y", 1)
    stop(full, "z", 9)
    evict(full, "x", 10, "urgent")
    assert judged(full) == {}


def test_an_eviction_for_a_pod_that_is_long_bound_is_found(full):
    stop(full, "y", 1)
    full.gone(full.pods["y"], 1)
    full.seen(bound("urgent", 1000, "b", priority=10), 2)
    evict(full, "x", 10, "urgent")
    assert judged(full) == {Violation.NEEDLESS_EVICTION: ["x"]}


def test_an_eviction_for_no_higher_priority_is_found():
    auditor = cluster("a", bound("x", 1000), waiting("peer", 1000))
    evict(auditor, "x", 10, "peer")
    assert judged(auditor) == {Violation.BOOKING_LOST: ["x"]}


@pytest.mark.parametrize(("taker", "excused"), [(0, False), (10, False), (11, True)])
def test_victims_on_two_nodes_are_found_unless_a_higher_pod_took_the_first(full, taker, excused):
    evict(full, "x", 10, "urgent")
    full.gone(full.pods["x"], 11)
    full.seen(bound("taker", 1000, priority=taker), 12)
    evict(full, "y", 13, "urgent")
    assert judged(full) == ({} if excused else {Violation.TWO_NODES: ["urgent"]})


def test_the_schedulers_event_names_the_preemptor_too(full):
    uid = "0123abcd-0000-4000-8000-000000000000"
    full.seen(edited(waiting("other", 1000, priority=5), "metadata", uid=uid), 0)
    evict(full, "x", 10)
    about = {"reason": "Preempted", "involvedObject": {"name": "x"}}
    full.evictions.event(about | {"message": f"Preempted by pod {uid} on node a"})
    assert full.evictions.preemptors == 1


def test_another_teams_job_is_found_by_the_events_related_pod(full):
    full.seen(edited(waiting("other", 1000, priority=5), "metadata", uid="u"), 0)
    evict(full, "x", 10)
    about = {"reason": "Reclaimed", "involvedObject": {"name": "x"}, "related": {"uid": "u"}}
    full.evictions.event(about | {"message": "Evicted to make room for another team's job"})
    assert [job for _, job in full.evictions.attributed()] == ["other"]


def running_gang(size):
    gang = [bound(f"g{n}", 1000, node, gang="g", size=size) for n, node in enumerate("ab")]
    return cluster("ab", *gang, waiting("urgent", 1000, "a", priority=10))


@pytest.mark.parametrize("victims", [["g0", "g1"], ["g0"]])
def test_a_gang_is_a_victim_on_all_of_its_nodes(victims):
    auditor = running_gang(2)
    for name in victims:
        evict(auditor, name, 10, "urgent")
    auditor.gangs.tick(41, faults())
    assert judged(auditor) == ({} if len(victims) == 2 else {Violation.SPLIT_GANG: ["g"]})


def test_a_partial_gang_has_the_roll_back_time_from_each_failover():
    auditor = running_gang(3)
    auditor.gangs.tick(65, faults())
    auditor.gangs.tick(75, faults(("servers", 5, 10)))
    assert found(auditor) == {}
    auditor.gangs.tick(76, faults(("servers", 5, 10), ("gangs", 0, 99), ("bus", 0, 99)))
    assert found(auditor) == {Violation.PARTIAL_GANG: ["g"]}


def test_a_gang_that_is_rolled_back_in_time_passes():
    auditor = running_gang(3)
    for name in ("g0", "g1"):
        evict(auditor, name, 61)
    auditor.gangs.tick(200, faults())
    assert (judged(auditor), auditor.gangs.outcomes) == ({}, {"rolled back": 1})


def test_the_eviction_that_exceeds_a_budget_is_found():
    spec = {"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}}
    running = [edited(bound(name, 100), "metadata", labels={"app": "web"}) for name in "xyz"]
    budgets = [{"metadata": {"namespace": "default"}, "spec": spec}]
    auditor = cluster("a", *running, bound("other", 100), budgets=budgets)
    for name in ("other", "x", "y"):
        evict(auditor, name, 1)
    assert found(auditor) == {Violation.OVER_BUDGET: ["y"]}


ELASTIC = [quota(team, min="500", max="800") for team in ("red", "blue")]
QUOTAS = {
    "a ResourceQuota": ([quota("red", hard="1k")], "red", 400),
    "an elastic quota's max": (ELASTIC, "red", 200),
    "the sum of the guarantees": (ELASTIC, "blue", 400),
}


@pytest.mark.parametrize("over", [0, 1])
@pytest.mark.parametrize(("quotas", "team", "left"), QUOTAS.values(), ids=list(QUOTAS))
def test_a_quota_counts_a_pod_until_it_has_stopped_and_lets_one_wait(quotas, team, left, over):
    others = bound("x", 600, team="red"), bound("free", 1000, "c")
    auditor = cluster("abc", *others, waiting("y", left + over, team=team), quotas=quotas)
    stop(auditor, "x", 0)
    auditor.tick(31, recovered_at=0)
    auditor.seen(bound("y", left + over, "b", team=team), 32)
    assert found(auditor) == {Violation.OVER_QUOTA if over else Violation.LEFT_WAITING: ["y"]}


def test_a_lender_may_evict_a_borrower_of_its_own_priority_beside_free_cards():
    pods = bound("x", 800, team="red"), waiting("lender", 500, team="blue")
    auditor = cluster("ab", *pods, quotas=ELASTIC)
    evict(auditor, "x", 10, "lender")
    assert judged(auditor) == {}


def tree(key="*"):
    """Both leaves are guaranteed 0.4 of a card, and may have 1 each and 1.5 together."""
    leaf = {"parent": "lab", "guarantee": {key: 0.4}, "limit": {key: 1}}
    specs = {name: leaf | {"namespaces": [name]} for name in ("red", "blue")}
    specs["lab"] = {"limit": {key: 1.5}}
    return [{"metadata": {"name": name}, "spec": spec} for name, spec in specs.items()]


@pytest.mark.parametrize("key", ["*", "Test", "H100"])
@pytest.mark.parametrize("over", [0, 1])
@pytest.mark.parametrize(("team", "left"), [("red", 200), ("blue", 700)])
def test_a_limit_holds_at_each_level_of_a_tree_on_its_models(key, team, left, over):
    pods = bound("x", 800, team="red"), bound("y", left + over, "b", team=team)
    auditor = cluster("ab", *pods, quotas=tree(key))
    assert found(auditor) == ({Violation.OVER_QUOTA: ["y"]} if over and key != "H100" else {})


@pytest.mark.parametrize(("now", "counts"), [(50, True), (61, False)])
def test_a_pod_that_outstays_its_grace_period_ceases_to_count(now, counts):
    auditor = cluster("ab", first := bound("x", 800, team="red"), quotas=tree())
    auditor.dismissed.add("x")
    auditor.seen(edited(first, "metadata", deletionTimestamp="", deletionGracePeriodSeconds=30), 0)
    auditor.tick(now, recovered_at=0)
    auditor.seen(bound("y", 800, "b", team="red"), now)
    assert found(auditor) == ({Violation.OVER_QUOTA: ["y"]} if counts else {})


RECLAIMS = {
    "from a borrower": ("*", ("red", 500), "blue", None),
    "from a namespace in no team": ("*", ("free", 300), "blue", None),
    "on a model without a guarantee": ("H100", ("red", 300), "blue", None),
    "from within a guarantee": ("Test", ("red", 300), "blue", Violation.GUARANTEE_TAKEN),
    "for a namespace in no team": ("*", ("red", 500), "free", Violation.BOOKING_LOST),
}


@pytest.mark.parametrize(("key", "victim", "team", "kind"), RECLAIMS.values(), ids=list(RECLAIMS))
def test_only_a_team_reclaims_and_only_what_is_borrowed(key, victim, team, kind):
    pods = bound("x", victim[1], team=victim[0]), waiting("job", 900, team=team)
    auditor = cluster("a", *pods, quotas=tree(key))
    evict(auditor, "x", 10, "job", "Reclaimed")
    assert judged(auditor) == ({kind: ["x"]} if kind else {})
    assert auditor.evictions.reclaimers().total() == (team == "blue")


@pytest.mark.parametrize(
    "quotas",
    [[*tree(), quota("green", min="500", max="500")], [tree()[0], tree("Test")[1]]],
    ids=["an elastic quota", "any model, for one by name"],
)
def test_some_guarantees_yield_to_a_teams(quotas):
    team = "green" if len(quotas) > 2 else "red"
    pods = bound("x", 300, team=team), waiting("job", 900, team="blue")
    auditor = cluster("a", *pods, quotas=quotas)
    evict(auditor, "x", 10, "job", "Reclaimed")
    assert judged(auditor) == {}


@pytest.mark.parametrize(("stopped_at", "excused"), [(9, True), (5, False)])
def test_a_server_may_not_know_yet_that_a_team_has_ceased_to_borrow(stopped_at, excused):
    pods = bound("x", 300, team="red"), bound("y", 300, team="red")
    auditor = cluster("a", *pods, waiting("job", 900, team="blue"), quotas=tree())
    stop(auditor, "y", stopped_at)
    auditor.gone(auditor.pods["y"], stopped_at)
    evict(auditor, "x", 10, "job", "Reclaimed")
    assert judged(auditor) == ({} if excused else {Violation.GUARANTEE_TAKEN: ["x"]})


@pytest.mark.parametrize(("mib", "excused"), [(300, True), (100, False)])
def test_a_gang_is_judged_by_what_its_team_used_when_its_first_member_went(mib, excused):
    pods = [bound(f"g{n}", mib, team="red", gang="g", size=2) for n in (0, 1)]
    auditor = cluster("a", *pods, waiting("job", 900, team="blue"), quotas=tree())
    for name, at in (("g0", 10), ("g1", 15)):
        evict(auditor, name, at, "job", "Reclaimed")
        auditor.gone(auditor.pods[name], at)
    assert judged(auditor) == ({} if excused else {Violation.GUARANTEE_TAKEN: ["g0"]})


def test_a_report_is_held_to_half_a_percent_of_each_teams_hours():
    auditor = cluster("ab", bound("x", 250, team="red"), bound("y", 1000, "b", team="blue"))
    stop(auditor, "x", 3600)
    auditor.gone(auditor.pods["x"], 7200)
    hours = auditor.hours.until(4 * 3600)
    assert hours == {"red": 0.5, "blue": 4}
    assert misreported(hours, {"red": 0.502, "blue": 3.99}) == {}
    assert list(misreported(hours, {"red": 0.503, "green": 1})) == ["blue", "green", "red"]


def test_compute_adds_nothing_to_a_shares_hours():
    manifest = bound("x", 250, team="red")
    booking = json.loads(manifest["metadata"]["annotations"][BOOKING])
    booking["containers"]["main"][0]["cores"] = 90
    manifest["metadata"]["annotations"][BOOKING] = json.dumps(booking)
    assert cluster("a", manifest).hours.until(3600) == {"red": 0.25}


def special(mode="share", mig=False):
    card = GpuSpec(model="NVIDIA A30", memory_mib=24576, reserved_mib=0, mig=mig)
    node = SimulatedNode(NodeSpec(name="a", mode=mode, gpus=(card,)), bus=None)
    return Auditor([node.manifest("")]), node.nvml.cards[0].uuid


def asking(name, limits, booking=None):
    manifest = waiting(name, 1)
    manifest["spec"]["containers"][0]["resources"]["limits"] = limits
    if booking:
        manifest["metadata"]["annotations"][BOOKING] = json.dumps(booking)
        manifest["spec"]["nodeName"] = "a"
    return manifest


INSTANCES = {
    "beside the other": ("mig-1g.6gb", "1g.6gb", 2, {}),
    "on top of the other": ("mig-1g.6gb", "1g.6gb", 1, {Violation.OVER_BOOKED: ["y"]}),
    "at no legal start": ("mig-2g.12gb", "2g.12gb", 3, {Violation.BOOKING_LOST: ["y"]}),
    "of another profile": ("mig-1g.6gb", "2g.12gb", 2, {Violation.BOOKING_LOST: ["y"]}),
}


@pytest.mark.parametrize(("key", "profile", "start", "want"), INSTANCES.values(), ids=INSTANCES)
def test_mig_instances_are_audited_by_their_slices(key, profile, start, want):
    auditor, uuid = special(mig=True)
    for name, asked, slot in (("x", "mig-2g.12gb", ("2g.12gb", 0)), ("y", key, (profile, start))):
        share = {"uuid": uuid, "cores": 25, "mig": {"profile": slot[0], "start": slot[1]}}
        auditor.seen(
            asking(name, {f"nvidia.com/{asked}": "1"}, {"containers": {"main": [share]}}), 0
        )
    assert found(auditor) == want


def test_an_observe_node_takes_as_many_whole_cards_as_it_has_and_no_share():
    auditor, _ = special("observe")
    auditor.seen(waiting("share", 100), 0)
    auditor.seen(asking("whole", {"nvidia.com/gpu": "1"}), 0)
    auditor.tick(31, recovered_at=0)
    for name in "xy":
        auditor.seen(asking(name, {"nvidia.com/gpu": "1"}, {"whole_cards": 1}), 32)
    assert found(auditor) == {Violation.LEFT_WAITING: ["whole"], Violation.OVER_BOOKED: ["y"]}


def test_a_miss_names_the_pods_that_make_it():
    auditor = cluster("ab", bound("x", 250, team="red"), bound("y", 1000, "b", team="red"))
    timeline = Timeline()
    timeline.spans.append(Span("api-server", -5, -1))
    late = Tenure(uid="y", pod="red/y", node="b", start=1007, until=1100, gpus=(HeldGpu("", 1),))
    differences = Differences(auditor.hours, timeline, until=100, wall_s=1000)
    head, y, x = differences.lines("red", {"red/x": 25 / 3600, "red/y": 93 / 3600}, {"red/y": late})
    assert head.startswith("red: 2 pods, +0.0 and -7.0 GPU-seconds")
    assert y.startswith("  red/y -7.00: 1.000 GPUs from ")
    assert "(api-server) to" in y
    assert y.endswith("its start +7.00 s and its end +0.00 s")
    assert x.endswith("(no fault); not stored")
