"""Reads requests written for NVIDIA's plugin, nvidia-gpu-scheduler, gpushare, HAMi, nos and KAI.

docs/requests.md is the user's side of this file.
"""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import Literal

from pipeline.events import MAX_CARDS
from pipeline.kube.objects import Container, Pod, Resources
from pipeline.quantity import MIB, Quantity, parse_quantity
from pipeline.request import (
    ALL,
    CLAIMED_GPUS,
    GPU_RESOURCE,
    SCHEDULER_NAME,
    Ask,
    CardFilter,
    GpuRequest,
    Packing,
    RequestError,
    Span,
    container_spans,
)

GpushareUnit = Literal["GiB", "MiB"]

GPUSHARE_MEMORY = "aliyun.com/gpu-mem"
HAMI_MEMORY = "nvidia.com/gpumem"
HAMI_PERCENTAGE = "nvidia.com/gpumem-percentage"
HAMI_CORES = "nvidia.com/gpucores"
RESOURCES = (GPU_RESOURCE, GPUSHARE_MEMORY, HAMI_MEMORY, HAMI_PERCENTAGE, HAMI_CORES)
MIG_PREFIX = "nvidia.com/mig-"
ARENA_CORES = "aliyun.com/gpu-core.percentage"
HAMI_PRIORITY = "nvidia.com/priority"
HAMI_COUNT = "nvidia.com/vgpu"
"""What HAMi calls the count on sites where NVIDIA's plugin keeps `nvidia.com/gpu`."""
SHARED_SUFFIX = ".shared"
"""NVIDIA's plugin can add it to the name of whatever it time-slices."""
GPU_PREFIXES = (GPU_RESOURCE, MIG_PREFIX, "aliyun.com/gpu", HAMI_COUNT, CLAIMED_GPUS)
"""A resource that starts so is about GPUs; `nvidia.com/hostdev`, a network card, is not."""

MODEL_ANNOTATIONS = ("nvidia.com/gpu.model", "nvidia-gpu-scheduler/gpu.model")
HAMI_NODE_POLICY = "hami.io/node-scheduler-policy"
HAMI_CARD_POLICY = "hami.io/gpu-scheduler-policy"
HAMI_MODE = "nvidia.com/vgpu-mode"
_NUMA_BIND = "nvidia.com/numa-bind"
_TOPOLOGY_AWARE = "topology-aware"
_BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False, "": False}
KAI_FRACTION = "gpu-fraction"
KAI_MEMORY = "gpu-memory"
KAI_MEMORY_PATTERN = "^[0-9]+$"
"""The key is such a common phrase that any other value is taken for somebody's note."""
_KAI_COUNT = "gpu-fraction-num-devices"
_KAI_CONTAINER = "gpu-fraction-container-name"
_MODES = {"": None, "mig": True, "hami-core": False, "mps": False}
_PACKINGS: dict[str, Packing] = {"binpack": "binpack", "spread": "spread"}
_PEERS = re.compile(r"(nvidia\.com|hami\.io|aliyun\.com|nvidia-gpu-scheduler)/|gpu-sm-")
_READ = frozenset(
    [*MODEL_ANNOTATIONS, HAMI_NODE_POLICY, HAMI_CARD_POLICY, HAMI_MODE, _NUMA_BIND]
    + [f"nvidia.com/{use}-gpu{by}" for use in ("use", "nouse") for by in ("type", "uuid")]
)

NOT_YOURS = f"gpubus itself writes {CLAIMED_GPUS}, for a pod's resource claims; remove it"

MAX_GPU_CONTAINERS = 32
_MAX_MEMORY_MIB = 4 * 2**20
_MIG_RESOURCE = re.compile(r"nvidia\.com/mig-(\d{1,2}g\.\d{1,4}gb)([-.][a-z.]{1,20})?")
_NOS_SLICE = re.compile(r"nvidia\.com/gpu-([1-9]\d{0,3})gb")


