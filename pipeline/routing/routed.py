"""Edits a pod that is gpubus's, so that all that it asks is honoured, refused or warned of."""

from collections.abc import Container, Iterator, Mapping

from pipeline.consent import consent_warnings
from pipeline.kube.objects import Pod
from pipeline.manifests import (
    GPU_PREFIXES,
    HAMI_MEMORY,
    HAMI_MODE,
    HAMI_PRIORITY,
    SHARED_SUFFIX,
    gpu_resources,
    has_kai_share,
    kai_share,
    names_device,
    read_request,
    unread_annotations,
    usual_name,
)
from pipeline.quantity import is_zero, parse_quantity
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME, Ask, RequestError, container_spans
from pipeline.routing.kin import PLAIN_SCHEDULERS, Kin
from pipeline.routing.manifest import Json, checked, containers, inside, metadata_patch
from pipeline.routing.markers import IGNORED_ANNOTATION, pod_warnings
from pipeline.routing.resources import BOOKED_RESOURCES
from pipeline.routing.settings import SHARE_TAINT, RoutingSettings
from pipeline.routing.variables import check_variables

_GROUPS = ("nvidia.com/", "aliyun.com/")
_KINDS = ("limits", "requests")
_BOOKED = frozenset(BOOKED_RESOURCES)
_MOST_NOTED = 2000
_COUNT_ADDED = "gpubus.io/count-added"
"""The containers with an instance or a slice whose `nvidia.com/gpu` the webhook wrote."""


def route(
    manifest: Json, settings: RoutingSettings, advertised: Container[str] | None, kin: Kin
) -> list[str]:
    """Edits the manifest, and returns the warnings. Raises RequestError."""
    spec = manifest["spec"]
    warnings: list[str] = []
    for container in containers(manifest):
        warnings += _rename(container, settings)
    warnings += _write_kai_share(manifest)
    pod = checked(manifest)
    request = read_request(pod, settings.gpushare_unit)
    asks = {ask.container: ask for ask in request.asks} if request else {}
    if pod.spec.node_name:
        raise RequestError(
            "spec.nodeName skips the scheduler, so no GPU would be booked; use nodeSelector: "
            f"{{kubernetes.io/hostname: {pod.spec.node_name}}}"
        )
    for container in containers(manifest):
        ask = asks.get(container.get("name", ""))
        warnings += check_variables(container, has_gpu=ask is not None)
        # Without the slot resource the kubelet would not call the device plugin.
        if ask and not ask.counted:
            _set(container, GPU_RESOURCE, str(ask.count))
    warnings += _counts_beside_devices(manifest, pod, asks)
    warnings += _other_resources(pod, advertised)
    warnings += consent_warnings(pod.annotations)
    warnings += take_over(manifest, pod, kin)
    if all(each.get("key") != SHARE_TAINT for each in spec.get("tolerations") or ()):
        toleration = {"key": SHARE_TAINT, "operator": "Exists"}
        spec["tolerations"] = [*(spec.get("tolerations") or ()), toleration]
    return list(dict.fromkeys(warnings))


def take_over(manifest: Json, pod: Pod, kin: Kin) -> list[str]:
    """Names our scheduler, and returns the warnings of what that costs the pod."""
    spec = manifest["spec"]
    ignored = [f"{key} has no effect under gpubus" for key in unread_annotations(pod)]
    warnings = list(dict.fromkeys((*ignored, *pod_warnings(pod, spec), *kin.warnings(pod, spec))))
    noted = "\n".join(warnings)[:_MOST_NOTED]
    metadata_patch(manifest, annotations={IGNORED_ANNOTATION: noted or None})
    if (chosen := pod.spec.scheduler_name) not in PLAIN_SCHEDULERS:
        warnings.append(
            f"schedulerName {chosen} was replaced by {SCHEDULER_NAME}, which books the GPUs; "
            "--leave-scheduler leaves it its whole-card pods"
        )
    spec["schedulerName"] = SCHEDULER_NAME
    return warnings


def _number(amount: str | float) -> object:
    try:
        return parse_quantity(amount).value
    except ValueError:  # The request is refused for that, once it is read.
        return amount


