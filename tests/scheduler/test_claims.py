"""A claim from its search to its end, and when a job searches again."""

import pytest

from consumers.scheduler.actions import Annotate, Evict
from consumers.scheduler.eviction.search import Search
from consumers.state.refusals import Refusal
from consumers.state.view import SWEEP_S
from pipeline.assignment import CLAIM_ANNOTATION, Assignment
from pipeline.evictions import Cause
from tests.support.gangs import commit, members
from tests.support.manifests import decoded, waiter
from tests.support.quotas import elastic, member
from tests.support.site import HOST, apart_from
from tests.support.stepping import Stepper
from tests.support.world import kube_node

URGENT = waiter("urgent", priority=10, gpu=1)


def claiming(*widths, pods=(URGENT,)):
    rig = Stepper(*widths)
    rig.wait(*pods)
    return rig, rig.eviction()


def unclaimed(actions):
    """The pods whose claims these actions erase."""
    edits = (each for each in actions if isinstance(each, Annotate))
    return sorted(each.uid for each in edits if each.annotations == {CLAIM_ANNOTATION: None})


def test_an_eviction_names_its_job_and_writes_each_members_claim():
    _, action = claiming(1, 1, pods=members("g", 2, priority=10, gpu=1))
    assert (action.cause, action.job) == (Cause.PRIORITY, "default/g")
    assert action.text == "Evicted to make room on a GPU of a for the gang default/g"
    claims = {each.pod: each.annotations[CLAIM_ANNOTATION] for each in action.claims}
    assert claims == {"default/g0": "a", "default/g1": "b"}


def test_one_eviction_is_under_way_at_a_time_and_they_go_in_the_queues_order():
    rig, first = claiming(1, 1, pods=[waiter("less", priority=5, gpu=1), URGENT])
    assert (first.job, rig.eviction()) == ("uid-urgent", None)
    rig.carry_out(first)
    second = rig.eviction()
    assert second.victims == ["uid-b0"]
    rig.scheduler.done(first, 0)  # An answer that comes twice is not taken for the next one's.
    assert (rig.eviction(after=5), rig.held()) == (None, {"urgent": "a", "less": "b"})


def test_a_job_that_waits_for_its_victims_evicts_no_more():
    rig, action = claiming(1, 1)
    rig.carry_out(action)
    assert [rig.eviction(after=10) for _ in range(5)] == [None] * 5
    assert rig.held() == {"urgent": "a"}


def test_a_claim_whose_victims_are_never_evicted_ends_and_they_are_passed_over_for_a_time():
    rig, action = claiming(1)
    rig.actions()
    assert unclaimed(rig.actions(after=30)) == []
    assert (unclaimed(rig.actions(after=0.5)), rig.held()) == (["uid-urgent"], {})
    assert not action.needed()
    rig.carry_out(action, only=[])
    assert rig.victims(after=299.5) is None
    assert rig.victims(after=0.5 + 4) == ["a0"]


def test_a_claim_whose_room_does_not_come_ends_half_a_minute_after_its_victims_have_gone():
    rig = Stepper(1, host={"cpu": "8"})
    rig.wait(waiter("urgent", priority=10, gpu=1, cpu=1))
    action = rig.eviction()
    rig.actions()
    rig.later(20)
    rig.carry_out(action)
    rig.world.end("a0")
    rig.start("a", waiter("intruder", priority=99, cpu=8))
    rig.actions()
    assert (unclaimed(rig.actions(after=30)), rig.held()) == ([], {"urgent": "a"})
    assert (unclaimed(rig.actions(after=0.5)), rig.held()) == (["uid-urgent"], {})
    rig.world.end("intruder")
    assert rig.world.due() == []  # Until kube-scheduler offers that node again.


@pytest.mark.parametrize("trouble", ["a victim is stuck", "a node fails"])
def test_a_gang_that_loses_its_claim_looks_elsewhere_at_once(trouble):
    rig, action = claiming(1, 1, 1, 1, pods=members("g", 2, priority=10, gpu=1))
    rig.carry_out(action)
    rig.world.end("a0")
    if trouble == "a node fails":
        rig.view.node_seen(kube_node("b", ready=False))
    actions = rig.actions(after=61 * (trouble == "a victim is stuck"))
    assert [each.victims for each in actions if isinstance(each, Evict)] == [["uid-c0"]]
    assert sorted(rig.held().values()) == ["a", "c"]


