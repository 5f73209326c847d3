"""`gpubus plan`, MIG and nos's annotations on a local stack."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.cluster import assignment
from tests.support.command import Command
from tests.support.manifests import pod
from tests.support.servers import until

CARD = {"model": "X", "memory_mib": 16384}
NOS = "nos.nebuly.com"
NODES = [
    {"name": "a", "cpu": 8, "labels": {"pool": "plain"}, "gpus": [CARD]},
    {"name": "b", "cpu": 8, "labels": {"pool": "plain"}, "gpus": [CARD]},
    {
        "name": "sliced",
        "labels": {f"{NOS}/gpu-partitioning": "mig"},
        "gpus": [{"model": "NVIDIA H100 80GB HBM3", "mig": True}],
    },
]
PLAIN = {"nodeSelector": {"pool": "plain"}}


def written(tmp_path, name, *documents):
    (tmp_path / name).write_text(yaml.safe_dump_all(documents))
    return str(tmp_path / name)


def deployment(name, replicas, **options):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": pod(**options)["spec"]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    }


def planned(gpubus, *flags):
    return {
        entry["pod"].partition("/")[2]: entry
        for entry in json.loads(gpubus("plan", "-ojson", *flags))["pods"]
    }


async def test_a_deployments_replicas_are_planned_onto_two_cards(cluster, gpubus, tmp_path):
    file = written(tmp_path, "web.yaml", deployment("web", 2, mem=1024, spec=PLAIN))
    assert {each["node"] for each in planned(gpubus, "-f", file).values()} == {"a", "b"}


async def test_what_if_we_buy_these_or_drain_that(cluster, gpubus, tmp_path):
    await cluster.create(pod("x", mem=12288, spec=PLAIN), pod("y", mem=10240, spec=PLAIN))
    await cluster.settled(2)
    await cluster.create(pod("waits", mem=8192, spec=PLAIN))
    await cluster.refused("waits", "not enough free GPU memory")

    async def state():
        """Without the pods' status, which the kubelet and kube-scheduler may still be writing."""
        keys, pods = ("name", "annotations", "deletionTimestamp"), await cluster.items()
        return await cluster.nodes(), [(p["spec"], *map(p["metadata"].get, keys)) for p in pods]

    before = await state()
    (waits,) = planned(gpubus).values()
    assert (waits["node"], waits["lacking"]) == (None, {"nvidia.com/gpumem": 2048})
    assert waits["reasons"] == {
        "not enough free GPU memory": 2,
        "node does not match the pod's selector or affinity": 1,
    }
    bought = written(
        tmp_path,
        "new.yaml",
        {
            "nodes": [
                {"name": "new", "labels": {"pool": "plain"}, "gpus": [{"model": "NVIDIA A10"}]}
            ]
        },
    )
    home = await cluster.node_of("x")
    plan = planned(gpubus, f"--add-nodes={bought}", f"--without={home}")
    assert {name: (entry["moved_from"], entry["node"]) for name, entry in plan.items()} == {
        "x": (home, "new"),
        "waits": (None, "new"),
    }
    words = " ".join(gpubus("plan", f"--without={home}").split())
    assert "default/x gpumem: 6144Mi" in words
    assert "0 of 2 GPU pod(s) would be placed" in words
    assert await state() == before
    assert "no GPU node is named 'nope'" in gpubus("plan", "--without=nope", status=2)


async def test_cpu_and_taints_count(stack, gpubus, tmp_path):
    hungry = deployment("w", 3, mem=1024, cpu=4, spec=PLAIN)
    stack.kubectl("taint", "node", "b", "repair=yes:NoSchedule")
    plan = planned(
        gpubus, "-f", written(tmp_path, "w.yaml", {"kind": "Service", "spec": {}}, hungry)
    )
    stack.kubectl("taint", "node", "b", "repair-")
    assert [entry["node"] for entry in plan.values()] == ["a", "a", None]
    assert plan["w-2"]["lacking"] == {"cpu": 4000}
    assert plan["w-2"]["reasons"]["node has an untolerated taint"] == 1


async def test_a_plan_for_mig_comes_true_and_the_card_then_serves_another_shape(
    cluster, gpubus, tmp_path
):
    manifests = [
        pod(name, **{f"nvidia.com/mig-{profile}": 1})
        for name, profile in {"s": "1g.10gb", "m": "2g.20gb", "l": "4g.40gb"}.items()
    ]
    path = written(tmp_path, "mig.yaml", *manifests)
    plan = planned(gpubus, "-f", path)
    assert "sliced 0 empty 4g.40gb@0 2g.20gb@4 1g.10gb@6" in " ".join(
        gpubus("plan", "-f", path).split()
    )
    for manifest in manifests:
        name = manifest["metadata"]["name"]
        await cluster.create(manifest)
        await cluster.bound(name)
        assert assignment(await cluster.pod(name))["containers"] == plan[name]["containers"]

    async def nos_shows(*keys):
        async def shown():
            annotations = json.loads(await cluster.api.call("GET", "/api/v1/nodes/sliced"))[
                "metadata"
            ]["annotations"]
            return {k: v for k, v in annotations.items() if k.startswith(NOS)} == {
                f"{NOS}/status-gpu-0-{key}": "1" for key in keys
            }

        await until(shown)

    await nos_shows("1g.10gb-used", "2g.20gb-used", "4g.40gb-used")
    await cluster.create(pod("all", **{"nvidia.com/mig-7g.80gb": 1}))
    await cluster.refused("all", "no room for the MIG instance")
    for name in "sml":
        await cluster.delete(name)
    await nos_shows("7g.80gb-used")
    assert "sliced 0 7g.80gb@0 7g.80gb@0" in " ".join(gpubus("top", "node").split())


