"""Lets the pods that a baseline refuses wait: the oldest that fits goes next."""

from benchmarks.baselines import Baseline, Shape, shape_of
from gpubus.inputs.pods import ListedPod
from gpubus.replay.cluster import Placement


class Retrying:
    """It is driven as a `Cluster` is, with names that rise."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._lines: dict[Shape, dict[str, ListedPod]] = {}
        self._shapes: dict[str, Shape] = {}
        self._running: dict[str, Placement] = {}
        self._freed: set[str] = set()
        self._new: list[str] = []

    def advance(self, now: float) -> None:
        """A baseline knows no time."""

    def submit(self, name: str, namespace: str, template: ListedPod) -> list[str]:
        self._shapes[name] = shape_of(template)
        self._lines.setdefault(self._shapes[name], {})[name] = template
        self._new.append(name)
        return [name]

    def end(self, uid: str) -> None:
        shape = self._shapes.pop(uid)
        del self._lines[shape][uid]
        if not self._lines[shape]:
            del self._lines[shape]

    def remove(self, placement: Placement) -> None:
        self._baseline.remove(self._running.pop(placement.uid))
        self._freed.add(placement.node)

    def settle(self) -> list[Placement]:
        started = []
        while shapes := [s for n in self._freed for s in self._baseline.has_room(n, self._lines)]:
            placement = self._try(min(next(iter(self._lines[shape])) for shape in shapes))
            assert placement is not None
            started.append(placement)
        started += filter(None, (self._try(uid) for uid in self._new if uid in self._shapes))
        self._freed, self._new = set(), []
        return started

    def _try(self, uid: str) -> Placement | None:
        placement = self._baseline.place(self._lines[self._shapes[uid]][uid])
        if not placement.node:
            return None
        self.end(uid)
        self._running[uid] = placement
        return placement._replace(uid=uid)
