"""kube-scheduler refuses a node for a reason that gpubus cannot model, such as a volume limit."""

import pytest

from tests.support.manifests import waiter
from tests.support.preempting import Rig
from tests.support.site import HOST, apart_from

URGENT = waiter("urgent", priority=10, cpu=8, gpu=1)


def crowded(*names):
    """Nodes whose one card and all of whose CPU a low pod has, so that none is ever offered."""
    rig = Rig()
    for name in names:
        rig.node(name, [500], waiter(f"low-{name}", cpu=8, gpu=1), host={"cpu": "8"})
    return rig


def refill(rig, node):
    """The victim's replacement takes the room."""
    rig.world.offer(waiter("again", cpu=8, gpu=1))
    assert not isinstance(rig.world.bind("again", node), str)


@pytest.mark.parametrize("size", [1, 2], ids=["pod", "gang"])
@pytest.mark.parametrize("message", ["the same", "another"])
async def test_no_eviction_is_repeated_in_vain(message, size):
    rig = crowded("a", "b", "c", "d")
    gang = {"gang": "g", "size": size} if size > 1 else {}
    pods = [waiter(f"u{n}", priority=10, cpu=8, gpu=1, **gang) for n in range(size)]
    for manifest in pods:
        rig.turn_away(manifest)
    await rig.run(1)
    rig.world.end(*rig.evicted)
    await rig.run(1)
    for manifest in pods if message == "another" else ():
        rig.turn_away(manifest, "1 node(s) exceed max volume count")
    await rig.run(65)
    refill(rig, "a")
    await rig.run(200)
    assert (len(rig.evicted), rig.world.view.ledger.tentative) == (size, {})


async def test_a_node_is_trusted_again_once_it_is_offered():
    rig = crowded("a")
    rig.turn_away(URGENT)
    await rig.run(1)
    rig.world.end("low-a")
    await rig.run(35)
    rig.world.offer(waiter("again", gpu=1))
    rig.world.bind("again", "a")
    rig.filter(URGENT)
    await rig.run(1)
    assert rig.evicted == ["low-a", "again"]


async def test_once_a_node_is_unexplained_only_offered_ones_lose_pods():
    rig = crowded("a")
    rig.node("b", [500])
    rig.node("c", [500], waiter("dearer", priority=5, gpu=1))
    rig.filter(URGENT, ["c"])
    await rig.run(3)
    assert rig.evicted == ["dearer"]


@pytest.mark.parametrize(
    "reason", ['persistentvolumeclaim "data" not found', "pod has unbound immediate PersistentVolumeClaims"]
)  # fmt: skip
async def test_a_pod_that_is_refused_before_any_node_evicts_nobody_and_holds_nothing(reason):
    rig = crowded("a")
    rig.turn_away(URGENT, reason)
    await rig.run(3)
    assert (rig.evicted, rig.world.scheduler.ranking.all_earmarks(rig.world.now)) == ([], [])


@pytest.mark.parametrize(("priority", "want"), [(0, ["holder"]), (10, [])])
async def test_kube_schedulers_victims_go_where_only_it_knows_why(priority, want):
    rig = Rig()
    rig.node("a", [500] * 3, waiter("holder", priority=priority, gpu=1), waiter("other", gpu=1))
    rig.propose(URGENT, a=["holder"])
    rig.turn_away(URGENT, "1 node has pod using PersistentVolumeClaim with the same name")
    await rig.run(3)
    assert rig.evicted == want
    rig.world.end("holder")
    assert rig.filter(URGENT) == ["a"]


async def test_a_pod_whose_binding_is_refused_evicts_nobody_else_for_ten_minutes():
    rig = crowded("a")
    rig.turn_away(URGENT)
    await rig.run(1)
    rig.world.end("low-a")
    assert rig.filter(URGENT) == ["a"]
    rig.world.placer.begin_bind(rig.world.view.pods["uid-urgent"], "a", now=rig.world.now)
    rig.world.view.release("uid-urgent", rig.world.view.ledger.get("uid-urgent").stage)
    refill(rig, "a")
    rig.filter(URGENT)
    await rig.run(590)
    assert rig.evicted == ["low-a"]
    await rig.run(15)
    assert rig.evicted == ["low-a", "again"]


async def test_nobody_is_evicted_on_a_node_that_the_caller_rules_out():
    rig = crowded("a", "b")
    pod = rig.world.offer(waiter("urgent", priority=10, cpu=8, gpu=1))
    rig.world.placer.filter(pod, ["a"], now=0, barred={"a": "it needs the bind verb"})
    await rig.run(3)
    assert rig.evicted == []


async def test_nodes_outside_a_gangs_domain_are_no_sign_of_an_unknown_reason():
    rig, rack = Rig(), {"kueue.x-k8s.io/podset-required-topology": "rack"}
    rig.node("a", [500] * 2, waiter("low", cpu=8, gpu=1), host={"cpu": "8"}, labels={"rack": "1"})
    rig.node("unracked", [500] * 2, host={"cpu": "8"})
    for name in ("g0", "g1"):
        member = waiter(name, priority=10, cpu=1, gpu=1, gang="g", size=2, annotations=rack)
        rig.filter(member, ["unracked"])
    await rig.run(3)
    assert rig.evicted == ["low"]


@pytest.mark.parametrize("size", [1, 2], ids=["pod", "gang"])
async def test_room_is_kept_until_the_next_sweep_for_a_pod_that_only_its_victim_repelled(size):
    rig, gang = Rig(), {"gang": "g", "size": size} if size > 1 else {}
    rig.node("a", [500] * 3, waiter("low", gpu=1, spec=apart_from("u")), labels={HOST: "a"})
    pods = [waiter(f"u{number}", priority=10, gpu=1, **gang) for number in range(size)]
    for manifest in pods:
        manifest["metadata"]["labels"]["app"] = "u"
        rig.turn_away(manifest, "1 node(s) didn't satisfy existing pods anti-affinity rules")
    await rig.run(1)
    rig.world.end(*rig.evicted)
    await rig.run(330)
    assert rig.filter(waiter("again", gpu=1, spec=apart_from("u"))) == []
    assert (rig.evicted, [rig.filter(manifest) for manifest in pods]) == (["low"], [["a"]] * size)
