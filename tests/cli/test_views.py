"""`top`, `why` and `history` against a live server. The test plays kube-scheduler."""

import contextlib
import json

import pytest
import yaml

from gpubus.local.process import HOST, free_port
from pipeline.kube.webhooks import REGISTRATION, SERVER_ANNOTATION, WEBHOOKS
from tests.support.cluster import PODS
from tests.support.manifests import pod
from tests.support.servers import until
from tests.support.service import node, service

OURS = {"schedulerName": "gpubus"}


@pytest.fixture
async def cluster(plane, api, command):
    """The command is given no server, and finds it through the kubeconfig."""
    async with service(plane, api, [node("a", 16384), node("b", 8192)]) as made:
        metadata = {"name": "gpubus", "annotations": {SERVER_ANNOTATION: made.server}}
        await api.call("POST", WEBHOOKS, {"metadata": metadata})
        try:
            yield made
        finally:
            await api.call("DELETE", REGISTRATION)


async def schedule(cluster, manifest):
    (created,) = await cluster.create(manifest)
    passed = (await cluster.verb("filter", {"Pod": created, "NodeNames": ["a", "b"]}))["NodeNames"]
    if passed:
        name, uid = created["metadata"]["name"], created["metadata"]["uid"]
        call = {"PodName": name, "PodNamespace": "default", "PodUID": uid, "Node": passed[0]}
        assert not (await cluster.verb("bind", call))["Error"]
        await cluster.bound(name)


async def test_a_waiting_pod_is_explained_and_the_advice_works(cluster, command):
    await schedule(cluster, pod("web", gpu=1, mem=12000, spec=OURS))
    await command("cordon b --gpu 0 --reason fan")

    async def cordoned():
        return (await cluster.nodes())["b"]["gpus"][0]["cordon"]

    await until(cordoned)
    await schedule(cluster, pod("late", gpu=1, mem=8000, spec=OURS))
    head, _, rest = (await command("why late")).partition("\n\n")
    assert head.startswith("default/late waits. No node can take it.\n")
    assert "It asks for 8000 MiB on one GPU.\nIt is first in the queue.\nWhen it will" in head
    assert rest == (
        "  GPU  MODEL     FREE MiB  IN THE WAY\n"
        "a\n"
        "  0    Test GPU      4384  3616 MiB short\n"
        "b\n"
        "  0    Test GPU      8192  cordoned: fan\n"
        "\n"
        "Any one of these would start it, the smallest change first:\n"
        "1. Run `gpubus uncordon b --gpu 0`: it then starts on b.\n"
        "2. Ask for 3616 MiB less (nvidia.com/gpumem: 4384): it then starts on a.\n"
        "3. Remove or wait out default/web: it then starts on a. Work on 0.73 card(s)\n"
        "   stops.\n"
    )
    brief = await command.json("why late -A --nearest 1")
    assert brief["other_nodes"] == {"GPU is cordoned": 1}
    assert "0 of 1 GPU pod(s) would be placed" in await command("plan")
    assert "late (waiting)" in await command.words("top pod")
    assert [p["name"] for p in (await command.json("top node -d"))["pods"]] == ["web"]
    await command("uncordon b --gpu 0")

    async def fits():
        return (await command.json("why default/late -n elsewhere"))["fits_on"] == ["b"]

    await until(fits)

    async def told():
        items = (await command.json("history -n default"))["items"]
        return {each["kind"] for each in items} == {"bound", "started", "refused"}

    await until(told)
    assert "bound a 0 default/web" in await command.words("history --node a --pod web")
    refusal = await command.words("history --pod late --since 1h30m")
    assert "refused - - default/late 1 GPU is cordoned; 1 not enough free GPU memory" in refusal
    assert "web" not in refusal
    assert "Nothing that matches" in await command("history --pod late -n other")


