"""How long like jobs have waited, of those that waited long."""

from bisect import bisect_right
from collections.abc import Iterator
from math import inf

from consumers.explain.starts.scene import Scene, Task

_ENOUGH = 5
_LONG = 0.9


class PastWaits:
    def __init__(self) -> None:
        self._waits: dict[tuple[object, ...], list[float]] = {}

    def learn(self, scene: Scene) -> Iterator[None]:
        tasks = (task for task in (*scene.running, *scene.ended) if task.waited_s)
        for task in sorted(tasks, key=lambda task: task.waited_s):
            for width in task.kind.widths if task.kind else ():
                self._waits.setdefault(width, []).append(task.waited_s)
            yield None

    def long_rest_s(self, waiting: Task) -> float:
        """How much longer it took nine in ten of those that had waited as long as this one."""
        for width in reversed(waiting.kind.widths) if waiting.kind else ():
            waits = self._waits.get(width, ())
            first = bisect_right(waits, -waiting.since_s)
            if len(waits) - first >= _ENOUGH:
                return waits[first + int(_LONG * (len(waits) - first))] + waiting.since_s
        return inf
