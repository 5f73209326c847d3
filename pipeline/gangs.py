"""What a pod says of its gang, in each peer's words. docs/gangs.md lists them."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from pipeline.events import MalformedError, decode
from pipeline.kube.objects import Owner, Pod
from pipeline.operators import (
    JOBSET,
    JOBSET_EXCLUSIVE,
    KUBEFLOW,
    KUBEFLOW_KINDS,
    LEADER,
    LWS,
    LWS_EXCLUSIVE,
    WORKER,
)
from pipeline.request import SCHEDULER_NAME

PLAN_ANNOTATION = "gpubus.io/gang-plan"
"""On the first member to be bound: the node of each member, by UID. A stored format."""
EVICTION_ANNOTATION = "gpubus.io/gang-eviction"
"""On the members that are being evicted: a `GangEviction`, for a leader that has to finish it."""
JOB_PODS_ANNOTATION = "gpubus.io/job-pods"
"""The webhook writes on a Job's pod how many pods the Job has at once."""
OPT_OUT = "gpubus.io/gang"
"""With the value `false`, an operator's object makes no gang by itself."""

GroupKind = Literal[
    "scheduling.x-k8s.io", "scheduling.volcano.sh", "scheduling.run.ai", "scheduling.k8s.io"
]

_PLUGINS_GROUP = "scheduling.x-k8s.io/pod-group"
_VOLCANO_GROUPS = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_VOLCANO_TASK = "volcano.sh/task-spec"
_LABELLED_GROUP = "pod-group.scheduling.sigs.k8s.io/name"
_LABELLED_SIZE = "pod-group.scheduling.sigs.k8s.io/min-available"
_KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
GROUP_LABELS = (_KUEUE_GROUP, _LABELLED_GROUP, _PLUGINS_GROUP)
KUEUE_SIZE = "kueue.x-k8s.io/pod-group-total-count"
_KUEUE_ROLE = "kueue.x-k8s.io/role-hash"
_KUEUE_PARTIAL = "kueue.x-k8s.io/job-min-parallelism"
_KUEUE_ONE_BY_ONE = "kueue.x-k8s.io/pod-group-fast-admission"
_KUEUE_SETS = "kueue.x-k8s.io/podset-group-name"
_KUEUE_DOMAINS = (
    "kueue.x-k8s.io/podset-required-topology",
    "kueue.x-k8s.io/podset-preferred-topology",
)
_KAI_GROUP, _KAI_SUBGROUP = "pod-group-name", "kai.scheduler/subgroup-name"
_KAI_DOMAINS = (
    "kai.scheduler/topology-required-placement",
    "kai.scheduler/topology-preferred-placement",
)
_OWNERS_SIZES = ("kai.scheduler/batch-min-member", "scheduling.volcano.sh/group-min-member")
_EXCLUSIVE = (LWS_EXCLUSIVE, f"{LWS}/subgroup-exclusive-topology", JOBSET_EXCLUSIVE)
_JOBSET_NAME, _LWS_NAME, _RAY_NAME = f"{JOBSET}/jobset-name", f"{LWS}/name", "ray.io/cluster"
_KUBEFLOW_NAME = f"{KUBEFLOW}/job-name"

OWNERS_KEYS = (*_OWNERS_SIZES, *_KAI_DOMAINS, _KUEUE_PARTIAL)
"""The annotations that count on a pod's owner as they do on the pod."""
_MARKERS = frozenset(
    {_PLUGINS_GROUP, *_VOLCANO_GROUPS, _LABELLED_GROUP, _KUEUE_GROUP, _KAI_GROUP, *_OWNERS_SIZES}
)
_OF_INTEREST = _MARKERS.union(
    _KUEUE_DOMAINS, _KAI_DOMAINS, (_JOBSET_NAME, _LWS_NAME, _RAY_NAME, _KUBEFLOW_NAME)
)
HONOURED_KEYS = _MARKERS.union(
    OWNERS_KEYS,
    _KUEUE_DOMAINS,
    _EXCLUSIVE,
    (_VOLCANO_TASK, _LABELLED_SIZE, KUEUE_SIZE, _KUEUE_ROLE, _KUEUE_ONE_BY_ONE, _KUEUE_SETS),
    (_KAI_SUBGROUP, "kai.scheduler/topology", "kueue.x-k8s.io/podset-unconstrained-topology"),
)


