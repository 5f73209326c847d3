"""Charges for the pods that gpushare or HAMi placed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from consumers.state.ledger import Charge
from pipeline.events import Card
from pipeline.inherited import Inherited, read_inherited
from pipeline.kube.objects import Pod
from pipeline.manifests import GpushareUnit
from pipeline.request import Span, container_spans


class _Adopted(NamedTuple):
    placement: Inherited
    spans: Mapping[str, Span]
    whole_cards: int


class Inheritance:
    """Each placement is kept as it was first seen, since the node's cards may be heard of later.

    While it fits no cards the pod is charged as one with no booking, which closes a `share` node.
    """

    def __init__(self, unit: GpushareUnit) -> None:
        self._unit = unit
        self._by_uid: dict[str, _Adopted] = {}

    def __contains__(self, uid: object) -> bool:
        return uid in self._by_uid

    def adopt(self, pod: Pod, charge: Charge, cards: Sequence[Card]) -> Charge:
        """A bound pod's charge, given the one from our own annotation."""
        if (placement := read_inherited(pod, self._unit)) is None:
            return charge
        spans = {container.name: span for container, span in container_spans(pod)}
        self._by_uid[charge.uid] = _Adopted(placement, spans, charge.whole_cards)
        return self._on(charge, cards)

    def sold_mib(self, charge: Charge, beside: Iterable[Charge], uuid: str) -> int:
        """What the other system sold of a card, perhaps more than it has. 0 for our own pod."""
        if charge.uid not in self._by_uid:
            return 0
        inherited = {each.uid: each for each in (charge, *beside) if each.uid in self._by_uid}
        return sum(each.loads[uuid].memory_mib for each in inherited.values() if uuid in each.loads)

    def forget(self, uid: str) -> None:
        self._by_uid.pop(uid, None)

    def revised(self, charges: Iterable[Charge], cards: Sequence[Card]) -> list[Charge]:
        """Those of a node's charges that its latest cards change."""
        inherited = (c for c in charges if c.uid in self._by_uid) if self._by_uid else ()
        return [new for old in inherited if (new := self._on(old, cards)) != old]

    def _on(self, charge: Charge, cards: Sequence[Card]) -> Charge:
        placement, spans, count = self._by_uid[charge.uid]
        if (assignment := placement.on(cards)) is None:
            return replace(charge, assignment=None, loads={}, whole_cards=count)
        loads = assignment.peak_loads(spans)
        return replace(charge, assignment=assignment, loads=loads, whole_cards=0)
