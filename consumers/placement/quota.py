"""What a pod would cost its quota. That depends on the node, and on the cards that it gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from consumers.placement.fit.card import FITS, RANK
from consumers.placement.index import Index, Ints, Kind, Kinds
from consumers.placement.index.cache import RowCache
from consumers.placement.index.verdicts import kind_obstacle
from consumers.state.cards import counted, exceeds, model_of, total, unit_of
from consumers.state.ledger import Charge
from consumers.state.nodes import NodeState
from consumers.state.pods import GpuPod
from consumers.state.quotas import Quotas, Room
from consumers.state.refusals import Refusal
from consumers.state.spending import sizes_of
from consumers.state.teams import Account
from pipeline.assignment import Assignment
from pipeline.quotas import CARD, CARDS, CORES, DEVICES, MEMORY, Amounts
from pipeline.request import ALL, Ask, GpuRequest

_MOST_A_DEVICE = {CARDS: CARD, CORES: ALL}
"""By the unit, without its models."""

Fit = Callable[[NodeState], Assignment | Refusal]


class _Build(NamedTuple):
    """All of a node that bounds a cost."""

    kinds: Kinds
    irregular: bool
    """It has MIG, or a plugin that divides its cards."""


class _Least(NamedTuple):
    cost: Amounts
    by_model: Mapping[str, int]
    """Its cost in cards on each model that it accepts, by that model's unit."""


