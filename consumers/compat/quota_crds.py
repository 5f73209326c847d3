"""Definitions of the peers' elastic quotas, for clusters that lack their operators."""

from typing import Any

from pipeline.quotas import NOS_COMPOSITE, NOS_QUOTA, PLUGINS_QUOTA, QuotaKind

_SHORT_NAMES = {NOS_QUOTA: ["eq", "eqs"], NOS_COMPOSITE: ["ceq", "ceqs"]}


def quota_definitions() -> list[dict[str, Any]]:
    return [_definition(kind) for kind in (NOS_QUOTA, NOS_COMPOSITE, PLUGINS_QUOTA)]


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _amounts() -> dict[str, Any]:
    return {"type": "object", "additionalProperties": {"x-kubernetes-int-or-string": True}}


def _definition(kind: QuotaKind) -> dict[str, Any]:
    spec = {"min": _amounts(), "max": _amounts()}
    if kind == NOS_COMPOSITE:
        spec["namespaces"] = {"type": "array", "minItems": 1, "items": {"type": "string"}}
    names: dict[str, Any] = {"kind": kind.kind, "plural": kind.plural}
    if kind in _SHORT_NAMES:
        names["shortNames"] = _SHORT_NAMES[kind]
    version = {
        "name": kind.api_version.partition("/")[2],
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {
            "openAPIV3Schema": _object(spec=_object(**spec), status=_object(used=_amounts()))
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": kind.resource},
        "spec": {"group": kind.group, "scope": "Namespaced", "names": names, "versions": [version]},
    }