def read_request(pod: Pod, gpushare_unit: GpushareUnit = "GiB") -> GpuRequest | None:
    """The pod's request, or None if it wants no GPU. Raises RequestError rather than guess."""
    asks = []
    for container, span in container_spans(pod):
        if resources := gpu_resources(container):
            asks += _asks(pod, container.name, span, resources, gpushare_unit)
    # Anyone can annotate a running pod, and KAI counts its own pods through placeholders.
    ours = pod.spec.scheduler_name == SCHEDULER_NAME and not pod.spec.node_name
    if not asks and ours and (share := kai_share(pod)):
        name, resources = share
        span = next(span for each, span in container_spans(pod) if each.name == name)
        asks += _asks(pod, name, span, resources, gpushare_unit)
    if len(asks) > MAX_GPU_CONTAINERS:
        raise RequestError(
            f"{len(asks)} containers ask for GPUs and the limit is {MAX_GPU_CONTAINERS}; "
            "split the pod"
        )
    if not asks:
        return None
    if any(CLAIMED_GPUS in gpu_resources(each) for each, _ in container_spans(pod)):
        if len(asks) > 1 or not pod.spec.resource_claims:
            raise RequestError(NOT_YOURS)
        return GpuRequest(tuple(asks), by_claim=True)
    numa_bind = _BOOLEANS.get(pod.annotations.get(_NUMA_BIND, "").strip().lower())
    if numa_bind is None and not pod.spec.node_name:  # A pod that runs keeps its request.
        raise RequestError(f'{_NUMA_BIND} is neither "true" nor "false"; write one of them')
    return GpuRequest(
        tuple(asks),
        _read_filter(pod.annotations),
        node_packing=_read_packing(pod.annotations.get(HAMI_NODE_POLICY)),
        card_packing=_read_packing(pod.annotations.get(HAMI_CARD_POLICY)),
        topology_aware=_TOPOLOGY_AWARE in _chain(pod.annotations.get(HAMI_CARD_POLICY)),
        numa_bind=bool(numa_bind) and any(ask.count > 1 for ask in asks),
    )


def gpu_resources(container: Container) -> Resources:
    """A container's GPU resources: from its limits, or else its requests."""
    given = (container.resources.requests or {}) | (container.resources.limits or {})
    return {name: value for name, value in given.items() if name.startswith(GPU_PREFIXES)}


def usual_name(resource: str) -> str:
    """The resource that this one is another name for, or else itself."""
    if resource == HAMI_COUNT:
        return GPU_RESOURCE
    return resource.removesuffix(SHARED_SUFFIX) if resource.startswith(GPU_PREFIXES) else resource


def mig_profile(resource: str) -> str | None:
    """The profile that a resource names. Its name has a dot for the plus sign of `1g.10gb+me`."""
    match = _MIG_RESOURCE.fullmatch(resource)
    return match[1] + (match[2] or "").replace(".", "+", 1) if match else None


def names_device(resource: str) -> bool:
    """Whether it names a MIG instance or a nos slice, which their plugins count as devices."""
    return resource.startswith(MIG_PREFIX) or bool(_NOS_SLICE.fullmatch(resource))


def has_kai_share(pod: Pod) -> bool:
    memory = pod.annotations.get(KAI_MEMORY, "")
    return KAI_FRACTION in pod.annotations or bool(re.fullmatch(KAI_MEMORY_PATTERN, memory))


def kai_share(pod: Pod) -> tuple[str, Resources] | None:
    """The container that KAI's annotations give a share to, and that share as resources."""
    if not has_kai_share(pod) or not pod.spec.containers:
        return None
    annotations = pod.annotations
    if KAI_FRACTION in annotations and KAI_MEMORY in annotations:
        raise RequestError(f"{KAI_FRACTION} and {KAI_MEMORY} each give the memory size; keep one")
    name = annotations.get(_KAI_CONTAINER, pod.spec.containers[0].name)
    if all(container.name != name for container, _ in container_spans(pod)):
        raise RequestError(f"{_KAI_CONTAINER} names no container of the pod; correct it")
    resources: Resources = {GPU_RESOURCE: _positive(_KAI_COUNT, annotations.get(_KAI_COUNT, "1"))}
    if KAI_MEMORY in annotations:
        return name, resources | {HAMI_MEMORY: _positive(KAI_MEMORY, annotations[KAI_MEMORY])}
    text = annotations[KAI_FRACTION].strip()
    if not re.fullmatch(r"0?\.[0-9]{1,20}", text) or not Fraction(text):
        raise RequestError(f"{KAI_FRACTION} must be between 0 and 1; write one such as 0.5")
    return name, resources | {HAMI_PERCENTAGE: str(math.ceil(Fraction(text) * ALL))}


def _positive(annotation: str, text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text.strip()):
        raise RequestError(f"the annotation {annotation} must be a whole number above 0")
    return text.strip()


def gpushare_units(pod: Pod) -> int:
    """The pod's peak of `aliyun.com/gpu-mem` as a kubelet counts it: the bare numbers."""
    staged: Counter[int] = Counter()
    for container, span in container_spans(pod):
        if text := gpu_resources(container).get(GPUSHARE_MEMORY):
            with contextlib.suppress(ValueError):  # Its request is refused for that.
                staged.update(dict.fromkeys(span.stages, int(parse_quantity(text).value)))
    return max(staged.values(), default=0)


