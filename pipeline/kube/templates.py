"""The pod that a workload would create."""

from typing import Any

from pipeline.events import decode, encode


def pod_of(workload: dict[str, Any]) -> dict[str, Any]:
    """The pod of a Pod, a CronJob or anything with `spec.template`, with the API's defaults.

    Raises KeyError, TypeError or AttributeError for an object of another shape.
    """
    template, metadata = workload, workload["metadata"]
    if workload.get("kind") != "Pod":
        template = workload["spec"].get("jobTemplate", workload)["spec"]["template"]
    # Through JSON, since YAML's anchors can make two containers share one map.
    spec = decode(encode(template["spec"]), dict[str, Any])
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        resources = container.setdefault("resources", {})
        resources["requests"] = resources.get("limits", {}) | resources.get("requests", {})
    own = template.get("metadata", {})
    return {
        "metadata": {key: own[key] for key in ("labels", "annotations") if key in own}
        | {
            "name": metadata.get("name") or metadata.get("generateName") or metadata["name"],
            "namespace": metadata.get("namespace") or "default",
        },
        "spec": spec,
    }
