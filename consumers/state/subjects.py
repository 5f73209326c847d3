"""What a decision says of the pod that it is about."""

from math import inf

from msgspec.structs import replace

from consumers.state.view import View
from pipeline.events import Decision
from pipeline.lineage import lineage


def jobs_of(view: View, uid: str) -> tuple[str, ...]:
    pod = view.resident(uid)
    return lineage(pod.owner_name, pod.labels, view.gangs.name_of(uid)) if pod else ()


def signed(view: View, decision: Decision) -> Decision:
    """With its pod's jobs and age, by which it is found once the pod is gone."""
    pod = view.pods.get(uid := decision.pod_uid or "")
    queued_s = int(pod.queued_at) if pod and 0 <= pod.queued_at < inf else None
    return replace(decision, jobs=jobs_of(view, uid), queued_s=queued_s)
