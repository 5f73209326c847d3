"""What filter, prioritize and bind answer about one pod, and what they hold for it."""

import pytest

from consumers.placement.policies import make_policy
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment
from pipeline.kube.objects import Taint
from tests.support.manifests import waiter
from tests.support.quotas import capped, member
from tests.support.site import HOST, apart_from
from tests.support.stepping import Stepper
from tests.support.world import kube_node

CPU = {"cpu": "8"}
PREFERS = {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {}}]}}}  # fmt: skip


def empty(*widths, host=None, **settings):
    rig = Stepper(**settings)
    for name, width in zip("abcdefgh", widths, strict=False):
        rig.add(name, width, host=host, labels={HOST: name})
    return rig


def scores(rig, manifest, names):
    return rig.placer.prioritize(rig.world.offer(manifest), names, now=rig.world.now)


def labelled(manifest, app):
    manifest["metadata"]["labels"]["app"] = app
    return manifest


GRADES = {1: [10], 2: [10, 5], 3: [10, 5, 0], 4: [10, 5, 2, 0], 7: [10, 5, 4, 3, 2, 1, 0]}


@pytest.mark.parametrize(("count", "want"), GRADES.items())
def test_the_best_node_is_held_and_the_runners_up_are_graded(count, want):
    rig = empty(*[1] * count)
    assert list(scores(rig, waiter("p", gpu=1), list(rig.nodes)).values()) == want
    assert rig.held() == {"p": "a"}


def test_only_the_best_32_nodes_are_scored():
    rig = Stepper()
    for number in range(34):
        rig.add(f"n{number}", 1)
    rig.world.offer(waiter("plain"))
    assert len(rig.scheduler.plain_pods.prioritize("uid-plain", list(rig.nodes))) == 32
    assert len(scores(rig, waiter("p", gpu=1), list(rig.nodes))) == 32


def test_a_pods_own_hold_is_not_in_its_way_and_a_full_node_gets_no_score():
    rig = Stepper(1)
    rig.add("b", 1)
    assert [scores(rig, waiter("p", gpu=1), ["a", "b"]) for _ in range(2)] == [{"b": 10}] * 2
    assert (scores(rig, waiter("p", gpu=1), ["a"]), rig.held()) == ({}, {})


def test_filter_holds_a_node_only_if_prioritize_will_be_skipped():
    rig = empty(1, 1)
    assert (rig.filter(waiter("p", gpu=1)), rig.held()) == (["a", "b"], {})
    assert (rig.filter(waiter("p", gpu=1), ["b"]), rig.held()) == (["b"], {"p": "b"})
    assert (rig.filter(waiter("p", gpu=1)), rig.held()) == (["a", "b"], {"p": "b"})
    assert (rig.filter(waiter("p", gpu=1), ["a"]), rig.held()) == (["a"], {"p": "a"})


def test_each_refused_node_has_its_own_reason():
    rig = Stepper(1)
    rig.add("b", 1)
    rig.view.node_seen(kube_node("new"))
    want = {"a": Refusal.NO_WHOLE_CARD, "new": Refusal.NO_AGENT}
    assert rig.world.filter(waiter("p", gpu=1), ["new", "b", "a"]) == (["b"], want)
    assert rig.world.filter(waiter("q", gpu=1), ["new", "a"]) == ([], want)
    assert rig.world.filter(waiter("r", gpu=1), ["a"]) == ([], {"a": Refusal.NO_WHOLE_CARD})
    assert rig.world.filter(waiter("s", gpu=1), ["other", "a"]).refused.keys() == {"other", "a"}


def test_nodes_that_the_caller_bars_are_refused_with_its_reason_and_get_no_room():
    rig, barred = Stepper(1), {"b": "a plugin said no"}
    for name in "bc":
        rig.add(name, 1)
    first, second = (rig.world.offer(waiter(name, gpu=1)) for name in "pq")
    full = {"a": Refusal.NO_WHOLE_CARD}
    assert rig.placer.filter(first, list("abc"), now=0, barred=barred) == (["c"], full | barred)
    assert rig.placer.filter(second, list("ab"), now=0, barred=barred) == ([], full | barred)
    assert second.refusals == {Refusal.NO_WHOLE_CARD: 1, "a plugin said no": 1}
    assert (rig.world.due(), rig.held()) == ([], {"p": "c"})


