"""The webhook's decision about one pod."""

from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple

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
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME, RequestError
from pipeline.routing.kin import PLAIN_SCHEDULERS, Kin, Role, role_of
from pipeline.routing.manifest import REQUIRED, Json, checked, inside, json_patch
from pipeline.routing.markers import system_of
from pipeline.routing.routed import route, take_over
from pipeline.routing.settings import HAMI_ROUTING_LABEL, ROUTING_LABEL, RoutingSettings

Outcome = Literal["untouched", "left-out", "routed", "joined", "denied"]
"""A pod without GPUs has `joined` if it goes to our scheduler with its gang."""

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
    follows: bool = False
    """It goes where other members of its gang go."""


def review(
    manifest: Mapping[str, Any],
    settings: RoutingSettings | None = None,
    *,
    namespace_labels: Mapping[str, str] | None = None,
    advertised: Container[str] | None = None,
    kin: Kin | None = None,
) -> Review:
    """Whether a new pod would be routed, left out or denied, why, and with what edits.

    `advertised` has the resources that any node has allocatable, if that is known.
    Raises MalformedError for a manifest that is no pod's.
    """
    settings, given = settings or RoutingSettings(), dict(manifest)
    pod, kin = checked(given), kin or Kin()
    ignored = pod.metadata.namespace in settings.ignored_namespaces
    rules = _Rules(settings, namespace_labels or {}, ignored, advertised or ())
    role = role_of(pod)
    follows, has_gpu = rules.follows(role, kin), rules.has_gpu(role)
    # A static pod runs whatever we say, and its mirror is how the view hears of it.
    if pod.static or not (has_gpu or (follows and not pod.spec.node_name)):
        return Review(outcome="untouched", pod=given)
    # Through JSON, since YAML's anchors can make two containers share one map.
    edited, reason = decode(encode(given), dict[str, Any]), ""
    if not has_gpu:
        outcome: Outcome = "joined"
        warnings = take_over(edited, pod, kin)
    elif reason := rules.why_left_out(role, follows=follows):
        outcome = "left-out"
        warnings = _leave_out(edited, pod, rules.asked(role), reason, settings, advertised or ())
    else:
        try:
            outcome, warnings = "routed", route(edited, settings, advertised, kin)
        except RequestError as error:
            return Review(outcome="denied", pod=given, reason=str(error), follows=follows)
    return Review(
        outcome=outcome,
        pod=edited,
        reason=reason,
        warnings=tuple(warnings),
        patch=tuple(json_patch(given, edited)),
        follows=follows and not reason,
    )


class _Rules(NamedTuple):
    """Whose the pods of one namespace are."""

    settings: RoutingSettings
    namespace_labels: Mapping[str, str]
    namespace_ignored: bool
    advertised: Container[str]

    def asked(self, role: Role) -> set[str]:
        mapped = self.settings.resource_map
        return {name for name in role.resources if name.startswith(GPU_PREFIXES) or name in mapped}

    def has_gpu(self, role: Role) -> bool:
        return role.kai_share or bool(self.asked(role))

    def follows(self, role: Role, kin: Kin) -> bool:
        """Whether its own scheduler would wait for members of its gang that are ours."""
        # Only that scheduler can give it a resource such as volcano.sh/vgpu-number.
        if role.scheduler in PLAIN_SCHEDULERS or any(map(system_of, role.resources)):
            return False
        ours = (self.has_gpu(each) and not self.why_left_out(each) for each in kin.fellows(role))
        return not self._opted_out(role) and (kin.routed or any(ours))

    def why_left_out(self, role: Role, *, follows: bool = False) -> str:
        """Why the pod is left out, or "". The registration repeats all reasons but the last."""
        if reason := self._opted_out(role):
            return reason
        asked, scheduler = self.asked(role), role.scheduler
        if scheduler in self.settings.leave_schedulers and asked <= {GPU_RESOURCE} and not follows:
            return f"whole-card pods stay with the scheduler {scheduler}"
        labels = role.labels.get(ROUTING_LABEL), self.namespace_labels.get(ROUTING_LABEL)
        if "enabled" in labels or scheduler == SCHEDULER_NAME:
            return ""
        if self.settings.routing == "opt-in" and not follows:
            return f"routing is opt-in; to use gpubus, {_OPT_IN}"
        # Routing would add `nvidia.com/gpu`, which on such a node is another card or none.
        sliced = sorted(n for n in asked if n.startswith(MIG_PREFIX) or n.endswith(SHARED_SUFFIX))
        if sliced and all(name in self.advertised for name in sliced):
            return f"NVIDIA's plugin offers {sliced[0]}; to use gpubus's nodes, {_OPT_IN}"
        return ""

    def _opted_out(self, role: Role) -> str:
        keys = ROUTING_LABEL, HAMI_ROUTING_LABEL
        for key in keys:
            if role.labels.get(key) == "ignore":
                return f"it is labelled {key}=ignore"
        ignored = self.namespace_ignored or "ignore" in map(self.namespace_labels.get, keys)
        return _IGNORED_NAMESPACE if ignored else ""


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
