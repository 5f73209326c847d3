"""Which of the cards that fit a container it gets: by model, links and the policy's costs."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from consumers.placement.wiring import best_set, score, wiring_of
from consumers.state.nodes import CardState
from pipeline.request import Ask

Priced = tuple[float, CardState]


class Sets:
    def __init__(
        self, cards: Sequence[CardState] = (), *, links_first: bool = False, numa_bind: bool = False
    ) -> None:
        """`cards` are all of the node's. Without them, links are not looked at."""
        self.numa_bind = numa_bind
        self._cards = cards
        self._links_first = links_first
        self._wiring = wiring_of(cards)
        self._positions = {each.card.uuid: at for at, each in enumerate(cards)}

    def best(
        self,
        ask: Ask,
        options: Sequence[Priced],
        *,
        taken: Collection[str] = (),
        passing: bool = False,
    ) -> list[CardState] | None:
        """None if no NUMA node has enough of them.

        `taken` has the cards of the pod's other containers. A `passing` one is an init container,
        for which no better set is worth another card.
        """
        options = sorted(options, key=lambda each: each[0])
        links_first = self._links_first and not passing
        if ask.count == 1:
            return [self._one(options, taken, links_first)]
        pools = [options]
        if self.numa_bind:
            known = (each for each in options if each[1].card.numa is not None)
            pools = _split([known], lambda card: card.card.numa, ask.count)
        if ask.whole and not passing:
            pools = _split(pools, lambda card: card.card.model, ask.count) or pools
            links_first = True
        ranked = []
        for pool in pools:
            points, chosen = self._several(pool, ask.count, links_first)
            cost = sum(cost for cost, _ in chosen)
            ranked.append(((-points, cost) if links_first else (cost, -points), chosen))
        return [card for _, card in min(ranked, key=lambda each: each[0])[1]] if ranked else None

    def _one(
        self, options: Sequence[Priced], taken: Collection[str], links_first: bool
    ) -> CardState:
        """The one whose loss hurts the empty cards least."""
        if not self._wiring.scores:
            return options[0][1]
        empty = [
            at
            for at, card in enumerate(self._cards)
            if card.in_service and not card.load.shares and card.card.uuid not in taken
        ]

        def harm(card: CardState) -> int:
            at = self._positions[card.card.uuid]
            return sum(self._wiring.scores[at][other] for other in empty) if at in empty else 0

        return min((c for cost, c in options if links_first or cost == options[0][0]), key=harm)

    def _several(
        self, pool: Sequence[Priced], count: int, links_first: bool
    ) -> tuple[int, Sequence[Priced]]:
        if not self._wiring.scores:
            return 0, pool[:count]
        by_position = {self._positions[card.card.uuid]: (cost, card) for cost, card in pool}
        sure, open_ = tuple[int, ...](), tuple(by_position)
        if not links_first:
            dearest = pool[count - 1][0]
            sure = tuple(at for at in open_ if by_position[at][0] < dearest)
            open_ = tuple(at for at in open_ if by_position[at][0] == dearest)
        chosen = sure + best_set(self._wiring, open_, count - len(sure), sure)
        return score(self._wiring, chosen), [by_position[at] for at in chosen]


def _split(
    pools: Iterable[Iterable[Priced]], key: Callable[[CardState], Hashable], least: int
) -> list[list[Priced]]:
    parts: dict[tuple[int, Hashable], list[Priced]] = {}
    for number, pool in enumerate(pools):
        for each in pool:
            parts.setdefault((number, key(each[1])), []).append(each)
    return [part for part in parts.values() if len(part) >= least]
