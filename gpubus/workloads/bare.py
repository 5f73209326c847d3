"""Jobs that are no object: pods without an owner that a label joins, as in Kueue's pod groups."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpubus.workloads.pods import Member
from gpubus.workloads.trainers import (
    FAILED,
    PENDING,
    POD_GROUP,
    RUNNING,
    SUCCEEDED,
    Trainer,
    Workload,
)
from pipeline.gangs import GROUP_LABELS


def bare_groups(pods: Iterable[Member]) -> Iterator[tuple[Workload, list[Member]]]:
    """Each has the metadata of its oldest pod."""
    groups: dict[tuple[str, str], list[Member]] = {}
    for pod in sorted(pods, key=lambda pod: (pod.metadata.created, pod.metadata.name)):
        meta = pod.metadata
        name = next(filter(None, map(meta.labels.get, GROUP_LABELS)), None)
        if name and not meta.owner_references:
            groups.setdefault((meta.namespace, name), []).append(pod)
    for (_, name), own in groups.items():
        yield Workload(replace(own[0].metadata, name=name), kind="PodGroup"), own


def bare_trainer(pods: Sequence[Member]) -> Trainer:
    phases = {pod.status.phase for pod in pods}
    meanings = {"Pending": PENDING, "Running": RUNNING, "Failed": FAILED}
    status = next((word for phase, word in meanings.items() if phase in phases), SUCCEEDED)
    return Trainer("pods", {"": POD_GROUP}, lambda *_: status, lambda *_: True)
