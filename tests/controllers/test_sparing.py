"""What an eviction costs a Job or a Kubeflow job. tests/e2e/test_requeue.py has the real Job."""

import json

import pytest

from consumers.controllers import suspending
from consumers.controllers.evictor import Evictor
from consumers.scheduler.actions import Evict
from pipeline.evictions import EVICTING_ANNOTATION, SUSPENDED_LABEL, Cause
from pipeline.kube.client import ApiError
from pipeline.retries import JOB_FINALIZER
from tests.extender.test_people import serving
from tests.support import workloads as w
from tests.support.manifests import pod, waiter
from tests.support.reclaiming import ReclaimingRig

PODS = "/api/v1/namespaces/default/pods"
KUEUE = {"kueue.x-k8s.io/queue-name": "a"}


class Api(ReclaimingRig):
    """It keeps one workload and its pods, which all run. Its operator obeys a suspension."""

    def __init__(self, workload, *roles, gang=False):
        super().__init__()
        self.workload, self.pods, self.has_operator = workload, self.world.manifests, True
        self.fail = lambda method, path: None
        own = workload["metadata"]
        owner = {
            "kind": workload["kind"],
            "name": own["name"],
            "uid": own["uid"],
            "controller": True,
        }
        self.node("a", [16000] * 4)
        for number, role in enumerate(roles or ["worker"] * 2):
            made = waiter(f"p{number}", gpu=1)
            made["metadata"] |= {"uid": f"uid-p{number}", "ownerReferences": [owner]}
            made["metadata"]["finalizers"] = [JOB_FINALIZER] * (workload["kind"] == "Job")
            made["metadata"]["labels"]["training.kubeflow.org/replica-type"] = role
            self.put(made, "a")
        for name in self.pods if gang else ():
            self.world.update(
                name, metadata={"labels": waiter("", gang="g", size=2)["metadata"]["labels"]}
            )

    async def call(self, method, path, body=None, **options):
        if status := self.fail(method, path):
            raise ApiError("failed", status)
        if path == PODS:
            return json.dumps({"metadata": {}, "items": list(self.pods.values())})
        if path.startswith("/apis/"):
            return json.dumps(self._workload(path, body))
        name = path.rpartition("/")[2]
        if method == "GET":
            return json.dumps(self.pods[name])
        if method == "PATCH":
            own, edit = self.pods[name]["metadata"], body["metadata"]
            notes = own["annotations"] | edit["annotations"]
            kept = set(own["finalizers"]) - set(edit.get("$deleteFromPrimitiveList/finalizers", ()))
            own["annotations"] = {key: text for key, text in notes.items() if text is not None}
            self.world.update(name, metadata={"finalizers": [*kept, *edit.get("finalizers", ())]})
        return await super().call(method, path, body, **options)

    def _workload(self, path, patch):
        own = self.workload["metadata"]
        if "/namespaces/" not in path:
            found = path.endswith("/tfjobs") and SUSPENDED_LABEL in own["labels"]
            return {"metadata": {}, "items": [self.workload] * found}
        if patch:
            own["labels"] = {
                k: v for k, v in (own["labels"] | patch["metadata"]["labels"]).items() if v
            }
            self.workload["spec"] |= patch["spec"]
            for name in self.pods if self.has_operator else ():
                self.world.update(name, metadata={"deletionTimestamp": "2027-01-15T08:00:00Z"})
        return self.workload

    async def evict(self, *names, cause=Cause.PRIORITY, **options):
        await self.evictor.evict(Evict([f"uid-{n}" for n in names], cause, "why", **options))

    def change_leader(self):
        self.evictor = Evictor(self.view, self, self.metrics)

    def tracked(self):
        return [name for name, each in self.pods.items() if each["metadata"]["finalizers"]]

    def suspended(self):
        return self.workload["spec"].get("runPolicy", {}).get("suspend", False)


def job(owner=None, **spec):
    made = w.batch_job(pod(gpu=1))
    made["spec"] |= spec
    if owner:
        made["metadata"]["ownerReferences"] = [{"kind": owner, "controller": True}]
    return made


def policy(*rules):
    return {"podFailurePolicy": {"rules": list(rules)}}


def disruption(action):
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}


def codes(operator, *values):
    return {"action": "FailJob", "onExitCodes": {"operator": operator, "values": values}}