def test_a_refusal_is_recorded_only_when_its_reasons_are_new():
    rig = Stepper(1, 1)
    rig.view.node_seen(kube_node("new"))
    rig.view.decisions.take(99)
    for names in (["a", "b"], ["a"], ["a", "new"]):
        rig.filter(waiter("p", gpu=1), names)
    assert [(each.kind, each.reason) for each in rig.view.decisions.take(99)] == [
        ("refused", f"2 {Refusal.NO_WHOLE_CARD}"),
        ("refused", f"1 {Refusal.NO_AGENT}; 1 {Refusal.NO_WHOLE_CARD}"),
    ]


@pytest.mark.parametrize("verb", ["filter", "bind"])
def test_a_pod_that_a_gate_stops_loses_its_hold(verb):
    rig, manifest = empty(1), waiter("p", gpu=1)
    rig.filter(manifest)
    rig.view.await_list("quota")
    assert scores(rig, manifest, ["a"]) == {}
    said = rig.world.bind("p", "a") if verb == "bind" else rig.world.filter(manifest).refused["a"]
    assert (said, rig.held()) == (Refusal.LOADING, {})


def test_a_like_pod_is_not_refused_for_what_has_since_changed():
    rig = empty(1)
    rig.quotas(capped("x", mem=0))
    assert rig.world.filter(member("x1", gpu=1)).refused == {"a": Refusal.QUOTA}
    assert rig.filter(member("y1", gpu=1)) == ["a"]
    rig.world.end("y1", "x1")
    assert rig.filter(member("x2", gpu=1)) == []
    rig.world.end("x2")
    rig.quotas(capped("x", mem=100))
    assert rig.filter(member("x3", gpu=1)) == ["a"]


def test_a_like_pod_that_is_ahead_is_not_refused_for_room_that_is_held():
    rig = Stepper(2)
    rig.wait(waiter("big", priority=5, gpu=2))
    rig.world.end("a0")
    rig.wait(waiter("low", gpu=1))
    assert rig.filter(waiter("high", priority=9, gpu=1)) == ["a"]


def test_prioritize_and_bind_respect_held_room_though_filter_was_skipped():
    rig = Stepper(2)
    rig.wait(waiter("big", priority=5, gpu=2))
    rig.world.end("a0")
    assert rig.world.due() == []
    assert scores(rig, waiter("low", gpu=1), ["a"]) == {}
    assert (rig.world.bind("low", "a"), rig.held()) == (Refusal.RESERVED, {})
    assert rig.view.pods["uid-low"].refusals == {Refusal.RESERVED: 1}


def test_a_hold_stands_at_bind_though_its_room_has_since_been_earmarked():
    rig = Stepper(2)
    rig.world.end("a0")
    assert rig.filter(waiter("low", gpu=1)) == ["a"]
    rig.wait(waiter("big", priority=5, gpu=2))
    assert isinstance(rig.world.bind("low", "a"), Assignment)


@pytest.mark.parametrize("which", ["promised", "earmarked"])
def test_bind_keeps_a_pod_from_a_neighbour_that_has_yet_to_come(which):
    rig = empty(3)
    rig.start("a", waiter("x", gpu=1))
    rig.start("a", waiter("y", mem=1))
    rig.filter(labelled(waiter("big", priority=5, gpu=1 + (which == "earmarked")), "big"))
    rig.world.offer(waiter("small", mem=1, spec=apart_from("big")))
    want = Refusal.RESERVED if which == "earmarked" else Refusal.ANTI_AFFINITY
    assert rig.world.bind("small", "a") == want


def test_bind_counts_cpu_only_where_it_has_promised_some_that_kube_scheduler_cannot_see():
    rig = empty(3, 3, host=CPU)
    rig.start("a", waiter("x", gpu=1, cpu=8))
    rig.filter(waiter("y", gpu=1, cpu=8), ["b"])
    rig.world.offer(waiter("p", gpu=1, cpu=1))
    assert rig.world.bind("p", "b") == Refusal.CPU
    assert isinstance(rig.world.bind("p", "a"), Assignment)


