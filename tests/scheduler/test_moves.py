"""Movable pods make way for a job that enough scattered room could not start."""

import random

import pytest

from consumers.explain.queue import QueueReport
from consumers.placement.defrag.scatter import scatter
from consumers.snapshots import snapshot_of
from tests.support.lists import list_pods
from tests.support.manifests import waiter
from tests.support.quotas import capped, typed
from tests.support.reclaiming import MOVABLE, ReclaimingRig, movable, owned

TWO = [16000] * 2
ZONE = "topology.kubernetes.io/zone"


def in_namespace(name, manifest):
    manifest["metadata"]["namespace"] = name
    return manifest


def scattered(second, **mover):
    """Two nodes of two cards, with one taken on each. Only the second pod could move."""
    rig = ReclaimingRig(**mover)
    rig.node("a", TWO, owned("fixed", gpu=1))
    rig.node("b", TWO, second)
    return rig


async def test_the_new_room_is_held_before_the_eviction_and_goes_to_the_replacement():
    rig, seen = scattered(movable("web", gpu=1)), []
    rig.refuse = lambda name, dry_run: name == "web" and seen.append(rig.held())
    rig.filter(big := waiter("big", gpu=2))
    await rig.run(1)
    assert rig.events == [("web", "Moved", "Moved to make room on a GPU of b for default/big")]
    assert seen == [{"big": "b", "web's replacement": "a"}] * 2
    assert [pod.name for pod in list_pods(rig.view).items] == ["big", "fixed", "web"]
    assert len((await snapshot_of(rig.view, ["a"], ())).facts("a").charges) == 2
    queue = QueueReport(rig.view, rig.world.scheduler, rig.world.now).items()
    assert [(item.name, item.state) for _, item in queue] == [("big", "preempting")]
    assert b"gpubus_gpus 4.0" in b"".join([each async for each in rig.metrics.exposition(())])
    assert rig.filter(owned("stranger", gpu=1)) == []
    rig.world.end("web")
    assert rig.world.schedule(movable("web-2", owner="web", gpu=1)) == {"main": [("a-1", 16000)]}
    assert rig.filter(big) == ["b"]


async def test_room_that_no_replacement_takes_is_given_back():
    rig = ReclaimingRig()
    host = {"cpu": "8", "memory": "8Gi"}
    rig.node("a", TWO, owned("fixed", gpu=1), host=host)
    rig.node("b", TWO, movable("web", gpu=1, cpu=3), host=host)
    rig.filter(waiter("big", gpu=2))
    await rig.run(1)
    rig.world.end("web", "big")
    rig.world.wait(140, beating="ab")
    assert rig.view.node("a").host_free.cpu_milli == 5000
    rig.world.wait(20, beating="ab")
    assert (rig.held(), rig.view.node("a").host_free.cpu_milli) == ({}, 8000)


APART = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}
UNMOVED = {
    "not marked": owned("web", gpu=1),
    "without a controller": waiter("web", gpu=1, annotations=MOVABLE),
    "of a DaemonSet": movable("web", gpu=1, kind="DaemonSet"),
    "of higher priority": movable("web", gpu=1, priority=1),
    "whose selector keeps it there": movable("web", gpu=1, spec={"nodeSelector": {"disk": "b"}}),
    "with required anti-affinity": movable("web", gpu=1, spec={"affinity": APART}),
    "moved a moment ago": owned(
        "web", gpu=1, annotations=MOVABLE | {"gpubus.io/replaces": "moved"}
    ),
}


@pytest.mark.parametrize("pod", UNMOVED.values(), ids=list(UNMOVED))
async def test_a_pod_is_not_moved(pod):
    rig = scattered(pod)
    rig.edit("b", labels={"disk": "b"})
    rig.filter(waiter("big", gpu=2))
    await rig.run(3)
    assert (rig.evicted, rig.held()) == ([], {})


@pytest.mark.parametrize("obstacle", ["zone", "budget", "refusal", "nothing waits"])
async def test_a_move_is_not_made(obstacle):
    rig = scattered(movable("web", gpu=1))
    rig.edit("b", labels={ZONE: "far" if obstacle == "zone" else None})
    rig.budget("web", 0 if obstacle == "budget" else 1)
    rig.refuse = lambda name, dry_run: obstacle == "refusal" and name == "web"
    if obstacle != "nothing waits":
        rig.filter(waiter("big", gpu=2))
    await rig.run(3)
    assert (rig.evicted, rig.held()) == ([], {})


@pytest.mark.parametrize(
    ("web_mib", "big_mib", "moved"),
    [(32000, 32000, True), (16000, 32000, False), (32000, 16000, False)],
)
async def test_a_move_needs_room_in_both_quotas(web_mib, big_mib, moved):
    rig = scattered(in_namespace("shop", movable("web", gpu=1)))
    for namespace, mib in (("shop", web_mib), ("ml", big_mib)):
        rig.view.quota_seen(*typed(capped(namespace, mem=mib)))
    rig.filter(big := in_namespace("ml", waiter("big", gpu=2)))
    await rig.run(3)
    assert rig.evicted == ["web"] * moved
    if moved:
        assert rig.world.schedule(in_namespace("shop", movable("web-2", owner="web", gpu=1))) == {
            "main": [("a-1", 16000)]
        }
        rig.world.end("web")
        assert rig.filter(big) == ["b"]


