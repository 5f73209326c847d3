"""What makes one fit better than another. A policy ranks fits; it never refuses one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from consumers.placement.index import Flags, Floats, Index, Ints, Nodes
from consumers.state.pods import Arrival
from pipeline.host import Host
from pipeline.request import ALL


class Move(NamedTuple):
    """One pod, tried on many nodes."""

    nodes: Nodes
    gaps: Ints
    """What each card would have left."""
    need: Host
    sliced: Flags | bool = False
    """The MIG cards on which it would get an instance, which their gaps do not show."""


class Policy(Protocol):
    """Lower costs win. They depend on the arguments and `edition` alone, so they can be cached."""

    edition: int

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        """Ranks the cards of a node by their gaps, for one card or for arrays of them."""

    def node_cost(self, move: Move) -> Floats:
        """Ranks the nodes."""

    def study(self, arrivals: Sequence[Arrival], index: Index) -> bool:
        """Learn, in one slice of bounded work. Says whether there is more to do."""


def preference(
    policy: Policy, kind: Ints | int, usable_mib: Ints | int, before: Ints | int, after: Ints | int
) -> Floats | float:
    """The policy's cost of a card. Between equals the smaller card goes first."""
    return policy.card_cost(kind, before, after) + usable_mib * 1e-12


class _Fixed:
    edition = 0

    def study(self, arrivals: Sequence[Arrival], index: Index) -> bool:
        return False


class Binpack(_Fixed):
    """The tightest card, on the node that is left with the least. Empty cards stay empty."""

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        return after / ALL

    def node_cost(self, move: Move) -> Floats:
        on_cards_taken = move.gaps * (move.gaps != move.nodes.cards.gap)
        costs: Floats = (on_cards_taken.sum(axis=0) + move.gaps.sum(axis=0) / 1000) / ALL
        return costs


class Spread(_Fixed):
    """The emptiest card, on the node whose cards are emptiest, and then that has most CPU."""

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        return -after / ALL

    def node_cost(self, move: Move) -> Floats:
        cards = move.nodes.cards
        used = ((ALL - cards.gap) * (cards.kind > 0)).sum(axis=0)
        count = np.maximum(np.count_nonzero(cards.kind, axis=0), 1)
        costs: Floats = used / count / ALL - move.nodes.cpu_milli * 1e-10
        return costs
