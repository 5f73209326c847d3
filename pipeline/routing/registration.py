"""The MutatingWebhookConfiguration.

The API server picks out our pods itself, so that only they need a server to be created.
"""

from typing import Any

from pipeline.events import encode
from pipeline.manifests import GPU_PREFIXES, KAI_FRACTION, KAI_MEMORY, KAI_MEMORY_PATTERN
from pipeline.pod_groups import HONOURED_FIELDS
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME
from pipeline.routing.creators import BUILT_IN, NOTE_CHANGES, NOTE_IS_COPIED, rule, workload_rules
from pipeline.routing.kin import OPERATOR_KEYS, PLAIN_SCHEDULERS
from pipeline.routing.markers import GANG_KEYS
from pipeline.routing.settings import (
    HAMI_ROUTING_LABEL,
    ROUTING_LABEL,
    SHARE_TAINT,
    RoutingSettings,
)

SETTINGS_ANNOTATION = "gpubus.io/routing"
"""The RoutingSettings as JSON, for commands that predict what the webhook will do."""
ENABLED_PATH = "/enabled"
LEFT_OUT_PATH = "/left-out"
WORKLOADS_PATH = "/workloads"

_CONTAINERS = "(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([]))"
_ANNOTATIONS = "object.metadata.?annotations.orValue({})"
_LABELS = "object.metadata.?labels.orValue({})"
_SCHEDULER = "object.spec.?schedulerName.orValue('')"
_TEMPLATE = "object.spec.?jobTemplate.orValue(object).spec.template"
_NAMES_US = f"{_SCHEDULER} == '{SCHEDULER_NAME}'"
_HAS_CLAIMS = "size(object.spec.?resourceClaims.orValue([])) > 0"
_GROUP_APIS = (*HONOURED_FIELDS, "scheduling.sigs.k8s.io")
"""Of PodGroups. The last is Koordinator's."""


def registration(client_config: dict[str, Any], settings: RoutingSettings) -> dict[str, Any]:
    made = registration_template(
        client_config,
        takes_all=_json(settings.routing == "all"),
        left_schedulers=_json(settings.leave_schedulers),
        mapped=_json(sorted(settings.resource_map)),
    )
    made["metadata"]["annotations"][SETTINGS_ANNOTATION] = _json(settings)
    if settings.ignored_namespaces:
        ignored = _not_in("kubernetes.io/metadata.name", *settings.ignored_namespaces)
        for hook in made["webhooks"][:2]:
            hook["namespaceSelector"]["matchExpressions"].append(ignored)
    return made