class QuotaCost:
    def __init__(self, quotas: Quotas, index: Index, usable: Callable[[GpuPod], Kinds]) -> None:
        """`usable` gives the kinds of card on the nodes that a pod's rules allow."""
        self.quotas, self._usable = quotas, usable
        self._index = index
        self._build_of = RowCache(index, np.int64)
        self._builds: list[_Build] = []
        self._numbers: dict[_Build, int] = {}
        self._least: LRUCache[object, _Least] = LRUCache(4096)

    def room(self, pods: Sequence[GpuPod], gone: Iterable[Charge] = ()) -> Room | None:
        """What these pods may take together, once these charges have ended."""
        if not self.quotas.objects:
            return None
        return self.quotas.room([(pod.payer, pod.uid) for pod in pods], gone)

    def bound(self, pods: Sequence[GpuPod], node: NodeState | None = None) -> Room | None:
        """`room`, or None if no cards could cost that much: on this node, or on any of the index.

        Most pods are far from their limit, and this spares them all further work.
        """
        if not self.quotas.objects:
            return None
        sizes = (each.usable_mib for each in (node.cards if node else self._index.kinds))
        count = sum(ask.count for pod in pods if pod.request for ask in pod.request.asks)
        largest_mib = max(self.quotas.card_mib or 0, *sizes, 0)
        for payer in {pod.payer for pod in pods}:
            for unit, left in self.quotas.least_left(payer):
                each = (
                    largest_mib if unit == MEMORY else _MOST_A_DEVICE.get(unit.partition("/")[0], 1)
                )
                if left < count * each:
                    return self.room(pods)
        return None

    def least(self, pods: Sequence[GpuPod]) -> Amounts:
        """Their cost on the cheapest cards that they accept."""
        costs = [self._least_of(pod).cost for pod in pods]
        return costs[0] if len(costs) == 1 else total(costs)

    def scope(self, pods: Sequence[GpuPod]) -> frozenset[str]:
        """The units of the models that they accept."""
        return frozenset(unit for pod in pods for unit in self._least_of(pod).by_model)

    def stops(self, pods: Sequence[GpuPod]) -> Refusal | None:
        """Why their quota would refuse them on every node."""
        if (room := self.room(pods)) is None:
            return None
        refusal = room.refusal(self.least(pods))
        return refusal or (None if self._some_models_do(pods, room.own) else Refusal.QUOTA)

    def affords(self, pods: Sequence[GpuPod], left: Amounts) -> bool:
        """Whether so much would do for them, on some of the cards that they accept."""
        return not exceeds(self.least(pods), left) and self._some_models_do(pods, left)

    def used_beside(self, pods: Sequence[GpuPod], account: Account) -> Amounts:
        """The account's use, as if these pods were not charged."""
        own = self.quotas.own((pod.payer, pod.uid) for pod in pods)
        return self.quotas.used_without(account, own.values())

    def owed(self, pods: Sequence[GpuPod], account: Account | None = None) -> Amounts | None:
        """What is left of their team's guarantee, or of this parent's, if they are within it."""
        if not self.quotas.objects:
            return None
        if not (account := account or self.quotas.team(pods[0].payer)).guarantee:
            return None
        left = account.guarantee.left(self.used_beside(pods, account))
        within = covered(self.least(pods), left) and self._some_models_do(pods, left)
        return left if within else None

    def guaranteed(self, pods: Sequence[GpuPod]) -> bool:
        """Their team would stay within its guarantee, on some of the cards that they accept."""
        return self.owed(pods) is not None

    def borrowing(self, pod: GpuPod, rows: Ints) -> Ints | None:
        """The positions of the rows whose cards its guarantee does not cover, if it covers some."""
        if not (self.quotas.objects and self.quotas.forest.has_tree and pod.request):
            return None
        if len(self._least_of(pod).by_model) < 2 or (left := self.owed([pod])) is None:
            return None
        ranks = self.screen(pod.request, rows, Room(left, {}))
        return None if ranks is None else np.flatnonzero((ranks >= 0) & (ranks != FITS))

    def screen(self, request: GpuRequest, rows: Ints, room: Room) -> Ints | None:
        """For each row FITS, a refusal's rank, or -1 if its cards decide. None if all fit."""
        numbers = self._build_of.answers("build", rows, self._number)
        ranks = None
        for number in np.unique(numbers).tolist():
            build = self._builds[number]
            floors, ceiling = _bounds(request, build, self.quotas.card_mib)
            refusal = next(filter(None, refusals := list(map(room.refusal, floors))), None)
            refusal = refusal if all(refusals) else None
            if refusal or room.refusal(ceiling) or (build.irregular and _counts_profiles(room)):
                ranks = np.full(len(rows), FITS) if ranks is None else ranks
                ranks[numbers == number] = RANK[refusal] if refusal else -1
        return ranks

    def _least_of(self, pod: GpuPod) -> _Least:
        if pod.request is None:
            return _Least({}, {})
        key = pod.request, self._usable(pod)
        if (found := self._least.get(key)) is None:
            found = self._least[key] = _least_on(*key, self.quotas.card_mib)
        return found

    def _some_models_do(self, pods: Sequence[GpuPod], left: Amounts) -> bool:
        """Whether enough is left of the models that they accept. Each pod has one model."""
        bounded = [unit for unit in left if model_of(unit) is not None]
        if not bounded:
            return True
        smallest = min(map(self._least_of, pods), key=lambda least: least.cost.get(CARDS, 0))
        fitting = 0
        for unit, cost in smallest.by_model.items():
            amounts = [left[each] for each in bounded if counted({unit: 1}, each)]
            if not amounts:
                return True
            fitting += max(0, min(amounts)) // cost
        return not smallest.by_model or fitting >= len(pods)

    def _number(self, rows: Ints) -> Ints:
        cards, kinds, found = self._index.take(rows).cards, self._index.kinds, []
        for numbers, layouts in zip(cards.kind.T.tolist(), cards.layout.T.tolist(), strict=True):
            build = _Build(tuple(kinds[n] for n in sorted(set(numbers)) if n), any(layouts))
            if build not in self._numbers:
                self._numbers[build] = len(self._builds)
                self._builds.append(build)
            found.append(self._numbers[build])
        return np.array(found, np.int64)


def covered(cost: Amounts, left: Amounts) -> bool:
    """A guarantee covers only what it counts, and nothing once any of its units is overdrawn."""
    return any(cost.get(unit) for unit in left) and all(
        cost.get(unit, 0) <= amount for unit, amount in left.items()
    )


