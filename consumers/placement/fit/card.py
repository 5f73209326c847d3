"""Whether one container can use one card."""

from collections.abc import Sequence

from consumers.state.nodes import CardState
from consumers.state.refusals import Refusal
from pipeline.assignment import Load
from pipeline.request import ALL, Ask, CardFilter

RANK = {refusal: rank for rank, refusal in enumerate(Refusal)}
"""The higher, the nearer to a fit. Of a card's several obstacles the lowest is reported."""
FITS = len(RANK)


def need(ask: Ask, card: CardState) -> Load:
    return Load(ask.memory_on(card.usable_mib), ask.cores, 1, ask.cores == ALL)


def unsuitable(card: CardState, ask: Ask, allowed: CardFilter) -> Refusal | None:
    """Why the card would not do even if it were empty."""
    if not allowed.allows_model(card.card.model):
        return Refusal.MODEL
    if not allowed.allows_uuid(card.card.uuid):
        return Refusal.UUID
    if ask.instances:
        return Refusal.NO_PROFILE
    if card.card.mig:
        return Refusal.MIG
    if not card.usable_mib and not ask.whole:
        return Refusal.SIZE_UNKNOWN
    if ask.memory_on(card.usable_mib) > card.usable_mib:
        return Refusal.TOO_SMALL
    if card.cordon is not None:
        return Refusal.CORDONED
    return Refusal.UNHEALTHY if card.card.fault else None


def no_room(card: CardState, added: Load) -> Refusal | None:
    """Why the card cannot take this load on top of what it has."""
    total = card.load + added
    if added.exclusive and total.shares > 1:
        return Refusal.NO_WHOLE_CARD
    if added.memory_mib > card.free_mib:
        return Refusal.MEMORY if total.memory_mib > card.usable_mib else Refusal.UNBOOKED_USE
    if card.load.exclusive:
        return Refusal.EXCLUSIVE
    if total.cores > ALL:
        return Refusal.COMPUTE
    return Refusal.SLOTS if total.shares > card.slots else None


def gap(card: CardState, added: Load) -> int:
    """The percentage of the card that would be left: of memory or compute, whichever is less.

    Only an empty card has 100.
    """
    load = card.load
    shares = load.shares + added.shares
    if load.exclusive or shares >= card.slots or card.card.mig or not card.in_service:
        return 0
    size = card.usable_mib
    memory = (card.free_mib - added.memory_mib) * ALL // size if size else ALL
    return max(0, min(memory, ALL - load.cores - added.cores, ALL - (shares > 0)))


def shortfall(obstacles: Sequence[Refusal | None], count: int) -> Refusal | None:
    """Given each card's obstacle, the one to report if fewer than `count` have none.

    It is the worst obstacle among the `count` cards that come nearest to a fit.
    """
    missing = count - obstacles.count(None)
    if missing <= 0:
        return None
    if count > len(obstacles):
        return Refusal.TOO_FEW
    return sorted(filter(None, obstacles), key=RANK.__getitem__)[-missing]
