"""Stands in for an autoscaler, and knows as little of gpubus as a real one does.

It reads a pod's `Unschedulable` condition, and tries the pod with the stock scheduler's filters.
Where the real ones differ it is as strict as Karpenter: it buys the cheapest type that the pod
accepts, and removes a node within seconds, whether or not that has offered its GPUs yet.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpubus.inputs.nodes import NodeSpec
from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.constraints import read_constraints
from pipeline.kube.objects import Node, Pod, Resources
from pipeline.kube.selectors import rules_of, rules_text
from pipeline.kube.watch import LIVE_PODS, list_of
from pipeline.quantity import parse_quantity
from pipeline.request import GPU_RESOURCE
from pipeline.tasks import Outage

_SCAN_S = 1.0
_UNNEEDED_S = 5.0
_THRESHOLD = 0.5
_MOST_NODES = 200
_KEEP = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")


def _amounts(resources: Resources) -> Counter[str]:
    return Counter({name: int(parse_quantity(n).value * 1000) for name, n in resources.items()})


def _requests(pod: Pod) -> Counter[str]:
    return sum((_amounts(c.resources.requests or {}) for c in pod.spec.containers), Counter())


def _price(spec: NodeSpec) -> tuple[int, int]:
    return len(spec.gpus), _amounts({"cpu": spec.cpu})["cpu"]


def _is_unschedulable(pod: Pod) -> bool:
    refused = any(each.reason == "Unschedulable" for each in pod.status.conditions)
    return refused and not pod.spec.node_name


def _repels(pod: Pod, other: Pod) -> bool:
    terms = read_constraints(pod).anti_affinity
    return any(term.selects(other.metadata.labels or {}) for term in terms)


@dataclass
class _Trial:
    """A node, with the pods that run on it or have been tried on it."""

    node: Node
    pods: list[Pod] = field(default_factory=list)
    used: Counter[str] = field(default_factory=Counter)

    def add(self, pod: Pod) -> None:
        self.pods.append(pod)
        self.used += _requests(pod)

    def fits(self, pod: Pod) -> bool:
        return (
            rules_of(rules_text(pod)).obstacle(self.node) is None
            and self.used + _requests(pod) <= _amounts(self.node.status.allocatable)
            and not any(_repels(pod, other) or _repels(other, pod) for other in self.pods)
        )


@dataclass
class Autoscaler:
    client: KubeClient
    types: Sequence[NodeSpec]
    """Several may have the labels of one pool."""
    template: Callable[[NodeSpec], Node]
    start: Callable[[NodeSpec], Awaitable[None]]
    limits: Resources = field(default_factory=dict)
    """Of all nodes together. One that exists counts with what it lists, not with its type."""
    _numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    _needed_at: dict[str, float] = field(default_factory=dict)
    """Of the nodes that it has added."""

    async def run(self) -> None:
        outage = Outage(__name__, "standing in for an autoscaler")
        while True:
            await asyncio.sleep(_SCAN_S)
            try:
                await self.scan(time.monotonic())
                outage.over()
            except ApiError as error:
                outage.failed(str(error))

    async def scan(self, now: float) -> None:
        pods = await list_of(self.client, "/api/v1/pods", Pod, {"fieldSelector": LIVE_PODS})
        listed = await list_of(self.client, "/api/v1/nodes", Node)
        nodes = {node.metadata.name: _Trial(node) for node in listed}
        self._needed_at = {name: at for name, at in self._needed_at.items() if name in nodes}
        for pod in pods:
            if pod.spec.node_name in nodes:
                nodes[pod.spec.node_name].add(pod)
        for pod in filter(_is_unschedulable, pods):
            home = next((each for each in nodes.values() if each.fits(pod)), None)
            if home := home or await self._grow(pod, nodes, now):
                home.add(pod)
                if home.node.metadata.name in self._needed_at:
                    self._needed_at[home.node.metadata.name] = now
        for name in list(self._needed_at):
            if not self._removable(nodes[name], nodes):
                self._needed_at[name] = now
            elif now - self._needed_at[name] >= _UNNEEDED_S:
                await self._remove(nodes.pop(name))

    async def _grow(self, pod: Pod, nodes: dict[str, _Trial], now: float) -> _Trial | None:
        for kind in sorted(self.types, key=_price) if len(self._needed_at) < _MOST_NODES else ():
            trial = _Trial(self.template(kind))
            if trial.fits(pod) and self._within_limits([trial, *nodes.values()]):
                spec = replace(kind, name=f"{kind.name}-{next(self._numbers)}")
                await self.start(spec)
                self._needed_at[spec.name], nodes[spec.name] = now, _Trial(self.template(spec))
                return nodes[spec.name]
        return None

    def _within_limits(self, trials: Sequence[_Trial]) -> bool:
        return all(
            sum(_amounts(each.node.status.allocatable)[name] for each in trials) <= limit
            for name, limit in _amounts(self.limits).items()
        )

    def _removable(self, trial: _Trial, nodes: dict[str, _Trial]) -> bool:
        """A GPU node is measured by its requested `nvidia.com/gpu` alone."""
        node, others = trial.node, [each for each in nodes.values() if each is not trial]
        offered = _amounts(node.status.allocatable)[GPU_RESOURCE]
        return (
            "true" not in map((node.metadata.annotations or {}).get, _KEEP)
            and trial.used[GPU_RESOURCE] <= _THRESHOLD * offered
            and all(any(other.fits(pod) for other in others) for pod in trial.pods)
        )

    async def _remove(self, trial: _Trial) -> None:
        for pod in trial.pods:
            if pod.spec.node_name:
                path = pod_path(pod.metadata.namespace, pod.metadata.name)
                await self.client.call("DELETE", path, {"gracePeriodSeconds": 0})
        await self.client.call("DELETE", f"/api/v1/nodes/{trial.node.metadata.name}")
        del self._needed_at[trial.node.metadata.name]
