"""The order in which pods come, and the GPUs that they ask for."""

from collections.abc import Sequence
from functools import cache
from itertools import compress
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpubus.inputs.nodes import NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.nodes import PlayedNode
from pipeline.errors import UsageError
from pipeline.kube.selectors import rules_of, rules_text
from pipeline.manifests import GpushareUnit, read_request
from pipeline.request import ALL, GpuRequest, RequestError

MAX_PODS = 2_000_000
_ANYWHERE = {"node_selector": None, "affinity": None, "tolerations": ({"operator": "Exists"},)}


class Job(NamedTuple):
    listed: ListedPod
    gpus: float
    """What it asks for. A size in MiB counts as its part of the cluster's mean card."""


class Workload(NamedTuple):
    nodes: Sequence[NodeSpec]
    jobs: Sequence[Job]
    gpushare_unit: GpushareUnit = "GiB"

    @property
    def capacity(self) -> int:
        return sum(len(node.gpus) for node in self.nodes)


def in_file_order(
    nodes: Sequence[NodeSpec], pods: Sequence[ListedPod], unit: GpushareUnit = "GiB"
) -> Workload:
    sizes = [(gpu.memory_mib or 0) - (gpu.reserved_mib or 0) for n in nodes for gpu in n.gpus]
    if not sizes:
        raise UsageError("no node has a GPU; give at least one of them a card")
    mean_mib = fmean(sizes)
    return Workload(nodes, [Job(pod, _gpus(pod, mean_mib, unit)) for pod in pods], unit)


def asking_by_size(pods: Sequence[ListedPod], unit: GpushareUnit, model: str) -> str | None:
    """Names a pod that asks for an amount of memory, and would take a card of this model."""
    for listed in pods:
        request = _request(listed, unit)
        sized = request and any(ask.memory_mib is not None for ask in request.asks)
        if request and sized and request.cards.allows_model(model):
            return f"{listed.name[:200]} asks for memory by size"
    return None


def on_these_nodes(
    nodes: Sequence[NodeSpec], pods: Sequence[ListedPod], unit: GpushareUnit
) -> tuple[list[ListedPod], list[str]]:
    """The pods that these nodes would run, and what to say of the changes."""
    manifests = [PlayedNode(node).manifest() for node in nodes]

    @cache
    def accepted(rules: bytes) -> bool:
        return any(not rules_of(rules).obstacle(node) for node in manifests)

    with_gpus = [_request(listed, unit) is not None for listed in pods]
    # The file's nodes may be imagined ones, which stand for those that run GPU pods now.
    ours = {node.name for node in nodes} | {
        listed.pod.spec.node_name for listed in compress(pods, with_gpus)
    }
    kept, freed = [], 0
    for listed, gpus in zip(pods, with_gpus, strict=True):
        home, fits = listed.pod.spec.node_name, accepted(rules_text(listed.pod))
        if not (gpus or (home in ours if home else fits)):
            continue
        if not fits:
            spec = replace(listed.pod.spec, **_ANYWHERE)
            listed, freed = listed._replace(pod=replace(listed.pod, spec=spec)), freed + 1
        kept.append(listed)
    counts = {
        "without GPUs belong to other nodes, and are left out": len(pods) - len(kept),
        "match no node's labels and taints, and may go to any node": freed,
    }
    return kept, [f"{count} pod(s) {what}" for what, count in counts.items() if count]


def inflated(workload: Workload, ratio: float, seed: int) -> Workload:
    """Shuffle, then drop or repeat random pods until they ask for `ratio` times the capacity."""
    random, limit = np.random.default_rng(seed), ratio * workload.capacity + 1e-9
    listed = workload.jobs
    total = sum(job.gpus for job in listed)
    if not total:
        raise UsageError("--inflate needs a pod that asks for a GPU; add one, or drop the flag")
    if len(listed) * limit / total > MAX_PODS:
        raise UsageError(f"--inflate {ratio:g} would make over {MAX_PODS} pods; lower it")
    jobs = [listed[at] for at in random.permutation(len(listed))]
    if total > limit:
        while total > limit:
            total -= jobs.pop(random.integers(len(jobs))).gpus
    else:
        while total + (job := listed[int(random.integers(len(listed)))]).gpus <= limit:
            total += job.gpus
            name = f"{job.listed.name}-copy-{len(jobs) - len(listed) + 1}"
            jobs.append(Job(job.listed._replace(name=name), job.gpus))
    nodes = [workload.nodes[at] for at in random.permutation(len(workload.nodes))]
    return workload._replace(nodes=nodes, jobs=jobs)


def _request(listed: ListedPod, unit: GpushareUnit) -> GpuRequest | None:
    try:
        return read_request(listed.pod, unit)
    except RequestError:  # The placer will refuse it, and say why.
        return GpuRequest(())


def _gpus(listed: ListedPod, mean_mib: float, unit: GpushareUnit) -> float:
    request = _request(listed, unit)
    stages: dict[int, float] = {}
    for ask in request.asks if request else ():
        memory = ask.memory_percent / ALL if ask.memory_mib is None else ask.memory_mib / mean_mib
        for stage in ask.span.stages:
            stages[stage] = stages.get(stage, 0) + ask.count * min(1, max(memory, ask.cores / ALL))
    return max(stages.values(), default=0.0)