def kubeflow(kind="TFJob", restart=None, labels=None, **spec):
    role = {"template": pod(gpu=1)} | ({"restartPolicy": restart} if restart else {})
    spec[f"{kind.removesuffix('Job').lower()}ReplicaSpecs"] = {"Worker": role}
    return w.named("kubeflow.org/v1", kind, "train", spec, labels)


JOBS = {
    "default": (job(), True, ""),
    "no retries": (job(backoffLimit=0), False, "allows no retry"),
    "none for an index": (job(backoffLimitPerIndex=0), False, "allows no retry"),
    "a CronJob's, with none": (job("CronJob", backoffLimit=0), False, ""),
    "a JobSet's, with none": (job("JobSet", backoffLimit=0), True, ""),
    "ignores evictions": (job(backoffLimit=0, **policy(disruption("Ignore"))), True, ""),
    "counts evictions": (job(**policy(disruption("Count"))), False, ""),
    "lets its JobSet restart": (job("JobSet", **policy(disruption("FailJob"))), False, ""),
    "fails on another code": (job(**policy(codes("In", 42))), True, ""),
    "fails on a stop": (job(**policy(codes("In", 143))), False, "DisruptionTarget"),
    "fails on most codes": (job(**policy(codes("NotIn", 42))), False, "DisruptionTarget"),
    "but not on a stop": (job(**policy(codes("NotIn", 137, 143))), True, ""),
    "nor on an eviction": (job(**policy(disruption("Ignore"), codes("NotIn", 42))), True, ""),
}


async def warnings_of(workload):
    async with serving() as hook:
        await hook.apply("ann", workload)
    return [each for each in hook.warnings if each.startswith("an eviction by gpubus can fail")]


@pytest.mark.parametrize(("workload", "spared", "warning"), JOBS.values(), ids=list(JOBS))
async def test_a_job_is_spared_unless_its_owner_has_said_otherwise(workload, spared, warning):
    api = Api(workload)
    await api.evict("p0")
    assert (api.evicted, api.tracked()) == (["p0"], ["p1"] if spared else ["p0", "p1"])
    assert [warning in each for each in await warnings_of(workload)] == [True] * bool(warning)


@pytest.mark.parametrize("cause", Cause)
async def test_only_overuse_spends_a_retry_and_only_it_and_idleness_cost_the_age(cause):
    api = Api(job())
    await api.evict("p0", cause=cause)
    note = json.loads(api.pods["p0"]["metadata"]["annotations"].get(EVICTING_ANNOTATION, "{}"))
    assert ("p0" in api.tracked()) == (cause is Cause.OVER_SHARE)
    assert note.get("keeps_age", False) == (cause not in (Cause.OVER_SHARE, Cause.IDLE))


async def test_a_pod_that_has_just_succeeded_is_still_counted():
    api = Api(job())
    api.pods["p0"]["status"] = {"phase": "Succeeded"}  # The watch has not shown it yet.
    await api.evict("p0")
    assert api.tracked() == ["p0", "p1"]


@pytest.mark.parametrize("new_leader", [False, True])
async def test_a_pod_that_stays_after_all_is_tracked_again(new_leader):
    api = Api(job())
    api.refuse = lambda name, dry_run: name == "p1" and not dry_run
    with pytest.raises(ApiError):
        await api.evict("p0", "p1")
    assert api.tracked() == []
    if new_leader:
        api.change_leader()
    await api.evictor.sparing.tidy()
    assert (api.evicted, api.tracked()) == (["p0"], ["p1"])
    assert EVICTING_ANNOTATION not in api.pods["p1"]["metadata"]["annotations"]


@pytest.mark.parametrize(("phase", "counts"), [("Succeeded", True), ("Failed", False)])
async def test_one_that_ends_meanwhile_has_its_success_counted(phase, counts):
    api = Api(job())
    await api.evict("p0", needed=lambda: False)
    api.world.update("p0", status={"phase": phase})
    await api.evictor.sparing.tidy()
    assert ("p0" in api.tracked()) == counts


async def test_the_rest_of_a_gang_stays_spared_until_it_has_gone():
    api = Api(job(), gang=True)
    api.refuse = lambda name, dry_run: name == "p1" and not dry_run
    with pytest.raises(ApiError):
        await api.evict("p0", "p1")
    await api.evictor.sparing.tidy()
    assert (api.evicted, api.tracked()) == (["p0"], [])


