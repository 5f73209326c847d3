"""A `Rig` whose leader also reclaims, moves and drains, and pods that have controllers."""

import msgspec

from consumers.controllers.emptying import EmptyingController
from consumers.placement.policies import make_policy
from pipeline.assignment import ASSIGNMENT_ANNOTATION
from pipeline.consent import MOVABLE_ANNOTATION
from pipeline.kube.objects import Node
from pipeline.request import DEFAULT_POLICY
from tests.support.manifests import waiter
from tests.support.preempting import READY, Rig
from tests.support.use import start
from tests.support.world import kube_node

MOVABLE = {MOVABLE_ANNOTATION: "true"}


def owned(name, owner=None, kind="ReplicaSet", **options):
    manifest = waiter(name, **options)
    reference = {"kind": kind, "uid": f"owner-{owner or name}", "controller": True}
    manifest["metadata"]["ownerReferences"] = [reference]
    manifest["metadata"]["labels"] |= {"app": owner or name}
    return manifest


def movable(name, **options):
    return owned(name, annotations=MOVABLE, **options)


class ReclaimingRig(Rig):
    def __init__(self, **settings):
        super().__init__()
        self.view = self.world.view
        self.world.restart(make_policy(DEFAULT_POLICY), **settings)
        self.emptying = EmptyingController(self.view, self.world.scheduler, self, self.evictor)
        self.nodes, self.events = {}, []

    async def call(self, method, path, body=None, **options):
        if path.startswith("/api/v1/nodes/"):
            self.edit(path.rpartition("/")[2], annotations=body["metadata"]["annotations"])
        if path.endswith("/events"):
            self.events.append((body["involvedObject"]["name"], body["reason"], body["message"]))
        return await super().call(method, path, body, **options)

    def node(self, name, sizes, *pods, **options):
        """The pods start a second apart, so the last is the youngest."""
        super().node(name, sizes, **options)
        self.nodes[name] = msgspec.to_builtins(kube_node(name, host=options.get("host")))
        for manifest in pods:
            self.put(manifest, name)

    def put(self, manifest, node):
        self.world.wait(1, beating=self.world.agents)
        self.world.offer(manifest)
        assert not isinstance(self.world.bind(manifest["metadata"]["name"], node), str)
        start(self.world, manifest["metadata"]["name"])
        self.world.update(manifest["metadata"]["name"], status=READY)

    def edit(self, node, **sections):
        metadata = self.nodes[node]["metadata"]
        for key, changes in sections.items():
            merged = (metadata[key] or {}) | changes
            metadata[key] = {key: value for key, value in merged.items() if value is not None}
        self.view.node_seen(msgspec.convert(self.nodes[node], Node))

    def held(self):
        """Where room is held, by pod."""
        return {c.pod.partition("/")[2]: c.node for c in self.view.ledger.tentative.values()}

    async def empty(self, steps=2):
        for _ in range(steps):
            self.world.wait(1, beating=self.world.agents)
            await self.emptying.step(self.world.now)

    def gang_on_two_nodes(self):
        members = [owned(f"m{n}", owner="job", gpu=1, gang="g", size=2) for n in range(2)]
        for node in "ab":
            self.node(node, [16000])
        for member in members:
            self.filter(member)
        self.place_gang(members)

    def place_gang(self, members):
        """Members that have all been refused once."""
        self.world.due()
        plan = self.world.scheduler.plans.of(f"uid-{members[0]['metadata']['name']}")
        for uid, assignment in self.world.placer.begin_gang_bind(plan, now=self.world.now).items():
            name = uid.removeprefix("uid-")
            annotations = self.world.manifests[name]["metadata"]["annotations"]
            annotations[ASSIGNMENT_ANNOTATION] = assignment.to_json()
            self.world.update(name, spec={"nodeName": plan.nodes[uid]})
            start(self.world, name)
            self.world.update(name, status=READY)
        self.world.scheduler.plans.finish(plan)
