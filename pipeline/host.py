"""What a pod takes of a node besides its cards, as kube-scheduler counts it."""

import math
from functools import lru_cache
from typing import Any

from msgspec import Struct

from pipeline.kube.objects import Pod, Resources
from pipeline.quantity import MIB, parse_quantity
from pipeline.request import container_spans
from pipeline.routing import BOOKED_RESOURCES

STORAGE, PLENTY = "ephemeral-storage", 2**53
_NOT_OTHERS = frozenset(("cpu", "memory", "pods", *BOOKED_RESOURCES))

Others = tuple[tuple[str, int], ...]
"""Amounts by resource name, sorted and without zeros."""


class Host(Struct, frozen=True, gc=False):
    """An amount of a node's resources other than GPUs."""

    cpu_milli: int = 0
    memory_mib: float = 0
    """A fraction keeps every byte, since sums of rounded sizes would refuse pods that fit."""
    pods: int = 0
    others: Others = ()
    """Ephemeral storage, huge pages and devices such as `rdma/hca`."""

    def __add__(self, other: "Host") -> "Host":
        return self._plus(other, 1)

    def __sub__(self, other: "Host") -> "Host":
        return self._plus(other, -1)

    def _plus(self, other: "Host", sign: int) -> "Host":
        return Host(
            self.cpu_milli + sign * other.cpu_milli,
            self.memory_mib + sign * other.memory_mib,
            self.pods + sign * other.pods,
            _merged(self.others, other.others, sign) if other.others else self.others,
        )

    def short_of(self, cpu_milli: Any, memory_mib: Any) -> tuple[Any, Any]:
        """Whether this much free CPU, and memory, is too little: for numbers, or arrays of them."""
        return (
            (self.cpu_milli > cpu_milli) & (self.cpu_milli > 0),
            (self.memory_mib > memory_mib) & (self.memory_mib > 0),
        )

    def exceeds(self, free: "Host") -> bool:
        return bool(self.shortfall(free))

    def shortfall(self, free: "Host") -> dict[str, int]:
        """By how much it exceeds what is free. CPU is in millicores, and memory in MiB."""
        left = dict(free.others)
        amounts = (
            ("cpu", self.cpu_milli, free.cpu_milli),
            ("memory", self.memory_mib, free.memory_mib),
            ("pods", self.pods, free.pods),
            *((name, amount, left.get(name, 0)) for name, amount in self.others),
        )
        return {name: math.ceil(n - max(0, has)) for name, n, has in amounts if n > max(0, has)}


@lru_cache(maxsize=4096)
def _merged(one: Others, other: Others, sign: int) -> Others:
    amounts = dict(one)
    for name, amount in other:
        amounts[name] = amounts.get(name, 0) + sign * amount
    return tuple(sorted(each for each in amounts.items() if each[1]))


def as_quantity(resource: str, amount: int) -> str:
    """An amount of a `shortfall`, as a manifest would have it."""
    if resource.startswith((STORAGE, "hugepages-")) and not amount % MIB:
        return f"{amount // MIB}Mi"
    return f"{amount}{ {'cpu': 'm', 'memory': 'Mi'}.get(resource, '') }"


def read_host(resources: Resources | None) -> Host:
    return _parse(tuple(resources.items())) if resources else Host()


def host_need(pod: Pod) -> Host:
    """The pod's requests at their peak, its overhead, and its place among the node's pods."""
    stages: dict[int, Host] = {}
    status = pod.status
    given = {c.name: c for c in (*status.init_container_statuses, *status.container_statuses)}
    refused = any(
        (c.type, c.reason) == ("PodResizePending", "Infeasible") for c in status.conditions
    )
    for container, span in container_spans(pod):
        need = read_host(container.resources.requests)
        # While it is resized, it takes the most of what it has and what it may yet get.
        if (has := given.get(container.name)) and has.resources:
            actual = map(read_host, (has.resources.requests, has.allocated_resources))
            need = _most((*actual, Host() if refused else need))
        for stage in span.stages:
            stages[stage] = stages[stage] + need if stage in stages else need
    whole = read_host(pod.spec.resources.requests) if pod.spec.resources else Host()
    return _peak(tuple(stages.values()), whole, read_host(pod.spec.overhead))


@lru_cache(maxsize=4096)
def _peak(stages: tuple[Host, ...], whole: Host, overhead: Host) -> Host:
    """What the pod asks for as a `whole` stands in for its containers' requests."""
    most = _most(stages)
    return overhead + Host(
        whole.cpu_milli or most.cpu_milli,
        whole.memory_mib or most.memory_mib,
        1,
        tuple(sorted((dict(most.others) | dict(whole.others)).items())),
    )


@lru_cache(maxsize=4096)
def _most(needs: tuple[Host, ...]) -> Host:
    return Host(
        max((need.cpu_milli for need in needs), default=0),
        max((need.memory_mib for need in needs), default=0),
        others=tuple(dict(sorted(each for need in needs for each in need.others)).items()),
    )


@lru_cache(maxsize=4096)
def _parse(resources: tuple[tuple[str, str | float], ...]) -> Host:
    amounts = {name: _amount(text, 1000 if name == "cpu" else 1) for name, text in resources}
    return Host(
        amounts.get("cpu", 0),
        amounts.get("memory", 0) / MIB,
        amounts.get("pods", 0),
        tuple(sorted((name, n) for name, n in amounts.items() if n and name not in _NOT_OTHERS)),
    )


def _amount(text: str | float, scale: int) -> int:
    try:
        return max(0, math.ceil(parse_quantity(text).value * scale))
    except ValueError:  # The API server lets none through, and a fit does not depend on it.
        return 0
