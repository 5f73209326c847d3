"""How pods and each kind of job read, as tables of cases."""

import msgspec
import pytest

from gpubus.workloads.pods import Member, gpus_of, phase_of
from gpubus.workloads.trainers import TRAINERS, Workload
from tests.support.manifests import container, pod

UP = {"ready": True, "started": True, "state": {"running": {}}}
GONE = {"deletionTimestamp": "2024-01-01T00:00:00Z"}


def waiting(reason):
    return {"state": {"waiting": {"reason": reason}}}


def ended(**facts):
    return {"state": {"terminated": facts}}


def member(*apps, init=(), sidecar=None, metadata=None, **status):
    inits = [*([("side", sidecar)] if sidecar else []), *((f"i{n}", s) for n, s in enumerate(init))]
    manifest = pod(
        "p",
        *(container(f"c{number}") for number in range(len(apps))),
        init=[container(name, sidecar=name == "side") for name, _ in inits],
    )
    manifest["metadata"] |= metadata or {}
    manifest["status"] = status | {
        "initContainerStatuses": [state | {"name": name} for name, state in inits],
        "containerStatuses": apps,
    }
    return msgspec.convert(manifest, Member)


DONE, READY = ended(reason="Completed"), [{"type": "Ready", "status": "True"}]
# fmt: off
PHASES = {
    "not placed": (member(), ("Pending", 0, 1, 0)),
    "gated": (member(conditions=[{"reason": "SchedulingGated"}]), ("SchedulingGated", 0, 1, 0)),
    "evicted": (member(phase="Failed", reason="Evicted"), ("Evicted", 0, 1, 0)),
    "the second init container runs": (member({}, init=[DONE, {"restartCount": 2}]), ("Init:1/2", 0, 1, 2)),
    "init waits": (member({}, init=[waiting("ErrImagePull")]), ("Init:ErrImagePull", 0, 1, 0)),
    "init is killed": (member({}, init=[ended(exitCode=137, signal=9)]), ("Init:Signal:9", 0, 1, 0)),
    "a running sidecar is no init step": (member(UP, sidecar=UP | {"restartCount": 1}, phase="Running"), ("Running", 2, 2, 1)),
    "the first container's trouble wins": (member(ended(exitCode=3), waiting("CrashLoopBackOff")), ("ExitCode:3", 0, 2, 0)),
    "one is done and one runs": (member(DONE, UP, conditions=READY), ("Running", 1, 2, 0)),
    "the same, in a pod that is not ready": (member(DONE, UP), ("NotReady", 1, 2, 0)),
    "deleted": (member(UP, metadata=GONE, phase="Running"), ("Terminating", 1, 1, 0)),
    "deleted after its end": (member(DONE, metadata=GONE, phase="Succeeded"), ("Completed", 0, 1, 0)),
    "on a lost node": (member(UP, metadata=GONE, reason="NodeLost"), ("Unknown", 1, 1, 0)),
}
SHAPES = {
    "whole cards": (pod(gpu=2), {"whole": 2}),
    "shares add up": (pod("p", container("a", mem="4Gi"), container("b", gpu=2, percent=35)), {"4096Mi": 1, "35%": 2}),
    "gpushare's unit is not guessed": (pod(gpushare=141), {"gpu-mem:141": 1}),
    "an init container counts at the peak": (pod(mem=8, init=[container("i", mem=16)]), {"16Mi": 1}),
    "two sizes": (pod(mem=1, percent=1), {"invalid": 1}),
}
STATUSES = [
    ("pytorchjob", {"conditions": [{"type": "Running", "status": "True"}, {"type": "Succeeded", "status": "True"}]}, None, "SUCCEEDED"),
    ("tfjob", {"conditions": [{"type": "Queuing", "status": "True"}, {"type": "Running", "status": "False"}]}, None, "QUEUING"),
    ("tfjob", {"conditions": "misshapen"}, None, "PENDING"),
    ("mpijob", {"launcherStatus": "Failed"}, "Running", "FAILED"),
    ("mpijob", {}, "Pending", "PENDING"),
    ("mpijob", None, "Running", "RUNNING"),
    ("etjob", {"phase": "MaxWaitTimeExceeded"}, "Running", "MAX_WAIT_TIME_EXCEEDED"),
    ("deepspeedjob", {"phase": "Running"}, None, "PENDING"),
    ("sparkjob", {"applicationState": {"state": "COMPLETED"}}, None, "SUCCEEDED"),
    ("volcanojob", {"state": {"phase": "Inqueue"}}, None, "SUBMITTED"),
    ("rayjob", {"jobStatus": ""}, None, "PENDING"),
    ("job", {"succeeded": 1}, "Running", "RUNNING"),
    ("horovodjob", {"conditions": [{"type": "Complete", "status": "True"}]}, None, "SUCCEEDED"),
]
# fmt: on


@pytest.mark.parametrize(("given", "want"), PHASES.values(), ids=list(PHASES))
def test_a_pods_status(given, want):
    assert phase_of(given) == want


@pytest.mark.parametrize(("manifest", "want"), SHAPES.values(), ids=list(SHAPES))
def test_a_pods_gpus(manifest, want):
    assert gpus_of(msgspec.convert(manifest, Member).spec) == want


@pytest.mark.parametrize(("kind", "status", "chief", "want"), STATUSES)
def test_a_jobs_status(kind, status, chief, want):
    (trainer,) = (each for each in TRAINERS if kind in each.types.values())
    job = msgspec.convert({"metadata": {}, "status": status}, Workload)
    assert trainer.status(job, chief and member(phase=chief)) == want
