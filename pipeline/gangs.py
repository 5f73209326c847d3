"""The peers' gang markers, read as one type. docs/gangs.md lists them."""

import contextlib
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from pipeline.events import MalformedError, decode
from pipeline.kube.objects import KubeStruct, Named, Pod

PLAN_ANNOTATION = "gpubus.io/gang-plan"
"""On the first member to be bound: the node of each member, by UID. A stored format."""
EVICTION_ANNOTATION = "gpubus.io/gang-eviction"
"""On the members that are being evicted: a `GangEviction`, for a leader that has to finish it."""

GroupKind = Literal["scheduling.x-k8s.io", "scheduling.volcano.sh", "scheduling.run.ai"]
POD_GROUP_VERSIONS: dict[GroupKind, str] = {
    "scheduling.x-k8s.io": "v1alpha1",
    "scheduling.volcano.sh": "v1beta1",
    "scheduling.run.ai": "v2alpha2",
}

_PLUGINS_GROUP = "scheduling.x-k8s.io/pod-group"
_VOLCANO_GROUPS = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_VOLCANO_TASK = "volcano.sh/task-spec"
_LABELLED_GROUP = "pod-group.scheduling.sigs.k8s.io/name"
_LABELLED_SIZE = "pod-group.scheduling.sigs.k8s.io/min-available"
_KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
_KUEUE_SIZE = "kueue.x-k8s.io/pod-group-total-count"
_KAI_GROUP = "pod-group-name"
_GROUP_KEYS = frozenset(
    {_PLUGINS_GROUP, *_VOLCANO_GROUPS, _LABELLED_GROUP, _KUEUE_GROUP, _KAI_GROUP}
)
_FIRST_POD_LEADS = frozenset(
    {
        "leaderworkerset.sigs.k8s.io/exclusive-topology",
        "leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology",
        "alpha.jobset.sigs.k8s.io/exclusive-topology",
        "kueue.x-k8s.io/pod-group-fast-admission",
    }
)
_REQUIRED_DOMAIN = (
    "kueue.x-k8s.io/podset-required-topology",
    "kai.scheduler/topology-required-placement",
)
_PREFERRED_DOMAIN = (
    "kueue.x-k8s.io/podset-preferred-topology",
    "kai.scheduler/topology-preferred-placement",
)
SLICE_PREFIX = "kueue.x-k8s.io/podset-slice-"
_LWS_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"


class GangMarker(Struct, frozen=True, gc=False):
    """What a pod says of its gang."""

    gang: str
    """`namespace/name`."""
    kind: GroupKind | None = None
    """Of the PodGroup that has the size, unless the pod has it."""
    size: int = 0
    """0 if it is left to a PodGroup, or cannot be read."""
    size_key: str = ""
    task: str = ""
    singly: bool = False
    """Its operator makes the other members only once it is bound, so it must not wait for them."""
    domain: str = ""
    """A node label's key, of which the members that name it share one value."""
    domain_required: bool = False
    sliced: bool = False
    """It asks for Kueue's slices, which gpubus does not make."""


class _GroupSpec(KubeStruct):
    min_member: int = 0
    min_task_member: dict[str, int] = field(default_factory=dict)
    schedule_timeout_seconds: int = 0
    queue: str = ""
    preemptibility: str = ""


class _GroupStatus(KubeStruct):
    phase: str = ""


class PodGroup(Named):
    """Of scheduler-plugins, Volcano or KAI, which agree on these fields."""

    api_version: str = ""
    spec: _GroupSpec = field(default_factory=_GroupSpec)
    status: _GroupStatus = field(default_factory=_GroupStatus)

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"


def read_marker(pod: Pod) -> GangMarker | None:
    if (marker := _read_group(pod)) is None:
        return None
    notes = pod.annotations
    required, preferred = (
        next(filter(None, (notes.get(key, "").strip() for key in keys)), "")
        for keys in (_REQUIRED_DOMAIN, _PREFERRED_DOMAIN)
    )
    sliced = any(key.startswith(SLICE_PREFIX) for key in notes)
    return replace(
        marker, domain=required or preferred, domain_required=bool(required), sliced=sliced
    )


def _read_group(pod: Pod) -> GangMarker | None:
    """An operator's own labels never make a gang: where later pods wait for the first, it hangs."""
    labels, notes = pod.metadata.labels or {}, pod.annotations
    if _GROUP_KEYS.isdisjoint(labels) and _GROUP_KEYS.isdisjoint(notes):
        return None
    either = notes | labels
    singly = any(either.get(key, "false") != "false" for key in _FIRST_POD_LEADS)
    prefix = f"{pod.metadata.namespace}/"

    def sized(name: str, key: str, where: Mapping[str, str], singly: bool) -> GangMarker:
        text = where.get(key, "").strip()
        size = int(text) if text.isdecimal() and len(text) < 10 else 0
        return GangMarker(prefix + name, size=size, size_key=key, singly=singly)

    if name := labels.get(_PLUGINS_GROUP):
        return GangMarker(prefix + name, "scheduling.x-k8s.io", singly=singly)
    if name := next(filter(None, map(notes.get, _VOLCANO_GROUPS)), None):
        task = either.get(_VOLCANO_TASK, "")
        return GangMarker(prefix + name, "scheduling.volcano.sh", task=task, singly=singly)
    if name := labels.get(_LABELLED_GROUP):
        return sized(name, _LABELLED_SIZE, either, singly)
    if name := either.get(_KUEUE_GROUP):
        # A LeaderWorkerSet's leader does not show whether its workers wait for it.
        return sized(name, _KUEUE_SIZE, either, singly or labels.get(_LWS_INDEX) == "0")
    if name := notes.get(_KAI_GROUP):
        return GangMarker(prefix + name, "scheduling.run.ai", singly=singly)
    return None


class GangEviction(Struct, frozen=True):
    """Some of the victims, and what their events say. A stored format."""

    event: str
    text: str
    uids: tuple[str, ...]


def read_eviction(pod: Pod) -> GangEviction | None:
    if text := pod.annotations.get(EVICTION_ANNOTATION):
        with contextlib.suppress(MalformedError):
            return decode(text, GangEviction, deep=False)
    return None


def read_plan(pod: Pod) -> dict[str, str]:
    if text := pod.annotations.get(PLAN_ANNOTATION):
        with contextlib.suppress(MalformedError):  # A tenant's edit only undoes its own gang.
            return decode(text, dict[str, str], deep=False)
    return {}
