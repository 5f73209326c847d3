"""CPU and memory, as kube-scheduler counts them."""

import math
from functools import lru_cache
from typing import Any

from msgspec import Struct

from pipeline.kube.objects import Pod, Resources
from pipeline.quantity import MIB, parse_quantity
from pipeline.request import container_spans


class Host(Struct, frozen=True, gc=False):
    """An amount of CPU and memory."""

    cpu_milli: int = 0
    memory_mib: int = 0

    def __add__(self, other: "Host") -> "Host":
        return Host(self.cpu_milli + other.cpu_milli, self.memory_mib + other.memory_mib)

    def __sub__(self, other: "Host") -> "Host":
        return Host(self.cpu_milli - other.cpu_milli, self.memory_mib - other.memory_mib)

    def short_of(self, cpu_milli: Any, memory_mib: Any) -> tuple[Any, Any]:
        """Whether this much free CPU, and memory, is too little: for numbers, or arrays of them."""
        return (
            (self.cpu_milli > cpu_milli) & (self.cpu_milli > 0),
            (self.memory_mib > memory_mib) & (self.memory_mib > 0),
        )

    def exceeds(self, free: "Host") -> bool:
        return any(self.short_of(free.cpu_milli, free.memory_mib))

    def shortfall(self, free: "Host") -> "Host":
        """By how much it exceeds what is free."""
        return Host(
            max(0, self.cpu_milli - max(0, free.cpu_milli)),
            max(0, self.memory_mib - max(0, free.memory_mib)),
        )


def read_host(resources: Resources | None) -> Host:
    return _parse(resources.get("cpu", 0), resources.get("memory", 0)) if resources else Host()


def host_need(pod: Pod) -> Host:
    """What kube-scheduler counts for the pod: its requests at their peak, and its overhead."""
    stages: dict[int, Host] = {}
    for container, span in container_spans(pod):
        need = read_host(container.resources.requests)
        for stage in span.stages:
            stages[stage] = stages[stage] + need if stage in stages else need
    whole = read_host(pod.spec.resources.requests) if pod.spec.resources else Host()
    peak = Host(
        whole.cpu_milli or max((need.cpu_milli for need in stages.values()), default=0),
        whole.memory_mib or max((need.memory_mib for need in stages.values()), default=0),
    )
    return peak + read_host(pod.spec.overhead)


@lru_cache(maxsize=4096)
def _parse(cpu: str | float, memory: str | float) -> Host:
    try:
        cores, size = parse_quantity(cpu).value, parse_quantity(memory).value
    except ValueError:  # The API server lets none through, and a fit does not depend on it.
        return Host()
    return Host(max(0, math.ceil(cores * 1000)), max(0, math.ceil(size / MIB)))
