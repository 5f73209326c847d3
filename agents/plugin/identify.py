"""Finds the container that an Allocate call is for, on a node whose runtime can take no ticket.

The kubelet admits one pod at a time, and lists a pod in pod-resources just before it admits it.
So the caller is the one listed pod that has not started and still lacks an answer.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from agents.plugin.checkpoint import Entry
from pipeline.kube.objects import Pod
from pipeline.quantity import parse_quantity
from pipeline.request import GPU_RESOURCE, container_spans


class Candidate(NamedTuple):
    pod: Pod
    container: str
    slots: int


def candidates(
    listed: Collection[str], entries: Iterable[Entry], pods: Iterable[Pod]
) -> list[Candidate]:
    """`listed` has `namespace/name`, since pod-resources knows no UIDs."""
    served = {entry.key for entry in entries}
    return [
        candidate
        for pod in pods
        if _in_admission(pod, listed)
        if (candidate := next(_unserved(pod, served), None))
    ]


def awaiting_admission(pods: Iterable[Pod]) -> list[str]:
    """Those of a node's GPU pods that the kubelet has not yet said that it has admitted."""
    unstarted = (pod for pod in pods if not (pod.status.start_time or pod.finished))
    return [pod.key for pod in unstarted if any(_unserved(pod, ()))]


def _in_admission(pod: Pod, listed: Collection[str]) -> bool:
    return pod.key in listed and pod.status.phase == "Pending" and not pod.status.start_time


def _unserved(pod: Pod, served: Collection[tuple[str, str]]) -> Iterator[Candidate]:
    for container, _ in container_spans(pod):
        slots = int(parse_quantity((container.resources.limits or {}).get(GPU_RESOURCE, 0)).value)
        if slots and (pod.metadata.uid, container.name) not in served:
            yield Candidate(pod, container.name, slots)
