"""Gangs gather, get all of their room or none, and are finished by a later leader."""

import msgspec
import pytest

from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import H100
from pipeline.gangs import read_said
from pipeline.pod_groups import PodGroup
from tests.support.gangs import commit, gather, members
from tests.support.manifests import decoded, gang_labels, pod, waiter
from tests.support.quotas import Teams, elastic, member
from tests.support.site import HOST, spread
from tests.support.world import World, card, kube_node

KUEUE = {"kueue.x-k8s.io/pod-group-name": "g"}
KUEUE_SIZE = {"kueue.x-k8s.io/pod-group-total-count": "3"}
LWS = "leaderworkerset.sigs.k8s.io"
MARKERS = {
    "scheduler-plugins": ({"scheduling.x-k8s.io/pod-group": "g"}, {}, ("scheduling.x-k8s.io", 0, False)),
    "Volcano": ({}, {"scheduling.k8s.io/group-name": "g"}, ("scheduling.volcano.sh", 0, False)),
    "Volcano's other key": ({}, {"scheduling.volcano.sh/group-name": "g"}, ("scheduling.volcano.sh", 0, False)),
    "labels alone": (gang_labels("g", 3), {}, (None, 3, False)),
    "a size that is no number": (gang_labels("g", "three"), {}, (None, 0, False)),
    "Kueue's label": (KUEUE, KUEUE_SIZE, (None, 3, False)),
    "Kueue's annotation": ({}, KUEUE | KUEUE_SIZE, (None, 3, False)),
    "KAI": ({}, {"pod-group-name": "g"}, ("scheduling.run.ai", 0, False)),
    "the first row wins": (gang_labels("other", 3) | {"scheduling.x-k8s.io/pod-group": "g"}, {}, ("scheduling.x-k8s.io", 0, False)),
    "a StatefulSet under Kueue": (KUEUE, KUEUE_SIZE | {"kueue.x-k8s.io/pod-group-fast-admission": "true"}, (None, 3, True)),
    "a leader under Kueue": (KUEUE | {f"{LWS}/name": "x", f"{LWS}/worker-index": "0"}, KUEUE_SIZE, (None, 3, True)),
    "its worker": (KUEUE | {f"{LWS}/name": "x", f"{LWS}/worker-index": "1"}, KUEUE_SIZE, (None, 3, False)),
    "an exclusive JobSet": (gang_labels("g", 3), {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}, (None, 3, True)),
    "an exclusive LeaderWorkerSet": (gang_labels("g", 3), {f"{LWS}/exclusive-topology": "rack"}, (None, 3, True)),
    "no marker": ({"app": "g"}, {}, None),
}  # fmt: skip


@pytest.mark.parametrize(("labels", "notes", "want"), MARKERS.values(), ids=list(MARKERS))
def test_markers(labels, notes, want):
    manifest = pod(annotations=notes, gpu=1)
    manifest["metadata"]["labels"] = labels
    said = read_said(decoded(manifest))
    assert (said and (said.marker.kind, said.marker.size, said.singly)) == want
    assert said is None or said.marker.name == "g"


def cluster(nodes=2, width=2, **options):
    world = World(policy="binpack")
    for name in "abcdef"[:nodes]:
        world.add_node(name, *[100] * width, **options)
    return world


def taken(world):
    return sum(sum(world.charged(name)) for name in world.agents)


def test_nothing_is_held_until_the_last_member_has_come_and_then_all_is():
    world, gang = cluster(), members("g", 4, gpu=1)
    assert (gather(world, gang[:3]), taken(world)) == ([{Refusal.GANG_INCOMPLETE}] * 3, 0)
    assert len(world.filter(gang[3]).passed) == 1
    assert (sorted(world.due()), taken(world)) == (["g0", "g1", "g2"], 400)
    assert sorted(commit(world, gang)) == ["a", "a", "b", "b"]


def test_two_gangs_that_fit_only_one_at_a_time_run_one_after_the_other():
    world = cluster(6, 8)
    running, old, young = (members(g, 4, age=age, gpu=8) for g, age in {"r": 9, "o": 5, "y": 1}.items())  # fmt: skip
    gather(world, running)
    commit(world, running)
    assert gather(world, young + old)[-1] == {Refusal.GANG_ROOM}
    world.end("r0")
    assert (world.due(), taken(world)) == ([], 2400)
    world.end("r1", "r2", "r3")
    assert sorted(world.due()) == ["o0", "o1", "o2", "o3"]
    commit(world, old)
    world.end("o0", "o1")
    assert sorted(world.due()) == ["y0", "y1", "y2", "y3"]


