"""The preemption loop when things lag or fail. The test plays the clock and the API's answers.

tests/e2e/test_preemption.py has the ordinary course, on the real API server and scheduler.
"""

import pytest

from consumers.scheduler.eviction.search import Search
from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import H100
from pipeline.assignment import Assignment, Share
from pipeline.mig import MigInstance
from tests.support.gangs import commit, gather, members
from tests.support.manifests import container, decoded, pod, waiter
from tests.support.preempting import READY, Rig
from tests.support.usage import sample
from tests.support.world import card, kube_node

STOPPING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def ranked(name, priority, cpu=0, **limits):
    main = container(**limits)
    main["resources"]["requests"] = {"cpu": str(cpu)}
    manifest = pod(name, main, spec={"priority": priority, "schedulerName": "gpubus"})
    manifest["metadata"]["labels"] = {"app": name[0]}
    return manifest


@pytest.fixture
def rig():
    return Rig()


URGENT = ranked("urgent", 10, mem=500)


async def test_a_lagging_agent_costs_no_second_victim_and_no_claim(rig):
    rig.node("a", [1000], ranked("x", 0, mem=500), ranked("y", 1, mem=500))
    rig.filter(URGENT)
    await rig.run(3)
    rig.world.view.pod_gone("uid-x")
    for _ in range(2):  # The first may be older than its end.
        sample(rig.world, x=450, y=450)
    assert rig.filter(URGENT) == []
    await rig.run(12)
    sample(rig.world, y=450)
    assert rig.world.due() == ["urgent"]
    assert rig.filter(ranked("small", 0, mem=100)) == []
    assert (rig.filter(URGENT), rig.evicted) == (["a"], ["x"])


async def test_an_eviction_that_fails_midway_keeps_the_claim(rig):
    rig.node("a", [500], ranked("x", 1, mem=250), ranked("y", 0, mem=250))
    rig.refuse = lambda name, dry_run: name == "y" and not dry_run
    rig.filter(URGENT)
    await rig.run(5)
    rig.world.view.pod_gone("uid-x")
    assert rig.filter(ranked("x2", 1, mem=250)) == []
    assert rig.evicted == ["x"]


async def test_a_victim_that_cannot_be_evicted_is_passed_over(rig):
    rig.node("a", [500, 500], ranked("x", 0, gpu=1), ranked("y", 1, gpu=1))
    rig.refuse = lambda name, dry_run: name == "x"
    rig.filter(URGENT)
    await rig.run(5)
    assert rig.evicted == ["y"]


@pytest.mark.parametrize("node_dies", [True, False], ids=["dead node", "stuck pod"])
async def test_a_victim_that_never_stops_does_not_block_for_ever(rig, node_dies):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    rig.node("b", [500], ranked("y", 1, gpu=1))
    rig.filter(URGENT)
    await rig.run(50)
    assert rig.evicted == ["x"]
    if node_dies:
        rig.world.view.node_seen(kube_node("a", ready=False))
    await rig.run(100)
    assert rig.evicted == ["x", "y"]
    assert {"gpubus.io/claim": None} in rig.patched


async def test_two_preemptors_do_not_count_on_the_same_cpu(rig):
    rig.node(
        "a", [500, 500], ranked("x", 0, 1, gpu=1), ranked("y", 0, 1, gpu=1), host={"cpu": "10"}
    )
    for name in "uv":
        rig.filter(ranked(name, 10, 8, gpu=1))
    await rig.run(5)
    assert len(rig.evicted) == 1


async def test_hopeless_pods_do_not_crowd_out_another(rig):
    rig.node("a", [1000], ranked("x", 0, mem=500), ranked("peer", 99, mem=500))
    for number in range(300):
        rig.filter(ranked(f"hopeless-{number}", 1, mem=600))
    rig.filter(URGENT)
    await rig.run(1)
    assert rig.evicted == ["x"]


async def test_a_stopping_peer_on_another_node_spares_a_running_pod(rig):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    rig.node("b", [500], ranked("peer", 10, gpu=1))
    rig.world.update("peer", metadata=STOPPING)
    rig.filter(URGENT)
    await rig.run(5)
    assert (rig.evicted, rig.world.view.ledger.get("uid-urgent").node) == ([], "b")


async def test_a_pod_that_is_being_deleted_evicts_nobody(rig):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    rig.filter(URGENT)
    rig.world.update("urgent", metadata=STOPPING)
    await rig.run(5)
    assert rig.evicted == []


