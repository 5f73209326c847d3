"""Every common cause at once: `why` names each, and its first remedy starts the pod."""

import asyncio
import contextlib
import json
import subprocess

import msgspec
import yaml
from rich.console import Console

from consumers.explain.answers import Answer
from gpubus.render.grid import Page
from gpubus.render.why import draw_answer, draw_workload
from gpubus.workloads.why import explain_workload
from pipeline.cordon import CORDON_PREFIX
from pipeline.kube.client import ApiError
from tests.support.cluster import PODS
from tests.support.command import Command
from tests.support.manifests import NAMES, container, gang_labels, pod
from tests.support.quotas import capped
from tests.support.servers import until
from tests.support.site import apart_from

CARD = {"model": "Tesla T4"}
NODES = [
    {"name": "open", "labels": {"pool": "serving"}, "gpus": [{"model": "NVIDIA H100 80GB HBM3"}]},
    {"name": "tainted", "gpus": [CARD]},
    {"name": "drained", "gpus": [CARD]},
    {"name": "fanless", "gpus": [CARD]},
    {"name": "small", "cpu": 4, "gpus": [CARD]},
    {"name": "full", "gpus": [CARD]},
    {"name": "pair", "gpus": [CARD] * 2},
]
FLAGS = ("--reserve-after-seconds=0",)
MODEL = "nvidia.com/gpu.model"
APPS, JOBS = "/apis/apps/v1/namespaces/default/deployments", "/apis/batch/v1/namespaces/poor/jobs"
QUOTAS = "/api/v1/namespaces/poor/resourcequotas"
ON_PORT = {"containers": [container(mem=100) | {"ports": [{"containerPort": 9, "hostPort": 9}]}]}
CLAIM = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}


def share(name, on="open", labels=None, namespace="default", **options):
    manifest = pod(name, on=on, **{"mem": 100} | options)
    manifest["metadata"] |= {"labels": labels or {}, "namespace": namespace}
    return manifest


def path_of(manifest):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**manifest["metadata"])


def workload(kind, name, **limits):
    spec = share(name, **limits)["spec"] | {"restartPolicy": "Never" if kind == "Job" else "Always"}
    labels = {"app": name}
    own = {} if kind == "Job" else {"selector": {"matchLabels": labels}}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": own | {"template": {"metadata": {"labels": labels}, "spec": spec}},
    }


# fmt: off
WAITING = [
    (share("taint", "tainted"), "tainted repair=yes:NoSchedule", "tolerate"),
    (share("selector", None, spec={"nodeSelector": {"pool": "servng"}}), "no node matches pool=servng in its selector; the nearest is pool=serving", "select"),
    (share("model", None, annotations={MODEL: "H100 80GB HBM"}), "the nearest is 'H100 80GB HBM3'", "model"),
    (share("cpu", "small", cpu=6), "not enough CPU (2000m of CPU short)", "ask-less"),
    (share("memory", "full", mem=6000), "not enough free GPU memory (1090 MiB short)", "ask-less"),
    (share("node-cordon", "drained"), "node is unschedulable", "uncordon-node"),
    (share("card-cordon", "fanless"), "GPU is cordoned (cordoned: fan)", "uncordon"),
    (share("volume", spec=CLAIM), "PersistentVolumeClaim data does not exist", "volume"),
    (share("network", **{"rdma/hca": 1}), "1 of rdma/hca short", "resource"),
    (share("port", "small", spec=ON_PORT), "its host port is taken by default/exporter", "port"),
    (share("apart", "small", spec=apart_from("exporter")), "anti-affinity keeps it from default/exporter", "pod-affinity"),
    (share("gate", spec={"schedulingGates": [{"name": "example.com/ok"}]}), "gates are removed: example.com/ok", "ungate"),
    (share("gang", labels=gang_labels("team", 2)), "the gang lacks 1 member(s)", "add-members"),
    (share("reserved", "pair"), "its room is held for default/big", "outrank"),
    (share("quota", namespace="capped", mem=3000), "the namespace's GPU quota would be exceeded", "ask-less"),
    (share("left-out", labels={"gpubus.io/webhook": "ignore"}), "it is labelled gpubus.io/webhook=ignore", "opt-in"),
]
# fmt: on


