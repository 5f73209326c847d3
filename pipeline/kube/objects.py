"""The fields of Kubernetes objects that gpubus reads. Decoding skips all the others."""

import sys
from typing import Annotated

from msgspec import Meta, Struct, field

ObjectName = Annotated[str, Meta(pattern=r"^[a-z0-9][-a-z0-9.]*\Z", max_length=253)]
Uid = Annotated[str, Meta(min_length=1, max_length=253)]
Resources = dict[str, str | int | float]

QUEUE_GATE = "gpubus.io/queue"


class KubeStruct(Struct, rename="camel"):
    pass


class Owner(KubeStruct):
    kind: str = ""
    uid: str = ""
    name: str = ""
    controller: bool = False
    api_version: str = ""


class Metadata(KubeStruct):
    name: str = ""
    namespace: str = "default"
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owner_references: list[Owner] | None = None
    generation: int = 0
    finalizers: tuple[str, ...] | None = None


class Named(KubeStruct):
    """Any object, for its metadata."""

    metadata: Metadata

    @property
    def key(self) -> str:
        """Only for a kind that has namespaces."""
        return f"{self.metadata.namespace}/{self.metadata.name}"


class Condition(KubeStruct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class Requirements(KubeStruct):
    limits: Resources | None = None
    requests: Resources | None = None


class _VolumeMount(KubeStruct, gc=False):
    mount_path: str = ""


class _Port(KubeStruct, gc=False):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = ""


class _ClaimSource(KubeStruct, gc=False):
    claim_name: str = ""


class _Unread(KubeStruct, gc=False):
    """An object of which only the presence matters."""


class PodVolume(KubeStruct, gc=False):
    name: str = ""
    persistent_volume_claim: _ClaimSource | None = None
    ephemeral: _Unread | None = None


class PodClaim(KubeStruct, gc=False):
    name: str = ""
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class SchedulingGate(KubeStruct, gc=False):
    name: str = ""


class _SchedulingGroup(KubeStruct, gc=False):
    pod_group_name: str = ""


class Container(KubeStruct):
    name: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    resources: Requirements = field(default_factory=Requirements)
    restart_policy: str | None = None
    volume_mounts: tuple[_VolumeMount, ...] = ()
    ports: tuple[_Port, ...] = ()


class PodSpec(KubeStruct):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    affinity: dict[str, dict[str, object] | None] | None = None
    topology_spread_constraints: tuple[dict[str, object], ...] = ()
    node_selector: dict[str, str] | None = None
    tolerations: tuple[dict[str, object], ...] = ()
    host_network: bool = False
    volumes: tuple[PodVolume, ...] = ()
    scheduling_gates: tuple[SchedulingGate, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_group: _SchedulingGroup | None = None
    active_deadline_seconds: int | None = None
    priority: int = 0
    termination_grace_period_seconds: int = 30
    preemption_policy: str = "PreemptLowerPriority"
    restart_policy: str = "Always"
    scheduler_name: str = "default-scheduler"
    overhead: Resources | None = None
    resources: Requirements | None = None


class StateDetail(KubeStruct):
    reason: str = ""
    message: str = ""
    signal: int = 0
    exit_code: int = 0
    finished_at: str | None = None

    @property
    def cause(self) -> str:
        """Why the container ended, as kubectl words it."""
        code = f"Signal:{self.signal}" if self.signal else f"ExitCode:{self.exit_code}"
        return self.reason or code


class ContainerState(KubeStruct):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerSize(KubeStruct):
    """What the kubelet has given a container, and how that has ended."""

    name: str = ""
    resources: Requirements | None = None
    allocated_resources: Resources | None = None
    state: ContainerState = field(default_factory=ContainerState)


class PodStatus(KubeStruct):
    phase: str = "Pending"
    start_time: str | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerSize, ...] = ()
    init_container_statuses: tuple[ContainerSize, ...] = ()
    nominated_node_name: str = ""
    reason: str = ""


class Pod(Named):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.annotations or {}

    @property
    def has_preferences(self) -> bool:
        """It would rather have some nodes than others, by affinity or by topology spread."""
        kinds = (self.spec.affinity or {}).values()
        rules = self.spec.topology_spread_constraints
        return any(
            kind and kind.get("preferredDuringSchedulingIgnoredDuringExecution") for kind in kinds
        ) or any(rule.get("whenUnsatisfiable") == "ScheduleAnyway" for rule in rules)

    @property
    def behind_gate(self) -> bool:
        """It has gpubus's own scheduling gate."""
        return any(gate.name == QUEUE_GATE for gate in self.spec.scheduling_gates)

    @property
    def others_gates(self) -> list[str]:
        return [gate.name for gate in self.spec.scheduling_gates if gate.name != QUEUE_GATE]

    @property
    def volume_claims(self) -> tuple[str, ...]:
        """The names of its PersistentVolumeClaims, with those that are made for it."""
        return tuple(
            source.claim_name if source else f"{self.metadata.name}-{volume.name}"
            for volume in self.spec.volumes
            if (source := volume.persistent_volume_claim) or volume.ephemeral
        )

    @property
    def owner(self) -> str:
        """The UID of what made it, or nothing."""
        return next((owner.uid for owner in self.metadata.owner_references or ()), "")

    @property
    def controller(self) -> str:
        """The UID of what would replace it on any node, or nothing."""
        for owner in self.metadata.owner_references or ():
            if owner.controller and owner.kind not in ("DaemonSet", "Node"):
                return sys.intern(owner.uid)
        return ""

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    @property
    def scheduled_at(self) -> str | None:
        """The API server writes this with the Binding, and the kubelet keeps it."""
        for condition in self.status.conditions:
            if condition.type == "PodScheduled" and condition.status == "True":
                return condition.last_transition_time
        return None

    @property
    def static(self) -> bool:
        return "kubernetes.io/config.mirror" in self.annotations

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


class NodeStatus(KubeStruct):
    allocatable: Resources = {}
    conditions: tuple[Condition, ...] = ()
    capacity: Resources = {}


class Taint(KubeStruct):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSpec(KubeStruct):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class Node(KubeStruct):
    metadata: Metadata
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)