def thing(kind, name, namespace=None, version="v1", labels=None, **fields):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata} | fields


def inside(namespace, manifest):
    return manifest | {"metadata": manifest["metadata"] | {"namespace": namespace}}


STRICT = {"pod-security.kubernetes.io/enforce": "restricted"}
RANGE = {"type": "Container", "default": {"cpu": "3"}, "max": {"cpu": "4"}}
RULES = [
    thing("Namespace", "strict", labels=STRICT),
    *(thing("Namespace", name) for name in ("ranged", "counted", "relabelled")),
    thing("LimitRange", "r", "ranged", spec={"limits": [RANGE]}),
    thing("ResourceQuota", "q", "counted", spec={"hard": {"limits.cpu": "2"}}),
]


async def test_the_clusters_own_admission_rules_count(
    stack, cluster, monkeypatch, capsys, tmp_path
):
    command = Command(monkeypatch, capsys, tmp_path, stack.info.kubeconfig)
    command.setenv("GPUBUS_DIR", str(stack.folder))
    stack.kubectl("apply", "-f", written(tmp_path, "rules.yaml", *RULES))
    astray = deployment("astray", 1, mem=100)
    astray["spec"]["selector"] = {"matchLabels": {"app": "other"}}
    there = [pod("there", mem=100, spec=PLAIN), deployment("applied", 0, mem=100)]
    stack.kubectl("apply", "-f", written(tmp_path, "there.yaml", *there))
    first = written(
        tmp_path,
        "first.yaml",
        inside("strict", deployment("root", 2, mem=100)),
        inside("ranged", pod("greedy", mem=100, cpu=5)),
        inside("ranged", deployment("defaulted", 5, mem=100, spec=PLAIN)),
        inside("counted", pod("unlimited", mem=100)),
        inside("counted", deployment("counted", 3, mem=100, cpu=1, spec=PLAIN)),
        inside("nowhere", pod("lost", mem=100)),
        pod("typo", mem=100, spec={"nodeSelecter": {}}),
        astray,
    )
    second = written(
        tmp_path,
        "second.yaml",
        there[0],
        deployment("applied", 1, mem=100),
        thing("Namespace", "new"),
        inside("new", pod("early", mem=100)),
        thing("PriorityClass", "top", version="scheduling.k8s.io/v1", value=1),
        pod("ranked", mem=100, spec={"priorityClassName": "top"}),
        thing("Namespace", "relabelled", labels=STRICT),
        inside("relabelled", pod("unsure", mem=100)),
    )

    async def quota():
        return (await cluster.items("/api/v1/namespaces/counted/resourcequotas"))[0]["status"]

    async def verdicts(flags=""):
        items = (await command.json(f"plan -f {first} -f {second} {flags}"))["items"]
        return {
            each["pod"].partition("/")[2]: each["refused"]
            or "; ".join(["placed" if each["node"] else "waits", *each["warnings"]])
            for each in items
        }

    async def enforced():
        return "maximum cpu" in (found := await verdicts())["greedy"] and found

    before = await until(quota)
    found = await until(enforced)
    for name, phrase in {
        "root-1": 'would refuse it: violates PodSecurity "restricted:latest"',
        "greedy": "would refuse it: maximum cpu usage per Container is 4",
        "unlimited": "must specify limits.cpu",
        "counted-2": "exceed limits.cpu of the ResourceQuota q",
        "lost": 'namespaces "nowhere" not found',
        "typo": 'unknown field "spec.nodeSelecter"',
        "astray-0": "`selector` does not match template `labels`",
        "early": "Pod Security: the file's Namespace new does not exist yet",
        "ranked": "Pod Security: the file's PriorityClass top does not exist yet",
        "unsure": "Pod Security: the file changes the labels of its namespace",
    }.items():
        assert phrase in found[name]
    # The LimitRange gives each 3 of a node's 8 CPUs.
    assert [found[f"defaulted-{n}"] for n in range(5)] == ["placed"] * 4 + ["waits"]
    assert {found[name] for name in ("counted-1", "there", "applied-0")} == {"placed"}
    assert [p["metadata"]["name"] for p in await cluster.items("/api/v1/pods")] == ["there"]
    assert (len(await cluster.items("/apis/apps/v1/deployments")), await quota()) == (1, before)

    config = yaml.safe_load(Path(stack.info.kubeconfig).read_text())
    config["users"][0]["user"]["as"] = "reader"
    flags = f"--server {stack.info.server} --kubeconfig {written(tmp_path, 'reader', config)}"
    assert (await verdicts(flags))["root-0"].endswith("you may not create pods in strict")
    # KUBECONFIG need not name the cluster of --server, so nothing is sent there.
    alone = await verdicts(f"--server {stack.info.server} --dir {tmp_path}")
    assert "Pod Security: give --kubeconfig FILE" in alone["root-0"]

    line = [sys.executable, "-m", "gpubus", "plan", "-f", "-"]
    piped = subprocess.check_output(line, input=json.dumps(there[0]).encode("utf-16"), timeout=60)
    assert b"1 of 1 GPU pod(s) would be placed" in piped
