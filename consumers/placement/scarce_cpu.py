"""The nodes whose cards need all of their CPU, which pods without GPUs had better leave alone."""

from collections.abc import Generator
from typing import NamedTuple

from consumers.state.view import View
from pipeline.request import ALL
from pipeline.routing import CPU_TAINT

_MARGIN = 1.25
"""A node is short unless it has a quarter more CPU for each card than the mean GPU pod asks."""
_HYSTERESIS = 1.05
_PRIOR_PART = 0.02
"""Until this part of the cards is booked, the nodes' own mean counts for more than the pods'."""


class Scarcity(NamedTuple):
    short: set[str]
    starved: list[str]
    """Those of them on which pods without GPUs have left too little CPU for the free cards."""


class _Tally(NamedTuple):
    cards: int
    cpu_milli: int
    booked: float
    gpu_pods_cpu: int
    free_cpu: int


def is_tainted(view: View, name: str) -> bool:
    kube = view.kube_node(name)
    return bool(kube and kube.traits and CPU_TAINT in kube.traits.spec.taints)


def scarcity(view: View) -> Generator[None, None, Scarcity]:
    """It rests on the pods that run now, so a new leader finds the same. It pauses often."""
    nodes: dict[str, _Tally] = {}
    for name in view.names():
        node = view.node(name)
        if node.cards and node.host_total.cpu_milli:
            booked = sum(
                min(1, max(card.load.memory_mib / (card.usable_mib or 1), card.load.cores / ALL))
                for card in node.cards
            )
            asked = sum(charge.host.cpu_milli for charge in view.ledger.on(name))
            total, free = node.host_total.cpu_milli, node.host_free.cpu_milli
            nodes[name] = _Tally(len(node.cards), total, booked, asked, free)
        yield
    if not nodes:
        return Scarcity(set(), [])
    cards, cpu, booked, asked, _ = map(sum, zip(*nodes.values(), strict=True))
    enough = (_MARGIN * asked + _PRIOR_PART * cpu) / (booked + _PRIOR_PART * cards)
    short = {
        name
        for name, each in nodes.items()
        if round(enough * (_HYSTERESIS if is_tainted(view, name) else 1) * each.cards)
        > each.cpu_milli
    }
    a_card = asked / booked if booked else 0

    def lost(each: _Tally) -> float:
        """The free cards that would have CPU, but for the pods without GPUs."""
        usable = min(each.cards - each.booked, (each.cpu_milli - each.gpu_pods_cpu) / a_card)
        return usable - each.free_cpu / a_card

    return Scarcity(short, sorted(name for name in short if a_card and lost(nodes[name]) >= 1))
