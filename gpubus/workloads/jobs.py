"""Training jobs with their pods. The JSON has arena's keys: see docs/cli.md."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import field

from gpubus.workloads.pods import Member, MemberSpec, devices, gpus_in, gpus_of, phase_of
from gpubus.workloads.reading import Reader, seconds_text
from gpubus.workloads.trainers import (
    BATCH,
    FAILED,
    PENDING,
    RUNNING,
    SUCCEEDED,
    TRAINERS,
    Trainer,
    Workload,
    dig,
    true_conditions,
)
from pipeline.kube.objects import KubeStruct

_ENDED = {SUCCEEDED, FAILED, "MAX_WAIT_TIME_EXCEEDED", "STOPPED", "ABORTED", "TERMINATED"}


class Instance(KubeStruct, kw_only=True):
    name: str
    uuid: str
    status: str
    age: str
    node: str
    node_ip: str = field(name="nodeIP")
    ip: str
    chief: bool
    request_gpus: int = field(name="requestGPUs")
    gpus: dict[str, int]
    creation_timestamp: int


class Job(KubeStruct, kw_only=True):
    name: str
    namespace: str
    uuid: str
    status: str
    trainer: str
    priority: str
    duration: str
    chief_name: str
    request_gpus: int = field(name="requestGPUs")
    allocated_gpus: int = field(name="allocatedGPUs")
    gpus: dict[str, int]
    """What it asks for, by shape."""
    creation_timestamp: int
    instances: list[Instance]
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        return self.status in _ENDED


class _PodIndex:
    """Finds a job's pods without a pass over all of them."""

    def __init__(self, pods: Iterable[Member], batch_jobs: Iterable[Workload]) -> None:
        self._pods: dict[tuple[str | None, ...], list[Member]] = defaultdict(list)
        parents = {job.metadata.uid: job.metadata.owner_references for job in batch_jobs}
        for pod in pods:
            meta = pod.metadata
            self._pods[meta.namespace, meta.labels.get("app"), meta.labels.get("release")] += [pod]
            self._pods[meta.namespace, meta.labels.get("ray.io/cluster")] += [pod]
            for owner in meta.owner_references:
                for each in (owner, *parents.get(owner.uid, ())):
                    self._pods[(each.uid,)].append(pod)

    def of(self, job: Workload, trainer: Trainer) -> list[Member]:
        """Those that arena's labels give it, and those that it owns."""
        meta = job.metadata
        found = list(self._pods[(meta.uid,)])
        if app := _app(job, trainer):
            labelled = self._pods[meta.namespace, app, meta.labels["release"]]
            found += [pod for pod in labelled if trainer.is_member(job, pod.metadata.labels)]
        if cluster := dig(job.status, "rayClusterName"):
            found += self._pods[meta.namespace, str(cluster)]
        return sorted({p.metadata.uid: p for p in found}.values(), key=lambda p: p.metadata.name)


def _app(job: Workload, trainer: Trainer) -> str | None:
    """Its `app` label, if arena made it."""
    labels = job.metadata.labels
    app = labels.get("app")
    return app if app and app in trainer.types and "release" in labels else None


async def read_jobs(reader: Reader, now: float) -> list[Job]:
    """Newest first."""
    listed = [(trainer, await reader.list(trainer.resource, Workload)) for trainer in TRAINERS]
    custom = [(t, job) for t, jobs in listed if t is not BATCH for job in jobs]
    batch = next(jobs for trainer, jobs in listed if trainer is BATCH)
    if not custom and not batch:
        return []
    index = _PodIndex(await reader.list("pods", Member), batch)
    # A launcher is a Job too, but it is shown as a part of the job that it launches.
    uids = {job.metadata.uid for _, job in custom}
    releases = {_release(job) for trainer, job in custom if _app(job, trainer)}
    plain = [
        (BATCH, job)
        for job in batch
        if _release(job) not in releases
        and uids.isdisjoint(owner.uid for owner in job.metadata.owner_references)
    ]
    jobs = [_job(job, trainer, index.of(job, trainer), now) for trainer, job in (*custom, *plain)]
    return sorted(jobs, key=lambda job: (-job.creation_timestamp, job.namespace, job.name))


def _release(job: Workload) -> tuple[str, str | None, str | None]:
    meta = job.metadata
    return meta.namespace, meta.labels.get("app"), meta.labels.get("release")


