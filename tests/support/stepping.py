"""A `Rig` whose scheduler the test steps by hand, so that it sees and answers each action."""

from consumers.placement.policy import Binpack
from consumers.scheduler.actions import Evict
from tests.support.manifests import waiter
from tests.support.quotas import typed
from tests.support.reclaiming import ReclaimingRig

STOPPING = {"deletionTimestamp": "2027-01-15T08:00:00Z"}


class Stepper(ReclaimingRig):
    def __init__(self, *widths, host=None, **settings):
        """Nodes a, b… with so many cards of 100 MiB, each taken by a pod named after it, as a0."""
        super().__init__()
        self.world.restart(Binpack(), **settings)
        self.scheduler, self.placer = self.world.scheduler, self.world.placer
        for name, width in zip("abcdefgh", widths, strict=False):
            self.add(name, width, host=host)
            self.start(name, *(waiter(f"{name}{n}", gpu=1) for n in range(width)))

    def add(self, name, width, **options):
        self.node(name, [100] * width, **options)

    def start(self, node, *manifests, age=0):
        """They have run for `age` seconds."""
        stamp = waiter("", age=age - self.world.now)["metadata"]["creationTimestamp"]
        ready = [{"type": "Ready", "status": "True"}]
        for manifest in manifests:
            name = manifest["metadata"]["name"]
            if self.world.offer(manifest):
                assert not isinstance(self.world.bind(name, node), str)
            status = {"phase": "Running", "conditions": ready, "startTime": stamp}
            self.world.update(name, spec={"nodeName": node}, status=status)

    def quotas(self, *manifests):
        for manifest in manifests:
            self.view.quota_seen(*typed(manifest))

    def wait(self, *manifests):
        for manifest in manifests:
            assert self.filter(manifest) == []

    def later(self, seconds):
        world = self.world
        world.now += seconds
        world.tick(*(agent.heartbeat(world.wall_ms) for agent in world.agents.values()))

    def actions(self, after=0):
        """Step until the scheduler rests. Nothing is carried out or answered."""
        self.later(after)
        found = self.scheduler.step(self.world.now)
        while self.scheduler.busy:
            found += self.scheduler.step(self.world.now)
        return found

    def eviction(self, after=0):
        return next((each for each in self.actions(after) if isinstance(each, Evict)), None)

    def victims(self, after=0):
        """The sorted names of the next eviction's victims, or None if no room is claimed."""
        action = self.eviction(after)
        return action and sorted(uid.removeprefix("uid-") for uid in action.victims)

    def carry_out(self, action, *, only=None, failed=False):
        for uid in action.victims if only is None else [f"uid-{name}" for name in only]:
            self.view.pod_evicted(uid)
        self.scheduler.done(action, self.world.now, failed=failed)

    def stop(self, *names):
        for name in names:
            self.world.update(name, metadata=STOPPING)

    def order(self):
        self.world.due()
        key = self.scheduler.ranking.order(self.world.now).key
        return [_name(job) for job in sorted(self.scheduler.queue.jobs.values(), key=key)]

    def earmarks(self, *, from_equals=False):
        """The cards that are held, or on an `observe` node its name, by job."""
        self.world.due()
        return {
            _name(each.job): sorted(uuid for c in each.charges for uuid in c.loads or [c.node])
            for each in self.scheduler.ranking.all_earmarks(self.world.now)
            if each.from_equals >= from_equals
        }


def _name(job):
    return job.name.removeprefix("uid-").rpartition("/")[2]


def on_card(uuid):
    return {"annotations": {"nvidia.com/use-gpuuuid": uuid}}
