"""How a pod ended, by its last state."""

from pipeline.kube.objects import Pod

SUCCEEDED, UNSEEN = "Succeeded", "Unseen"
ENDINGS = {
    "PreemptionByScheduler": "kube-scheduler evicted it for a pod of higher priority",
    "EvictionByEvictionAPI": "Somebody evicted it, as `kubectl drain` and autoscalers do",
    "DeletionByTaintManager": "Its node failed, or got a taint that it does not tolerate",
    "DeletionByPodGC": "Its node is gone",
    "TerminationByKubelet": "The kubelet ended it, as its node was short of memory or disk, "
    "or shut down",
    "Evicted": "The kubelet evicted it, as it or its node was short of memory or disk",
    "DeadlineExceeded": "It ran past its activeDeadlineSeconds",
    "UnexpectedAdmissionError": "The kubelet did not admit it",
    "OOMKilled": "A container used more than its limit of main memory",
    "Deleted": "It was deleted, by a person or by its controller",
    "Failed": "It failed, and its log may say why",
    SUCCEEDED: "It ran to its end",
    UNSEEN: "Its last state could not be read",
}
"""The first that applies counts. Kubernetes' own messages are not kept, as they may name others."""


def ending_of(pod: Pod) -> str:
    """A key of `ENDINGS`."""
    status, deleted = pod.status, pod.metadata.deletion_timestamp
    if not (deleted or pod.finished):
        return UNSEEN
    if status.phase == SUCCEEDED and not deleted:
        return SUCCEEDED
    states = (each.state for each in (*status.init_container_statuses, *status.container_statuses))
    signs = {
        *(
            c.reason
            for c in status.conditions
            if (c.type, c.status) == ("DisruptionTarget", "True")
        ),
        *(state.terminated.reason for state in states if state.terminated),
        status.reason,
        "Deleted" if deleted else "Failed",
    }
    return next(key for key in ENDINGS if key in signs)
