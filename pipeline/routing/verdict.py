"""The webhook's decision about one pod."""

from collections.abc import Container, Mapping
from typing import Any, Literal

from msgspec import Struct

from pipeline.events import decode, encode
from pipeline.kube.objects import Pod
from pipeline.manifests import (
    GPU_PREFIXES,
    GPUSHARE_MEMORY,
    MIG_PREFIX,
    SHARED_SUFFIX,
    has_kai_share,
)
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME, RequestError, container_spans
from pipeline.routing.manifest import REQUIRED, Json, checked, inside, json_patch
from pipeline.routing.routed import is_zero, route
from pipeline.routing.settings import HAMI_ROUTING_LABEL, ROUTING_LABEL, RoutingSettings

Outcome = Literal["untouched", "left-out", "routed", "denied"]

_IGNORED_NAMESPACE = "its namespace is ignored"
_OPT_IN = f"label it or its namespace {ROUTING_LABEL}=enabled"


class Review(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    pod: dict[str, Any]
    """The manifest as the webhook passes it on."""
    reason: str = ""
    """Why it is left out or denied."""
    warnings: tuple[str, ...] = ()
    """For the pod's owner. Every edit that could surprise has one."""
    patch: tuple[dict[str, Any], ...] = ()
    """The edits, as a JSON patch."""


def review(
    manifest: Mapping[str, Any],
    settings: RoutingSettings | None = None,
    *,
    namespace_labels: Mapping[str, str] | None = None,
    advertised: Container[str] | None = None,
) -> Review:
    """Whether a new pod would be routed, left out or denied, why, and with what edits.

    `advertised` has the resources that any node has allocatable, if that is known.
    Raises MalformedError for a manifest that is no pod's.
    """
    settings, given = settings or RoutingSettings(), dict(manifest)
    pod = checked(given)
    asked = _gpu_names(pod, settings)
    # A static pod runs whatever we say, and its mirror is how the view hears of it.
    if pod.static or not (asked or has_kai_share(pod)):
        return Review(outcome="untouched", pod=given)
    # Through JSON, since YAML's anchors can make two containers share one map.
    edited = decode(encode(given), dict[str, Any])
    if reason := _why_left_out(pod, asked, settings, namespace_labels or {}, advertised or ()):
        outcome: Outcome = "left-out"
        warnings = _leave_out(edited, pod, asked, reason, settings, advertised or ())
    else:
        try:
            outcome, warnings = "routed", route(edited, settings, advertised)
        except RequestError as error:
            return Review(outcome="denied", pod=given, reason=str(error))
    patch = tuple(json_patch(given, edited))
    return Review(outcome=outcome, pod=edited, reason=reason, warnings=(*warnings,), patch=patch)


def _gpu_names(pod: Pod, settings: RoutingSettings) -> set[str]:
    return {
        name
        for container, _ in container_spans(pod)
        for given in (container.resources.requests, container.resources.limits)
        for name, amount in (given or {}).items()
        if (name.startswith(GPU_PREFIXES) or name in settings.resource_map) and not is_zero(amount)
    }


def _why_left_out(
    pod: Pod,
    asked: set[str],
    settings: RoutingSettings,
    namespace_labels: Mapping[str, str],
    advertised: Container[str],
) -> str:
    """Why the pod is left out, or "". The registration repeats all reasons but the last."""
    own, scheduler = pod.metadata.labels or {}, pod.spec.scheduler_name
    for key in (ROUTING_LABEL, HAMI_ROUTING_LABEL):
        if own.get(key) == "ignore":
            return f"it is labelled {key}=ignore"
    if pod.metadata.namespace in settings.ignored_namespaces or "ignore" in (
        namespace_labels.get(ROUTING_LABEL),
        namespace_labels.get(HAMI_ROUTING_LABEL),
    ):
        return _IGNORED_NAMESPACE
    if scheduler in settings.leave_schedulers and asked <= {GPU_RESOURCE}:
        return f"whole-card pods stay with the scheduler {scheduler}"
    labelled = "enabled" in (own.get(ROUTING_LABEL), namespace_labels.get(ROUTING_LABEL))
    if labelled or scheduler == SCHEDULER_NAME:
        return ""
    if settings.routing == "opt-in":
        return f"routing is opt-in; to use gpubus, {_OPT_IN}"
    # Routing would add `nvidia.com/gpu`, which on such a node is another card or none.
    sliced = sorted(n for n in asked if n.startswith(MIG_PREFIX) or n.endswith(SHARED_SUFFIX))
    if sliced and all(name in advertised for name in sliced):
        return f"NVIDIA's plugin offers {sliced[0]}; to use gpubus's nodes, {_OPT_IN}"
    return ""


def _leave_out(
    manifest: Json,
    pod: Pod,
    asked: set[str],
    reason: str,
    settings: RoutingSettings,
    advertised: Container[str],
) -> list[str]:
    """Keep the pod off `share` nodes. Returns the warnings."""
    # An operator's own scheduler, which books through gpushare's routes, places these.
    by_gpushare = reason == _IGNORED_NAMESPACE and asked >= {GPU_RESOURCE, GPUSHARE_MEMORY}
    if pod.spec.node_name or by_gpushare:
        return []
    _require_one_of(manifest, settings.other_nodes())
    if pod.spec.scheduler_name == SCHEDULER_NAME:
        return [f"the pod names the scheduler gpubus, but gets no share node: {reason}"]
    if pod.spec.scheduler_name != "default-scheduler":
        return []
    unserved = sorted(name for name in asked - {GPU_RESOURCE} if name not in advertised)
    if unserved := unserved or (["its share"] if has_kai_share(pod) else []):
        return [f"gpubus leaves the pod out, so will not give it {unserved[0]}: {reason}"]
    return []


def _require_one_of(manifest: Json, choices: list[dict[str, object]]) -> None:
    """Terms are alternatives, so each of the pod's own is repeated with each choice."""
    selector = inside(manifest, "spec", "affinity", "nodeAffinity", REQUIRED)
    terms = []
    for term in selector.get("nodeSelectorTerms") or [None]:
        own = (term or {}).get("matchExpressions") or []
        # An empty term matches no node, and must go on doing so.
        if (term is not None and not any(term.values())) or any(each in own for each in choices):
            terms.append(term)
        else:
            terms += [(term or {}) | {"matchExpressions": [*own, each]} for each in choices]
    selector["nodeSelectorTerms"] = terms