def _job(job: Workload, trainer: Trainer, pods: Sequence[Member], now: float) -> Job:
    meta, app = job.metadata, _app(job, trainer)
    chief = max(
        (pod for pod in pods if trainer.is_chief(job, pod.metadata.labels)),
        key=lambda pod: (not pod.finished, pod.status.phase != "Pending", pod.metadata.created),
        default=None,
    )
    status = trainer.status(job, chief)
    if status == RUNNING and any(pod.status.phase == "Pending" for pod in pods):
        status = PENDING
    specs = list(_templates(job.spec)) or [(p.spec, 1) for p in _present(pods)]
    wanted = gpus_in(specs)
    classes = (
        spec.priority_class_name for spec in (*(p.spec for p in pods), *(s for s, _ in specs))
    )
    stated = [_count(pod.metadata.annotations.get("requestGPUsOfJobOwner"), 0) for pod in pods]
    return Job(
        name=meta.labels["release"] if app else meta.name,
        namespace=meta.namespace,
        uuid=meta.uid,
        status=status,
        trainer=trainer.types[app] if app else next(iter(trainer.types.values())),
        priority=next(filter(None, classes), "N/A"),
        duration=_duration(job, chief, now, ended=status in _ENDED),
        chief_name=chief.metadata.name if chief else "",
        request_gpus=max(stated, default=0) or devices(wanted),
        allocated_gpus=sum(
            devices(gpus_of(pod.spec)) for pod in pods if pod.spec.node_name and not pod.finished
        ),
        gpus=dict(wanted),
        creation_timestamp=meta.created,
        instances=[_instance(pod, now, chief=pod is chief) for pod in pods],
        labels=meta.labels,
    )


def _present(pods: Sequence[Member]) -> Sequence[Member]:
    """A pod that failed and its replacement are one instance."""
    return [pod for pod in pods if not pod.finished] or pods


def _count(value: Any, default: int) -> int:
    return int(value) if str(value).isdecimal() and len(str(value)) < 10 else default


def _templates(spec: Any) -> Iterator[tuple[MemberSpec, int]]:
    """The pods that a job is made of, so that one with no pods yet still shows its GPUs."""
    roles: list[Any] = []
    for key, value in spec.items() if isinstance(spec, dict) else ():
        if key.endswith("ReplicaSpecs") and isinstance(value, dict):
            roles += value.values()
        elif key == "tasks" and isinstance(value, list):
            roles += value
        elif key == "template":
            at_once = _count(spec.get("parallelism", spec.get("replicas")), 1)
            replicas = min(at_once, _count(spec.get("completions"), at_once))
            roles.append({"template": value, "replicas": replicas})
    for role in roles:
        with contextlib.suppress(msgspec.ValidationError):
            template = msgspec.convert(dig(role, "template", "spec"), MemberSpec)
            yield template, _count(dig(role, "replicas"), 1)


def _moments(values: Iterable[Any]) -> Iterator[float]:
    for value in values:
        with contextlib.suppress(msgspec.ValidationError):
            yield msgspec.convert(value, datetime).timestamp()


def _duration(job: Workload, chief: Member | None, now: float, *, ended: bool) -> str:
    starts = _moments(dig(job.status, key) for key in ("startTime", "lastSubmissionAttemptTime"))
    start = next(starts, job.metadata.created)
    if not ended:
        return seconds_text(start, now)
    ends = _moments(dig(job.status, k) for k in ("completionTime", "terminationTime", "endTime"))
    states = (*true_conditions(job).values(), dig(job.status, "state"))
    changes = [dig(state, "lastTransitionTime") for state in states]
    changes += [each.last_transition_time for each in chief.status.conditions] if chief else []
    return seconds_text(start, next(ends, max(_moments(changes), default=start)))


def _instance(pod: Member, now: float, *, chief: bool) -> Instance:
    gpus = gpus_of(pod.spec)
    return Instance(
        name=pod.metadata.name,
        uuid=pod.metadata.uid,
        status=phase_of(pod).status,
        age=seconds_text(pod.metadata.created, now),
        node=pod.spec.node_name,
        node_ip=pod.status.host_ip,
        ip=pod.status.pod_ip,
        chief=chief,
        request_gpus=devices(gpus),
        gpus=dict(gpus),
        creation_timestamp=pod.metadata.created,
    )
