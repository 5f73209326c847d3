"""nvidia-gpu-scheduler's discovery, lists and watches, of releases 0.1 and 0.2."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.api.probes import always
from consumers.compat.crds import API_VERSION
from consumers.compat.resources import GpuNodes, GpuPods, Json, Resource
from consumers.state.view import View
from consumers.watch.hub import Hub
from consumers.watch.ready import LongList, once_ready
from consumers.watch.stream import Kind, WatchFormat
from consumers.watch.table import SourceOf
from pipeline.events import encode
from pipeline.kube.times import timestamp

FIRST = "/apis/metrics.nvidia.com/v1alpha1"
SECOND = "/apis/nvidia-gpu-scheduler/v1"

_Shape = Callable[[Resource], Json]


class _Synced(WatchFormat):
    """Objects are only ever SYNCED or DELETED, and there is no keep-alive."""

    def __init__(self, field: str, shape: _Shape, deleted_body: _Shape) -> None:
        self._field = field.encode()
        self._shape = shape
        self._remains = deleted_body

    def body(self, item: Resource) -> bytes:
        return encode(self._shape(item))

    def deleted_body(self, item: Resource) -> bytes:
        return encode(self._remains(item))

    def line(self, kind: Kind, body: bytes) -> bytes:
        word = b"DELETED" if kind == "DELETED" else b"SYNCED"
        return b'{"Type":"%b","%b":%b}\n' % (word, self._field, body)

    def bookmark(self, items: int) -> bytes:
        return b""

    def farewell(self, reason: str, message: str) -> bytes:
        return encode({"Type": "ERROR", "Reason": reason, "Message": message}) + b"\n"


def model_reads(view: View, hub: Hub, namespace: str) -> list[web.RouteDef]:
    """`namespace` is where the objects of release 0.2 are said to be."""

    def manifest(item: Resource) -> Json:
        return item.manifest(namespace, timestamp())

    def name_only(item: Resource) -> Json:
        return {"metadata": {"name": item.name, "namespace": namespace}}

    def custom(kind: str, source: SourceOf[Resource]) -> Handler:
        listing = _listing(source, manifest, f"{kind}List", API_VERSION)
        return hub.handler(once_ready(view, listing), source, _Synced(kind, manifest, name_only))

    listed = once_ready(view, _listing(GpuPods, _pod_resource))
    pods = listed, GpuPods, _Synced("Object", _pod_resource, _pod_name)
    watchable = ["list", "watch"]
    return [
        _discovery(FIRST, podresources=("PodResource", watchable), gpuinfos=("GpuInfo", ["list"])),
        web.get(f"{FIRST}/podresources", hub.handler(*pods)),
        web.get(f"{FIRST}/gpuinfos", once_ready(view, _listing(GpuNodes, _gpu_info))),
        _discovery(SECOND, gpupods=("GpuPod", watchable), gpunodes=("GpuNode", watchable)),
        web.get(f"{SECOND}/gpupods", custom("GpuPod", GpuPods)),
        web.get(f"{SECOND}/gpunodes", custom("GpuNode", GpuNodes)),
    ]


def model_probes() -> list[web.RouteDef]:
    """`/health`, which in release 0.1 took a node's heartbeat. Here it changes nothing."""

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    return [web.get("/health", health)]


def _discovery(prefix: str, **resources: tuple[str, list[str]]) -> web.RouteDef:
    listed = [
        {"name": name, "singularName": "", "namespaced": False, "kind": kind, "verbs": verbs}
        for name, (kind, verbs) in resources.items()
    ]
    header = {"kind": "APIResourceList", "apiVersion": "v1"}
    content = header | {"groupVersion": prefix.removeprefix("/apis/"), "resources": listed}
    return web.get(prefix, always(content))


def _listing(
    source: SourceOf[Resource], shape: _Shape, kind: str = "List", version: str = "v1"
) -> Callable[[View], LongList]:
    header = {"kind": kind, "apiVersion": version}
    return lambda view: LongList((shape(item) async for item in source(view).in_slices()), header)


def _pod_name(pod: Resource) -> Json:
    spec = {key: pod.spec[key] for key in ("pod_name", "pod_namespace")}
    return {"kind": "PodResource", "apiVersion": "v1alpha1", "spec": spec}


def _pod_resource(pod: Resource) -> Json:
    spec = {key: value for key, value in pod.spec.items() if key != "node_name"}
    return _pod_name(pod) | {"spec": spec, "status": {"last_changed_time": timestamp()}}


def _gpu_info(node: Resource) -> Json:
    now = timestamp()
    return {
        "kind": "GpuInfo",
        "apiVersion": "v1alpha1",
        "spec": node.spec | {"device_node": node.name, "report_time": now},
        "status": {
            "node_health": node.status["health"],
            "node_last_health_time": now if node.healthy else "UnKnow",
        },
    }
