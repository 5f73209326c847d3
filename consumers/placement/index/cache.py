"""Answers for each row of the index, kept until the row changes."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from consumers.placement.index import Index, Ints

QUESTIONS_KEPT = 192
_WORTH_GROUPING = 100


class RowCache:
    """It keeps the questions that were asked last, at under 20 bytes a node for each."""

    def __init__(self, index: Index, dtype: type[np.generic]) -> None:
        self._index = index
        self._dtype = dtype
        self._kept: LRUCache[Hashable, tuple[Ints, NDArray[Any]]] = LRUCache(QUESTIONS_KEPT)

    def answers(
        self,
        question: Hashable,
        rows: Ints,
        work_out: Callable[[Ints], NDArray[Any]],
        *,
        by_uuid: bool = False,
    ) -> NDArray[Any]:
        """`work_out` is given only the rows whose answer is missing or out of date.

        Of many such rows it gets one for each group of alike nodes, unless UUIDs matter.
        """
        current = self._index.stamps
        kept = self._kept.get(question)
        if kept is None or len(kept[0]) != len(current):
            kept = np.full(len(current), -1), np.empty(len(current), self._dtype)
            self._kept[question] = kept
        stamps, answers = kept
        stale = rows[(stamps != current).take(rows)]
        if len(stale) >= _WORTH_GROUPING and not by_uuid:
            likeness = self._index.likeness.take(stale)
            _, first, group = np.unique(likeness, return_index=True, return_inverse=True)
            answers[stale] = work_out(stale[first])[group]
        elif len(stale):
            answers[stale] = work_out(stale)
        stamps[stale] = current.take(stale)
        return answers.take(rows)

    def overrule(self, question: Hashable, row: int, answer: float) -> None:
        if kept := self._kept.get(question):
            kept[1][row] = answer

    def clear(self) -> None:
        self._kept.clear()