def test_a_job_that_finds_no_victim_searches_ever_more_seldom_but_once_a_minute():
    for blocked_s, want in {1: 2, 2: 6, 6: 14, 62: 122, 122: 182}.items():
        rig = Stepper(1)
        rig.world.update("a0", metadata={"labels": {"app": "x"}})
        rig.budget("x", 0)
        rig.wait(URGENT)
        while not rig.eviction():
            rig.budget("x", int(rig.world.now >= blocked_s))
            rig.later(1)
        assert rig.world.now == want


def test_an_eviction_that_took_nobody_gives_up_its_claim_and_is_tried_again_soon():
    rig, action = claiming(1)
    rig.later(10)
    rig.carry_out(action, only=[], failed=True)
    assert rig.held() == {}
    assert [rig.victims(after=s) for s in (1.5, 0.5)] == [None, ["a0"]]


def test_after_a_partial_eviction_only_the_rest_go():
    rig, action = claiming(2, 2, pods=[waiter("urgent", priority=10, gpu=2)])
    rig.carry_out(action, only=["a0"], failed=True)
    assert (rig.held(), rig.victims(after=2)) == ({"urgent": "a"}, ["a1"])


def test_a_job_takes_a_stopping_pods_room_in_place_of_its_victims():
    rig, action = claiming(1, 1)
    assert action.needed()
    rig.stop("b0")
    assert (action.needed(), rig.held()) == (False, {"urgent": "b"})
    assert rig.view.unwritten == {"uid-urgent": {CLAIM_ANNOTATION: "b"}}
    rig.carry_out(action, only=[])
    assert rig.held() == {"urgent": "b"}


@pytest.mark.parametrize("begun", [False, True])
def test_a_gang_changes_its_mind_only_before_its_first_victim(begun):
    rig, action = claiming(2, 2, pods=members("g", 2, priority=10, gpu=1))
    assert not begun or action.needed()
    rig.stop("b0", "b1")
    assert action.needed() == begun


def test_an_eviction_is_not_needed_once_room_has_come_free():
    rig, action = claiming(1, 1)
    rig.later(20)
    rig.add("c", 1)
    assert (action.needed(), rig.held()) == (False, {"urgent": "c"})
    assert rig.view.ledger.reservations["uid-urgent"].until == 50


def test_a_job_waits_only_for_the_stopping_pods_that_are_in_its_way():
    rig = Stepper(3, 1)
    rig.stop("a0", "a1", "a2", "b0")
    rig.wait(waiter("urgent", priority=10, gpu=2))
    assert rig.victims() == []
    claim = rig.view.ledger.get("uid-urgent")
    assert {f"uid-a{uuid[-1]}" for uuid in claim.loads} == set(claim.victims)


def test_a_higher_job_takes_over_only_the_claim_that_is_in_its_way():
    rig = Stepper(1, 1)
    for name in ("less", "least"):
        rig.wait(waiter(name, priority=5, gpu=1))
        rig.carry_out(rig.eviction())
    rig.wait(URGENT)
    assert (rig.victims(), len(rig.held())) == ([], 2)
    assert len(rig.view.ledger.get("uid-urgent").victims) == 1


def test_an_equal_does_not_take_over_a_claim():
    rig, action = claiming(1)
    rig.carry_out(action)
    rig.wait(waiter("older", age=99, priority=10, gpu=1))
    assert (rig.victims(), rig.held()) == (None, {"urgent": "a"})


def test_an_owner_takes_over_a_higher_borrowers_claim():
    rig, unit = Stepper(), {"key": "nvidia.com/gpumem"}
    rig.quotas(elastic("x", 0, **unit), elastic("y", 200, **unit))
    rig.add("a", 1)
    rig.start("a", member("x-low", gpu=1))
    rig.wait(member("x-high", priority=9, gpu=1))
    rig.carry_out(rig.eviction())
    rig.wait(member("y", gpu=1))
    rig.world.end("x-low")
    assert (rig.world.due(), rig.held()) == (["y"], {"y": "a"})


