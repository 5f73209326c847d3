"""Evictions of Jobs, with the real Job controller."""

import json

import pytest

from pipeline.evictions import EVICTING_ANNOTATION, KEPT_AGE_ANNOTATION, Evicting
from pipeline.retries import JOB_FINALIZER
from tests.support.cluster import PODS
from tests.support.manifests import gang_labels, pod
from tests.support.quotas import team
from tests.support.servers import until

NODES = [{"name": "a", "gpus": [{"model": "X", "memory_mib": 16384}] * 8}]
JOBS = "/apis/batch/v1/namespaces/default/jobs"
OTHER = "/api/v1/namespaces/other/pods"


@pytest.fixture(autouse=True)
async def _no_jobs_are_left(cluster):
    yield
    await cluster.api.call("DELETE", JOBS, {"propagationPolicy": "Background"})


async def start(cluster, name, size, *, gang=False, policy="Never", **spec):
    notes = {"sim.gpubus.io/run-seconds": "3600"}
    template = {
        "metadata": {"labels": gang_labels(gang and name, size), "annotations": notes},
        "spec": pod(gpu=1, spec={"restartPolicy": policy})["spec"],
    }
    spec |= {"completions": size, "parallelism": size, "template": template}
    await cluster.api.call("POST", JOBS, {"metadata": {"name": name}, "spec": spec})


async def pods_of(cluster, job, count, phase, *, but=()):
    """Wait until it has so many in this phase. Returns them by their UIDs."""

    async def found():
        pods = await cluster.items(f"{PODS}?labelSelector=job-name%3D{job}")
        live = (each for each in pods if "deletionTimestamp" not in each["metadata"])
        own = {p["metadata"]["uid"]: p for p in live if p["status"]["phase"] == phase}
        return len(own) == count and own.keys().isdisjoint(but) and own

    return await until(found)


async def status(cluster, job):
    return json.loads(await cluster.api.call("GET", f"{JOBS}/{job}"))["status"]


async def test_a_gang_outlives_a_drain_and_a_reclaim_and_goes_before_later_work(
    cluster, gpubus, stack
):
    await start(cluster, "train", 8, gang=True, completionMode="Indexed")
    first = await pods_of(cluster, "train", 8, "Running")
    stack.kubectl("cordon", "a")  # Or the later gang takes the cards before the first is back.
    await start(cluster, "younger", 8, gang=True)
    await pods_of(cluster, "younger", 8, "Pending")
    gpubus("drain", "a", "--gpu=3")
    second = await pods_of(cluster, "train", 8, "Pending", but=first)

    async def have_their_ages():
        pods = await pods_of(cluster, "train", 8, "Pending")
        notes = [p["metadata"]["annotations"].get(KEPT_AGE_ANNOTATION) for p in pods.values()]
        return all(notes) and {json.loads(each)["evicted"] for each in notes} == first.keys()

    await until(have_their_ages)
    gpubus("uncordon", "a")
    stack.kubectl("uncordon", "a")
    assert (await pods_of(cluster, "train", 8, "Running")).keys() == second.keys()

    stack.kubectl("create", "namespace", "other")
    await cluster.api.call(
        "POST", "/apis/gpubus.io/v1alpha1/teams", team("other", guarantee={"*": 1})
    )
    owner = pod("owner", gpu=1)
    await cluster.api.call("POST", OTHER, owner | {"metadata": {"name": "owner"}})
    await pods_of(cluster, "train", 8, "Pending", but=second)
    await cluster.api.call("DELETE", OTHER, {"gracePeriodSeconds": 0})
    await pods_of(cluster, "train", 8, "Running")
    assert not (await status(cluster, "train")).get("failed")
    assert await cluster.metric("reclaims_total") == 8


async def test_a_job_loses_only_its_victims_unless_it_has_no_retries(cluster, gpubus):
    await start(cluster, "sweep", 6, policy="OnFailure", backoffLimit=1)
    before = await pods_of(cluster, "sweep", 6, "Running")
    await start(cluster, "once", 1, backoffLimit=0)
    (once,) = (await pods_of(cluster, "once", 1, "Running")).values()

    def card(each):
        booking = json.loads(each["metadata"]["annotations"]["gpubus.io/assignment"])
        return f"--gpu={booking['containers']['main'][0]['index']}"

    uids = sorted(before)
    for each in (once, before[uids[0]], before[uids[1]]):
        gpubus("drain", "a", card(each))
    gpubus("uncordon", "a")
    after = await pods_of(cluster, "sweep", 6, "Running", but=uids[:2])
    assert after.keys() > set(uids[2:])
    assert not (await status(cluster, "sweep")).get("failed")

    async def has_failed():
        return any(
            c["type"] == "Failed" for c in (await status(cluster, "once")).get("conditions", ())
        )

    await until(has_failed)

    # This is what a leader leaves behind if it dies just before it evicts.
    name, note = before[uids[2]]["metadata"]["name"], Evicting(uid=uids[2], untracked=True).text()
    edit = {"metadata": {"finalizers": None, "annotations": {EVICTING_ANNOTATION: note}}}
    await cluster.api.call("PATCH", f"{PODS}/{name}", edit)

    async def is_tracked_again():
        own = (await cluster.pod(name))["metadata"]
        return (
            own.get("finalizers") == [JOB_FINALIZER]
            and EVICTING_ANNOTATION not in own["annotations"]
        )

    await until(is_tracked_again)
