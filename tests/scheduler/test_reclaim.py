"""Idle pods that opted in give their room to one that waits, and only then."""

from math import inf

import pytest

from consumers.state.refusals import Refusal
from pipeline.consent import (
    MOVABLE_ANNOTATION,
    RECLAIM_ANNOTATION,
    REPLACES_ANNOTATION,
    UNSAID,
    Consent,
    consent_warnings,
    read_consent,
)
from pipeline.routing import review
from tests.support.manifests import waiter
from tests.support.reclaiming import ReclaimingRig, owned
from tests.support.use import card_usage, report

AFTER_A_MINUTE = {RECLAIM_ANNOTATION: "1m"}
IDLE, BUSY = (1000, 0), (1000, 80)


def notebook(name="nb", annotations=AFTER_A_MINUTE, **options):
    return owned(name, gpu=1, annotations=annotations, **options)


def rig_with(*pods, seconds=80, load=IDLE, facts=None, **options):
    """Each pod has a card of its own."""
    rig = ReclaimingRig()
    rig.node("a", [16000] * len(pods), *pods, **options)
    sample(rig, load, seconds, facts)
    return rig


def sample(rig, load, seconds, facts=None):
    charges = (charge for charge in rig.view.ledger.on("a") if not charge.stage.tentative)
    cards = [
        card_usage(load[1], uuid, facts=facts, **{charge.pod.partition("/")[2]: load})
        for charge in charges
        for uuid in charge.loads
    ]
    report(rig.world, *cards, times=seconds // 10)


async def test_an_idle_pod_stays_until_another_waits_and_is_told_who_got_its_room():
    rig = rig_with(notebook())
    await rig.run(3)
    assert rig.evicted == []
    assert rig.filter(job := waiter("job", gpu=1)) == []
    await rig.run(1)
    text = "Evicted while idle, to make room on a GPU of a for default/job"
    assert rig.events == [("nb", "ReclaimedIdle", text)]
    assert [d.pod for d in rig.view.decisions.take(99) if d.reason == text] == ["default/nb"]
    rig.world.end("nb")
    assert rig.filter(notebook("nb-2", owner="nb")) == []
    assert rig.filter(job) == ["a"]


SPARED = {
    "busy": ({"load": BUSY}, {}, {}),
    "not idle for long enough": ({"seconds": 50}, {}, {}),
    "of unknown load": ({"facts": {"utilization_percent": None}}, {}, {}),
    "not opted in": ({}, {"annotations": {}}, {}),
    "with an annotation that cannot be read": ({}, {"annotations": {RECLAIM_ANNOTATION: "1"}}, {}),
    "of higher priority": ({}, {"priority": 1}, {}),
    "for a pod that never preempts": ({}, {}, {"spec": {"preemptionPolicy": "Never"}}),
    "for a pod that its room would not do for": ({}, {}, {"mem": 20000}),
}


@pytest.mark.parametrize(("use", "own", "other"), SPARED.values(), ids=list(SPARED))
async def test_a_pod_is_not_reclaimed(use, own, other):
    rig = rig_with(notebook(**own), **use)
    rig.filter(waiter("job", gpu=1, **other))
    await rig.run(5)
    assert rig.evicted == []


async def test_a_pod_that_wakes_during_the_dry_run_stays():
    rig = rig_with(notebook())
    rig.filter(waiter("job", gpu=1))
    call = rig.call

    async def waking(method, path, *rest, **options):
        if path.endswith("/eviction"):
            sample(rig, BUSY, 10)
        return await call(method, path, *rest, **options)

    rig.call = waking
    await rig.run(1)
    assert (rig.evicted, rig.held()) == ([], {})


async def test_a_namespace_opts_its_pods_in_and_a_pod_can_opt_out():
    rig = rig_with(notebook("out", {RECLAIM_ANNOTATION: "never"}), notebook("in", {}))
    rig.view.consents.namespace_seen("default", read_consent(AFTER_A_MINUTE))
    assert rig.view.consents.reclaimable == {"uid-in": 60}
    for name in ("job-1", "job-2"):
        rig.filter(waiter(name, gpu=1))
    await rig.run(5)
    assert rig.evicted == ["in"]
    rig.view.consents.namespace_seen("default", UNSAID)
    assert rig.view.consents.reclaimable == {}


async def test_a_budget_holds():
    rig = rig_with(notebook())
    rig.budget("nb", 0)
    rig.filter(waiter("job", gpu=1))
    await rig.run(3)
    assert rig.evicted == []


async def test_a_refused_eviction_expects_no_replacement():
    rig = rig_with(notebook())
    rig.refuse = lambda name, dry_run: name == "nb"
    rig.filter(waiter("job", gpu=1))
    await rig.run(1)
    assert (rig.view.replacements.expected, rig.held()) == ({}, {})


async def test_an_idle_pod_goes_before_a_busy_one_of_lower_priority():
    rig = rig_with(notebook(priority=5), owned("batch", gpu=1))
    rig.filter(waiter("job", gpu=1, priority=9))
    await rig.run(3)
    assert rig.evicted == ["nb"]


async def test_its_cpu_is_reclaimed_on_a_node_that_the_scheduler_left_out():
    rig = rig_with(notebook(cpu=4), host={"cpu": "4", "memory": "8Gi"})
    message = "0/1 nodes are available: 1 Insufficient cpu."
    condition = {"type": "PodScheduled", "status": "False", "message": message}
    rig.world.offer(waiter("job", gpu=1, cpu=4) | {"status": {"conditions": [condition]}})
    await rig.run(2)
    assert rig.evicted == ["nb"]


@pytest.mark.parametrize(("second", "evicted"), [(AFTER_A_MINUTE, ["m0", "m1"]), ({}, [])])
async def test_a_gang_goes_whole_or_not_at_all(second, evicted):
    gang = {"gang": "g", "size": 2}
    members = [notebook("m0", **gang), notebook("m1", second, **gang)]
    rig = ReclaimingRig()
    rig.node("a", [16000] * 2)
    for member in members:
        rig.filter(member)
    rig.place_gang(members)
    sample(rig, IDLE, 80)
    rig.filter(waiter("job", gpu=1))
    await rig.run(3)
    assert sorted(rig.evicted) == evicted


async def test_a_replacement_evicts_nobody_but_a_new_pod_may():
    rig = rig_with(notebook(priority=5), notebook("other", priority=5), owned("low", gpu=1))
    rig.filter(waiter("job", gpu=1, priority=5))
    await rig.run(1)
    rig.world.end("nb")
    rig.filter(again := notebook("nb-2", owner="nb", priority=5))
    rig.world.offer(again)
    await rig.run(5)
    assert rig.evicted == ["nb"]
    assert {REPLACES_ANNOTATION: "idle"} in rig.patched
    rig.world.end("nb-2")
    rig.filter(notebook("nb-3", owner="nb", priority=5))
    await rig.run(3)
    assert rig.evicted == ["nb", "other"]


async def test_a_new_leader_knows_a_replacement_by_its_annotation():
    rig = rig_with(notebook())
    rig.filter(notebook("again", AFTER_A_MINUTE | {REPLACES_ANNOTATION: "idle"}))
    await rig.run(3)
    assert rig.evicted == []


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        (" 30m\n", 1800),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("7 d", 604800),
        ("Never", inf),
    ],
)
def test_durations(text, seconds):
    annotations = {RECLAIM_ANNOTATION: text, MOVABLE_ANNOTATION: "True"}
    assert read_consent(annotations) == Consent(seconds, True)
    assert list(consent_warnings(annotations)) == []