def first_lines(draw, answer):
    page = Page(Console(width=500))
    draw(page, answer)
    return " ".join(line.text for line in page.lines[:2]).lower()


async def carry_out(cluster, manifest, step, node):
    """Do what the step says, from its own figures."""
    api, name, spec = cluster.api, manifest["metadata"]["name"], manifest["spec"]
    limits = spec["containers"][0]["resources"]["limits"]
    if step.kind == "uncordon-node":
        return await api.call("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": None}})
    if step.kind == "uncordon":
        return await cordon(cluster, node, step.gpu, None)
    if step.kind == "ungate":
        return await api.call("PATCH", f"{PODS}/{name}", {"spec": {"schedulingGates": None}})
    if step.kind == "add-members":
        labels = manifest["metadata"]["labels"]
        return await cluster.create(*(share(f"m{n}", labels=labels) for n in range(step.value)))
    if step.kind == "volume":
        return await bound_claim(api, "data")
    if step.kind == "tolerate":
        key, _, rest = step.new.partition("=")
        spec["tolerations"] = [dict(zip(("key", "value", "effect"), (key, *rest.split(":")), strict=True))]  # fmt: skip
    elif step.kind == "select":
        spec["nodeSelector"] = dict([step.new.split("=")])
    elif step.kind == "model":
        manifest["metadata"]["annotations"][MODEL] = step.new
    elif step.kind == "ask-less":
        limits[step.resource] = f"{step.value}{'m' if step.resource == 'cpu' else ''}"
    elif step.kind == "resource":
        del limits["rdma/hca"]
    elif step.kind == "port":
        del spec["containers"][0]["ports"]
    elif step.kind == "pod-affinity":
        del spec["affinity"]
    elif step.kind == "opt-in":
        manifest["metadata"]["labels"] = {"gpubus.io/webhook": "enabled"}
    elif step.kind == "outrank":
        urgent = {"metadata": {"name": "urgent"}, "value": step.value + 1}
        await api.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
        spec["priorityClassName"] = "urgent"
    await api.call("DELETE", path_of(manifest))
    return await until(lambda: created(cluster, manifest))


async def created(cluster, manifest):
    """Admission learns of a new PriorityClass a moment after it is stored."""
    with contextlib.suppress(ApiError):
        return await cluster.api.call("POST", path_of(manifest).rpartition("/")[0], manifest)
    return None


async def cordon(cluster, node, index, reason):
    uuid = (await cluster.nodes())[node]["gpus"][index]["uuid"]
    patch = {"metadata": {"annotations": {CORDON_PREFIX + uuid: reason}}}
    await cluster.api.call("PATCH", f"/api/v1/nodes/{node}", patch)


async def bound_claim(api, name):
    """Of a class that only a real cluster has. The local stack makes its volume."""
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    path = "/api/v1/namespaces/default/persistentvolumeclaims"
    spec = claim | {"storageClassName": "gp3"}
    await api.call("POST", path, {"metadata": {"name": name}, "spec": spec})


