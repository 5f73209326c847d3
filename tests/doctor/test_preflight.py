"""`gpubus doctor --preflight`: platforms as their objects show them, and a real API server."""

import contextlib
import json

import msgspec
import pytest
import yaml

from consumers.compat.crds import GROUP
from deploy.chart_files import CHART
from gpubus.doctor.preflight.checks import OLDEST_MINOR, examine
from gpubus.doctor.preflight.survey import Cluster, ClusterPolicy, Node
from gpubus.doctor.preflight.values import chart_values
from gpubus.doctor.preflight.workloads import differences
from pipeline.kube.client import ApiError
from tests.chart.helm import render
from tests.chart.test_chart import flags_of, pod_of
from tests.support.cluster import PODS
from tests.support.manifests import container, decoded, pod
from tests.support.servers import until

PRESENT = "nvidia.com/gpu.present"
OPERATOR = {PRESENT: "true"}
OPERATOR_NAMESPACES = ["gpu-operator", "nvidia-gpu-operator"]


def node(labels, runtime="containerd://2.0.5", name="a", system="Ubuntu"):
    info = {"containerRuntimeVersion": runtime, "osImage": system}
    status = {"allocatable": {"nvidia.com/gpu": "8"}, "nodeInfo": info}
    return msgspec.convert({"metadata": {"name": name, "labels": labels}, "status": status}, Node)


def policy(namespace="gpu-operator", runtime_class="nvidia", **cdi):
    spec = {"cdi": cdi, "operator": {"runtimeClass": runtime_class}}
    return msgspec.convert({"spec": spec, "status": {"namespace": namespace}}, ClusterPolicy)


def cluster(version="v1.34.3", **fields):
    usual = {
        "nodes": [node(OPERATOR)],
        "runtime_classes": {"nvidia"},
        "storage_classes": {"disk": True},
    }
    return Cluster(version=version, **usual | fields)


def system_pod(name, *arguments):
    return decoded(pod(name, container() | {"args": arguments}, spec={"nodeName": "a"}))


def placed_by(scheduler):
    return pod(spec={"schedulerName": scheduler}, gpu=1)


CRI_O = [node(OPERATOR, "cri-o://1.33.2")]
EKS_LABEL, AKS_LABEL = "eks.amazonaws.com/instance-gpu-manufacturer", "kubernetes.azure.com/accelerator"  # fmt: skip
PLATFORMS = {
    "the Operator with CDI": (cluster(policy=policy(enabled=True)), {}, {}),
    "the Operator without CDI": (cluster(policy=policy()), {}, {}),
    "the Operator under other names": (cluster(policy=policy("gpus", "nv"), runtime_classes={"nv"}), {"agent.runtimeClassName": "nv", "webhook.ignoredNamespaces": [*OPERATOR_NAMESPACES, "gpus"]}, {}),
    "CDI and no class": (cluster(policy=policy(enabled=True), runtime_classes=set()), {"agent.runtimeClassName": ""}, {"runtime": "warning"}),
    "the Operator's NRI mode": (cluster(policy=policy(enabled=True, nriPluginEnabled=True), runtime_classes=set()), {"agent.runtimeClassName": ""}, {"runtime": "problem"}),
    "OpenShift with CDI": (cluster(policy=policy(enabled=True), nodes=CRI_O, api_groups={"security.openshift.io"}), {}, {}),
    "CRI-O without CDI": (cluster(policy=policy(), nodes=CRI_O), {"agent.runtimeClassName": ""}, {}),
    "EKS": (cluster("v1.33.1-eks-595af52", nodes=[node({EKS_LABEL: "nvidia"})], runtime_classes=set(), api_groups={"karpenter.sh"}), {"agent.runtimeClassName": "", "agent.nodeSelector": {PRESENT: None, EKS_LABEL: "nvidia"}}, {"runtime": "warning", "autoscaler": "warning"}),
    "Bottlerocket": (cluster("v1.33.1-eks-595af52", nodes=[node(OPERATOR, system="Bottlerocket OS 1.40.0")]), {}, {"nodes": "warning"}),
    "AKS": (cluster(nodes=[node({AKS_LABEL: "nvidia", "kubernetes.azure.com/cluster": "c"})], runtime_classes=set()), {"agent.runtimeClassName": "", "agent.nodeSelector": {PRESENT: None, AKS_LABEL: "nvidia"}}, {"runtime": "warning"}),
    "GKE with the Operator": (cluster("v1.33.2-gke.1111000", policy=policy(enabled=True)), {"server.tlsPort": 10250}, {}),
    "stock GKE": (cluster("v1.33.2-gke.1111000", runtime_classes=set()), {"server.tlsPort": 10250, "agent.runtimeClassName": "", "agent.driverRoot": "/home/kubernetes/bin/nvidia"}, {"runtime": "warning"}),
    "k3s with unlabelled nodes": (cluster("v1.32.5+k3s1", nodes=[node({})]), {}, {"nodes": "warning"}),
    "no StorageClass": (cluster(storage_classes={}), {}, {"storage": "warning"}),
    "no default StorageClass": (cluster(storage_classes={"disk": False}), {}, {"storage": "warning"}),
    "k0s": (cluster("v1.33.2+k0s"), {"agent.kubeletDir": "/var/lib/k0s/kubelet"}, {}),
    "gpushare in MiB": (cluster(system_pods=[system_pod("gpushare-device-plugin-ds-x", "--memory-unit=MiB")]), {"gpushare.compat": True, "gpushare.unit": "MiB"}, {}),
    "HAMi and Volcano": (cluster(webhooks={"hami-webhook"}, gpu_pods=[placed_by("hami-scheduler"), placed_by("volcano")]), {"webhook.leaveSchedulers": ["volcano"]}, {"plugins": "warning", "workloads": "warning"}),
    "nvidia-gpu-scheduler's definitions": (cluster(api_groups={GROUP}), {"mirror.installCrds": False}, {}),
    "our own definitions": (cluster(api_groups={GROUP}, webhooks={"gpubus"}), {}, {"cluster": "warning"}),
    "DCGM on MIG": (cluster(nodes=[node(OPERATOR | {"nvidia.com/mig.config": "all-balanced"})], system_pods=[system_pod("nvidia-dcgm-exporter-x")]), {}, {"plugins": "warning"}),
    "no GPU": (cluster(nodes=[]), {}, {"nodes": "problem"}),
}  # fmt: skip