class Domain(Struct, frozen=True, order=True, gc=False):
    """The members that have the same one of these share one value of a node label."""

    key: str
    required: bool
    sharers: str = ""
    """Tells apart the roles that each get a value. Empty for the whole gang."""
    exclusive: bool = False
    """No other role of the gang may have the same value."""


class Marker(Struct, frozen=True, gc=False):
    """A pod's own word that it is in a gang."""

    name: str
    kind: GroupKind | None = None
    """Of the PodGroup that has the size, unless the pod has it."""
    size: int = 0
    """0 if it is left to a PodGroup, or cannot be read."""
    size_key: str = ""


class Post(Struct, frozen=True, gc=False):
    """Where a pod stands in an operator's object."""

    kind: str
    name: str
    role: str
    index: str = ""
    """Of its Job in a JobSet, or of its group in a LeaderWorkerSet."""
    first: bool = True
    """In an exclusive topology, the others of its Job or group wait until it is bound."""
    group_size: int = 0
    """Of a LeaderWorkerSet, which may have changed since the group was made."""


class Said(Struct, frozen=True, kw_only=True, gc=False):
    """All that a pod itself shows of a gang."""

    namespace: str
    marker: Marker | None
    post: Post | None
    task: str = ""
    domains: tuple[Domain, ...] = ()
    owner: str = ""
    """The name of what made it, with a JobSet's attempt."""
    lineage: str = ""
    """Equal for the pods of one run of one workload."""
    job_pods: int = 0
    """How many pods its Job has at once, if that is known."""
    shrinks: bool = False
    """Kueue may have admitted its Job with fewer pods."""
    singly: bool = False
    """The other members may be made only once it is bound."""
    opts_out: bool = False
    elsewhere: bool = False
    """It names a scheduler that is neither ours nor the default one."""


def read_said(pod: Pod) -> Said | None:
    labels, notes, native = pod.metadata.labels or {}, pod.annotations, pod.spec.scheduling_group
    if not native and _OF_INTEREST.isdisjoint(labels) and _OF_INTEREST.isdisjoint(notes):
        return None
    said = said_at(pod, post := read_post(labels, notes, owner := _owner(pod)))
    # The pods of a Deployment are each a workload to Kueue and to KAI, and so share no rack.
    return said if said.marker or post or owner.kind in ("Job", "StatefulSet") else None


def said_at(pod: Pod, post: Post | None) -> Said:
    """Of a pod or a template that stands there."""
    labels, notes, owner = pod.metadata.labels or {}, pod.annotations, _owner(pod)
    marker = _read_marker(pod, either := notes | labels, post.name if post else owner.name)
    name, lineage = post.name if post else owner.name, owner.uid
    if attempt := labels.get(f"{JOBSET}/restart-attempt"):
        lineage = f"{labels.get(f'{JOBSET}/jobset-uid', name)}/{attempt}"
        name += f".{attempt}" * (attempt != "0")
    in_kueue, task = marker and marker.size_key == KUEUE_SIZE, either.get(_VOLCANO_TASK, "")
    role = post.role if post else (notes.get(_KUEUE_ROLE) or _shape(pod)) if in_kueue else task
    sharers = f"set {notes[_KUEUE_SETS]}" if notes.get(_KUEUE_SETS) else role
    leads = any(either.get(key, "false") != "false" for key in (*_EXCLUSIVE, _KUEUE_ONE_BY_ONE))
    return Said(
        namespace=pod.metadata.namespace,
        marker=marker,
        post=post,
        task=labels.get(_KAI_SUBGROUP, task),
        domains=(*_domains(notes, _KUEUE_DOMAINS, sharers), *owners_domains(notes)),
        owner=name,
        lineage=lineage,
        job_pods=_number(notes.get(JOB_PODS_ANNOTATION, "")),
        shrinks=_KUEUE_PARTIAL in notes,
        # A LeaderWorkerSet's leader does not show whether its workers wait for it.
        singly=leads or bool(in_kueue and post and post.kind == "LeaderWorkerSet" and post.first),
        opts_out=opts_out(either),
        elsewhere=pod.spec.scheduler_name not in ("default-scheduler", SCHEDULER_NAME),
    )


def opts_out(keys: Mapping[str, str]) -> bool:
    return keys.get(OPT_OUT, "").strip().lower() == "false"


