"""The controllers that deal with autoscalers, with an API server in memory and a played clock."""

import json
from collections import Counter
from datetime import UTC, datetime

import msgspec
import yaml

from consumers.controllers.scale_down import NodeGuard
from consumers.controllers.scale_up import ScaleUp
from consumers.metrics import Metrics
from gpubus.inputs.nodes import NodeSpec
from gpubus.inputs.pools import load_pools, pools_of
from gpubus.replay.nodes import PlayedNode
from gpubus.sim.autoscaler import Autoscaler
from pipeline.kube.client import ApiError
from pipeline.kube.objects import Node
from tests.support.world import World, kube_node


def pools_in(folder, pools):
    (folder / "pools.yaml").write_text(yaml.safe_dump({"nodes": pools}))
    return pools_of(load_pools(folder / "pools.yaml"))


def merge(target, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        elif value is None:
            target.pop(key, None)
        else:
            target[key] = value


class Rig:
    """Of pods, the API server has only the placeholders and those in `bound`."""

    def __init__(self, pools):
        self.world, self.pools, self.writes = World(), pools, []
        self.pods, self.nodes, self.events, self.configmaps = {}, {}, {}, {}
        self.bound = {}
        self.lead()

    def lead(self):
        view = self.world.view
        self.controller = ScaleUp(
            view, self.world.scheduler, self, Metrics(view), self.pools, "ops"
        )
        self.guard = NodeGuard(view, self)

    async def call(self, method, path, body=None, params=None, **_):
        kind, _, name = path.removesuffix("/status").split("/", 5 if "/namespaces/" in path else 3)[-1].partition("/")  # fmt: skip
        objects, body = getattr(self, kind), msgspec.to_builtins(body)
        if kind == "pods" and "/ops/" not in path:
            objects = self.pods | self.bound
        if method != "GET" and kind == "pods":
            self.writes.append((method, name, body))
        if method == "POST":
            name = body["metadata"].setdefault("name", str(len(objects)))
            objects[name] = body
            body["metadata"]["uid"] = f"uid-{name}"
        elif not name:
            only = (params or {}).get("fieldSelector", "").partition("metadata.name=")[2]
            items = [each for key, each in objects.items() if only in ("", key)]
            return json.dumps({"metadata": {}, "items": items}).encode()
        elif name not in objects:
            if kind == "pods":
                return b"{}"
            raise ApiError("not found", 404)
        elif method == "DELETE":
            return json.dumps(objects.pop(name)).encode()
        elif method == "PATCH":
            merge(objects[name], body)
        return json.dumps(objects[name]).encode()

    def wait(self, *manifests):
        for manifest in manifests:
            assert self.world.filter(manifest, ["cpu", *self.world.agents]).passed == []

    def join(self, name, *, started):
        if started:
            self.world.add_node(name, *[800] * 8)
        node = kube_node(name)
        node.metadata.labels = {"pool": "big"}
        self.world.view.node_seen(node)

    async def asked(self, now=0):
        self.world.due()
        await self.controller.step(now)
        assert all(p["status"]["conditions"][0]["reason"] == "Unschedulable" for p in self.pods.values())  # fmt: skip
        return Counter(p["metadata"]["labels"]["gpubus.io/placeholder"] for p in self.pods.values())


class Cloud(Rig):
    """The stand-in autoscaler buys these `types`, whose agents start after `driver_s`."""

    def __init__(self, pools, types, *, driver_s=4, limits=None):
        super().__init__(pools)
        self.driver_s, self.bought, self.booting, self.waiting = driver_s, [], {}, []
        types = msgspec.convert(types, list[NodeSpec])
        self.autoscaler = Autoscaler(
            self, types, lambda spec: PlayedNode(spec).manifest(), self._start, limits or {}
        )

    async def _start(self, spec):
        node = self.nodes[spec.name] = msgspec.to_builtins(PlayedNode(spec).manifest())
        created = datetime.fromtimestamp(self.world.wall_ms / 1000, UTC)
        node["metadata"] |= {"creationTimestamp": f"{created:%FT%TZ}", "annotations": {}}
        del node["status"]["allocatable"]["nvidia.com/gpu"]
        self.bought.append(spec.name)
        self.booting[spec.name] = self.world.now + self.driver_s, spec

    def submit(self, *manifests):
        self.wait(*manifests)
        self.waiting += manifests

    async def run(self, seconds, *, step_s=2, failovers=False):
        world = self.world
        for _ in range(seconds // step_s):
            world.wait(step_s, beating=world.agents)
            self._show_nodes()
            self._schedule()
            if failovers:
                self.lead()
                await self.guard.step(set(), world.now)
                await self.autoscaler.scan(world.now)
            await self.asked(world.now)
            await self.guard.step(set(self.nodes), world.now)
            await self.autoscaler.scan(world.now)

    def _show_nodes(self):
        world = self.world
        for name, (at, spec) in list(self.booting.items()):
            if name in self.nodes and world.now >= at:
                del self.booting[name]
                world.add_node(name, *(gpu.memory_mib for gpu in spec.gpus))
                self.nodes[name]["status"]["allocatable"]["nvidia.com/gpu"] = 48 * len(spec.gpus)
        for name in set(world.view.kube_names()) - self.nodes.keys():
            world.view.node_gone(name)
            world.agents.pop(name, None)
        for node in self.nodes.values():
            world.view.node_seen(msgspec.convert(node, Node))

    def _schedule(self):
        world = self.world
        for manifest in list(self.waiting):
            name = manifest["metadata"]["name"]
            nodes = [n for n in world.agents if self._has_room(n, world.view.pods[f"uid-{name}"])]
            if nodes and (passed := world.filter(manifest, nodes).passed):
                world.bind(name, passed[0])
                self.waiting.remove(manifest)
                self.bound[name] = world.manifests[name]

    def _has_room(self, node, pod):
        """As kube-scheduler sees it."""
        view = self.world.view
        taken = sum(c.host.cpu_milli for c in view.ledger.on(node) if not c.stage.tentative)
        return not pod.host.others and taken + pod.host.cpu_milli <= view.node(node).host_total.cpu_milli  # fmt: skip

    def end(self, *names):
        self.world.end(*names)
        self.bound = {name: pod for name, pod in self.bound.items() if name not in names}
