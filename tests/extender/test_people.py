"""Whose work the webhook takes a pod to be. tests/e2e/test_admission.py has real controllers."""

import asyncio
import base64
import contextlib
import copy
import functools
import json
import operator

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from consumers.extender import owners
from consumers.extender.admission import admission_routes
from consumers.metrics import Metrics
from consumers.state.pods import summarize
from gpubus.server_settings import ServerSettings
from pipeline.errors import UsageError
from pipeline.kube.client import ApiError
from pipeline.kube.objects import Pod
from pipeline.routing import RoutingSettings
from pipeline.routing.people import SharedAccounts
from pipeline.teams import PREEMPTIBILITY_LABEL, QUEUE_LABEL, USER_ANNOTATION
from tests.support.manifests import pod
from tests.support.quotas import kai_queue, team
from tests.support.teams import Org
from tests.support.workloads import leader_worker_set, stateful_set

CONTROLLER = "system:serviceaccount:kube-system:job-controller"
OPERATOR = "system:serviceaccount:operators:jobset"
ROBOT, HUB = "system:serviceaccount:default:robot", "system:serviceaccount:default:hub"
GROUPS = {"Job": "batch", "CronJob": "batch", "JobSet": "jobset.x-k8s.io", "Other": "example.com"}
NOTE = "gpubus.io/job-creator"


def owned(manifest, owner=None, **labels):
    manifest["metadata"] |= {"namespace": "default", "labels": labels}
    if owner:
        names = {key: owner["metadata"][key] for key in ("name", "uid")}
        kind = {key: owner[key] for key in ("apiVersion", "kind")}
        manifest["metadata"]["ownerReferences"] = [names | kind | {"controller": True}]
    return manifest


def forged(owner=None, **labels):
    return owned(pod(gpu=1, annotations={USER_ANNOTATION: "forged"}), owner, **labels)


def patched(manifest, edits):
    made = copy.deepcopy(manifest)
    for edit in edits:
        steps = edit["path"].split("/")[1:]
        *above, key = (int(s) if s.isdecimal() else s.replace("~1", "/") for s in steps)
        parent = functools.reduce(operator.getitem, above, made)
        if edit["op"] == "remove":
            del parent[key]
        else:
            parent[key] = edit["value"]
    return made


class Webhook:
    """It also stands for the API server, which holds the workloads."""

    def __init__(self):
        self.stored, self.reads, self.warnings, self.trouble = {}, 0, [], None

    async def call(self, _, path, **__):
        self.reads += 1
        await asyncio.sleep(0)
        if self.trouble:
            await self.trouble()
        if path not in self.stored:
            raise ApiError("not found", 404)
        return json.dumps(self.stored[path])

    async def admit(self, account, manifest, path="", old=None):
        request = {"uid": "u", "object": manifest, "oldObject": old, "userInfo": {"username": account}}  # fmt: skip
        reply = await self.http.post(f"/admit{path}", json={"request": request})
        response = (await reply.json())["response"]
        self.warnings = response.get("warnings", [])
        return patched(manifest, json.loads(base64.b64decode(response.get("patch", "W10="))))

    async def workload(self, account, kind="Job", owner=None, spec=None, **labels):
        name, version = f"w{len(self.stored)}", f"{GROUPS[kind]}/v1"
        metadata = {"name": name, "uid": f"uid-{name}", "annotations": {NOTE: "forged"}}
        spec = {"template": pod(gpu=1)} | (spec or {})
        made = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        made = await self.apply(account, owned(made, owner, **labels))
        assert made["spec"] == spec
        return made

    async def apply(self, account, made):
        """Stores a workload or a PodGroup."""
        made = await self.admit(account, made, "/workloads")
        plural, name = f"{made['kind'].lower()}s", made["metadata"]["name"]
        self.stored[f"/apis/{made['apiVersion']}/namespaces/default/{plural}/{name}"] = made
        return made

    async def person(self, account, manifest):
        return (await self.admit(account, manifest))["metadata"]["annotations"].get(USER_ANNOTATION)


