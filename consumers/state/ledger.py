"""Every promise of GPU room, at most one for each pod.

            prioritize           bind             the watch shows nodeName
    (none) ───────────▶ HELD ─────────▶ BINDING ─────────────────────────▶ BOOKED
       ▲   next filter,  │                 │ certainly not bound              │ stopped
       └───or expiry ◀───┴─────────────────┴──────────────────────────────────┘ or gone

A pod that preempts others starts at CLAIMED: it is charged on top of its victims, so that their
room goes to no one else. Only holds and claims are taken back unasked.
Every other charge stays until the API server has shown its fate.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from enum import StrEnum

from msgspec import Struct

from pipeline.assignment import Assignment, Load
from pipeline.host import Host


class Stage(StrEnum):
    CLAIMED = "claimed"
    HELD = "held"
    BINDING = "binding"
    BOOKED = "booked"

    @property
    def tentative(self) -> bool:
        """Nothing has been sent to the API server, so the charge may be taken back at will."""
        return self is Stage.HELD or self is Stage.CLAIMED


class Charge(Struct, frozen=True, kw_only=True, gc=False):
    uid: str
    pod: str
    """`namespace/name`."""
    node: str
    stage: Stage
    assignment: Assignment | None
    """None for a pod that reached its node without us, or whose annotation is unreadable."""
    loads: Mapping[str, Load]
    host: Host = Host()
    priority: int = 0
    victims: tuple[str, ...] = ()
    """Of a claim: the UIDs of the pods that have to stop first."""
    whole_cards: int = 0
    """Cards of the kubelet's choosing."""
    running: bool = False
    """Admitted by the kubelet and not terminating, so its cards will not be handed out."""


class Ledger:
    def __init__(self) -> None:
        self._by_uid: dict[str, Charge] = {}
        self._by_node: dict[str, dict[str, Charge]] = {}
        self._hold_ends: dict[str, float] = {}
        self.claims: set[str] = set()
        self.priorities: Counter[int] = Counter()
        """How many charges there are of each priority."""

    def get(self, uid: str) -> Charge | None:
        return self._by_uid.get(uid)

    def on(self, node: str) -> Collection[Charge]:
        return self._by_node.get(node, {}).values()

    def put(self, charge: Charge, *, until: float | None = None) -> Charge | None:
        """Record a charge, a hold with its end. Returns the one that it replaces."""
        replaced = self.remove(charge.uid)
        self._by_uid[charge.uid] = charge
        self._by_node.setdefault(charge.node, {})[charge.uid] = charge
        self.priorities[charge.priority] += 1
        if charge.stage is Stage.CLAIMED:
            self.claims.add(charge.uid)
        if until is not None:
            self._hold_ends[charge.uid] = until
        return replaced

    def remove(self, uid: str) -> Charge | None:
        charge = self._by_uid.pop(uid, None)
        if charge is not None:
            self._hold_ends.pop(uid, None)
            self.claims.discard(uid)
            self.priorities[charge.priority] -= 1
            if not self.priorities[charge.priority]:
                del self.priorities[charge.priority]
            del self._by_node[charge.node][uid]
            if not self._by_node[charge.node]:
                del self._by_node[charge.node]
        return charge

    def expired_holds(self, now: float) -> list[str]:
        return [uid for uid, end in self._hold_ends.items() if end <= now]
