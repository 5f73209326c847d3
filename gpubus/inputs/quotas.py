"""The quotas in a file of manifests."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpubus.inputs.unread import refuse_misspelt_resources, refuse_mistakes, say_unused
from gpubus.inputs.workloads import Json, load_objects
from pipeline.errors import UsageError
from pipeline.quotas import (
    KAI_QUEUE,
    NOS_COMPOSITE,
    QUOTA_KINDS,
    RESOURCE_QUOTA,
    TEAM,
    TREE_KINDS,
    QuotaKind,
    QuotaObject,
    key_of,
)

_MOST = 10_000
_SCOPE = re.compile(r"^(limits|requests)\.")
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_TOP_KEYS = ("apiVersion", "kind", "metadata", "spec", "status")
_SPEC_KEYS = {
    RESOURCE_QUOTA: ("hard", "scopes", "scopeSelector"),
    NOS_COMPOSITE: ("min", "max", "namespaces"),
    TEAM: ("parent", "namespaces", "guarantee", "limit", "weight", "minRuntime", "windows"),
    KAI_QUEUE: (
        *("displayName", "parentQueue", "resources", "priority"),
        *("preemptMinRuntime", "reclaimMinRuntime"),
    ),
}
_WINDOW_KEYS = ("from", "until", "guarantee")
_RESOURCE_KEYS = ("quota", "limit", "overQuotaWeight")


def load_quotas(path: Path) -> list[tuple[QuotaKind, QuotaObject]]:
    """Objects that are no quotas, such as their Namespaces, are passed over. Raises UsageError."""
    found: dict[object, tuple[QuotaKind, QuotaObject]] = {}
    others, resources = [], []
    for where, manifest in load_objects(path):
        spec = manifest.get("spec")
        kind = QuotaKind(str(manifest.get("apiVersion")), str(manifest.get("kind")))
        limits = isinstance(spec, dict) and spec.keys() & {"min", "max", "hard", "guarantee"}
        if not (limits or kind.kind.lower().endswith(("quota", "team", "queue"))):
            others.append(kind.kind)
            continue
        if kind not in QUOTA_KINDS:
            known = ", ".join(" ".join(each) for each in QUOTA_KINDS)
            raise UsageError(f"{where}: {' '.join(kind)[:100]} is not known; use one of {known}")
        try:
            item = msgspec.convert(manifest, QuotaObject)
        except msgspec.ValidationError as error:
            raise UsageError(f"{where}: {error}; give a file that kubectl apply takes") from error
        resources += _checked(where, kind, manifest)
        if kind in TREE_KINDS and not _NAME.fullmatch(item.metadata.name):
            raise UsageError(
                f"{where}: {item.metadata.name[:80]!r} cannot be a {kind.kind}'s name; write "
                "metadata.name in lower-case letters, digits, dashes and dots"
            )
        if (kind, key := kind.key(item.metadata.namespace, item.metadata.name)) in found:
            raise UsageError(f"{where}: {key[:100]} is there twice; delete one")
        found[kind, key] = kind, item
        if len(found) > _MOST:
            raise UsageError(f"{path} has over {_MOST} quotas; trim it")
    if not found:
        raise UsageError(
            f"{path} has no quota; give Teams, Queues, ElasticQuotas or ResourceQuotas"
        )
    say_unused(path, "kinds", (kind for kind in others if kind != "Namespace"))
    say_unused(path, "resources", resources)
    return list(found.values())


def _checked(where: str, kind: QuotaKind, manifest: Json) -> list[str]:
    """Refuses a key that the kind lacks. Returns the resources that no other warning names."""
    if not isinstance(spec := manifest.get("spec", {}), dict):
        raise UsageError(f"{where}: spec is no map; give a file that kubectl apply takes")
    for given, known in ((manifest, _TOP_KEYS), *_maps(kind, spec)):
        if isinstance(given, dict) and (unknown := [key for key in given if key not in known]):
            raise UsageError(
                f"{where}: {kind.kind} has no key {unknown[0][:80]} there; correct its spelling "
                f"or its indent, or use one of {', '.join(known)}"
            )
    if kind in TREE_KINDS:
        return []
    refuse_mistakes(where, manifest["metadata"], ("namespace",))
    unread = []
    for section in ("min", "max", "hard"):
        keys = spec[section] if isinstance(spec.get(section), dict) else ()
        names = [name for key in keys if not key_of(name := _SCOPE.sub("", key))]
        if "uid" not in manifest["metadata"]:  # A cluster may well have such a resource.
            refuse_misspelt_resources(where, dict.fromkeys(names))
        unread += names if section == "hard" else []
    return unread


def _maps(kind: QuotaKind, spec: Json) -> Iterator[tuple[object, tuple[str, ...]]]:
    """The spec and the maps within it, each with the keys that it may have."""
    yield spec, _SPEC_KEYS.get(kind, ("min", "max"))
    if isinstance(windows := spec.get("windows"), list):
        yield from ((window, _WINDOW_KEYS) for window in windows)
    if isinstance(resources := spec.get("resources"), dict):
        yield resources, ("gpu", "cpu", "memory")
        yield from ((each, _RESOURCE_KEYS) for each in resources.values())