def owners_domains(notes: Mapping[str, str]) -> tuple[Domain, ...]:
    """KAI's annotations are for all pods of a workload."""
    return tuple(_domains(notes, _KAI_DOMAINS, ""))


def _domains(notes: Mapping[str, str], keys: tuple[str, str], sharers: str) -> Iterator[Domain]:
    return levels(*(notes.get(key, "").strip() for key in keys), sharers=sharers)


def levels(required: str, preferred: str, *, sharers: str) -> Iterator[Domain]:
    if required:
        yield Domain(required, True, sharers)
    if preferred and preferred != required:
        yield Domain(preferred, False, sharers)


def _owner(pod: Pod) -> Owner:
    return next(iter(pod.metadata.owner_references or ()), Owner())


def _shape(pod: Pod) -> str:
    """Kueue takes the pods of a group that ask alike for one role."""
    asked = [sorted((each.resources.limits or {}).items()) for each in pod.spec.containers]
    return repr((asked, sorted((pod.spec.node_selector or {}).items())))


def _number(text: str) -> int:
    return int(text) if text.strip().isdecimal() and len(text) < 10 else 0


def _read_marker(pod: Pod, either: Mapping[str, str], owner: str) -> Marker | None:
    labels, notes, native = pod.metadata.labels or {}, pod.annotations, pod.spec.scheduling_group

    def sized(name: str, key: str) -> Marker:
        return Marker(name, size=_number(either.get(key, "")), size_key=key)

    if name := labels.get(_PLUGINS_GROUP):
        return Marker(name, "scheduling.x-k8s.io")
    if name := notes.get(_VOLCANO_GROUPS[0]) or notes.get(_VOLCANO_GROUPS[1]):
        return Marker(name, "scheduling.volcano.sh")
    if name := labels.get(_LABELLED_GROUP):
        return sized(name, _LABELLED_SIZE)
    if name := either.get(_KUEUE_GROUP):
        return sized(name, KUEUE_SIZE)
    if name := notes.get(_KAI_GROUP):
        return Marker(name, "scheduling.run.ai")
    if native and native.pod_group_name:
        return Marker(native.pod_group_name, "scheduling.k8s.io")
    key = next((key for key in _OWNERS_SIZES if key in either), "")
    return sized(owner, key) if key and owner else None


def read_post(labels: Mapping[str, str], notes: Mapping[str, str], owner: Owner) -> Post | None:
    if name := labels.get(_JOBSET_NAME):
        role, index = (labels.get(f"{JOBSET}/{k}", "") for k in ("replicatedjob-name", "job-index"))
        first = notes.get("batch.kubernetes.io/job-completion-index") == "0"
        return Post("JobSet", name, role, index, first)
    if name := labels.get(_LWS_NAME):
        first, index = (
            labels.get(f"{LWS}/worker-index") == "0",
            labels.get(f"{LWS}/group-index", ""),
        )
        size = _number(notes.get(f"{LWS}/size", ""))
        return Post("LeaderWorkerSet", name, LEADER if first else WORKER, index, first, size)
    if owner.kind == "RayCluster":
        return Post(owner.kind, owner.name, labels.get("ray.io/group", ""))
    role = labels.get(f"{KUBEFLOW}/replica-type") or labels.get(f"{KUBEFLOW}/job-role", "")
    if owner.kind in KUBEFLOW_KINDS:
        return Post(owner.kind, owner.name, role.lower())
    name = labels.get(_KUBEFLOW_NAME, "")  # The MPI operator's launcher is a Job's pod.
    return Post("MPIJob", name, role) if name and role == "launcher" else None


def labels_after(first: Mapping[str, str], namespace: str, post: Post) -> dict[str, str]:
    """The operator's labels on a pod that follows this first one. Neighbours select by them."""
    labels = {key: value for key, value in first.items() if key.startswith((JOBSET, LWS))}
    labels.pop(f"{LWS}/worker-index", None)
    job = {f"{JOBSET}/replicatedjob-name": post.role, f"{JOBSET}/job-index": post.index}
    if post.kind == "JobSet" and not job.items() <= labels.items():
        # With any other key than JobSet's own, that Job's first pod would shun its followers.
        name = f"{namespace}/{post.name}-{post.role}-{post.index}"
        key = hashlib.sha1(name.encode(), usedforsecurity=False).hexdigest()
        labels |= job | {f"{JOBSET}/job-key": key}
    return labels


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
