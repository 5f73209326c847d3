"""The peers' CustomResourceDefinitions, for clusters that lack them."""

from typing import Any

from pipeline.gangs import POD_GROUP_VERSIONS, GroupKind
from pipeline.quotas import NOS_COMPOSITE, NOS_QUOTA, PLUGINS_QUOTA

GROUP = "resources.scheduler.caden2016.github.io"
"""That of nvidia-gpu-scheduler's GpuNode and GpuPod."""
API_VERSION = f"{GROUP}/v1"
_POD_GROUPS: tuple[GroupKind, ...] = ("scheduling.x-k8s.io", "scheduling.volcano.sh")

_Json = dict[str, Any]


def definitions() -> list[dict[str, Any]]:
    """GpuNode and GpuPod. No two parts are one object, so YAML needs no anchors."""
    return [_gpu_node(), _gpu_pod()]


def pod_group_definitions() -> list[dict[str, Any]]:
    """They check the fields that gpubus reads, and keep all others."""
    count = {"type": "integer", "minimum": 0, "format": "int32"}
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    read = {"minMember": count, "minTaskMember": _map(count), "scheduleTimeoutSeconds": count}
    schema = _object(spec=anything | {"properties": read}, status=anything)
    versions = (f"{group}/{POD_GROUP_VERSIONS[group]}" for group in _POD_GROUPS)
    return [_definition(each, "PodGroup", schema, {"singular": "podgroup"}) for each in versions]


def quota_definitions() -> list[dict[str, Any]]:
    def amounts() -> _Json:
        return _map({"x-kubernetes-int-or-string": True})

    def schema(**more: _Json) -> _Json:
        spec = _object(min=amounts(), max=amounts(), **more)
        return _object(spec=spec, status=_object(used=amounts()))

    namespaces = {"type": "array", "minItems": 1, "items": _text()}
    return [
        _definition(*NOS_QUOTA, schema(), {"shortNames": ["eq", "eqs"]}),
        _definition(*NOS_COMPOSITE, schema(namespaces=namespaces), {"shortNames": ["ceq", "ceqs"]}),
        _definition(*PLUGINS_QUOTA, schema(), {}),
    ]


def _gpu_node() -> _Json:
    spec = _object(
        device_infos=_map(_device(), "The node's cards, by UUID."),
        device_models=_map(_list(_text(), "UUIDs."), "The cards of each model, in lower case."),
        device_busy=_list(_text(), "The UUIDs of the cards of which any part is booked."),
        report_time=_time("When this spec last changed."),
    )
    status = _object(
        node=_text("The node's name."),
        health=_text("True while the node's agent reports, and otherwise False."),
        message=_text("Why the health is as it is."),
        last_health_time=_time("When the health last became True, or stopped being so."),
        last_transition_time=_time("When the health last changed."),
    )
    columns = [
        _column("HEATH", ".status.health"),  # Scripts may match the original spelling.
        _column("LastHealthyTime", ".status.last_health_time"),
        _column("LastTransitionTime", ".status.last_transition_time"),
        _column("MESSAGE", ".status.message"),
        _column("AGE", ".metadata.creationTimestamp") | {"type": "date"},
        _column("BUSY", ".spec.device_busy") | {"priority": 1},
    ]
    return _mirrored("GpuNode", spec | {"required": ["device_busy"]}, status, columns)


def _gpu_pod() -> _Json:
    container = _object(
        container_name=_text(), device_info=_list(_device(), "The container's cards.")
    )
    spec = _object(
        pod_name=_text(),
        pod_namespace=_text(),
        node_name=_text(),
        containers_device=_list(container, "The containers that have cards."),
    )
    status = _object(last_changed_time=_text("When the spec last changed."))
    columns = [
        _column("NAMESPACE", ".spec.pod_namespace"),
        _column("PODNAME", ".spec.pod_name"),
        _column("NODE", ".spec.node_name"),
        _column("UPDATE", ".status.last_changed_time"),
        _column("GPU", ".spec.containers_device[0].device_info[0].device_id") | {"priority": 1},
    ]
    return _mirrored("GpuPod", spec, status, columns)


def _mirrored(kind: str, spec: _Json, status: _Json, columns: list[_Json]) -> _Json:
    schema = _object(
        apiVersion=_text(), kind=_text(), metadata={"type": "object"}, spec=spec, status=status
    )
    names = {"listKind": f"{kind}List", "singular": kind.lower()}
    return _definition(API_VERSION, kind, schema, names, additionalPrinterColumns=columns)


def _definition(api_version: str, kind: str, schema: _Json, names: _Json, **more: object) -> _Json:
    (group, name), plural = api_version.split("/"), f"{kind.lower()}s"
    version = {
        "name": name,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural} | names,
            "versions": [version | more],
        },
    }


def _device() -> _Json:
    return _object(
        device_id=_text("The card's UUID."),
        device_brand=_text(),
        device_model=_text("The name that NVML gives."),
        device_busid=_text("The PCI bus id."),
        device_node=_text(),
    )


def _column(name: str, path: str) -> _Json:
    return {"name": name, "type": "string", "jsonPath": path}


def _object(**properties: _Json) -> _Json:
    return {"type": "object", "properties": properties}


def _map(values: _Json, description: str = "") -> _Json:
    return _text(description) | {"type": "object", "additionalProperties": values}


def _list(items: _Json, description: str) -> _Json:
    return {"type": "array", "items": items, "description": description}


def _text(description: str = "") -> _Json:
    return {"type": "string", "description": description} if description else {"type": "string"}


def _time(description: str) -> _Json:
    return _text(description) | {"format": "date-time"}