def plain(name, priority=0, cpu=0, node="a", **spec):
    manifest = ranked(name, priority, cpu)
    manifest["spec"] |= {"nodeName": node} | spec
    return manifest | {"status": READY}


async def test_a_victim_without_gpus_goes_for_its_cpu_and_the_claim_outlasts_it(rig):
    rig.node("a", [500], host={"cpu": "8"})
    rig.world.offer(plain("hog", 0, 8, terminationGracePeriodSeconds=120))
    rig.turn_away(ranked("urgent", 10, 4, mem=500))
    await rig.run(100)
    assert rig.evicted == ["hog"]
    assert rig.filter(ranked("small", 0, mem=100)) == []
    rig.world.end("hog")
    rig.world.offer(ranked("hog-again", 0, 8))
    assert rig.world.scheduler.plain_pods.filter("uid-hog-again", ["a", "cpu"]).passed == ["cpu"]
    assert rig.world.due() == ["urgent"]
    assert rig.world.scheduler.plain_pods.filter("uid-hog-again", ["a"]).passed == []


@pytest.mark.parametrize("owner", ["DaemonSet", "static", "peer"])
async def test_a_pod_without_gpus_stays_if_it_would_only_come_back_or_is_no_lower(rig, owner):
    rig.node("a", [500, 500], ranked("x", 0, gpu=1), host={"cpu": "8"})
    hog = plain("hog", 10 * (owner == "peer"), 8)
    hog["metadata"]["ownerReferences"] = [{"kind": owner}]
    if owner == "static":
        hog["metadata"]["annotations"]["kubernetes.io/config.mirror"] = "x"
    rig.world.offer(hog)
    rig.turn_away(ranked("urgent", 10, 4, mem=500))
    await rig.run(5)
    assert rig.evicted == []


@pytest.mark.parametrize("status", [404, 500])
async def test_nobody_is_evicted_for_a_pod_whose_claim_cannot_be_written(rig, status):
    rig.node("a", [500], ranked("x", 0, mem=500))
    rig.refuse, rig.status = lambda name, dry_run: name.endswith("/urgent"), status
    rig.filter(URGENT)
    await rig.run(5)
    assert (rig.evicted, rig.world.view.ledger.claims) == ([], set())


async def test_nobody_is_evicted_for_a_pod_that_kube_scheduler_has_not_tried(rig):
    rig.node("a", [500], ranked("x", 0, mem=500))
    rig.filter(ranked("waiting", 0, mem=500))
    rig.world.offer(URGENT)
    await rig.run(5)
    assert ("uid-urgent" in rig.world.scheduler.queue.jobs, rig.evicted) == (True, [])


async def test_a_nudge_that_fails_is_still_owed(rig):
    rig.node("a", [500])
    rig.world.tick(replayed=False)
    assert rig.world.schedule(URGENT) == {Refusal.LOADING}
    rig.world.tick()
    rig.refuse = lambda path, dry_run: True
    await rig.step()
    assert rig.world.view.pods["uid-urgent"].refused_in_passing


async def test_a_card_that_the_kubelet_is_about_to_report_free_spares_a_running_pod(rig):
    rig.node("a", [500, 500], ranked("low", 0, gpu=1), ranked("job1", 10, gpu=1), mode="observe")
    agent = rig.world.agents["a"]
    agent.given = {"low": ("a-0",), "job1": ("a-1",)}
    rig.world.tick(*agent.everything())
    rig.world.end("job1")
    assert rig.filter(job2 := ranked("job2", 10, gpu=1)) == []
    await rig.run(3)
    del agent.given["job1"]
    rig.world.tick(*agent.everything())
    assert (rig.filter(job2), rig.evicted) == (["a"], [])


async def test_a_mig_instance_that_is_about_to_be_reported_idle_spares_a_running_pod(rig):
    half = {"nvidia.com/mig-3g.40gb": 1}
    sliced = card(81559, mig=True, mig_profiles=H100)
    rig.node("a", [sliced], ranked("low", 0, **half), ranked("job1", 10, **half))
    busy = tuple(MigInstance(profile="3g.40gb", start=start, uuid=f"MIG-{start}", in_use=True) for start in (0, 4))  # fmt: skip
    rig.world.agents["a"].cards = [sliced | {"mig_instances": busy}]
    rig.world.tick(*rig.world.agents["a"].everything())
    rig.world.end("job1")
    assert rig.filter(ranked("job2", 10, **half)) == []
    await rig.run(3)
    assert (rig.evicted, rig.world.view.ledger.claims) == ([], {"uid-job2"})


