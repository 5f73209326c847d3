"""Every state has an end, or is corrected by the watch."""

import gc

import pytest

from consumers.accounting import record_tenures
from consumers.placement.policy import Binpack
from consumers.scheduler.scheduler import Scheduler, SchedulerSettings
from consumers.state.ledger import Reason, Stage
from consumers.state.pods import charge_for
from pipeline.assignment import Assignment, Share
from tests.support.manifests import decoded, pod, waiter
from tests.support.world import World

STARTED = {"startTime": "2027-01-15T08:00:00Z"}


@pytest.fixture
def world():
    world = World()
    world.add_node("a", 100, 100, host={"cpu": "16"})
    return world


def free_cpu(world):
    return world.view.node("a").host_free.cpu_milli // 1000


def test_a_plain_pod_that_is_scored_and_never_bound_gives_its_cpu_back(world):
    world.offer(waiter("plain", cpu=12))
    world.scheduler.plain_pods.prioritize("uid-plain", ["a"])
    assert free_cpu(world) == 4
    world.wait(31, beating="a")
    assert free_cpu(world) == 16


def test_a_pod_that_only_the_scheduler_ever_showed_is_forgotten(world):
    world.view.pod_offered(decoded(pod("ghost", gpu=1)), now=0)
    world.view.pod_offered(decoded(pod("real", gpu=1)), now=0)
    world.offer(pod("real", gpu=1))
    world.tick(after=361)
    assert list(world.view.pods) == ["uid-real"]


def test_a_false_404_does_not_keep_a_live_pod_from_being_charged(world):
    world.offer(pod(mem=60))
    assignment = world.placer.begin_bind(world.view.pods["uid-p"], "a", now=0)
    world.view.settle_bind("uid-p", None, now=0)
    world.offer(pod(mem=60, annotations={"gpubus.io/assignment": assignment.to_json()}, spec={"nodeName": "a"}))  # fmt: skip
    assert world.charged("a") == [60, 0]


def test_a_charge_follows_a_resize_in_place(world):
    world.schedule(waiter("p", cpu=2, gpu=1))
    world.manifests["p"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "14"
    world.update("p")
    facts = world.view.facts("a")
    assert (free_cpu(world), facts.without(facts.charges).host_used.cpu_milli) == (2, 0)


@pytest.mark.parametrize("how", ["watch", "relist", "read"])
def test_every_end_is_recorded_once_however_it_is_learnt(world, how):
    record_tenures(world.view)
    world.schedule(pod(gpu=1))
    for _ in range(2):
        world.update("p", status=STARTED)
    if how == "relist":
        world.view.pods_listed(set(), world.now + 1)
    elif how == "read":
        world.update("p", status={"phase": "Succeeded"})
    world.end("p")
    kinds = [each.kind for each in world.view.decisions.take(99) if each.pod]
    assert kinds == ["started", "stopped"]


@pytest.mark.parametrize("end", ["released", "deleted", "stopping", "expired"])
def test_a_reservation_ends_as_a_whole(world, end):
    pods = [world.offer(pod(name, gpu=1)) for name in "pq"]
    shares = (Assignment(version=1, containers={"main": (Share(f"a-{i}", i, 100, 100),)}) for i in (0, 1))  # fmt: skip
    charges = [charge_for(*each, Stage.HELD) for each in zip(pods, "aa", shares, strict=True)]
    world.view.reserve("both", charges, Reason.TURN, until=5)
    assert world.charged("a") == [100, 100]
    {
        "released": lambda: world.view.release("uid-q", Stage.HELD),
        "deleted": lambda: world.end("q"),
        "stopping": lambda: world.update("q", metadata={"deletionTimestamp": "2027-01-01T00:00:00Z"}),
        "expired": lambda: world.wait(5, beating="a"),
    }[end]()  # fmt: skip
    assert (world.charged("a"), world.view.ledger.reservations) == ([0, 0], {})


def test_a_second_placer_sees_the_same_nodes_and_leaves_nothing_behind(world):
    world.idle()
    second, known = Scheduler(world.view, Binpack(), SchedulerSettings()), world.offer(pod(gpu=1))
    assert (
        second.placer.filter(known, ["a"], now=0).passed == world.filter(pod(gpu=1)).passed == ["a"]
    )
    del second
    gc.collect()
    assert len([*world.view._readers]) == 1


@pytest.mark.parametrize("method", ["study", "card_cost", "node_cost"])
def test_a_policy_that_raises_stops_no_pod(world, method, caplog):
    broken = type("Broken", (Binpack,), {method: lambda *_: 1 / 0})()
    world.add_node("b", 100, 100)
    world.restart(broken)
    assert [type(world.schedule(pod(name, mem=10))) for name in "pq"] == [dict, dict]
    assert caplog.text.count(f"the policy's {method} failed") == 1
