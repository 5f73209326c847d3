"""A job's past is found by its name, also once its pods are gone."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request

from consumers.accounting import record_tenures
from consumers.api.history import Historian
from consumers.api.timeline import moments
from consumers.controllers.decisions import flush_decisions
from consumers.controllers.endings import add_endings
from gpubus.render.timeline import draw_timeline
from pipeline.bus.memory import MemoryBus
from pipeline.endings import ending_of
from pipeline.events import Decision, encode
from pipeline.kube.client import ApiError
from pipeline.lineage import lineage, named_by
from tests.render.test_tables import drawn
from tests.support.manifests import decoded, pod, waiter
from tests.support.world import World

KUBEFLOW = {
    "training.kubeflow.org/operator-name": "mpi-operator",
    "training.kubeflow.org/job-name": "x",
}
PARTS = {
    "job/x": ("Job/x", {}),
    "statefulset/x": ("StatefulSet/x", {}),
    "deployment/x": ("ReplicaSet/x-7d9f", {"pod-template-hash": "7d9f"}),
    "cronjob/x": ("Job/x-29473920", {}),
    "jobset/x": ("Job/x-workers-0", {"jobset.sigs.k8s.io/jobset-name": "x"}),
    "trainjob/x": ("Job/x-node-0", {"jobset.sigs.k8s.io/jobset-name": "x"}),
    "leaderworkerset/x": ("StatefulSet/x-0", {"leaderworkerset.sigs.k8s.io/name": "x"}),
    "rayjob/x": ("RayCluster/x-4k2hd", {"ray.io/cluster": "x-4k2hd"}),
    "pytorchjob/x": ("PyTorchJob/x", {}),
    "mpijob/x": ("Job/x-launcher", KUBEFLOW),
    "gang/g": ("", {}),
    "pod/p": ("", {}),
    "x": ("Job/x", {}),
}


@pytest.mark.parametrize(("words", "part"), PARTS.items(), ids=list(PARTS))
def test_a_pod_is_known_by_what_it_is_a_part_of(words, part):
    jobs = lineage(*part, "ml/g")
    assert named_by(words)("p", jobs)
    assert not named_by(f"{words}2")("p", jobs)
    assert not named_by("daemonset/x")("p", jobs)


def disrupted(reason):
    return {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}]}


ENDS = {
    "Succeeded": {"phase": "Succeeded"},
    "Failed": {"phase": "Failed"},
    "Unseen": {"phase": "Running"},
    "DeadlineExceeded": {"phase": "Failed", "reason": "DeadlineExceeded"},
    "EvictionByEvictionAPI": {"phase": "Failed"} | disrupted("EvictionByEvictionAPI"),
    "PreemptionByScheduler": {"phase": "Failed"} | disrupted("PreemptionByScheduler"),
    "OOMKilled": {
        "phase": "Failed",
        "containerStatuses": [{"state": {"terminated": {"reason": "OOMKilled"}}}],
    },
}


@pytest.mark.parametrize(("ending", "status"), ENDS.items(), ids=list(ENDS))
def test_a_pods_last_state_says_how_it_ended(ending, status):
    assert ending_of(decoded(pod() | {"status": status})) == ending


async def test_a_pod_that_leaves_the_watch_undeleted_is_read_once_more(monkeypatch):
    """The watch is of live pods, so its last event has the state before the end."""
    monkeypatch.setattr("consumers.controllers.endings._MOST_S", None)
    world, stored = World(), {}
    record_tenures(world.view)
    world.add_node("a", *[100] * 5)
    for name in ("Succeeded", "DeadlineExceeded", "gone", "namesake", "deleted"):
        world.schedule(waiter(name, gpu=1))
        world.update(name, status={"startTime": "2027-01-15T08:00:00Z"})
        manifest = world.manifests[name]
        deleted = {"deletionTimestamp": "2027-01-15T08:00:00Z"}
        manifest["metadata"] |= deleted if name == "deleted" else {}
        world.view.pod_ended(decoded(manifest))
        manifest["metadata"] |= deleted | {"uid": "new" if name == "namesake" else f"uid-{name}"}
        stored[name] = encode(manifest | {"status": ENDS.get(name, ENDS["Failed"])})

    async def call(_, path):
        if (name := path.rpartition("/")[2]) == "gone":
            raise ApiError("not found", 404)
        return stored[name]

    unsent = dict(enumerate(world.view.decisions.take(99)))
    await add_endings(SimpleNamespace(call=call), unsent)
    causes = [each.cause for each in unsent.values() if each.kind == "stopped"]
    assert causes == ["Succeeded", "DeadlineExceeded", "Unseen", "Unseen", "Deleted"]


def test_a_gangs_pods_share_their_moments():
    def at(second, kind, name, **fields):
        decision = Decision(kind=kind, pod=f"ml/{name}", pod_uid=name, **fields)
        return datetime.fromtimestamp(second, UTC), decision

    evicted = {"node": "a", "cause": "Preempted", "reason": "Evicted for x/y", "for_job": "x/y"}
    found = moments(
        [
            *(at(2, "bound", name, node="a", queued_s=1) for name in "pq"),
            *(at(3, "started", name, node="a", queued_s=1) for name in "pq"),
            at(10.5, "preempted", "p", **evicted),
            at(11, "stopped", "p", cause="EvictionByEvictionAPI"),
            at(11, "refused", "r", queued_s=10),
            at(12, "preempted", "q", **evicted),
            *(at(20, "bound", name, node="b", queued_s=12) for name in "rs"),
            at(30, "stopped", "r", node="b", cause="OOMKilled"),
        ]
    )
    assert [line.partition("UTC: ")[2] for line in drawn(draw_timeline, found) if "UTC" in line][
        :5
    ] == [
        "2 pod(s) queued.",
        "2 pod(s) started on a.",
        "2 pod(s) evicted on a. Evicted for x/y.",
        "2 pod(s) queued again.",
        "2 pod(s) started again on b.",
    ]
    assert [(each.cause, each.for_job) for each in found if each.cause] == [
        ("Preempted", "x/y"),
        ("OOMKilled", None),
    ]


async def test_the_route_has_the_pods_that_are_gone_and_those_not_yet_tried():
    world, bus = World(), MemoryBus()
    record_tenures(world.view)
    world.add_node("a", 100, 100)
    first, second, other = (waiter(name, age=10**8, gpu=1) for name in ("t-1", "t-2", "other"))
    for manifest in (first, second):
        manifest["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "t", "uid": "t"}]
    for manifest in (first, other):
        world.schedule(manifest)
        world.update(manifest["metadata"]["name"], status={"startTime": "2027-01-15T08:00:00Z"})
    world.update("t-1", status=ENDS["OOMKilled"])
    world.offer(second)
    await flush_decisions(bus, world.view.decisions)
    request = make_mocked_request("GET", "/?namespace=default&job=job/t")
    found = await Historian(world.view, bus).timeline(request)
    assert [(each.what, each.pods, each.cause) for each in found.items] == [
        ("queued", ["default/t-1", "default/t-2"], None),
        ("started", ["default/t-1"], None),
        ("ended", ["default/t-1"], "OOMKilled"),
    ]
