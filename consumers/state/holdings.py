"""How much of which cards a booking is, in GPUs."""

from functools import lru_cache

from consumers.state._units import count_units, on_other_resources
from consumers.state.ledger import Charge
from consumers.state.use import kubelets_choice
from consumers.state.view import View
from pipeline.accounts import HeldGpu
from pipeline.request import ALL

_held = lru_cache(maxsize=4096)(HeldGpu)


def held_gpus(view: View, charge: Charge) -> tuple[HeldGpu, ...]:
    """Empty if a card, or the size of a device of NVIDIA's plugin, is unknown."""
    if charge.whole_cards:
        return _chosen_by_the_kubelet(view, charge)
    held = []
    for card in view.cards(charge.node):
        if (load := charge.loads.get(card.uuid)) and (card.usable_mib or load.cores >= ALL):
            share = max(load.memory_mib / max(card.usable_mib, 1), load.cores / ALL)
            held.append(_held(card.model, round(min(share, 1.0), 6), card.index))
    return tuple(held) if len(held) == len(charge.loads) else ()


def _chosen_by_the_kubelet(view: View, charge: Charge) -> tuple[HeldGpu, ...]:
    facts = view.facts(charge.node)
    if facts is None or charge.pod in on_other_resources(facts.gpus, facts.resources):
        return ()
    cards, share = facts.gpus.cards, float(charge.whole_cards)
    if facts.resources and (units := count_units(facts.gpus, facts.resources, ())):
        cards = tuple(card for card in cards if card.uuid in units.cards)
        share *= len(cards) / len(facts.resources.allocatable)
    elif len(chosen := kubelets_choice(charge, view.node(charge.node))) == charge.whole_cards:
        return tuple(_held(card.model, 1.0, card.index) for card in cards if card.uuid in chosen)
    models = {card.model for card in cards}
    return (_held(models.pop() if len(models) == 1 else "", round(share, 6)),) if cards else ()
