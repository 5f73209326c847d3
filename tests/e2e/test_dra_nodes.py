"""Nodes of NVIDIA's DRA driver, with the real scheduler's allocation and claim controller."""

import json

import pytest

from pipeline.claims import DRA, DRIVER
from pipeline.kube.client import ApiError
from tests.support.manifests import gang_labels, pod
from tests.support.servers import until

CARD = {"model": "X", "memory_mib": 16384}
NODES = [
    {"name": "dra", "mode": "observe", "dra": True, "gpus": [CARD] * 3},
    {"name": "shared", "gpus": [CARD]},
]
HERE = f"{DRA}/namespaces/default"


@pytest.fixture(scope="module", autouse=True)
def _gate():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUBUS_KUBERNETES_FEATURE_GATES", "DRAExtendedResource=true")
        yield


@pytest.fixture
async def site(cluster):
    for count in (1, 3):
        made = {"metadata": {"name": f"cards-{count}"}, "spec": {"spec": cards(count)}}
        await cluster.api.call("POST", f"{HERE}/resourceclaimtemplates", made)
    await cluster.until_alive(["dra", "shared"])
    yield cluster
    await cluster.api.call("DELETE", f"{HERE}/resourceclaimtemplates")


def cards(count):
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, "count": count}}
    return {"devices": {"requests": [request]}}


def claiming(name, count=1, labels=None, named=None, **spec):
    source = {"resourceClaimName": named} if named else {"resourceClaimTemplateName": f"cards-{count}"}  # fmt: skip
    made = pod(name, spec={"resourceClaims": [{"name": "gpu"} | source]} | spec)
    made["spec"]["containers"][0]["resources"]["claims"] = [{"name": "gpu"}]
    made["metadata"]["labels"] = labels or {}
    return made


async def running(cluster, *names):
    async def exactly():
        pods = await cluster.items()
        live = (p for p in pods if "deletionTimestamp" not in p["metadata"])
        return {p["metadata"]["name"] for p in live if p["spec"].get("nodeName")} == set(names)

    await until(exactly)


async def refuses(cluster, path, manifest):
    try:
        await cluster.api.call("POST", f"{path}?dryRun=All", manifest)
    except ApiError as error:
        return "a GPU limit covers this namespace" in str(error)
    return False


async def why(cluster, name):
    return json.loads((await cluster.http(f"/v1/why?pod=default/{name}"))[1])


async def taken(cluster, count):
    async def booked():
        return sorted(await cluster.booked("dra")) == [0] * (3 - count) + [16384] * count

    await until(booked)


async def test_claims_and_limits_wait_in_one_queue_start_as_gangs_and_preempt(stack, site):
    await site.create(claiming("first"), pod("by-limit", gpu=1, on="dra"))
    await running(site, "first", "by-limit")
    await site.create(*(claiming(f"g{n}", labels=gang_labels("g", 2)) for n in range(2)))
    await site.refused("g1", "the gang")
    await site.create(pod("share", mem=1000))
    await running(site, "first", "by-limit", "share")
    await taken(site, 2)
    assert (await why(site, "g0"))["state"] == "gang-waiting"

    await site.delete("first", gracePeriodSeconds=0)
    await running(site, "by-limit", "share", "g0", "g1")

    stack.kubectl("create", "priorityclass", "high", "--value=100")
    await site.create(claiming("urgent", priorityClassName="high"))
    await running(site, "share", "g0", "g1", "urgent")

    # kube-scheduler by itself would give the freed card to the small pod.
    patient = ("create", "priorityclass", "patient", "--value=50", "--preemption-policy=Never")
    stack.kubectl(*patient)
    await site.create(claiming("large", 3, priorityClassName="patient"))
    await site.refused("large", "cannot allocate")
    await site.create(claiming("small"))
    await site.delete("urgent", gracePeriodSeconds=0)
    await site.refused("small", "room is held")
    for name in ("g0", "g1"):
        await site.delete(name, gracePeriodSeconds=0)
    await running(site, "share", "large")


async def test_a_shared_claim_is_counted_once_and_no_claim_passes_a_teams_limit(
    stack, site, gpubus
):
    await site.api.call("POST", f"{HERE}/resourceclaims", {"metadata": {"name": "both"}, "spec": cards(1)})  # fmt: skip
    await site.create(claiming("a", named="both"), claiming("b", named="both"))
    await running(site, "a", "b")
    assert (await site.pod("a"))["spec"]["schedulerName"] == "default-scheduler"
    await site.refused("a", "other pods may share a named claim", bound=True)
    await taken(site, 1)
    team = {"metadata": {"name": "t"}, "spec": {"namespaces": ["default"], "limit": {"*": 2}}}
    team |= {"apiVersion": "gpubus.io/v1alpha1", "kind": "Team"}
    await site.api.call("POST", "/apis/gpubus.io/v1alpha1/teams", team)
    await until(lambda: refuses(site, f"{HERE}/resourceclaims", {"metadata": {"name": "c"}, "spec": cards(1)}))  # fmt: skip
    assert await refuses(site, "/api/v1/namespaces/default/pods", claiming("c", named="both"))
    await site.create(claiming("late", 2))
    await site.api.call("POST", f"{HERE}/resourceclaimtemplates", {"metadata": {"name": "cards-2"}, "spec": {"spec": cards(2)}})  # fmt: skip
    await site.refused("late", "create it again")
    await site.create(claiming("within"))
    await running(site, "a", "b", "within")
    await site.create(pod("beyond", gpu=1, on="dra"))
    await site.refused("beyond", "quota")

    await site.delete("a", gracePeriodSeconds=0)
    await site.delete("within", gracePeriodSeconds=0)
    await running(site, "b", "beyond")

    async def billed():
        rows = json.loads(gpubus("report", "--by=pod", "-o", "json"))["items"]
        return {"default/b", "default/beyond"} <= {row["pod"] for row in rows}

    await until(billed, every=1)