async def test_nobody_is_evicted_until_the_watch_has_caught_up_with_the_preemptor(rig):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    known = rig.world.view.pod_offered(decoded(URGENT), now=0)
    rig.world.placer.filter(known, ["a"], now=0)
    await rig.run(3)
    assert rig.evicted == []
    rig.world.offer(URGENT)
    await rig.run(1)
    assert rig.evicted == ["x"]


@pytest.mark.parametrize("change", ["room elsewhere", "a peer stops", "deleted"])
async def test_an_eviction_that_is_no_longer_needed_is_not_sent(rig, change):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    rig.node("b", [500], ranked("peer", 10, gpu=1))
    changes = {
        "room elsewhere": lambda: rig.world.end("peer"),
        "a peer stops": lambda: rig.world.update("peer", metadata=STOPPING),
        "deleted": lambda: rig.world.end("urgent"),
    }
    rig.refuse = lambda name, dry_run: dry_run and changes[change]()
    rig.filter(URGENT)
    await rig.run(5)
    assert rig.evicted == []


async def test_evictions_stop_once_the_claim_has_ended(rig):
    rig.node("a", [500], ranked("x", 1, mem=250), ranked("y", 0, mem=250))
    rig.refuse = lambda name, dry_run: name == "x" and not dry_run and rig.world.end("urgent")
    rig.filter(URGENT)
    await rig.run(5)
    assert rig.evicted == ["x"]


async def test_victims_whose_room_went_to_another_during_the_search_are_spared(rig, monkeypatch):
    rig.node("a", [1000], ranked("x", 0, mem=600))
    run = Search.run

    def meanwhile(*arguments):
        found = yield from run(*arguments)
        if not rig.world.node_of("peer"):
            rig.world.offer(ranked("peer", 99, mem=400))
            rig.world.bind("peer", "a")
        return found

    monkeypatch.setattr(Search, "run", meanwhile)
    rig.filter(ranked("urgent", 10, mem=700))
    await rig.run(3)
    assert (rig.evicted, rig.world.view.ledger.claims) == ([], set())


async def test_a_pod_that_lacks_cpu_on_one_node_and_a_card_on_another_takes_one_victim(rig):
    rig.node("a", [500, 500], ranked("hog", 0, 8, gpu=1), host={"cpu": "8"})
    rig.node("b", [500], ranked("x", 1, gpu=1), host={"cpu": "8"})
    rig.filter(urgent := ranked("urgent", 10, 4, gpu=1), ["b"])
    rig.propose(urgent, a=["hog"])
    await rig.run(5)
    assert rig.evicted == ["hog"]


async def test_a_crowd_of_higher_pods_that_cannot_preempt_delays_no_other(rig):
    rig.node("a", [500], ranked("peer", 99, gpu=1))
    rig.node("b", [500], ranked("x", 0, gpu=1))
    rig.filter(URGENT, ["b"])
    for number in range(200):
        rig.filter(ranked(f"high-{number}", 99, number / 1000, gpu=1), ["a"])
    await rig.run(1)
    assert rig.evicted == ["x"]


@pytest.mark.parametrize("with_gpu", [True, False])
async def test_victims_for_cpu_keep_their_budgets(rig, with_gpu):
    rig.node("a", [500, 500], *([ranked("x", 0, 8, gpu=1)] * with_gpu), host={"cpu": "8"})
    if not with_gpu:
        rig.world.offer(plain("x", 0, 8))
    rig.budget("x", 0)
    rig.turn_away(ranked("urgent", 10, 4, mem=500))
    await rig.run(3)
    assert rig.evicted == []
    rig.budget("x", 1)
    await rig.run(10)
    assert rig.evicted == ["x"]


async def test_a_budget_whose_status_lags_is_not_overspent(rig):
    """Its status goes on saying 1 until the watch has shown the first victim's cost."""
    for name in "ab":
        rig.node(name, [500], ranked(f"x-{name}", 0, gpu=1))
    rig.budget("x", 1)
    rig.refuse = lambda name, dry_run: bool(rig.evicted) and name.startswith("x")
    for name in ("one", "two"):
        rig.filter(ranked(name, 10, gpu=1))
    await rig.run(3)
    assert (rig.evicted, rig.world.view.ledger.claims) == (["x-a"], {"uid-one"})


