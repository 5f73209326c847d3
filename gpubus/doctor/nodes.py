"""Checks of the GPU nodes: their leases, their cards, and plugins in the agent's way."""

import re
from collections import defaultdict
from collections.abc import Iterator

from consumers.state.refusals import Refusal
from gpubus.doctor.evidence import Evidence, component
from gpubus.doctor.findings import Finding, known, some
from pipeline.errors import GpubusError
from pipeline.kube.objects import Node
from pipeline.protection import Protection
from pipeline.request import GPU_RESOURCE

_CARDS_NAMED = 10
_AGENT_LOG = "read the log of the agent there"
_CURES: dict[str, str] = {
    Refusal.AGENT_SILENT: f"{_AGENT_LOG}; it goes silent if it cannot read NVML or the kubelet",
    Refusal.AGENT_STOPPING: "wait for the new agent",
    Refusal.NO_HANDOVER: f"{_AGENT_LOG}, or its pod's events, which name cause and cure",
    Refusal.NOT_READY: "see kubectl describe node",
    Refusal.BUS_OUTAGE: "bring Kafka back",
    Refusal.NO_PLUGIN: "run NVIDIA's device plugin there, or put the agent in share mode",
    Refusal.UNBOOKED_POD: "delete the GPU pods that got there without gpubus; see gpubus top pod",
}
_PROTECTIONS: dict[str, str] = {
    Protection.MIG: "MIG holds each pod to its instance",
    Protection.DRIVER: "the driver holds each pod to its share",
    Protection.MPS: "MPS stops accidents, but the driver sets no limit",
    Protection.EVICTION: "only eviction protects a share, which takes seconds",
    Protection.NONE: "nothing protects a share",
}
_PLUGINS = {
    re.compile(r"hami\S*-device-plugin"): "uninstall HAMi, as docs/migrating.md describes",
    re.compile(r"gpushare-device-plugin"): "remove the node's label gpushare",
    re.compile(r"nvidia(-gpu)?-device-plugin"): (
        "label the node nvidia.com/gpu.deploy.device-plugin=false if the GPU Operator runs it, "
        "or else keep its DaemonSet off the node; or put the agent in observe mode"
    ),
}


def leases(evidence: Evidence) -> Iterator[Finding]:
    reported = known(evidence.gpu_nodes)
    closed = defaultdict(list)
    for node in reported:
        if node.refusal:
            closed[node.refusal].append(node.name)
    for refusal, names in closed.items():
        cure = _CURES.get(refusal, _AGENT_LOG)
        yield Finding("problem", f"{some(names)}: {refusal}", cure)
    has_gpus = {node.metadata.name for node in known(evidence.nodes) if _has_gpus(node)}
    cure = "check the agent's nodeSelector and tolerations, and its log"
    if not reported:
        yield Finding("problem", "no agent has reported", cure)
    elif unseen := has_gpus - {node.name for node in reported}:
        yield Finding("warning", f"no agent has reported for {some(unseen)}", cure)
    yield Finding("ok", f"all {len(reported)} GPU node(s) are alive")


def cards(evidence: Evidence) -> Iterator[Finding]:
    """A failed card is a problem while pods are on it. It has no row if all are well."""
    failed = [(n, gpu) for n in known(evidence.gpu_nodes) for gpu in n.gpus if not gpu.healthy]
    failed.sort(key=lambda each: not each[1].pods)
    for node, gpu in failed[:_CARDS_NAMED]:
        text = f"GPU {gpu.index} of {node.name} has failed: {gpu.fault}"
        card = f"{node.name} --gpu {gpu.index}"
        cure = f"reset or replace it, and then run gpubus uncordon {card}"
        if gpu.pods:
            text += f". Still on it: {some(gpu.pods)}"
            yield Finding("problem", text, f"run gpubus drain {card}; {cure}")
        else:
            yield Finding("warning", f"{text}. No pod is on it", cure)
    if rest := failed[_CARDS_NAMED:]:
        text = f"{len(rest)} more card(s) have failed, on {some({node.name for node, _ in rest})}"
        yield Finding("warning", text, "see gpubus top node -d")


def protection(evidence: Evidence) -> Iterator[Finding]:
    """It has a row for each level and cause, and none where no node is shared."""
    groups = defaultdict(list)
    for node in known(evidence.gpu_nodes):
        if node.protection:
            groups[node.protection, node.protection_note].append(node.name)
    for (level, note), names in groups.items():
        text = f"{some(names)}: {_PROTECTIONS.get(level, level)}" + (f", as {note}" if note else "")
        if level == Protection.NONE:
            cure = "use driver 615 or MPS, or keep server.evictOverusers and the agent's hostPID on"
            yield Finding("warning", text, cure)
        else:
            yield Finding("ok", text)


def plain_pods(evidence: Evidence) -> Iterator[Finding]:
    """It has a row only when there is something to advise."""
    status = evidence.status
    if not isinstance(status, GpubusError) and status.starved_nodes:
        text = (
            f"pods without GPUs hold the CPU that free cards need on {some(status.starved_nodes)}"
        )
        yield Finding("warning", text, "set server.steerPlainPods, or --steer-plain-pods")


def _has_gpus(node: Node) -> bool:
    labelled = (node.metadata.labels or {}).get("nvidia.com/gpu.present") == "true"
    return labelled or str(node.status.allocatable.get(GPU_RESOURCE, 0)) != "0"


def plugins(evidence: Evidence) -> Iterator[Finding]:
    pods, reported = known(evidence.workloads), known(evidence.gpu_nodes)
    # An agent in share mode does not start beside another plugin, so it may never have reported.
    agents = {pod.spec.node_name for pod in pods if component(pod) == "agent"}
    observed = {node.name for node in reported if node.mode == "observe" and node.alive}
    shared = (agents | {node.name for node in reported if node.mode == "share"}) - observed
    shared -= {
        pod.spec.node_name
        for pod in pods
        if any("--mode=observe" in container.args for container in pod.spec.containers)
    }
    rivals = defaultdict(set)
    for pod in pods:
        cure = next((c for name, c in _PLUGINS.items() if name.search(pod.metadata.name)), None)
        if cure and pod.spec.node_name in shared:
            owner = f"{pod.metadata.namespace}/{pod.metadata.name.rpartition('-')[0]}"
            rivals[owner, cure].add(pod.spec.node_name)
    for (owner, cure), names in rivals.items():
        yield Finding("problem", f"{owner} hands out the same cards on {some(names)}", cure)
    yield Finding("ok", "no other device plugin runs on a share node")
