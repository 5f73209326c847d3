"""kube-scheduler's extender messages. Keys are Go field names, which Go matches in any case."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from msgspec import Raw, Struct

from consumers.scheduler.verdicts import Verdict
from pipeline.events import MalformedError, decode, encode
from pipeline.kube.objects import Named, ObjectName, Pod, Uid

T = TypeVar("T")
_NULL = Raw(b"null")


class _NodeList(Struct):
    items: list[Raw] | None = None


class ExtenderArgs(NamedTuple):
    pod: Pod
    names: list[str]
    objects: Mapping[str, Raw] | None
    """The whole nodes, from a scheduler that is not `nodeCacheCapable` and wants them back."""


class BindArgs(NamedTuple):
    namespace: str
    name: str
    uid: str
    node: str


class Victims(NamedTuple):
    budgets_broken: int
    uids: list[str]


def read_args(body: bytes) -> ExtenderArgs:
    """The body of filter and prioritize. Raises MalformedError."""
    fields = _fields(body)
    pod = _pod(fields)
    if "nodenames" in fields:
        return ExtenderArgs(pod, _field(fields, "NodeNames", list[str]), None)
    if "nodes" not in fields:
        raise MalformedError("it has neither NodeNames nor Nodes")
    items = _field(fields, "Nodes", _NodeList).items or []
    objects = {decode(item, Named).metadata.name: item for item in items}
    return ExtenderArgs(pod, list(objects), objects)


def read_bind_args(body: bytes) -> BindArgs:
    fields = _fields(body)
    kinds: dict[str, Any] = {
        "PodNamespace": ObjectName,
        "PodName": ObjectName,
        "PodUID": Uid,
        "Node": ObjectName,
    }
    return BindArgs(*(_field(fields, key, kind) for key, kind in kinds.items()))


def read_preempt_args(body: bytes) -> tuple[Pod, dict[str, Victims]]:
    """The pod and each node's victims, the nodes that break the fewest budgets first."""
    fields = _fields(body)
    key = "NodeNameToVictims" if "nodenametovictims" in fields else "NodeNameToMetaVictims"
    victims = {}
    for node, raw in _field(fields, key, dict[str, Raw]).items():
        entry = _fields(raw)
        pods = _field(entry, "Pods", list[Raw]) if "pods" in entry else []
        broken = _field(entry, "NumPDBViolations", int) if "numpdbviolations" in entry else 0
        victims[node] = Victims(broken, [_victim_uid(pod) for pod in pods])
    ranked = sorted(victims, key=lambda n: (victims[n].budgets_broken, len(victims[n].uids), n))
    return _pod(fields), {node: victims[node] for node in ranked}


def preempt_reply(victims: Mapping[str, Victims]) -> bytes:
    nodes = {
        node: {"Pods": [{"UID": uid} for uid in each.uids], "NumPDBViolations": each.budgets_broken}
        for node, each in victims.items()
    }
    return encode({"NodeNameToMetaVictims": nodes})


def filter_reply(args: ExtenderArgs, verdict: Verdict) -> bytes:
    kept = None if args.objects is None else {"items": [args.objects[n] for n in verdict.passed]}
    return encode(
        {
            "Nodes": kept,
            "NodeNames": verdict.passed,
            "FailedNodes": {},
            # Under FailedNodes the scheduler would try to preempt, fail, and retry in a hot loop.
            "FailedAndUnresolvableNodes": verdict.refused,
            "Error": "",
        }
    )


def prioritize_reply(scores: Mapping[str, int]) -> bytes:
    return encode([{"Host": name, "Score": score} for name, score in scores.items()])


def error_reply(error: str) -> bytes:
    # The scheduler uses this text as a format string.
    return encode({"Error": error.replace("%", " percent ")})


def _pod(fields: Mapping[str, Raw]) -> Pod:
    pod = _field(fields, "Pod", Pod)
    if not pod.metadata.uid or not pod.metadata.name:
        raise MalformedError("Pod needs metadata.name and metadata.uid")
    pod.spec.node_name = ""  # Only the API server can tell us that a pod is bound.
    return pod


def _victim_uid(victim: Raw) -> str:
    fields = _fields(victim)
    return _field(fields, "UID", str) if "uid" in fields else decode(victim, Named).metadata.uid


def _fields(body: bytes | Raw) -> dict[str, Raw]:
    return {key.lower(): raw for key, raw in decode(body, dict[str, Raw]).items() if raw != _NULL}


def _field(fields: Mapping[str, Raw], key: str, kind: type[T]) -> T:
    if key.lower() not in fields:
        raise MalformedError(f"{key} is missing")
    try:
        return decode(fields[key.lower()], kind)
    except MalformedError as error:
        raise MalformedError(f"{key}: {error}") from error
