"""How many whole cards and nodes the free room would make, if it were not scattered."""

from typing import NamedTuple

import numpy as np

from consumers.placement.index import Index
from pipeline.request import ALL


class Scatter(NamedTuple):
    """Beyond those that are empty. They are upper bounds, as if pods could be cut to fit."""

    gpus: int
    nodes: int


def scatter(index: Index) -> Scatter:
    """Cards count with those of their model, and nodes with those that have the same cards."""
    cards = index.everything().cards
    partly = np.where(cards.gap < ALL, cards.gap, 0)
    gpus = (np.bincount(cards.kind.ravel(), partly.ravel()) // ALL).sum()
    free, count = cards.gap.sum(axis=0), np.count_nonzero(cards.kind, axis=0)
    used = free < count * ALL
    kinds = len(index.kinds)
    by_class = np.bincount((count * kinds + cards.kind[0])[used], free[used])
    nodes = (by_class // (ALL * np.maximum(1, np.arange(len(by_class)) // kinds))).sum()
    return Scatter(int(gpus), int(nodes))
