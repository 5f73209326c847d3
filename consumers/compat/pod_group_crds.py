"""Definitions of the peers' PodGroups, for clusters that have neither of their schedulers."""

from typing import Any

from pipeline.gangs import POD_GROUP_VERSIONS, GroupKind

_OFFERED: tuple[GroupKind, ...] = ("scheduling.x-k8s.io", "scheduling.volcano.sh")


def pod_group_definitions() -> list[dict[str, Any]]:
    """They check the fields that gpubus reads, and keep all others."""
    count = {"type": "integer", "minimum": 0, "format": "int32"}
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    read = {
        "minMember": count,
        "minTaskMember": {"type": "object", "additionalProperties": count},
        "scheduleTimeoutSeconds": count,
    }
    parts = {"spec": anything | {"properties": read}, "status": anything}
    return [
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"podgroups.{kind}"},
            "spec": {
                "group": kind,
                "scope": "Namespaced",
                "names": {"kind": "PodGroup", "plural": "podgroups", "singular": "podgroup"},
                "versions": [
                    {
                        "name": POD_GROUP_VERSIONS[kind],
                        "served": True,
                        "storage": True,
                        "subresources": {"status": {}},
                        "schema": {"openAPIV3Schema": {"type": "object", "properties": parts}},
                    }
                ],
            },
        }
        for kind in _OFFERED
    ]
