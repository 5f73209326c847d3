"""The pods that a manifest file would create."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gpubus.inputs._yaml import kubectl_documents
from gpubus.inputs.text import read_text
from pipeline.errors import UsageError
from pipeline.gangs import POD_GROUP_VERSIONS, PodGroup
from pipeline.kube.objects import Named, Pod
from pipeline.kube.selectors import NodeRules
from pipeline.kube.templates import pod_of

Json = dict[str, Any]

_MAX_BYTES = 8 * 2**20
_COUNTS = {
    "Deployment": "replicas",
    "StatefulSet": "replicas",
    "ReplicaSet": "replicas",
    "ReplicationController": "replicas",
    "Job": "parallelism",
    "CronJob": "parallelism",
}
_NOT_APPLIED = ("DaemonSet", "ResourceQuota", "LimitRange", "Node")
"""Kubernetes' own kinds that would make pods, or change where they can go."""


@dataclass
class Manifests:
    pods: list[Json] = field(default_factory=list)
    pod_groups: list[PodGroup] = field(default_factory=list)
    namespace_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """Objects that may make pods or bear on them, in ways that are not known."""


def _documents(path: Path) -> list[Any]:
    try:
        return kubectl_documents(read_text(path, _MAX_BYTES))
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML ({error}); correct it") from error


def load_objects(path: Path) -> Iterator[tuple[str, Json]]:
    """Each object of the file, with its place for a message."""
    for number, document in enumerate(_documents(path), 1):
        where = f"{path}, document {number}"
        try:
            yield from [(where, {**item}) for item in _items(document)]
        except (KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{where} is no object; give a file that kubectl apply takes"
            ) from error


def load_workloads(path: Path, most: int) -> tuple[list[Json], list[str]]:
    """The pods, and the names of objects that have pods whose number or shape is not known."""
    found = load_manifests(path, most)
    return found.pods, found.left_out


def load_manifests(path: Path, most: int, namespace: str = "default") -> Manifests:
    """`namespace` is for the objects that name none."""
    documents, found = _documents(path), Manifests()
    for number, document in enumerate(documents, 1):
        where = f"{path}, document {number}"
        try:
            for item in _items(document):
                metadata = item.setdefault("metadata", {})
                metadata["namespace"] = metadata.get("namespace") or namespace
                _add(found, where, item, most)
        except msgspec.ValidationError as error:
            raise UsageError(f"{where}: {error}; correct it, and put text in quotes") from error
        except (KeyError, TypeError, AttributeError) as error:
            missing = f"has no {error}" if isinstance(error, KeyError) else "is misshapen"
            raise UsageError(f"{where} {missing}; give a file that kubectl apply takes") from error
    return found


def _items(document: Json) -> Iterator[Json]:
    if document["kind"].endswith("List"):
        for item in document.get("items", ()):
            yield from _items({"kind": document["kind"].removesuffix("List")} | item)
    else:
        yield document


def _add(found: Manifests, where: str, item: Json, most: int) -> None:
    kind, metadata = item["kind"], item["metadata"]
    group = item.get("apiVersion", "").rpartition("/")[0]
    custom = "." in group and not group.endswith(".k8s.io")
    known = kind == "Pod" or kind in _COUNTS
    if kind == "PodGroup" and group in POD_GROUP_VERSIONS:
        found.pod_groups.append(msgspec.convert(item, PodGroup))
    elif custom or kind in _NOT_APPLIED or (not known and "containers" in repr(item.get("spec"))):
        found.left_out.append(f"{kind}/{metadata.get('name') or metadata.get('generateName', '')}")
    elif kind == "Namespace":
        own = msgspec.convert(item, Named).metadata
        found.namespace_labels[own.name] = own.labels or {}
    elif known:
        found.pods += _pods(where, item, most - len(found.pods))


def _pods(where: str, item: Json, most: int) -> Iterator[Json]:
    kind, spec, count = item["kind"], item["spec"], 1
    if kind != "Pod":
        spec = spec["jobTemplate"]["spec"] if kind == "CronJob" else spec
        count = spec.get(_COUNTS[kind], 1)
        if type(count) is not int or count < 0:
            raise UsageError(f"{where}: {_COUNTS[kind]} is {count!r}; write a whole number")
        count = min(count, spec.get("completions", count))
    if count > most:
        raise UsageError(f"{where} takes the plan past its limit of pods; plan fewer replicas")
    pod = pod_of(item)
    if claims := spec.get("volumeClaimTemplates"):
        volumes = [{"name": c["metadata"]["name"], "persistentVolumeClaim": {}} for c in claims]
        pod["spec"]["volumes"] = [*pod["spec"].get("volumes", ()), *volumes]
    name = msgspec.convert(pod, Pod).metadata.name
    msgspec.convert(pod["spec"], NodeRules)
    for number in range(count):
        own = name if kind == "Pod" else f"{name}-{number}"
        yield pod | {"metadata": pod["metadata"] | {"name": own}}
