"""Every promise of GPU room, at most one for each pod.

            prioritize           bind             the watch shows nodeName
    (none) ───────────▶ HELD ─────────▶ BINDING ─────────────────────────▶ BOOKED
       ▲   next filter,  │                 │ certainly not bound              │ stopped
       └───or expiry ◀───┴─────────────────┴──────────────────────────────────┘ or gone

A pod that preempts others starts at CLAIMED: it is charged on top of its victims, so that their
room goes to no one else. Only holds and claims are taken back unasked.
Every other charge stays until the API server has shown its fate.

A reservation ties holds or claims together: they are made in one step, and end together.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import StrEnum

from msgspec import Struct

from pipeline.assignment import Assignment, Load
from pipeline.host import Host
from pipeline.teams import Payer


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
    payer: Payer = Payer("")
    person: str = ""
    victims: tuple[str, ...] = ()
    """Of a claim: the UIDs of the pods that have to stop first."""
    whole_cards: int = 0
    """Cards of the kubelet's choosing."""
    running: bool = False
    """Admitted by the kubelet and not terminating, so its cards will not be handed out."""
    started_at: str | None = None
    bound_at: float | None = None
    """The second in which the API server bound it, since 1970."""

    def takes_same_room(self, other: "Charge") -> bool:
        return (self.node, self.loads) == (other.node, other.loads)


class Reason(StrEnum):
    TURN = "turn"
    """The room is free, and these pods are next."""
    PREEMPTION = "preemption"
    MOVE = "move"
    """The room is free, and is for the replacement of a pod that is being moved."""


class Reservation(Struct, frozen=True, eq=False):
    owner: str
    """A pod's UID, or a gang's name."""
    uids: frozenset[str]
    reason: Reason
    until: float | None
    """A preemption's end is set by the progress of its victims."""


Listener = Callable[[Charge | None, Charge | None], None]
"""Is given a pod's charge before and after each change."""


class Ledger:
    def __init__(self) -> None:
        self._by_uid: dict[str, Charge] = {}
        self._by_node: dict[str, dict[str, Charge]] = {}
        self._hold_ends: dict[str, float] = {}
        self.claims: set[str] = set()
        self.tentative: dict[str, Charge] = {}
        """Holds and claims, by UID."""
        self.reservations: dict[str, Reservation] = {}
        """By the UID of each pod whose charge is still tentative."""
        self.priorities: Counter[int] = Counter()
        """How many charges there are of each priority."""
        self.listeners: dict[str, Listener] = {}

    def __iter__(self) -> Iterator[Charge]:
        return iter(self._by_uid.values())

    def get(self, uid: str) -> Charge | None:
        return self._by_uid.get(uid)

    def on(self, node: str) -> Collection[Charge]:
        return self._by_node.get(node, {}).values()

    def put(self, charge: Charge, *, until: float | None = None) -> Charge | None:
        """Record a charge, a hold with its end. Returns the one that it replaces."""
        replaced = self._remove(charge.uid)
        self._by_uid[charge.uid] = charge
        self._by_node.setdefault(charge.node, {})[charge.uid] = charge
        self.priorities[charge.priority] += 1
        if charge.stage.tentative:
            self.tentative[charge.uid] = charge
        if charge.stage is Stage.CLAIMED:
            self.claims.add(charge.uid)
        if until is not None:
            self._hold_ends[charge.uid] = until
        for listener in self.listeners.values():
            listener(replaced, charge)
        return replaced

    def remove(self, uid: str) -> Charge | None:
        if charge := self._remove(uid):
            for listener in self.listeners.values():
                listener(charge, None)
        return charge

    def expired_holds(self, now: float) -> list[str]:
        return [uid for uid, end in self._hold_ends.items() if end <= now]

    def _remove(self, uid: str) -> Charge | None:
        charge = self._by_uid.pop(uid, None)
        if charge is not None:
            self._hold_ends.pop(uid, None)
            self.claims.discard(uid)
            self.tentative.pop(uid, None)
            self.reservations.pop(uid, None)
            self.priorities[charge.priority] -= 1
            if not self.priorities[charge.priority]:
                del self.priorities[charge.priority]
            del self._by_node[charge.node][uid]
            if not self._by_node[charge.node]:
                del self._by_node[charge.node]
        return charge