async def test_nobody_is_evicted_beside_a_stopping_pod_that_frees_the_cpu(rig):
    rig.node("a", [500] * 3, *(ranked(name, 0, 4, gpu=1) for name in "xy"), host={"cpu": "8"})
    rig.node("b", [100])
    rig.world.update("y", metadata=STOPPING)
    rig.filter(ranked("urgent", 10, 4, mem=500), ["b"])
    await rig.run(3)
    assert (rig.evicted, rig.world.view.ledger.get("uid-urgent").victims) == ([], ("uid-y",))


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("node", ["a", "b"])
async def test_evictions_stop_once_a_stopping_pod_makes_the_room(rig, node, after):
    small = (ranked(name, 0, mem=250) for name in ("x1", "x2"))
    rig.node("a", [500, 500], *small, ranked("peer-a", 10, gpu=1))
    rig.node("b", [500], ranked("peer-b", 10, gpu=1))

    def meanwhile(name, dry_run):
        if dry_run == (after == 0) and name.startswith("x"):
            rig.world.update(f"peer-{node}", metadata=STOPPING)

    rig.refuse = meanwhile
    rig.filter(URGENT)
    await rig.run(5)
    assert len(rig.evicted) == after


async def test_a_missing_member_does_not_take_the_room_that_its_gangs_roll_back_frees(rig):
    running_gang(rig, 3, "a", "b", first=PLAN)
    rig.filter(missing := waiter("g2", gang="g", size=3, gpu=1))
    rig.world.end("g1")
    assert (rig.world.due(), rig.filter(missing)) == ([], [])


@pytest.mark.parametrize("status", [404, 409])
async def test_a_victim_is_not_taken_for_stopping_on_an_answer_that_evicted_nobody(rig, status):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    rig.refuse, rig.status = lambda name, dry_run: name == "x", status
    rig.filter(URGENT)
    await rig.run(1)
    assert not rig.world.view.pods["uid-x"].terminating
    rig.refuse = lambda name, dry_run: False
    await rig.run(5)
    assert rig.evicted == ["x"]


@pytest.mark.parametrize("status", [404, 422, 500])
async def test_a_requeue_that_is_refused_is_logged_counted_and_tried_again(rig, status, caplog):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    rig.filter(ranked("next", 0, gpu=1))
    rig.world.end("x")
    rig.refuse, rig.status = lambda path, dry_run: True, status
    await rig.step()
    await rig.run(1)
    assert "default/next" in caplog.text
    assert rig.metrics.registry.get_sample_value("gpubus_failed_nudges_total") == 1 + (
        status != 404
    )
    rig.refuse = lambda path, dry_run: False
    await rig.run(2)
    assert (len(rig.patched), rig.filter(ranked("next", 0, gpu=1))) == (1, ["a"])


PLAN = {"gpubus.io/gang-plan": '{"uid-g0": "a", "uid-g1": "b", "uid-g2": "c"}'}


def running_gang(rig, size, *nodes, first=None):
    for number, node in enumerate(nodes):
        notes = {"gpubus.io/assignment": Assignment(version=1, containers={"main": (Share(f"{node}-0", 0, 500, 100),)}).to_json()}  # fmt: skip
        notes |= (not number and first) or {}
        rig.world.add_node(node, 500)
        rig.world.offer(waiter(f"g{number}", gang="g", size=size, gpu=1, annotations=notes, spec={"nodeName": node}))  # fmt: skip


GANG_VICTIMS = {
    "a single pod is cheaper than a gang": (2, True, ["x"]),
    "a gang goes as a whole, with its head": (3, False, ["g0", "g1", "head"]),
    "a surplus member goes alone": (2, False, ["g0"]),
}


@pytest.mark.parametrize(("size", "single", "want"), GANG_VICTIMS.values(), ids=list(GANG_VICTIMS))
async def test_a_gang_as_a_victim(rig, size, single, want):
    running_gang(rig, size, "a", "b")
    if single:
        rig.node("c", [500], ranked("x", 0, gpu=1))
    else:
        rig.world.offer(waiter("head", gang="g", size=size, spec={"nodeName": "cpu"}))
    rig.filter(URGENT)
    await rig.run(3)
    assert sorted(rig.evicted) == want


async def test_a_gang_stays_if_one_member_may_not_go(rig):
    running_gang(rig, 2, "a", "b")
    rig.refuse = lambda name, dry_run: name == "g1"
    rig.filter(URGENT, ["a"])
    await rig.run(10)
    assert rig.evicted == []


