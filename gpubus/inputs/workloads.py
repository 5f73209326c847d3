"""The pods that a manifest file would create."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gpubus.inputs.text import read_text
from pipeline.errors import UsageError
from pipeline.kube.objects import Pod
from pipeline.kube.selectors import NodeRules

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


class _Loader(yaml.CSafeLoader):
    """Dates stay text, as they do for kubectl."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _documents(path: Path) -> list[Any]:
    try:
        return [d for d in yaml.load_all(read_text(path, _MAX_BYTES), _Loader) if d]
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
    documents = _documents(path)
    pods: list[Json] = []
    skipped = []
    for number, document in enumerate(documents, 1):
        where = f"{path}, document {number}"
        try:
            for item in _items(document):
                if item["kind"] == "Pod" or item["kind"] in _COUNTS:
                    pods += _pods(where, item, most - len(pods))
                elif "containers" in repr(item.get("spec")):
                    skipped.append(f"{item['kind']}/{item['metadata']['name']}")
        except msgspec.ValidationError as error:
            raise UsageError(f"{where}: {error}; correct the pod's spec") from error
        except (KeyError, TypeError, AttributeError) as error:
            missing = f"has no {error}" if isinstance(error, KeyError) else "is misshapen"
            raise UsageError(f"{where} {missing}; give a file that kubectl apply takes") from error
    return pods, skipped


def _items(document: Json) -> list[Json]:
    return document["items"] if document["kind"].endswith("List") else [document]


def _pods(where: str, item: Json, most: int) -> Iterator[Json]:
    metadata, spec = item["metadata"], item["spec"]
    name = metadata.get("name") or metadata["generateName"]
    template, count = item, 1
    if item["kind"] != "Pod":
        spec = spec["jobTemplate"]["spec"] if item["kind"] == "CronJob" else spec
        field = _COUNTS[item["kind"]]
        template, count = spec["template"], spec.get(field, 1)
        if not isinstance(count, int) or count < 0:
            raise UsageError(f"{where}: {field} is {count!r}; write a whole number")
        count = min(count, spec.get("completions", count))
    if count > most:
        raise UsageError(f"{where} takes the plan past its limit of pods; plan fewer replicas")
    annotations = (template.get("metadata") or {}).get("annotations")
    shared = {"namespace": metadata.get("namespace") or "default", "annotations": annotations}
    pod_spec = _without_nulls(template["spec"])
    for container in (*pod_spec["containers"], *pod_spec.get("initContainers", ())):
        # The API server takes a missing request from its limit.
        resources = container.setdefault("resources", {})
        resources["requests"] = resources.get("limits", {}) | resources.get("requests", {})
    msgspec.convert({"metadata": shared | {"name": name}, "spec": pod_spec}, Pod)
    msgspec.convert(pod_spec, NodeRules)
    for number in range(count):
        own = name if item["kind"] == "Pod" else f"{name}-{number}"
        yield {"metadata": shared | {"name": own}, "spec": pod_spec}


def _without_nulls(value: Any) -> Any:
    """To Kubernetes a key with nothing after it is a key that is not there."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
