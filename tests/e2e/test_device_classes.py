"""Shares beside NVIDIA's DeviceClass, with the gate that is on by default from Kubernetes 1.36."""

import json

import pytest

from tests.support.manifests import container, gang_labels, pod
from tests.support.servers import until

CARD = {"model": "X", "memory_mib": 16384}
NODES = [
    {"name": "shared", "gpus": [CARD] * 4},
    {"name": "small", "gpus": [CARD]},
    {"name": "sliced", "gpus": [{"model": "NVIDIA H100 80GB HBM3", "mig": True}]},
    {"name": "watched", "mode": "observe", "gpus": [CARD]},
]
DRA = "/apis/resource.k8s.io/v1"
MIG = "nvidia.com/mig-1g.10gb"


@pytest.fixture(scope="module", autouse=True)
def _gate():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUBUS_KUBERNETES_FEATURE_GATES", "DRAExtendedResource=true")
        yield


def device_class(driver, resource=None):
    selectors = [{"cel": {"expression": f"device.driver == '{driver}'"}}]
    spec = {"selectors": selectors, "extendedResourceName": resource}
    return {"metadata": {"name": driver}, "spec": spec}


@pytest.fixture
async def beside_nvidia(cluster):
    made = device_class("gpu.nvidia.com", "nvidia.com/gpu")
    stored = json.loads(await cluster.api.call("POST", f"{DRA}/deviceclasses", made))
    assert stored["spec"]["extendedResourceName"]  # Without the gate, the field is dropped.
    yield cluster
    await cluster.api.call("DELETE", f"{DRA}/deviceclasses")


async def offer(cluster, driver, node, resource=None):
    """A class of devices, and one such device on this node."""
    await cluster.api.call("POST", f"{DRA}/deviceclasses", device_class(driver, resource))
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": [{"name": "d0"}]}
    await cluster.api.call("POST", f"{DRA}/resourceslices", {"metadata": {"name": driver}, "spec": spec})  # fmt: skip


