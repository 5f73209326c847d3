"""`fit` for many nodes at once. tests/placement/test_index.py holds the two to the same answers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from consumers.placement.fit.card import FITS, RANK
from consumers.placement.index import SPOILT, Cards, Flags, Ints, Kind, Kinds, Nodes
from consumers.state.refusals import Refusal
from pipeline.request import ALL, Ask, CardFilter, GpuRequest


class Loads(NamedTuple):
    """`Load` for every card of many nodes. A plain number holds for all of them."""

    memory_mib: Ints | int = 0
    cores: Ints | int = 0
    shares: Ints | int = 0
    exclusive: Flags | bool = False


def needs(ask: Ask, cards: Cards) -> Loads:
    memory: Ints | int
    if ask.memory_mib is not None:
        memory = ask.memory_mib
    elif ask.memory_percent == ALL:
        memory = cards.usable_mib
    else:
        memory = cards.usable_mib * ask.memory_percent // ALL
    return Loads(memory, ask.cores, 1, ask.cores == ALL)


def filter_nodes(nodes: Nodes, kinds: Kinds, request: GpuRequest) -> Ints:
    """For each node FITS if every container would fit alone, or else the rank of its refusal."""
    cards = nodes.cards
    verdicts = None
    for ask in request.asks:
        ranks = with_room(unsuitable(cards, kinds, ask, request.cards), cards, needs(ask, cards))
        own = _shortfall(ranks, ask.count)
        verdicts = own if verdicts is None else np.where(verdicts == FITS, own, verdicts)
    assert verdicts is not None
    if nodes.observed.any():
        verdicts = np.where(nodes.observed, _count_whole_cards(nodes, kinds, request), verdicts)
    # A refusal of the whole node is written on each of its cards, and ranks below all others.
    return np.where(cards.closed[0] < RANK[Refusal.TOO_FEW], cards.closed[0], verdicts)


def unsuitable(cards: Cards, kinds: Kinds, ask: Ask, allowed: CardFilter) -> Ints:
    """For each card, the rank of the obstacle that does not depend on how much room it has."""
    by_kind = _kind_ranks(kinds, ask, allowed)
    ranks = cards.closed if by_kind is None else np.minimum(by_kind.take(cards.kind), cards.closed)
    if allowed.uuids:
        ranks = _blocked(ranks, ~among(cards, allowed.uuids), Refusal.UUID)
    if allowed.excluded_uuids:
        ranks = _blocked(ranks, among(cards, allowed.excluded_uuids), Refusal.UUID)
    return ranks


def kind_obstacle(kind: Kind, ask: Ask, allowed: CardFilter) -> Refusal | None:
    if not allowed.allows_model(kind.model):
        return Refusal.MODEL
    if ask.instances:
        return Refusal.NO_PROFILE
    if not kind.usable_mib and not ask.whole:
        return Refusal.SIZE_UNKNOWN
    return Refusal.TOO_SMALL if (ask.memory_mib or 0) > kind.usable_mib else None


def with_room(ranks: Ints, cards: Cards, added: Loads) -> Ints:
    """`ranks`, lowered for the cards that cannot take this load on top of what they have."""
    room = np.where(cards.slots_left < added.shares, RANK[Refusal.SLOTS], FITS)
    np.putmask(room, cards.cores_left < added.cores, RANK[Refusal.COMPUTE])
    np.putmask(room, cards.free_mib < added.memory_mib, RANK[Refusal.UNBOOKED_USE])
    np.putmask(room, cards.unbooked_mib < added.memory_mib, RANK[Refusal.MEMORY])
    if added.exclusive is not False:
        shared = added.exclusive & (cards.shares + added.shares > 1)
        np.putmask(room, shared, RANK[Refusal.NO_WHOLE_CARD])
    return np.minimum(ranks, room, out=room)


@lru_cache(maxsize=1024)
def _kind_ranks(kinds: Kinds, ask: Ask, allowed: CardFilter) -> Ints | None:
    """None if every kind will do."""
    obstacles = [None, *(kind_obstacle(kind, ask, allowed) for kind in kinds[1:])]
    return np.array([RANK[no] if no else FITS for no in obstacles]) if any(obstacles) else None


def _blocked(ranks: Ints, where: Flags, refusal: Refusal) -> Ints:
    return np.minimum(ranks, np.where(where, RANK[refusal], FITS))


def among(cards: Cards, uuids: Sequence[str]) -> Flags:
    return np.isin(cards.uuid_hash, [hash(uuid) for uuid in uuids])


def _shortfall(ranks: Ints, count: int) -> Ints:
    """The worst rank among each node's `count` best cards."""
    if count > len(ranks):
        return np.full(ranks.shape[1], RANK[Refusal.TOO_FEW])
    worst: Ints = ranks.max(axis=0) if count == 1 else np.sort(ranks, axis=0)[-count]
    return worst


def _count_whole_cards(nodes: Nodes, kinds: Kinds, request: GpuRequest) -> Ints | int:
    if not all(ask.whole and ask.counted for ask in request.asks):
        return RANK[Refusal.WHOLE_ONLY]
    cards, ask, count = nodes.cards, request.asks[0], request.peak_count
    lasting = unsuitable(cards, kinds, ask, request.cards)
    ranks = with_room(lasting, cards, needs(ask, cards))
    np.putmask(ranks, (ranks == FITS) & (cards.pickable == 0), RANK[Refusal.NO_WHOLE_CARD])
    short = _shortfall(ranks, count)
    wrong = (cards.pickable == SPOILT) | (cards.pickable > 0) & (lasting <= RANK[Refusal.UNHEALTHY])
    verdicts = np.where(wrong.any(axis=0), RANK[Refusal.KUBELET_PICKS], FITS)
    too_few = (ranks == FITS).sum(axis=0) - nodes.unplaced < count
    np.putmask(verdicts, too_few, RANK[Refusal.NO_WHOLE_CARD])
    return np.where(short < FITS, short, verdicts)
