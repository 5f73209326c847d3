"""Follows the batch Jobs, whose pods the Job controller replaces. It has no I/O and no clock."""

import math
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.audit import Json, has_ended
from benchmarks.chaos.facts import (
    RECOVERY_S,
    Findings,
    JobKind,
    Violation,
    condition,
    is_stopping,
    name_of,
    node_of,
    owner_of,
)
from benchmarks.chaos.timeline import Timeline


@dataclass
class BatchJob:
    name: str
    kind: JobKind
    pods: dict[str, str] = field(default_factory=dict)
    """The node, if any, of each that is not stopping."""
    short_since: float = math.inf
    """It has lost a pod, and not all have been replaced."""
    suspended_since: float = math.inf
    interrupted: bool = False
    """It has lost a pod, and has not run whole since."""
    failed: bool = False
    dismissed: bool = False

    @property
    def runs(self) -> bool:
        return len(self.pods) == self.kind.workers and all(self.pods.values())


class BatchJobs:
    def __init__(self, findings: Findings) -> None:
        self.all: dict[str, BatchJob] = {}
        self.restarts = Counter[JobKind]()
        """How often one ran whole again after an eviction."""
        self.requeued_s: list[float] = []
        """From the first pod that one lost to the last that it was given."""
        self._findings = findings

    def add(self, kind: JobKind) -> BatchJob:
        """Before it is created."""
        job = BatchJob(f"job-{len(self.all)}", kind)
        self.all[job.name] = job
        return job

    def job_seen(self, found: Json, now: float) -> None:
        """No simulated pod fails by itself or uses too much, so each failure is gpubus's doing."""
        if (job := self.all[name_of(found)]).dismissed:
            return
        suspended = found["spec"].get("suspend")
        job.suspended_since = min(job.suspended_since, now) if suspended else math.inf
        if spent := found["status"].get("failed"):
            self._findings.add(Violation.RETRY_SPENT, job.name, f"({job.kind}) has spent {spent}")
        end = condition(found, "FailureTarget") or condition(found, "Failed")
        if end.get("status") == "True":
            job.failed = True
            self._findings.add(Violation.JOB_FAILED, job.name, f"({job.kind}): {end['message']}")

    def pod_seen(self, pod: Json, now: float, *, gone: bool = False) -> None:
        if (job := self.all.get(owner_of(pod))) is None:
            return
        if not (gone or is_stopping(pod) or has_ended(pod)):
            job.pods[name_of(pod)] = node_of(pod)
        elif job.pods.pop(name_of(pod), None) is not None and not job.dismissed:
            job.short_since, job.interrupted = min(job.short_since, now), True
        if len(job.pods) >= job.kind.workers and math.isfinite(job.short_since):
            self.requeued_s.append(now - job.short_since)
            job.short_since = math.inf
        if job.interrupted and job.runs:
            job.interrupted = False
            self.restarts[job.kind] += 1

    def is_dismissed(self, pod: Json) -> bool:
        return bool((job := self.all.get(owner_of(pod))) and job.dismissed)

    def tick(self, now: float, timeline: Timeline) -> None:
        for job in (each for each in self.all.values() if not (each.dismissed or each.failed)):
            for since, text in (
                (job.suspended_since, "is suspended"),
                (job.short_since, f"has {len(job.pods)} of its pods"),
            ):
                if since < now and now > timeline.calm_for(RECOVERY_S, since):
                    self._findings.add(Violation.NOT_REQUEUED, job.name, f"({job.kind}) {text}")
