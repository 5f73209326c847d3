"""`jobs` and `why` for objects of the shapes that the real operators make, from a stand-in API."""

from collections import defaultdict

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from consumers.api.items import Listing
from gpubus.workloads.trainers import TRAINERS
from pipeline.http import json_reply
from pipeline.kube.webhooks import REGISTRATION, SERVER_ANNOTATION
from pipeline.operators import JOBSET, JOBSET_EXCLUSIVE, KUBEFLOW, LWS, LWS_EXCLUSIVE
from tests.chart.helm import render
from tests.support.command import Command
from tests.support.manifests import pod

GROUPS = {
    "Job": "batch",
    "StatefulSet": "apps",
    "JobSet": "jobset.x-k8s.io",
    "TrainJob": "trainer.kubeflow.org",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io",
    "RayCluster": "ray.io",
    "RayJob": "ray.io",
    "PyTorchJob": "kubeflow.org",
    "PodGroup": "scheduling.volcano.sh",
}
MADE = "2027-01-01T00:00:00Z"
GPU, CPU = {"spec": pod(gpu=1)["spec"]}, {"spec": pod()["spec"]}
SEEN = {"conditions": []}
PHASES = {
    "waits": {"phase": "Pending"},
    "runs": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    "unready": {"phase": "Running"},
    "done": {"phase": "Succeeded"},
}


class Api:
    def __init__(self):
        self.lists, self.closed = defaultdict(list), set()
        self.gpu_pods = []

    def add(self, kind, name, spec, owner=None, status=SEEN, **metadata):
        own = {"kind": kind, "name": name, "uid": f"{kind}-{name}"}
        metadata |= {"name": name, "namespace": "ml", "uid": own["uid"], "creationTimestamp": MADE}
        item = {"metadata": metadata | {"ownerReferences": [owner] if owner else []}}
        if "." in GROUPS.get(kind, ""):  # A list of a built-in kind leaves these out.
            item |= {"apiVersion": f"{GROUPS[kind]}/v1", "kind": kind}
        self.lists[f"{kind.lower()}s"].append(item | {"spec": spec, "status": status})
        return own

    def pods(self, owner, labels, *states, template=GPU):
        for state in states:
            spec = template["spec"] | ({} if state == "waits" else {"nodeName": "n"})
            name = f"p{len(self.lists['pods'])}"
            self.add("Pod", name, spec, owner, PHASES[state], labels=labels)

    def event(self, about, reason, message):
        event = {"involvedObject": about, "reason": reason, "message": message, "metadata": {}}
        self.lists["events"].append(event | {"eventTime": MADE.replace("Z", ".250000Z")})

    async def answer(self, request):
        path, plural = request.path, request.path.rpartition("/")[2]
        if path == REGISTRATION:
            return web.json_response({"metadata": {"annotations": {SERVER_ANNOTATION: self.url}}})
        if path == "/v1/why" and not request.query["pod"].startswith("ml/"):
            return web.json_response({"error": "it has no pod of that name"}, status=404)
        if path == "/v1/why":
            return web.json_response({"pod": request.query["pod"], "state": "", "summary": ""})
        if path == "/v1/pods":
            return json_reply(Listing(self.gpu_pods))
        if path == "/apis":
            groups = [
                {"name": g, "versions": [{"groupVersion": f"{g}/v1"}]} for g in GROUPS.values()
            ]
            return web.json_response({"groups": groups})
        if plural == "v1":
            kinds = [kind for kind, group in GROUPS.items() if path == f"/apis/{group}/v1"]
            return web.json_response({"resources": [{"name": f"{k.lower()}s"} for k in kinds]})
        if plural in self.closed:
            return web.json_response({"message": "forbidden"}, status=403)
        key, _, name = request.query.get("fieldSelector", "").partition("=")
        named = key == "metadata.name"
        items = [
            each for each in self.lists[plural] if not named or each["metadata"]["name"] == name
        ]
        return web.json_response({"metadata": {}, "items": items})


@pytest.fixture
async def api(monkeypatch, capsys, tmp_path):
    api, routes = Api(), web.Application()
    routes.router.add_get("/{path:.*}", api.answer)
    async with TestServer(routes) as server:
        api.url = str(server.make_url("")).rstrip("/")
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": api.url}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "ml"}}],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        api.command = Command(monkeypatch, capsys, tmp_path, tmp_path / "config")
        yield api


