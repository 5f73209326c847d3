"""Quotas against the real API server and kube-scheduler."""

from tests.e2e.test_queue import until_bound
from tests.support.manifests import pod
from tests.support.quotas import GB, capped, elastic, member, typed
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
