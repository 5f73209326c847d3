"""The form of an answer to kube-scheduler: each refused node's reason, and the nodes' scores."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from consumers.placement.evaluation import Evaluation
from consumers.placement.index import NO_ROW, Ints
from consumers.scheduler.offers import Rows, packed
from consumers.state.refusals import Refusal
from consumers.state.view import View

SCORED_NODES = 32
_BEST_SCORE, _RUNNER_UP_SCORE = 10, 5
_GRADES = [
    (_BEST_SCORE, *(round(_RUNNER_UP_SCORE * (1 - i / max(1, rest - 1))) for i in range(rest)))
    for rest in range(SCORED_NODES)
]
_PHRASES = np.array([refusal.value for refusal in Refusal], dtype=object)


class Verdict(NamedTuple):
    """Callers must not change it: a repeated refusal is given the same one."""

    passed: list[str]
    refused: dict[str, str]


class Refused(NamedTuple):
    verdict: Verdict
    counts: dict[str, int]
    offer: Rows | None


class Reasons:
    def __init__(self, view: View, evaluation: Evaluation) -> None:
        self._view = view
        self._evaluation = evaluation
        self._refused: LRUCache[object, Refused] = LRUCache(16)

    def refusal(self, names: Sequence[str], rows: Ints, ranks: Ints) -> Refused:
        # The scheduler offers the same nodes in another order each time, so compare by row.
        by_row = np.zeros(len(self._evaluation.index.names), np.int8)
        by_row[rows] = ranks + 1
        strangers = self._strangers(names, rows) if by_row[NO_ROW] else {}
        key = (self._evaluation.epoch, by_row.tobytes(), frozenset(strangers.items()))
        if (found := self._refused.get(key)) is None:
            refused = self.by_node(names, rows, ranks)
            counts = dict(Counter(refused.values()))
            found = self._refused[key] = Refused(Verdict([], refused), counts, packed(rows))
        return found

    def by_node(self, names: Sequence[str], rows: Ints, ranks: Ints) -> dict[str, str]:
        reasons = dict(zip(names, _PHRASES.take(ranks).tolist(), strict=True))
        return reasons | self._strangers(names, rows)

    def _strangers(self, names: Sequence[str], rows: Ints) -> dict[str, str]:
        """Why the nodes that the index does not have are refused."""
        unknown = compress(names, (rows == NO_ROW).tobytes())
        return {name: self._view.node(name).refusal or Refusal.NO_GPUS for name in unknown}


def everywhere(names: Sequence[str], reason: str, offer: Rows | None) -> Refused:
    counts = {reason: len(names)} if names else {}
    return Refused(Verdict([], dict.fromkeys(names, reason)), counts, offer)


def graded(ranked: Sequence[str]) -> dict[str, int]:
    return dict(zip(ranked, _GRADES[len(ranked) - 1], strict=True))
