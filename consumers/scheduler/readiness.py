"""What stops a pod on every node, checked before any node is."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from consumers.state.gangs import Gang, is_expected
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


class Waiting:
    """A gang's members that want a place, by task and in the queue's order."""

    def __init__(self) -> None:
        self.by_task: dict[str, list[GpuPod]] = {}
        self._members: dict[str, tuple[GpuPod, str]] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def add(self, pod: GpuPod, task: str) -> None:
        self._members[pod.uid] = pod, task
        insort(self.by_task.setdefault(task, []), pod, key=_place)

    def discard(self, uid: str) -> None:
        if known := self._members.pop(uid, None):
            pods = self.by_task[known[1]]
            del pods[bisect_left(pods, _place(known[0]), key=_place)]
            if not pods:
                del self.by_task[known[1]]


def _place(pod: GpuPod) -> tuple[bool, tuple[int, float, str, str], str]:
    return is_expected(pod.uid), queue_order(pod), pod.uid


def gang_readiness(gang: Gang, placed: Counter[str], waiting: Waiting) -> GangReadiness:
    """`placed` counts the members that have their place, by task."""
    if gang.problem:
        return GangReadiness([], gang.problem, {})
    by_task = waiting.by_task
    if lacking := gang.lacks(placed + Counter({task: len(p) for task, p in by_task.items()})):
        return GangReadiness([], Refusal.GANG_INCOMPLETE, lacking)
    # Members that succeeded make up for those that no longer exist, never for one that waits.
    wanted = replace(gang, succeeded={}).lacks(placed)
    core, rest = [], []
    for task, pods in by_task.items():
        count = wanted.get(task, 0) if task else 0
        core += pods[:count]
        rest += pods[count : count + wanted.get("", 0)]
    return GangReadiness(core + sorted(rest, key=_place)[: wanted.get("", 0)], None, {})
