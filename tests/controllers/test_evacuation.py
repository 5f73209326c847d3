"""What the leader does for the pods of a failed card."""

import pytest

from consumers.controllers.drift import DriftController
from consumers.controllers.evacuation import SETTLE_S, STAYS, EvacuationController
from gpubus.inputs.mig_tables import H100
from pipeline.cordon import CORDON_PREFIX, EVACUATED_ANNOTATION
from tests.support.manifests import waiter
from tests.support.reclaiming import ReclaimingRig, owned
from tests.support.world import card

TWO = [16000] * 2


class Rig(ReclaimingRig):
    def __init__(self, per_hour=5):
        super().__init__()
        self.per_hour = per_hour
        self.fail_over()

    def fail_over(self):
        self.leader = EvacuationController(self.view, self, self.evictor, self.per_hour)
        self.warden = DriftController(self.view, self, None, self.evictor, self.leader.findings)

    def fail(self, *uuids, fault="Xid 79"):
        for uuid in uuids:
            agent = self.world.agents[uuid[0]]
            agent.cards[int(uuid[2])]["fault"] = fault
            self.world.tick(*agent.everything(self.world.wall_ms))

    async def evacuate(self, seconds=int(SETTLE_S) + 2, **options):
        for _ in range(seconds):
            self.world.wait(1, **{"beating": self.world.agents} | options)
            await self.leader.step(self.world.now)
            await self.warden.inspect(self.world.now)

    def told(self, reason=STAYS):
        return {name: text for name, each, text in self.events if each == reason}


def one_pod_a_node(names, per_hour=5, cards=TWO):
    rig = Rig(per_hour)
    for name in names:
        rig.node(name, cards, owned(f"on-{name}", gpu=1))
    return rig


@pytest.mark.parametrize(
    "fault",
    ["Xid 79", "not responding, Xid 79", "uncorrectable ECC error", "row remapping failed"],
)
async def test_only_the_failed_cards_pods_go_and_are_told_why(fault):
    rig = Rig()
    rig.node("a", TWO, owned("hit", gpu=1), owned("beside", gpu=1))
    rig.fail("a-0", fault=fault)
    await rig.evacuate()
    assert rig.evicted == ["hit"]
    assert rig.told("GPUFailed") == {"hit": f"Evicted as GPU 0 of a (a-0) has failed: {fault}"}
    counted = rig.metrics.registry.get_sample_value
    assert (counted("gpubus_waste_evictions_total", {"cause": "fault"}), rig.told()) == (1, {})


@pytest.mark.parametrize(
    "fault", [None, "Xid 94", "Xid 790", "not responding", "stored faults were unreadable"]
)
async def test_nothing_but_damage_that_the_driver_reported_evicts(fault):
    rig = one_pod_a_node("a")
    rig.fail("a-0", fault=fault)
    rig.edit("a", annotations={CORDON_PREFIX + "a-0": "fan"})
    await rig.evacuate()
    assert (rig.evicted, rig.told()) == ([], {})


@pytest.mark.parametrize("current", [{0}, set()], ids=["silent agent", "no bus"])
async def test_a_report_that_may_be_stale_evicts_nobody(current):
    rig = one_pod_a_node("a")
    rig.fail("a-0")
    rig.world.wait(10, current=frozenset(current))
    await rig.evacuate(beating=(), current=frozenset(current))
    assert rig.evicted == []
    await rig.evacuate()
    assert rig.evicted == ["on-a"]


async def test_a_fault_that_is_cleared_at_once_evicts_nobody():
    rig = one_pod_a_node("a")
    rig.fail("a-0")
    await rig.evacuate(2)
    rig.fail("a-0", fault=None)
    await rig.evacuate()
    assert rig.evicted == []


@pytest.mark.parametrize(("allowed", "evicted"), [(2, ["m0", "m1"]), (1, [])])
async def test_a_gang_goes_whole_or_not_at_all(allowed, evicted):
    rig = Rig()
    rig.gang_on_two_nodes()
    rig.budget("job", allowed)
    rig.fail("a-0")
    await rig.evacuate()
    assert sorted(rig.evicted) == evicted
    assert ["disruption budget" in text for text in rig.told().values()] == [True] * (not evicted)


