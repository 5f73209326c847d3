"""The admission webhook over HTTP. `pipeline.routing` decides."""

import base64
from collections.abc import Awaitable, Callable, Container
from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Raw, Struct, convert, field
from msgspec.structs import replace

from consumers.explain.quotas import beyond_max
from consumers.extender.workloads import workload_warnings
from consumers.metrics import Metrics
from consumers.placement.evaluation import Evaluation
from consumers.state.pods import summarize
from pipeline.events import MalformedError, decode, encode
from pipeline.http import json_reply, read_body
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import QUEUE_GATE, Pod
from pipeline.manifests import GPU_PREFIXES, MIG_PREFIX, SHARED_SUFFIX, GpushareUnit
from pipeline.routing import ROUTING_LABEL, Review, RoutingSettings, review
from pipeline.routing.registration import ENABLED_PATH, LEFT_OUT_PATH, WORKLOADS_PATH, registration

PATH = "/admit"

_Json = dict[str, Any]
_Answer = Callable[[web.Request, _Json, bool], Awaitable[_Json]]


class _Request(Struct):
    uid: str
    object: Raw
    dry_run: bool = field(default=False, name="dryRun")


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
    advertised: Container[str],
    client: KubeClient,
    evaluation: Evaluation,
    known: Callable[[web.Request], bool],
    gates: Callable[[Pod], bool],
) -> list[web.RouteDef]:
    """A review does not show the namespace's labels, so the path stands for them.

    Anyone may call, naming any namespace. So only a `known` caller gets the warnings that tell of
    quotas, namespaces or nodes. `gates` says whether a routed pod has to wait behind our gate.
    """
    unit, slices = settings.gpushare_unit, _SlicesOnly(advertised)

    def judge(http: web.Request, manifest: _Json, labels: dict[str, str] | None) -> Review:
        shown = advertised if known(http) else slices
        found = review(manifest, settings, namespace_labels=labels, advertised=shown)
        return _with_quota_warnings(found, unit, evaluation) if known(http) else found

    async def pod(path: str, http: web.Request, manifest: _Json, dry_run: bool) -> _Json:
        found = judge(http, manifest, {ROUTING_LABEL: "enabled"} if path == ENABLED_PATH else None)
        if path == LEFT_OUT_PATH and found.outcome in ("routed", "denied"):
            found = judge(http, manifest, {ROUTING_LABEL: "ignore"})
        metrics.admissions.labels("rejected" if found.outcome == "denied" else "allowed").inc()
        if found.outcome == "routed" and not dry_run:
            found = _with_gate(found, gates)
        return _response(found)

    async def workload(http: web.Request, manifest: _Json, _: bool) -> _Json:
        """It never denies, and never edits."""
        try:
            told = workload_warnings(manifest, partial(judge, http), client, known=known(http))
            return {"allowed": True, "warnings": await told}
        except (KeyError, TypeError, AttributeError) as error:
            raise MalformedError(str(error)) from error

    paths = "", ENABLED_PATH, LEFT_OUT_PATH
    return [
        *(_route(path, "pod", partial(pod, path), metrics) for path in paths),
        _route(WORKLOADS_PATH, "workload", workload, metrics),
    ]


def _route(path: str, kind: str, answer: _Answer, metrics: Metrics) -> web.RouteDef:
    async def handle(http: web.Request) -> web.Response:
        try:
            request = decode(await read_body(http), _Review, deep=False).request
            response = await answer(http, decode(request.object, _Json), request.dry_run)
        except MalformedError as error:
            metrics.malformed_calls.labels("admit").inc()
            return json_reply({"error": f"not a {kind}'s AdmissionReview: {error}"}, 400)
        reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return json_reply(reply | {"response": {"uid": request.uid} | response})

    return web.post(PATH + path, handle)


def _with_quota_warnings(found: Review, unit: GpushareUnit, evaluation: Evaluation) -> Review:
    """Warns of a pod that its quota could never let run. It is admitted: the quota may grow."""
    if found.outcome != "routed":
        return found
    quota_cost = evaluation.quota_cost
    if not quota_cost.quotas.objects:
        return found
    pod = summarize(convert(found.pod, Pod), unit)
    evaluation.index.catch_up()  # What a pod costs depends on the cards that there are.
    return replace(found, warnings=(*found.warnings, *beyond_max(quota_cost, pod)))


def _with_gate(found: Review, gates: Callable[[Pod], bool]) -> Review:
    """The API server asks again if another webhook has edited the pod, which may have it then."""
    pod = convert(found.pod, Pod)
    if pod.behind_gate or pod.spec.node_name or not gates(pod):
        return found
    wanted = [{"name": name} for name in (*pod.others_gates, QUEUE_GATE)]
    edit = {"op": "add", "path": "/spec/schedulingGates", "value": wanted}
    return replace(found, patch=(*found.patch, edit))


def _response(found: Review) -> _Json:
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