async def test_each_moved_pod_counts_against_its_own_quota():
    rig = ReclaimingRig()
    rig.node("a", TWO, owned("fixed", mem=1000), owned("also", mem=15500))
    rig.node("b", TWO, *(in_namespace(team, movable(f"{team}-web", mem=4000)) for team in "xy"))
    for team in "xy":
        rig.view.quota_seen(*typed(capped(team, mem=8000)))
    rig.filter(waiter("big", gpu=2))
    await rig.run(3)
    assert sorted(rig.evicted) == ["x-web", "y-web"]


async def test_the_fewest_pods_move_and_among_those_the_youngest():
    rig = ReclaimingRig()
    rig.node("a", TWO, movable("old", mem=9000))
    rig.node("b", TWO, movable("young", mem=9000))
    rig.node("c", TWO, movable("pair-1", mem=1000), movable("pair-2", mem=1000))
    rig.filter(waiter("big", gpu=2))
    await rig.run(3)
    assert rig.evicted == ["young"]


async def test_a_share_moves_to_another_card_of_its_node_for_a_bigger_share():
    rig = ReclaimingRig()
    rig.node("a", TWO, owned("fixed", mem=10000), movable("web", mem=6000, gpu=1))
    rig.put(owned("other", mem=7000), "a")
    rig.put(movable("small", mem=3000), "a")
    rig.world.end("web")
    rig.filter(job := waiter("job", mem=8000))
    await rig.run(3)
    assert rig.evicted == ["small"]
    assert rig.world.schedule(movable("s-2", owner="small", mem=3000)) == {"main": [("a-0", 3000)]}
    rig.world.end("small")
    assert rig.world.schedule(job) == {"main": [("a-1", 8000)]}


async def test_a_pod_that_is_in_the_way_only_for_its_cpu_moves():
    rig, host = ReclaimingRig(), {"cpu": "8", "memory": "8Gi"}
    rig.node("a", TWO, owned("fixed", gpu=1), host=host)
    rig.node("b", [16000] * 3, movable("web", gpu=1, cpu=4), host=host)
    message = "0/2 nodes are available: 1 Insufficient cpu."
    condition = {"type": "PodScheduled", "status": "False", "message": message}
    rig.filter(waiter("big", gpu=2, cpu=6) | {"status": {"conditions": [condition]}}, ["a"])
    await rig.run(2)
    assert rig.evicted == ["web"]


@pytest.mark.parametrize(("workers", "moves"), [(3, 3), (5, 5), (6, 0)])
async def test_six_small_pods_on_six_nodes_make_way_for_all_of_a_gang_or_none(workers, moves):
    rig = ReclaimingRig()
    for n in range(6):
        rig.node(f"h{n}", [81000] * 8, movable(f"small-{n}", mem=4000))
    rig.world.idle()
    assert scatter(rig.world.scheduler.evaluation.index) == (5, 5)
    for n in range(workers):
        rig.filter(waiter(f"w{n}", gpu=8, gang="train", size=workers))
    await rig.run(3)
    assert sorted(rig.evicted) == [f"small-{n}" for n in range(6 - moves, 6)]
    rig.world.end(*rig.evicted)
    assert len(rig.world.due()) == moves


async def test_moves_are_rate_limited():
    rig = ReclaimingRig(moves_per_hour=1)
    for name in "abcd":
        rig.node(name, TWO, movable(f"web-{name}", mem=1000))
    rig.filter(waiter("big-1", gpu=2))
    await rig.run(1)
    rig.world.end("web-d")
    rig.world.bind("big-1", "d")
    rig.filter(waiter("big-2", gpu=2))
    await rig.run(5)
    assert rig.evicted == ["web-d"]
    rig.world.wait(3600, beating="abcd")
    await rig.run(1)
    assert rig.evicted == ["web-d", "web-c"]


@pytest.mark.parametrize("seed", range(12))
async def test_after_any_moves_the_job_and_every_replacement_start(seed):
    rig, chance, sizes = ReclaimingRig(), random.Random(seed), {}
    for node in "abcd":
        rig.node(node, [16000] * 4)
        for n in range(chance.randint(1, 4)):
            sizes[f"{node}{n}"] = chance.choice([{"gpu": 1}, {"mem": 3000}, {"mem": 9000}])
            rig.put(movable(f"{node}{n}", **sizes[f"{node}{n}"]), node)
    rig.filter(big := waiter("big", gpu=4))
    await rig.run(3)
    assert rig.evicted
    for name in rig.evicted:
        assert isinstance(rig.world.schedule(movable(f"{name}-2", owner=name, **sizes[name])), dict)
    rig.world.end(*rig.evicted)
    assert isinstance(rig.world.schedule(big), dict)
    assert max(mib for node in "abcd" for mib in rig.world.charged(node)) <= 16000


async def test_a_pod_that_never_stops_is_not_waited_for_in_place_of_a_move():
    rig = ReclaimingRig()
    for node, name in {"a": "stuck", "b": "young", "c": "old"}.items():
        rig.node(node, [16000] * 2, (movable if name == "young" else owned)(name, gpu=1))
    rig.world.update("stuck", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    await rig.run(61)
    rig.filter(waiter("job", gpu=2))
    await rig.run(3)
    assert rig.evicted == ["young"]
