"""Stands in for kube-scheduler's own filters. Like them, it knows nothing of gpubus's promises."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from msgspec.structs import replace

from consumers.placement.index import Flags
from consumers.placement.neighbours import Census
from consumers.placement.rules import Demands, demands_of, rule_refusal
from consumers.state.facts import KubeNode, summarize_node
from consumers.state.pods import GpuPod
from consumers.state.residents import Residents
from consumers.state.volumes import Volumes
from pipeline.host import Host
from pipeline.kube.objects import Node


class StockFilters:
    def __init__(self, nodes: Sequence[Node], volumes: Volumes) -> None:
        self._volumes = volumes
        self._nodes: dict[str, KubeNode] = {}
        self.residents = Residents(self._nodes)
        """The pods that are bound, or have passed and wait to be."""
        self.names = np.array([node.metadata.name for node in nodes], dtype=object)
        self.free = np.zeros((3, len(nodes)))
        """Each node's CPU, memory and pods."""
        self._positions = {name: position for position, name in enumerate(self.names.tolist())}
        self._accepted: dict[Demands, Flags] = {}
        for node in nodes:
            self.node_seen(node)

    def node_seen(self, node: Node) -> None:
        self._nodes[node.metadata.name] = summarize_node(node)
        self._accepted.clear()
        self.residents.relabelled()
        self._count(node.metadata.name)

    def put(self, uid: str, pod: GpuPod | None, node: str = "") -> None:
        for name in self.residents.put(
            uid, replace(pod.resident, node=node, bound=True) if pod else None
        ):
            self._count(name)

    def passing(self, pod: GpuPod) -> list[str]:
        demands = tuple(each for each in demands_of(pod, self._volumes) if each[0].stock)
        if demands not in self._accepted:
            refusals = [rule_refusal(demands, kube) for kube in self._nodes.values()]
            self._accepted[demands] = np.array([not each for each in refusals], np.bool_)
        short = np.logical_or(*pod.host.short_of(*self.free[:2])) | (self.free[2] < 1)
        names: list[str] = self.names[self._accepted[demands] & ~short].tolist()
        if pod.host.others:
            others = Host(others=pod.host.others)
            names = list(compress(names, (not others.exceeds(self._spare(n)) for n in names)))
        if (census := Census(self.residents)).matters(pod):
            names = [name for name in names if not census.refusal(pod, name)]
        return names

    def _spare(self, name: str) -> Host:
        return self._nodes[name].host - self.residents.used(name)

    def _count(self, name: str) -> None:
        spare, limited = self._spare(name), self._nodes[name].host.pods
        pods = spare.pods if limited else np.inf
        self.free[:, self._positions[name]] = spare.cpu_milli, spare.memory_mib, pods