KINDS = {
    "shares": ([100], {"mem": 30}, 3),
    "MIG instances": ([card(81559, mig=True, mig_profiles=H100)], {"nvidia.com/mig-3g.40gb": 1}, 2),
    "CPU": ([100] * 8, {"gpu": 1, "cpu": 4}, 2),
}


@pytest.mark.parametrize(("cards", "asks", "most"), KINDS.values(), ids=list(KINDS))
def test_a_gang_of_any_kind_fits_whole_or_takes_nothing(cards, asks, most):
    world = World()
    world.add_node("a", *cards, host={"cpu": "10"})
    assert (gather(world, members("big", most + 1, **asks))[-1], taken(world)) == ({Refusal.GANG_ROOM}, 0)  # fmt: skip
    gather(world, gang := members("g", most, **asks))
    assert commit(world, gang) == ["a"] * most


def test_a_higher_pod_takes_a_single_pods_turn_before_a_gangs():
    world = cluster(1, 3)
    world.schedule(waiter("x", gpu=3))
    gather(world, [*members("g", 2, gpu=1), waiter("single", gpu=1)])
    world.end("x")
    assert len(world.due()) == 3
    plan = world.scheduler.plans.of("uid-g0")
    world.filter(waiter("urgent", priority=5, gpu=1))
    assert (world.due(), plan.failure) == (["urgent"], None)
    assert world.view.ledger.tentative.keys() == {"uid-g0", "uid-g1", "uid-urgent"}


@pytest.mark.parametrize(("options", "asks"), [({"mode": "observe"}, {}), ({}, {"cpu": 4})])
def test_a_preemption_on_its_node_does_not_abort_a_gang_that_is_gathering(options, asks):
    world = cluster(1, 3, host={"cpu": "12"}, **options)
    world.schedule(waiter("victim", gpu=1, **asks))
    gather(world, gang := members("g", 2, priority=5, gpu=1, **asks))
    world.filter(waiter("urgent", priority=5, gpu=1, **asks))
    assert world.search() == {"victim"}
    assert commit(world, gang) == ["a", "a"]
    assert world.view.ledger.claims == {"uid-urgent"}


def test_room_is_held_for_a_gang_that_outranks_the_pods_that_keep_coming():
    world = cluster()
    world.schedule(waiter("x", gpu=1))
    gather(world, members("g", 2, priority=5, gpu=2))
    assert world.schedule(waiter("y", gpu=1)) == {Refusal.RESERVED}
    world.end("x")
    assert sorted(world.due()) == ["g0", "g1"]


def test_members_beyond_the_size_follow_as_plain_pods():
    world, gang = cluster(), members("g", 3, size=2, gpu=1)
    assert gather(world, gang)[2] == {Refusal.GANG_ROOM}
    assert world.bind("g2", "b") == Refusal.GANG_ROOM
    commit(world, gang[:2])
    assert isinstance(world.schedule(gang[2]), dict)


def test_a_member_without_gpus_counts_once_it_is_bound():
    world, workers = cluster(), members("g", 2, size=3, gpu=1)
    world.offer(waiter("head", gang="g", size=3))
    assert gather(world, workers) == [{Refusal.GANG_INCOMPLETE}] * 2
    world.update("head", spec={"nodeName": "cpu-node"})
    assert sorted(world.due()) == ["g0", "g1"]


def test_members_that_disagree_wait_with_that_reason():
    world = cluster()
    assert gather(world, [waiter("p", gang="g", size=2, gpu=1), waiter("q", gang="g", size=3, gpu=1)])[1] == {Refusal.GANG_SIZE}  # fmt: skip


