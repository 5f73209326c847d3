"""The CustomResourceDefinition of our `Team`, and the peers' for clusters that lack them."""

from typing import Any

from pipeline.gangs import GroupKind
from pipeline.kube.definitions import resource_definition
from pipeline.pod_groups import POD_GROUP_VERSIONS
from pipeline.quotas import KAI_QUEUE, NOS_COMPOSITE, NOS_QUOTA, PLUGINS_QUOTA, TEAM, QuotaKind
from pipeline.teams import MOST_KEYS, MOST_NAMESPACES, MOST_WINDOWS, VALID

GROUP = "resources.scheduler.caden2016.github.io"
"""That of nvidia-gpu-scheduler's GpuNode and GpuPod."""
API_VERSION = f"{GROUP}/v1"
_POD_GROUPS: tuple[GroupKind, ...] = ("scheduling.x-k8s.io", "scheduling.volcano.sh")

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DURATION = r"^(0|([0-9]{1,9}(\.[0-9]{1,9})?(ms|s|m|h|d)){1,4})$"

_Json = dict[str, Any]


def definitions() -> list[dict[str, Any]]:
    """GpuNode and GpuPod. No two parts are one object, so YAML needs no anchors."""
    return [_gpu_node(), _gpu_pod()]


def pod_group_definitions() -> list[dict[str, Any]]:
    """They check the fields that gpubus reads, and keep all others."""
    count = {"type": "integer", "minimum": 0, "format": "int32"}
    read = {"minMember": count, "minTaskMember": _map(count), "scheduleTimeoutSeconds": count}

    def definition(group: GroupKind) -> _Json:
        # Grove refuses a definition of Volcano's that does not name this field.
        named = {"subGroupPolicy": _list(_open(), "Kept as it is written.")}
        spec = _open(**read, **(named if group == "scheduling.volcano.sh" else {}))
        version, schema = f"{group}/{POD_GROUP_VERSIONS[group]}", _object(spec=spec, status=_open())
        return _definition(version, "PodGroup", schema, {"singular": "podgroup"})

    return [definition(group) for group in _POD_GROUPS]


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
        _team(),
        _kai_queue(),
    ]


def _team() -> _Json:
    """What depends on other objects, or on the cluster's cards, is left to the status."""

    def cards(description: str) -> _Json:
        return _map(_number(), description) | {"maxProperties": MOST_KEYS}

    window = _object(
        **{"from": _time("When it opens, such as 2027-03-04T08:00:00Z.")},
        until=_time("When it closes."),
        guarantee=cards("These replace the guarantee's amounts of the same keys."),
    )
    order = {"rule": "self.until > self.from", "message": "write an until that is later than from"}
    window |= {"required": ["from", "until", "guarantee"], "x-kubernetes-validations": [order]}
    namespace = _text() | {"pattern": f"^{_LABEL}$", "maxLength": 63}
    # A plain 0 is an integer in YAML, and any other needs its unit.
    unit = {"rule": "type(self) == string || self == 0", "message": "add a unit, as in 90s or 30m"}
    runtime = {
        "description": "Younger jobs are no victims, such as 30m. Children inherit it.",
        "x-kubernetes-int-or-string": True,
        "pattern": _DURATION,
        "x-kubernetes-validations": [unit],
    }
    spec = _object(
        parent=_text("The name of the Team that it is part of.")
        | {"pattern": rf"^({_LABEL}(\.{_LABEL})*)?$", "maxLength": 253},
        namespaces=_list(namespace, "Those whose pods are its own.")
        | {"maxItems": MOST_NAMESPACES},
        guarantee=cards('Cards by model, such as H100: 2.5. "*" is so many more of any model.'),
        limit=cards('The most cards by model. "*" bounds all together. There is none by default.'),
        weight=_number("Its part of the surplus. The default is 1."),
        minRuntime=runtime,
        windows=_list(window, "Spans with another guarantee.") | {"maxItems": MOST_WINDOWS},
    )

    def figures(description: str) -> _Json:
        return _map({"type": "number"}, description)

    condition = _object(
        **{name: _text() for name in ("type", "status", "reason", "message")},
        lastTransitionTime=_time("When the status last changed."),
        observedGeneration={"type": "integer"},
    )
    status = _object(
        usedCards={"type": "number", "description": "Booked by it and by the teams below it."},
        used=figures("The same by card model."),
        guarantee=figures("As it holds now, with open windows and the children's sum."),
        limit=figures("As it holds now."),
        conditions=_list(condition, f"{VALID} is False while something is wrong, and says what."),
    )
    columns = [
        _column("PARENT", ".spec.parent"),
        _column("GUARANTEE", ".status.guarantee"),
        _column("LIMIT", ".status.limit"),
        _column("USED", ".status.usedCards") | {"type": "number"},
        _column("NAMESPACES", ".spec.namespaces") | {"priority": 1},
    ]
    return _tree(TEAM, _object(spec=spec, status=status), columns)


def _kai_queue() -> _Json:
    """It checks the types of the fields that gpubus reads, and keeps all others."""
    gpu = _open(**{name: {"type": "number"} for name in ("quota", "limit", "overQuotaWeight")})
    spec = _open(
        parentQueue=_text(),
        resources=_open(gpu=gpu),
        priority={"type": "integer"},
        preemptMinRuntime=_text(),
        reclaimMinRuntime=_text(),
    )
    columns = [
        _column("PARENT", ".spec.parentQueue"),
        _column("QUOTA", ".spec.resources.gpu.quota") | {"type": "number"},
        _column("LIMIT", ".spec.resources.gpu.limit") | {"type": "number"},
    ]
    return _tree(KAI_QUEUE, _object(spec=spec, status=_open()), columns)


def _tree(kind: QuotaKind, schema: _Json, columns: list[_Json]) -> _Json:
    valid = f'.status.conditions[?(@.type=="{VALID}")]'
    columns = [
        *columns,
        _column("VALID", f"{valid}.status"),
        _column("AGE", ".metadata.creationTimestamp") | {"type": "date"},
        _column("PROBLEMS", f"{valid}.message") | {"priority": 1},
    ]
    found = _definition(*kind, schema, {}, additionalPrinterColumns=columns)
    found["spec"]["scope"] = "Cluster"
    return found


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
    version = {"subresources": {"status": {}}, "schema": {"openAPIV3Schema": schema}}
    return resource_definition(api_version, kind, "Namespaced", version | more, **names)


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


def _open(**properties: _Json) -> _Json:
    """An object that keeps its other fields too."""
    checked = _object(**properties) if properties else {"type": "object"}
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True} | checked


def _number(description: str = "") -> _Json:
    return _text(description) | {"type": "number", "minimum": 0, "maximum": 10**6}


def _map(values: _Json, description: str = "") -> _Json:
    return _text(description) | {"type": "object", "additionalProperties": values}


def _list(items: _Json, description: str) -> _Json:
    return {"type": "array", "items": items, "description": description}


def _text(description: str = "") -> _Json:
    return {"type": "string", "description": description} if description else {"type": "string"}


def _time(description: str) -> _Json:
    return _text(description) | {"format": "date-time"}
