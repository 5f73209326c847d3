"""The leader's loops around a `World`. The test plays the clock and the API server's answers."""

import json

from consumers.controllers.evictor import Evictor
from consumers.controllers.preemption import Preemptor
from consumers.controllers.requeue import Requeuer
from consumers.metrics import Metrics
from pipeline.kube.client import ApiError
from tests.support.world import World


class Rig:
    """Its API server accepts evictions, and its watch never shows them."""

    def __init__(self, **settings):
        self.world, self.evicted, self.patched, self.budgets = World(**settings), [], [], {}
        self.refuse, self.status = lambda name, dry_run: False, 429
        view = self.world.view
        metrics = self.metrics = Metrics(view)
        self.requeuer = Requeuer(view, self.world.placer, self, metrics)
        self.evictor = Evictor(view, self)
        self.preemptor = Preemptor(view, self, self.requeuer, metrics, self.evictor)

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
        return self.world.filter(manifest, names).passed

    async def run(self, seconds):
        for _ in range(seconds):
            self.world.wait(1, beating=self.world.agents)
            await self.preemptor.step(self.world.now)