def _asks(pod: Pod, name: str, span: Span, resources: Resources, unit: GpushareUnit) -> list[Ask]:
    mode = pod.annotations.get(HAMI_MODE, "").strip().lower()
    try:
        ask = _read_ask(name, span, tuple(resources.items()), unit, _MODES.get(mode))
    except RequestError as error:
        raise RequestError(f"container {name}: {error}") from None
    if ask and mode not in _MODES:
        raise RequestError(f"{HAMI_MODE} names no mode; write mig, hami-core or mps")
    if ask and ask.profile and _MODES[mode] is False:
        raise RequestError(f"{HAMI_MODE} rules out the MIG profile of container {name}; remove it")
    return [ask] if ask else []


def _by_usual_name(items: Iterable[tuple[str, str | float]]) -> dict[str, str | float]:
    resources: dict[str, str | float] = {}
    written: dict[str, str] = {}
    for key, text in sorted(items):
        name = HAMI_CORES if key == ARENA_CORES else usual_name(key)
        if name not in resources or not _quantity(written[name], resources[name]).value:
            resources[name], written[name] = text, key
        elif _quantity(key, text).value not in (0, _quantity(name, resources[name]).value):
            raise RequestError(f"{written[name]} and {key} mean the same and differ; keep one")
    return resources


@lru_cache(maxsize=4096)
def _read_ask(
    name: str,
    span: Span,
    items: tuple[tuple[str, str | float], ...],
    unit: GpushareUnit,
    mig: bool | None,
) -> Ask | None:
    resources = _by_usual_name(items)
    if CLAIMED_GPUS in resources:
        count = _whole(CLAIMED_GPUS, _quantity(CLAIMED_GPUS, resources[CLAIMED_GPUS]), MAX_CARDS)
        if len(resources) > 1 or not count:
            raise RequestError(NOT_YOURS)
        return Ask(container=name, span=span, count=count)
    counted = any(key == GPU_RESOURCE and _quantity(key, text).value for key, text in items)
    # Charts write a zero for "none", and HAMi reads it as "not given".
    given = {key: q for key, text in resources.items() if (q := _quantity(key, text)).value}
    if not given:
        return None
    if GPU_RESOURCE in resources and GPU_RESOURCE not in given:
        raise RequestError(
            f"{GPU_RESOURCE} is 0 but {min(given)} is set; ask for 1 card, or remove both"
        )
    if any(key.startswith(MIG_PREFIX) for key in given):
        return _read_mig_ask(name, span, given, counted)
    count = _whole(GPU_RESOURCE, given.pop(GPU_RESOURCE, None), MAX_CARDS) or 1
    cores = _whole(HAMI_CORES, given.pop(HAMI_CORES, None), ALL)
    sizes = {key: _size(key, quantity, unit) for key, quantity in sorted(given.items())}
    if len(sizes) > 1:
        raise RequestError(f"{' and '.join(sizes)} each give the memory size; keep one")
    memory_mib, percent = next(iter(sizes.values()), (None, ALL))
    if HAMI_CORES not in resources and memory_mib is None and percent == ALL:
        cores = ALL
    return Ask(
        container=name,
        span=span,
        count=count,
        memory_mib=memory_mib,
        memory_percent=percent,
        cores=cores,
        counted=counted,
        mig=mig,
    )


def _read_mig_ask(name: str, span: Span, given: dict[str, Quantity], counted: bool) -> Ask:
    devices = _whole(GPU_RESOURCE, given.pop(GPU_RESOURCE, None), MAX_CARDS)
    if len(given) > 1:
        raise RequestError(f"{' and '.join(sorted(given))} each give the size; keep one")
    ((resource, quantity),) = given.items()
    if not (profile := mig_profile(resource)):
        raise RequestError(f"{resource} names no MIG profile; write it as {MIG_PREFIX}1g.10gb")
    count = _whole(resource, quantity, MAX_CARDS)
    if devices and count not in (1, devices):
        raise RequestError(f"{GPU_RESOURCE} and {resource} give different counts; keep the second")
    count = devices or count
    return Ask(container=name, span=span, count=count, cores=0, counted=counted, profile=profile)