@pytest.mark.parametrize(("peers", "allowed", "want"), [(0, 2, ["x1", "x2"]), (1, 2, []), (0, 1, [])])  # fmt: skip
async def test_a_gang_preempts_for_all_of_its_members_or_for_none(rig, peers, allowed, want):
    rig.node("a", [500], ranked("x1", 0, gpu=1))
    rig.node("b", [500], ranked("x2", 10 * peers, gpu=1))
    rig.node("c", [500])
    rig.budget("x", allowed)
    gang = [waiter(f"g{n}", priority=10, gang="g", size=3, gpu=1) for n in range(3)]
    for member in gang:
        rig.filter(member)
    await rig.run(3)
    assert sorted(rig.evicted) == want
    rig.world.end(*want)
    assert sorted(rig.world.due()) == (["g0", "g1", "g2"] if want else [])


async def test_a_gang_that_stays_partial_is_rolled_back_and_one_that_was_whole_is_not(rig):
    running_gang(rig, 3, "a", "b", first=PLAN)
    rig.world.offer(waiter("replacement", gang="g", size=3, gpu=1))
    await rig.run(100)
    rig.world.offer(waiter("g2", gang="g", size=3, gpu=1))
    await rig.run(60)
    assert rig.evicted == []
    await rig.run(1)
    assert rig.evicted == ["g1", "g0"]


@pytest.mark.parametrize("lands", [True, False])
async def test_a_member_whose_binding_lands_after_its_gang_was_chosen_goes_too(rig, lands):
    for name in "ab":
        rig.node(name, [500])
    gather(rig.world, gang := members("g", 2, gpu=1))
    first, second = commit(rig.world, gang, bound=1)
    rig.filter(URGENT, [first])
    await rig.run(1)
    assert rig.evicted == ["g0"]
    rig.world.end("g0")
    if lands:
        rig.world.update("g1", spec={"nodeName": second})
    await rig.run(7)
    assert rig.evicted == ["g0", "g1"][: 1 + lands]


async def test_an_older_pod_that_never_preempts_does_not_stop_its_like(rig):
    rig.node("a", [500], ranked("x", 0, gpu=1))
    polite = ranked("polite", 10, mem=500)
    polite["spec"]["preemptionPolicy"] = "Never"
    rig.filter(polite)
    rig.filter(URGENT)
    await rig.run(1)
    assert rig.evicted == ["x"]


@pytest.mark.parametrize("midway", [False, True])
async def test_a_pod_that_has_waited_long_goes_on_soon_after_a_failed_eviction(rig, midway):
    """Its pause between searches has outgrown the time for which a refusal or a claim is kept."""
    rig.node("a", [500], ranked("x1", 0, mem=250), ranked("x2", 0, mem=250))
    rig.node("b", [500], ranked("y", 1, gpu=1))
    for app in "xy":
        rig.budget(app, 0)
    rig.filter(URGENT)
    await rig.run(100)
    for app in "xy":
        rig.budget(app, 9)
    answers = iter([False, True])
    if midway:
        rig.status = None
        rig.refuse = lambda name, dry_run: name[0] == "x" and not dry_run and next(answers, False)
    else:
        rig.refuse = lambda name, dry_run: name == "x1"
    await rig.run(40)
    assert sorted(rig.evicted) == (["x1", "x2"] if midway else ["y"])


async def test_a_head_stays_when_its_gang_loses_only_a_surplus_worker(rig):
    running_gang(rig, 1, "a")
    rig.world.offer(waiter("head", gang="g", size=1, spec={"nodeName": "cpu"}))
    rig.filter(URGENT)
    await rig.run(3)
    assert rig.evicted == ["g0"]


async def test_a_gang_whose_head_may_not_go_is_passed_over(rig):
    running_gang(rig, 2, "a")
    rig.world.offer(waiter("head", gang="g", size=2, spec={"nodeName": "cpu"}))
    rig.node("b", [500], ranked("x", 1, gpu=1))
    rig.refuse = lambda name, dry_run: name == "head"
    rig.filter(URGENT)
    await rig.run(10)
    assert rig.evicted == ["x"]


def preempted(rig):
    found = rig.world.view.decisions.take(99)
    return sorted((d.pod, d.gpus, d.reason) for d in found if d.kind == "preempted")


async def test_each_victim_gets_one_decision(rig):
    rig.node("a", [500], ranked("x", 0, mem=250), ranked("y", 0, mem=250), host={"cpu": "8"})
    rig.world.offer(plain("hog", 0, 8))
    rig.turn_away(ranked("urgent", 10, 4, mem=500))
    await rig.run(5)
    text = "Evicted to make room on a GPU of a for default/urgent"
    cards = {"hog": (), "x": ("a-0",), "y": ("a-0",)}
    assert preempted(rig) == [(f"default/{name}", each, text) for name, each in cards.items()]
    assert rig.metrics.registry.get_sample_value("gpubus_preemptions_total") == 3
