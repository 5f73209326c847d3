"""Writes a case's manifests. Its names begin with a prefix, so that cases can share a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.judge.case import (
    ANY,
    GANG_NAME,
    GANG_SIZE,
    GPU,
    GPU_CORES,
    GPU_MEMORY,
    GPU_TYPE,
    HOSTNAME,
    MIG_PREFIX,
    PERSON,
    POOL,
    PREEMPTIBILITY,
    QUEUE,
    RDMA,
    STOPS_AFTER,
    SYSTEM_CRITICAL,
    T4,
    ZONE,
    Case,
    Create,
    Json,
    Node,
    key_of,
)

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TAINT = "example.com/reserved"
FOR_EVER = 1000
UNGATE: Json = {"spec": {"schedulingGates": None}}
SUCCEED: Json = {"status": {"phase": "Succeeded"}}
UNREADY: Json = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
PULLING: Json = {"status": {"phase": "Pending", **UNREADY["status"]}}


@dataclass(frozen=True)
class Size:
    """What one pod asks for."""

    cards: int = 1
    mib: int = 0
    cores: int = 0
    profile: str = ""
    cpu: int = 1
    memory_gib: int = 1
    storage_gib: int = 0
    rdma: int = 0

    def resources(self) -> Json:
        limits = {
            MIG_PREFIX + self.profile if self.profile else GPU: self.cards,
            GPU_MEMORY: self.mib,
            GPU_CORES: self.cores,
            RDMA: self.rdma,
        }
        requests = {"cpu": str(self.cpu), "memory": f"{self.memory_gib}Gi"}
        if self.storage_gib:
            requests["ephemeral-storage"] = f"{self.storage_gib}Gi"
        return {"requests": requests, "limits": {k: str(v) for k, v in limits.items() if v}}


@dataclass
class Workload:
    name: str
    sizes: Sequence[Size]
    team: str = "ml"
    priority: int = 0
    never_preempts: bool = False
    owner: str = ""
    """The kind of its controller. A ReplicaSet or a Job replaces an evicted pod."""
    gang_size: int = 0
    node: Node | None = None
    zone: str = ""
    model: str = ""
    tolerates: bool = False
    port: int = 0
    near: tuple[str, str] | None = None
    """A workload's name and a topology key, as in `apart`."""
    apart: tuple[str, str] | None = None
    spread: str = ""
    volume: str = ""
    gated: bool = False
    marked: bool = False
    person: str = ""
    grace: int = 120
    """So long that a victim is not stuck before the judge's patience ends."""
    stops_after: int = 0
    labels: dict[str, str] = field(default_factory=dict)