def _size(resource: str, quantity: Quantity, unit: GpushareUnit) -> tuple[int | None, int]:
    """Memory on each card, as (MiB, percent)."""
    if resource == HAMI_PERCENTAGE:
        return None, _whole(resource, quantity, ALL)
    if resource == HAMI_MEMORY:
        return _memory_mib(resource, quantity, "MiB"), ALL
    if resource == GPUSHARE_MEMORY:
        return _memory_mib(resource, quantity, unit), ALL
    if match := _NOS_SLICE.fullmatch(resource):
        if quantity.value != 1:
            raise RequestError(f"{resource} must be 1; set {GPU_RESOURCE} to get several cards")
        return int(match[1]) * 1024, ALL
    raise RequestError(
        f"{resource} is not a GPU resource; use one of {', '.join(RESOURCES)}, or have gpubus "
        "read it as one with --map-resource"
    )


def _quantity(resource: str, text: str | int | float) -> Quantity:
    try:
        quantity = parse_quantity(text)
    except ValueError:
        raise RequestError(f"{resource} is not a number; write a whole number") from None
    if quantity.value < 0 or quantity.value.denominator != 1:
        raise RequestError(f"{resource} is {text}; write a whole number that is not negative")
    return quantity


def _whole(resource: str, quantity: Quantity | None, most: int) -> int:
    value = int(quantity.value) if quantity else 0
    if value > most:
        raise RequestError(f"{resource} is {value}; write a number up to {most}")
    return value


def _memory_mib(resource: str, quantity: Quantity, unit: GpushareUnit) -> int:
    # A kubelet that counts gpushare's units would take `16Gi` for billions of them.
    sizes_work = resource != GPUSHARE_MEMORY
    if quantity.suffix == "Ki":
        raise RequestError(
            f"{resource} in Ki could mean bytes or {unit}; write a plain number of {unit}"
            + (", or a size such as 512Mi" if sizes_work else "")
        )
    # The API server rewrites 5000 as 5k, so `k` still counts units.
    if quantity.suffix in ("", "k"):
        mib = int(quantity.value) * (1024 if unit == "GiB" else 1)
    else:
        mib = math.ceil(quantity.value / MIB)
    if mib > _MAX_MEMORY_MIB:
        cure = "write a size such as 16Gi" if sizes_work else f"write a number of {unit}"
        if unit == "GiB":
            cure += ", or have gpubus count MiB with --gpushare-unit MiB (chart: gpushare.unit)"
        raise RequestError(
            f"{resource} comes to {mib} MiB, more than any card has; a plain number counts "
            f"{unit}, so {cure}"
        )
    return mib


def _read_filter(annotations: dict[str, str]) -> CardFilter:
    def listed(key: str) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, annotations.get(key, "").split(","))))

    models = {annotations.get(key, "").strip().lower() for key in MODEL_ANNOTATIONS} - {""}
    if len(models) > 1:
        raise RequestError(f"{' and '.join(MODEL_ANNOTATIONS)} name different models; keep one")
    return CardFilter(
        models=tuple(models),
        model_parts=tuple(map(str.lower, listed("nvidia.com/use-gputype"))),
        excluded_model_parts=tuple(map(str.lower, listed("nvidia.com/nouse-gputype"))),
        uuids=listed("nvidia.com/use-gpuuuid"),
        excluded_uuids=listed("nvidia.com/nouse-gpuuuid"),
    )


def unread_annotations(pod: Pod) -> list[str]:
    """What the pod asks of its GPUs in a peer's annotations or labels, and gpubus does not do."""
    unread = [key for key in pod.annotations if _PEERS.match(key) and key not in _READ]
    for key, others in ((HAMI_NODE_POLICY, ()), (HAMI_CARD_POLICY, (_TOPOLOGY_AWARE,))):
        words = _chain(text := pod.annotations.get(key))
        used = (_read_packing(text), *others)
        unread += [f"{key}: {word}" for word in words if word not in used]
    if not has_kai_share(pod):
        unread += [key for key in (_KAI_COUNT, _KAI_CONTAINER) if key in pod.annotations]
        if re.match(r"\s*\d", pod.annotations.get(KAI_MEMORY, "")):  # Such as 4Gi, not a note.
            unread.append(KAI_MEMORY)
    return unread + [key for key in pod.metadata.labels or () if key == "aliyun.com/gpu-count"]


def _read_packing(chain: str | None) -> Packing | None:
    """The first that we know in HAMi's chain of preferences. No fit depends on the others."""
    return next(filter(None, map(_PACKINGS.get, _chain(chain))), None)


def _chain(text: str | None) -> list[str]:
    return list(filter(None, map(str.strip, text.lower().split(",")))) if text else []