async def claiming(cluster, name, driver, **limits):
    """Creates a pod with a claim of its own name."""
    request = {"name": "r", "exactly": {"deviceClassName": driver}}
    claim = {"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}
    await cluster.api.call("POST", f"{DRA}/namespaces/default/resourceclaims", claim)
    claims = {"resourceClaims": [{"name": "net", "resourceClaimName": name}]}
    await cluster.create(pod(name, spec=claims | {"schedulerName": "gpubus"}, **limits))


async def allocated(cluster):
    """The pod and the driver of each device that a claim has."""
    return sorted(
        (claim["status"]["reservedFor"][0]["name"], device["driver"])
        for claim in await cluster.items(f"{DRA}/resourceclaims")
        for device in claim["status"]["allocation"]["devices"]["results"]
    )


async def listed(cluster, node):
    status = json.loads(await cluster.api.call("GET", f"/api/v1/nodes/{node}"))["status"]
    assert status["capacity"] == status["allocatable"]
    return {name for name in status["capacity"] if "/" in name} - {"nvidia.com/gpu"}


async def set_amount(cluster, node, resource, amount):
    status = {"capacity": {resource: amount}, "allocatable": {resource: amount}}
    await cluster.api.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": status})


async def test_every_syntax_is_scheduled(beside_nvidia):
    cluster = beside_nvidia
    sizes = {
        "hami": (pod(mem="2Gi", cores=10, on="shared"), 2048),
        "percent": (pod(percent=25, on="shared"), 4096),
        "gpushare": (pod(gpushare=3, on="shared", **{"aliyun.com/gpu-core.percentage": 10}), 3072),
        "nos": (pod(on="shared", **{"nvidia.com/gpu-5gb": 1}), 5120),
        "kai": (pod(annotations={"gpu-memory": "700"}, on="shared"), 700),
        "named": (pod(mem=900, on="shared", spec={"schedulerName": "gpubus"}), 900),
        "init": (pod(gpu=1, on="shared", init=[container("i", **{"nvidia.com/gpu-1gb": 1})]), 16384),
        "whole": (pod(gpu=1, on="watched"), None),
        "mig": (pod(**{MIG: 1}), None),
    }  # fmt: skip
    for name, (manifest, _) in sizes.items():
        await cluster.create(manifest | {"metadata": manifest["metadata"] | {"name": name}})
    for name, (_, size) in sizes.items():
        await until(lambda name=name: cluster.node_of(name))
        assert size is None or (await cluster.bound(name))["main"][0][1] == size
    assert await listed(cluster, "watched") == set()

    # The listed profile must not be taken for one that NVIDIA's plugin offers.
    _, plan = await cluster.http("/v1/plan", {"pods": [pod("planned", **{MIG: 1})]})
    assert json.loads(plan)["pods"][0]["node"] == "sliced"
    await cluster.create(pod("again", **{MIG: 1}))
    assert await until(lambda: cluster.node_of("again")) == "sliced"


async def test_a_mixed_gang_starts_and_a_share_preempts(stack, beside_nvidia):
    cluster = beside_nvidia
    members = [
        pod("whole", gpu=1, on="shared"),
        pod("share", on="shared", **{"nvidia.com/gpu-7gb": 1}),
        pod("head", spec={"schedulerName": "gpubus"}),
    ]
    for member in members:
        member["metadata"]["labels"] = gang_labels("mixed", 3)
    await cluster.create(*members, pod("low", mem=12000, on="small"))
    for name in ("whole", "share", "head", "low"):
        await until(lambda name=name: cluster.node_of(name))

    stack.kubectl("create", "priorityclass", "high", "--value=100")
    await cluster.create(pod("high", mem=12000, on="small", spec={"priorityClassName": "high"}))
    assert await cluster.bound("high") == {"main": [(0, 12000)]}
    assert "low" not in [each["metadata"]["name"] for each in await cluster.items()]


async def test_a_share_starts_only_with_its_other_devices(cluster):
    """A network card's class has the same effect on shares as NVIDIA's."""
    await offer(cluster, "imex.example.com", "small")
    await offer(cluster, "nic.example.com", "small", "example.com/nic")
    await claiming(cluster, "first", "imex.example.com", mem=1000, **{"example.com/nic": 1})
    await cluster.bound("first")
    assert await allocated(cluster) == [("first", "imex.example.com"), ("first", "nic.example.com")]
    assert await cluster.node_of("first") == "small"

    await claiming(cluster, "second", "imex.example.com", mem=1000)
    await claiming(cluster, "no-gpu", "imex.example.com")
    await cluster.create(pod("nic", mem=1000, **{"example.com/nic": 1}))
    for name in ("second", "no-gpu", "nic"):
        await cluster.refused(name, "cannot allocate all claims")

    async def explained():  # The event can come before the condition that the server reads.
        cause = json.loads((await cluster.http("/v1/why?pod=default/second"))[1])["cause"]
        return "resource claims cannot be allocated" in (cause or "")

    await until(explained)
    await cluster.api.call("DELETE", f"{DRA}/deviceclasses")


async def test_nodes_are_mended_and_keep_nothing_once_the_class_has_gone(beside_nvidia):
    cluster = beside_nvidia

    async def amount():
        node = json.loads(await cluster.api.call("GET", "/api/v1/nodes/small"))
        return node["status"]["allocatable"].get("nvidia.com/gpumem")

    async def usable():
        return await amount() not in (None, "0")

    await until(usable)
    await set_amount(cluster, "small", "nvidia.com/gpumem", "0")  # As a reinstalled kubelet does.
    await until(usable)

    # Another plugin's resource stays for as long as the kubelet has any of it.
    await set_amount(cluster, "small", "nvidia.com/mig-2g.20gb", "3")
    await set_amount(cluster, "small", "nvidia.com/mig-3g.40gb", "0")
    await cluster.api.call("DELETE", f"{DRA}/deviceclasses")

    async def tidy():
        return await listed(cluster, "small") == {"nvidia.com/mig-2g.20gb"}

    await until(tidy)
