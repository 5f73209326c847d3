"""A plan promises nothing that the cluster would refuse, and names what it did not judge."""

from unittest import mock

import pytest

from consumers.api import plan
from consumers.placement.policies import make_policy
from gpubus.inputs.workloads import load_manifests
from pipeline.events import encode
from pipeline.kube.templates import pod_of
from pipeline.routing import RoutingSettings
from tests.support.manifests import pod
from tests.support.usage import sample
from tests.support.world import World, kube_node

HOST = {"cpu": "8", "memory": "64Gi", "rdma/hca": "2"}
UNBOUND = "plan could not judge its volumes, whose claims are missing or not bound"
IGNORED = {"metadata": {"name": "theirs", "labels": {"gpubus.io/webhook": "ignore"}}}


def cluster():
    world = World()
    world.add_node("a", 30000, 30000, host=HOST)
    world.add_node("b", 15000, host=HOST | {"rdma/hca": "0"})
    return world


async def planned(world, *manifests, quotas=(), running=(), **asked):
    listed = {
        "nodes": [kube_node("a", host=HOST), kube_node("b", host=HOST | {"rdma/hca": "0"})],
        "namespaces": [IGNORED],
        "resourcequotas": quotas,
        "pods": running,
    }

    async def list_all(client, path, fields=""):
        return [encode(each) for each in listed[path.rpartition("/")[2]]]

    planning = plan.Planning(
        world.view, None, lambda: make_policy("binpack"), world.scheduler, RoutingSettings()
    )
    question = plan.Question(pods=[encode(pod_of(m | {"kind": "Pod"})) for m in manifests], **asked)
    with mock.patch.object(plan, "list_all", list_all):
        return await planning._plan(question)


def asking(requests):
    manifest = pod(mem=100, cpu=1)
    manifest["spec"]["containers"][0]["resources"]["requests"] = requests
    return manifest


REFUSED = {
    "two sizes": (pod(mem=1, percent=1), "the webhook would deny it"),
    "a preset node": (pod(mem=1, spec={"nodeName": "a"}), "spec.nodeName skips the scheduler"),
    "no quantity": (pod(mem=1, memory="4000GB"), "'4000GB' is not a quantity"),
    "above its limit": (asking({"cpu": "2"}), "request of cpu is above its limit"),
    "no limit": (asking({"rdma/hca": "1"}), "rdma/hca needs a limit"),
    "a capital": (pod("Big", mem=1), "only lower-case letters"),
    "no domain": (pod(mem=1, gpus=1), "there is no resource gpus"),
}


@pytest.mark.parametrize(("manifest", "phrase"), REFUSED.values(), ids=list(REFUSED))
async def test_a_pod_that_would_not_be_created(manifest, phrase):
    (found,) = (await planned(cluster(), manifest)).pods
    assert found.node is None
    assert phrase in found.refused


async def test_the_api_servers_quota_counts_the_slot_that_the_webhook_adds():
    key = "requests.nvidia.com/gpu"
    quota = {
        "metadata": {"name": "q"},
        "spec": {"hard": {key: "2"}},
        "status": {"used": {key: "1"}},
    }
    x, y = (await planned(cluster(), pod("x", mem=1), pod("y", mem=1), quotas=[quota])).pods
    assert (bool(x.node), y.node) == (True, None)
    assert y.refused.endswith(f"exceed {key} of the ResourceQuota q")


async def test_what_is_left_out_or_not_judged_is_named():
    theirs = pod("t", gpu=1)
    theirs["metadata"]["namespace"] = "theirs"
    stored = pod("s", mem=1, spec={"volumes": [{"name": "v", "persistentVolumeClaim": {}}]})
    found = await planned(cluster(), pod("web", cpu=1), theirs, stored)
    assert [(each.pod, each.reason) for each in found.left_out] == [
        ("default/web", "it asks for no GPU"),
        ("theirs/t", "its namespace is ignored"),
    ]
    assert [each.warnings for each in found.pods] == [[UNBOUND]]


@pytest.mark.parametrize(("size", "placed"), [(2, 2), (3, 0)])
async def test_a_pod_group_in_the_file_makes_a_gang(tmp_path, size, placed):
    (tmp_path / "m.yaml").write_text(f"""
{{apiVersion: scheduling.x-k8s.io/v1alpha1, kind: PodGroup, metadata: {{name: g}}, spec: {{minMember: {size}}}}}
---
apiVersion: batch/v1
kind: Job
metadata: {{name: j}}
spec:
  parallelism: {size}
  template:
    metadata: {{labels: {{scheduling.x-k8s.io/pod-group: g}}}}
    spec: {{containers: [{{name: c, resources: {{limits: {{nvidia.com/gpumem: 20000}}}}}}]}}
""")
    file = load_manifests([tmp_path / "m.yaml"], 10, "team")
    found = await planned(cluster(), *file.pods, pod_groups=file.pod_groups)
    assert [bool(each.node) for each in found.pods].count(True) == placed


@pytest.mark.parametrize(("used", "warned"), [(21876, True), (14000, False)])
async def test_a_move_onto_a_card_that_is_smaller_than_the_use(used, warned):
    world, manifest = cluster(), pod("big", gpu=1)
    world.offer(manifest)
    world.bind("big", "a")
    sample(world, big=used)
    manifest["metadata"]["uid"], manifest["spec"]["nodeName"] = "uid-big", "a"
    (moved,) = (await planned(world, running=[manifest], without=["a"])).pods
    assert moved.node == "b"
    assert moved.warnings == [f"it uses {used} MiB now, and would get at most 15000"] * warned


@pytest.mark.parametrize("node", ["a", ""], ids=["moved", "waiting"])
async def test_what_is_not_judged_is_named_for_the_clusters_own_pods_too(node):
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "local"}}]
    world, manifest = cluster(), pod("db", mem=1, spec={"volumes": volumes})
    world.offer(manifest)
    if node:
        world.bind("db", node)
    manifest["metadata"]["uid"], manifest["spec"]["nodeName"] = "uid-db", node
    found = await planned(world, running=[manifest], without=["a"])
    assert [(each.node, each.warnings) for each in found.pods] == [("b", [UNBOUND])]


async def test_pods_past_the_limit_of_a_plan_are_named(monkeypatch):
    monkeypatch.setattr(plan, "MAX_PODS", 2)
    world, manifests = cluster(), [pod(name, mem=1) for name in "xyz"]
    for each in manifests:
        each["metadata"]["uid"] = world.offer(each).uid
    found = await planned(world, running=manifests, without=["a"])
    assert [each.pod for each in found.pods] == ["default/x", "default/y"]
    assert found.left_out == [plan.LeftOut("default/z", "a plan takes only the first 2 pods")]
