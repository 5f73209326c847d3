"""Notes who creates a workload, and warns them of what the webhook will do to its pods.

A controller creates them later, so its owner would never see their denial or their warnings.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import convert

from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Named
from pipeline.kube.templates import pod_of
from pipeline.kube.watch import namespace_labels
from pipeline.routing import ROUTING_LABEL, Review
from pipeline.routing.creators import OF_OPERATORS, note_key, write_note
from pipeline.routing.manifest import Json, metadata_patch
from pipeline.routing.people import INHERITED_LABELS
from pipeline.routing.routed import KUEUE_LABEL

_LOOKUP_S = 1.0


def creator_patch(workload: Json, account: str, old: Named | None) -> list[Json]:
    """The edits that give a new workload its note, or keep an old one's as it was."""
    key = note_key(workload["kind"])
    if old:
        note = (old.metadata.annotations or {}).get(key)
    else:
        note = write_note(account, convert(workload, Named).metadata)
    return metadata_patch(workload, annotations={key: note or None})


async def workload_warnings(
    workload: dict[str, Any], review: Callable[..., Review], client: KubeClient, *, known: bool
) -> list[str]:
    """`review` takes a pod and the labels of its namespace."""
    if workload.get("apiVersion", "").partition("/")[0] in OF_OPERATORS:
        return []
    judge = partial(review, pod := pod_of(workload))
    own = workload["metadata"].get("labels") or {}
    metadata_patch(pod, labels={k: own[k] for k in (*INHERITED_LABELS, KUEUE_LABEL) if k in own})
    # The registration keeps ignored namespaces away, so only opting in can make a difference.
    plain, enabled = _told(judge(None)), _told(judge({ROUTING_LABEL: "enabled"}))
    if plain == enabled:
        return plain
    if not known:  # The reply must not show the namespace's labels to a stranger.
        return [
            *(f"unless its namespace has opted in: {each}" for each in plain),
            *(f"if its namespace has opted in: {each}" for each in enabled),
        ]
    try:
        async with asyncio.timeout(_LOOKUP_S):
            labels = await namespace_labels(client, pod["metadata"]["namespace"])
    except (ApiError, TimeoutError):
        return []
    return _told(judge(labels))


def _told(found: Review) -> list[str]:
    if found.outcome == "denied":
        return [f"gpubus will reject its pods: {found.reason}"]
    return [f"in its pods, {warning}" for warning in found.warnings]