def _set(container: Json, resource: str, amount: str | float) -> None:
    for kind in _KINDS:
        inside(container, "resources", kind)[resource] = amount


def _rename(container: Json, settings: RoutingSettings) -> Iterator[str]:
    """Give each resource its usual name, or kube-scheduler would look for a node with the other."""
    for kind in _KINDS:
        given = container.get("resources", {}).get(kind) or {}
        for written in list(given):
            name = settings.resource_map.get(written) or usual_name(written)
            if name == HAMI_PRIORITY:
                del given[written]
                yield f"{written} was removed: shares of a card have no priority under gpubus"
            elif name != written and not is_zero(amount := given.pop(written)):
                if _number(given.get(name, 0)) not in (0, _number(amount)):
                    raise RequestError(
                        f"container {container.get('name')}: {written} and {name} mean the same "
                        "and differ; keep one"
                    )
                if (name == GPU_RESOURCE or names_device(name)) and _number(given.get(name, 0)):
                    yield (
                        f"container {container.get('name')}: {written} and {name} mean the same, "
                        f"so it gets {amount} and not their sum; keep one"
                    )
                given[name] = amount
                if written.endswith(SHARED_SUFFIX):
                    yield (
                        f"{written} is booked as {name}, with no time-slicing; to share a card, "
                        f"give a size with {HAMI_MEMORY}"
                    )


def _write_kai_share(manifest: Json) -> Iterator[str]:
    """Annotations can be edited after the booking, so the share becomes resources."""
    pod = checked(manifest)
    if not has_kai_share(pod):
        return
    limits = {
        container.name: asked
        for container, _ in container_spans(pod)
        if (asked := {k: _number(v) for k, v in gpu_resources(container).items() if not is_zero(v)})
    }
    try:
        name, resources = kai_share(pod) or ("", {})
    except RequestError:
        if not limits:
            raise
        name, resources = "", {}
    if not limits:
        for container in containers(manifest):
            for resource, amount in resources.items() if container.get("name") == name else ():
                _set(container, resource, amount)
    elif limits != {name: {key: _number(amount) for key, amount in resources.items()}}:
        yield "gpu-fraction and gpu-memory have no effect, since the pod's limits ask for GPUs"


def _counts_beside_devices(manifest: Json, pod: Pod, asks: Mapping[str, Ask]) -> Iterator[str]:
    """Warns the author of a count that may have meant whole cards as well.

    The webhook can see its own edit again, so it notes on the pod which counts are its own.
    """
    noted, added = pod.annotations.get(_COUNT_ADDED, "").split(","), []
    for container, _ in container_spans(pod):
        given = gpu_resources(container)
        device = next((k for k, v in given.items() if names_device(k) and not is_zero(v)), None)
        if device is None:
            continue
        ask = asks[container.name]
        if not ask.counted or (container.name in noted and ask.count == _number(given[device])):
            added.append(container.name)
        else:
            yield (
                f"container {container.name} gets {ask.count} of {device} and no whole card, since "
                f"{GPU_RESOURCE} only counts them; ask for whole cards in another container"
            )
    if added:
        inside(manifest, "metadata", "annotations")[_COUNT_ADDED] = ",".join(added)


def _other_resources(pod: Pod, advertised: Container[str] | None) -> Iterator[str]:
    """kube-scheduler counts every resource that gpubus does not book against the nodes."""
    for container, _ in container_spans(pod):
        given = (container.resources.requests or {}) | (container.resources.limits or {})
        for name, amount in given.items():
            if name in _BOOKED or not name.startswith(_GROUPS) or is_zero(amount):
                continue
            if name.startswith(GPU_PREFIXES):
                raise RequestError(
                    f"container {container.name}: gpubus knows no {name}; ask for that size with "
                    f"{HAMI_MEMORY}, and for a MIG instance annotate the pod {HAMI_MODE}: mig"
                )
            if advertised is not None and name not in advertised:
                yield (
                    f"no node offers {name}, so the pod will wait; if it is one of HAMi's "
                    "resources under another name, gpubus needs --map-resource"
                )