async def test_an_outage_puts_the_eviction_off_and_a_refusal_does_not():
    for workload, status in ((job(), 500), (kubeflow(), 503)):
        api = Api(workload)
        api.fail = lambda method, path, status=status: status * path.startswith("/apis/")
        with pytest.raises(ApiError):
            await api.evict("p0")
        assert api.evicted == []
        api.fail = lambda method, path: 403 * (method == "PATCH")
        await api.evict("p0")
        assert "p0" in api.evicted


KUBEFLOW = {
    "TFJob": (kubeflow(restart="OnFailure"), True, ""),
    "with dynamic workers": (kubeflow(enableDynamicWorker=True), False, ""),
    "PyTorchJob": (kubeflow("PyTorchJob"), False, ""),
    "that never restarts": (kubeflow("PyTorchJob", "Never"), True, ""),
    "with no retries": (kubeflow(runPolicy={"backoffLimit": 0}), False, "allows no retry"),
    "Kueue's": (kubeflow(labels=KUEUE), False, "only Kueue may suspend it"),
    "Kueue's, that restarts": (kubeflow("PyTorchJob", labels=KUEUE), False, ""),
}


@pytest.mark.parametrize(
    ("workload", "suspended", "warning"), KUBEFLOW.values(), ids=list(KUBEFLOW)
)
async def test_a_kubeflow_job_is_suspended_if_it_would_fail(workload, suspended, warning):
    assert [warning in each for each in await warnings_of(workload)] == [True] * bool(warning)
    api = Api(json.loads(json.dumps(workload)))
    await api.evict("p0")
    assert (api.suspended(), api.evicted) == (suspended, [] if suspended else ["p0"])
    told = [each.pod for each in api.view.decisions.take(9) if each.kind == "preempted"]
    assert told == [f"default/{name}" for name, _, _ in api.events]
    assert len(told) == 1 + suspended


async def test_no_job_is_suspended_against_the_budget_of_any_of_its_pods():
    api = Api(kubeflow(), "worker", "ps")
    api.refuse = lambda name, dry_run: name == "p1"
    with pytest.raises(ApiError):
        await api.evict("p0")
    assert (api.suspended(), api.evicted) == (False, [])


async def test_any_leader_resumes_it_once_its_pods_have_gone():
    api = Api(kubeflow())
    await api.evict("p0")
    api.change_leader()
    await api.evictor.suspending.look()
    states = []
    for gone in (None, "p0", "p1", None):
        api.pods.pop(gone, None)
        await api.evictor.suspending.resume()
        states.append(api.suspended())
    assert (states, api.workload["metadata"]["labels"]) == ([True, True, True, False], {})


async def test_one_that_its_owner_has_suspended_stays_so():
    api = Api(kubeflow(runPolicy={"suspend": True}))
    await api.evict("p0")
    api.pods.clear()
    await api.evictor.suspending.look()
    for _ in range(3):
        await api.evictor.suspending.resume()
    assert api.suspended()


async def test_pods_that_no_operator_stops_are_evicted(monkeypatch):
    monkeypatch.setattr(suspending, "_STOPS_WITHIN_S", 0)
    api = Api(kubeflow())
    api.has_operator = False
    await api.evict("p0")
    assert (api.suspended(), api.evicted) == (True, ["p0", "p1"])


def ray_job(head, **spec):
    spec["rayClusterSpec"] = w.ray_cluster(head, pod(gpu=1))["spec"]
    return w.named("ray.io/v1", "RayJob", "ray", spec)


def in_set(**spec):
    made = w.job_set(pod(), pod(gpu=1))
    made["spec"]["replicatedJobs"][1]["template"]["spec"] |= spec
    return made


@pytest.mark.parametrize(
    ("workload", "warned"),
    [
        (ray_job(pod()), False),
        (ray_job(pod(gpu=1)), True),
        (ray_job(pod(gpu=1), backoffLimit=2), False),
        (in_set(backoffLimit=0), False),
        (in_set(**policy(codes("NotIn", 1))), True),
        (w.named("batch/v1", "CronJob", "cron", {"jobTemplate": job(backoffLimit=0)}), True),
        (job(backoffLimit=0, template=pod()), False),
    ],
)
async def test_apply_warns_only_of_what_gpubus_could_fail(workload, warned):
    assert len(await warnings_of(workload)) == warned
