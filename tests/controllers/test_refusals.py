"""What the leader does with a pod that its node's agent refuses."""

from consumers.controllers.refusals import FREE_RETRIES, Refusals
from pipeline.events import PodResourcesSnapshot, RefusedPod
from pipeline.topics import Topic
from tests.support.manifests import decoded
from tests.support.reclaiming import ReclaimingRig, owned


class Rig(ReclaimingRig):
    def __init__(self):
        super().__init__()
        self.leader, self.spared = Refusals(self.view, self, self.evictor), []
        for name in "ab":
            self.node(name, [16000])

    async def call(self, method, path, body=None, **options):
        if options.get("strategic"):
            assert path.rpartition("/")[2] not in self.evicted
            return self.spared.append(path.rpartition("/")[2])
        return await super().call(method, path, body, **options)

    async def read_pod(self, namespace, name, uid):
        return decoded(self.world.manifests[name])

    def admit(self, name, node="a", **options):
        self.world.offer(owned(name, mem=1000, **options))
        self.world.bind(name, node)

    async def report(self, *names):
        refused = tuple(RefusedPod(uid=f"uid-{name}", cause="GPU 0 is full") for name in names)
        record = self.world.agents["a"].record(Topic.POD_RESOURCES, PodResourcesSnapshot, self.world.wall_ms, pods=(), refused=refused)  # fmt: skip
        self.world.tick(record)
        for _ in range(2):
            await self.leader.step()


async def test_only_a_waiting_pod_of_that_node_goes_and_it_is_told_why():
    rig = Rig()
    rig.put(owned("runs", mem=1000), "a")
    rig.admit("waits")
    rig.admit("elsewhere", "b")
    await rig.report("runs", "waits", "elsewhere", "unknown")
    assert (rig.evicted, rig.spared) == (["waits"], [])
    assert rig.events == [("waits", "GPURefused", "Evicted, as a gives it no GPU: GPU 0 is full")]


async def test_a_job_is_spared_only_so_many_retries():
    rig, names = Rig(), [f"p{number}" for number in range(FREE_RETRIES + 1)]
    for name in names:
        rig.admit(name, owner="job", kind="Job")
    rig.admit("other", kind="Job")
    await rig.report(*names, "other")
    assert (rig.evicted, rig.spared) == ([*names, "other"], [*names[:-1], "other"])