def jobset(api, first, workers, *, after=None, owner=None, metadata=None, status=SEEN, **spec):
    """One pod without GPUs, and two workers. Returns the workers' Job."""
    sizes = {"first": (1, CPU, first), "workers": (2, GPU, workers)}
    jobs = [
        {"name": name, "template": {"spec": {"parallelism": n, "completions": n, "template": t}}}
        for name, (n, t, _) in sizes.items()
    ]
    jobs[1]["dependsOn"] = [{"name": "first", "status": after}] if after else None
    own = api.add("JobSet", "x", {"replicatedJobs": jobs} | spec, owner, status, **metadata or {})
    for each, (name, (_, template, states)) in zip(jobs, sizes.items(), strict=True):
        job = api.add("Job", f"x-{name}-0", each["template"]["spec"], own)
        api.pods(
            job,
            {f"{JOBSET}/jobset-name": "x", f"{JOBSET}/replicatedjob-name": name},
            *states.split(),
            template=template,
        )
    return job


def trainjob(api, *pods, **options):
    jobset(
        api, *pods, owner=api.add("TrainJob", "x", {"suspend": options.get("suspend")}), **options
    )


def lws(api, *groups, policy="LeaderCreated", **metadata):
    """Groups of three, each given by the states of its leader and its workers."""
    template = {"size": 3, "workerTemplate": GPU}
    spec = {"replicas": len(groups), "startupPolicy": policy, "leaderWorkerTemplate": template}
    own = api.add("LeaderWorkerSet", "x", spec, **metadata)
    api.add("StatefulSet", "x", {}, own, labels={f"{LWS}/name": "x"})
    for group, states in enumerate(groups):
        labels = {f"{LWS}/name": "x", f"{LWS}/group-index": str(group)}
        maker = api.add("StatefulSet", f"x-{group}", {}, {"kind": "Pod", "uid": "p"}, labels=labels)
        for index, state in enumerate(states.split()):
            api.pods(maker, labels | {f"{LWS}/worker-index": str(index)}, state)
    return maker


KAI_SHARE = CPU | {"metadata": {"annotations": {"gpu-fraction": "0.5"}}}
KAI_WORKERS = {"groupName": "gpu", "replicas": 2, "template": KAI_SHARE}


def ray_spec(**spec):
    workers = {"groupName": "gpu", "replicas": 2, "minReplicas": 1, "template": GPU}
    return {"headGroupSpec": {"template": CPU}, "workerGroupSpecs": [workers]} | spec


def raycluster(api, workers, name="x", owner=None, **spec):
    own = api.add("RayCluster", name, ray_spec(**spec), owner)
    api.pods(own, {"ray.io/cluster": name, "ray.io/group": "headgroup"}, "runs", template=CPU)
    api.pods(own, {"ray.io/cluster": name, "ray.io/group": "gpu"}, *workers.split())


def rayjob(api, workers, deployment="Running", **spec):
    status = {"jobStatus": "RUNNING", "jobDeploymentStatus": deployment, "rayClusterName": "x-1"}
    own = api.add("RayJob", "x", {"rayClusterSpec": ray_spec()} | spec, status=status)
    if workers:
        raycluster(api, workers, "x-1", own)
        api.pods(api.add("Job", "x", {"template": CPU}, own), {}, "runs", template=CPU)


def pytorchjob(api, workers, **spec):
    running = {"conditions": [{"type": "Running" if workers else "Created", "status": "True"}]}
    roles = {"pytorchReplicaSpecs": {"Worker": {"replicas": 2, "template": GPU}}}
    own = api.add("PyTorchJob", "x", roles | spec, status=running)
    api.pods(own, {f"{KUBEFLOW}/replica-type": "worker"}, *workers.split())
    return own


def refused(make, reason, message):
    return lambda api: api.event(make(api), reason, message)


def not_enqueued(api):
    api.add("PodGroup", "x", {}, pytorchjob(api, ""), {"phase": "Pending"})


