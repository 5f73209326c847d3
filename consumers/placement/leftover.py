"""Tries one pod on many nodes at once, to see what gaps it would leave."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from consumers.placement.fit.card import FITS
from consumers.placement.index import Cards, Flags, Floats, Ints, Kinds, Nodes
from consumers.placement.index.verdicts import Loads, needs, unsuitable, with_room
from consumers.placement.policy import Policy, preference
from pipeline.events import MAX_CARDS
from pipeline.request import ALL, Ask, GpuRequest

_POSITIONS = np.arange(MAX_CARDS)[:, None]
_INIT_ELSEWHERE = 1000.0
"""Above any card's cost: an init container is cheapest on a card that the pod takes anyway."""


def leftover(nodes: Nodes, kinds: Kinds, request: GpuRequest, policy: Policy) -> tuple[Ints, Flags]:
    """The gaps afterwards on nodes that passed `filter_nodes`, and where that answer is sure.

    Each container takes its best cards in turn. Where that strands one, only `fit` can tell.
    """
    cards = nodes.cards
    if len(request.asks) == 1:
        (ask,) = request.asks
        added = needs(ask, cards)
        left = gaps_after(cards, added)
        ranks = with_room(unsuitable(cards, kinds, ask, request.cards), cards, added)
        costs = preference(policy, cards.kind, cards.usable_mib, cards.gap, left)
        chosen, sure = _cheapest(np.where(ranks == FITS, costs, np.inf), ask.count)
        after = np.where(chosen, left, cards.gap)
    else:
        after, sure = _in_turn(cards, kinds, request, policy)
    if nodes.observed.any():
        taken = np.cumsum(cards.gap == ALL, axis=0) <= request.peak_count
        after = np.where(nodes.observed, np.where(taken, 0, cards.gap), after)
        sure |= nodes.observed > 0
    return after, sure


def gaps_after(cards: Cards, added: Loads) -> Ints:
    """`cards.gap` for every card, if each took one container or more."""
    if added.exclusive is True:
        return np.zeros_like(cards.gap)
    memory = (cards.free_mib - added.memory_mib) * ALL // np.maximum(cards.usable_mib, 1)
    left: Ints = np.minimum(memory, cards.cores_left - added.cores)
    left *= cards.slots_left > added.shares
    return np.minimum(np.maximum(left, 0), ALL - 1)


def _cheapest(costs: Floats, count: int) -> tuple[Flags, Flags]:
    """Each node's `count` cheapest cards, the first among equals, and whether it has so many."""
    if count == 1:
        return _POSITIONS[: len(costs)] == costs.argmin(axis=0), costs.min(axis=0) < np.inf
    places = costs.argsort(axis=0, kind="stable").argsort(axis=0)
    return places < count, (costs < np.inf).sum(axis=0) >= count


def _in_turn(cards: Cards, kinds: Kinds, request: GpuRequest, policy: Policy) -> tuple[Ints, Flags]:
    last = max(ask.span.last for ask in request.asks)
    size = max(kind.usable_mib for kind in kinds)

    def difficulty(ask: Ask) -> tuple[bool, bool, int, int, int]:
        return ask.span.last == last, ask.cores == ALL, ask.memory_on(size), ask.cores, ask.count

    staged = [Loads()] * (last + 1)
    sure = np.ones(cards.gap.shape[1], np.bool_)
    for ask in sorted(request.asks, key=difficulty, reverse=True):
        need = needs(ask, cards)
        peak = _peak(_added(staged, ask, need, True))
        ranks = with_room(unsuitable(cards, kinds, ask, request.cards), cards, peak)
        costs = preference(policy, cards.kind, cards.usable_mib, cards.gap, gaps_after(cards, peak))
        if ask.span.last < last:
            costs = costs + _INIT_ELSEWHERE * (_peak(staged).shares == 0)
        chosen, enough = _cheapest(np.where(ranks == FITS, costs, np.inf), ask.count)
        staged = _added(staged, ask, need, chosen)
        sure &= enough
    peak = _peak(staged)
    return np.where(peak.shares, gaps_after(cards, peak), cards.gap), sure


def _added(staged: Sequence[Loads], ask: Ask, need: Loads, where: Flags | bool) -> list[Loads]:
    return [
        Loads(
            load.memory_mib + need.memory_mib * where,
            load.cores + need.cores * where,
            load.shares + need.shares * where,
            load.exclusive | need.exclusive & where,
        )
        if stage in ask.span.stages
        else load
        for stage, load in enumerate(staged)
    ]


def _peak(staged: Iterable[Loads]) -> Loads:
    return reduce(lambda one, other: Loads(*map(np.maximum, one, other)), staged)
