"""Quotas and teams against the real API server and kube-scheduler."""

import asyncio
import json

import pytest

from consumers.controllers.peers import PeerLookout
from consumers.state.view import View
from gpubus.local.custom_resources import DEFINITIONS
from pipeline.kube.client import ApiError
from pipeline.kube.failures import ignoring
from pipeline.quotas import KAI_QUEUE, TEAM, QuotaKind
from tests.e2e.test_queue import until_bound
from tests.support.manifests import pod
from tests.support.quotas import GB, capped, elastic, kai_queue, manifest_of, member, team, typed
from tests.support.servers import until

NODES = [{"name": "a", "gpus": [{"model": "X", "memory_mib": 16384}] * 2}]


async def apply(cluster, manifest):
    path = typed(manifest)[0].path(manifest["metadata"]["namespace"])
    await cluster.api.call("POST", path, manifest)
    return path


async def until_used(cluster, path, used):
    async def written():
        return (await cluster.items(path))[0].get("status", {}).get("used") == used

    await until(written)


async def test_a_cap_holds_shows_its_use_and_lets_go_when_it_is_edited(cluster):
    quota = capped("default", mem=10000, gpu=1)
    path = await apply(cluster, quota)
    await until_used(cluster, path, {"limits.nvidia.com/gpumem": "0"})
    await cluster.create(pod("half", percent=50))
    await until_bound(cluster, "half")
    await cluster.create(pod("more", gpushare=4))
    await cluster.refused("more", "the namespace's GPU quota would be exceeded")
    await until_used(cluster, path, {"limits.nvidia.com/gpumem": "8192"})
    events = await cluster.items("/api/v1/namespaces/default/events?fieldSelector=reason%3DQuotaNotEnforced")  # fmt: skip
    assert ["enforces limits.nvidia.com/gpu;" in event["message"] for event in events] == [True]
    await cluster.api.call("PATCH", f"{path}/cap", {"spec": {"hard": {"limits.nvidia.com/gpumem": None}}})  # fmt: skip
    await until_bound(cluster, "half", "more")
    await until_used(cluster, path, None)
    await cluster.api.call("DELETE", path)


async def test_a_lender_reclaims_at_equal_priority(cluster, gpubus):
    await cluster.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": "lender"}})
    paths = [await apply(cluster, elastic(name, 16)) for name in ("lender", "default")]
    await until_used(cluster, paths[1], {GB: "0"})
    for names in ["own"], ["own", "borrowed"]:
        await cluster.create(pod(names[-1], gpu=1, spec={"terminationGracePeriodSeconds": 0}))
        await until_bound(cluster, *names)

    async def labelled():
        labels = [p["metadata"].get("labels", {}).get("nos.nebuly.com/capacity") for p in await cluster.items()]  # fmt: skip
        return set(labels) == {"in-quota", "over-quota"}

    await until(labelled)
    await until_used(cluster, paths[1], {GB: "32"})
    theirs = "/api/v1/namespaces/lender/pods"
    await cluster.api.call("POST", theirs, member("owner", "lender", gpu=1))

    async def returned():
        return (await cluster.items(theirs))[0]["spec"].get("nodeName")

    await until(returned)
    assert len(await cluster.items()) == 1
    assert await cluster.metric("reclaims_total") == 1
    for path in (*paths, theirs):
        await cluster.api.call("DELETE", path, {"gracePeriodSeconds": 0})


