"""Warns whoever applies a workload of what the webhook will do to its pods.

A controller creates them later, so its owner would never see their denial or their warnings.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Raw, Struct

from consumers.metrics import Metrics
from pipeline.events import MalformedError, decode
from pipeline.http import json_reply, read_body
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.templates import namespace_labels, pod_of
from pipeline.routing import ROUTING_LABEL, Review

_LOOKUP_S = 1.0


class _Request(Struct):
    uid: str
    object: Raw


class _Review(Struct):
    request: _Request


def workload_route(
    path: str,
    review: Callable[..., Review],
    metrics: Metrics,
    client: KubeClient | None,
    known: Callable[[web.Request], bool],
) -> web.RouteDef:
    """It never denies, and never edits."""

    async def warnings(http: web.Request, pod: dict[str, Any]) -> list[str]:
        judge = partial(review, http, pod)
        # The registration keeps ignored namespaces away, so only opting in can make a difference.
        plain, enabled = _told(judge()), _told(judge(namespace_labels={ROUTING_LABEL: "enabled"}))
        if plain == enabled:
            return plain
        if client is None or not known(http):  # The reply must not show the namespace's labels.
            return [
                *(f"unless its namespace has opted in: {each}" for each in plain),
                *(f"if its namespace has opted in: {each}" for each in enabled),
            ]
        try:
            async with asyncio.timeout(_LOOKUP_S):
                labels = await namespace_labels(client, pod["metadata"]["namespace"])
        except (ApiError, TimeoutError):
            return []
        return _told(judge(namespace_labels=labels))

    async def handle(http: web.Request) -> web.Response:
        try:
            request = decode(await read_body(http), _Review, deep=False).request
            told = await warnings(http, pod_of(decode(request.object, dict[str, Any])))
        except (MalformedError, KeyError, TypeError, AttributeError) as error:
            metrics.malformed_calls.labels("admit").inc()
            return json_reply({"error": f"not a workload's AdmissionReview: {error}"}, 400)
        reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        response = {"uid": request.uid, "allowed": True, "warnings": told}
        return json_reply(reply | {"response": response})

    return web.post(path, handle)


def _told(found: Review) -> list[str]:
    if found.outcome == "denied":
        return [f"gpubus will reject its pods: {found.reason}"]
    return [f"in its pods, {warning}" for warning in found.warnings]
