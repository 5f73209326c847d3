"""What the API server and the webhook would say of a new pod, before any scheduler sees it."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from consumers.explain.plans import DryRun
from consumers.state.volumes import Volumes
from pipeline.kube.objects import KubeStruct, Metadata, Pod, Resources
from pipeline.quantity import parse_quantity
from pipeline.request import container_spans
from pipeline.routing import RoutingSettings, review

_HOST = ("cpu", "memory", "ephemeral-storage")
_NO_ADMISSION = "plan could not try the cluster's admission rules, such as Pod Security"


class _QuotaSpec(KubeStruct):
    hard: Resources = field(default_factory=dict)
    scopes: tuple[str, ...] = ()
    scope_selector: object = None


class _QuotaStatus(KubeStruct):
    used: Resources = field(default_factory=dict)


class ResourceQuota(Struct):
    metadata: Metadata
    spec: _QuotaSpec = field(default_factory=_QuotaSpec)
    status: _QuotaStatus = field(default_factory=_QuotaStatus)


class Admitted(NamedTuple):
    manifest: dict[str, Any]
    """As it would be stored."""
    refused: str | None = None
    left_out: str | None = None
    """Why gpubus would not be the one to place it."""
    warnings: tuple[str, ...] = ()


class Admission:
    """Pods are given in the order of their creation, since each takes from its quotas."""

    def __init__(
        self,
        routing: RoutingSettings,
        namespace_labels: Mapping[str, Mapping[str, str]],
        advertised: Container[str],
        quotas: Iterable[ResourceQuota],
        volumes: Volumes,
    ) -> None:
        self._volumes = volumes
        self._routing, self._labels, self._advertised = routing, namespace_labels, advertised
        self._left: dict[str, dict[tuple[str, str], Fraction]] = {}
        self._scoped: dict[str, list[str]] = {}
        for quota in quotas:
            if quota.spec.scopes or quota.spec.scope_selector:
                self._scoped.setdefault(quota.metadata.namespace, []).append(quota.metadata.name)
                continue
            left = self._left.setdefault(quota.metadata.namespace, {})
            for key, most in quota.spec.hard.items():
                left[quota.metadata.name, key] = _value(most) - _value(
                    quota.status.used.get(key, 0)
                )

    def admit(self, manifest: dict[str, Any], tried: DryRun | None = None) -> Admitted:
        """Raises MalformedError for a manifest that is no pod's."""
        tried, metadata = tried or DryRun(), manifest.get("metadata", {})
        namespace = metadata.get("namespace", "default")
        judge = partial(
            review,
            settings=self._routing,
            namespace_labels=self._labels.get(namespace),
            advertised=self._advertised,
        )
        found = judge(manifest)
        warnings = list(found.warnings)
        if tried.stored:  # It may be another replica's.
            own = {"name": metadata.get("name", ""), "namespace": namespace}
            own["ownerReferences"] = metadata.get("ownerReferences")
            found = judge(tried.stored | {"metadata": tried.stored.get("metadata", {}) | own})
        pod = msgspec.convert(found.pod, Pod)
        if problem := next(_invalid(pod), None):
            return Admitted(manifest, f"the API server would refuse it: {problem}")
        if found.outcome == "denied":
            return Admitted(manifest, f"the webhook would deny it: {found.reason}")
        if problem := tried.refused or self._charge(pod):
            return Admitted(manifest, f"the API server would refuse it: {problem}")
        if found.outcome != "routed":
            return Admitted(found.pod, None, found.reason or "it asks for no GPU")
        unbound = self._volumes.lacks(pod)
        warnings += unjudged(found.pod["spec"], resolved=bool(tried.stored), unbound=unbound)
        if tried.unjudged:
            warnings.append(f"{_NO_ADMISSION}: {tried.unjudged}")
        if scoped := ", ".join(self._scoped.get(namespace, ())):
            warnings.append(
                f"plan does not add pods up under a ResourceQuota with scopes: {scoped}"
            )
        return Admitted(found.pod, warnings=tuple(warnings))

    def _charge(self, pod: Pod) -> str | None:
        if not (left := self._left.get(pod.metadata.namespace)):
            return None
        requests, limits = _peak(pod, "requests"), _peak(pod, "limits")
        for name, text in (pod.spec.overhead or {}).items():
            requests[name] = requests.get(name, 0) + _value(text)
            limits |= {name: limits[name] + _value(text)} if name in limits else {}
        cost: dict[str, Fraction] = {"pods": Fraction(1), "count/pods": Fraction(1)}
        cost |= {f"requests.{name}": amount for name, amount in requests.items()}
        cost |= {name: amount for name, amount in requests.items() if "/" not in name}
        cost |= {f"limits.{name}": limits[name] for name in _HOST if name in limits}
        for (name, key), amount in left.items():
            if key in cost and cost[key] > max(Fraction(0), amount):
                return f"it would exceed {key} of the ResourceQuota {name}"
        for name, key in left:
            left[name, key] -= cost.get(key, 0)
        return None


def unjudged(spec: Mapping[str, Any], *, resolved: bool, unbound: bool) -> Iterator[str]:
    """What a plan cannot weigh. A pod that the API server has `resolved` has its classes in it."""
    found = {
        "volumes, whose claims are missing or not bound": unbound,
        "scheduling gates": spec.get("schedulingGates"),
        "resource claims": spec.get("resourceClaims"),
        "priority class": not resolved and spec.get("priorityClassName"),
        "runtime class": not resolved and spec.get("runtimeClassName"),
    }
    if names := [name for name, there in found.items() if there]:
        yield f"plan could not judge its {' or its '.join(names)}"


def _value(text: str | float) -> Fraction:
    try:
        return parse_quantity(text).value
    except ValueError:  # `_invalid` reports it.
        return Fraction(0)


def _peak(pod: Pod, kind: str) -> dict[str, Fraction]:
    staged: dict[str, dict[int, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
    for container, span in container_spans(pod):
        for name, text in (getattr(container.resources, kind) or {}).items():
            for stage in span.stages:
                staged[name][stage] += _value(text)
    return {name: max(stages.values()) for name, stages in staged.items()}


def _invalid(pod: Pod) -> Iterator[str]:
    if not re.fullmatch("[-a-z0-9.]{0,253}", pod.metadata.name):
        yield "a name may have only lower-case letters, digits, dashes and dots"
    for container, _ in container_spans(pod):
        limits, requests = container.resources.limits or {}, container.resources.requests or {}
        for name, text in (*limits.items(), *requests.items()):
            try:
                amount = parse_quantity(text).value
            except ValueError as error:
                yield f"{name}: {error}; write a number with a suffix such as m, G or Gi"
                continue
            if amount < 0 or ("/" in name and amount.denominator > 1):
                yield f"{name} is {text}; write a {'whole ' * ('/' in name)}number of 0 or more"
            elif "/" not in name and name not in _HOST and not name.startswith("hugepages-"):
                yield f"there is no resource {name}; write cpu, memory or a name with its domain"
        for name, text in requests.items():
            if "/" in name and (name not in limits or _value(text) != _value(limits[name])):
                yield f"{name} needs a limit that equals its request"
            elif name in limits and _value(text) > _value(limits[name]):
                yield f"its request of {name} is above its limit"