@contextlib.asynccontextmanager
async def serving(*shared, objects=(), known=True, **settings):
    hook, org, app = Webhook(), Org(1, objects=objects), web.Application()
    parts = Metrics(org.view), (), hook, org.scheduler.evaluation, lambda _: known, lambda _: False
    app.add_routes(admission_routes(RoutingSettings(**settings), *parts, SharedAccounts(*shared)))
    async with TestClient(TestServer(app)) as hook.http:
        yield hook


@pytest.fixture
async def hook():
    async with serving() as made:
        yield made


async def test_a_bare_pod_is_its_creators_and_costs_no_read(hook):
    people = [await hook.person(each, forged()) for each in ("ann", "system:admin", ROBOT, OPERATOR)]  # fmt: skip
    assert (people, hook.reads) == (["ann", "system:admin", ROBOT, OPERATOR], 0)


async def test_a_pod_that_opts_out_but_names_our_scheduler_is_its_creators_too(hook):
    manifest = forged(**{"gpubus.io/webhook": "ignore"})
    manifest["spec"]["schedulerName"] = "gpubus"
    assert await hook.person("ann", manifest) == "ann"


@pytest.mark.parametrize(
    ("scheduler", "notes", "want"),
    [("gpubus", {}, "ann"), ("volcano", {}, ""), ("gpubus", {"kubernetes.io/config.mirror": "1"}, "")],
)  # fmt: skip
def test_the_annotation_counts_only_where_the_webhook_writes_it(scheduler, notes, want):
    manifest = pod(gpu=1, annotations={USER_ANNOTATION: "ann"} | notes, spec={"schedulerName": scheduler})  # fmt: skip
    assert summarize(msgspec.convert(manifest, Pod), "GiB").person == want


@pytest.mark.parametrize(
    ("kind", "maker", "want"),
    [("CronJob", CONTROLLER, "ann"), ("JobSet", OPERATOR, "ann"), ("CronJob", "bob", "bob"), ("JobSet", "bob", "bob"),
     ("CronJob", OPERATOR, OPERATOR), ("JobSet", ROBOT, ROBOT), ("Other", OPERATOR, OPERATOR)],
)  # fmt: skip
async def test_only_an_owners_controller_acts_for_its_creator(hook, kind, maker, want):
    top = await hook.workload("ann", kind)
    assert await hook.person(maker, forged(top)) == want
    assert await hook.person(CONTROLLER, forged(await hook.workload(maker, owner=top))) == want


async def test_a_job_that_is_given_another_owner_is_nobodys(hook):
    anns, bobs = [await hook.workload(each, "CronJob") for each in ("ann", "bob")]
    job = owned(await hook.workload(CONTROLLER, owner=bobs), anns)
    assert await hook.person(CONTROLLER, forged(job)) is None


@pytest.mark.parametrize("change", [{"uid": "earlier"}, {"name": "gone"}, {"name": "../../x"}])
async def test_a_reference_to_no_workload_is_nobodys(hook, change):
    manifest = forged(await hook.workload("ann"))
    manifest["metadata"]["ownerReferences"][0] |= change
    assert await hook.person(CONTROLLER, manifest) is None
    assert hook.reads == ("/" not in change.get("name", ""))


@pytest.mark.parametrize("before", [{NOTE: "ann"}, {}])
@pytest.mark.parametrize("after", [{NOTE: "bob"}, {}])
async def test_an_edit_leaves_the_note_as_it_was(hook, before, after):
    job = await hook.workload("ann")
    old, new = (job | {"metadata": job["metadata"] | {"annotations": each}} for each in (before, after))  # fmt: skip
    assert (await hook.admit("bob", new, "/workloads", old))["metadata"]["annotations"] == before


async def refuse():
    raise ApiError("forbidden", 403)