async def test_teams_are_validated_and_show_their_use_and_mistakes(cluster, stack):
    span = {"from": "2027-03-05T08:00:00Z", "until": "2027-03-04T08:00:00Z", "guarantee": {}}
    for words, spec in {
        "greater than or equal to 0": {"guarantee": {"X": -1}},
        "later than from": {"windows": [span]},
        "add a unit": {"minRuntime": 30},
        "spec.minRuntime": {"minRuntime": "soon"},
        "spec.namespaces": {"namespaces": ["Not One"]},
    }.items():
        with pytest.raises(ApiError, match=words):
            await cluster.api.call("POST", TEAM.path(), team("bad", **spec))

    async def shown(kind, *cells):
        await until(lambda: " ".join(cells) in " ".join(stack.kubectl("get", kind).split()))

    spec = {"parent": "top", "guarantee": {"X": 1.5}, "limit": {"*": 2}, "minRuntime": "1h30m"}
    await cluster.api.call("POST", TEAM.path(), team("own", "default", **spec))
    await cluster.api.call("POST", KAI_QUEUE.path(), kai_queue("q", limit=0.5, parentQueue="q"))
    await cluster.create(pod("half", percent=50))
    await shown("teams", "own", "top", '{"X":1.5}', '{"*":2}', "0.5", "False")
    await shown(KAI_QUEUE.resource, "q", "q", "0", "0.5", "False")
    problems = json.loads((await cluster.http("/v1/status"))[1])["quota_problems"]
    assert problems.keys() == {"Team/own", "Queue/q"}
    await cluster.api.call("POST", TEAM.path(), team("top", minRuntime=0))
    stack.kubectl("wait", "--for=condition=Valid", "team/own", "team/top")
    events = await cluster.items("/api/v1/events?fieldSelector=involvedObject.kind%3DTeam")
    assert ["parent top does not exist" in each["message"] for each in events] == [True]
    for kind in TEAM, KAI_QUEUE:
        await cluster.api.call("DELETE", kind.path())


async def test_a_tenant_cannot_pose_as_kai_and_other_queues_are_noted(cluster):
    async def create(api_version, kind, **spec):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}  # fmt: skip
        new, version = QuotaKind(api_version, kind), api_version.split("/")[1]
        own = {"group": new.group, "scope": "Cluster", "names": {"kind": kind, "plural": new.plural}}  # fmt: skip
        own["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
        await cluster.api.call("POST", DEFINITIONS, {"metadata": {"name": new.resource}, "spec": own})  # fmt: skip

        async def made():
            with ignoring(404):
                return await cluster.api.call("POST", new.path(), manifest_of(*new, "", "one", spec))  # fmt: skip

        return json.loads(await until(made))["metadata"]["uid"]

    async def scheduler_in(namespace):
        await cluster.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        owner = {"apiVersion": "kai.scheduler/v1", "kind": "SchedulingShard", "name": "one", "uid": shard}  # fmt: skip
        labels = {"app": "kai-scheduler-default"}
        template = {"metadata": {"labels": labels}, "spec": pod("kai")["spec"]}
        spec = {"selector": {"matchLabels": labels}, "template": template, "paused": True}
        metadata = {"name": labels["app"], "ownerReferences": [owner]}
        path = f"/apis/apps/v1/namespaces/{namespace}/deployments"
        await cluster.api.call("POST", path, {"metadata": metadata, "spec": spec})
        return f"{path}/{labels['app']}"

    async def kai_runs():
        await lookout.step()
        return view.quotas.kai_runs

    lookout = PeerLookout(view := View(), cluster.api)
    _, shard, *_ = await asyncio.gather(
        create("kai.scheduler/v1", "Config", namespace="theirs"),
        create("kai.scheduler/v1", "SchedulingShard"),
        create("scheduling.volcano.sh/v1beta1", "Queue"),
        create("kueue.x-k8s.io/v1beta1", "ClusterQueue"),
    )
    await scheduler_in("kai-scheduler")
    assert not await kai_runs()
    real = await scheduler_in("theirs")
    assert await kai_runs()
    await cluster.api.call("PATCH", real, {"spec": {"replicas": 0}})
    assert not await kai_runs()
    volcano, kueue = view.team_notes()
    assert ("Volcano's Queues (one)" in volcano, "Kueue's ClusterQueues (one)" in kueue) == (True, True)  # fmt: skip
