"""Model servers with their Services and pods. The JSON has arena's keys: see docs/cli.md."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct, field

from gpubus.workloads.labelled import Labelled
from gpubus.workloads.pods import Member, MemberSpec, devices, gpus_in, gpus_of, phase_of
from gpubus.workloads.reading import Meta, Reader, seconds_text
from gpubus.workloads.trainers import dig
from pipeline.errors import UsageError
from pipeline.kube.objects import KubeStruct
from pipeline.kube.selectors import LabelSelector

_LABELS = ("servingName", "servingType", "servingVersion")
_TYPES = {
    "Tensorflow": ("tf", "tf-serving", "tensorflow-serving"),
    "Tensorrt": ("trt", "trt-serving", "tensorrt-serving"),
    "Custom": ("custom-serving",),
    "Triton": ("triton-serving",),
    "KFServing": ("kf", "kf-serving"),
    "Seldon": ("seldon-serving",),
    "KServe": (),
    "Distributed": ("distributed-serving",),
    "vLLM": (),
    "SGLang": (),
    "TGI": (),
    "Ollama": (),
}
_ENGINES = {
    "vLLM": re.compile(r"\bvllm\b"),
    "SGLang": re.compile(r"\bsglang\b"),
    "Triton": re.compile(r"\btritonserver\b"),
    "TGI": re.compile(r"\btext-generation-(inference|launcher)\b"),
    "Ollama": re.compile(r"\bollama\b"),
}
"""How a plain workload's image or command shows that it serves a model."""
_RUNNERS = ("deployments.apps", "statefulsets.apps", "leaderworkersets.leaderworkerset.x-k8s.io")
_LWS_LABEL = "leaderworkerset.sigs.k8s.io/name"
_KSERVE_LABEL = "serving.kserve.io/inferenceservice"
_SPELLINGS = {word: name for name, words in _TYPES.items() for word in (name.lower(), *words)}


class Endpoint(KubeStruct):
    name: str = ""
    port: int = 0
    node_port: int = 0


class Instance(KubeStruct, kw_only=True):
    name: str
    status: str
    age: str
    ready_containers: int
    total_containers: int
    restart_count: int
    node_name: str
    node_ip: str = field(name="nodeIP")
    ip: str
    request_gpus: int = field(name="requestGPUs")
    gpus: dict[str, int]
    creation_timestamp: int


class Serving(KubeStruct, kw_only=True):
    uuid: str
    name: str
    namespace: str
    type: str
    version: str
    status: str
    age: str
    desired_instances: int
    available_instances: int
    ip: str
    endpoints: list[Endpoint]
    request_gpus: int = field(name="requestGPUs")
    gpus: dict[str, int]
    creation_timestamp: int
    instances: list[Instance]
    labels: dict[str, str] = field(default_factory=dict)


class _Template(Struct):
    metadata: Meta = field(default_factory=Meta)
    spec: MemberSpec = field(default_factory=MemberSpec)


class _Spec(Struct):
    replicas: int = 1
    selector: LabelSelector | None = None
    template: _Template | None = None


class _Server(Struct):
    """A Deployment, a StatefulSet, a LeaderWorkerSet or an InferenceService."""

    metadata: Meta
    spec: _Spec = field(default_factory=_Spec)
    status: Any = None


class _ServiceSpec(Struct):
    cluster_ip: str = field(default="", name="clusterIP")
    ports: tuple[Endpoint, ...] = ()
    selector: dict[str, str] = field(default_factory=dict)


class _Service(Struct):
    metadata: Meta
    spec: _ServiceSpec = field(default_factory=_ServiceSpec)
    status: Any = None


class _Key(NamedTuple):
    namespace: str
    name: str
    type: str
    version: str


def _key(meta: Meta) -> _Key | None:
    """What arena's labels say, if it has them."""
    if not all(label in meta.labels for label in _LABELS):
        return None
    name, kind, version = (meta.labels.get(label, "") for label in _LABELS)
    return _Key(meta.namespace, name, _SPELLINGS.get(kind.lower(), kind), version)


def _plain_key(server: _Server, fronts: dict[tuple[str, str], _Key]) -> _Key | None:
    """The key of a workload that KServe made, or that runs a known engine on a GPU."""
    meta, template = server.metadata, server.spec.template
    if name := meta.labels.get(_KSERVE_LABEL):
        return fronts.get((meta.namespace, name), _Key(meta.namespace, name, "KServe", ""))
    if template is None or not gpus_of(template.spec):
        return None
    words = " ".join(w for c in template.spec.containers for w in (c.image, *c.command, *c.args))
    engine = next((name for name, sign in _ENGINES.items() if sign.search(words)), None)
    version = meta.labels.get("app.kubernetes.io/version", "")
    return _Key(meta.namespace, meta.name, engine, version) if engine else None


def _services_of(
    runners: Mapping[_Key, Sequence[_Server]], services: Iterable[_Service]
) -> dict[_Key, list[_Service]]:
    """A Service leads to the server that its labels name, or else to those that it selects."""
    templates = Labelled(
        (key.namespace, each.spec.template.metadata.labels, key)
        for key, own in runners.items()
        for each in own
        if each.spec.template
    )
    found = defaultdict(list)
    for service in services:
        if labelled := _key(service.metadata):
            found[labelled].append(service)
        elif wanted := service.spec.selector:
            for key in set(templates.chosen(service.metadata.namespace, LabelSelector(wanted))):
                found[key].append(service)
    return found


