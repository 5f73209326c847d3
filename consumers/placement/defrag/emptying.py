"""The moves that would empty whole cards, or whole nodes. It works on a snapshot."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from consumers.placement.defrag.moves import Zones, age_s, keeping_its_size, why_stuck
from consumers.placement.evaluation import Evaluation, Placed
from consumers.placement.policy import Binpack
from consumers.placement.trial import place
from consumers.state.budgets import Budgets
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import CardState, NodeState
from consumers.state.pods import GpuPod, charge_for
from consumers.state.snapshot import ClusterSnapshot

Goal = Literal["cards", "nodes"]
MAX_MOVES = 100
_MAX_MISSES = 500
_NO_ROOM = "its pods fit on no other {} that is in use"


class Source(NamedTuple):
    """A card or a node that could be emptied."""

    node: str
    cards: tuple[CardState, ...]
    charges: tuple[Charge, ...]


class Emptied(NamedTuple):
    source: Source
    places: list[Placed]


def charges_on(cards: Collection[CardState], charges: Collection[Charge]) -> tuple[Charge, ...]:
    """With those whose cards the kubelet has chosen."""
    return tuple(
        charge
        for charge in charges
        if any(card.card.uuid in charge.loads or charge.pod in card.pods for card in cards)
    )


@dataclass(eq=False)
class Emptying:
    """It uses its snapshot up. Pods go only where others are, or nothing would be won."""

    snapshot: ClusterSnapshot
    pods: Mapping[str, GpuPod]
    goal: Goal
    movable: Collection[str] | None
    """Without it, pods need not have opted in."""
    cramped: Collection[str]
    """The UIDs of the pods that fill their quotas."""
    budgets: Budgets
    held: Collection[str]
    """Nothing goes to these nodes."""

    def __post_init__(self) -> None:
        self._evaluation = Evaluation(self.snapshot, self.snapshot, Binpack())
        self._replicas = self._evaluation.replicas
        self._zones = Zones(self._evaluation)
        models = {each.card.model for node in self.snapshot.nodes() for each in node.cards}
        self._mixed = len(models) > 1
        self._filled: set[str] = set()
        """The nodes, or the UUIDs of the cards, that have taken a pod."""
        self.left: dict[str, int] = {}
        """How many cards or nodes stay as they are, by the reason."""

    def plan(self, wall_s: float, only: Collection[str] | None = None) -> list[Emptied]:
        """The fewest and youngest pods go first. `only` has the UUIDs of the cards to empty."""
        nodes = list(self.snapshot.nodes())
        self._replicas.add_all(self.snapshot, self.pods)
        sources = sorted(
            (source for node in nodes for source in self._sources(node, only)),
            key=lambda s: (len(s.charges), _booked(s), sum(age_s(c, wall_s) for c in s.charges)),
        )
        for node in nodes:
            empty = [card for card in node.cards if not card.load.shares]
            if node.name in self.held:
                self._close(node.name, node.cards)
            elif self.goal == "cards" or len(empty) == len(node.cards):
                self._close(node.name, empty)
        found: list[Emptied] = []
        moved: list[GpuPod] = []
        misses = 0
        for source in sources:
            pods = [self.pods[charge.uid] for charge in source.charges]
            if not self._filled.isdisjoint(
                [source.node, *(card.card.uuid for card in source.cards)]
            ):
                continue
            reason = self._obstacle(source, [*moved, *pods])
            if not reason and (len(moved) + len(pods) > MAX_MOVES or misses == _MAX_MISSES):
                reason = "they are beyond the size of one plan"
            elif not reason and (places := self._rehouse(source, pods)):
                found.append(Emptied(source, places))
                moved += pods
                self._filled.update(*map(self._filled_by, places))
                continue
            misses += not reason
            reason = reason or self._no_room(pods)
            self.left[reason] = self.left.get(reason, 0) + 1
        return found

    def _no_room(self, pods: Sequence[GpuPod]) -> str:
        sized = self._mixed and any(keeping_its_size(p, self.snapshot) is not p for p in pods)
        return _NO_ROOM.format(self.goal.removesuffix("s")) + " and of the same model" * sized

    def _sources(self, node: NodeState, only: Collection[str] | None) -> Iterator[Source]:
        facts = self.snapshot.facts(node.name)
        if facts is None or node.refusal:
            return
        for cards in [node.cards] if self.goal == "nodes" else [(card,) for card in node.cards]:
            if only is None:
                has_room = any(not card.load.exclusive for card in cards)
                wanted = has_room and all(card.in_service for card in cards)
            else:
                wanted = all(card.card.uuid in only for card in cards)
            charges = facts.charges if self.goal == "nodes" else charges_on(cards, facts.charges)
            if wanted and charges:
                yield Source(node.name, cards, charges)

    def _obstacle(self, source: Source, all_moved: Sequence[GpuPod]) -> str | None:
        for charge in source.charges:
            if charge.stage is not Stage.BOOKED:
                return "a pod is on its way there"
            if stuck := why_stuck(self.pods[charge.uid]):
                return f"a pod cannot move, as {stuck}"
            if self.movable is not None and charge.uid not in self.movable:
                return "a pod is not marked as movable"
            if charge.uid in self.cramped:
                return "a pod's quota has no room for its replacement beside it"
        blocked = self.budgets.blocking(pod.resident for pod in all_moved)
        return "a disruption budget forbids it" if blocked else None

    def _rehouse(self, source: Source, pods: list[GpuPod]) -> list[Placed] | None:
        snapshot, evaluation = self.snapshot, self._evaluation
        snapshot.fork()
        self._close(source.node, source.cards)
        evaluation.index.catch_up()
        rows = self._zones.rows_beside(source.node)
        # A node that has taken a pod stays in use anyway.
        staying = np.intersect1d(rows, evaluation.index.rows_of(self._filled))
        sized = [keeping_its_size(pod, snapshot) for pod in pods]
        found = place(evaluation, sized, lambda _: staying) or place(
            evaluation, sized, lambda _: rows
        )
        places = found and [each._replace(pod=self.pods[each.pod.uid]) for each in found]
        for each in places or ():
            self._replicas.add(each.pod, charge_for(*each, Stage.HELD))
        if places is None or any(map(self._gathers, places)):
            for pod, charge in zip(pods, source.charges, strict=True):
                self._replicas.add(pod, charge)
            snapshot.revert()
            return None
        for pod, node, assignment in places:
            # The old pod keeps its room while it stops, and all are moved at once.
            snapshot.add_pod(replace(pod, uid=f"{pod.uid} again"), node, assignment)
        snapshot.commit()
        return places

    def _gathers(self, placed: Placed) -> bool:
        """It would put a workload on one card, so the replacement would open another instead."""
        card = self._replicas.only_card(placed.pod)
        return card is not None and charge_for(*placed, Stage.HELD).loads.keys() == {card[1]}

    def _filled_by(self, placed: Placed) -> list[str]:
        if self.goal == "nodes":
            return [placed.node]
        return [share.uuid for share in placed.assignment.shares()]

    def _close(self, name: str, cards: Collection[CardState]) -> None:
        if cards and (facts := self.snapshot.facts(name)):
            cordons = {**facts.kube.cordons, **{card.card.uuid: "" for card in cards}}
            self.snapshot.set_node(replace(facts, kube=replace(facts.kube, cordons=cordons)))


def _booked(source: Source) -> float:
    """In cards, to a tenth, so that age decides between sources that are about as full."""
    return round(sum(card.load.memory_mib / (card.usable_mib or 1) for card in source.cards), 1)
