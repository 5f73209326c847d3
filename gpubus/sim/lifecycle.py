"""How a simulated pod runs and ends, and the status that a kubelet would report of it."""

import math
import re
from typing import Any

from pipeline.kube.objects import Container, Pod
from pipeline.kube.times import timestamp

RUN_ANNOTATION = "sim.gpubus.io/run-seconds"
STOP_ANNOTATION = "sim.gpubus.io/stop-seconds"
MEMORY_ANNOTATION = "sim.gpubus.io/memory-percent"
"""How much of each of its shares the pod uses."""
LOAD_ANNOTATION = "sim.gpubus.io/load-percent"
"""How busy it keeps each card on which it uses memory."""
JOB_SECONDS = 5.0

_SECONDS = r"\d{1,9}(?:\.\d+)?"


def run_seconds(pod: Pod) -> float:
    """How long the pod runs before it succeeds. No container is really started."""
    if pod.spec.restart_policy == "Always":
        return math.inf
    if (seconds := number(pod, RUN_ANNOTATION)) is not None:
        return seconds
    command = " ".join(word for c in pod.spec.containers for word in (*c.command, *c.args))
    if sleeps := re.findall(rf"\bsleep ({_SECONDS}|inf)([smhd]\b)?", command):
        units = {"m": 60, "h": 3600, "d": 86400}
        return max(float(count) * units.get(unit, 1) for count, unit in sleeps)
    in_job = any(owner.kind == "Job" for owner in pod.metadata.owner_references or ())
    return JOB_SECONDS if in_job else math.inf


def stop_seconds(pod: Pod) -> float:
    """How long the pod takes to stop once it is deleted."""
    return min(number(pod, STOP_ANNOTATION) or 0, pod.metadata.deletion_grace_period_seconds or 0)


def number(pod: Pod, annotation: str) -> float | None:
    text = pod.annotations.get(annotation, "").strip()
    return float(text) if re.fullmatch(_SECONDS, text, re.ASCII) else None


def status(pod: Pod, phase: str) -> dict[str, Any]:
    now, running = timestamp(), phase == "Running"

    def report(container: Container, *, runs: bool, code: int = 0) -> dict[str, Any]:
        ended = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": now}
        return {
            "name": container.name,
            "image": container.image,
            "imageID": "",
            "restartCount": 0,
            "ready": runs,
            "started": runs,
            "state": {"running": {"startedAt": now}} if runs else {"terminated": ended},
        }

    facts = {
        "PodScheduled": True,
        "Initialized": True,
        "ContainersReady": running,
        "Ready": running,
    }
    since = {(each.type, each.status): each.last_transition_time for each in pod.status.conditions}
    code = 143 if phase == "Failed" else 0
    return {
        "phase": phase,
        "startTime": pod.status.start_time or now,
        "conditions": [
            {
                "type": kind,
                "status": str(true),
                "lastTransitionTime": since.get((kind, str(true))) or now,
            }
            for kind, true in facts.items()
        ],
        "initContainerStatuses": [
            report(container, runs=running and container.restart_policy == "Always")
            for container in pod.spec.init_containers
        ],
        "containerStatuses": [report(c, runs=running, code=code) for c in pod.spec.containers],
    }
