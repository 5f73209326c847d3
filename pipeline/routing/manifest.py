"""A pod as JSON, for the fields that only the webhook reads or edits."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from pipeline.events import MalformedError, decode, encode
from pipeline.kube.objects import KubeStruct, Pod

Json = dict[str, Any]

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class _Variable(KubeStruct):
    name: str = ""
    value: str = ""


class _Container(KubeStruct):
    env: list[_Variable] | None = None


class _Term(KubeStruct):
    match_expressions: list[Json] | None = None


class _Selector(KubeStruct):
    node_selector_terms: list[_Term] | None = None


class _NodeAffinity(KubeStruct):
    required_during_scheduling_ignored_during_execution: _Selector | None = None


class _Affinity(KubeStruct):
    node_affinity: _NodeAffinity | None = None


class _Spec(KubeStruct):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    tolerations: list[Json] | None = None
    affinity: _Affinity | None = None


class _Edited(KubeStruct):
    spec: _Spec


def read_manifest(data: bytes | msgspec.Raw) -> Json:
    """An object without its `managedFields`, which a tenant can fill with 100,000 maps.

    Raises MalformedError.
    """
    parts = decode(data, dict[str, msgspec.Raw])
    metadata = decode(parts.get("metadata", b"{}"), dict[str, msgspec.Raw])
    if metadata.pop("managedFields", None) is not None:
        parts["metadata"] = msgspec.Raw(encode(metadata))
    return decode(encode(parts), Json)


def checked(manifest: Json) -> Pod:
    """Raises MalformedError unless all that the webhook touches has the right shape."""
    try:
        msgspec.convert(manifest, _Edited)
        return msgspec.convert(manifest, Pod)
    except msgspec.ValidationError as error:
        raise MalformedError(str(error)) from error


def containers(manifest: Json) -> list[Json]:
    return [*manifest["spec"].get("initContainers", ()), *manifest["spec"].get("containers", ())]


def inside(parent: Json, *keys: str) -> Json:
    """The map under these keys, which is made if it is missing."""
    for key in keys:
        parent[key] = parent.get(key) or {}
        parent = parent[key]
    return parent


def metadata_patch(manifest: Json, **changes: Mapping[str, str | None]) -> list[Json]:
    """Sets `labels` or `annotations` in place, and returns the edits. None removes a key."""
    before = dict(manifest["metadata"])
    for part, changed in changes.items():
        old = before.get(part) or {}
        new = {key: value for key, value in {**old, **changed}.items() if value is not None}
        if new != old:
            manifest["metadata"][part] = new
    return list(json_patch(before, manifest["metadata"], "/metadata"))


def json_patch(old: Any, new: Any, path: str = "") -> Iterator[Json]:
    """The operations of RFC 6902 that turn one into the other.

    The jsonpatch library takes seconds over a long list, and anyone may call the webhook.
    """
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            at = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in new:
                yield {"op": "remove", "path": at}
            elif key not in old:
                yield {"op": "add", "path": at, "value": new[key]}
            else:
                yield from json_patch(old[key], new[key], at)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from json_patch(before, after, f"{path}/{position}")
    else:
        yield {"op": "replace", "path": path, "value": new}
