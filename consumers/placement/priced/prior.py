"""What is assumed of the pods to come while too few have been seen to learn from."""

import numpy as np

from consumers.placement.index import Flags, Floats, Ints, Kinds
from consumers.placement.policy import Move
from pipeline.request import ALL

# In doublings of a card's memory, which stands in for its value.
_EMPTY_NODE = 0.2
"""For each doubling of the node's number of cards."""
_EMPTY_CARD, _GAP_LEFT, _FREE_GPU, _MODEL_NAME = 0.1, 0.05, 0.001, 0.01
_WITHOUT_CPU = 0.35
"""For each free GPU that is left without even one core."""
_LARGE_MIB = 64 * 1024
"""Cards of this size, such as the H100, are the only home of the largest jobs."""
_OPENING_LARGE = 100.0
"""Above any price, so that a share opens a large card only if no smaller one has room."""


class Prior:
    """Its costs depend on the kinds of card alone, so not on the order or the pace of pods."""

    def __init__(self, kinds: Kinds, surcharges: Floats | None = None) -> None:
        """With `surcharges`, a kind that choosy pods will want all of is dearer than any other."""
        sizes = np.array([kind.usable_mib for kind in kinds], np.float64)
        smallest = sizes[sizes > 0].min(initial=2**53)
        values = np.log2(np.maximum(sizes, smallest) / smallest)
        if surcharges is not None:
            values += surcharges * (1 + values.max() - values)
        # Or the order in which the nodes joined would decide between models of one size.
        earlier = [
            sum(k.usable_mib == kind.usable_mib and k < kind for k in kinds) for kind in kinds
        ]
        self.values: Floats = values + _MODEL_NAME * np.array(earlier)
        self._large = (sizes >= _LARGE_MIB) & (smallest < _LARGE_MIB)

    def value(self, kind: Ints | int) -> Floats | float:
        found: Floats | float = self.values.take(kind * (kind < len(self.values)))
        return found

    def opening_cost(self, kind: Ints | int, opened: Flags | bool) -> Floats:
        """Of taking part of a card that is empty."""
        large = self._large.take(kind * (kind < len(self._large)))
        costs: Floats = _OPENING_LARGE * (large & opened)
        return costs

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        """The least valuable card, and of those the tightest."""
        return self.value(kind) + _EMPTY_CARD * (before == ALL) + _GAP_LEFT * after / ALL

    def node_cost(self, move: Move) -> Floats:
        nodes, cards = move.nodes, move.nodes.cards
        taken = self.card_cost(cards.kind, cards.gap, move.gaps) * (move.gaps != cards.gap)
        free, left = cards.gap.sum(axis=0) / ALL, move.gaps.sum(axis=0) / ALL
        starved = np.maximum(0, left - (nodes.cpu_milli - move.need.cpu_milli) / 1000)
        starved = np.clip(starved - np.maximum(0, free - nodes.cpu_milli / 1000), 0, left)
        costs: Floats = (
            taken.sum(axis=0) + _breaking_in(move) + _WITHOUT_CPU * starved + _FREE_GPU * free
        )
        return costs

    def value_taken(self, move: Move) -> Floats:
        """The part of `node_cost` that learnt prices have no view of."""
        cards = move.nodes.cards
        values = self.value(cards.kind) * (move.gaps != cards.gap)
        costs: Floats = values.sum(axis=0) + _breaking_in(move)
        return costs


def opens(before: Ints | int, after: Ints | int) -> Flags | bool:
    """Whether a pod takes part of an empty card, given the card's gaps."""
    return (before == ALL) & (after > 0) & (after < ALL)


def _breaking_in(move: Move) -> Floats:
    """Of an empty node that the pod would not fill."""
    cards = move.nodes.cards
    empty = (cards.shares.sum(axis=0) + move.nodes.unplaced == 0) * (cards.gap == ALL).sum(axis=0)
    broken = (move.gaps != cards.gap).any(axis=0) & (move.gaps == ALL).any(axis=0)
    costs: Floats = _EMPTY_NODE * np.log2(np.maximum(1, empty * broken))
    return costs
