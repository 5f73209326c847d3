"""What a pod would cost its quota. That depends on the node, and on the cards that it gets."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from consumers.placement.fit.card import FITS, RANK
from consumers.placement.index import Index, Ints, Kinds
from consumers.placement.index.cache import RowCache
from consumers.placement.index.verdicts import kind_obstacle
from consumers.state.nodes import NodeState
from consumers.state.pods import GpuPod
from consumers.state.quotas import Quotas, Room, total
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment
from pipeline.quotas import CORES, DEVICES, MEMORY, Amounts
from pipeline.request import ALL, Ask, GpuRequest

_SIZE_BITS = 28

Fit = Callable[[NodeState], Assignment | Refusal]


class _Build(NamedTuple):
    """All of a node that bounds a cost."""

    smallest_mib: int
    largest_mib: int
    irregular: bool
    """It has MIG, or a plugin that divides its cards."""


class QuotaCost:
    def __init__(self, quotas: Quotas, index: Index, usable: Callable[[GpuPod], Kinds]) -> None:
        """`usable` gives the kinds of card on the nodes that a pod's rules allow."""
        self.quotas, self._usable = quotas, usable
        self._index = index
        self._builds = RowCache(index, np.int64)
        self._least: LRUCache[object, Amounts] = LRUCache(4096)

    def room(self, pods: Sequence[GpuPod]) -> Room | None:
        """What these pods of one namespace may take together."""
        if not self.quotas.objects:
            return None
        return self.quotas.room(pods[0].namespace, [pod.uid for pod in pods])

    def bound(self, pods: Sequence[GpuPod], node: NodeState | None = None) -> Room | None:
        """`room`, or None if no cards could cost that much: on this node, or on any of the index.

        Most pods are far from their limit, and this spares them all further work.
        """
        if (room := self.room(pods)) is None:
            return None
        sizes = (each.usable_mib for each in (node.cards if node else self._index.kinds))
        count = sum(ask.count for pod in pods if pod.request for ask in pod.request.asks)
        most = {MEMORY: max(self.quotas.card_mib or 0, *sizes, 0), CORES: ALL}
        for left in room:
            for unit, amount in left.items():
                if amount < count * most.get(unit, 1):
                    return room
        return None

    def least(self, pods: Sequence[GpuPod]) -> Amounts:
        """Their cost on the cheapest cards that they accept."""
        costs = []
        for request, kinds in ((pod.request, self._usable(pod)) for pod in pods if pod.request):
            if (cost := self._least.get((request, kinds))) is None:
                cost = _floor(request, _smallest(kinds, request), self.quotas.card_mib)
                self._least[request, kinds] = cost
            costs.append(cost)
        return costs[0] if len(costs) == 1 else total(costs)

    def stops(self, pods: Sequence[GpuPod]) -> Refusal | None:
        """Why their quota would refuse them on every node."""
        room = self.room(pods)
        return room.refusal(self.least(pods)) if room else None

    def guaranteed(self, pods: Sequence[GpuPod]) -> bool:
        """Their team would stay within its guarantee."""
        if pods[0].namespace not in self.quotas.teams:
            return False
        left = self.quotas.guarantee(pods[0].namespace, [pod.uid for pod in pods])
        return covered(self.least(pods), left)

    def screen(self, request: GpuRequest, rows: Ints, room: Room) -> Ints | None:
        """For each row FITS, a refusal's rank, or -1 if its cards decide. None if all fit."""
        codes = self._builds.answers("build", rows, self._encode)
        ranks = None
        for code in np.unique(codes).tolist():
            size = (1 << _SIZE_BITS) - 1
            build = _Build(code >> _SIZE_BITS & size, code & size, bool(code >> 2 * _SIZE_BITS))
            floor, ceiling = _bounds(request, build, self.quotas.card_mib)
            refusal = room.refusal(floor)
            if refusal or room.refusal(ceiling) or (build.irregular and _counts_profiles(room)):
                ranks = np.full(len(rows), FITS) if ranks is None else ranks
                ranks[codes == code] = RANK[refusal] if refusal else -1
        return ranks

    def _encode(self, rows: Ints) -> Ints:
        cards = self._index.take(rows).cards
        largest = cards.usable_mib.max(axis=0)
        smallest = np.where(cards.kind > 0, cards.usable_mib, largest).min(axis=0)
        irregular = cards.layout.any(axis=0).astype(np.int64)
        codes: Ints = irregular << 2 * _SIZE_BITS | smallest << _SIZE_BITS | largest
        return codes


