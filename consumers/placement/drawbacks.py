"""What makes a fit worse for the pod itself, under any policy. Costs are in GPUs."""

import numpy as np

from consumers.placement.fit.card import FITS
from consumers.placement.index import Flags, Floats, Kinds, Nodes
from consumers.placement.index.verdicts import needs, unsuitable, with_room
from consumers.placement.wiring import Wiring, least_link_loss, link_loss, wiring_of
from consumers.state.nodes import CardState, NodeState
from pipeline.assignment import Assignment, Share
from pipeline.request import ALL, Ask, GpuRequest

_LAST_RESORT = 1000.0
"""Above any policy's cost."""
_OVERSIZED = 2
"""Profiles double in size, so the nearest is no more than this many times what was asked for."""


def beyond_arrays(nodes: Nodes, wired: Flags, request: GpuRequest) -> Flags:
    """Where only `fit` can tell what the pod would take. On `wired` nodes pairs differ."""
    found = np.full(len(wired), request.numa_bind)
    several = any(ask.whole and ask.count > 1 for ask in request.asks)
    if request.topology_aware or (several and len(request.asks) > 1):
        found |= wired
    if several:
        kinds = nodes.cards.kind
        found |= ((kinds > 0) & (kinds != kinds[0])).any(axis=0)
    found &= nodes.observed == 0
    return found


def link_losses(nodes: Nodes, wirings: list[Wiring], kinds: Kinds, request: GpuRequest) -> Floats:
    """`drawbacks` for many nodes at once, which holds for those that are not `beyond_arrays`."""
    ask, cards = request.asks[0], nodes.cards
    if not _minds_links(ask, request):
        return np.zeros(len(wirings))
    ranks = with_room(unsuitable(cards, kinds, ask, request.cards), cards, needs(ask, cards))
    bits = np.uint64(1) << np.arange(len(ranks), dtype=np.uint64)
    free = (bits @ ((ranks == FITS) & (nodes.observed == 0))).tolist()
    return np.array([least_link_loss(*each, ask.count) for each in zip(wirings, free, strict=True)])


def drawbacks(node: NodeState, request: GpuRequest, assignment: Assignment) -> float:
    """Poor links, whole cards of several models, and a MIG instance that is far too large."""
    positions = {each.card.uuid: at for at, each in enumerate(node.cards)}
    total = 0.0
    for ask in request.asks:
        shares = assignment.containers.get(ask.container, ())
        chosen = [positions[share.uuid] for share in shares]
        cards = [node.cards[at] for at in chosen]
        if any(card.card.mig for card in cards):
            pairs = zip(shares, cards, strict=True)
            total += _LAST_RESORT * any(_oversized(ask, *pair) for pair in pairs)
        elif shares and _minds_links(ask, request):
            total += link_loss(wiring_of(node.cards), chosen)
            total += _LAST_RESORT * (ask.whole and len({card.card.model for card in cards}) > 1)
    return total


def _minds_links(ask: Ask, request: GpuRequest) -> bool:
    return ask.count > 1 and (ask.whole or request.topology_aware)


def _oversized(ask: Ask, share: Share, card: CardState) -> bool:
    needed = max(ask.memory_on(card.usable_mib), card.usable_mib * ask.cores // ALL)
    return not ask.instances and share.memory_mib > _OVERSIZED * needed
