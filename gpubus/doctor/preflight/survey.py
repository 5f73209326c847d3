"""Reads a cluster that gpubus has yet to be installed in."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpubus.doctor.evidence import read_version
from gpubus.workloads.reading import api_groups
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.objects import KubeStruct, Named, Pod, Resources
from pipeline.kube.watch import LIVE_PODS, Page, list_of, pages
from pipeline.kube.webhooks import WEBHOOKS
from pipeline.manifests import GPU_PREFIXES
from pipeline.routing import review
from pipeline.routing.kin import may_follow

OPERATOR_LABEL = "nvidia.com/gpu.present"
GPU_LABELS = {
    OPERATOR_LABEL: "true",
    "kubernetes.azure.com/accelerator": "nvidia",
    "cloud.google.com/gke-gpu": "true",
    "eks.amazonaws.com/instance-gpu-manufacturer": "nvidia",
    "karpenter.k8s.aws/instance-gpu-manufacturer": "nvidia",
    "feature.node.kubernetes.io/pci-10de.present": "true",
    "gpushare": "true",
    "gpu": "on",
}
"""What the Operator, the clouds and the replaced systems put on a GPU node, the best first."""
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
PLUGIN = re.compile(r"(nvidia|hami|gpushare)\S*-device-plugin")
_NOTABLE = re.compile(rf"{PLUGIN.pattern}|cluster-autoscaler|dcgm-exporter")


class _NodeInfo(KubeStruct):
    container_runtime_version: str = ""
    os_image: str = ""


class _NodeStatus(KubeStruct):
    allocatable: Resources = msgspec.field(default_factory=dict)
    node_info: _NodeInfo = msgspec.field(default_factory=_NodeInfo)


class Node(Named):
    status: _NodeStatus = msgspec.field(default_factory=_NodeStatus)

    @property
    def labels(self) -> dict[str, str]:
        return self.metadata.labels or {}

    @property
    def offered(self) -> set[str]:
        return {name for name, amount in self.status.allocatable.items() if str(amount) != "0"}

    @property
    def has_gpus(self) -> bool:
        labelled = bool(self.labels.items() & GPU_LABELS.items())
        return labelled or any(name.startswith(GPU_PREFIXES) for name in self.offered)

    @property
    def time_sliced(self) -> bool:
        """Whether its plugin offers each card several times, by time-slicing or by MPS."""
        replicas = self.labels.get("nvidia.com/gpu.replicas", "1")
        return (
            replicas not in ("0", "1") or "cloud.google.com/gke-gpu-sharing-strategy" in self.labels
        )


class _Cdi(KubeStruct):
    enabled: bool = False
    nri_plugin_enabled: bool = False


class _OperatorSettings(KubeStruct):
    runtime_class: str = "nvidia"


class _PolicySpec(KubeStruct):
    cdi: _Cdi = msgspec.field(default_factory=_Cdi)
    operator: _OperatorSettings = msgspec.field(default_factory=_OperatorSettings)


class _PolicyStatus(KubeStruct):
    namespace: str = ""


class ClusterPolicy(KubeStruct):
    """The GPU Operator's settings."""

    spec: _PolicySpec = msgspec.field(default_factory=_PolicySpec)
    status: _PolicyStatus = msgspec.field(default_factory=_PolicyStatus)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    version: str
    api_groups: frozenset[str] = frozenset()
    nodes: list[Node] = field(default_factory=list)
    policy: ClusterPolicy | None = None
    runtime_classes: frozenset[str] = frozenset()
    webhooks: frozenset[str] = frozenset()
    storage_classes: dict[str, bool] = field(default_factory=dict)
    """Whether each is the default."""
    namespaces: dict[str, dict[str, str]] = field(default_factory=dict)
    """The labels of each."""
    gpu_pods: list[dict[str, Any]] = field(default_factory=list)
    gang_pods: list[dict[str, Any]] = field(default_factory=list)
    """With or without GPUs, those that another scheduler may start as a gang."""
    system_pods: list[Pod] = field(default_factory=list)
    """Those of device plugins, an autoscaler and DCGM's exporter."""

    @property
    def gpu_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.has_gpus]

    @property
    def platform(self) -> str | None:
        labels = {key for node in self.nodes for key in node.labels}
        signs = {
            "OpenShift": "security.openshift.io" in self.api_groups,
            "GKE": "-gke" in self.version,
            "EKS": "-eks" in self.version,
            "AKS": "kubernetes.azure.com/cluster" in labels,
            "k3s": "+k3s" in self.version,
            "RKE2": "+rke2" in self.version,
            "k0s": "+k0s" in self.version,
        }
        return next((name for name, seen in signs.items() if seen), None)


async def survey(client: KubeClient) -> Cluster:
    async def names(path: str) -> frozenset[str]:
        return frozenset(each.metadata.name for each in await list_of(client, path, Named))

    version = await read_version(client)
    namespaces = await list_of(client, "/api/v1/namespaces", Named)
    classes = await list_of(client, "/apis/storage.k8s.io/v1/storageclasses", Named)
    policies = await read_object(client, "/apis/nvidia.com/v1/clusterpolicies", Page[ClusterPolicy])
    cluster = Cluster(
        version=version,
        api_groups=frozenset(await api_groups(client)),
        nodes=await list_of(client, "/api/v1/nodes", Node),
        policy=policies.items[0] if policies and policies.items else None,
        runtime_classes=await names("/apis/node.k8s.io/v1/runtimeclasses"),
        webhooks=await names(WEBHOOKS),
        storage_classes={
            each.metadata.name: (each.metadata.annotations or {}).get(_DEFAULT_CLASS) == "true"
            for each in classes
        },
        namespaces={each.metadata.name: each.metadata.labels or {} for each in namespaces},
    )
    async for page in pages(client, "/api/v1/pods", dict[str, Any], {"fieldSelector": LIVE_PODS}):
        for manifest in page.items or ():
            if may_follow(pod := msgspec.convert(manifest, Pod)):
                cluster.gang_pods.append(manifest)
            if review(manifest).outcome != "untouched":
                cluster.gpu_pods.append(manifest)
            elif _NOTABLE.search(manifest["metadata"]["name"]):
                cluster.system_pods.append(pod)
    return cluster
