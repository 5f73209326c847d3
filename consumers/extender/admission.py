"""The admission webhook over HTTP. `pipeline.routing` decides."""

import asyncio
import base64
import contextlib
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Raw, Struct, ValidationError, convert, field
from msgspec.structs import replace

from consumers.explain.quotas import beyond_max
from consumers.extender.claims import ClaimReader
from consumers.extender.owners import Owners
from consumers.extender.workloads import creator_patch, pod_group_warnings, workload_warnings
from consumers.metrics import Metrics
from consumers.placement.evaluation import Evaluation
from consumers.state.pods import summarize
from consumers.state.teams import Forest
from pipeline.events import MalformedError, decode, encode
from pipeline.http import json_reply, read_body
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import QUEUE_GATE, Named, Pod
from pipeline.kube.watch import namespace_labels
from pipeline.manifests import (
    GPU_PREFIXES,
    MIG_PREFIX,
    NOT_YOURS,
    SHARED_SUFFIX,
    GpushareUnit,
)
from pipeline.quotas import KAI_QUEUE
from pipeline.request import SCHEDULER_NAME
from pipeline.routing import ROUTING_LABEL, Review, RoutingSettings, review
from pipeline.routing.claimed import Claimed, has_marker, marked, refusal, routed_or_told
from pipeline.routing.kin import Kin, may_follow
from pipeline.routing.manifest import checked, metadata_patch
from pipeline.routing.people import SharedAccounts, inherited, person_of
from pipeline.routing.registration import ENABLED_PATH, LEFT_OUT_PATH, WORKLOADS_PATH, registration
from pipeline.teams import QUEUE_LABEL, USER_ANNOTATION

PATH = "/admit"
_FOLLOW_S = 1.5
"""To find a member's gang, within the 2 s in which a left-out pod has to get its affinity."""
_ENABLED = {ROUTING_LABEL: "enabled"}

_Json = dict[str, Any]


class _User(Struct):
    username: str = ""


class _Request(Struct, rename="camel"):
    uid: str
    object: Raw
    old_object: Named | None = None
    user_info: _User = field(default_factory=_User)
    dry_run: bool = False


_Answer = Callable[[web.Request, _Json, _Request], Awaitable[_Json]]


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
    shared: SharedAccounts,
    gang_is_ours: Callable[[Pod], bool] = lambda _: False,
    claims: ClaimReader | None = None,
) -> list[web.RouteDef]:
    """A review does not show the namespace's labels, so the path stands for them.

    Anyone may call, naming any namespace. So only a `known` caller gets the warnings that tell of
    quotas, namespaces or nodes. `gates` says whether a routed pod has to wait behind our gate.
    """
    unit, slices, owners = settings.gpushare_unit, _SlicesOnly(advertised), Owners(client)

    def judge(
        http: web.Request, manifest: _Json, labels: Mapping[str, str] | None, kin: Kin | None = None
    ) -> Review:
        shown = advertised if known(http) else slices
        return review(manifest, settings, namespace_labels=labels, advertised=shown, kin=kin)

    def warned(http: web.Request, found: Review) -> Review:
        return _with_quota_warnings(found, unit, evaluation) if known(http) else found

    async def left_out(http: web.Request, manifest: _Json, pod: Pod) -> tuple[Review, Kin]:
        """Such a pod comes to our scheduler after all if its gang does."""
        found = judge(http, manifest, None)
        if found.outcome in ("routed", "denied"):
            found = judge(http, manifest, {ROUTING_LABEL: "ignore"})
        if pod.spec.scheduler_name == SCHEDULER_NAME:
            return found, await owners.kin(manifest)
        # A GPU pod that needs no edit has a node already, or is kept off the share nodes.
        if may_follow(pod) and (found.patch or found.outcome == "untouched"):
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_FOLLOW_S):
                    kin = (await owners.kin(manifest))._replace(routed=gang_is_ours(pod))
                    # Most gangs have no GPUs, and cost no look at their namespace.
                    if judge(http, manifest, _ENABLED, kin).follows:
                        labels = await namespace_labels(client, pod.metadata.namespace)
                        if (along := judge(http, manifest, labels, kin)).follows:
                            return along, kin
        return found, Kin()

    async def routed(http: web.Request, manifest: _Json) -> Review | None:
        """For the entries that fail open, whose paths show no namespace."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_FOLLOW_S):
                labels = await namespace_labels(client, checked(manifest).metadata.namespace)
                found = judge(http, manifest, labels, await owners.kin(manifest))
                return found if found.outcome == "routed" else None
        return None

    async def escaping(http: web.Request, manifest: _Json, claimed: Claimed) -> str:
        """The refusal of a pod that gpubus would take, and whose claims would pass a limit."""
        if not (claimed.obstacle and claims and claims.limited(given := checked(manifest))):
            return ""
        asking = marked(manifest, claimed) if claimed.alone else manifest
        taken = given.spec.scheduler_name == SCHEDULER_NAME or await routed(http, asking)
        return refusal(claimed) if taken else ""

    async def claim(http: web.Request, manifest: _Json) -> _Json:
        user = await claims.user_of(manifest) if claims else None
        reason = await escaping(http, *user) if user else ""
        return _response(Review(outcome="denied" if reason else "untouched", pod={}, reason=reason))

    async def pod(path: str, http: web.Request, manifest: _Json, request: _Request) -> _Json:
        given = checked(manifest)
        claimed = Claimed()
        if claims and given.spec.resource_claims:
            claimed = await claims.claimed(given)
        if reason := await escaping(http, manifest, claimed):
            found, kin = Review(outcome="denied", pod=manifest, reason=reason), Kin()
        elif not claimed.cards and has_marker(given):
            found, kin = Review(outcome="denied", pod=manifest, reason=NOT_YOURS), Kin()
        elif claimed.alone and (queued := await routed(http, marked(manifest, claimed))):
            found, kin = routed_or_told(manifest, queued, claimed), await owners.kin(manifest)
        elif path == LEFT_OUT_PATH:
            found, kin = await left_out(http, manifest, given)
        else:
            kin = await owners.kin(manifest)
            found = judge(http, manifest, _ENABLED if path == ENABLED_PATH else None, kin)
        metrics.admissions.labels("rejected" if found.outcome == "denied" else "allowed").inc()
        found = _with_person(found, request.user_info.username, kin, shared)
        if found.outcome == "routed" and not request.dry_run:
            found = _with_gate(found, gates)
        return _response(warned(http, found))

    async def workload(http: web.Request, manifest: _Json, request: _Request) -> _Json:
        """It denies no workload, and leaves the pods' template alone."""

        def foresee(template: _Json, labels: Mapping[str, str] | None, kin: Kin) -> Review:
            return warned(http, judge(http, template, labels, kin))

        try:
            if manifest["kind"] == "ResourceClaim":
                return await claim(http, manifest)
            if manifest["kind"] == "PodGroup":
                return _allowed((), pod_group_warnings(manifest, settings))
            patch = creator_patch(manifest, request.user_info.username, request.old_object)
            told = await workload_warnings(manifest, foresee, client, known=known(http))
        except (KeyError, TypeError, AttributeError, ValidationError) as error:
            raise MalformedError(str(error)) from error
        return _allowed(patch, told)

    paths = "", ENABLED_PATH, LEFT_OUT_PATH
    return [
        *(_route(path, "pod", partial(pod, path), metrics) for path in paths),
        _route(WORKLOADS_PATH, "workload", workload, metrics),
    ]


