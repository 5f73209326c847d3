"""The preemption loop when things lag or fail. The test plays the clock and the API's answers.

tests/e2e/test_preemption.py has the ordinary course, on the real API server and scheduler.
"""

import json

import pytest

from consumers.controllers.preemption import Preemptor
from consumers.controllers.requeue import Requeuer
from consumers.metrics import Metrics
from consumers.state.refusals import Refusal
from pipeline.kube.client import ApiError
from tests.support.manifests import container, pod
from tests.support.usage import sample
from tests.support.world import World, kube_node

STOPPING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def ranked(name, priority, cpu=0, **limits):
    main = container(**limits)
    main["resources"]["requests"] = {"cpu": str(cpu)}
    manifest = pod(name, main, spec={"priority": priority})
    manifest["metadata"]["labels"] = {"app": name[0]}
    return manifest


class Rig:
    """Its API server accepts evictions, and its watch never shows them."""

    def __init__(self):
        self.world, self.evicted, self.patched, self.budgets = World(), [], [], {}
        self.refuse = lambda name, dry_run: False
        view, metrics = self.world.view, Metrics(self.world.view)
        self.requeuer = Requeuer(view, self.world.placer, self, metrics)
        self.preemptor = Preemptor(view, self, self.requeuer, metrics)

    async def call(self, method, path, body=None, **_):
        if path.endswith("/eviction"):
            name, dry_run = body["metadata"]["name"], bool(body["deleteOptions"]["dryRun"])
            if self.refuse(name, dry_run):
                raise ApiError("refused", 429)
            self.evicted += [] if dry_run else [name]
        elif method == "PATCH":
            if self.refuse(path, False):
                raise ApiError("failed", 500)
            self.patched.append(body["metadata"]["annotations"])
        items = [
            {
                "metadata": {},
                "spec": {"selector": {"matchLabels": {"app": app}}},
                "status": {"disruptionsAllowed": n},
            }
            for app, n in self.budgets.items()
        ]
        return json.dumps({"items": items}).encode()

    def node(self, name, sizes, *pods, **options):
        self.world.add_node(name, *sizes, **options)
        for manifest in pods:
            self.world.offer(manifest)
            self.world.bind(manifest["metadata"]["name"], name)

    def filter(self, manifest, names=None):
        verdict = self.world.filter(manifest, names)
        known = self.world.view.pods[f"uid-{manifest['metadata']['name']}"]
        if not verdict.passed:
            self.preemptor.refused(known, verdict.refused, now=self.world.now)
        return verdict.passed

    async def run(self, seconds):
        for _ in range(seconds):
            self.world.wait(1, beating=self.world.agents)
            await self.preemptor.step(self.world.now)


@pytest.fixture
def rig():
    return Rig()


URGENT = ranked("urgent", 10, mem=500)


async def test_a_lagging_agent_costs_no_second_victim_and_no_claim(rig):
    rig.node("a", [1000], ranked("x", 0, mem=500), ranked("y", 1, mem=500))
    rig.filter(URGENT)
    await rig.run(3)
    rig.world.view.pod_gone("uid-x")
    sample(rig.world, x=450, y=450)
    assert rig.filter(URGENT) == []
    nudges = len(rig.patched)
    await rig.run(12)
    sample(rig.world, y=450)
    assert len(rig.patched) > nudges + 2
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


async def test_the_claim_outlasts_the_schedulers_victims_that_have_no_gpu(rig):
    rig.node("a", [500])
    rig.world.offer(pod("hog", spec={"nodeName": "a", "terminationGracePeriodSeconds": 120}))
    assert await rig.preemptor.vet(rig.world.offer(URGENT), {"a": ["uid-hog"]}) == {
        "a": ["uid-hog"]
    }
    rig.world.update("hog", metadata=STOPPING)
    await rig.run(100)
    assert rig.filter(ranked("small", 0, mem=100)) == []


async def test_no_victim_with_a_budget_is_added_to_the_schedulers(rig):
    rig.node("a", [500], ranked("x1", 0, mem=250), ranked("x2", 0, mem=250))
    rig.budgets = {"x": 1}
    assert await rig.preemptor.vet(rig.world.offer(URGENT), {"a": ["uid-x1"]}) == {}


async def test_a_nudge_that_fails_is_still_owed(rig):
    rig.node("a", [500])
    rig.world.tick(replayed=False)
    assert rig.world.schedule(URGENT) == {Refusal.LOADING}
    rig.world.tick()
    rig.refuse = lambda path, dry_run: True
    assert not await rig.requeuer.requeue(rig.world.view.pods["uid-urgent"])
    assert rig.world.view.pods["uid-urgent"].refused_in_passing
