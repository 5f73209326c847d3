"""openb in file order, with pods without GPUs on a model of the default scheduler."""

import argparse
import sys
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.waiting import print_header, print_row
from consumers.placement.policies import make_policy
from consumers.placement.scarce_cpu import is_tainted, scarcity
from gpubus.inputs.nodes import load_nodes
from gpubus.inputs.pods import ListedPod, load_pods
from gpubus.replay.cluster import Cluster, Placement
from gpubus.replay.workload import Workload, in_file_order
from pipeline.errors import GpubusError
from pipeline.host import host_need
from pipeline.kube.objects import Metadata, Pod
from pipeline.request import DEFAULT_POLICY
from pipeline.routing import CPU_TAINT

_PODS_A_ROUND = 250
"""About as many as come in a live run between two rounds of tainting."""
_TAINT_WEIGHT = 3


class TwoSchedulers(Cluster):
    """The default one scores a sample of the nodes by free room, balance and taints."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload.nodes, make_policy(DEFAULT_POLICY))
        self._total = self.stock.free[:2].copy()
        self._chance, self._next_node = np.random.default_rng(1), 0
        self.tainted = np.zeros(len(self.stock.names), bool)

    def retaint(self) -> None:
        rounds = scarcity(self.view)
        try:
            while True:
                next(rounds)
        except StopIteration as end:
            self.tainted = np.isin(self.stock.names, list(end.value.short))
        for (name, node), wanted in zip(self.nodes.items(), self.tainted, strict=True):
            if is_tainted(self.view, name) != wanted:
                manifest = node.manifest()
                manifest.spec = replace(manifest.spec, taints=(CPU_TAINT,) * int(wanted))
                self.view.node_seen(manifest)

    def place_plain(self, listed: ListedPod) -> Placement:
        self._count += 1
        uid, need, count = str(self._count), host_need(listed.pod), len(self.stock.names)
        left = self.stock.free[:2] - [[need.cpu_milli], [need.memory_mib]]
        in_turn = np.roll(np.arange(count), -self._next_node)
        enough = max(100, count * max(5, 50 - count // 125) // 100)
        if not len(found := in_turn[(left[:, in_turn] >= 0).all(axis=0)][:enough]):
            return Placement(uid)
        self._next_node = (found[-1] + 1) % count
        cpu, memory = left[:, found] / self._total[:, found]
        scores = (50 * (cpu + memory)) // 1 + (100 - 50 * abs(cpu - memory)) // 1
        scores -= 100 * _TAINT_WEIGHT * self.tainted[found]
        node = str(self.stock.names[self._chance.choice(found[scores == scores.max()])])
        pod = Pod(Metadata(name=uid, uid=uid), replace(listed.pod.spec, node_name=node))
        self._apply_pod(pod)
        return Placement(uid, node)


def measure(workload: Workload, *, steer: bool) -> tuple[float, set[int]]:
    """The percentage allocated, and the positions of the plain pods that were refused."""
    cluster, gpus, refused = TwoSchedulers(workload), 0.0, set()
    for position, job in enumerate(workload.jobs):
        if steer and not position % _PODS_A_ROUND:
            cluster.retaint()
        if job.gpus:
            gpus += cluster.place(job.listed).gpus
        elif not cluster.place_plain(job.listed).node:
            refused.add(position)
    return 100 * gpus / workload.capacity, refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the folder of the openb CSVs")
    parser.add_argument("--lists", nargs="+", default=["default", "cpu250", "gpushare100"])
    args = parser.parse_args()
    nodes = load_nodes(args.trace / "openb_node_list_gpu_node.csv")
    print_header("List", "Allocated", "Steered", "Plain pods refused", "Steered", "Newly refused")
    for name in args.lists:
        workload = in_file_order(nodes, load_pods(args.trace / f"openb_pod_list_{name}.csv"))
        (before, were), (after, are) = (measure(workload, steer=steer) for steer in (False, True))
        print_row(name, f"{before:.2f}%", f"{after:.2f}%", len(were), len(are), len(are - were))


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"plain_pods: {error}")
