"""The leader's scheduler around a `World`. The test plays the clock and the API server's answers."""

import msgspec

from consumers.controllers.evictor import Evictor
from consumers.controllers.performer import Performer
from consumers.metrics import Metrics
from consumers.scheduler.actions import Wake
from consumers.state.budgets import Budget
from pipeline.kube.client import ApiError
from tests.support.world import World

READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


def budget(view, app, allowed, namespace="default", name=None, **spec):
    manifest = {
        "metadata": {"name": name or app, "namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": app}}} | spec,
        "status": {"disruptionsAllowed": allowed},
    }
    view.budgets.put(f"{namespace}/{name or app}", msgspec.convert(manifest, Budget))


class Rig:
    """Its API server accepts evictions, and its watch never shows them."""

    def __init__(self, **settings):
        self.world, self.evicted, self.patched = World(**settings), [], []
        self.refuse, self.status = lambda name, dry_run: False, 429
        view = self.world.view
        metrics = self.metrics = Metrics(view)
        self.evictor = Evictor(view, self, metrics)

    async def call(self, method, path, body=None, **_):
        if path.endswith("/eviction"):
            name, dry_run = body["metadata"]["name"], bool(body["deleteOptions"]["dryRun"])
            if self.refuse(name, dry_run):
                raise ApiError("refused", self.status)
            self.evicted += [] if dry_run else [name]
        elif method == "PATCH":
            if self.refuse(path, False):
                raise ApiError("failed", self.status)
            self.patched.append(body["metadata"]["annotations"])
        return b"{}"

    def budget(self, *arguments, **options):
        budget(self.world.view, *arguments, **options)

    def node(self, name, sizes, *pods, **options):
        self.world.add_node(name, *sizes, **options)
        for manifest in pods:
            self.world.offer(manifest)
            self.world.bind(manifest["metadata"]["name"], name)
            self.world.update(manifest["metadata"]["name"], status=READY)

    def propose(self, manifest, **victims):
        """kube-scheduler's preempt call, with its victims by node."""
        uids = {node: [f"uid-{name}" for name in names] for node, names in victims.items()}
        self.world.placer.preempt(self.world.offer(manifest), uids)

    def turn_away(self, manifest, reason="1 Insufficient cpu"):
        """kube-scheduler refuses every node itself, and says so only on the pod."""
        self.world.offer(manifest)
        condition = {"type": "PodScheduled", "status": "False"}
        condition["message"] = f"0/{len(self.world.agents)} nodes are available: {reason}."
        self.world.update(manifest["metadata"]["name"], status={"conditions": [condition]})

    def filter(self, manifest, names=None):
        return self.world.filter(manifest, names).passed

    async def run(self, seconds):
        for _ in range(seconds):
            self.world.wait(1, beating=self.world.agents)
            await self.step()

    async def step(self):
        """Run the scheduler until it rests. Pods that it wakes stay due, for the test to try."""
        scheduler, woken = self.world.scheduler, {}
        performer = Performer(scheduler, self, self.evictor, self.metrics)
        while (actions := scheduler.step(self.world.now)) or scheduler.busy:
            for action in actions:
                await performer.perform(action)
                woken |= {action.uid: 0} if isinstance(action, Wake) else {}
        scheduler.queue.due |= woken
