"""The pods that a manifest file would create."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gpubus.inputs.documents import kubectl_documents, parsing
from gpubus.inputs.text import read_text
from gpubus.inputs.unread import refuse_mistakes
from pipeline.errors import UsageError
from pipeline.events import MalformedError, encode
from pipeline.kube.objects import Named, Pod
from pipeline.kube.selectors import NodeRules
from pipeline.kube.templates import pod_of
from pipeline.pod_groups import POD_GROUP_VERSIONS, PodGroup, PodGroupObject
from pipeline.routing.foresight import inheriting
from pipeline.routing.kin import Kin, group_named, read_owner

Json = dict[str, Any]

_MAX_BYTES = 8 * 2**20
_MAX_POD_BYTES = 100 * 2**20
_SUFFIXES = (".json", ".yaml", ".yml")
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
    makers: list[tuple[Json, int]] = field(default_factory=list)
    """The objects that make `pods`, in order, each with how many it makes."""
    names: set[tuple[str, str]] = field(default_factory=set)
    """The kind and name of every object."""
    groups: dict[tuple[str | None, str], PodGroupObject] = field(default_factory=dict)
    """`pod_groups` with all their fields, by API group and `namespace/name`."""
    pod_bytes: int = 0
    """The size of `pods` as JSON."""

    def warnings(self) -> Iterator[tuple[str, list[str]]]:
        """By pod, of what its workload and its PodGroup ask. The server sees only the pods."""
        pods = iter(self.pods)
        for maker, count in self.makers:
            made = list(islice(pods, count))
            pod, spec = msgspec.convert(made[0], Pod), made[0]["spec"]
            (kind, name), namespace = group_named(pod.metadata, spec), pod.metadata.namespace
            owners = [] if maker["kind"] == "Pod" else [read_owner(maker)]
            kin = Kin(owners, self.groups.get((kind, f"{namespace}/{name}")))
            told = list(kin.warnings(pod, spec))
            yield from ((f"{namespace}/{each['metadata']['name']}", told) for each in made)


def _files(path: Path, *, recursive: bool = False) -> list[Path]:
    """The files that `kubectl -f` reads for this path."""
    if path == Path("-"):
        return [Path("/dev/stdin")]
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a path that is too long.)
        return [path]
    inside = path.rglob("*") if recursive else path.glob("*")
    if found := sorted(each for each in inside if each.suffix in _SUFFIXES and not each.is_dir()):
        return found
    raise UsageError(
        f"{path} has no file that ends in {', '.join(_SUFFIXES)}; name a file, or add -R"
    )


def _documents(paths: Iterable[Path]) -> Iterator[tuple[str, Any]]:
    """Each document, with its place for a message."""
    for path in paths:
        with parsing(path):
            # kubectl, too, reads past a byte that is no text, such as a comment's in Latin-1.
            documents = kubectl_documents(read_text(path, _MAX_BYTES, errors="replace"))
        yield from ((f"{path}, document {n}", each) for n, each in enumerate(documents, 1))


def load_objects(path: Path) -> Iterator[tuple[str, Json]]:
    """Each object of the file, with its place for a message."""
    for where, document in _documents(_files(path)):
        try:
            yield from [(where, {**item}) for item in _items(document)]
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(
                f"{where} is no object; give a file that kubectl apply takes"
            ) from error


def load_manifests(
    paths: Sequence[Path], most: int, namespace: str = "default", *, recursive: bool = False
) -> Manifests:
    """A path is a file, a folder or `-`. `namespace` is for the objects that name none."""
    found = Manifests()
    files = [file for each in paths for file in _files(each, recursive=recursive)]
    for where, document in _documents(files):
        try:
            for item in _items(document):
                metadata = item.setdefault("metadata", {})
                metadata["namespace"] = metadata.get("namespace") or namespace
                _add(found, where, item, most)
        except (msgspec.ValidationError, MalformedError) as error:
            raise UsageError(f"{where}: {error}; correct it, and put text in quotes") from error
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            missing = f"has no {error}" if isinstance(error, KeyError) else "is misshapen"
            raise UsageError(f"{where} {missing}; give a file that kubectl apply takes") from error
    return found


def _items(document: Json) -> Iterator[Json]:
    """The items of a list such as a PodList need not say what they are."""
    kind = document["kind"].removesuffix("List")
    if "items" in document:
        for item in document["items"]:
            yield from _items({"apiVersion": document.get("apiVersion", ""), "kind": kind} | item)
    else:
        yield document


def _add(found: Manifests, where: str, item: Json, most: int) -> None:
    kind, metadata = item["kind"], item["metadata"]
    group = item.get("apiVersion", "").rpartition("/")[0]
    custom = "." in group and not group.endswith(".k8s.io")
    known = kind == "Pod" or kind in _COUNTS
    found.names.add((kind, str(metadata.get("name", ""))))
    if kind == "PodGroup" and group in POD_GROUP_VERSIONS:
        refuse_mistakes(where, item.get("spec", ()), ("minMember", "minTaskMember"))
        found.pod_groups.append(msgspec.convert(item, PodGroup))
        found.groups[group, found.pod_groups[-1].key] = msgspec.convert(item, PodGroupObject)
    elif custom or kind in _NOT_APPLIED or (not known and "containers" in repr(item.get("spec"))):
        found.left_out.append(f"{kind}/{metadata.get('name') or metadata.get('generateName', '')}")
    elif kind == "Namespace":
        own = msgspec.convert(item, Named).metadata
        found.namespace_labels[own.name] = own.labels or {}
    elif known and (pods := list(_pods(where, item, most - len(found.pods)))):
        found.pod_bytes += len(encode(pods[0])) * len(pods)
        if found.pod_bytes > _MAX_POD_BYTES:
            raise UsageError(
                f"{where} takes the plan's pods past {_MAX_POD_BYTES // 2**20} MiB; "
                "plan fewer replicas, or smaller ones"
            )
        found.pods += pods
        found.makers.append((item, len(pods)))


def _pods(where: str, item: Json, most: int) -> Iterator[Json]:
    kind, spec, count = item["kind"], item["spec"], 1
    if kind != "Pod":
        spec = spec["jobTemplate"]["spec"] if kind == "CronJob" else spec
        count = spec.get(_COUNTS[kind], 1)
        if type(count) is not int or count < 0:
            raise UsageError(
                f"{where}: {_COUNTS[kind]} is {repr(count)[:40]}; write a whole number"
            )
        count = min(count, spec.get("completions", count))
    if count > most:
        raise UsageError(f"{where} takes the plan past its limit of pods; plan fewer replicas")
    pod = pod_of(item) if kind == "Pod" else inheriting(pod_of(item), Kin([read_owner(item)]))
    if claims := spec.get("volumeClaimTemplates"):
        names = [claim["metadata"]["name"] for claim in claims]
        others = [each for each in pod["spec"].get("volumes", ()) if each["name"] not in names]
        claimed = [{"name": n, "persistentVolumeClaim": {"claimName": n}} for n in names]
        pod["spec"]["volumes"] = others + claimed
    if not (name := msgspec.convert(pod, Pod).metadata.name):
        raise UsageError(f"{where}: metadata.name is empty; give it a name")
    msgspec.convert(pod["spec"], NodeRules)
    if kind != "Pod":
        # Replicas are placed apart, as those of one controller are. A Job can name a gang.
        uid, apart = f"{kind}/{pod['metadata']['namespace']}/{name}", _COUNTS[kind] == "replicas"
        owner = {"kind": kind if apart else "Job", "name": name, "uid": uid, "controller": apart}
        pod["metadata"]["ownerReferences"] = [owner]
    for number in range(count):
        own = name if kind == "Pod" else f"{name}-{number}"
        yield pod | {"metadata": pod["metadata"] | {"name": own}}
