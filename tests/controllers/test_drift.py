"""Events and evictions, against the real API server. The test plays the agent and the clock."""

import json

import pytest

from consumers.controllers.drift import DriftController
from consumers.controllers.evictor import Evictor
from consumers.metrics import Metrics
from tests.support.cluster import PODS, Cluster
from tests.support.manifests import pod
from tests.support.usage import sample
from tests.support.world import World, card

EVENTS = "/api/v1/namespaces/default/events"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


class Rig:
    """One pod with a share of 4096 MiB, known to the view under its real UID."""

    async def start(self, api):
        self.cluster, self.world = Cluster(api, None), World()
        self.world.add_node("a", 16384)
        share = {"uuid": "a-0", "index": 0, "memory_mib": 4096, "cores": 0}
        booking = json.dumps({"version": 1, "containers": {"main": [share]}})
        manifest = pod(
            mem=4096, annotations={"gpubus.io/assignment": booking}, spec={"nodeName": "a"}
        )
        manifest["metadata"]["labels"] = {"app": "p"}
        (created,) = await self.cluster.create(manifest)
        await api.call("PATCH", f"{PODS}/p/status", {"status": {"phase": "Running"}})
        self.uid = created["metadata"]["uid"]
        self.world.offer(created)

    def warden(self, evict_after_s=None):
        view, api = self.world.view, self.cluster.api
        metrics = Metrics(view)
        return DriftController(view, api, evict_after_s, Evictor(view, api, metrics))

    def measure(self, mib, **more):
        sample(self.world, uids={self.uid: mib}, **more)

    async def events(self):
        found = await self.cluster.items(EVENTS)
        return sorted(
            (e["involvedObject"]["kind"], e["reason"])
            for e in found
            if e["source"].get("component") == "gpubus"
        )

    async def evicted(self):
        return "deletionTimestamp" in (await self.cluster.pod("p"))["metadata"]


@pytest.fixture
async def rig(api):
    await api.call("DELETE", EVENTS, timeout_s=60)  # Other tests share the API server.
    rig = Rig()
    await rig.start(api)
    yield rig
    await api.call("DELETE", EVENTS, timeout_s=60)
    await api.call("DELETE", BUDGETS)


async def test_drift_is_told_once_and_time_alone_evicts_nobody_by_default(rig):
    warden = rig.warden()
    for now in range(0, 1000, 100):
        rig.measure(5000 + now, foreign=500)
        await warden.inspect(now)
    assert await rig.events() == [("Node", "GPUUnbookedUse"), ("Pod", "GPUOverShare")]
    assert not await rig.evicted()


async def test_the_pods_on_a_failed_card_are_told(rig):
    rig.world.agents["a"].cards = [card(16384, fault="Xid 79")]
    rig.world.tick(rig.world.agents["a"].gpus())
    await rig.warden().inspect(0)
    assert await rig.events() == [("Node", "GPUUnhealthy"), ("Pod", "GPUUnhealthy")]


async def test_only_a_pod_that_stays_over_its_share_is_evicted(rig):
    warden = rig.warden(evict_after_s=30)
    for now, mib in {0: 5000, 20: 4000, 40: 5000, 60: 5000}.items():
        rig.measure(mib)
        await warden.inspect(now)
    await warden.inspect(500)  # Time has passed, but no sample has come.
    assert not await rig.evicted()
    rig.measure(5000)
    await warden.inspect(510)
    assert await rig.evicted()
    assert ("Pod", "GPUEvicted") in await rig.events()


async def test_a_disruption_budget_holds(rig, api):
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "p"}}}
    await api.call("POST", BUDGETS, {"metadata": {"name": "b"}, "spec": spec})
    warden = rig.warden(evict_after_s=1)
    for now in (0, 10):
        rig.measure(5000)
        await warden.inspect(now)
    assert not await rig.evicted()
    await api.call("DELETE", BUDGETS)
    rig.measure(5000)
    await warden.inspect(20)
    assert await rig.evicted()