def _pods_of(
    key: _Key, name: str, runners: Sequence[_Server], pods: Labelled[Member]
) -> list[Member]:
    if selectors := [each.spec.selector for each in runners if each.spec.selector]:
        return pods.chosen(key.namespace, *selectors)
    namesakes = pods.chosen(key.namespace, LabelSelector({_LABELS[0]: key.name}))
    labelled = [pod for pod in namesakes if _key(pod.metadata) == key]
    return labelled or pods.chosen(key.namespace, LabelSelector({_KSERVE_LABEL: name}))


def serving_type(text: str, present: Iterable[Serving]) -> str:
    """The type that `--type` names, in any of arena's spellings."""
    known = {each.type.lower(): each.type for each in present} | _SPELLINGS
    if text.lower() not in known:
        raise UsageError(f"--type: {text!r} is no serving type; use one of {', '.join(_TYPES)}")
    return known[text.lower()]


async def read_servings(reader: Reader, now: float) -> list[Serving]:
    fronts: dict[_Key, _Server] = {}
    for server in await reader.list("inferenceservices.serving.kserve.io", _Server):
        meta = server.metadata
        fronts[_key(meta) or _Key(meta.namespace, meta.name, "KServe", "")] = server
    named = {(key.namespace, front.metadata.name): key for key, front in fronts.items()}
    runners: dict[_Key, list[_Server]] = defaultdict(list)
    for resource in _RUNNERS:
        for server in await reader.list(resource, _Server):
            if _LWS_LABEL in server.metadata.labels and server.spec.template:
                continue  # A LeaderWorkerSet makes a StatefulSet for each of its groups.
            if key := _key(server.metadata) or _plain_key(server, named):
                runners[key].append(server)
    if not runners and not fronts:
        return []
    services = _services_of(runners, await reader.list("services", _Service))
    owned = (pod for pod in await reader.list("pods", Member) if pod.metadata.owner_references)
    pods = Labelled((pod.metadata.namespace, pod.metadata.labels, pod) for pod in owned)
    return [
        _serving(key, fronts.get(key), runners[key], services.get(key, ()), pods, now)
        for key in sorted({*runners, *fronts})
    ]


def _serving(
    key: _Key,
    front: _Server | None,
    runners: Sequence[_Server],
    services: Sequence[_Service],
    all_pods: Labelled[Member],
    now: float,
) -> Serving:
    """An InferenceService is the `front` of the Deployments that it makes."""
    meta = (front or runners[0]).metadata
    pods = _pods_of(key, meta.name, runners, all_pods)
    desired = sum(each.spec.replicas for each in runners) if runners else 1
    available = sum(_available(each) for each in runners)
    specs = [(r.spec.template.spec, r.spec.replicas) for r in runners if r.spec.template]
    gpus = gpus_in(specs or [(pod.spec, 1) for pod in pods if not pod.finished])
    ports = {(port.name, port.port): port for each in services for port in each.spec.ports}
    return Serving(
        uuid=meta.uid,
        name=key.name,
        namespace=key.namespace,
        type=key.type,
        version=key.version,
        status=_status(desired, available),
        age=seconds_text(meta.created, now),
        desired_instances=desired,
        available_instances=available,
        ip=str(dig(front and front.status, "url") or _address(services)),
        endpoints=list(ports.values()),
        request_gpus=devices(gpus),
        gpus=dict(gpus),
        creation_timestamp=meta.created,
        instances=[_instance(pod, now) for pod in pods],
        labels=meta.labels,
    )


def _available(server: _Server) -> int:
    count = dig(server.status, "availableReplicas" if server.spec.selector else "readyReplicas")
    return count if isinstance(count, int) else 0


def _status(desired: int, available: int) -> str:
    if not desired:
        return "STOPPED"
    return "RUNNING" if available >= desired else "DEGRADED" if available else "UNAVAILABLE"


def _address(services: Sequence[_Service]) -> str:
    doors = [
        door for each in services for door in dig(each.status, "loadBalancer", "ingress") or ()
    ]
    outer = [door.get("ip") or door.get("hostname") for door in doors]
    inner = [each.spec.cluster_ip for each in services if each.spec.cluster_ip != "None"]
    return next(filter(None, (*outer, *inner)), "N/A")


def _instance(pod: Member, now: float) -> Instance:
    phase, gpus = phase_of(pod), gpus_of(pod.spec)
    return Instance(
        name=pod.metadata.name,
        status=phase.status,
        age=seconds_text(pod.metadata.created, now),
        ready_containers=phase.ready,
        total_containers=phase.total,
        restart_count=phase.restarts,
        node_name=pod.spec.node_name,
        node_ip=pod.status.host_ip,
        ip=pod.status.pod_ip,
        request_gpus=devices(gpus),
        gpus=dict(gpus),
        creation_timestamp=pod.metadata.created,
    )
