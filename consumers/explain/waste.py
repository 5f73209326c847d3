"""What running pods have booked and not used. A public format: see docs/idle.md."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec import Struct

from consumers.explain.sight import EVERYTHING, Sight
from consumers.state.holdings import held_gpus
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod
from consumers.state.use import Use
from consumers.state.view import View

IDLE_AFTER_S = 600
"""A shorter pause does not put a pod among the idle ones of a namespace."""
_HEADROOM = 1.2
_STEP_MIB = 256
_WORTH_CHANGING = 0.9
_NEVER_SAMPLED = Use(0)


class PodWaste(Struct, kw_only=True, gc=False):
    namespace: str
    pod: str
    node: str
    gpus: float | None
    idle_gpu_hours: float | None
    idle_seconds: int | None
    """How long it has been idle now: 0 if it is busy, and null if its load is unknown."""
    measured_seconds: int
    mean_load_percent: float | None
    booked_mib: int | None
    peak_mib: int | None
    suggested_mib: int | None = None
    """A smaller request that the peak of all its owner's running pods would allow."""
    suggestion_pods: int = 0
    suggestion_seconds: int = 0
    """The longest that one of those pods has been watched."""


class NamespaceWaste(Struct, kw_only=True):
    namespace: str
    pods: int = 0
    idle_pods: int = 0
    unknown_pods: int = 0
    gpus: float = 0.0
    idle_gpus: float = 0.0
    idle_gpu_hours: float = 0.0
    unused_mib: int = 0
    """Booked beyond the pods' own peaks."""


@dataclass(slots=True)
class _Workload:
    peak_mib: int = 0
    pods: int = 0
    watched_s: float = 0.0


class Survey:
    def __init__(self, view: View, sight: Sight = EVERYTHING, most_pods: int = 0) -> None:
        self._view = view
        self._sight = sight
        self._most_pods = most_pods
        self._spaces: dict[str, NamespaceWaste] = {}
        self._worst: list[tuple[float, int, str, PodWaste]] = []
        self._workloads: dict[object, _Workload] = {}
        self._workload_of: dict[str, _Workload] = {}

    def steps(self, clock: Callable[[], float]) -> Iterator[None]:
        """The view may change between two."""
        view = self._view
        for pod in list(view.pods.values()):
            charge = view.ledger.get(pod.uid)
            if charge and charge.started_at and self._sight.sees(pod.namespace):
                self._add(pod, charge, view.use.idle_for(pod.uid, clock()))
                yield

    def namespaces(self) -> list[NamespaceWaste]:
        for each in self._spaces.values():
            each.gpus, each.idle_gpus = round(each.gpus, 6), round(each.idle_gpus, 6)
            each.idle_gpu_hours = round(each.idle_gpu_hours, 6)
        return sorted(self._spaces.values(), key=lambda e: (-e.idle_gpu_hours, e.namespace))

    def pods(self) -> list[PodWaste]:
        """The worst first: by idle GPU-hours, and then by memory that was never used."""
        ranked = sorted(self._worst, key=lambda e: (-e[0], -e[1], e[3].namespace, e[3].pod))
        for _, _, uid, item in ranked:
            workload = self._workload_of[uid]
            mib = math.ceil(workload.peak_mib * _HEADROOM / _STEP_MIB) * _STEP_MIB
            if item.peak_mib is not None and 0 < mib <= _WORTH_CHANGING * (item.booked_mib or 0):
                item.suggested_mib, item.suggestion_pods = mib, workload.pods
                item.suggestion_seconds = int(workload.watched_s)
        return [item for *_, item in ranked]

    def _add(self, pod: GpuPod, charge: Charge, idle_s: float | None) -> None:
        use, held = self._view.use.of(pod.uid) or _NEVER_SAMPLED, held_gpus(self._view, charge)
        gpus = sum([gpu.share for gpu in held])
        hours = gpus * use.idle_s / 3600
        sizes = [load.memory_mib for load in charge.loads.values()] or [
            card.usable_mib
            for card in self._view.cards(charge.node)
            if any(card.index == gpu.index for gpu in held)
        ]
        peak = use.peak_mib if use.peak_mib >= 0 else None
        unused = 0 if peak is None else sum([max(0, size - peak) for size in sizes])
        if (space := self._spaces.get(pod.namespace)) is None:
            space = self._spaces[pod.namespace] = NamespaceWaste(namespace=pod.namespace)
        space.pods += 1
        space.gpus += gpus
        space.idle_gpu_hours += hours
        space.unused_mib += unused
        space.unknown_pods += idle_s is None
        if idle_s is not None and idle_s >= IDLE_AFTER_S:
            space.idle_pods += 1
            space.idle_gpus += gpus
        if not self._most_pods:
            return
        workload = self._workload(pod, use)
        if len(self._worst) == self._most_pods and (hours, unused) <= self._worst[0][:2]:
            return
        cards = max(1, len(held))
        item = PodWaste(
            namespace=pod.namespace,
            pod=pod.name,
            node=charge.node,
            gpus=round(gpus, 6) if held else None,
            idle_gpu_hours=round(hours, 6) if held and use.measured_s else None,
            idle_seconds=None if idle_s is None else int(idle_s),
            measured_seconds=int(use.measured_s),
            mean_load_percent=(
                round(100 * use.used_gpu_s / use.measured_s / cards, 1) if use.measured_s else None
            ),
            booked_mib=max(sizes, default=None),
            peak_mib=peak,
        )
        heapq.heappush(self._worst, (hours, unused, pod.uid, item))
        self._workload_of[pod.uid] = workload
        if len(self._worst) > self._most_pods:
            del self._workload_of[heapq.heappop(self._worst)[2]]

    def _workload(self, pod: GpuPod, use: Use) -> _Workload:
        """Replicas share a manifest, so one request has to serve them all."""
        workload = _Workload()
        if pod.owner:
            workload = self._workloads.setdefault((pod.owner, pod.request), workload)
        if use.peak_mib >= 0:
            workload.pods += 1
            workload.peak_mib = max(workload.peak_mib, use.peak_mib)
            workload.watched_s = max(workload.watched_s, use.watched_s)
        return workload