def registration_template(
    client_config: dict[str, Any], *, takes_all: str, left_schedulers: str, mapped: str
) -> dict[str, Any]:
    """The settings come as CEL, so that the chart can put its own templates in their place."""
    is_gpu = " || ".join([*(f"key.startsWith('{p}')" for p in GPU_PREFIXES), f"key in {mapped}"])
    wants_gpu = (
        f"{_asks(is_gpu)} || '{KAI_FRACTION}' in {_ANNOTATIONS} || "
        f"{_ANNOTATIONS}[?'{KAI_MEMORY}'].orValue('').matches('{KAI_MEMORY_PATTERN}')"
    )
    wants_share = _asks(f"({is_gpu}) && key != '{GPU_RESOURCE}'")
    ignored = " || ".join(f"{_label(k)} == 'ignore'" for k in (ROUTING_LABEL, HAMI_ROUTING_LABEL))
    ours = {
        "wants-gpu": wants_gpu,
        # A pod that names our scheduler cannot opt out, or it would be booked unchecked.
        "not-opted-out": f"!({ignored}) || {_NAMES_US}",
        "not-left-to-its-scheduler": f"!({_SCHEDULER} in {left_schedulers}) || {wants_share}",
    }
    opted_in = f"{takes_all} || {_NAMES_US} || {_label(ROUTING_LABEL)} == 'enabled'"
    tolerates = (
        f"object.spec.?tolerations.orValue([]).exists(t, t.?key.orValue('') == '{SHARE_TAINT}')"
    )
    may_follow = (
        f"!({_SCHEDULER} in {['', *PLAIN_SCHEDULERS]}) && !({ignored}) && "
        f"{[*GANG_KEYS, *OPERATOR_KEYS]}.exists(key, key in {_LABELS} || key in {_ANNOTATIONS})"
    )
    asked_anew = "oldObject == null || " + " || ".join(
        f"{part} != {part.replace('object', 'oldObject')}"
        for part in ("object.?spec", _LABELS, _ANNOTATIONS)
    )
    # An operator's kind keeps its pods' templates anywhere, so every one is looked at. Nobody
    # would see the warnings of a PodGroup that a controller makes.
    of_interest = (
        f"!({NOTE_IS_COPIED}) && ({NOTE_CHANGES} || (request.kind.group in {list(BUILT_IN)} ? "
        f"({wants_gpu.replace('object.', f'{_TEMPLATE}.')}) : ({asked_anew}) && "
        "!(request.kind.kind == 'PodGroup' && has(object.metadata.ownerReferences))))"
    )
    enabled = {"key": ROUTING_LABEL, "operator": "In", "values": ["enabled"]}
    # The same four under any settings: Helm could not remove one whose caBundle the server owns.
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        # AKS would otherwise rewrite the selectors, and Helm's next upgrade would conflict.
        "metadata": {"name": "gpubus", "annotations": {"admissions.enforcer/disabled": "true"}},
        "webhooks": [
            _hook("pods", client_config, ours | {"opted-in": opted_in})
            | _namespaces(_not_in(ROUTING_LABEL, "ignore", "enabled")),
            _hook("enabled", _under(client_config, ENABLED_PATH), ours) | _namespaces(enabled),
            # It runs last, and sees the pods that neither of the others has routed. It also
            # routes gang members and claims, which may be of pods that have no GPU.
            _hook(
                "left-out",
                _under(client_config, LEFT_OUT_PATH),
                {
                    "wants-gpu": f"{wants_gpu} || {may_follow} || {_HAS_CLAIMS}",
                    "not-routed": f"!({_NAMES_US} && {tolerates})",
                },
            )
            | {"failurePolicy": "Ignore", "timeoutSeconds": 2},
            # It warns, and notes who created the workload. It refuses only claims of GPUs.
            _hook("workloads", _under(client_config, WORKLOADS_PATH), {"wants-gpu": of_interest})
            | _namespaces(_not_in(ROUTING_LABEL, "ignore"))
            | {
                "rules": [
                    *workload_rules(),
                    *(rule(api, ["podgroups"]) for api in _GROUP_APIS),
                    rule("resource.k8s.io", ["resourceclaims"])
                    | {"apiVersions": ["v1"], "operations": ["CREATE"]},
                ],
                "failurePolicy": "Ignore",
                "reinvocationPolicy": "Never",
                "timeoutSeconds": 2,
            },
        ],
    }


def _asks(wanted: str) -> str:
    return (
        f"{_CONTAINERS}.exists(c, has(c.resources) && has(c.resources.limits) && "
        f"c.resources.limits.exists(key, ({wanted}) && string(c.resources.limits[key]) != '0'))"
    )


def _hook(name: str, client_config: dict[str, Any], conditions: dict[str, str]) -> dict[str, Any]:
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    return {
        "name": f"{name}.gpubus.io",
        "clientConfig": client_config,
        "rules": [pods | {"operations": ["CREATE"]}],
        "matchConditions": [{"name": key, "expression": cel} for key, cel in conditions.items()],
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "timeoutSeconds": 10,
    }


def _label(key: str) -> str:
    return f"{_LABELS}[?'{key}'].orValue('')"


def _namespaces(requirement: dict[str, Any]) -> dict[str, Any]:
    requirements = [requirement, _not_in(HAMI_ROUTING_LABEL, "ignore")]
    return {"namespaceSelector": {"matchExpressions": requirements}}


def _not_in(key: str, *values: str) -> dict[str, Any]:
    return {"key": key, "operator": "NotIn", "values": list(values)}


def _under(client_config: dict[str, Any], path: str) -> dict[str, Any]:
    if service := client_config.get("service"):
        return client_config | {"service": service | {"path": service.get("path", "") + path}}
    return client_config | {"url": client_config["url"] + path}


def _json(value: object) -> str:
    return encode(value).decode()
