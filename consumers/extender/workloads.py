"""Notes who creates a workload, and warns them of what the webhook will do to its pods.

A controller creates them later, so its owner would never see their denial or their warnings.
"""

import asyncio
from collections.abc import Callable, Mapping

from msgspec import convert

from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Named
from pipeline.kube.watch import namespace_labels
from pipeline.manifests import GPU_PREFIXES
from pipeline.pod_groups import PodGroupObject
from pipeline.routing import ROUTING_LABEL, Review, RoutingSettings
from pipeline.routing.creators import note_key, write_note
from pipeline.routing.foresight import foresee
from pipeline.routing.kin import Kin
from pipeline.routing.losses import loss_warnings
from pipeline.routing.manifest import Json, metadata_patch
from pipeline.routing.markers import group_warnings

_LOOKUP_S = 1.0

Judge = Callable[[Json, Mapping[str, str] | None, Kin], Review]
"""It takes a pod, the labels of its namespace, and its kin."""


def creator_patch(workload: Json, account: str, old: Named | None) -> list[Json]:
    """The edits that give a new workload its note, or keep an old one's as it was."""
    key = note_key(workload["kind"])
    if old:
        note = (old.metadata.annotations or {}).get(key)
    else:
        note = write_note(account, convert(workload, Named).metadata)
    return metadata_patch(workload, annotations={key: note or None})


def pod_group_warnings(pod_group: Json, settings: RoutingSettings) -> list[str]:
    """Its pods may not exist yet, so whose they will be is not known."""
    group = convert(pod_group, PodGroupObject)
    total = group.fields.get("minResources") or GPU_PREFIXES
    has_gpus = any(name.startswith(GPU_PREFIXES) or name in settings.resource_map for name in total)
    if not has_gpus or group.metadata.namespace in settings.ignored_namespaces:
        return []
    return [f"if gpubus places its pods, {each}" for each in group_warnings(group, None, {})]


async def workload_warnings(
    workload: Json, judge: Judge, client: KubeClient, *, known: bool
) -> list[str]:
    pods = list(foresee(workload))

    def told(labels: Mapping[str, str] | None) -> list[str]:
        reviews = [judge(pod, labels, kin) for pod, kin in pods]
        found = dict.fromkeys(each for review in reviews for each in _told(review))
        return [*found, *loss_warnings(workload, [each.outcome == "routed" for each in reviews])]

    # The registration keeps ignored namespaces away, so only opting in can make a difference.
    plain, enabled = told(None), told({ROUTING_LABEL: "enabled"})
    if plain == enabled:
        return plain
    if not known:  # The reply must not show the namespace's labels to a stranger.
        return [
            *(f"unless its namespace has opted in: {each}" for each in plain),
            *(f"if its namespace has opted in: {each}" for each in enabled),
        ]
    try:
        async with asyncio.timeout(_LOOKUP_S):
            labels = await namespace_labels(client, convert(workload, Named).metadata.namespace)
    except (ApiError, TimeoutError):
        return []
    return told(labels)


def _told(found: Review) -> list[str]:
    if found.outcome == "denied":
        return [f"gpubus will reject its pods: {found.reason}"]
    return [f"in its pods, {warning}" for warning in found.warnings]
