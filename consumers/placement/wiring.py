"""Scores sets of a node's cards by how well they are connected. See docs/topology.md."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from consumers.state.nodes import CardState
from pipeline.events import Links
from pipeline.links import End, nvlinks_between, pcie_between

_NVLINK, _SAME_NUMA_NODE = 100, 5
_BY_DISTANCE: dict[int | None, int] = {0: 60, 10: 50, 20: 40, 30: 30, 40: 20, 50: 10}
_MOST_SETS = comb(16, 8)
"""Up to this many, every set is tried."""

Positions = tuple[int, ...]


class Wiring(Struct, frozen=True, cache_hash=True):
    """By position among the node's cards."""

    scores: tuple[tuple[int, ...], ...]
    """Of each pair. Empty if all pairs score alike."""
    numa: tuple[int | None, ...]


_UNKNOWN = Wiring((), ())


def wiring_of(cards: Sequence[CardState]) -> Wiring:
    ends = [(each.card.index, each.card.links, each.card.mig) for each in cards]
    return _wiring(tuple(ends))


@lru_cache(maxsize=1024)
def _wiring(cards: tuple[tuple[int, Links | None, bool], ...]) -> Wiring:
    if not any(links for _, links, _ in cards):
        return _UNKNOWN
    ends = [(index, None if mig else links) for index, links, mig in cards]
    scores = tuple(tuple(0 if a is b else _pair_score(a, b) for b in ends) for a in ends)
    differ = len({scores[a][b] for a, b in combinations(range(len(ends)), 2)}) > 1
    return Wiring(
        scores if differ else (), tuple(links.numa if links else None for _, links, _ in cards)
    )


def _pair_score(one: End, other: End) -> int:
    nodes = {links.numa if links else None for _, links in (one, other)}
    return (
        _NVLINK * nvlinks_between(one, other)
        + _BY_DISTANCE.get(pcie_between(one, other), 0)
        + _SAME_NUMA_NODE * (len(nodes) == 1 and None not in nodes)
    )


def score(wiring: Wiring, cards: Sequence[int]) -> int:
    return sum(wiring.scores[a][b] for a, b in combinations(cards, 2)) if wiring.scores else 0


@lru_cache(maxsize=8192)
def best_set(wiring: Wiring, options: Positions, count: int, beside: Positions = ()) -> Positions:
    """The `count` options that score most with those `beside` them; the earliest among equals."""
    if not wiring.scores or count == len(options):
        return options[:count]
    rows = np.array(wiring.scores, np.int32)[list(options)]
    pairs, own = rows[:, list(options)], rows[:, list(beside)].sum(axis=1)
    few = comb(len(options), count) <= _MOST_SETS
    sets = _every_set(len(options), count) if few else _grown_sets(pairs, own, count)
    totals = sets @ own + (sets @ pairs * sets).sum(axis=1) // 2
    return tuple(options[at] for at in np.flatnonzero(sets[totals.argmax()]))


def link_loss(wiring: Wiring, cards: Sequence[int]) -> float:
    """From 0 to 1: how far they fall short of the node's best set of that size.

    It goes in whole tenths, so that a slightly better set is no reason to begin another node.
    """
    everything = tuple(range(len(wiring.scores)))
    best = score(wiring, best_set(wiring, everything, len(cards)))
    return (best - score(wiring, cards)) * 10 // best / 10 if best > score(wiring, cards) else 0


@lru_cache(maxsize=8192)
def least_link_loss(wiring: Wiring, free: int, count: int) -> float:
    """Of the best set among the cards whose bits are set in `free`."""
    options = tuple(at for at in range(len(wiring.scores)) if free >> at & 1)
    return link_loss(wiring, best_set(wiring, options, count)) if len(options) >= count else 0


@lru_cache(maxsize=64)
def _every_set(size: int, count: int) -> NDArray[np.bool_]:
    members = np.array(list(combinations(range(size), count)))
    sets = np.zeros((len(members), size), np.bool_)
    np.put_along_axis(sets, members, True, axis=1)
    return sets


def _grown_sets(pairs: NDArray[np.int32], own: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    """One from each card, to which the card that gains most is added again and again."""
    sets, gains = np.eye(len(pairs), dtype=np.bool_), pairs + own
    for _ in range(count - 1):
        added = np.where(sets, -1, gains).argmax(axis=1)
        sets[np.arange(len(sets)), added] = True
        gains += pairs[added]
    return sets