def cost_on(quotas: Quotas, node: NodeState, request: GpuRequest, given: Assignment) -> Amounts:
    loads = given.peak_loads({ask.container: ask.span for ask in request.asks})
    return quotas.cost_of(loads, given.whole_cards, sizes_of(card.card for card in node.cards))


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
    """The node with only its smaller cards, and then with those of each model."""
    cards = node.cards if node.mode == "share" else ()
    for size in sorted({card.usable_mib for card in cards}, reverse=True)[1:]:
        yield replace(node, cards=tuple(c for c in cards if c.usable_mib <= size))
    models = sorted({card.card.model for card in cards})
    for model in models if len(models) > 1 else ():
        yield replace(node, cards=tuple(c for c in cards if c.card.model == model))


def _counts_profiles(room: Room) -> bool:
    others = {*room.own, *room.pool} - {MEMORY, CORES, DEVICES}
    return not all(unit.startswith(CARDS) for unit in others)


def _least_on(request: GpuRequest, kinds: Kinds, card_mib: int | None) -> _Least:
    sizes, by_model = [], dict[str, int]()
    for kind in kinds:
        obstacles = {kind_obstacle(kind, ask, request.cards) for ask in request.asks}
        sizes += [kind.usable_mib] * (None in obstacles)
        if obstacles & {None, Refusal.NO_PROFILE}:
            unit, cards = unit_of(kind.model), _floor(request, kind.usable_mib, None)[CARDS]
            by_model[unit] = min(cards, by_model.get(unit, cards))
    cost = {**_floor(request, min(sizes, default=0), card_mib)}
    cost[CARDS] = min(by_model.values(), default=cost[CARDS])
    return _Least(cost | (by_model if len(by_model) == 1 else {}), by_model)


def _ask_cost(ask: Ask, size_mib: int, card_mib: int | None) -> Amounts:
    """On plain cards of this size. An instance is at least what was asked for."""
    if ask.profile:
        # A profile's name rounds its memory up, by less than a tenth.
        named_mib = int(ask.profile.partition("g.")[2].partition("gb")[0]) * 1024
        cost = {MEMORY: (memory := named_mib * 9 // 10), ask.profile: 1}
    else:
        memory = ask.memory_on(size_mib)
        if ask.mig and ask.whole:  # The largest instance has a little less than its card.
            memory = memory * 9 // 10
        cost = {MEMORY: (ask.cores == ALL and not ask.mig and card_mib) or memory, CORES: ask.cores}
    part = max(
        memory * CARD // (size_mib or 2**50), 0 if ask.instances else ask.cores * CARD // ALL
    )
    cost |= {DEVICES: 1, CARDS: min(CARD, part)}
    return {unit: ask.count * amount for unit, amount in cost.items()}


def _floor(request: GpuRequest, size_mib: int, card_mib: int | None) -> Amounts:
    floor = {CARDS: 1}
    for stage in {ask.span.first for ask in request.asks}:
        asks = (ask for ask in request.asks if stage in ask.span.stages)
        for unit, amount in total(_ask_cost(ask, size_mib, card_mib) for ask in asks).items():
            floor[unit] = max(amount, floor.get(unit, 0))
    return floor


@lru_cache(maxsize=4096)
def _bounds(
    request: GpuRequest, build: _Build, card_mib: int | None
) -> tuple[list[Amounts], Amounts]:
    """It costs at least one of the first, and at most the second."""
    kinds, count = build.kinds or (Kind("", 0),), sum(ask.count for ask in request.asks)
    floors: list[Amounts] = []
    for kind in kinds:
        floor = _floor(request, kind.usable_mib, card_mib)
        # On a node of several models, each of its cards may be of another.
        alone = count == 1 or len({each.model for each in kinds}) == 1
        floors.append({**floor, unit_of(kind.model): floor[CARDS]} if alone else floor)
    sizes = [kind.usable_mib for kind in kinds]
    ceiling, dearest = (
        total(_ask_cost(ask, size, card_mib) for ask in request.asks)
        for size in (max(sizes), min(sizes))
    )
    cards = min(count * CARD, max(ceiling[CARDS], dearest[CARDS]) + count)  # Parts round down.
    if build.irregular:
        ceiling |= {MEMORY: count * max(*sizes, card_mib or 0), CORES: count * ALL}
        cards = count * CARD
    return floors, ceiling | {CARDS: cards} | {unit_of(kind.model): cards for kind in kinds}
