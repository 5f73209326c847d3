"""The admission webhook: it routes GPU pods to us, and rejects what could only end badly."""

import base64
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from msgspec import Raw, Struct

from consumers.metrics import Metrics
from pipeline.events import MalformedError, decode, encode
from pipeline.http import read_body
from pipeline.kube.objects import Pod
from pipeline.manifests import GPU_PREFIXES, GpushareUnit, read_request
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME, GpuRequest, RequestError

PATH = "/admit"
OPT_OUT_LABEL = "gpubus.io/webhook"

_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_NO_DEVICES = ("none", "void")
_OUR_VARIABLES = (_DEVICES, "CUDA_MPS_", "ALIYUN_COM_GPU_MEM_", "GPUBUS_CONTAINER", "GPUBUS_SHARES")


class _Variable(Struct):
    name: str = ""
    value: str = ""


class _Container(Struct):
    name: str = ""
    env: tuple[_Variable, ...] = ()


class _Spec(Struct, rename="camel"):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()


class _Environments(Struct):
    """The pod once more, for what the watch need not decode."""

    spec: _Spec


class _Request(Struct):
    uid: str
    object: Raw


class _Review(Struct):
    request: _Request


def webhook_configuration(client_config: dict[str, Any]) -> dict[str, Any]:
    """It fails closed, so the API server picks out the GPU pods itself: no other needs us."""
    is_gpu = " || ".join(f"key.startsWith('{prefix}')" for prefix in GPU_PREFIXES)
    containers = "object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])"
    wants_gpu = (
        f"({containers}).exists(c, has(c.resources) && has(c.resources.limits) && "
        f"c.resources.limits.exists(key, ({is_gpu}) && string(c.resources.limits[key]) != '0'))"
    )
    opted_in = {"key": OPT_OUT_LABEL, "operator": "NotIn", "values": ["ignore"]}
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "gpubus"},
        "webhooks": [
            {
                "name": "pods.gpubus.io",
                "clientConfig": client_config,
                "rules": [pods | {"operations": ["CREATE"]}],
                "namespaceSelector": {"matchExpressions": [opted_in]},
                "matchConditions": [{"name": "wants-gpu", "expression": wants_gpu}],
                "failurePolicy": "Fail",
                "reinvocationPolicy": "IfNeeded",
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
                "timeoutSeconds": 10,
            }
        ],
    }


def admission_route(unit: GpushareUnit, metrics: Metrics) -> web.RouteDef:
    async def handle(http: web.Request) -> web.Response:
        try:
            request = decode(await read_body(http), _Review, deep=False).request
            response = {"uid": request.uid} | _review(request.object, unit)
        except MalformedError as error:
            metrics.malformed_calls.labels("admit").inc()
            return web.json_response({"error": f"not a pod's AdmissionReview: {error}"}, status=400)
        metrics.admissions.labels("allowed" if response["allowed"] else "rejected").inc()
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        body = encode(review | {"response": response})
        return web.Response(body=body, content_type="application/json")

    return web.post(PATH, handle)


def _review(manifest: Raw, unit: GpushareUnit) -> dict[str, Any]:
    pod = decode(manifest, Pod)
    # A static pod runs whatever we say, and its mirror is how the view hears of it.
    if pod.static:
        return {"allowed": True}
    try:
        request = read_request(pod, unit)
        if request is None:
            return {"allowed": True}
        _check(pod, request, decode(manifest, _Environments).spec)
    except RequestError as error:
        return {"allowed": False, "status": {"code": 400, "message": str(error)}}
    chosen = pod.spec.scheduler_name
    replaced = chosen not in ("default-scheduler", SCHEDULER_NAME)
    warning = f"schedulerName {chosen} was replaced by {SCHEDULER_NAME}, which books the GPUs"
    return {
        "allowed": True,
        "patchType": "JSONPatch",
        "patch": base64.b64encode(encode(list(_edits(pod, request)))).decode(),
        "warnings": [warning] if replaced else [],
    }


def _check(pod: Pod, request: GpuRequest, spec: _Spec) -> None:
    if pod.spec.node_name:
        raise RequestError(
            "spec.nodeName skips the scheduler, so no GPU would be booked; use nodeSelector: "
            f"{{kubernetes.io/hostname: {pod.spec.node_name}}}"
        )
    asking = {ask.container for ask in request.asks}
    for container in (*spec.init_containers, *spec.containers):
        for variable in container.env:
            hides = variable.name == _DEVICES and variable.value in _NO_DEVICES
            if variable.name.startswith(_OUR_VARIABLES) and (container.name in asking or not hides):
                raise RequestError(
                    f"container {container.name} sets {variable.name}, which would override its "
                    "booked card or limit; remove it, and ask through resources.limits"
                )


def _edits(pod: Pod, request: GpuRequest) -> Iterator[dict[str, Any]]:
    yield {"op": "add", "path": "/spec/schedulerName", "value": SCHEDULER_NAME}
    # Without the slot resource the kubelet would not call the device plugin.
    lacking = {ask.container: str(ask.count) for ask in request.asks if not ask.counted}
    lists = {"initContainers": pod.spec.init_containers, "containers": pod.spec.containers}
    for key, containers in lists.items():
        for position, container in enumerate(containers):
            if container.name in lacking:
                for kind in ("limits", "requests"):
                    value = (getattr(container.resources, kind) or {}) | {
                        GPU_RESOURCE: lacking[container.name]
                    }
                    path = f"/spec/{key}/{position}/resources/{kind}"
                    yield {"op": "add", "path": path, "value": value}
