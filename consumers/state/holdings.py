"""How much of which cards a booking is, in GPUs.

A share counts by its part of the card's memory, and a pod that has the card to itself counts as
one. Compute cannot count as well: a pod that books none may take all the memory that is left, so
the bills of one card would add up to more than the card.
"""

from collections.abc import Sequence
from functools import lru_cache

from consumers.state.ledger import Charge
from consumers.state.spending import part_of_card
from consumers.state.units import count_units, on_other_resources
from consumers.state.use import kubelets_choice
from consumers.state.view import View
from pipeline.accounts import HeldGpu
from pipeline.events import Card
from pipeline.quotas import CARD
from pipeline.request import GpuRequest

_MILLION = 10**6


@lru_cache(maxsize=4096)
def _held(model: str, share: float, counts: float, index: int | None = None) -> HeldGpu:
    return HeldGpu(model, share, index, counts if abs(counts - share) * CARD >= 1 else None)


def held_gpus(view: View, charge: Charge, request: GpuRequest | None = None) -> tuple[HeldGpu, ...]:
    """Empty if a card, or the size of a device of NVIDIA's plugin, is unknown.

    `request` is for a pod that the view no longer has.
    """
    if charge.whole_cards:
        pod = view.pods.get(charge.uid)
        return _chosen_by_the_kubelet(view, charge, pod.request if pod else request)
    held = []
    for card in view.cards(charge.node):
        if (load := charge.loads.get(card.uuid)) and (card.usable_mib or load.exclusive):
            sold_mib = view.inheritance.sold_mib(charge, view.ledger.on(charge.node), card.uuid)
            size_mib = max(card.usable_mib, sold_mib, load.memory_mib)
            share = 1.0 if load.exclusive else _part(load.memory_mib, size_mib)
            counts = part_of_card(load, card.usable_mib) / CARD
            held.append(_held(card.model, share, counts, card.index))
    return tuple(held) if len(held) == len(charge.loads) else ()


def _part(part: int, whole: int) -> float:
    """Rounded down, so that the parts of a card never add up to more than one."""
    return part * _MILLION // whole / _MILLION


def _chosen_by_the_kubelet(
    view: View, charge: Charge, request: GpuRequest | None
) -> tuple[HeldGpu, ...]:
    if (facts := view.facts(charge.node)) is None:
        return ()
    cards, share = facts.gpus.cards, float(charge.whole_cards)
    if request and any(ask.profile for ask in request.asks):
        return _named_instances(cards, request)
    if charge.pod in on_other_resources(facts.gpus, facts.resources):
        return ()
    if facts.resources and (units := count_units(facts.gpus, facts.resources, ())):
        cards = tuple(card for card in cards if card.uuid in units.cards)
        share = _part(charge.whole_cards * len(cards), len(facts.resources.allocatable))
    elif len(chosen := kubelets_choice(charge, view.node(charge.node))) == charge.whole_cards:
        return tuple(
            _held(card.model, 1.0, 1.0, card.index) for card in cards if card.uuid in chosen
        )
    models = {card.model for card in cards}
    model = models.pop() if len(models) == 1 else ""
    return (_held(model, share, float(charge.whole_cards)),) if cards else ()


def _named_instances(cards: Sequence[Card], request: GpuRequest) -> tuple[HeldGpu, ...]:
    """MIG instances of NVIDIA's plugin, if their profile is the same on each card that has it."""
    stages: dict[int, list[HeldGpu]] = {}
    for ask in request.asks:
        sizes = {
            (card.model, min(1.0, _part(profile.memory_mib, card.usable_mib)))
            for card in cards
            if card.usable_mib and (profile := ask.profile_on(card.mig_profiles, card.usable_mib))
        }
        if not ask.profile or len(sizes) != 1:
            return ()
        model, share = sizes.pop()
        for stage in ask.span.stages:
            gpu = _held(model, round(share * ask.count, 6), float(ask.count))
            stages.setdefault(stage, []).append(gpu)
    return tuple(max(stages.values(), key=lambda held: sum(gpu.share for gpu in held)))
