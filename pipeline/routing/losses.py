"""Warns of a workload that an eviction would fail, since gpubus can arrange nothing for it."""

import contextlib
from collections.abc import Sequence

from msgspec import convert

from pipeline.kube.jobs import JobSpec
from pipeline.kube.objects import Named
from pipeline.operators import KUBEFLOW_KINDS, pod_sets
from pipeline.retries import KubeflowJob, Loss, job_loss
from pipeline.routing.creators import controller_of
from pipeline.routing.manifest import Json

_CAUSES = {
    Loss.NO_RETRIES: (
        "since it allows no retry; set its backoff limit to 1 or more, and an eviction will spend "
        "none of them"
    ),
    Loss.BY_EXIT_CODE: (
        "since its podFailurePolicy covers the exit codes of a stopped container; put first a rule "
        "with the action Ignore for the condition DisruptionTarget"
    ),
    Loss.LEFT_TO_KUEUE: (
        "since only Kueue may suspend it; give its replicas the restartPolicy OnFailure if it is "
        "a PyTorchJob, PaddleJob or JAXJob, or else run it as a TrainJob or a JobSet"
    ),
}
_RAY_HEAD = "since its head would go too; set spec.backoffLimit, of which each eviction spends one"


def loss_warnings(workload: Json, ours: Sequence[bool]) -> list[str]:
    """`ours` says of each of its templates whether gpubus places those pods."""
    # Operators' definitions let much through, and nobody reads the warnings that a controller gets.
    with contextlib.suppress(KeyError, TypeError, AttributeError, ValueError):
        if any(ours) and not controller_of(convert(workload, Named).metadata):
            kind, cause = workload["kind"], _cause(workload, ours)
            return [f"an eviction by gpubus can fail this {kind}, {cause}"] if cause else []
    return []


def _cause(workload: Json, ours: Sequence[bool]) -> str | None:
    kind, spec, version = workload["kind"], workload["spec"], workload["apiVersion"]
    if kind == "RayJob":
        return _RAY_HEAD if ours[0] and not spec.get("backoffLimit") else None
    if version == "kubeflow.org/v1" and kind in KUBEFLOW_KINDS:
        roles = [each.name for each, own in zip(pod_sets(workload), ours, strict=False) if own]
        return _CAUSES.get(convert(workload, KubeflowJob).loss(roles))
    if kind == "JobSet":
        jobs = [each["template"] for each in spec["replicatedJobs"]]
    else:
        jobs = [spec.get("jobTemplate", workload)] if version == "batch/v1" else []
    losses = (
        job_loss(convert(job["spec"], JobSpec), in_job_set=kind == "JobSet")
        for job, own in zip(jobs, ours, strict=False)
        if own
    )
    return next(filter(None, map(_CAUSES.get, losses)), None)
