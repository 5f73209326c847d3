"""A workload's pod: its status as kubectl words it, and the GPUs that it asks for."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct, convert, field

from gpubus.workloads.reading import Meta
from pipeline.kube.objects import Metadata, Pod, PodSpec
from pipeline.kube.statuses import ContainerStatus, FullPodStatus
from pipeline.manifests import GPUSHARE_MEMORY, gpu_resources, kai_share, read_request
from pipeline.request import Ask, RequestError, container_spans

WHOLE, INVALID = "whole", "invalid"


class MemberSpec(PodSpec):
    priority_class_name: str = ""


class Member(Struct):
    metadata: Meta
    spec: MemberSpec = field(default_factory=MemberSpec)
    status: FullPodStatus = field(default_factory=FullPodStatus)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


class Phase(NamedTuple):
    status: str
    ready: int
    total: int
    restarts: int


def phase_of(pod: Member) -> Phase:
    """The STATUS, READY and RESTARTS of `kubectl get pod`."""
    status = pod.status
    names = {each.name for each in pod.spec.init_containers if each.restart_policy == "Always"}
    sidecars = [each for each in status.init_container_statuses if each.name in names]
    gated = any(each.reason == "SchedulingGated" for each in status.conditions)
    text = "SchedulingGated" if gated else status.reason or status.phase
    ready = sum(each.ready and bool(each.started) for each in sidecars)
    stuck, restarts = _initializing(pod, names)
    text = stuck or text
    if not stuck or status.holds("Initialized"):
        apps = status.container_statuses
        restarts = sum(each.restart_count for each in (*sidecars, *apps))
        running = sum(each.ready and each.state.running is not None for each in apps)
        ready += running
        text = next(filter(None, map(_trouble, apps)), text)
        if text == "Completed":
            ends = (each.state.terminated for each in apps)
            if running and status.holds("Ready"):
                text = "Running"
            else:
                errors = (end.cause for end in ends if end and end.exit_code)
                text = next(errors, "NotReady" if running else text)
    if pod.metadata.deletion_timestamp and status.reason == "NodeLost":
        text = "Unknown"
    elif pod.metadata.deletion_timestamp and not pod.finished:
        text = "Terminating"
    return Phase(text, ready, len(pod.spec.containers) + len(names), restarts)


def _initializing(pod: Member, sidecars: set[str]) -> tuple[str | None, int]:
    """The status that the init containers give, if they are not done, and their restarts."""
    restarts = 0
    for index, each in enumerate(pod.status.init_container_statuses):
        restarts += each.restart_count
        ended = each.state.terminated
        if (ended and not ended.exit_code) or (each.name in sidecars and each.started):
            continue
        if (trouble := _trouble(each)) in ("", "PodInitializing"):
            trouble = f"{index}/{len(pod.spec.init_containers)}"
        return f"Init:{trouble}", restarts
    return None, restarts


def _trouble(container: ContainerStatus) -> str:
    state = container.state
    if state.waiting and state.waiting.reason:
        return state.waiting.reason
    return state.terminated.cause if state.terminated else ""


def spec_of(template: Mapping[str, Any]) -> MemberSpec:
    """With KAI's share in the limits, where the webhook puts it. Raises ValidationError."""
    spec = convert(template.get("spec"), MemberSpec)
    pod = Pod(convert(template.get("metadata") or {}, Metadata), spec)
    with contextlib.suppress(RequestError):
        if (share := kai_share(pod)) and not gpus_of(spec):
            name, limits = share
            container = next(each for each, _ in container_spans(pod) if each.name == name)
            container.resources.limits = limits
    return spec


def gpus_of(spec: PodSpec) -> Counter[str]:
    """The devices that a pod holds at its peak, by shape: `whole`, `4096Mi`, `35%`, `1g.10gb`."""
    pod = Pod(Metadata(), spec)
    try:
        request = read_request(pod, "MiB")
    except RequestError:
        return Counter({INVALID: 1})
    asks = request.asks if request else ()
    written = {each.name: gpu_resources(each) for each, _ in container_spans(pod)}
    firsts = sorted({ask.span.first for ask in asks}, reverse=True)
    stages = ([ask for ask in asks if first in ask.span.stages] for first in firsts)
    shapes: Counter[str] = Counter()
    for ask in max(stages, key=_weight, default=[]):
        # Its unit is a setting of the server, so gpushare's amount is shown as it was written.
        units = written[ask.container].get(GPUSHARE_MEMORY)
        shapes[f"gpu-mem:{units}" if units not in (None, 0, "0") else _shape(ask)] += ask.count
    return shapes


def gpus_in(specs: Iterable[tuple[PodSpec, int]]) -> Counter[str]:
    """The same for a workload, given each of its pod specs with its number of replicas."""
    shapes: Counter[str] = Counter()
    for spec, replicas in specs:
        shapes += Counter({shape: n * replicas for shape, n in gpus_of(spec).items()})
    return shapes


def _weight(asks: list[Ask]) -> tuple[int, int]:
    return sum(ask.count for ask in asks), sum(ask.memory_mib or 2**30 for ask in asks)


def _shape(ask: Ask) -> str:
    if ask.profile or ask.whole:
        return ask.profile or WHOLE
    return f"{ask.memory_mib}Mi" if ask.memory_mib else f"{ask.memory_percent}%"


def devices(shapes: Counter[str]) -> int:
    return shapes.total() - shapes[INVALID]
