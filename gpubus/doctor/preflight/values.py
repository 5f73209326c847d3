"""The chart's values that a cluster needs. docs/platforms.md is the user's side of this file."""

import re
from typing import Any

from consumers.compat.crds import GROUP
from gpubus.doctor.preflight.survey import GPU_LABELS, OPERATOR_LABEL, Cluster
from pipeline.manifests import GpushareUnit
from pipeline.request import SCHEDULER_NAME

_OPERATOR_NAMESPACES = ["gpu-operator", "nvidia-gpu-operator"]
_REPLACED = re.compile(r"hami|gpushare|nos-|gpu-scheduler")
"""Schedulers whose work gpubus takes over."""


def chart_values(cluster: Cluster) -> dict[str, Any]:
    """The values that must differ from the chart's defaults."""
    agent: dict[str, Any] = {"mode": "observe"}
    webhook: dict[str, Any] = {"routing": "opt-in"}
    values: dict[str, Any] = {"agent": agent, "webhook": webhook}
    if (label := gpu_label(cluster)) not in (None, OPERATOR_LABEL):
        agent["nodeSelector"] = {OPERATOR_LABEL: None, label: GPU_LABELS[label]}
    if (name := runtime_class(cluster)) != "nvidia":
        agent["runtimeClassName"] = name
    if cluster.platform == "GKE" and not cluster.policy:  # Its nodes have no container toolkit.
        agent["driverRoot"] = "/home/kubernetes/bin/nvidia"
    if cluster.platform == "k0s":
        agent["kubeletDir"] = "/var/lib/k0s/kubelet"
    if cluster.platform == "GKE":  # Its firewall lets the API server reach few ports.
        values["server"] = {"tlsPort": 10250}
    if (ignored := ignored_namespaces(cluster)) != _OPERATOR_NAMESPACES:
        webhook["ignoredNamespaces"] = ignored
    if schedulers := left_schedulers(cluster):
        webhook["leaveSchedulers"] = schedulers
    if unit := gpushare_unit(cluster):
        values["gpushare"] = {"compat": True, "unit": unit}
    if GROUP in cluster.api_groups and "gpubus" not in cluster.webhooks:
        values["mirror"] = {"installCrds": False}
    return values


def gpu_label(cluster: Cluster) -> str | None:
    """A label that every GPU node has."""
    nodes = cluster.gpu_nodes
    shared = (k for k, v in GPU_LABELS.items() if all(node.labels.get(k) == v for node in nodes))
    return next(shared, None)


def runtime_class(cluster: Cluster) -> str:
    """The RuntimeClass that brings the driver into the agent, or "" for the default runtime."""
    spec = cluster.policy.spec if cluster.policy else None
    runtimes = [node.status.node_info.container_runtime_version for node in cluster.gpu_nodes]
    # Then the Operator installs a hook and no handler, though the class exists.
    if spec and not spec.cdi.enabled and any(each.startswith("cri-o") for each in runtimes):
        return ""
    name = spec.operator.runtime_class if spec else "nvidia"
    return name if name in cluster.runtime_classes else ""


def ignored_namespaces(cluster: Cluster) -> list[str]:
    own = cluster.policy.status.namespace if cluster.policy else ""
    return list(dict.fromkeys(filter(None, [*_OPERATOR_NAMESPACES, own])))


def other_schedulers(cluster: Cluster) -> list[str]:
    named = {pod["spec"].get("schedulerName") for pod in cluster.gpu_pods}
    return sorted(named - {None, "default-scheduler", SCHEDULER_NAME})


def left_schedulers(cluster: Cluster) -> list[str]:
    return [name for name in other_schedulers(cluster) if not _REPLACED.search(name)]


def gpushare_unit(cluster: Cluster) -> GpushareUnit | None:
    """The memory unit of gpushare's plugin, if it runs."""
    for pod in cluster.system_pods:
        if "gpushare" in pod.metadata.name:
            line = " ".join(w for each in pod.spec.containers for w in (*each.command, *each.args))
            return "MiB" if re.search(r"memory-unit[= ]MiB", line) else "GiB"
    return None
