"""A quick guess at the fewest and youngest pods that are in a pod's way on one node."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from consumers.placement.fit.card import need, no_room, unsuitable
from consumers.state.ledger import Charge
from consumers.state.nodes import CardState, NodeState
from consumers.state.pods import GpuPod
from pipeline.assignment import Load

_NOTHING = Load()


class Offer(NamedTuple):
    """The cheapest sorts first."""

    moves: int
    age_s: float
    node: str
    victims: list[Charge]
    loads: dict[str, Load]


class Site:
    def __init__(
        self,
        node: NodeState,
        charges: Iterable[Charge],
        ages: dict[str, float],
    ) -> None:
        """`ages` has the pods that may be moved, by UID."""
        self._name, self._spare = node.name, node.spare
        self._charges = {charge.uid: charge for charge in charges}
        self._ages = ages
        self._cards = {card.card.uuid: card for card in node.cards}
        self._on: dict[str, dict[str, Load]] = {uuid: {} for uuid in self._cards}
        for charge in self._charges.values():
            loads = charge.loads or {
                u: c.load for u, c in self._cards.items() if charge.pod in c.pods
            }
            for uuid in loads.keys() & self._on.keys():
                self._on[uuid][charge.uid] = loads[uuid]

    def offer(self, pod: GpuPod) -> Offer | None:
        assert pod.request is not None
        ask = max(pod.request.asks, key=lambda ask: (ask.whole, ask.memory_mib or 0))
        options = []
        for uuid, card in self._cards.items():
            if not unsuitable(card, ask, pod.request.cards):
                added = need(ask, card)
                if (uids := self._in_the_way(uuid, added)) is not None:
                    # One move may free several cards.
                    moves = sum(1 / self._width(uid) for uid in uids)
                    options.append((moves, self._age(uids), uuid, uids, added))
        count = sum(each.count for each in pod.request.asks if each.whole) or ask.count
        if len(chosen := sorted(options)[: min(count, pod.request.peak_count)]) < ask.count:
            return None
        gone = list(dict.fromkeys(uid for each in chosen for uid in each[3]))
        spare = sum((self._charges[uid].host for uid in gone), self._spare)
        if pod.host.exceeds(spare):
            rest = sorted(self._ages.keys() - gone, key=lambda u: (self._ages[u], u), reverse=True)
            while pod.host.exceeds(spare):
                if not rest:
                    return None
                gone.append(rest.pop())
                spare += self._charges[gone[-1]].host
        victims = [self._charges[uid] for uid in gone]
        loads = {uuid: added for _, _, uuid, _, added in chosen}
        return Offer(len(gone), self._age(gone), self._name, victims, loads)

    def take(self, pod: GpuPod, offer: Offer) -> None:
        """For the next member of its gang."""
        self.remove(offer.victims)
        self._spare -= pod.host
        for uuid, load in offer.loads.items():
            self._on[uuid][pod.uid] = load
            self._cards[uuid] = self._without(uuid, [])

    def remove(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            self._spare += charge.host
            self._ages.pop(charge.uid, None)
            for uuid, on in self._on.items():
                if on.pop(charge.uid, None):
                    self._cards[uuid] = self._without(uuid, [])

    def _in_the_way(self, uuid: str, added: Load) -> list[str] | None:
        on = self._on[uuid]
        if not no_room(self._cards[uuid], added):
            return []
        movable = sorted(on.keys() & self._ages.keys(), key=lambda uid: (self._ages[uid], uid))
        if added.exclusive or not movable:
            return movable if movable and len(movable) == len(on) else None
        largest = sorted(movable, key=lambda uid: -on[uid].memory_mib)
        tries = [[uid] for uid in movable] + [largest[:n] for n in range(2, len(largest) + 1)]
        return next((uids for uids in tries if not no_room(self._without(uuid, uids), added)), None)

    def _without(self, uuid: str, uids: list[str]) -> CardState:
        loads = (load for uid, load in self._on[uuid].items() if uid not in uids)
        return replace(self._cards[uuid], load=sum(loads, _NOTHING))

    def _width(self, uid: str) -> int:
        charge = self._charges[uid]
        return len(charge.loads) or charge.whole_cards or 1

    def _age(self, uids: Iterable[str]) -> float:
        return sum(self._ages[uid] for uid in uids)