async def test_each_cause_is_named_and_its_first_remedy_starts_the_pod(
    stack, cluster, gpubus, tmp_path
):
    api = cluster.api

    async def ask(key):
        status, text = await cluster.http(f"/v1/why?pod={key}")
        assert status == 200, text
        return msgspec.json.decode(text, type=Answer)

    async def told(draw, read, phrase):
        """The scheduler and the controllers take a moment to have their say."""
        seen = []

        async def named():
            answer = await read()
            seen[:] = [first_lines(draw, answer)]
            return phrase.lower() in seen[0] and answer

        try:
            return await until(named, every=0.5)
        except (TimeoutError, AssertionError) as error:
            raise AssertionError(f"{phrase!r} is not in {seen}") from error

    def of(kind, namespace, name):
        return lambda: explain_workload(api, kind, namespace, name, ask)

    taints = [{"key": "repair", "value": "yes", "effect": "NoSchedule"}]
    await api.call("PATCH", "/api/v1/nodes/tainted", {"spec": {"taints": taints}})
    await api.call("PATCH", "/api/v1/nodes/drained", {"spec": {"unschedulable": True}})
    await cordon(cluster, "fanless", 0, "fan")
    for name in ("poor", "capped"):
        await api.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    await api.call("POST", "/api/v1/namespaces/capped/resourcequotas", capped("capped", mem=2000))
    await api.call("POST", QUOTAS, {"metadata": {"name": "few"}, "spec": {"hard": {"pods": "0"}}})
    await cluster.create(share("tenant", "full", mem=10000), pod("one", on="pair", gpu=1))
    await cluster.create(share("exporter", "small", {"app": "exporter"}, spec=ON_PORT))
    await asyncio.gather(*map(cluster.bound, ("tenant", "one", "exporter")))
    await cluster.create(pod("big", on="pair", gpu=2))
    await cluster.refused("big", "not enough unused GPUs")
    await until(lambda: counted(cluster))
    await api.call("POST", JOBS, workload("Job", "train"))
    (tmp_path / "d.yaml").write_text(yaml.safe_dump(workload("Deployment", "llm", percent=50)))
    assert "Warning: gpubus will reject its pods: " in applied(stack, tmp_path / "d.yaml")
    for manifest, _, _ in WAITING:
        await until(lambda m=manifest: created(cluster, m))

    answers = [
        await told(
            draw_answer,
            lambda m=manifest: ask("{namespace}/{name}".format(**m["metadata"])),
            phrase,
        )
        for manifest, phrase, _ in WAITING
    ]
    assert [[s.kind for s in a.remedies[0].steps] for a in answers] == [[k] for *_, k in WAITING]
    assert [node.name for node in answers[0].nodes] == ["tainted"]
    assert "each give the memory size; keep one" in " ".join(gpubus("why", "deploy/llm").split())
    job = await told(draw_workload, of("job", "poor", "train"), "exceeded quota: few")
    assert (job.state, job.remedy.startswith("raise the ResourceQuota few")) == ("rejected", True)
    gang = await of("gang", None, "team")()
    assert (gang.wanted, gang.created, gang.items[0].state) == (2, 1, "gang-incomplete")

    await api.call("PATCH", f"{QUOTAS}/few", {"spec": {"hard": {"pods": "1"}}})
    await api.call("PATCH", f"{APPS}/llm", {"spec": workload("Deployment", "llm")["spec"]})
    for (manifest, _, _), answer in zip(WAITING, answers, strict=True):
        (step,) = answer.remedies[0].steps
        await carry_out(cluster, json.loads(json.dumps(manifest)), step, answer.remedies[0].node)
    for manifest, _, _ in WAITING:
        await until(lambda m=manifest: started(api, m))
    # A Job's controller backs off after a refusal, and an edit has it try at once.
    await api.call("PATCH", f"{JOBS}/train", {"spec": {"activeDeadlineSeconds": 3600}})
    await told(draw_workload, of("job", "poor", "train"), "1 placed")
    await told(draw_workload, of("deployment", "default", "llm"), "1 placed")
    await api.call("DELETE", f"{APPS}/llm")
    await api.call("DELETE", "/apis/apps/v1/namespaces/default/replicasets")
    await api.call("DELETE", JOBS)
    for name in ("poor", "capped"):
        await api.call("DELETE", f"/api/v1/namespaces/{name}/pods", {"gracePeriodSeconds": 0})


async def started(api, manifest):
    return json.loads(await api.call("GET", path_of(manifest)))["status"]["phase"] == "Running"


async def counted(cluster):
    return (await cluster.items(QUOTAS))[0]["status"].get("used")


