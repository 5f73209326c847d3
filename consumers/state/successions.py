"""The pods that controllers are about to make, in place of those that gpubus evicts."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from consumers.state.pods import GpuPod

Why = Literal["idle", "moved"]
_STAND_IN = "after-"


class Succession(NamedTuple):
    stand_in: GpuPod
    """Room is held in its name until the real one comes."""
    why: Why
    until: float


def stand_in_for(pod: GpuPod) -> GpuPod:
    name = f"{pod.name}'s replacement"
    return replace(pod, uid=_STAND_IN + pod.uid, name=name, node="", started=False, gang=None)


class Successions:
    def __init__(self) -> None:
        self.expected: dict[str, Succession] = {}
        """By the stand-in's UID."""
        self.unwritten: set[str] = set()
        """Replacements that do not have their annotation yet."""

    def of(self, evicted: str) -> Succession | None:
        return self.expected.get(_STAND_IN + evicted)

    def fulfilled_by(self, pod: GpuPod) -> Succession | None:
        """Given a pod that is new."""
        for each in self.expected.values():
            if (each.stand_in.controller, each.stand_in.request) == (pod.controller, pod.request):
                return each
        return None


class Pods(dict[str, GpuPod]):
    """Indexing finds a stand-in too, so that every charge has a pod. Nothing else shows one."""

    def __init__(self, successions: Successions) -> None:
        self._successions = successions

    def __missing__(self, uid: str) -> GpuPod:
        return self._successions.expected[uid].stand_in
