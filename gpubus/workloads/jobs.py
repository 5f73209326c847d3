"""Training jobs with their pods. The JSON has arena's keys: see docs/cli.md."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import field

from gpubus.workloads.bare import bare_groups, bare_trainer
from gpubus.workloads.family import Family, copies, sets_of, under_way
from gpubus.workloads.pods import (
    Member,
    MemberSpec,
    devices,
    gpus_in,
    gpus_of,
    phase_of,
    spec_of,
)
from gpubus.workloads.reading import Meta, Reader, seconds_text
from gpubus.workloads.trainers import (
    BATCH,
    ENDED,
    PENDING,
    RUNNING,
    TRAINERS,
    Trainer,
    Workload,
    by_its_pods,
    dig,
    true_conditions,
)
from pipeline.kube.objects import KubeStruct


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
        return self.status in ENDED


def _app(job: Workload, trainer: Trainer) -> str | None:
    """Its `app` label, if arena made it."""
    labels = job.metadata.labels
    app = labels.get("app")
    return app if app and app in trainer.types and "release" in labels else None


async def read_jobs(reader: Reader, now: float) -> list[Job]:
    """Newest first."""
    listed = [
        (trainer, job)
        for trainer in TRAINERS
        for job in await reader.list(trainer.resource, Workload, if_allowed=not trainer.required)
    ]
    pods, labelled = await reader.list("pods", Member), defaultdict(list)
    for pod in pods:
        labelled[_release(pod.metadata)].append(pod)
    family = Family((job for _, job in listed), pods)
    # A launcher or a JobSet's Job is shown as a part of the job that it was made for.
    custom = [(trainer, job) for trainer, job in listed if trainer is not BATCH]
    uids = {job.metadata.uid for _, job in custom}
    releases = {_release(job.metadata) for trainer, job in custom if _app(job, trainer)}
    jobs = []
    for trainer, job in listed:
        release, owners = _release(job.metadata), job.metadata.owner_references
        if any(o.uid in uids for o in owners) or (trainer is BATCH and release in releases):
            continue
        arenas = labelled[release] if _app(job, trainer) else []
        own = [*family.pods(job), *(p for p in arenas if trainer.is_member(job, p.metadata.labels))]
        own = sorted({p.metadata.uid: p for p in own}.values(), key=lambda p: p.metadata.name)
        jobs.append(_job(job, family.maker(job), trainer, own, now))
    owned = {each.uuid for job in jobs for each in job.instances}
    for group, own in bare_groups(pod for pod in pods if pod.metadata.uid not in owned):
        jobs.append(_job(group, group, bare_trainer(own), own, now))
    return sorted(jobs, key=lambda job: (-job.creation_timestamp, job.namespace, job.name))


def _release(meta: Meta) -> tuple[str, str | None, str | None]:
    return meta.namespace, meta.labels.get("app"), meta.labels.get("release")


def _job(
    job: Workload, maker: Workload, trainer: Trainer, pods: Sequence[Member], now: float
) -> Job:
    meta, app = job.metadata, _app(job, trainer)
    chief = max(
        (pod for pod in pods if trainer.is_chief(job, pod.metadata.labels)),
        key=lambda pod: (not pod.finished, pod.status.phase != "Pending", pod.metadata.created),
        default=None,
    )
    status = _status(job, maker, trainer, pods, chief)
    specs = list(_templates(maker)) or [(p.spec, 1) for p in _present(pods)]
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
        duration=_duration(job, chief, now, ended=status in ENDED),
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


def _status(
    job: Workload, maker: Workload, trainer: Trainer, pods: Sequence[Member], chief: Member | None
) -> str:
    """A job waits while a pod does, unless its operator can do without that pod."""
    status = trainer.status(job, chief)
    if status == PENDING and trainer.status is by_its_pods:
        return RUNNING if under_way(maker, pods) else PENDING
    if status == RUNNING and any(pod.status.phase == "Pending" for pod in pods):
        return RUNNING if under_way(maker, pods) else PENDING
    return status


def _present(pods: Sequence[Member]) -> Sequence[Member]:
    """A pod that failed and its replacement are one instance."""
    return [pod for pod in pods if not pod.finished] or pods


def _count(value: Any, default: int) -> int:
    return int(value) if str(value).isdecimal() and len(str(value)) < 10 else default


def _templates(job: Workload) -> Iterator[tuple[MemberSpec, int]]:
    """The pods that a job is made of, so that one with no pods yet still shows its GPUs."""
    for each in sets_of(job):
        with contextlib.suppress(msgspec.ValidationError):
            yield spec_of(each.template), each.count * copies(job)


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
