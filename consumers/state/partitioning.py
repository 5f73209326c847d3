"""MIG layouts by node and card: those that the bookings call for, and those that exist."""

from collections.abc import Callable, Iterable, Mapping

from consumers.state.nodes import CardState, NodeState
from pipeline.mig import MigSlot

Layout = frozenset[MigSlot]


class PartitioningState:
    """Equality ignores order. A card with no instance is the same as one that is not listed."""

    def __init__(self, nodes: Mapping[str, Mapping[str, Iterable[MigSlot]]] | None = None) -> None:
        """`nodes` has each node's instances by the UUID of their card."""
        self.nodes: dict[str, dict[str, Layout]] = {}
        for node, cards in (nodes or {}).items():
            for uuid, slots in cards.items():
                if layout := frozenset(slots):
                    self.nodes.setdefault(node, {})[uuid] = layout

    @classmethod
    def desired(cls, nodes: Iterable[NodeState]) -> "PartitioningState":
        return cls._of(nodes, lambda card: card.booked_instances)

    @classmethod
    def observed(cls, nodes: Iterable[NodeState]) -> "PartitioningState":
        return cls._of(nodes, lambda card: (each.slot for each in card.card.mig_instances))

    @classmethod
    def _of(
        cls, nodes: Iterable[NodeState], slots: Callable[[CardState], Iterable[MigSlot]]
    ) -> "PartitioningState":
        return cls({node.name: {c.card.uuid: slots(c) for c in node.cards} for node in nodes})

    def layout(self, node: str, uuid: str) -> Layout:
        return self.nodes.get(node, {}).get(uuid, frozenset())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartitioningState) and self.nodes == other.nodes

    def __repr__(self) -> str:
        return f"PartitioningState({self.nodes})"