@pytest.mark.parametrize("text", ["", "30", "0s", "-5m", "1M", "yes", "9" * 5000 + "s"], ids=len)
def test_what_cannot_be_read_is_a_no_of_which_the_webhook_warns(text):
    annotations = {RECLAIM_ANNOTATION: text, MOVABLE_ANNOTATION: text}
    assert read_consent(annotations) == Consent(inf, False)
    warned = [
        each.split()[0] for each in review(waiter("p", gpu=1, annotations=annotations)).warnings
    ]
    assert warned == [RECLAIM_ANNOTATION, MOVABLE_ANNOTATION]


def idle_gang(size):
    """Two idle workers, beside a head without GPUs that has opted out."""
    rig, gang = ReclaimingRig(), {"gang": "g", "size": size}
    rig.node("a", [16000] * 2)
    never = {RECLAIM_ANNOTATION: "never"}
    rig.world.offer(owned("head", annotations=never, spec={"nodeName": "cpu"}, **gang))
    members = [notebook(name, **gang) for name in ("m0", "m1")]
    for member in members:
        rig.filter(member)
    rig.place_gang(members)
    sample(rig, IDLE, 80)
    return rig


async def test_a_member_without_gpus_is_not_reclaimed_with_its_gang():
    rig = idle_gang(3)
    rig.filter(waiter("job", gpu=1))
    await rig.run(3)
    assert sorted(rig.evicted) == ["m0", "m1"]


@pytest.mark.parametrize("priority", [0, 1])
async def test_a_member_does_not_evict_its_own_gang(priority):
    rig = idle_gang(3)
    rig.filter(notebook("m2", gang="g", size=3, priority=priority))
    await rig.run(3)
    assert rig.evicted == []


async def test_an_eviction_whose_answer_is_lost_has_its_event_and_its_decision():
    rig = rig_with(notebook())

    def lands_unanswered(name, dry_run):
        if sent := name == "nb" and not dry_run:
            rig.world.update("nb", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
        return sent

    rig.refuse, rig.status = lands_unanswered, None
    rig.filter(waiter("job", gpu=1))
    await rig.run(5)
    assert [event[:2] for event in rig.events] == [("nb", "ReclaimedIdle")]
    assert [d.pod for d in rig.view.decisions.take(99) if d.kind == "evicted"] == ["default/nb"]


@pytest.mark.parametrize("reason", ["1 Insufficient cpu", "a node's labels change"])
async def test_nobody_is_reclaimed_on_a_node_that_the_scheduler_refused_for_something_else(reason):
    rig = rig_with(notebook())
    rig.node("b", [16000], owned("busy", gpu=1))
    said = f"1 {Refusal.NO_WHOLE_CARD}, 1 node(s) had volume node affinity conflict"
    message = f"0/3 nodes are available: {said}" + f", {reason}" * ("cpu" in reason)
    condition = {"type": "PodScheduled", "status": "False", "message": message}
    rig.filter(waiter("job", gpu=1) | {"status": {"conditions": [condition]}}, ["b"])
    if "labels" in reason:
        rig.edit("b", labels={"any": "thing"})
    await rig.run(5)
    assert rig.evicted == []


@pytest.mark.parametrize("cause", ["idle", "priority"])
@pytest.mark.parametrize("gone", [False, True])
async def test_a_pod_that_may_evict_does_not_take_the_room_that_is_held_for_an_equal(cause, gone):
    rig = rig_with(notebook() if cause == "idle" else owned("nb", gpu=1, priority=-1))
    rig.node("b", [16000] * 2, owned("ending", gpu=1), owned("staying", gpu=1))
    rig.filter(waiter("big", gpu=2, age=13 * 3600))
    rig.world.update("ending", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    if gone:
        rig.world.end("ending")
    assert rig.filter(waiter("small", gpu=1)) == []
    await rig.run(3)
    assert (rig.held(), rig.evicted) == ({"small": "a"}, ["nb"])
