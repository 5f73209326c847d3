"""The pods that controllers are about to make, in place of those that gpubus evicts."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from consumers.state.pods import GpuPod

Why = Literal["idle", "moved"]
_STAND_IN = "after-"


class ExpectedReplacement(NamedTuple):
    stand_in: GpuPod
    """Room is held in its name until the real one comes."""
    why: Why
    until: float


def stand_in_for(pod: GpuPod) -> GpuPod:
    name = f"{pod.name}'s replacement"
    return replace(pod, uid=_STAND_IN + pod.uid, name=name, node="", started=False, gang=None)


class Replacements:
    def __init__(self) -> None:
        self.expected: dict[str, ExpectedReplacement] = {}
        """By the stand-in's UID."""

    def of(self, evicted: str) -> ExpectedReplacement | None:
        return self.expected.get(_STAND_IN + evicted)

    def fulfilled_by(self, pod: GpuPod) -> ExpectedReplacement | None:
        """Given a pod that is new."""
        for each in self.expected.values():
            if (each.stand_in.controller, each.stand_in.request) == (pod.controller, pod.request):
                return each
        return None


class Pods(dict[str, GpuPod]):
    """Indexing finds a stand-in too, so that every charge has a pod. Nothing else shows one."""

    def __init__(self, replacements: Replacements, unbound: dict[str, GpuPod]) -> None:
        self._replacements, self._unbound = replacements, unbound

    def __missing__(self, uid: str) -> GpuPod:
        return self._unbound.get(uid) or self._replacements.expected[uid].stand_in