def with_claim(name, node, **options):
    return waiter(name, gpu=1, annotations={CLAIM_ANNOTATION: node}, **{"priority": 10} | options)


RESTORED = {
    "the node that is written": ([with_claim("p", "b")], {"p": "b"}),
    "the first in the queue wins": ([with_claim("p", "b"), with_claim("q", "b", age=9)], {"q": "b"}),
    "a gang's": ([with_claim("p", "a", gang="g", size=2), with_claim("q", "b", gang="g", size=2)], {"p": "a", "q": "b"}),
    "none for a gang that lacks members": ([with_claim("p", "a", gang="g", size=2)], {}),
    "none for a pod that never preempts": ([with_claim("p", "b", spec={"preemptionPolicy": "Never"})], {}),
    "none without a right to the victims": ([with_claim("p", "b", priority=0)], {}),
}  # fmt: skip


@pytest.mark.parametrize(("pods", "want"), RESTORED.values(), ids=list(RESTORED))
@pytest.mark.parametrize("first", ["filter", "step"])
def test_a_new_leader_takes_up_the_written_claims_before_all_else(pods, want, first):
    rig = Stepper(1, 1)
    rig.scheduler.stand_by()
    for manifest in pods:
        rig.world.offer(manifest)
    rig.scheduler.preemptor.restore_claims()
    assert rig.held() == {}
    rig.scheduler.take_over()
    rig.scheduler.step(0) if first == "step" else rig.filter(waiter("other", gpu=1))
    assert rig.held().items() >= want.items()
    assert first == "step" or rig.held() == want


def test_a_claim_on_stopping_pods_is_restored_with_no_right_to_evict():
    rig = Stepper(1)
    rig.stop("a0")
    rig.world.offer(with_claim("p", "a", priority=0))
    rig.scheduler.take_over()
    rig.actions()
    assert rig.held() == {"p": "a"}


def test_a_claim_is_restored_once_its_node_and_all_lists_are_there():
    rig = Stepper(1, 1)
    rig.view.node_seen(kube_node("b", ready=False))
    rig.view.await_list("quota")
    rig.scheduler.take_over()
    rig.filter(waiter("other", gpu=1))
    rig.world.offer(with_claim("p", "b"))
    rig.view.listed("quota")
    rig.filter(waiter("other", gpu=1))
    assert rig.held() == {}
    rig.view.node_seen(kube_node("b"))
    rig.filter(waiter("other", gpu=1))
    assert rig.held() == {"p": "b"}


def test_a_server_that_leads_again_does_not_wait_for_its_old_eviction_or_pause():
    rig, _ = claiming(1)
    rig.scheduler.stand_by()
    rig.scheduler.take_over()
    rig.wait(URGENT)
    assert rig.victims() == ["a0"]


GANG = members("g", 2)[0]["metadata"]["labels"]
CHANGES = {
    "the job is deleted": (lambda rig: rig.world.end("urgent"), [None, None, None]),
    "room comes free": (lambda rig: rig.add("d", 1), [None, None, None]),
    "its victim begins to stop": (lambda rig: rig.stop("a0"), [[], None, None]),
    "its victim gets a budget": (lambda rig: rig.budget("x", 0), [None, None, ["b0"]]),
    "its victim's node fails": (lambda rig: rig.view.node_seen(kube_node("a", ready=False)), [None, None, ["b0"]]),
    "its victim joins a gang": (lambda rig: [rig.world.update(n, metadata={"labels": GANG}) for n in ("a0", "c0")], [None, None, ["b0"]]),
}  # fmt: skip


@pytest.mark.parametrize(("change", "want"), CHANGES.values(), ids=list(CHANGES))
def test_a_choice_is_checked_against_what_has_changed_during_its_search(monkeypatch, change, want):
    rig, run = Stepper(1, 1, 1), Search.run

    def run_and_change(search, reach):
        choice = yield from run(search, reach)
        monkeypatch.undo()
        change(rig)
        return choice

    monkeypatch.setattr(Search, "run", run_and_change)
    rig.world.update("a0", metadata={"labels": {"app": "x"}})
    rig.wait(URGENT)
    assert [rig.victims(after=s) for s in (0, 0.1, 0.1)] == want


