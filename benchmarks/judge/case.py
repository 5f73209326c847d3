"""A case: nodes, the objects that exist from the start, and what users then do, step by step."""

from dataclasses import dataclass, field, replace
from typing import Any

Json = dict[str, Any]

T4, H100 = "Tesla T4", "NVIDIA H100 80GB HBM3"
USABLE_MIB = {T4: 14910, H100: 81079}
MODELS, ANY = {T4: "T4", H100: "H100"}, "*"
"""The keys of a team's amounts."""
QUEUE, PREEMPTIBILITY = "kai.scheduler/queue", "kai.scheduler/preemptibility"
HOSTNAME, ZONE, POOL = "kubernetes.io/hostname", "topology.kubernetes.io/zone", "example.com/pool"
GPU, GPU_MEMORY, GPU_CORES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
MIG_PREFIX, GPU_TYPE, RDMA = "nvidia.com/mig-", "nvidia.com/use-gputype", "rdma/hca"
GANG_NAME = "pod-group.scheduling.sigs.k8s.io/name"
GANG_SIZE = "pod-group.scheduling.sigs.k8s.io/min-available"
PERSON = "gpubus.io/user"
SYSTEM_CRITICAL = 2_000_000_000
STOPS_AFTER = "example.com/stops-after-steps"
"""For how many further steps a pod lingers once it is told to stop."""


@dataclass(frozen=True)
class Node:
    name: str
    labels: dict[str, str]
    allocatable: dict[str, str]
    model: str = T4
    cards: int = 0
    mig_cards: int = 0
    """So many of its first cards are in MIG mode."""
    taint: str = ""
    """The key of a NoSchedule taint."""


@dataclass(frozen=True)
class Create:
    pods: tuple[Json, ...]


@dataclass(frozen=True)
class Delete:
    key: str
    replaced: bool = False
    """Its controller makes another."""


@dataclass(frozen=True)
class Edit:
    """A merge patch for each of these pods. A status is written only if all of them run."""

    keys: tuple[str, ...]
    patch: Json


@dataclass(frozen=True)
class Wait:
    seconds: float


Step = Create | Delete | Edit | Wait


@dataclass(frozen=True)
class Case:
    name: str
    nodes: list[Node] = field(default_factory=list)
    objects: list[Json] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    flood: bool = False
    """All of its pods are alike, and there are too many for a search."""

    @property
    def tree(self) -> list[Json]:
        return self.of_kind("Team") + self.of_kind("Queue")

    def of_kind(self, kind: str) -> list[Json]:
        return [each for each in self.objects if each["kind"] == kind]

    def for_live_run(self) -> "Case":
        """Without waits, and without people, since one account creates all of its pods."""
        nobody = {"metadata": {"annotations": {PERSON: None}}}
        steps: list[Step] = [
            Create(tuple(merged(pod, nobody) for pod in s.pods)) if isinstance(s, Create) else s
            for s in self.steps
            if not isinstance(s, Wait)
        ]
        return replace(self, steps=steps)


def key_of(manifest: Json) -> str:
    return f"{manifest['metadata']['namespace']}/{manifest['metadata']['name']}"


def original(key: str) -> str:
    """The pod that this one descends from: `ml/web-0.2` is the second to replace `ml/web-0`."""
    return key.partition(".")[0]


def successor(pod: Json) -> Json:
    """The same pod, created again under its next name."""
    first, _, count = pod["metadata"]["name"].partition(".")
    return merged(pod, {"metadata": {"name": f"{first}.{int(count or 0) + 1}"}, "status": None})


def merged(base: Json, patch: Json) -> Json:
    """A JSON merge patch, applied to a copy."""
    result = dict(base)
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = merged(base.get(name) or {}, value) if isinstance(value, dict) else value
    return result