def test_a_pod_group_gives_the_size_and_the_least_of_each_task():
    world = cluster()

    def member(name, task):
        notes = {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": task}
        return waiter(name, annotations=notes, gpu=1)

    workers = [member(f"w{n}", "worker") for n in range(3)]
    assert gather(world, workers)[2] == {Refusal.NO_POD_GROUP}
    group = {"metadata": {"name": "g"}, "spec": {"minMember": 2, "minTaskMember": {"ps": 1}}}
    world.view.group_seen("scheduling.volcano.sh", "default/g", msgspec.convert(group, PodGroup))
    assert gather(world, workers)[2] == {Refusal.GANG_INCOMPLETE}
    assert world.filter(member("z", "ps")).passed
    assert world.due() == ["w0"]


def test_a_member_is_moved_if_its_node_is_not_offered_and_else_the_gang_pauses():
    world, gang = cluster(), members("g", 3, gpu=1)
    gather(world, gang[:2])
    assert [world.filter(gang[2]).passed, world.filter(gang[0], ["b"]).passed] == [["b"], ["b"]]
    assert (world.filter(gang[1], ["b"]).passed, taken(world)) == ([], 0)
    assert "offers g1 no node" in world.scheduler.plans.aborts.take(9)[0].cause
    world.due()
    assert (gather(world, gang)[2], world.due()) == ({Refusal.GANG_ROOM}, [])
    world.wait(2, beating="ab")
    assert sorted(world.due()) == ["g0", "g1", "g2"]


@pytest.mark.parametrize("cause", ["deleted", "late", "card failed", "outranked"])
def test_a_plan_that_cannot_be_kept_frees_all_of_its_room(cause):
    world, gang = cluster(1), members("g", 2, gpu=1)
    gather(world, gang)
    plan = world.scheduler.plans.of("uid-g0")
    if cause == "deleted":
        world.end("g1")
    elif cause == "late":
        world.wait(60, beating="a")
    elif cause == "card failed":
        world.agents["a"].cards[1]["fault"] = "Xid 79"
        world.tick(*world.agents["a"].everything())
    else:
        world.filter(waiter("urgent", priority=5, mem=1))
        assert "urgent" in world.due()
    assert isinstance(world.placer.begin_gang_bind(plan, now=world.now), str)
    assert taken(world) == (cause == "outranked")


def test_a_new_leader_holds_a_partial_gangs_room_before_its_first_answer():
    world, gang = cluster(), members("g", 4, gpu=1)
    gather(world, gang)
    nodes = commit(world, gang, bound=1)
    fresh = cluster()
    fresh.restart(Binpack())
    for manifest in world.manifests.values():
        fresh.offer(manifest)
    assert fresh.filter(waiter("small", priority=99, gpu=1)).passed == []
    assert sorted(fresh.due()) == ["g1", "g2", "g3"]
    assert [fresh.schedule(each)["main"][0][0][0] for each in gang[1:]] == nodes[1:]


def test_a_replacement_goes_first_and_members_that_succeeded_count():
    world, gang = cluster(1), members("g", 2, gpu=1)
    gather(world, gang)
    commit(world, gang)
    world.filter(waiter("older", age=99, gpu=1))
    assert world.filter(spare := waiter("g2", gang="g", size=2, gpu=1)).passed == []
    world.end("g1")
    assert world.due() == ["g2"]
    assert isinstance(world.schedule(spare), dict)
    world.end("older", "g0", "g2")
    assert gather(world, [waiter("g3", gang="g", size=2, gpu=1)]) == [{Refusal.GANG_INCOMPLETE}]
    world.view.succeeded_seen("default/g", {"": 2})
    assert world.due() == ["g3"]


def test_workers_that_need_their_leader_beside_them_are_planned_but_not_awaited():
    world, gang = cluster(), members("g", 3, gpu=1)
    for name in world.agents:
        world.view.node_seen(kube_node(name, labels={"zone": "east"}))
    gang[0]["metadata"]["labels"]["role"] = "leader"
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"role": "leader"}}}
    rule = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    refusal = {"type": "PodScheduled", "status": "False", "message": "0/2 nodes are available: 2 node(s) didn't match pod affinity rules."}  # fmt: skip
    for worker in gang[1:]:
        world.offer(worker | {"spec": worker["spec"] | {"affinity": rule}, "status": {"conditions": [refusal]}})  # fmt: skip
    commit(world, gang[:1])
    assert taken(world) == 300
    assert all(isinstance(world.schedule(world.manifests[f"g{n}"]), dict) for n in (1, 2))


def test_many_gangs_that_pause_hold_up_nobody():
    world = cluster(1)
    for number in range(40):
        gather(world, members(f"g{number}-", 2, gpu=1))
        plans = world.scheduler.plans
        plans.abort(plans.of(f"uid-g{number}-0"), "a test", pause_from=world.now)
    assert world.filter(waiter("p", gpu=1)).passed == ["a"]


def test_a_spread_gang_commits_in_whichever_order_its_members_came():
    world = World()
    for name in "ab":
        world.add_node(name, 100, 100, labels={HOST: name})
    gang = members("g", 4, gpu=1, spec=spread("g"))
    for each in gang:
        each["metadata"]["labels"]["app"] = "g"
    gather(world, gang)
    plan = world.scheduler.plans.of("uid-g0")
    plan.nodes = dict(sorted(plan.nodes.items(), key=lambda each: each[1]))
    assert len(world.placer.begin_gang_bind(plan, now=0)) == 4


def test_a_gang_that_has_its_turn_commits_although_an_owner_has_come_to_wait():
    rig = Teams(elastic("a", 0), elastic("b", 32))
    rig.node("n", [16384] * 2)
    for name in ("a1", "a2"):
        rig.filter(member(name, gpu=1, gang="g", size=2))
    plan = rig.world.scheduler.plans.of("uid-a1")
    rig.filter(member("b1", gpu=1))
    rig.world.due()
    assert len(rig.world.placer.begin_gang_bind(plan, now=0)) == 2