def test_bind_waits_while_the_queue_has_room_to_give_out():
    rig = Stepper(1)
    rig.wait(*(waiter(f"p{n:02}", age=9, gpu=1) for n in range(40)))
    rig.add("b", 50)
    rig.world.offer(waiter("new", gpu=1))
    assert rig.world.bind("new", "b") == Refusal.QUEUED
    assert isinstance(rig.world.bind("p00", "b"), Assignment)
    assert rig.view.pods["uid-p00"].refusals is None


def test_a_claim_outlasts_a_filter_and_a_bind_that_come_too_early():
    rig, urgent = Stepper(1, 1), waiter("urgent", priority=5, gpu=1)
    rig.wait(urgent)
    rig.carry_out(rig.eviction())
    assert rig.world.filter(urgent).refused == {"a": Refusal.PREEMPTING, "b": Refusal.NO_WHOLE_CARD}
    assert rig.view.pods["uid-urgent"].refusals == {Refusal.PREEMPTING: 1, Refusal.NO_WHOLE_CARD: 1}
    assert rig.world.filter(urgent, ["b"]).refused == {"b": Refusal.NO_WHOLE_CARD}
    assert (rig.world.bind("urgent", "a"), rig.held()) == (Refusal.NO_WHOLE_CARD, {"urgent": "a"})
    rig.view.node_seen(kube_node("a", ready=False))
    assert (rig.filter(urgent), rig.held()) == ([], {})


def with_turn(**options):
    """The pod has waited, and the queue has chosen b for it, though c would do as well."""
    rig, manifest = Stepper(1), waiter("p", gpu=1, **options)
    rig.wait(manifest)
    for name in "bc":
        rig.add(name, 1)
    assert (rig.world.due(), rig.held()) == (["p"], {"p": "b"})
    return rig, manifest


def test_the_node_that_the_queue_chose_stands_unless_kube_schedulers_scores_could_matter():
    rig, manifest = with_turn()
    assert rig.world.filter(manifest) == (["b"], {})
    rig, manifest = with_turn(spec=PREFERS)
    assert (rig.filter(manifest), rig.held()) == (["b", "c"], {"p": "b"})
    rig, manifest = with_turn()
    node = kube_node("b")
    node.spec.taints = (Taint("busy", "", "PreferNoSchedule"),)
    rig.view.node_seen(node)
    assert rig.filter(manifest) == ["b", "c"]


def test_a_pod_whose_node_is_not_offered_takes_another():
    rig, manifest = with_turn()
    assert (rig.filter(manifest, ["a", "c"]), rig.held()) == (["c"], {"p": "c"})


def test_each_turn_forgives_one_call_that_lacks_its_node():
    rig, manifest = Stepper(1, 1, 1), waiter("p", gpu=1)
    rig.wait(manifest)
    for node, others in {"a": "bc", "b": "c"}.items():
        rig.world.end(f"{node}0")
        for _ in range(2):
            assert (rig.world.due(), rig.held()) == (["p"], {"p": node})
            assert rig.filter(manifest, list(others)) == []
        assert rig.held() == {}


@pytest.mark.parametrize(("over", "want"), [(0, "abc"), (1, "a"), (2, "a"), (3, "abc")])
@pytest.mark.parametrize("queued", [False, True], ids=["alone", "while others wait"])
def test_only_the_best_passes_if_more_fit_than_the_setting_says(over, want, queued):
    rig = empty(1, 1, 1, shortlist_over=over, shortlist_size=1)
    rig.wait(*[waiter("big", gpu=2)] * queued)
    assert rig.filter(waiter("p", gpu=1)) == list(want)


def test_a_pod_without_gpus_is_kept_only_from_room_that_was_cleared_for_another():
    rig, urgent = Stepper(1, 1, host=CPU), waiter("urgent", priority=5, gpu=1, cpu=6)
    rig.world.offer(waiter("plain", cpu=4))
    rig.world.offer(waiter("small", cpu=2))
    rig.wait(urgent)
    rig.carry_out(rig.eviction())
    for _ in ("claimed", "held"):
        assert rig.scheduler.plain_pods.filter("uid-plain", "ab") == (
            ["b"],
            {"a": Refusal.PREEMPTING},
        )
        assert rig.scheduler.plain_pods.filter("uid-plain", "b") == (["b"], {})
        assert rig.scheduler.plain_pods.filter("uid-unknown", "ab") == (["a", "b"], {})
        rig.scheduler.plain_pods.prioritize("uid-small", "a")
        assert rig.scheduler.plain_pods.filter("uid-small", "ab") == (["a", "b"], {})
        rig.world.end("a0")
        rig.world.due()


