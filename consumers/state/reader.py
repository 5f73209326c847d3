"""One reader's account of what has changed for placement. A view may have any number."""

from collections.abc import Callable, Iterable

from consumers.state.ledger import Charge
from consumers.state.nodes import NodeState


class Reader:
    """It is a `NodeSource`, and to a new one every node has changed."""

    def __init__(self, node: Callable[[str], NodeState], names: Iterable[str] = ()) -> None:
        self._node = node
        self.changed = set(names)
        self.roomier: set[str] = set()
        self.released: dict[str, Charge] = {}
        """Room has appeared only if the pod is not charged the same again, as at each verb."""
        self.waiters: set[str] = set()
        """The UIDs of pods that are unbound, or have just ceased to be."""
        self.gangs: set[str] = set()

    def node(self, name: str) -> NodeState:
        return self._node(name)

    def take_changed(self) -> set[str]:
        changed, self.changed = self.changed, set()
        return changed

    def take_roomier(self) -> set[str]:
        roomier, self.roomier = self.roomier, set()
        roomier.update(charge.node for charge in self.released.values())
        self.released.clear()
        return roomier

    def charged(self, uid: str, charge: Charge | None) -> None:
        """The pod has a new charge, or has gone."""
        old = self.released.pop(uid, None)
        if old and not (charge and old.takes_same_room(charge)):
            self.roomier.add(old.node)
