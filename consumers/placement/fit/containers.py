"""Finds cards for all of a pod's containers at once.

Giving each container its best card in turn can strand the next one, so this searches. The first
arrangement found is the policy's favourite, and one is found whenever one exists.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from consumers.placement.fit.card import need, no_room
from consumers.state.nodes import CardState
from consumers.state.refusals import Refusal
from pipeline.assignment import Load
from pipeline.request import Ask

CardCost = Callable[[CardState, Load], float]
"""Ranks the cards of one node, given all that the pod would then use of this one."""

MAX_STEPS = 5000
"""The search is bin packing. Past this many tries on one node it gives up, and says so."""


class _GaveUpError(Exception):
    pass


def arrange(
    options: Mapping[Ask, Sequence[CardState]], cost: CardCost
) -> dict[Ask, Sequence[CardState]] | Refusal:
    """Choose each container's cards from those on which it would fit alone."""
    if len(options) == 1:
        ((ask, cards),) = options.items()
        if len(cards) > ask.count:
            cards = sorted(cards, key=lambda card: cost(card, need(ask, card)))
        return {ask: cards[: ask.count]}
    search = _Search(options, cost)
    try:
        return search.chosen if search.place(0) else Refusal.TOGETHER
    except _GaveUpError:
        return Refusal.TOO_COMPLEX


class _Search:
    def __init__(self, options: Mapping[Ask, Sequence[CardState]], cost: CardCost) -> None:
        self._options = options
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
        for cards in self._choices(self._candidates(ask), ask.count):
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

    def _candidates(self, ask: Ask) -> list[list[CardState]]:
        """Cards that still have room, best first, with interchangeable ones grouped."""
        groups: dict[object, list[CardState]] = {}
        ranks: dict[object, tuple[bool, float]] = {}
        for card in self._options[ask]:
            staged = [self._loads[card.card.uuid, stage] for stage in range(self._last + 1)]
            before = after = Load()
            for stage, load in enumerate(staged):
                before |= load
                after |= load + need(ask, card) if stage in ask.span.stages else load
            if no_room(card, after) is None:
                kind = (card.usable_mib, card.free_mib, card.load, *staged)
                groups.setdefault(kind, []).append(card)
                # An init container is cheapest on a card that the pod takes anyway.
                elsewhere = ask.span.last < self._last and not before.shares
                ranks[kind] = (elsewhere, self._cost(card, after))
        return [groups[kind] for kind in sorted(groups, key=ranks.__getitem__)]

    def _choices(self, groups: list[list[CardState]], count: int) -> Iterator[list[CardState]]:
        if count == 0:
            yield []
        elif count <= sum(map(len, groups)):
            for taken in range(min(count, len(groups[0])), -1, -1):
                for rest in self._choices(groups[1:], count - taken):
                    yield groups[0][:taken] + rest