@pytest.mark.parametrize(("found", "needs", "levels"), PLATFORMS.values(), ids=list(PLATFORMS))
async def test_each_platform_gets_its_values_and_the_chart_takes_them(found, needs, levels):
    values = chart_values(found)
    flat = {f"{part}.{key}": value for part in values for key, value in values[part].items()}
    assert flat == {"agent.mode": "observe", "webhook.routing": "opt-in"} | needs
    findings = [each for each in examine(found, differences(found)) if each.level != "ok"]
    assert {each.check: each.level for each in findings if each.cure} == levels

    objects = await render(values, version=found.version)
    assert flags_of(objects, "Deployment", "server")["routing"] == "opt-in"
    agent = pod_of(objects, "DaemonSet", "agent-observe")["spec"]
    assert agent.get("runtimeClassName") in (None, *found.runtime_classes)
    if "nodes" not in levels:
        selector = agent["nodeSelector"].items() - {("kubernetes.io/os", "linux")}
        assert selector
        assert selector <= found.nodes[0].labels.items()


def test_it_admits_the_versions_that_the_chart_does():
    assert f'">=1.{OLDEST_MINOR}.0-0"' in (CHART / "Chart.yaml").read_text()
    first = [examine(cluster(f"v1.{OLDEST_MINOR - n}.2"), [])[0].level for n in (0, 1)]
    assert first == ["ok", "problem"]


@contextlib.asynccontextmanager
async def operator(api):
    """The Operator's definition, with no schema, and a policy."""
    crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "nvidia.com",
        "scope": "Cluster",
        "names": {"plural": "clusterpolicies", "kind": "ClusterPolicy"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    name = "clusterpolicies.nvidia.com"
    await api.call("POST", crds, {"metadata": {"name": name}, "spec": spec})
    made = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}}
    made |= {"spec": {"cdi": {"enabled": True}}, "status": {"namespace": "gpus"}}

    async def created():
        with contextlib.suppress(ApiError):
            return await api.call("POST", "/apis/nvidia.com/v1/clusterpolicies", made)

    try:
        await until(created)
        yield
    finally:
        await api.call("DELETE", f"{crds}/{name}")


async def test_it_lists_the_workloads_that_would_fare_differently(api, command, tmp_path):
    assert "no node offers a GPU" in await command("doctor --preflight", 1, printing=True)
    for name, replicas in {"plain": "1", "sliced": "4"}.items():
        labels = OPERATOR | {"nvidia.com/gpu.replicas": replicas}
        await api.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})

    def with_devices(name, devices):
        variables = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": devices}]}
        return pod(name, container(gpu=1) | variables)

    replicas = [with_devices(f"web-5d9-{n}", "0") for n in range(2)]
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d9", "uid": "u"}
    for each in replicas:
        each["metadata"] |= {"ownerReferences": [owner], "labels": {"pod-template-hash": "5d9"}}
    on_nodes = {
        "plain": [*replicas, with_devices("all", "all"), pod("fine", gpu=1), pod("cpu"), placed_by("volcano")],
        "sliced": [pod("slice", gpu=1), pod("sized", gpu=1, mem=1024)],
    }  # fmt: skip
    for name, manifests in on_nodes.items():
        for manifest in manifests:
            await api.call("POST", PODS, manifest)
            named = {"metadata": {"name": manifest["metadata"]["name"]}, "target": {"name": name}}
            await api.call("POST", f"{PODS}/{named['metadata']['name']}/binding", named)
    await api.call("POST", PODS, pod("pinned", spec={"nodeName": "plain"}, gpu=1))
    before = json.loads(await api.call("GET", PODS))["items"]

    file = tmp_path / "values.yaml"
    async with operator(api):
        found = await command.json(f"doctor --preflight --write-values {file}")
        table = await command.words("doctor --preflight")
        assert "name a new file" in await command(f"doctor --preflight --write-values {file}", 2)
    print(table)
    assert [(row["workload"], row["pods"], row["outcome"]) for row in found["workloads"]] == [
        ("Deployment/web", 2, "refused"),
        ("Pod/pinned", 1, "refused"),
        ("Pod/all", 1, "changed"),
        ("Pod/p", 1, "left-out"),
        ("Pod/slice", 1, "changed"),
    ]
    assert "8 GPU pod(s); if routed, 3 would be refused and 2 changed" in table
    assert "the GPU Operator with CDI on" in table
    assert "routing: opt-in" in table
    assert yaml.safe_load(file.read_text()) == found["values"]
    assert found["values"]["webhook"]["ignoredNamespaces"] == [*OPERATOR_NAMESPACES, "gpus"]
    assert json.loads(await api.call("GET", PODS))["items"] == before
