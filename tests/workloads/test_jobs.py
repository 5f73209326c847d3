"""`jobs` and `serving` against the real API server, with minimal CRDs and no operators."""

import json
import uuid

import pytest
import yaml

from gpubus.local.process import free_port
from pipeline.kube.client import ApiError
from tests.support.manifests import pod
from tests.support.servers import until

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
KINDS = {
    "Pod": ("v1", "pods"),
    "Service": ("v1", "services"),
    "ServiceAccount": ("v1", "serviceaccounts"),
    "Job": ("batch/v1", "jobs"),
    "Deployment": ("apps/v1", "deployments"),
    "Role": ("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("rbac.authorization.k8s.io/v1", "rolebindings"),
    "TFJob": ("kubeflow.org/v1", "tfjobs"),
    "MPIJob": ("kubeflow.org/v2beta1", "mpijobs"),
    "RayJob": ("ray.io/v1", "rayjobs"),
    "LeaderWorkerSet": ("leaderworkerset.x-k8s.io/v1", "leaderworkersets"),
    "InferenceService": ("serving.kserve.io/v1beta1", "inferenceservices"),
}
START, END = "2024-01-01T00:00:00Z", "2024-01-01T02:59:00Z"
RUNS = {"phase": "Running"}


class Namespace:
    """One of the test's own, emptied afterwards."""

    def __init__(self, api):
        self.api, self.name, self.made = api, f"t{uuid.uuid4().hex[:6]}", []

    async def install(self, kind):
        (group, version), plural = KINDS[kind][0].split("/"), KINDS[kind][1]
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
        }
        await self.api.call("POST", CRDS, {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
        self.made.append(f"{CRDS}/{plural}.{group}")

        async def discovered():
            try:
                listed = await self.api.call("GET", f"/apis/{group}/{version}")
            except ApiError:
                return False
            known = f'"{group}/{version}"'.encode() in await self.api.call("GET", "/apis")
            return known and plural.encode() in listed

        await until(discovered)

    async def add(self, kind, name, labels=None, status=None, owner=None, **content):
        version, plural = KINDS[kind]
        path = f"/{'api' if version == 'v1' else 'apis'}/{version}/namespaces/{self.name}/{plural}"
        metadata = {"name": name, "labels": labels, "ownerReferences": [owner] if owner else []}
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata} | content
        uid = json.loads(await self.api.call("POST", path, manifest))["metadata"]["uid"]
        self.made.append(f"{path}/{name}")
        if status:
            await self.api.call("PATCH", f"{path}/{name}/status", {"status": status})
        return {"apiVersion": version, "kind": kind, "name": name, "uid": uid}


@pytest.fixture
async def spaces(api):
    made = [Namespace(api), Namespace(api)]
    for space in made:
        await api.call("POST", "/api/v1/namespaces", {"metadata": {"name": space.name}})
    yield made
    options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
    for path in reversed([path for space in made for path in space.made]):
        await api.call("DELETE", path, options)


def spec(on=None, **limits):
    return pod(**limits)["spec"] | ({"nodeName": on} if on else {})


def role(replicas, **limits):
    return {"replicas": replicas, "template": {"spec": spec(**limits)}}


def true(*kinds):
    return [{"type": kind, "status": "True", "lastTransitionTime": END} for kind in kinds]


def batch(**limits):
    return {"template": {"spec": spec(**limits) | {"restartPolicy": "Never"}}}


async def test_jobs(spaces, command):
    ours, other = spaces
    command.setenv("GPUBUS_NAMESPACE", ours.name)
    assert await command("jobs") == f"There is no job in namespace {ours.name}; -A looks in all.\n"
    await ours.install("TFJob")
    await ours.install("MPIJob")
    await ours.install("RayJob")

    arena = {"app": "tfjob", "release": "mnist"}
    roles = {"tfReplicaSpecs": {"Worker": role(2, gpushare=4), "PS": role(1)}}
    running = {"conditions": true("Created", "Running"), "startTime": START}
    await ours.add("TFJob", "mnist", arena, running, spec=roles)
    worker = arena | {"group-name": "kubeflow.org", "tf-replica-type": "worker"}
    for index, space in enumerate((ours, ours, other)):
        labels = worker | {"tf-replica-index": str(index)}
        await space.add("Pod", f"w{index}", labels, RUNS, spec=spec(f"n{index}", gpushare=4))
    await ours.add("Pod", "tensorboard", arena, spec=spec())

    roles = {"mpiReplicaSpecs": {"Worker": role(3, **{"nvidia.com/mig-1g.10gb": 2})}}
    failed = {"conditions": true("Failed"), "startTime": START}
    mpi = await ours.add("MPIJob", "ring", status=failed, spec=roles)
    launcher = await ours.add("Job", "ring-launcher", owner=mpi, spec=batch())
    labels = {"training.kubeflow.org/job-role": "launcher"}
    await ours.add("Pod", "launcher", labels, {"phase": "Failed"}, launcher, spec=spec("n7"))

    retrying = {"failed": 1, "startTime": START}
    plain = await ours.add("Job", "mnist", status=retrying, spec=batch(gpu=2))
    await ours.add("Pod", "try-1", None, {"phase": "Failed"}, plain, spec=spec("n3", gpu=2))

    await ours.add("RayJob", "tune", status={"jobStatus": "RUNNING", "rayClusterName": "c"})
    for space in spaces:
        await space.add("Pod", "head", {"ray.io/cluster": "c"}, RUNS, spec=spec("n4", percent=35))

    jobs = {job["trainer"]: job for job in (await command.json("jobs"))["items"]}
    keys = ("name", "status", "chiefName", "gpus", "requestGPUs", "allocatedGPUs")
    assert {trainer: [job[key] for key in keys] for trainer, job in jobs.items()} == {
        "tfjob": ["mnist", "RUNNING", "w0", {"gpu-mem:4": 2}, 2, 2],
        "mpijob": ["ring", "FAILED", "launcher", {"1g.10gb": 6}, 6, 0],
        "rayjob": ["tune", "RUNNING", "", {"35%": 1}, 1, 1],
        "job": ["mnist", "PENDING", "try-1", {"whole": 2}, 2, 0],
    }
    assert [each["name"] for each in jobs["tfjob"]["instances"]] == ["w0", "w1"]
    assert jobs["tfjob"]["instances"][0]["age"] != jobs["tfjob"]["duration"]
    assert "ring FAILED mpijob 2h 6x1g.10gb 0 n7" in await command.words("jobs")
    command.setenv("COLUMNS", "400")  # Other tests' jobs may have long names.
    assert f"{ours.name}/ring FAILED mpijob" in " ".join((await command("jobs -A")).split())
    command.setenv("COLUMNS", "80")
    details = await command.words("jobs mnist --type tf")
    assert ("Held: 2 of 2" in details, "yes 1xgpu-mem:4 n0" in details) == (True, True)
    assert "choose with --type" in await command("jobs mnist", status=1)
    assert "found no job named ring" in await command(f"jobs {other.name}/ring", status=1)

    await ours.add("Pod", "w9", worker, spec=spec(gpushare=4))
    assert "Status: PENDING" in await command.words("jobs mnist -T tfjob")


def served(name, kind, version):
    return {"servingName": name, "servingType": kind, "servingVersion": version}


async def deploy(space, labels, replicas, available):
    template = {"metadata": {"labels": labels}, "spec": spec(gpu=1, mem="2Gi")}
    content = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    status = dict.fromkeys(("replicas", "readyReplicas", "availableReplicas"), available)
    name = f"{labels['servingName']}-{labels['servingVersion']}"
    return await space.add("Deployment", name, labels, status, spec=content)


async def test_serving(spaces, command):
    ours, other = spaces
    command.setenv("GPUBUS_NAMESPACE", ours.name)
    assert "There is no serving job" in await command("serving")
    v1, v2 = served("bert", "tf-serving", "v1"), served("bert", "triton-serving", "v2")
    owner = await deploy(ours, v1, 3, 1)
    await deploy(ours, v2, 1, 0)
    ports = [
        {"name": "grpc-serving", "port": 8500},
        {"name": "http", "port": 80, "nodePort": 30080},
    ]
    door = {"loadBalancer": {"ingress": [{"ip": "192.0.2.7"}]}}
    await ours.add("Service", "bert", v1, door, spec={"type": "LoadBalancer", "ports": ports})
    waits = {"waiting": {"reason": "CrashLoopBackOff"}}
    crashing = RUNS | {"containerStatuses": [{"name": "main", "restartCount": 4, "state": waits}]}
    await ours.add("Pod", "mine", v1, crashing, owner, spec=spec("n0", gpu=1, mem="2Gi"))
    await other.add("Pod", "theirs", v1, RUNS, owner, spec=spec("n0"))
    await ours.install("InferenceService")
    await ours.install("LeaderWorkerSet")
    wide = served("wide", "distributed-serving", "1")
    group = await ours.add("LeaderWorkerSet", "wide", wide, {"readyReplicas": 1}, spec={})
    await ours.add("Pod", "leader", wide, RUNS, group, spec=spec("n0", gpu=8))
    front = served("llama", "kserve", "1")
    await ours.add("InferenceService", "llama", front, {"url": "http://llama.example"}, spec={})
    await deploy(ours, front, 1, 1)

    listed = (await command.json("serving -A"))["items"]
    keys = ("type", "status", "desiredInstances", "availableInstances", "ip", "gpus")
    assert [[each[key] for key in keys] for each in listed] == [
        ["Tensorflow", "DEGRADED", 3, 1, "192.0.2.7", {"2048Mi": 3}],
        ["Triton", "UNAVAILABLE", 1, 0, "N/A", {"2048Mi": 1}],
        ["KServe", "RUNNING", 1, 1, "http://llama.example", {"2048Mi": 1}],
        ["Distributed", "RUNNING", 1, 1, "N/A", {"whole": 8}],
    ]
    assert [each["name"] for each in listed[0]["instances"]] == ["mine"]
    assert "bert Tensorflow v1 1/3 192.0.2.7 3x2048Mi" in await command.words("serving")
    details = await command.words("serving bert --version v1")
    assert "Ports: grpc-serving:" in details
    assert "http:30080->80" in details
    assert ("mine CrashLoopBackOff" in details, "0/1 4 1x2048Mi n0" in details) == (True, True)
    assert "It has no pods" in await command("serving bert --type triton")
    several = await command("serving bert", status=1)
    assert "bert (Tensorflow, v1), bert (Triton, v2); choose with --type or --version" in several
    assert "found no serving job named bert of version v3" in await command("serving bert -v v3", 1)


async def test_only_a_missing_crd_is_no_error(spaces, command, plane, tmp_path):
    ours, _ = spaces
    await ours.add("ServiceAccount", "dev")
    rules = [{"apiGroups": ["", "batch"], "resources": ["pods", "jobs"], "verbs": ["list"]}]
    await ours.add("Role", "dev", rules=rules)
    subjects = [{"kind": "ServiceAccount", "name": "dev", "namespace": ours.name}]
    await ours.add("RoleBinding", "dev", subjects=subjects, roleRef={"kind": "Role", "name": "dev"})
    await ours.add("Job", "mine", spec=batch())
    account = f"/api/v1/namespaces/{ours.name}/serviceaccounts/dev/token"
    token = json.loads(await ours.api.call("POST", account, {"spec": {}}))["status"]["token"]
    config = yaml.safe_load(plane.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = token
    config["contexts"][0]["context"]["namespace"] = ours.name
    (tmp_path / "dev").write_text(yaml.safe_dump(config))
    command.setenv("KUBECONFIG", str(tmp_path / "dev"))

    async def settled():
        """The role is in force, and the other tests' CRDs have left discovery."""
        review = {"spec": {"user": f"system:serviceaccount:{ours.name}:dev"}}
        review["spec"]["resourceAttributes"] = {
            "namespace": ours.name,
            "verb": "list",
            "resource": "pods",
        }
        reply = await ours.api.call(
            "POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review
        )
        allowed = json.loads(reply)["status"]["allowed"]
        return allowed and b"kubeflow" not in await ours.api.call("GET", "/apis")

    await until(settled)
    assert "mine PENDING job" in await command.words("jobs")
    assert "cannot list jobs.batch: the API server answered 403" in await command("jobs -A", 1)
    assert "ask an administrator" in await command("serving", status=1)
    plane.write_kubeconfig(tmp_path / "closed", free_port())
    assert "no answer from the API" in await command(f"jobs --kubeconfig {tmp_path}/closed", 1)
