"""What stops a pod on every node, checked before any node is."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from consumers.state.gangs import Gang
from consumers.state.pods import GpuPod, queue_order
from consumers.state.refusals import Refusal
from consumers.state.view import View


def obstacle(view: View, pod: GpuPod) -> str | None:
    """What stops the pod by itself. Its gang has `gang_readiness`."""
    if pod.problem or not view.ready:
        return pod.problem or Refusal.LOADING
    charge = view.ledger.get(pod.uid)
    return None if charge is None or charge.stage.tentative else Refusal.BIND_PENDING


class GangReadiness(NamedTuple):
    core: list[GpuPod]
    """The members that have to be placed together. The others follow as plain pods."""
    refusal: Refusal | None
    lacking: dict[str, int]


def gang_readiness(gang: Gang, placed: Sequence[str], ready: Sequence[GpuPod]) -> GangReadiness:
    """`placed` has the UIDs of members that have their place, and `ready` those that want one."""
    if gang.problem:
        return GangReadiness([], gang.problem, {})
    there = Counter(gang.members[uid].marker.task for uid in placed)
    by_task: dict[str, list[GpuPod]] = {}
    for pod in sorted(ready, key=queue_order):
        by_task.setdefault(gang.members[pod.uid].marker.task, []).append(pod)
    if lacking := gang.lacks(there + Counter({task: len(p) for task, p in by_task.items()})):
        return GangReadiness([], Refusal.GANG_INCOMPLETE, lacking)
    # Members that succeeded make up for those that no longer exist, never for one that waits.
    wanted = replace(gang, succeeded={}).lacks(there)
    core, rest = [], []
    for task, pods in by_task.items():
        count = wanted.get(task, 0) if task else 0
        core += pods[:count]
        rest += pods[count:]
    return GangReadiness(core + sorted(rest, key=queue_order)[: wanted.get("", 0)], None, {})
