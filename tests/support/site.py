"""The fake cluster, driven by manifests as people write them. Victims stop after a second."""

import msgspec

from consumers.placement.policies import make_policy
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.replay.cluster import Cluster
from pipeline.request import DEFAULT_POLICY
from tests.support.manifests import gang_labels, pod

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
CARD_MIB = 16384
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def job(name, size=1, *, priority=0, needs=None, labels=None, spec=None, port=0, **options):
    """A pod, or the members of a gang. A name such as `a/x` gives the namespace."""
    namespace, _, name = name.rpartition("/")
    found = []
    for each in [name] if size == 1 else [f"{name}{number}" for number in range(size)]:
        fields = {"priority": priority, "schedulerName": "gpubus"} | (spec or {})
        manifest = pod(each, spec=fields, **options)
        own = {"app": name} | gang_labels(name if size > 1 else None, size) | (labels or {})
        manifest["metadata"] |= {"namespace": namespace or "default", "uid": each, "labels": own}
        main = manifest["spec"]["containers"][0]
        main["resources"]["requests"] = {key: str(n) for key, n in (needs or {}).items()}
        main["ports"] = [{"containerPort": port, "hostPort": port}] if port else []
        found.append(manifest)
    return found


def singles(name, count, **options):
    app = {"app": name.rpartition("/")[2]}
    return [job(f"{name}{number}", labels=app, **options)[0] for number in range(count)]


def near(app, key=HOST, kind="podAffinity"):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"affinity": {kind: {_REQUIRED: [term]}}}


def apart_from(app, key=HOST):
    return near(app, key, "podAntiAffinity")


def spread(app, key=HOST):
    rule = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule"}
    return {"topologySpreadConstraints": [rule | {"labelSelector": {"matchLabels": {"app": app}}}]}


NEVER = {"preemptionPolicy": "Never"}
DATA = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}


class Site:
    def __init__(self, *widths, has=None, zones="", **settings):
        """Nodes a, b… with 64 cores, and so many cards or these. Each `has` these resources too."""
        card = GpuSpec(model="Tesla T4", memory_mib=CARD_MIB, reserved_mib=0)
        specs = [
            NodeSpec(
                name=name,
                gpus=(card,) * width if isinstance(width, int) else tuple(width),
                labels={ZONE: zones[n]} if zones else {},
            )
            for n, (name, width) in enumerate(zip("abcdef", widths, strict=False))
        ]
        self.cluster = Cluster(specs, make_policy(DEFAULT_POLICY), **settings)
        self.view, self.scheduler = self.cluster.view, self.cluster.scheduler
        self.cluster.advance(1_800_000_000)
        self.evicted, self.stubborn, self.recreated = [], set(), set()
        """Pods that are `stubborn` never stop, and the apps that are `recreated` come again."""
        self._manifests = {}
        for name in self.cluster.nodes:
            self.give(name, has or {})

    def give(self, node, resources):
        manifest = msgspec.to_builtins(self.cluster.nodes[node].manifest())
        manifest["status"]["allocatable"] |= resources
        self.cluster.apply(manifest | {"kind": "Node"})

    def volume_on(self, node):
        """Bind the claim of `DATA` to a local volume."""
        terms = [{"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]}]
        spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}
        self.apply({"kind": "PersistentVolume", "metadata": {"name": "pv"}, "spec": spec})
        claim = {"metadata": {"name": "data"}, "spec": {"volumeName": "pv"}}
        self.apply({"kind": "PersistentVolumeClaim"} | claim)

    def apply(self, *manifests):
        for manifest in manifests:
            self._manifests[manifest["metadata"].get("uid")] = manifest
            self.cluster.apply(manifest)

    def submit(self, *jobs):
        """One after another, a second apart."""
        for manifests in jobs:
            self.apply(*manifests)
            self.run(1)

    def end(self, *names):
        for name in names:
            self.cluster.end(name)
        self.run(1)

    def run(self, seconds, every=1):
        for _ in range(0, seconds, every):
            self.cluster.settle()
            victims, self.cluster.evicted = [each.uid for each in self.cluster.evicted], []
            self.evicted += victims
            self.cluster.advance(self.view.now + every)
            for uid in victims:
                self._stop(uid)
        self.cluster.settle()

    def _stop(self, uid):
        manifest = self._manifests[uid]
        if manifest["metadata"]["labels"]["app"] in self.recreated:
            names = {"name": f"{uid}+", "uid": f"{uid}+"}
            self.apply(manifest | {"metadata": manifest["metadata"] | names})
        if uid not in self.stubborn:
            self.cluster.end(uid)

    def nodes_of(self, app):
        """Of its pods that run."""
        pods = (each for each in self.view.residents.all.values() if each.labels.get("app") == app)
        return "".join(sorted(each.node for each in pods if each.bound and not each.terminating))

    def earmarks(self, *, from_equals=False):
        """The nodes on which room is held, by job."""
        found = self.scheduler.ranking.all_earmarks(self.view.now)
        return {
            each.job.name: "".join(sorted(c.node for c in each.charges))
            for each in found
            if each.from_equals >= from_equals
        }
