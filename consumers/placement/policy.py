"""What makes one fit better than another. A policy ranks fits; it never refuses one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from consumers.placement.index import Flags, Floats, Index, Ints, Nodes
from consumers.state.pods import Arrival
from pipeline.host import Host
from pipeline.request import ALL


class Move(NamedTuple):
    """One pod, tried on many nodes. Its arrays have a row for each card and a column a node."""

    nodes: Nodes
    gaps: Ints
    """The percentage of each card that would be left."""
    need: Host
    sliced: Flags | bool = False
    """The MIG cards on which it would get an instance, which their gaps do not show."""

    @property
    def gaps_before(self) -> Ints:
        return self.nodes.cards.gap

    @property
    def usable_mib(self) -> Ints:
        """The size of each card, or 0 where a node has no such card."""
        return self.nodes.cards.usable_mib


@runtime_checkable
class Policy(Protocol):
    """Lower costs win. They depend on the arguments and `edition` alone, so they can be cached.

    A subclass packs as `Binpack` does wherever it overrides nothing.
    """

    edition: int = 0

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        """Ranks the cards of a node by their gaps, for one card or for arrays of them."""
        return after / ALL

    def node_cost(self, move: Move) -> Floats:
        """Ranks the nodes."""
        on_cards_taken = move.gaps * (move.gaps != move.gaps_before)
        costs: Floats = (on_cards_taken.sum(axis=0) + move.gaps.sum(axis=0) / 1000) / ALL
        return costs

    def study(self, arrivals: Sequence[Arrival], index: Index) -> bool:
        """Learn, in one slice of bounded work. Says whether there is more to do."""
        return False


def preference(
    policy: Policy, kind: Ints | int, usable_mib: Ints | int, before: Ints | int, after: Ints | int
) -> Floats | float:
    """The policy's cost of a card. Between equals the smaller card goes first."""
    return policy.card_cost(kind, before, after) + usable_mib * 1e-12


class Binpack(Policy):
    """The tightest card, on the node that is left with the least. Empty cards stay empty."""


class Spread(Policy):
    """The emptiest card, on the node whose cards are emptiest, and then that has most CPU."""

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        return -after / ALL

    def node_cost(self, move: Move) -> Floats:
        cards = move.nodes.cards
        used = ((ALL - cards.gap) * (cards.kind > 0)).sum(axis=0)
        count = np.maximum(np.count_nonzero(cards.kind, axis=0), 1)
        costs: Floats = used / count / ALL - move.nodes.cpu_milli * 1e-10
        return costs