QUOTA = 'Error creating: pods "x" is forbidden: exceeded quota: few, requested: pods=1'
FOLLOWER = 'admission webhook "vpod.kb.io" denied the request: follower pod node selector not set'
EXCLUSIVE = {"annotations": {JOBSET_EXCLUSIVE: "rack"}}
QUEUED = {"labels": {"kueue.x-k8s.io/queue-name": "q"}}
FAILED = {"conditions": [{"type": "Failed", "status": "True", "message": "too many restarts."}]}
CLEARED = {"replicatedJobsStatus": [{"name": "first", "succeeded": 1}]}
TWO_SIZES = {"spec": pod(mem=1, percent=1)["spec"]}
# Each has its status, GPUs and held GPUs in `jobs`; and in `why` its state, its wanted, created and
# bound pods, and some of its words.
# fmt: off
CASES = {
    "jobset runs": (lambda a: jobset(a, "runs", "runs runs"), "RUNNING 2 2", "placed 3 3 3", ""),
    "jobset waits": (lambda a: jobset(a, "runs", "waits waits"), "PENDING 2 0", "waiting 3 3 1", ""),
    "jobset in order": (lambda a: jobset(a, "unready", "", after="Ready"), "PENDING 2 0", "creating 3 1 1", "once its first pods are ready"),
    "jobset whose first pod is gone": (lambda a: jobset(a, "", "runs runs", after="Complete", status=CLEARED), "RUNNING 2 2", "placed 2 2 2", ""),
    "jobset exclusive": (refused(lambda a: jobset(a, "runs", "waits", metadata=EXCLUSIVE), "FailedCreate", FOLLOWER), "PENDING 2 0", "waiting 3 2 1", "once the first is placed"),
    "jobset over a quota": (refused(lambda a: jobset(a, "runs", ""), "FailedCreate", QUOTA), "PENDING 2 0", "rejected 3 1 1", "raise the ResourceQuota few"),
    "jobset in Kueue": (lambda a: jobset(a, "", "", suspend=True, metadata=QUEUED), "SUSPENDED 2 0", "suspended 3 0 0", "Kueue admits it from the queue q"),
    "jobset failed": (lambda a: jobset(a, "", "", status=FAILED), "FAILED 2 0", "ended 3 0 0", "too many restarts"),
    "jobset misshapen": (lambda a: a.add("JobSet", "x", {"replicatedJobs": 3}), "PENDING 0 0", "creating 0 0 0", "kubectl describe jobset x -n ml"),
    "trainjob initializes": (lambda a: trainjob(a, "runs", "", after="Complete"), "RUNNING 2 0", "creating 3 1 1", "once its first pods are complete"),
    "trainjob waits": (lambda a: trainjob(a, "done", "waits waits", after="Complete"), "PENDING 2 0", "waiting 2 2 0", ""),
    "trainjob suspended": (lambda a: trainjob(a, "", "", suspend=True), "SUSPENDED 2 0", "suspended 3 0 0", "set spec.suspend to false"),
    "trainjob with no operator": (lambda a: a.add("TrainJob", "x", {}, status=None), "PENDING 0 0", "creating 0 0 0", "has not acted on it"),
    "leaderworkerset serves": (lambda a: lws(a, "runs runs runs", "waits waits waits"), "RUNNING 6 3", "waiting 6 6 3", "2 groups of 3 pod(s), 1 placed whole"),
    "leaderworkerset partial": (lambda a: lws(a, "runs runs waits", "runs waits runs"), "PENDING 6 4", "waiting 6 6 4", "0 placed whole"),
    "leaderworkerset leader first": (lambda a: lws(a, "unready", policy="LeaderReady"), "PENDING 3 1", "creating 3 1 1", "once its leader pods are ready"),
    "leaderworkerset exclusive": (lambda a: lws(a, "waits", annotations={LWS_EXCLUSIVE: "rack"}), "PENDING 3 0", "waiting 3 1 0", "once its leader pods are placed"),
    "leaderworkerset over a quota": (refused(lambda a: lws(a, "runs"), "FailedCreate", QUOTA), "PENDING 3 1", "rejected 3 1 1", "exceeded quota: few"),
    "raycluster waits": (lambda a: raycluster(a, "runs waits"), "PENDING 2 1", "waiting 3 3 2", ""),
    "raycluster grows": (lambda a: raycluster(a, "runs waits", enableInTreeAutoscaling=True), "RUNNING 2 1", "waiting 3 3 2", ""),
    "raycluster with KAI's share": (lambda a: raycluster(a, "runs waits", workerGroupSpecs=[KAI_WORKERS]), "PENDING 2 1", "waiting 3 3 2", ""),
    "raycluster invalid": (lambda a: a.add("RayCluster", "x", {"headGroupSpec": {"template": TWO_SIZES}}), "PENDING 0 0", "rejected 1 0 0", "gpubus rejects its headgroup pods"),
    "rayjob runs": (lambda a: rayjob(a, "runs runs"), "RUNNING 2 2", "placed 4 4 4", ""),
    "rayjob lost its workers": (lambda a: rayjob(a, "waits waits"), "PENDING 2 0", "waiting 4 4 2", ""),
    "rayjob suspended": (lambda a: rayjob(a, "", "Suspending", suspend=True), "SUSPENDED 2 0", "suspended 3 0 0", ""),
    "rayjob failed": (lambda a: rayjob(a, "", "Failed"), "FAILED 2 0", "ended 3 0 0", ""),
    "pytorchjob waits": (lambda a: pytorchjob(a, "runs waits"), "PENDING 2 1", "waiting 2 2 1", ""),
    "pytorchjob elastic": (lambda a: pytorchjob(a, "runs waits", elasticPolicy={"minReplicas": 1}), "RUNNING 2 1", "waiting 2 2 1", ""),
    "pytorchjob under Volcano": (not_enqueued, "PENDING 2 0", "creating 2 0 0", "gangs.enqueueVolcanoGroups"),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
async def test_it_is_listed_once_and_explained(api, case):
    (make, listed, explained, words), kind = CASES[case], case.split()[0]
    make(api)
    [job] = (await api.command.json("jobs"))["items"]
    assert (job["name"], job["trainer"]) == ("x", kind)
    assert f"{job['status']} {job['requestGPUs']} {job['allocatedGPUs']}" == listed
    why = await api.command.json(f"why {kind}/x")
    assert f"{why['state']} {why['wanted']} {why['created']} {why['bound']}" == explained
    assert words in f"{why['cause']} {why['remedy']} {why['notes']}"
    assert len(why["items"]) == (why["created"] > why["bound"])


async def test_a_ray_job_on_another_cluster_does_not_count_its_cards_again(api):
    raycluster(api, "runs runs", "x-1")
    rayjob(api, "", rayClusterSpec=None, clusterSelector={"ray.io/cluster": "x-1"})
    jobs = (await api.command.json("jobs"))["items"]
    assert {job["name"]: job["allocatedGPUs"] for job in jobs} == {"x": 0, "x-1": 2}
    assert "runs on raycluster/x-1" in (await api.command.json("why rayjob/x"))["cause"]


async def test_a_gang_that_no_marker_names_is_found_as_the_queue_writes_it(api):
    lws(api, "runs runs runs", "waits waits waits")
    rest = {"state": "", "node": None, "containers": {}, "whole_cards": 0, "reason": None}
    for n in range(6):
        names = {"namespace": "ml", "name": f"p{n}", "uid": f"Pod-p{n}", "gang": f"x-{n // 3}"}
        api.gpu_pods.append(names | rest | {"refusals": {}})
    why = await api.command.json("why gang/x-1")
    assert (why["workload"], why["created"], why["bound"]) == ("ml/gang/x-1", 3, 0)


async def test_a_part_names_its_owner(api):
    trainjob(api, "runs", "runs runs")
    assert "It belongs to trainjob/x" in await api.command("why jobset/x")
    assert "It belongs to jobset/x" in await api.command("why job/x-workers-0")
    assert (await api.command.json("jobs x -T TrainJobs"))["items"][0]["trainer"] == "trainjob"


async def test_without_the_right_to_a_newer_kind_its_jobs_are_shown_with_a_warning(api):
    jobset(api, "runs", "runs runs")
    api.closed = {"jobsets"}
    jobs = (await api.command.json("jobs"))["items"]
    assert [job["name"] for job in jobs] == ["x-first-0", "x-workers-0"]
    assert "you may not list jobsets.jobset.x-k8s.io" in api.command.err
    assert "cannot list jobsets" in await api.command("why jobset/x", status=1)


async def test_the_charts_role_may_list_every_kind_of_job():
    rules = (await render({}))["ClusterRole", "gpubus-workloads"]["rules"]
    granted = {f"{r}.{g}" for rule in rules for r in rule["resources"] for g in rule["apiGroups"]}
    assert {each for trainer in TRAINERS for each in (trainer.resource, *trainer.parts)} <= granted


async def test_bare_pods_that_a_label_joins_are_one_job(api):
    api.pods(None, {"kueue.x-k8s.io/pod-group-name": "sweep"}, "runs", "waits")
    api.pods(None, {}, "runs")
    [found] = (await api.command.json("jobs"))["items"]
    assert (found["name"], found["trainer"], found["status"]) == ("sweep", "podgroup", "PENDING")
    assert (found["requestGPUs"], found["allocatedGPUs"]) == (2, 1)
