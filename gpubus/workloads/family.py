"""What an operator has made for a workload: its Jobs or clusters, and their pods, by role."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from gpubus.workloads.pods import Member
from gpubus.workloads.reading import Meta
from gpubus.workloads.trainers import Workload, dig
from pipeline.gangs import Post, read_post
from pipeline.kube.objects import Metadata, Owner, Pod
from pipeline.operators import LWS, PodSet, pod_sets

P = TypeVar("P", Member, Pod)

_LWS_NAME, _RAY_CLUSTER = f"{LWS}/name", "ray.io/cluster"
_VOLCANO_TASK = "volcano.sh/task-spec"
_SIZED_BY = ("JobSet", "RayCluster")
"""A TrainJob's templates are only in its JobSet, and Ray's autoscaler edits only the cluster."""


class Family(Generic[P]):
    """Finds what belongs to a workload without a pass over everything."""

    def __init__(self, owners: Iterable[Workload], pods: Iterable[P]) -> None:
        self._parts: dict[str, list[Workload]] = defaultdict(list)
        self._pods: dict[str, list[P]] = defaultdict(list)
        for owner in owners:
            for tie in _ties(owner.metadata):
                self._parts[tie].append(owner)
        for pod in pods:
            for tie in _ties(pod.metadata):
                self._pods[tie].append(pod)

    def parts(self, job: Workload) -> list[Workload]:
        """The job itself, and then all that it has made but pods."""
        found, seen = [job], {job.metadata.uid}
        for each in found:
            for part in (part for tie in _claims(each) for part in self._parts.get(tie, ())):
                if part.metadata.uid not in seen:
                    seen.add(part.metadata.uid)
                    found.append(part)
        return found

    def pods(self, job: Workload) -> list[P]:
        ties = (tie for part in self.parts(job) for tie in _claims(part))
        return list({p.metadata.uid: p for tie in ties for p in self._pods.get(tie, ())}.values())

    def maker(self, job: Workload) -> Workload:
        """The object that has the job's pod templates."""
        made = (part for part in self.parts(job)[1:] if part.kind in _SIZED_BY)
        return max(made, key=lambda part: part.metadata.created, default=job)


def _ties(meta: Meta | Metadata) -> Iterator[str]:
    """A LeaderWorkerSet's workers are owned through a pod, so a label leads to them."""
    yield from (owner.uid for owner in meta.owner_references or ())
    for label in (_LWS_NAME, _RAY_CLUSTER):
        if name := (meta.labels or {}).get(label):
            yield f"{meta.namespace}/{label}={name}"


def _claims(job: Workload) -> Iterator[str]:
    meta = job.metadata
    yield meta.uid
    if job.kind == "LeaderWorkerSet":
        yield f"{meta.namespace}/{_LWS_NAME}={meta.name}"
    elif (cluster := dig(job.status, "rayClusterName")) and not dig(job.spec, "clusterSelector"):
        yield f"{meta.namespace}/{_RAY_CLUSTER}={cluster}"


def sets_of(job: Workload) -> list[PodSet]:
    """Empty if it is misshapen. The items of a list of batch Jobs have no kind."""
    manifest = {"apiVersion": job.api_version or "batch/v1", "kind": job.kind or "Job"}
    metadata = {"annotations": job.metadata.annotations}
    try:
        return pod_sets(manifest | {"metadata": metadata, "spec": job.spec})
    except msgspec.ValidationError:
        return []


def copies(job: Workload) -> int:
    """How many times it makes its pod sets: a LeaderWorkerSet once for each group."""
    replicas = dig(job.spec, "replicas")
    return replicas if job.kind == "LeaderWorkerSet" and isinstance(replicas, int) else 1


def groups_of(pods: Iterable[P]) -> list[list[P]]:
    """A LeaderWorkerSet's pods by group. Any other workload is one group."""
    groups: dict[str, list[P]] = defaultdict(list)
    for pod in pods:
        post = _post(pod)
        groups[post.index if post and post.kind == "LeaderWorkerSet" else ""].append(pod)
    return list(groups.values())


def role_of(pod: Member | Pod) -> str:
    """The name of its pod set."""
    post = _post(pod)
    return post.role if post else (pod.metadata.labels or {}).get(_VOLCANO_TASK, "")


def _post(pod: Member | Pod) -> Post | None:
    meta = pod.metadata
    return read_post(meta.labels or {}, {}, next(iter(meta.owner_references or ()), Owner()))


class Role(NamedTuple):
    """How one pod set stands."""

    pods: PodSet
    live: int
    started: int
    done: int
    """Its pods that have succeeded."""


def roles_of(job: Workload, pods: Sequence[P]) -> dict[str, Role]:
    """By name. A JobSet's status still shows a success once its pods have been removed."""
    listed = dig(job.status, "replicatedJobsStatus")
    statuses = listed if isinstance(listed, list) else []
    jobs_done = {str(dig(each, "name")): dig(each, "succeeded") for each in statuses}
    roles = {}
    for each in sets_of(job):
        own = [pod for pod in pods if role_of(pod) == each.name]
        live = [pod for pod in own if not (pod.finished or pod.metadata.deletion_timestamp)]
        done = sum(pod.status.phase == "Succeeded" for pod in own)
        if jobs_done.get(each.name) == each.jobs:
            done = max(done, each.count)
        started = sum(pod.status.phase != "Pending" for pod in live)
        roles[each.name] = Role(each, len(live), started, done)
    return roles


def under_way(job: Workload, pods: Sequence[Member]) -> bool:
    """Every pod that it needs at this stage has started, in at least one of its groups."""
    for group in groups_of(pods):
        roles = roles_of(job, group).values()
        unfinished = {role.pods.name for role in roles if role.done < role.pods.count}
        due = (
            role
            for role in roles
            if not any(n in unfinished and s == "Complete" for n, s in role.pods.after.items())
        )
        enough = all(role.started + role.done >= role.pods.needed for role in due)
        if enough and any(role.started for role in roles):
            return True
    return False
