"""The admission webhook over HTTP. `pipeline.routing` decides."""

import base64
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Raw, Struct

from consumers.extender.over_quota import quota_review
from consumers.extender.workloads import workload_route
from consumers.metrics import Metrics
from consumers.placement.evaluation import Evaluation
from pipeline.events import MalformedError, decode, encode
from pipeline.http import read_body
from pipeline.kube.client import KubeClient
from pipeline.manifests import GPU_PREFIXES, MIG_PREFIX, SHARED_SUFFIX
from pipeline.routing import ROUTING_LABEL, Review, RoutingSettings, review
from pipeline.routing.registration import ENABLED_PATH, LEFT_OUT_PATH, WORKLOADS_PATH, registration

PATH = "/admit"

_Judge = Callable[[web.Request, dict[str, Any]], Review]


class _Request(Struct):
    uid: str
    object: Raw


class _Review(Struct):
    request: _Request


class _SlicesOnly:
    """Of what the nodes offer, only that on which a pod's routing turns."""

    def __init__(self, advertised: Container[str]) -> None:
        self._advertised = advertised

    def __contains__(self, name: object) -> bool:
        if str(name).startswith(MIG_PREFIX) or str(name).endswith(SHARED_SUFFIX):
            return name in self._advertised
        return not str(name).startswith(GPU_PREFIXES)


def webhook_configuration(
    client_config: dict[str, Any], settings: RoutingSettings | None = None
) -> dict[str, Any]:
    """The MutatingWebhookConfiguration, given how the API server reaches `PATH`."""
    return registration(client_config, settings or RoutingSettings())


def admission_routes(
    settings: RoutingSettings,
    metrics: Metrics,
    advertised: Container[str] | None = None,
    client: KubeClient | None = None,
    evaluation: Evaluation | None = None,
    known: Callable[[web.Request], bool] = lambda _: False,
) -> list[web.RouteDef]:
    """A review does not show the namespace's labels, so the path stands for them.

    Anyone may call, naming any namespace. So only a `known` caller gets the warnings that tell of
    quotas, namespaces or nodes.
    """
    slices = None if advertised is None else _SlicesOnly(advertised)

    def judge(http: web.Request, manifest: dict[str, Any], **labels: Any) -> Review:
        if known(http):
            return quota_review(manifest, settings, evaluation, advertised=advertised, **labels)
        return review(manifest, settings, advertised=slices, **labels)

    def left_out(http: web.Request, manifest: dict[str, Any]) -> Review:
        found = judge(http, manifest)
        if found.outcome in ("routed", "denied"):
            return judge(http, manifest, namespace_labels={ROUTING_LABEL: "ignore"})
        return found

    enabled = partial(judge, namespace_labels={ROUTING_LABEL: "enabled"})
    judges: dict[str, _Judge] = {"": judge, ENABLED_PATH: enabled, LEFT_OUT_PATH: left_out}
    workloads = workload_route(PATH + WORKLOADS_PATH, judge, metrics, client, known)
    return [*(_route(PATH + path, each, metrics) for path, each in judges.items()), workloads]


def _route(path: str, judge: _Judge, metrics: Metrics) -> web.RouteDef:
    async def handle(http: web.Request) -> web.Response:
        try:
            request = decode(await read_body(http), _Review, deep=False).request
            found = judge(http, decode(request.object, dict[str, Any]))
        except MalformedError as error:
            metrics.malformed_calls.labels("admit").inc()
            return web.json_response({"error": f"not a pod's AdmissionReview: {error}"}, status=400)
        metrics.admissions.labels("rejected" if found.outcome == "denied" else "allowed").inc()
        reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        body = encode(reply | {"response": {"uid": request.uid} | _response(found)})
        return web.Response(body=body, content_type="application/json")

    return web.post(path, handle)


def _response(found: Review) -> dict[str, Any]:
    if found.outcome == "denied":
        return {"allowed": False, "status": {"code": 400, "message": found.reason}}
    if found.outcome == "untouched":
        return {"allowed": True}
    return {
        "allowed": True,
        "patchType": "JSONPatch",
        "patch": base64.b64encode(encode(found.patch)).decode(),
        "warnings": found.warnings,
    }