def applied(stack, path, *more):
    flags = [f"--kubeconfig={stack.info.kubeconfig}", f"--cache-dir={path.parent}"]
    command = [stack.info.kubectl, *flags, "apply", "-f", path, *more]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stderr


async def test_stateful_sets_daemon_sets_and_replica_sets(
    stack, cluster, monkeypatch, capsys, tmp_path
):
    command = Command(monkeypatch, capsys, tmp_path, stack.info.kubeconfig)
    command.setenv("GPUBUS_DIR", str(stack.folder))

    def apply(*manifests):
        (tmp_path / "m.yaml").write_text(yaml.safe_dump_all(manifests))
        return applied(stack, tmp_path / "m.yaml")

    async def told(name, phrase):
        said = []

        async def there():
            said[:] = [" ".join((await command(f"why {name}")).split())]
            return phrase in said[0] and said[0]

        try:
            return await until(there, every=0.5)
        except AssertionError as error:
            raise AssertionError(f"{phrase!r} is not in {said}") from error

    def ordered(mem):
        manifest = workload("StatefulSet", "shard", mem=mem)
        return manifest | {"spec": manifest["spec"] | {"replicas": 2}}

    namesake = workload("ReplicaSet", "shard", mem=99000)  # It has the same labels, too.
    nowhere = workload("DaemonSet", "nowhere", on=None, spec={"nodeSelector": {"pool": "x"}})
    unnamed = workload("StatefulSet", "unnamed", spec={"runtimeClassName": "none"})
    apply(
        ordered(99000),
        namesake,
        nowhere,
        unnamed,
        workload("DaemonSet", "probe", on="small", mem=16000),
    )

    said = await told("sts/shard", "0 placed, 1 waiting, 1 not created")
    assert "one pod at a time, and the next once shard-0 is Ready" in said
    assert "only if you delete that pod" in await told("rs/shard", "1 pod(s): 0 placed, 1 waiting.")
    await told("ds/nowhere", "No node both matches its selector")
    await told("sts/unnamed", 'rejects its pods: pod rejected: RuntimeClass "none" not found')
    said = await told("ds/probe", "(nvidia.com/gpumem: 14910): it then starts on small")
    assert "2." not in said.partition("first:")[2]  # Its pod could never go to another node.
    assert "The daemonset default/probe" in await command("why probe")

    apply(ordered(100))
    said = await told("sts/shard", "shard-0 is from an earlier template")
    assert "MiB" not in said
    stack.kubectl(*said.split("`")[1].split()[1:])
    await told("sts/shard", "2 pod(s): 2 placed.")
    stack.kubectl("delete", "sts,ds,rs", "--all")


async def test_applying_more_than_a_quota_could_ever_allow_warns(stack, cluster, tmp_path):
    await cluster.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": "tight"}})
    path = "/api/v1/namespaces/tight/resourcequotas"
    await cluster.api.call("POST", path, capped("tight", mem=2000))

    async def warned(manifest):
        manifest["metadata"]["namespace"] = "tight"
        (tmp_path / "m.yaml").write_text(yaml.safe_dump(manifest))
        return applied(stack, tmp_path / "m.yaml", "--dry-run=server")

    async def known():
        with contextlib.suppress(subprocess.CalledProcessError):  # Until the quota has a status.
            return await warned(share("over", mem=2001))

    text = "the request is at least {} MiB, and the ResourceQuota tight/cap allows 2000 in all"
    assert text.format(2001) in await until(known, every=0.5)
    whole = workload("Deployment", "whole", gpu=1)
    del whole["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"][NAMES["mem"]]
    assert f"Warning: in its pods, {text.format(81079)}" in await warned(whole)  # On the H100.
    del whole["spec"]["template"]["spec"]["nodeSelector"]
    assert f"Warning: in its pods, {text.format(14910)}" in await warned(whole)
    assert await warned(share("within", mem=2000)) == ""