@pytest.mark.parametrize(("trouble", "want"), [(None, "ann"), (refuse, None), (asyncio.Future, None)])  # fmt: skip
async def test_a_jobs_pods_share_one_read_even_if_it_fails(monkeypatch, trouble, want):
    monkeypatch.setattr(owners, "_KEPT_S", 3600)
    monkeypatch.setattr(owners, "_READ_S", 0.05 if trouble else 3600)
    async with serving() as hook:
        manifest, hook.trouble = forged(await hook.workload("ann")), trouble
        people = await asyncio.gather(*(hook.person(CONTROLLER, manifest) for _ in range(20)))
        assert ({*people, await hook.person(CONTROLLER, manifest)}, hook.reads) == ({want}, 1)


@pytest.mark.parametrize(
    ("names", "want"),
    [((), ["cy", "cy", "ann", HUB, ROBOT, "ann"]), ((HUB,), ["cy", ROBOT, "ann", "cy", ROBOT, "ann"])],
)  # fmt: skip
async def test_only_a_shared_account_names_people_in_the_label(names, want):
    async with serving("user", names) as hook:
        accounts = HUB, ROBOT, "ann"
        jobs = [await hook.workload(each) for each in accounts]
        bare = [await hook.person(each, forged(user="cy")) for each in accounts]
        assert bare + [await hook.person(CONTROLLER, forged(j, user="cy")) for j in jobs] == want
        assert await hook.person(HUB, forged()) == HUB


@pytest.mark.parametrize(
    ("wrong", "cure"),
    [({"user_label": "a=b"}, "no label's key"), ({"user_label_accounts": [HUB]}, "also give --user-label")],
)  # fmt: skip
def test_a_wrong_setting_is_refused(wrong, cure):
    with pytest.raises(UsageError, match=cure):
        ServerSettings(**wrong)


async def test_the_top_owners_labels_win_unless_a_selector_reads_them(hook):
    keep = {PREEMPTIBILITY_LABEL: "non-preemptible"}
    top = await hook.workload("ann", "CronJob", other="x", **{QUEUE_LABEL: "top"})
    own = {QUEUE_LABEL: "own"}
    for selector, want in (({"app": "a"}, "top"), (own, "own")):
        spec = {"selector": {"matchLabels": selector}}
        job = await hook.workload(CONTROLLER, "Job", top, spec, **keep, **{QUEUE_LABEL: "job"})
        made = await hook.admit(CONTROLLER, forged(job, **own))
        assert made["metadata"]["labels"] == keep | {QUEUE_LABEL: want}


@pytest.mark.parametrize(
    ("objects", "known", "warned"),
    [([kai_queue("a")], True, True), ([kai_queue("a")], False, False), ([kai_queue("b")], True, False), ([team("a")], True, False)],
)  # fmt: skip
async def test_a_missing_queue_is_warned_of(objects, known, warned):
    async with serving(objects=objects, known=known) as hook:
        await hook.admit("ann", forged(**{QUEUE_LABEL: "b"}))
        assert ["no Queue b" in each for each in hook.warnings] == [True] * warned
        await hook.workload("ann", **{QUEUE_LABEL: "b"})
        assert ["no Queue b" in each for each in hook.warnings] == [True] * warned


async def test_the_leader_and_the_workers_of_a_leader_worker_set_are_its_creators(hook):
    name = {"leaderworkerset.sigs.k8s.io/name": "lws"}
    top = await hook.apply("ann", leader_worker_set(pod(gpu=1), pod(gpu=1)))
    leaders = await hook.apply(OPERATOR, owned(stateful_set("lws"), top, **name))
    leader = forged(leaders)
    leader["metadata"]["uid"] = "uid-leader"
    workers = await hook.apply(OPERATOR, owned(stateful_set("lws-0"), leader, **name))
    bobs = await hook.apply("bob", owned(stateful_set("bobs"), leader, **name))
    people = [await hook.person(CONTROLLER, each) for each in (leader, forged(workers), forged(bobs))]  # fmt: skip
    assert people == ["ann", "ann", "bob"]
