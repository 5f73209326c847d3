"""The webhook as `kubectl apply` meets it, and the scheduler that it routes to."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from pipeline.errors import GpubusError
from pipeline.teams import QUEUE_LABEL, USER_ANNOTATION
from tests.support.manifests import container, pod
from tests.support.servers import until

ZONE = "topology.kubernetes.io/zone"
HUB_LABEL = "hub.jupyter.org/username"
CARDS = [{"model": "X", "memory_mib": 16384}] * 2
NODES = [
    {"name": zone, "labels": {ZONE: zone}, "gpus": CARDS} for zone in ("east", "north", "west")
]
# The default policy learns from earlier pods, and may then rightly keep a gap open for their like.
FLAGS = ["--policy=binpack", f"--user-label={HUB_LABEL}"]


def applied(stack, manifest):
    return json.loads(
        stack.kubectl("apply", "--dry-run=server", "-ojson", "-f-", stdin=json.dumps(manifest))
    )


def with_env(made, name, value="all"):
    return made | {"env": [{"name": name, "value": value}]}


def test_gpu_containers_get_the_slot_and_the_pod_our_scheduler(stack):
    plain = with_env(container("plain"), "NVIDIA_VISIBLE_DEVICES", "none")
    manifest = pod(
        "p",
        plain,
        container("two", gpu=2, mem=1),
        container("share", gpushare=1),
        init=[container("i", cores=5)],
    )
    spec = applied(stack, manifest)["spec"]
    slots = {
        c["name"]: [
            c["resources"].get(kind, {}).get("nvidia.com/gpu") for kind in ("limits", "requests")
        ]
        for c in spec["initContainers"] + spec["containers"]
    }
    assert slots == {"i": ["1", "1"], "plain": [None, None], "two": ["2", "2"], "share": ["1", "1"]}
    assert spec["schedulerName"] == "gpubus"


SCHEDULERS = {
    "no GPU": (pod(), "default-scheduler"),
    "zero GPUs": (pod(gpu=0, spec={"nodeName": "east"}), "default-scheduler"),
    "a network card": (pod(**{"nvidia.com/hostdev": 1}), "default-scheduler"),
    "only an init container": (pod(init=[container("i", gpu=1)]), "gpubus"),
    "written for HAMi": (pod(gpu=1, spec={"schedulerName": "hami-scheduler"}), "gpubus"),
}


@pytest.mark.parametrize(("manifest", "want"), SCHEDULERS.values(), ids=list(SCHEDULERS))
def test_routing(stack, manifest, want):
    assert applied(stack, manifest)["spec"]["schedulerName"] == want


REJECTED = {
    "an invalid request": (pod(mem=1, percent=1), "each give the memory size; keep one"),
    "a misspelt resource": (pod(**{"nvidia.com/gpu-mem": 1}), "use one of nvidia.com/gpu,"),
    "a preset nodeName": (pod(mem=4096, spec={"nodeName": "east"}), "use nodeSelector: {kubernetes.io/hostname: east}"),
    "its own devices": (pod("p", with_env(container(mem=1), "NVIDIA_VISIBLE_DEVICES", "0")), "sets NVIDIA_VISIBLE_DEVICES"),
    "its own limit": (pod("p", with_env(container(mem=1), "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")), "remove it"),
    "its own limit in the driver": (pod("p", with_env(container(mem=1), "NVIDIA_GPU_MEMORY_LIMIT")), "sets NVIDIA_GPU_MEMORY_LIMIT"),
    "a neighbour's devices": (pod(init=[with_env(container("i"), "NVIDIA_VISIBLE_DEVICES")], mem=1), "container i sets"),
}  # fmt: skip


@pytest.mark.parametrize(("manifest", "cure"), REJECTED.values(), ids=list(REJECTED))
def test_rejected_with_the_cure(stack, manifest, cure):
    with pytest.raises(GpubusError) as caught:
        applied(stack, manifest)
    assert cure in str(caught.value)


async def test_an_nos_slice_is_scheduled(cluster):
    await cluster.create(pod(**{"nvidia.com/gpu-3gb": 1}))
    assert (await cluster.bound("p"))["main"][0][1] == 3072


async def nodes_of(cluster, manifests):
    await cluster.create(*manifests)
    for manifest in manifests:
        await cluster.bound(manifest["metadata"]["name"])
    return Counter(p["spec"]["nodeName"] for p in await cluster.items())


async def test_a_deployment_is_packed_but_not_onto_one_card(stack, cluster):
    main = container(mem=2048)
    main["resources"]["requests"] = {"cpu": "4", "memory": "8Gi"}
    template = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [main]}}
    spec = {"replicas": 6, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "a"},
        "spec": spec,
    }
    stack.kubectl("apply", "-f-", stdin=json.dumps(deployment))
    stack.kubectl("rollout", "status", "deployment/a", "--timeout=60s")
    used = [size for node in NODES for size in await cluster.booked(node["name"]) if size]
    stack.kubectl("delete", "deployment/a", "--cascade=foreground")
    assert (len(used), sum(used)) == (2, 12288)


async def test_preferred_affinity_beats_the_policy(cluster):
    await cluster.create(pod("seed", on="east", mem=1024))
    await cluster.bound("seed")
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["west"]}]}
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]
    }
    manifests = [
        pod(f"p{n}", mem=1024, spec={"affinity": {"nodeAffinity": preferred}}) for n in range(4)
    ]
    assert await nodes_of(cluster, manifests) == {"east": 1, "west": 4}


async def test_soft_topology_spread_beats_the_policy(cluster):
    rule = {
        "maxSkew": 1,
        "topologyKey": ZONE,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {"app": "s"}},
    }
    manifests = [
        pod(f"p{n}", mem=1024, spec={"topologySpreadConstraints": [rule]}) for n in range(6)
    ]
    for manifest in manifests:
        manifest["metadata"]["labels"] = {"app": "s"}
    counts = await nodes_of(cluster, manifests)
    assert len(counts) == 3
    assert max(counts.values()) <= 3


async def test_a_cordoned_card_takes_no_pod_until_it_is_uncordoned(cluster, gpubus):
    await cluster.create(pod("stays", on="north", mem=16000))
    await cluster.bound("stays")
    empty = (await cluster.nodes())["north"]["gpus"][1]["uuid"]
    assert "1 pod(s) stay" in gpubus("cordon", "north", "--gpu=0")
    gpubus("cordon", "north", f"--gpu={empty}", "--reason=fan [swap]")

    async def both_cordoned():
        return await cluster.metric("gpus_cordoned") == 2

    await until(both_cordoned)
    await cluster.create(pod(on="north", mem=1024))
    await cluster.refused("p", "GPU is cordoned")
    assert "north GPU 1 is cordoned: fan [swap]" in gpubus("top", "node")
    gpubus("uncordon", "north", "--gpu=1")
    assert await cluster.bound("p") == {"main": [(1, 1024)]}
    gpubus("uncordon", "north", "--gpu=0")
    assert "does not name one card of north" in gpubus("cordon", "north", "--gpu=2", status=2)


def test_doctor_as_a_kubectl_plugin_finds_the_stack_from_the_kubeconfig(stack, tmp_path):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    command = [stack.folder / "gpubus-run/bin/kubectl", "gpubus", "doctor", "-ojson"]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [
        each["check"] for each in json.loads(done.stdout)["items"] if each["level"] != "ok"
    ] == ["guards"]


async def test_work_is_its_creators_and_cannot_be_made_anothers(stack, cluster):
    def kubectl(user, *words, manifest=None):
        who = f"--as={user}", "--as-group=system:masters"
        return stack.kubectl(*who, *words, stdin=manifest and json.dumps(manifest))

    def workload(version, kind, name, **spec):
        own = {"labels": {"app": name}, "annotations": {USER_ANNOTATION: "forged"}}
        template = {"metadata": own, "spec": pod(mem=1)["spec"]}
        notes = {f"gpubus.io/{kind.lower()}-creator": "forged"}
        metadata = {"name": name, "annotations": notes, "labels": {QUEUE_LABEL: name}}
        if kind == "Job":
            template["spec"]["restartPolicy"] = "Never"
        else:
            spec["selector"] = {"matchLabels": {"app": name}}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec | {"template": template}}  # fmt: skip

    async def people(count):
        found = {
            each["metadata"]["labels"][QUEUE_LABEL]: each["metadata"]["annotations"].get(USER_ANNOTATION)
            for each in await cluster.items()
        }  # fmt: skip
        return len(found) == count and found

    job, notebook = workload("batch/v1", "Job", "job"), pod("notebook", mem=1)
    notebook["metadata"]["labels"] = {HUB_LABEL: "cy", QUEUE_LABEL: "notebook"}
    for user, manifest in (
        ("ann", job),
        ("bob", workload("apps/v1", "Deployment", "web")),
        ("bob", workload("apps/v1", "StatefulSet", "set")),
        ("system:serviceaccount:default:hub", notebook),
    ):
        kubectl(user, "create", "-f-", manifest=manifest)
    want = {"job": "ann", "web": "bob", "set": "bob", "notebook": "cy"}
    assert await until(lambda: people(4)) == want

    edit = "annotate", "--overwrite", "job/job", "gpubus.io/job-creator=bob"
    assert json.loads(kubectl("bob", *edit, "-ojson"))["metadata"]["annotations"]["gpubus.io/job-creator"] == "ann"  # fmt: skip
    for change in (f"{USER_ANNOTATION}=ann", f"{USER_ANNOTATION}-"):
        with pytest.raises(GpubusError, match="says whose work this is"):
            kubectl("bob", "annotate", "--overwrite", "pod/notebook", change)
    metadata = {"name": "notebook", "annotations": {USER_ANNOTATION: "ann"}}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": "east"}}  # fmt: skip
    with pytest.raises(GpubusError, match="says whose work this is"):
        kubectl("bob", "create", "-f-", manifest=binding)

    # The API server does not call the webhook here, as if it were down.
    unseen = {"metadata": {"name": "unseen", "labels": {"gpubus.io/webhook": "ignore"}}}
    await cluster.api.call("POST", "/api/v1/namespaces", unseen)
    job["spec"]["suspend"] = True
    with pytest.raises(GpubusError, match="says whose work this is"):
        kubectl("bob", "-nunseen", "create", "-f-", manifest=job)
    del job["metadata"]["annotations"]
    kubectl("bob", "-nunseen", "create", "-f-", manifest=job)
    with pytest.raises(GpubusError, match="says whose work this is"):
        kubectl("bob", "-nunseen", *edit)
    stack.kubectl("delete", "job/job", "deployment/web", "statefulset/set", "--cascade=foreground")
