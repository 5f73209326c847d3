"""Pod files: the pod list of the openb trace, or what `kubectl get pods -A` prints as data."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from gpubus.inputs.table import Row
from gpubus.inputs.text import read_text
from gpubus.inputs.trace import allowed_models, trace_manifest, trace_rows
from gpubus.inputs.unread import refuse_misspelt_resources, refuse_mistakes, say, say_unused
from gpubus.inputs.workloads import load_objects
from pipeline.errors import UsageError
from pipeline.events import MalformedError, decode, encode
from pipeline.kube.objects import Pod
from pipeline.manifests import GPU_PREFIXES
from pipeline.quantity import parse_quantity

_MAX_BYTES = 1024 * 2**20
_CURE = "save the output of `kubectl get pods -A -o json` unchanged, or name an openb table *.csv"
_SPEC_KEYS = (
    *("containers", "initContainers", "overhead", "resources"),
    *("nodeName", "nodeSelector", "affinity", "tolerations"),
)
_COUNTED = ("cpu", "memory")


class ListedPod(NamedTuple):
    name: str
    pod: Pod
    models: tuple[str, ...] = ()
    """Whole model names in lower case, of which the pod accepts any. No annotation can say that."""


class _Object(Struct):
    kind: str = ""
    items: list[Raw] | None = None


def load_pods(path: Path) -> list[ListedPod]:
    """The file's pods in order, less those that have ended. Raises UsageError."""
    is_table = path.suffix.lower() in (".csv", ".tsv")
    pods = list(map(pod_in, trace_rows(path))) if is_table else _from_objects(path)
    if not pods:
        raise UsageError(f"{path} has no pod that is running or waiting; list at least one")
    return pods


def pod_in(row: Row, count_column: str = "num_gpu") -> ListedPod:
    pod = msgspec.convert(trace_manifest(row, count_column), Pod)
    return ListedPod(pod.metadata.name, pod, tuple(map(str.lower, allowed_models(row))))


def _from_objects(path: Path) -> list[ListedPod]:
    if path.suffix.lower() in (".yaml", ".yml"):
        items = (encode(item) for _, item in load_objects(path))
        pods = [_pod(f"{path}: items[{at}]", item) for at, item in enumerate(items)]
    else:
        pods = _from_json(path)
    live = [ListedPod(pod.key, pod) for pod, _ in pods if not pod.finished]
    if live and (ended := len(pods) - len(live)):
        say(path, f"{ended} pod(s) have ended, and are left out")
    say_unused(path, "resources", (name for _, names in pods for name in names))
    return live


def _from_json(path: Path) -> list[tuple[Pod, list[str]]]:
    text = read_text(path, _MAX_BYTES)
    try:
        top = decode(text, _Object)
    except MalformedError as error:
        raise UsageError(f"{path} is not a list of pods ({error}); {_CURE}") from error
    if top.kind == "Pod":
        return [_pod(str(path), text)]
    if top.items is None:
        raise UsageError(f"{path} has no items; {_CURE}")
    return [_pod(f"{path}: items[{at}]", item) for at, item in enumerate(top.items)]


def _pod(where: str, text: Raw | bytes | str) -> tuple[Pod, list[str]]:
    """The pod, and the resources that it asks for and a replay does not count."""
    try:
        if (kind := decode(text, _Object).kind) not in ("", "Pod"):
            raise UsageError(f"{where} is a {kind[:40]!r}, not a pod; {_CURE}")
        pod = decode(text, Pod)
        _check_keys(where, decode(text, dict[str, Any]))
    except MalformedError as error:
        raise UsageError(f"{where} is not a pod ({error}); {_CURE}") from error
    if not pod.metadata.name or not pod.spec.containers:
        raise UsageError(f"{where} needs metadata.name and spec.containers; {_CURE}")
    others = []
    for container in (*pod.spec.init_containers, *pod.spec.containers):
        given = container.resources
        # The API server does this to every pod, but a file may not have passed through it.
        given.requests = (given.limits or {}) | (given.requests or {})
        plain = [name for name in given.requests if not name.startswith(GPU_PREFIXES)]
        if not pod.metadata.uid:  # A cluster may well have a resource such as nvidia.com/pgpu.
            refuse_misspelt_resources(where, plain)
        others += plain
        given.requests = {
            k: v for k, v in given.requests.items() if k in _COUNTED or k not in plain
        }
        for resource in _COUNTED:
            try:
                parse_quantity(given.requests.get(resource, 0))
            except ValueError as error:
                raise UsageError(
                    f"{where}: {resource} {error}; write it as Kubernetes does, as in 500m or 4Gi"
                ) from error
    return pod, [name for name in others if name not in _COUNTED]


def _check_keys(where: str, pod: dict[str, Any]) -> None:
    """Refuse only likely misspellings, since Kubernetes adds keys in each release."""
    spec = pod.get("spec", {})
    refuse_mistakes(where, pod, ("spec", "status"))
    refuse_mistakes(where, pod["metadata"], ("annotations",))
    refuse_mistakes(where, pod.get("status", ()), ("phase",))
    refuse_mistakes(where, spec, _SPEC_KEYS)
    for container in (*spec.get("initContainers", ()), *spec.get("containers", ())):
        refuse_mistakes(where, container, ("resources", "restartPolicy", "restartPolicyRules"))
        if unknown := container.get("resources", {}).keys() - {"limits", "requests", "claims"}:
            raise UsageError(
                f"{where}: resources has no key {min(unknown)[:80]}; "
                "put amounts under limits or requests"
            )
