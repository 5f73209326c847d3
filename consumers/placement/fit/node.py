"""Whether, and how, a request fits one node."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from consumers.placement.fit.card import RANK, need, no_room, shortfall, unsuitable
from consumers.placement.fit.containers import CardCost, arrange
from consumers.placement.fit.mig import choose_instances
from consumers.placement.fit.sets import Sets
from consumers.state.nodes import CardState, NodeState
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment, Share
from pipeline.request import Ask, CardFilter, GpuRequest

Containers = dict[str, tuple[Share, ...]]
_MAX_SPLITS = 256


def fit(
    node: NodeState, request: GpuRequest, cost: CardCost, *, by_links: bool = True
) -> Assignment | Refusal:
    """Without `by_links`, equal costs go by the order of the node's cards."""
    if node.refusal is not None:
        return node.refusal
    if node.mode == "observe":
        return _count_whole_cards(node, request)

    def search(numa_bind: bool) -> Containers | Refusal:
        linked = node.cards if by_links else ()
        sets = Sets(linked, links_first=request.topology_aware, numa_bind=numa_bind)
        if any(card.card.mig for card in node.cards):
            return _beside_mig(node, request, cost, sets)
        return _on_plain_cards(node.cards, request.asks, request.cards, cost, sets)

    found = search(request.numa_bind)
    if request.numa_bind and isinstance(found, Refusal) and found is not Refusal.TOO_COMPLEX:
        unbound = search(False)
        return unbound if isinstance(unbound, Refusal) else Refusal.NUMA
    return found if isinstance(found, Refusal) else Assignment(version=1, containers=found)


def _on_plain_cards(
    cards: Sequence[CardState], asks: Sequence[Ask], allowed: CardFilter, cost: CardCost, sets: Sets
) -> Containers | Refusal:
    options: dict[Ask, Sequence[CardState]] = {}
    for ask in asks:
        obstacles = _obstacles(cards, ask, allowed)
        if refusal := shortfall(obstacles, ask.count):
            return refusal
        options[ask] = [card for card, no in zip(cards, obstacles, strict=True) if not no]
    chosen = arrange(options, cost, sets)
    if isinstance(chosen, Refusal):
        return chosen
    return {ask.container: _shares(ask, chosen[ask]) for ask in asks}


def _beside_mig(
    node: NodeState, request: GpuRequest, cost: CardCost, sets: Sets
) -> Containers | Refusal:
    """Each container goes on plain cards or on MIG cards. Plain ones round nothing up."""
    plain = [card for card in node.cards if not card.card.mig]
    sliced = [card for card in node.cards if card.card.mig]

    def attempt(on_plain: Sequence[Ask], on_mig: Sequence[Ask]) -> Containers | Refusal:
        one = _on_plain_cards(plain, on_plain, request.cards, cost, sets) if on_plain else {}
        if isinstance(one, Refusal):
            return one
        if not on_mig:
            return one
        other = choose_instances(sliced, on_mig, request.cards, numa_bind=sets.numa_bind)
        return other if isinstance(other, Refusal) else one | other

    if not plain:
        return attempt([], request.asks)
    sides = []
    for ask in request.asks:
        alone = {False: attempt([ask], []), True: attempt([], [ask])}
        sides.append([side for side, result in alone.items() if not isinstance(result, Refusal)])
        if not sides[-1]:
            return max((r for r in alone.values() if isinstance(r, Refusal)), key=RANK.__getitem__)
    for tries, choice in enumerate(itertools.product(*sides)):
        if tries == _MAX_SPLITS:
            return Refusal.TOO_COMPLEX
        on_mig = list(itertools.compress(request.asks, choice))
        found = attempt([ask for ask in request.asks if ask not in on_mig], on_mig)
        if not isinstance(found, Refusal):
            return {ask.container: found[ask.container] for ask in request.asks}
        if found is Refusal.TOO_COMPLEX:
            return found
    return Refusal.TOGETHER


def _obstacles(cards: Sequence[CardState], ask: Ask, allowed: CardFilter) -> list[Refusal | None]:
    return [unsuitable(card, ask, allowed) or no_room(card, need(ask, card)) for card in cards]


def _shares(ask: Ask, cards: Sequence[CardState]) -> tuple[Share, ...]:
    return tuple(
        Share(card.card.uuid, card.card.index, ask.memory_on(card.usable_mib), ask.cores)
        for card in sorted(cards, key=lambda card: card.card.index)
    )


def _count_whole_cards(node: NodeState, request: GpuRequest) -> Assignment | Refusal:
    """The kubelet picks the cards here, so every card that it could pick has to do."""
    if not all(ask.whole and ask.counted for ask in request.asks):
        return Refusal.WHOLE_ONLY
    if node.units is not None:
        return _count_units(node, node.units, request)
    ask, count = request.asks[0], request.peak_count
    obstacles = [
        obstacle or (None if card.pickable else Refusal.NO_WHOLE_CARD)
        for card, obstacle in zip(
            node.cards, _obstacles(node.cards, ask, request.cards), strict=True
        )
    ]
    if refusal := shortfall(obstacles, count):
        return refusal
    if obstacles.count(None) - node.unplaced < count:
        return Refusal.NO_WHOLE_CARD
    for card in node.cards:
        # The kubelet knows nothing of unbooked use, or of shares from before a change of mode.
        shared = (card.load.shares or card.extra_mib) and not card.load.exclusive
        if card.pickable and (shared or unsuitable(card, ask, request.cards)):
            return Refusal.KUBELET_PICKS
    if _may_cross_numa_nodes(node, request):
        return Refusal.KUBELET_PICKS
    return _whole_cards(node, count)


def _whole_cards(node: NodeState, count: int) -> Assignment:
    largest = max(card.usable_mib for card in node.cards)
    return Assignment(version=1, containers={}, whole_cards=count, card_mib=largest)


def _may_cross_numa_nodes(node: NodeState, request: GpuRequest) -> bool:
    nodes = {card.card.numa for card in node.cards if card.pickable}
    return request.numa_bind and (None in nodes or len(nodes) > 1)


def _count_units(node: NodeState, free: int, request: GpuRequest) -> Assignment | Refusal:
    """The plugin has divided the cards, so whoever else uses them is no obstacle."""
    ask = request.asks[0]
    obstacles = [
        unsuitable(replace(card, card=replace(card.card, mig=False)), ask, request.cards)
        for card in node.cards
        if card.pickable
    ]
    if refusal := shortfall(obstacles, 1):
        return refusal
    if free < request.peak_count:
        return Refusal.NO_WHOLE_CARD
    if any(obstacles) or _may_cross_numa_nodes(node, request):
        return Refusal.KUBELET_PICKS
    return _whole_cards(node, request.peak_count)