async def test_a_mark_keeps_no_pod_but_a_bare_one_stays_and_is_told_once():
    rig = Rig()
    marked = owned("marked", mem=1000, annotations={"volcano.sh/preemptable": "false"})
    rig.node("a", [16000], marked, waiter("bare", mem=1000))
    assert rig.view.pods["uid-marked"].payer.keep
    rig.fail("a-0")
    await rig.evacuate(20)
    [(name, text)] = [(name, text) for name, reason, text in rig.events if reason == STAYS]
    assert (rig.evicted, name) == (["marked"], "bare")
    assert (
        "Xid 79. This pod is not evicted, as no controller would replace it elsewhere; del" in text
    )


async def test_every_instance_of_a_mig_card_is_emptied():
    rig = Rig()
    halves = [owned(name, **{"nvidia.com/mig-3g.40gb": 1}) for name in ("left", "right")]
    rig.node("a", [card(81559, mig=True, mig_profiles=H100), 16000], *halves)
    rig.fail("a-0", fault="Xid 95")
    await rig.evacuate()
    assert rig.evicted == ["left", "right"]


async def test_on_an_observe_node_only_pods_that_gpubus_placed_go():
    rig = Rig()
    rig.node("a", [16000] * 3, owned("hit", gpu=1), owned("beside", gpu=1), mode="observe")
    rig.world.offer(owned("left-out", gpu=1, spec={"nodeName": "a", "schedulerName": "other"}))
    rig.world.agents["a"].given = {"beside": ("a-0",), "hit": ("a-1",), "left-out": ("a-2",)}
    rig.fail("a-1", "a-2")
    await rig.evacuate()
    assert rig.evicted == ["hit"]


@pytest.mark.parametrize("failover", [False, True])
async def test_the_hours_turns_go_to_the_nodes_that_failed_first(failover):
    rig = one_pod_a_node("abc", per_hour=2)
    for node in "cba":
        rig.fail(f"{node}-0")
        await rig.evacuate(1)
    await rig.evacuate()
    if failover:
        rig.fail_over()
    rig.world.tick(after=3500)
    await rig.evacuate()
    assert rig.evicted == ["on-c", "on-b"]
    assert "only 2 node(s)" in rig.told()["on-a"]
    rig.world.tick(after=100)
    await rig.evacuate()
    assert rig.evicted == ["on-c", "on-b", "on-a"]


async def test_one_turn_covers_a_node_and_a_pod_that_stays_takes_none():
    rig = Rig(per_hour=1)
    rig.node("a", TWO, waiter("bare", gpu=1))
    rig.node("b", TWO, owned("first", gpu=1), owned("second", gpu=1))
    for uuid in ("a-0", "b-0", "b-1"):
        rig.fail(uuid)
        await rig.evacuate()
    assert rig.evicted == ["first", "second"]


@pytest.mark.parametrize("stamp", ["soon", "9999999999", "1" * 5000])
async def test_a_turn_that_cannot_be_believed_does_not_count(stamp):
    rig = one_pod_a_node("ab", per_hour=1)
    rig.edit("a", annotations={EVACUATED_ANNOTATION: stamp})
    rig.fail("b-0")
    await rig.evacuate()
    assert rig.evicted == ["on-b"]


async def test_nobody_goes_until_the_turn_is_written():
    rig = one_pod_a_node("a")
    rig.refuse = lambda name, dry_run: name == "/api/v1/nodes/a"
    rig.edit = lambda *_, **__: None
    rig.fail("a-0")
    await rig.evacuate()
    assert (rig.evicted, "cannot edit its Node" in rig.told()["on-a"]) == ([], True)


async def test_nobody_goes_while_most_of_the_cluster_has_failed():
    rig = one_pod_a_node("abcd", cards=[16000])
    rig.fail("a-0", "b-0", "c-0")
    await rig.evacuate()
    assert (rig.evicted, "the driver may be at fault" in rig.told()["on-a"]) == ([], True)
    rig.fail("c-0", fault=None)
    await rig.evacuate(1)
    assert rig.evicted == ["on-a", "on-b"]


async def test_it_can_be_turned_off():
    rig = one_pod_a_node("a", per_hour=0)
    rig.fail("a-0")
    await rig.evacuate()
    assert (rig.evicted, "turned off" in rig.told()["on-a"]) == ([], True)


async def test_the_api_servers_refusal_is_told_and_the_other_pods_go():
    rig = Rig()
    rig.node("a", [16000], owned("guarded", mem=1000), owned("web", mem=1000))
    rig.refuse = lambda name, dry_run: name == "guarded"
    rig.fail("a-0")
    await rig.evacuate()
    assert (rig.evicted, rig.told()["guarded"].endswith("as refused")) == (["web"], True)