def test_a_pod_without_gpus_may_take_the_cpu_of_a_turn_for_which_nobody_was_evicted():
    rig = Stepper(1, host=CPU)
    rig.wait(waiter("p", gpu=1, cpu=8))
    rig.world.end("a0")
    rig.world.offer(waiter("plain", cpu=4))
    assert (rig.world.due(), rig.scheduler.plain_pods.filter("uid-plain", "a")) == (
        ["p"],
        (["a"], {}),
    )


def test_a_pod_without_gpus_is_counted_where_it_is_heading_and_is_not_in_its_own_way():
    rig = empty(1, 1, host=CPU)
    rig.world.offer(waiter("plain", cpu=6))
    assert [rig.scheduler.plain_pods.prioritize("uid-plain", "ab") for _ in range(2)] == [{"a": 10, "b": 5}] * 2  # fmt: skip
    assert [rig.view.node(name).host_free.cpu_milli for name in "ab"] == [2000, 8000]
    assert rig.scheduler.plain_pods.prioritize("uid-plain", []) == {}
    assert rig.scheduler.plain_pods.prioritize("uid-unknown", "ab") == {}
    rig.view.await_list("quota")
    assert rig.scheduler.plain_pods.prioritize("uid-plain", "ab") == {}


def test_kube_scheduler_has_the_last_word_on_its_own_rules():
    rig, manifest = with_turn()
    node = kube_node("b")
    node.spec.taints = (Taint("stale", "", "NoSchedule"),)
    rig.view.node_seen(node)
    assert rig.filter(manifest) == ["b"]
    assert isinstance(rig.world.bind("p", "b"), Assignment)


def test_a_resource_that_an_offered_node_lacks_is_one_that_kube_scheduler_does_not_count():
    rig, manifest = Stepper(1), waiter("p", gpu=1, **{"example.com/ignored": 1})
    assert rig.placer.filter(rig.world.offer(manifest), [], now=0) == ([], {})
    rig.wait(manifest)
    rig.world.end("a0")
    assert rig.world.due() == ["p"]


def test_a_turn_ends_at_once_if_its_node_is_offered_and_no_longer_fits():
    rig, manifest = Stepper(1), waiter("p", gpu=1)
    rig.wait(manifest)
    rig.world.end("a0")
    rig.world.due()
    rig.world.agents["a"].cards[0]["fault"] = "Xid 79"
    rig.world.tick(*rig.world.agents["a"].everything())
    assert (rig.world.filter(manifest).refused, rig.held()) == ({"a": Refusal.UNHEALTHY}, {})


def test_a_pod_with_a_turn_does_not_move_into_room_that_is_held_for_another():
    rig, manifest = with_turn(spec=PREFERS)
    rig.add("d", 2)
    rig.start("d", waiter("x", gpu=1))
    rig.wait(waiter("big", priority=5, gpu=2, spec={"preemptionPolicy": "Never"}))
    assert rig.world.filter(manifest, list("bcd")) == (["b", "c"], {"d": Refusal.RESERVED})
    assert rig.world.bind("p", "d") == Refusal.RESERVED


def test_a_pod_without_gpus_gets_the_same_scores_when_it_asks_again():
    rig = empty(1, 1, host=CPU)
    rig.world.restart(make_policy("priced"))
    rig.world.offer(waiter("waits", gpu=1, cpu=2))
    rig.world.offer(waiter("plain", cpu=6))
    rig.world.idle()
    first, second = (rig.world.scheduler.plain_pods.prioritize("uid-plain", "ab") for _ in range(2))
    assert first == second


def test_a_pod_that_has_passed_leaves_the_queue_until_it_is_refused_again():
    rig, manifest = Stepper(1), waiter("p", gpu=1)
    rig.wait(manifest)
    rig.add("b", 1)
    assert rig.filter(manifest) == ["b"]
    rig.later(30)
    assert (rig.order(), rig.held()) == ([], {})
    rig.start("b", waiter("x", gpu=1))
    rig.wait(manifest)
    assert rig.order() == ["p"]
