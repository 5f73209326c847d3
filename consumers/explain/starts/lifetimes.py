"""How long jobs go on running, by their kind and the age that they have reached.

It is a life table. For each span of ages it counts the jobs that were in it, also those that still
run, and those that ended in it. A kind of which little is known leans on the wider kinds.
"""

from collections import Counter
from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import NDArray

from consumers.explain.starts.scene import Kind, Scene, Task
from consumers.placement.index import Floats, Ints

_AGES_S = np.concatenate([[0], np.exp2(np.arange(3, 23.1, 1 / 4))])
"""The edges of the spans, up to three months."""
_HALF_LIVES_S = (2 * 86400.0, 3600.0)
"""The last days set the table, and the last hours bend it, as for a sweep that is under way."""
_LEANING = 5.0
"""A wider kind, or the longer past, counts as so many jobs."""
_UNSEEN = 1 - 0.5 ** (1 / 4)
"""At an age that no job has reached, half of them are taken to last twice as long."""
_DOUBLINGS = 900
"""A float holds no more."""
_KINDS = 1000
_NEVER = 1e4
"""More than any kind's risk adds up to."""


class Lifetimes:
    def __init__(self) -> None:
        self._rows: dict[tuple[object, ...], int] = {(): 0}
        self._risks: Floats = np.zeros((1, len(_AGES_S)))
        """For each row, the risk of ending as it adds up until each age."""

    def learn(self, scene: Scene) -> Generator[None, None, None]:
        tasks = [task for task in scene.ended if task.kind]
        ended = len(tasks)
        tasks += [task for task in scene.running if task.kind]
        counts, parents = Counter[tuple[object, ...]](), [0]
        for kind, count in Counter(task.kind for task in tasks).items():
            assert kind is not None
            counts.update(dict.fromkeys(kind.widths[1:], count))
            yield None
        # A wider kind has at least as many jobs, so it comes first.
        for width in sorted(counts, key=lambda each: (-counts[each], len(each)))[:_KINDS]:
            self._rows[width] = len(parents)
            parents.append(self._rows[width[: min(2, len(width) - 1)]])
        rows = yield from self.rows_of(tasks)
        starts_s = np.array([task.since_s for task in tasks])
        ages_s = np.concatenate([[task.most_s for task in tasks[:ended]], -starts_s[ended:]])
        done, chances = np.arange(len(tasks)) < ended, None
        for half_life_s in _HALF_LIVES_S:
            ends, lives = _tally(rows, len(parents), starts_s / half_life_s, ages_s, done)
            # A job was in a later span later, and so more recently.
            later = np.exp2(np.minimum(_DOUBLINGS, _AGES_S[:-1] / half_life_s))
            ends, lives = ends * later, lives * later
            yield None
            for row in range(len(parents) - 1, 0, -1):
                ends[parents[row]] += ends[row]
                lives[parents[row]] += lives[row]
            yield None
            if chances is None:
                chances = (ends + _UNSEEN) / (lives + 1)
                for row in range(1, len(parents)):
                    chances[row] = _leaning(ends[row], lives[row], chances[parents[row]])
            else:
                chances = _leaning(ends, lives, chances)
            yield None
        assert chances is not None
        risks = np.cumsum(1e-9 - np.log1p(-np.minimum(chances, 0.999)), axis=1)
        self._risks = np.pad(risks, ((0, 0), (1, 0)))

    def rows_of(self, tasks: Sequence[Task]) -> Generator[None, None, Ints]:
        """The narrowest kind of each that has a row, or -1."""
        known: dict[Kind | None, int] = {None: -1}
        for task in tasks:
            if task.kind and task.kind not in known:
                known[task.kind] = max(self._rows.get(each, 0) for each in task.kind.widths)
                yield None
        return np.array([known[task.kind] for task in tasks], np.int64)

    def draw(self, rows: Ints, ages_s: Floats, lucks: Floats) -> Floats:
        """How long each runs in all, given its age. `lucks` are exponentially distributed."""
        # All rows are laid end to end, so that one interpolation does for them.
        steps = np.arange(len(self._risks))[:, None]
        risks, ages = (self._risks + steps * _NEVER).ravel(), np.tile(_AGES_S, len(steps))
        apart_s = 2 * _AGES_S[-1]
        reached = rows * apart_s + np.minimum(ages_s, _AGES_S[-1])
        risk = np.interp(reached, (_AGES_S + steps * apart_s).ravel(), risks) + lucks
        ends = (rows >= 0) & (risk < self._risks[rows, -1] + rows * _NEVER)
        return np.where(ends, np.maximum(ages_s + 1, np.interp(risk, risks, ages)), np.inf)


def _leaning(ends: Floats, lives: Floats, others: Floats) -> Floats:
    return (ends + _LEANING * others) / (lives + _LEANING)


def _tally(
    rows: Ints, count: int, starts: Floats, ages_s: Floats, ended: NDArray[np.bool_]
) -> tuple[Floats, Floats]:
    """By row and span, the jobs that ended in it and those that were in it.

    `starts` are in half-lives from now, and set their weights.
    """
    spans = len(_AGES_S) - 1
    last = np.minimum(np.searchsorted(_AGES_S, ages_s, "right"), spans) - 1
    lived = np.where(ended, 1, np.minimum(1, (ages_s - _AGES_S[last]) / np.diff(_AGES_S)[last]))
    weights = np.exp2(np.maximum(-_DOUBLINGS, starts))

    def by_last_span(amounts: Floats) -> Floats:
        sums = np.bincount(rows * spans + last, amounts, count * spans)
        return sums.astype(np.float64).reshape(count, spans)

    reached = by_last_span(weights)
    passed = np.cumsum(reached[:, :0:-1], axis=1)[:, ::-1]
    lives = np.pad(passed, ((0, 0), (0, 1))) + by_last_span(weights * lived)
    return by_last_span(weights * ended), lives
