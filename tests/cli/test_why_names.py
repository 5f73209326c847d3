"""The ways to name what `why` is asked about. Only a small server of the test's own is started."""

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpubus.workloads.kinds import kind_named
from pipeline.kube.webhooks import REGISTRATION, SERVER_ANNOTATION
from tests.support.command import Command

PODS = ("ml/x", "web/x", "pods/old", "cronjob/old")


def workload(key, day=1, owner=None):
    namespace, name = key.split("/")
    owners = [{"kind": owner, "name": "nightly", "uid": "u"}] if owner else []
    created = {"creationTimestamp": f"2026-01-0{day}T00:00:00Z", "ownerReferences": owners}
    metadata = {"namespace": namespace, "name": name} | created
    return {"metadata": metadata, "spec": {"suspend": True}}


LISTS = {
    "namespaces": [workload("/web")],
    "deployments": [workload("ml/llm"), workload("web/llm")],
    "jobs": [
        workload("ml/nightly-a", 1, "CronJob"),
        workload("ml/nightly-b", 3, "CronJob"),
        workload("ml/nightly-c", 2, "CronJob"),
        workload("ml/nightly-other", 4, "Workflow"),
        workload("web/nightly-d", 5, "CronJob"),
    ],
}


@pytest.fixture
async def command(monkeypatch, capsys, tmp_path):
    async def answer(request):
        if request.path == REGISTRATION:
            return web.json_response({"metadata": {"annotations": {SERVER_ANNOTATION: url}}})
        if request.path == "/apis":
            return web.json_response({"groups": []})
        if request.path == "/v1/why":
            if (pod := request.query["pod"]) not in PODS:
                return web.json_response({"error": f"it has no pod {pod}"}, status=404)
            return web.json_response({"pod": pod, "state": "waiting", "summary": ""})
        if request.path == "/v1/timeline" and request.query["job"] == "train":
            past = [{"time": "2026-01-01T00:00:00Z", "what": "queued"}]
            return web.json_response(dict(request.query) | {"items": past})
        *_, namespace, plural = request.path.split("/")
        if namespace == "closed" and plural != "pods":
            return web.json_response({"code": 403, "message": "forbidden"}, status=403)
        name = request.query.get("fieldSelector", "").removeprefix("metadata.name=")
        items = [
            each
            for each in LISTS.get(plural, ())
            if namespace in ("v1", each["metadata"]["namespace"])
            and name in ("", each["metadata"]["name"])
        ]
        return web.json_response({"metadata": {}, "items": items})

    routes = web.Application()
    routes.router.add_get("/{path:.*}", answer)
    async with TestServer(routes) as server:
        url = str(server.make_url("")).rstrip("/")
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "ml"}}],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        yield Command(monkeypatch, capsys, tmp_path, tmp_path / "config")


NAMES = {
    "ml/x": ["x", "pod/x", "pods/x", "po/x", "Pod/x", "pod x", "pods x"],
    "web/x": ["web/x", "pod/web/x", "web/pods/x", "po web/x", "pod -n web x"],
    "pods/old": ["pods/old"],
    "cronjob/old": ["cronjob/old"],
    "ml/deployment/llm": ["llm", "deploy/llm", "deploy llm", "deployments.apps llm"],
    "web/deployment/llm": ["deploy llm -n web", "deploy web/llm"],
    "ml/job/nightly-b": ["cronjob/nightly", "cj nightly", "cronjobs.batch/nightly"],
    "web/job/nightly-d": ["web/cj/nightly"],
}


@pytest.mark.parametrize(("meant", "spellings"), NAMES.items(), ids=list(NAMES))
async def test_a_name_is_taken_as_kubectl_takes_it(command, meant, spellings):
    for words in spellings:
        found = await command.json(f"why {words}")
        assert found.get("workload", found.get("pod")) == meant, words


async def test_a_workload_that_may_not_be_listed_is_not_said_to_be_gone(command):
    assert "no longer has train" in await command("why train")
    assert "has no pod named train" in await command("why train -n closed")


KINDS = {
    "jobset": ["JobSet", "jobsets", "jobsets.jobset.x-k8s.io", "jobset.v1alpha2.jobset.x-k8s.io"],
    "leaderworkerset": ["lws", "LWS", "LeaderWorkerSets", "lws.leaderworkerset"],
    "raycluster": ["RayCluster", "rayclusters.ray.io"],
    "trainjob": ["trainjobs.trainer.kubeflow.org"],
    "pytorchjob": ["PyTorchJob", "pytorchjobs.v1.kubeflow.org"],
    "job": ["Job", "jobs.batch", "jobs.v1.batch"],
    "vcjob": ["vcjob", "vj", "job.batch.volcano.sh"],
}


@pytest.mark.parametrize(("kind", "spellings"), KINDS.items(), ids=list(KINDS))
def test_a_kind_is_taken_as_kubectl_takes_it(kind, spellings):
    assert {kind_named(word) for word in spellings} == {kind}


MISTAKES = {
    "x y": (2, "'x' is no kind"),
    "pod/x pod/y": (2, "ask about one thing"),
    "workflow/x": (1, "'workflow' is no namespace, and no kind that why knows; use one of pod,"),
    "Workflow/x": (2, "'Workflow' is no kind that why knows"),
    "ml/workflows.argoproj.io/x": (2, "'workflows.argoproj.io' is no kind that why knows"),
    "jobsets.apps/x": (2, "is no kind that why knows"),
    "jobset/x": (1, "namespace ml has no jobset named x"),
    "web/y": (1, "has no pod web/y\n"),
    "pods old": (1, "no pod ml/old"),
    "cj/weekly": (1, "namespace ml has no Job of a cronjob named weekly"),
    "cj/nightly -A": (1, "ml, web each have a cronjob named nightly"),
    "cj/nightly -n closed": (1, "name the Job"),
    "job/x -n closed": (1, "name one of its pods"),
}


@pytest.mark.parametrize(("words", "want"), MISTAKES.items(), ids=list(MISTAKES))
async def test_mistakes_are_named(command, words, want):
    assert want[1] in await command(f"why {words}", status=want[0])