UNABLE = {
    "never preempts": lambda rig, pod: rig.wait(pod | {"spec": pod["spec"] | {"preemptionPolicy": "Never"}}),
    "has not been tried": lambda rig, pod: rig.world.offer(pod),
    "is ahead of the watch": lambda rig, pod: rig.placer.filter(rig.view.pod_offered(decoded(pod), now=0), ["a"], now=0),
}  # fmt: skip


@pytest.mark.parametrize("arrive", UNABLE.values(), ids=list(UNABLE))
def test_a_gang_evicts_nobody_while_one_of_its_members(arrive):
    rig, gang = Stepper(2), members("g", 2, priority=5, gpu=1)
    rig.wait(gang[0])
    arrive(rig, gang[1])
    assert (rig.victims(), rig.order()) == (None, ["g"])


def test_after_a_failed_eviction_the_pauses_begin_again():
    rig, action = claiming(1)
    rig.carry_out(action, only=[], failed=True)
    rig.view.stopping.pass_over("uid-a0", 3)
    assert [rig.victims(after=s) for s in (2, 3.5, 0.5)] == [None, None, ["a0"]]


def test_a_claim_stays_after_a_failed_eviction_if_part_of_its_room_is_on_the_way():
    rig = Stepper(2)
    rig.stop("a0")
    rig.wait(waiter("urgent", priority=5, gpu=2))
    rig.carry_out(rig.eviction(), only=[], failed=True)
    assert rig.held() == {"urgent": "a"}


def test_a_gangs_claim_is_restored_once_the_last_of_its_nodes_is_there():
    rig = Stepper(1, 1)
    rig.view.node_seen(kube_node("b", ready=False))
    for name, node in {"p": "a", "q": "b"}.items():
        rig.world.offer(with_claim(name, node, gang="g", size=2))
    rig.scheduler.take_over()
    for ready in (False, True):
        rig.view.node_seen(kube_node("b", ready=ready))
        rig.filter(waiter("other", gpu=1))
    assert rig.held() == {"p": "a", "q": "b"}


def side_by_side(first):
    """The node has CPU for two pods. A second job claims its half after the first has its own."""
    rig = Stepper()
    rig.add("a", 2, host={"cpu": "8"})
    rig.start("a", *(waiter(f"low{n}", priority=n, gpu=1, cpu=4) for n in range(2)))
    rig.world.end(*["low0"] * (first == "a hold"))
    for name in ("p", "q"):
        rig.filter(waiter(name, priority=5, gpu=1, cpu=4))
        if action := rig.eviction():
            rig.carry_out(action)
    return rig


@pytest.mark.parametrize("first", ["a hold", "a claim"])
@pytest.mark.parametrize("asks", ["the queue and filter", "bind"])
def test_a_pod_need_not_wait_for_the_victims_of_a_claim_beside_its_own_room(first, asks):
    rig = side_by_side(first)
    (card,) = rig.view.ledger.get("uid-p").loads
    if first == "a claim":
        assert isinstance(rig.world.bind("p", "a"), Refusal)
        rig.world.end("low0")
    if asks != "bind":
        assert rig.world.due() == ["p"] * (first == "a claim")
        rig.scheduler.queue.entries["uid-p"].tried = True
        assert rig.filter(rig.world.manifests["p"]) == ["a"]
    assert isinstance(rig.world.bind("p", "a"), Assignment)
    assert ([*rig.view.ledger.get("uid-p").loads], rig.held()) == ([card], {"q": "a"})
    assert rig.view.pods["uid-p"].request.cards.uuids == ()


def test_a_pods_own_room_is_not_swapped_for_a_card_that_another_has_claimed():
    rig = side_by_side("a claim")
    (card,) = rig.view.ledger.get("uid-p").loads
    rig.world.agents["a"].cards[int(card[-1])]["fault"] = "Xid 79"
    rig.world.tick(*rig.world.agents["a"].everything())
    rig.world.end("low0", "low1")
    assert isinstance(rig.world.bind("p", "a"), Refusal)