def _route(path: str, kind: str, answer: _Answer, metrics: Metrics) -> web.RouteDef:
    async def handle(http: web.Request) -> web.Response:
        try:
            request = decode(await read_body(http), _Review, deep=False).request
            response = await answer(http, decode(request.object, _Json), request)
        except MalformedError as error:
            metrics.malformed_calls.labels("admit").inc()
            return json_reply({"error": f"not a {kind}'s AdmissionReview: {error}"}, 400)
        reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return json_reply(reply | {"response": {"uid": request.uid} | response})

    return web.post(PATH + path, handle)


def _with_person(found: Review, account: str, kin: Kin, shared: SharedAccounts) -> Review:
    """A pod that is left out but names our scheduler gets its person too, since it queues."""
    ours = found.pod["spec"].get("schedulerName") == SCHEDULER_NAME
    if not ours or found.outcome not in ("routed", "left-out"):
        return found
    metadata, ancestors = convert(found.pod, Named).metadata, kin.ancestors
    person = {USER_ANNOTATION: person_of(metadata, account, ancestors, shared) or None}
    edits = metadata_patch(found.pod, annotations=person)
    edits += metadata_patch(found.pod, **inherited(metadata, ancestors))
    return replace(found, patch=(*found.patch, *edits))


def _with_quota_warnings(found: Review, unit: GpushareUnit, evaluation: Evaluation) -> Review:
    """Warns of a pod that its quota could never let run. It is admitted: the quota may grow."""
    if found.outcome != "routed":
        return found
    quota_cost = evaluation.quota_cost
    if not quota_cost.quotas.objects:
        return found
    pod = summarize(manifest := convert(found.pod, Pod), unit)
    evaluation.index.catch_up()  # What a pod costs depends on the cards that there are.
    missing = _missing_queue(quota_cost.quotas.forest, manifest)
    return replace(found, warnings=(*found.warnings, *missing, *beyond_max(quota_cost, pod)))


def _missing_queue(forest: Forest, pod: Pod) -> list[str]:
    name = (pod.metadata.labels or {}).get(QUEUE_LABEL)
    if not name or forest.queue_named(name):
        return []
    if not any(kind == KAI_QUEUE and forest.queue_named(key) for kind, key in forest.accounts):
        return []
    return [f"{QUEUE_LABEL} has no effect, since there is no Queue {name}; see `gpubus quota`"]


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
    if found.outcome == "untouched" and not found.patch:
        return {"allowed": True}
    return _allowed(found.patch, found.warnings)


def _allowed(patch: Sequence[_Json], warnings: Sequence[str]) -> _Json:
    return {
        "allowed": True,
        "patchType": "JSONPatch",
        "patch": base64.b64encode(encode(patch)).decode(),
        "warnings": warnings,
    }
