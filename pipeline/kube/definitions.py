"""Makes a CustomResourceDefinition."""

from typing import Any, Literal


def resource_definition(
    api_version: str,
    kind: str,
    scope: Literal["Cluster", "Namespaced"],
    version: dict[str, Any],
    **names: str,
) -> dict[str, Any]:
    """With one version, which is served and stored. `version` has its schema and the like."""
    (group, name), plural = api_version.split("/"), f"{kind.lower()}s"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural} | names,
            "versions": [{"name": name, "served": True, "storage": True} | version],
        },
    }