@pytest.mark.parametrize(("app", "offered", "longer"), [("noisy", False, True), ("noisy", True, False), ("quiet", False, False)])  # fmt: skip
def test_room_waits_for_the_next_sweep_if_only_a_victims_anti_affinity_hid_every_node(app, offered, longer):  # fmt: skip
    rig, urgent = Stepper(), waiter("urgent", priority=5, gpu=1, cpu=8)
    urgent["metadata"]["labels"]["app"] = app
    rig.add("a", 1, host={"cpu": "8"}, labels={HOST: "a"})
    rig.start("a", waiter("shy", gpu=1, cpu=8, spec=apart_from("noisy")))
    rig.wait(urgent) if offered else rig.turn_away(urgent)
    rig.carry_out(rig.eviction())
    rig.world.end("shy")
    rig.world.due()
    assert rig.view.ledger.reservations["uid-urgent"].until == 30 + SWEEP_S * longer


def test_a_new_claim_is_not_erased_by_an_edit_that_was_due_for_the_old_one():
    rig = Stepper(1)
    rig.wait(URGENT)
    rig.view.unwritten["uid-urgent"] = {CLAIM_ANNOTATION: None}
    assert unclaimed(rig.actions()) == []


def test_a_job_keeps_its_claim_and_does_not_wait_behind_a_like_job_that_has_none():
    rig, action = claiming(1)
    rig.carry_out(action)
    rig.wait(waiter("older", age=99, priority=10, gpu=1))
    rig.world.due()
    rig.world.end("a0")
    assert rig.world.due() == ["urgent"]


def test_a_higher_pod_takes_a_claims_room_only_once_its_victims_have_gone():
    rig, action = claiming(1)
    rig.carry_out(action)
    rig.wait(waiter("higher", priority=99, gpu=1, spec={"preemptionPolicy": "Never"}))
    assert (rig.world.due(), rig.held()) == ([], {"urgent": "a"})
    rig.world.end("a0")
    assert (rig.world.due(), rig.held()) == (["higher"], {"higher": "a"})


def test_a_job_that_evicted_nobody_is_not_barred_after_its_bind_fails():
    rig = Stepper(1)
    rig.stop("a0")
    rig.wait(URGENT)
    rig.carry_out(rig.eviction())
    rig.world.end("a0")
    rig.placer.begin_bind(rig.view.pods["uid-urgent"], "a", now=0)
    rig.view.settle_bind("uid-urgent", decoded(URGENT), now=0)
    rig.start("a", waiter("low", gpu=1))
    rig.wait(URGENT)
    assert rig.victims(after=2) == ["low"]


def test_a_gang_whose_binding_fails_evicts_nobody_else_for_ten_minutes():
    rig, action = claiming(2, 2, pods=(gang := members("g", 2, priority=5, gpu=1)))
    rig.carry_out(action)
    rig.world.end("a0", "a1")
    commit(rig.world, gang, bound=0)
    for manifest in gang:
        rig.view.settle_bind(f"uid-{manifest['metadata']['name']}", decoded(manifest), now=0)
    rig.view.node_seen(kube_node("a", ready=False))
    rig.wait(*gang)
    assert [rig.victims(after=s) for s in (599.5, 0.5)] == [None, ["b0", "b1"]]


def test_what_is_kept_about_a_pod_ends_with_it():
    rig, action = claiming(1)
    rig.carry_out(action)
    rig.view.unwritten["uid-urgent"] = {"note": "x"}
    rig.scheduler.done(*rig.actions(), 0, failed=True)
    rig.world.end("urgent")
    rig.wait(waiter("other", gpu=9))
    rig.view.unwritten["uid-other"] = {"note": "x"}
    rig.actions()
    scheduler = rig.scheduler
    kept = [*scheduler.queue.entries, *scheduler.preemptor._retries, *scheduler._edits._failures]
    assert "uid-urgent" not in kept


def test_a_pod_that_kube_scheduler_has_tried_since_needs_no_longer_turn():
    rig, urgent = Stepper(), waiter("urgent", priority=5, gpu=1, cpu=8)
    urgent["metadata"]["labels"]["app"] = "noisy"
    rig.add("a", 1, host={"cpu": "8"}, labels={HOST: "a"})
    rig.start("a", waiter("shy", gpu=1, cpu=8, spec=apart_from("noisy")))
    rig.turn_away(urgent)
    rig.carry_out(rig.eviction())
    rig.wait(urgent)
    rig.world.end("shy")
    rig.world.due()
    assert rig.view.ledger.reservations["uid-urgent"].until == 30