async def test_a_pod_that_does_not_wait_for_room_gets_a_straight_answer(cluster, command):
    await schedule(cluster, pod("bound", gpu=1, mem=100, spec=OURS))
    held = pod("terminating", mem=1, spec=OURS)
    held["metadata"]["finalizers"] = ["example.com/keep"]
    await cluster.create(
        pod("no-gpu"),
        pod("invalid", mem=1, percent=1, spec=OURS),
        pod("gated", mem=1, spec=OURS | {"schedulingGates": [{"name": "example.com/quota"}]}),
        pod("other-scheduler", mem=1, spec={"schedulerName": "volcano"}),
        pod("fits", mem=1, spec=OURS),
        pod("ended", mem=1, spec=OURS),
        held,
    )
    failed = {"status": {"phase": "Failed", "reason": "Evicted"}}
    await cluster.api.call("PATCH", f"{PODS}/ended/status", failed)
    await cluster.delete("terminating")
    phrases = {
        "bound": "it is bound to a",
        "no-gpu": "asks for no GPU",
        "invalid": "each give the memory size; keep one",
        "gated": "gates are removed: example.com/quota",
        "other-scheduler": "names the scheduler volcano",
        "fits": "It fits on 2 node(s)",
        "ended": "has ended (Failed, Evicted)",
        "terminating": "is being deleted",
    }
    try:
        for name, phrase in phrases.items():
            answer = await command.json(f"why {name}")
            assert (answer["state"], phrase in answer["summary"]) == (name, True)
    finally:
        await cluster.api.call("PATCH", f"{PODS}/terminating", {"metadata": {"finalizers": None}})
    assert "no pod named nope" in await command("why nope", status=1)
    assert "try -n default" in await command("why bound -n other", status=1)
    assert "names no pod" in await command("why Bad_Name", status=2)
    for path in ("why", "why?pod=a/b&nearest=0", "history?since=-1", "history?limit=x"):
        status, text = await cluster.http(f"/v1/{path}")
        assert (status, "write" in json.loads(text)["error"]) == (400, True)


async def test_top_job_joins_the_cluster_and_the_server(cluster, command, plane, tmp_path):
    jobs = "/apis/batch/v1/namespaces/default/jobs"
    template = {"spec": pod(gpu=1, mem=100)["spec"] | {"restartPolicy": "Never"}}
    manifest = {"metadata": {"name": "train"}, "spec": {"parallelism": 2, "template": template}}
    uid = json.loads(await cluster.api.call("POST", jobs, manifest))["metadata"]["uid"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": uid}
    async with contextlib.AsyncExitStack() as stack:
        options = {"propagationPolicy": "Background"}
        stack.push_async_callback(cluster.api.call, "DELETE", f"{jobs}/train", options)
        for name, size in {"train-0": 9000, "train-1": 9000}.items():
            member = pod(name, gpu=1, mem=size, spec=OURS)
            member["metadata"]["ownerReferences"] = [owner]
            await schedule(cluster, member)
        assert " 1/2 9000Mi " in await command.words("top job")
        by_pod = await command.words("top job train")
        assert ("train-0 a 0 9000Mi" in by_pod, "train-1 (waiting)" in by_pod) == (True, True)

    config = yaml.safe_load(plane.kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = "team"
    (tmp_path / "team").write_text(yaml.safe_dump(config))
    command.setenv("KUBECONFIG", f"{tmp_path / 'absent'}:{tmp_path / 'team'}:{plane.kubeconfig}")
    assert "no GPU pod in namespace team" in await command("top pod")
    assert "default/train-0" in await command("top pod -A")
    assert "train-1" not in await command("top pod train-0 -n default")
    assert "found no GPU pod named train-0" in await command("top pod train-0", status=1)


@pytest.mark.parametrize("line", ["top pod", "top job", "why p", "history"])
async def test_an_absent_server_is_an_error(command, line):
    assert "gpubus is not installed" in await command(line, status=1)
    closed = f"--server=http://{HOST}:{free_port()}"
    assert "no answer from" in await command(f"{line} {closed}", status=1)


WRONG = {
    "history --since lately": "write it as 90s",
    "history --since 0s": "write it as 90s",
    "jobs --type tensorflow": "use one of tfjob",
    "serving --type onnx": "use one of Tensorflow",
    "top pod -n ../nodes": "no namespace's name",
    "why default/": "the name is empty",
    "top pod -w --interval 0": "--interval",
}


async def test_wrong_usage_names_the_cure(command):
    for line, cure in WRONG.items():
        assert cure in await command(line, status=2)