def covered(cost: Amounts, left: Amounts) -> bool:
    """A guarantee covers only what it counts, and nothing once any of its units is overdrawn."""
    return any(cost.get(unit) for unit in left) and all(
        cost.get(unit, 0) <= amount for unit, amount in left.items()
    )


def cost_on(quotas: Quotas, node: NodeState, request: GpuRequest, given: Assignment) -> Amounts:
    loads = given.peak_loads({ask.container: ask.span for ask in request.asks})
    largest = max(card.usable_mib for card in node.cards) if given.whole_cards else 0
    return quotas.cost_of(loads.values(), given.whole_cards, largest)


def fit_within(
    quotas: Quotas, room: Room, node: NodeState, request: GpuRequest, fit: Fit
) -> Assignment | Refusal:
    """If the cards that `fit` prefers cost too much, the node's cheaper ones are tried."""
    found = fit(node)
    if isinstance(found, Refusal):
        return found
    if (refusal := room.refusal(cost_on(quotas, node, request, found))) is None:
        return found
    for fewer in _cheaper(node):
        found = fit(fewer)
        if isinstance(found, Assignment) and not room.refusal(
            cost_on(quotas, node, request, found)
        ):
            return found
    return refusal


def _cheaper(node: NodeState) -> Iterator[NodeState]:
    sizes = sorted({card.usable_mib for card in node.cards}) if node.mode == "share" else []
    for size in reversed(sizes[:-1]):
        yield replace(node, cards=tuple(c for c in node.cards if c.usable_mib <= size))


def _counts_profiles(room: Room) -> bool:
    return bool({*room.own, *room.pool} - {MEMORY, CORES, DEVICES})


def _smallest(kinds: Kinds, request: GpuRequest) -> int:
    accepted = (
        kind.usable_mib
        for kind in kinds
        if any(kind_obstacle(kind, ask, request.cards) is None for ask in request.asks)
    )
    return min(accepted, default=0)


def _ask_cost(ask: Ask, size_mib: int, card_mib: int | None) -> Amounts:
    """On plain cards of this size. An instance is at least what was asked for."""
    if ask.profile:
        # A profile's name rounds its memory up, by less than a tenth.
        named_mib = int(ask.profile.partition("g.")[2].partition("gb")[0]) * 1024
        return {
            MEMORY: ask.count * (named_mib * 9 // 10),
            DEVICES: ask.count,
            ask.profile: ask.count,
        }
    memory = (ask.cores == ALL and not ask.mig and card_mib) or ask.memory_on(size_mib)
    if ask.mig and ask.whole:  # The largest instance has a little less than its card.
        memory = memory * 9 // 10
    return {MEMORY: ask.count * memory, CORES: ask.count * ask.cores, DEVICES: ask.count}


def _floor(request: GpuRequest, size_mib: int, card_mib: int | None) -> Amounts:
    floor: dict[str, int] = {}
    for stage in {ask.span.first for ask in request.asks}:
        asks = (ask for ask in request.asks if stage in ask.span.stages)
        for unit, amount in total(_ask_cost(ask, size_mib, card_mib) for ask in asks).items():
            floor[unit] = max(amount, floor.get(unit, 0))
    return floor


@lru_cache(maxsize=4096)
def _bounds(request: GpuRequest, build: _Build, card_mib: int | None) -> tuple[Amounts, Amounts]:
    ceiling = total(_ask_cost(ask, build.largest_mib, card_mib) for ask in request.asks)
    if build.irregular:
        count = ceiling[DEVICES]
        ceiling |= {MEMORY: count * max(build.largest_mib, card_mib or 0), CORES: count * ALL}
    return _floor(request, build.smallest_mib, card_mib), ceiling
