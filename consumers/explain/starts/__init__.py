"""When waiting jobs will start. docs/queue.md explains it, and docs/benchmarks.md measures it.

The queue is played forward many times, each with other run times and other jobs to come. A job's
range is that of its starts in those futures.
"""

from collections.abc import Collection, Generator, Iterator, Sequence
from itertools import count
from math import ceil, floor, inf, sqrt
from statistics import NormalDist

import numpy as np

from consumers.explain.answers import Start
from consumers.explain.starts.lifetimes import Lifetimes
from consumers.explain.starts.scene import Scene, Task, Work
from consumers.explain.starts.sketch import Coming, Sketch
from consumers.explain.starts.waits import PastWaits
from consumers.placement.index import Floats

_FUTURES = 9
_ALIKE = 0.8
"""The correlation of the run times of one kind: a sweep's jobs all crash, or all run long."""
_NORMAL = np.linspace(-6, 6, 601)
_LUCKS = -np.log([NormalDist().cdf(each) for each in _NORMAL])
_STRATA = [NormalDist().inv_cdf((each + 0.5) / _FUTURES) for each in range(_FUTURES)]
_ENOUGH = 10
"""With fewer ended jobs than this, only deadlines count."""
_REPEATED_S = 3 * 86400.0
_HORIZON_S = 14 * 86400.0


def estimate(scene: Scene, wanted: Collection[str]) -> Generator[None, None, dict[str, Start]]:
    """For those of the `wanted` waiting jobs of which something can be said.

    The same scene gives the same answer. It yields wherever it may be paused.
    """
    futures = _Futures(scene)
    yield from futures.prepare()
    played = []
    for number in range(_FUTURES if futures.has_history else 1):
        played.append((yield from futures.play(number, wanted)))
    found, waits = {}, PastWaits()
    yield from waits.learn(scene)
    for name in wanted:
        times = sorted(starts.get(name, inf) for starts in played)
        if times[len(times) // 2] < inf:
            found[name] = (
                _range(times, waits.long_rest_s(scene.waiting[name]))
                if futures.has_history
                else _by_deadlines(times[0])
            )
        yield None
    return found


def _by_deadlines(at_s: float) -> Start:
    """Any pod may end sooner."""
    latest = ceil(at_s)
    return Start(
        earliest_seconds=0, likely_seconds=latest, latest_seconds=latest, basis="deadlines"
    )


def _range(times: Sequence[float], long_s: float) -> Start:
    """Each end lies between the two outermost `times`, as the outermost alone proved too wide.

    A middle beyond what like jobs have waited is drawn back: long backlogs are often of short jobs.
    """
    earliest, latest = sqrt(times[0] * times[1]), sqrt(max(1, times[-2]) * times[-1])
    middle = times[len(times) // 2]
    likely = max(earliest, sqrt(middle * long_s)) if middle > long_s else middle
    return Start(
        earliest_seconds=floor(earliest),
        likely_seconds=ceil(likely),
        latest_seconds=ceil(latest) if latest < inf else None,
        basis="history",
    )


class _Futures:
    """The jobs to come are those of the last days again, from another point on each time."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._lifetimes = scene, Lifetimes()
        self.has_history = len(scene.ended) >= _ENOUGH
        self._names = sorted(scene.waiting, key=lambda name: scene.waiting[name].since_s)
        self._live = [*scene.running, *map(scene.waiting.__getitem__, self._names)]
        self._period_s = max(60.0, min(_REPEATED_S, scene.known_s))
        self._works: dict[Work, int] = {}
        self._random = np.random.default_rng(0)

    def prepare(self) -> Iterator[None]:
        scene, live = self._scene, self._live
        tasks: list[Task] = [*live, *scene.ended]
        if self.has_history:
            yield from self._lifetimes.learn(scene)
        self._rows = yield from self._lifetimes.rows_of(live)
        kinds = self._rows.max(initial=0) + 1
        self._shared = self._random.permuted(np.tile(_STRATA, (kinds, 1)), axis=1)
        self._lines = []
        for task in tasks:
            self._lines.append(self._works.setdefault(task.work, len(self._works)))
            yield None
        self._since_s = np.array([task.since_s for task in tasks])
        self._most_s = np.array([task.most_s for task in tasks])
        ends = np.array([task.kind is not None for task in tasks], bool)
        self._repeated = np.flatnonzero((self._since_s > -self._period_s) & ends & self.has_history)

    def play(self, number: int, wanted: Collection[str]) -> Generator[None, None, dict[str, float]]:
        running, live = len(self._scene.running), len(self._live)
        runs_s, ages_s = self._most_s.copy(), np.zeros(live)
        ages_s[:running] = -self._since_s[:running]
        if self.has_history:
            own = sqrt(1 - _ALIKE) * self._random.standard_normal(live)
            lucks = np.interp(
                sqrt(_ALIKE) * self._shared[self._rows, number] + own, _NORMAL, _LUCKS
            )
            drawn_s = self._lifetimes.draw(self._rows, ages_s, lucks)
            runs_s[:live] = np.minimum(runs_s[:live], drawn_s)
        lefts_s = np.maximum(0, runs_s[:running] - ages_s[:running]).tolist()
        sketch = Sketch(self._scene, list(self._works), lefts_s)
        yield None
        columns = self._since_s[running:live].tolist(), self._lines[running:live]
        waiting = map(Coming, *columns, runs_s[running:live].tolist(), self._names)
        return (yield from sketch.play(waiting, self._coming(number, runs_s), wanted))

    def _coming(self, number: int, runs_s: Floats) -> Iterator[Coming]:
        period_s, repeated = self._period_s, self._repeated
        times_s = (self._since_s[repeated] - (number + 0.5) / _FUTURES * period_s) % period_s
        order = np.argsort(times_s)
        jobs = times_s[order].tolist(), repeated[order].tolist(), runs_s[repeated[order]].tolist()
        for from_s in count(0, period_s):
            if from_s >= _HORIZON_S or not len(order):
                return
            for at_s, task, run_s in zip(*jobs, strict=True):
                yield Coming(from_s + at_s, self._lines[task], run_s)
