"""Warns whoever applies a workload of what the webhook will do to its pods.

A controller creates them later, so its owner would never see their denial or their warnings.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.templates import namespace_labels, pod_of
from pipeline.routing import ROUTING_LABEL, Review

_LOOKUP_S = 1.0


async def workload_warnings(
    workload: dict[str, Any], review: Callable[..., Review], client: KubeClient, *, known: bool
) -> list[str]:
    """`review` takes a pod and the labels of its namespace."""
    judge = partial(review, pod := pod_of(workload))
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
