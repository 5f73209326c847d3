"""Finds cards for all of a pod's containers at once.

Giving each container its best card in turn can strand the next one, so this searches. The first
arrangement found is the policy's favourite, and one is found whenever one exists.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from consumers.placement.fit.card import need, no_room
from consumers.placement.fit.sets import Priced, Sets
from consumers.state.nodes import CardState
from consumers.state.refusals import Refusal
from pipeline.assignment import Load
from pipeline.request import Ask

CardCost = Callable[[CardState, Load], float]
"""Ranks the cards of one node, given all that the pod would then use of this one."""

MAX_STEPS = 5000
"""The search is bin packing. Past this many tries on one node it gives up, and says so."""
_ELSEWHERE = 1000.0
"""Above any card's cost."""


class _GaveUpError(Exception):
    pass


def arrange(
    options: Mapping[Ask, Sequence[CardState]], cost: CardCost, sets: Sets | None = None
) -> dict[Ask, Sequence[CardState]] | Refusal:
    """Choose each container's cards from those on which it would fit alone."""
    sets = sets or Sets()
    if len(options) == 1:
        ((ask, cards),) = options.items()
        if len(cards) <= ask.count and not sets.numa_bind:
            return {ask: cards}
        chosen = sets.best(ask, [(cost(card, need(ask, card)), card) for card in cards])
        return Refusal.NUMA if chosen is None else {ask: chosen}
    search = _Search(options, cost, sets)
    try:
        return search.chosen if search.place(0) else Refusal.TOGETHER
    except _GaveUpError:
        return Refusal.TOO_COMPLEX


class _Search:
    def __init__(
        self, options: Mapping[Ask, Sequence[CardState]], cost: CardCost, sets: Sets
    ) -> None:
        self._options = options
        self._sets = sets
        self._cost = cost
        self._last = max(ask.span.last for ask in options)
        # Containers that run to the end come first, hardest first.
        self._asks = sorted(options, key=self._difficulty, reverse=True)
        self._loads: dict[tuple[str, int], Load] = defaultdict(Load)
        self._steps = 0
        self.chosen: dict[Ask, Sequence[CardState]] = {}

    def _difficulty(self, ask: Ask) -> tuple[bool, bool, int, int, int]:
        load = need(ask, self._options[ask][0])
        return ask.span.last == self._last, load.exclusive, load.memory_mib, load.cores, ask.count

    def place(self, position: int) -> bool:
        if position == len(self._asks):
            return True
        ask = self._asks[position]
        for cards in self._alternatives(ask):
            self._steps += 1
            if self._steps > MAX_STEPS:
                raise _GaveUpError
            before = self._loads.copy()
            for card in cards:
                for stage in ask.span.stages:
                    self._loads[card.card.uuid, stage] += need(ask, card)
            self.chosen[ask] = cards
            if self.place(position + 1):
                return True
            self._loads = before
            if ask.span.last < self._last:
                break  # Init containers never meet, so moving this one helps no other.
        return False

    def _alternatives(self, ask: Ask) -> Iterator[list[CardState]]:
        """The favourite set, and then one of each other sort."""
        groups = self._candidates(ask)
        options = [each for group in groups for each in group]
        if len(options) < ask.count:
            return
        taken = {uuid for (uuid, _), load in self._loads.items() if load.shares}
        best = self._sets.best(ask, options, taken=taken, passing=ask.span.last < self._last)
        if best is None:
            return
        yield best
        sorts = {card.card.uuid: at for at, group in enumerate(groups) for _, card in group}
        tried = sorted(sorts[card.card.uuid] for card in best)
        bound = self._sets.numa_bind and ask.count > 1
        pools: dict[int | None, list[list[CardState]]] = {}
        for group in groups:
            if (numa := group[0][1].card.numa if bound else 0) is not None:
                pools.setdefault(numa, []).append([card for _, card in group])
        for pool in pools.values():
            for cards in self._choices(pool, ask.count):
                if [sorts[card.card.uuid] for card in cards] != tried:
                    yield cards

    def _candidates(self, ask: Ask) -> list[list[Priced]]:
        """Cards that still have room, best first, with interchangeable ones grouped."""
        groups: dict[object, list[Priced]] = {}
        for card in self._options[ask]:
            staged = [self._loads[card.card.uuid, stage] for stage in range(self._last + 1)]
            before = after = Load()
            for stage, load in enumerate(staged):
                before |= load
                after |= load + need(ask, card) if stage in ask.span.stages else load
            if no_room(card, after) is None:
                numa = card.card.numa if self._sets.numa_bind else None
                kind = (card.usable_mib, card.free_mib, card.load, numa, *staged)
                # An init container is cheapest on a card that the pod takes anyway.
                elsewhere = ask.span.last < self._last and not before.shares
                cost = _ELSEWHERE * elsewhere + self._cost(card, after)
                groups.setdefault(kind, []).append((cost, card))
        return sorted(groups.values(), key=lambda group: group[0][0])

    def _choices(self, groups: list[list[CardState]], count: int) -> Iterator[list[CardState]]:
        if count == 0:
            yield []
        elif count <= sum(map(len, groups)):
            for taken in range(min(count, len(groups[0])), -1, -1):
                for rest in self._choices(groups[1:], count - taken):
                    yield groups[0][:taken] + rest