class Builder:
    def __init__(self, name: str, prefix: str, *, flood: bool = False) -> None:
        self.case = Case(name, flood=flood)
        self.prefix = prefix

    def node(
        self,
        cards: int,
        *,
        model: str = T4,
        mig_cards: int = 0,
        zone: str = "a",
        tainted: bool = False,
        cpu: int = 64,
        memory_gib: int = 256,
        storage_gib: int = 500,
        rdma: int = 0,
        pods: int = 110,
    ) -> Node:
        name = f"{self.prefix}-n{len(self.case.nodes)}"
        pool = self.prefix if cards else f"{self.prefix}-cpu"
        labels = {HOSTNAME: name, ZONE: f"{self.prefix}-{zone}", POOL: pool}
        allocatable = {
            "cpu": str(cpu),
            "memory": f"{memory_gib}Gi",
            "ephemeral-storage": f"{storage_gib}Gi",
            "pods": str(pods),
        } | ({RDMA: str(rdma)} if rdma else {})
        node = Node(name, labels, allocatable, model, cards, mig_cards, TAINT if tainted else "")
        self.case.nodes.append(node)
        return node

    def quota(self, team: str, resource: str, least: int, most: int | None = None) -> None:
        spec = {"min": {resource: str(least)}} | ({"max": {resource: str(most)}} if most else {})
        self._add("scheduling.x-k8s.io/v1alpha1", "ElasticQuota", "budget", team, spec=spec)

    def team(self, name: str, parent: str = "", *, listed: bool = True, **spec: object) -> None:
        """If it is `listed`, it has the namespace of its name."""
        spec |= {"namespaces": [self._namespace(name)]} if listed else {}
        spec |= {"parent": f"{self.prefix}-{parent}"} if parent else {}
        self._add("gpubus.io/v1alpha1", "Team", f"{self.prefix}-{name}", spec=spec)

    def queue(self, name: str, parent: str = "", priority: int = 100, **team: Any) -> None:
        """Takes the fields of a Team. The pods of the namespace of its name then name it."""
        gpu = {
            "quota": team.get("guarantee", {}).get(ANY, 0),
            "limit": team.get("limit", {}).get(ANY, -1),
            "overQuotaWeight": team.get("weight", 1),
        }
        spec: Json = {"resources": {"gpu": gpu}, "priority": priority}
        spec |= {"parentQueue": f"{self.prefix}-{parent}"} if parent else {}
        if runtime := team.get("minRuntime"):
            spec |= {"reclaimMinRuntime": runtime, "preemptMinRuntime": runtime}
        self._add("scheduling.run.ai/v2", "Queue", f"{self.prefix}-{name}", spec=spec)

    def budget(self, team: str, labels: dict[str, str], available: int, policy: str = "") -> None:
        spec = {"minAvailable": available, "selector": {"matchLabels": labels}}
        spec |= {"unhealthyPodEvictionPolicy": policy} if policy else {}
        name = f"budget-{len(self.case.objects)}"
        self._add("policy/v1", "PodDisruptionBudget", name, team, spec=spec)

    def volume(self, team: str, node: Node, topology: str = HOSTNAME) -> str:
        """Returns the name of a claim that is bound to a volume of this node, or of its zone."""
        name = f"{self.prefix}-data-{len(self.case.objects)}"
        where = {"key": topology, "operator": "In", "values": [node.labels[topology]]}
        size, common = {"storage": "1Ti"}, {"accessModes": ["ReadWriteMany"]}
        volume = common | {
            "capacity": size,
            "local": {"path": "/data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [where]}]}},
        }
        self._add("v1", "PersistentVolume", name, spec=volume, status={"phase": "Bound"})
        spec = common | {"resources": {"requests": size}, "volumeName": name}
        claim = self._add(
            "v1", "PersistentVolumeClaim", name, team, spec=spec, status={"phase": "Bound"}
        )
        claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
        return name

    def create(self, work: Workload) -> tuple[str, ...]:
        """Adds the step that creates its pods, and returns their keys."""
        self.case.steps.append(Create(pods := self.pods(work)))
        return tuple(map(key_of, pods))

    def pods(self, work: Workload) -> tuple[Json, ...]:
        return tuple(self._pod(work, number, size) for number, size in enumerate(work.sizes))

    def _pod(self, work: Workload, number: int, size: Size) -> Json:
        labels = {"app": work.name} | work.labels
        if work.marked:
            labels[PREEMPTIBILITY] = "non-preemptible"
        queue = f"{self.prefix}-{work.team}"
        if any(each["metadata"]["name"] == queue for each in self.case.of_kind("Queue")):
            labels[QUEUE] = queue
            if work.priority > 100:  # Of KAI's priorities, only 100 is then a mark.
                labels.setdefault(PREEMPTIBILITY, "preemptible")
        if work.gang_size:
            labels |= {GANG_NAME: work.name, GANG_SIZE: str(work.gang_size)}
        annotations = {STOPS_AFTER: str(work.stops_after)} if work.stops_after else {}
        annotations |= {GPU_TYPE: work.model} if work.model and size.cards else {}
        annotations |= {PERSON: work.person} if work.person else {}
        metadata: Json = {
            "name": f"{work.name}-{number}",
            "namespace": self._namespace(work.team),
            "labels": labels,
            "annotations": annotations,
        }
        if work.owner:
            version = {"Job": "batch/v1", "Node": "v1"}.get(work.owner, "apps/v1")
            owner = {"apiVersion": version, "kind": work.owner, "name": work.name}
            uid = f"{self.prefix}-{work.name}"
            metadata["ownerReferences"] = [owner | {"uid": uid, "controller": True}]
        if work.owner == "Node":
            annotations["kubernetes.io/config.mirror"] = "static"
        container: Json = {"name": "main", "image": "none", "resources": size.resources()}
        spec: Json = {
            "containers": [container],
            "restartPolicy": "Never" if work.owner in ("", "Job") else "Always",
            "terminationGracePeriodSeconds": work.grace,
            **self._priority(work),
        }
        if work.gang_size and not size.cards:  # A gang's head runs on a node without GPUs.
            spec["nodeSelector"] = {POOL: f"{self.prefix}-cpu"}
        else:
            spec |= self._constraints(work)
            if work.port:
                container["ports"] = [{"containerPort": work.port, "hostPort": work.port}]
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def _priority(self, work: Workload) -> Json:
        if work.priority == SYSTEM_CRITICAL:
            policy = {"preemptionPolicy": "PreemptLowerPriority"}
            return {
                "priorityClassName": "system-cluster-critical",
                "priority": work.priority,
                **policy,
            }
        name = f"priority-{work.priority}" + "-never" * work.never_preempts
        policy = {"preemptionPolicy": "Never" if work.never_preempts else "PreemptLowerPriority"}
        self._add("scheduling.k8s.io/v1", "PriorityClass", name, value=work.priority, **policy)
        return {"priorityClassName": name, "priority": work.priority, **policy}

    def _constraints(self, work: Workload) -> Json:
        selector = {POOL: self.prefix}
        selector |= {HOSTNAME: work.node.name} if work.node else {}
        selector |= {ZONE: f"{self.prefix}-{work.zone}"} if work.zone else {}
        spec: Json = {"nodeSelector": selector}
        if work.node and work.owner in ("DaemonSet", "Node"):
            spec["nodeName"] = work.node.name
        if work.tolerates:
            spec["tolerations"] = [{"key": TAINT, "operator": "Exists", "effect": "NoSchedule"}]
        for kind, rule in (("podAffinity", work.near), ("podAntiAffinity", work.apart)):
            if rule:
                spec.setdefault("affinity", {})[kind] = {REQUIRED: [_term(*rule)]}
        if work.spread:
            hard = {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
            spec["topologySpreadConstraints"] = [_term(work.name, work.spread) | hard]
        if work.volume:
            claim = {"claimName": work.volume}
            spec["volumes"] = [{"name": "data", "persistentVolumeClaim": claim}]
        if work.gated:
            spec["schedulingGates"] = [{"name": "example.com/approval"}]
        return spec

    def _namespace(self, team: str) -> str:
        self._add("v1", "Namespace", f"{self.prefix}-{team}")
        return f"{self.prefix}-{team}"

    def _add(self, version: str, kind: str, name: str, team: str = "", **body: object) -> Json:
        metadata = {"name": name} | ({"namespace": self._namespace(team)} if team else {})
        manifest: Json = {"apiVersion": version, "kind": kind, "metadata": metadata, **body}
        if manifest not in self.case.objects:
            self.case.objects.append(manifest)
        return manifest


def _term(app: str, topology: str) -> Json:
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": topology}
