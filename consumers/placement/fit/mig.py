"""Chooses MIG instances: which card, which profile, and which start."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from consumers.placement.fit import containers
from consumers.placement.fit.card import RANK
from consumers.state.nodes import CardState
from consumers.state.refusals import Refusal
from pipeline.assignment import Share
from pipeline.mig import MigProfile, MigSlot, MigTable, compute_percent, open_starts, taken_slices
from pipeline.request import Ask, CardFilter


@lru_cache(maxsize=8192)
def prospects(table: MigTable, slots: frozenset[MigSlot]) -> float:
    """What a card can still become, from 1 when it is empty to 0 when it is full.

    Every position that is still open counts by its profile's compute, so a start is good if it
    keeps many profiles possible, and large ones above all.
    """

    def weight(taken: frozenset[MigSlot]) -> int:
        return sum(p.compute_slices * len(open_starts(table, taken, p)) for p in table if p.plain)

    return weight(slots) / max(1, weight(frozenset()))


def instance_cost(card: CardState, added: frozenset[MigSlot]) -> float:
    """In cards, as a policy counts: the slices taken, and the prospects lost with them."""
    table = card.card.mig_profiles
    slices = taken_slices(table, added).bit_count() / max(p.memory_slices for p in table)
    before = prospects(table, card.instances)
    return slices + before - prospects(table, card.instances | added) + before / 1000


def obstacle(card: CardState, ask: Ask, allowed: CardFilter) -> Refusal | None:
    """Why this card, which is in MIG mode, cannot give the container one instance."""
    facts = card.card
    profile = ask.profile_on(facts.mig_profiles, card.usable_mib)
    if not allowed.allows_model(facts.model):
        return Refusal.MODEL
    if not allowed.allows_uuid(facts.uuid):
        return Refusal.UUID
    if profile is None:
        if ask.profile:
            return Refusal.NO_PROFILE
        if ask.whole or ask.mig is False or not facts.mig_profiles:
            return Refusal.MIG
        return Refusal.TOO_SMALL
    if card.cordon is not None:
        return Refusal.CORDONED
    if facts.fault:
        return Refusal.UNHEALTHY
    if card.load.shares >= card.slots:
        return Refusal.SLOTS
    # Shares with no instance date from before MIG was switched on.
    if bool(card.load.shares) == bool(card.load.instances):
        if open_starts(facts.mig_profiles, card.instances, profile):
            return None
        if open_starts(facts.mig_profiles, card.load.instances, profile):
            return Refusal.UNBOOKED_USE
    return Refusal.MIG_ROOM


class _Pick(NamedTuple):
    ask: Ask
    card: CardState
    profile: MigProfile
    slot: MigSlot


def choose_instances(
    cards: Sequence[CardState], asks: Sequence[Ask], allowed: CardFilter, *, numa_bind: bool = False
) -> dict[str, tuple[Share, ...]] | Refusal:
    """Instances on these MIG cards for all of the containers, if any arrangement has them."""
    options: dict[Ask, list[tuple[CardState, MigProfile]]] = {}
    for ask in asks:
        obstacles = [obstacle(card, ask, allowed) for card in cards]
        if None not in obstacles:
            return max(filter(None, obstacles), key=RANK.__getitem__, default=Refusal.NO_PROFILE)
        options[ask] = [
            (card, profile)
            for card, refusal in zip(cards, obstacles, strict=True)
            if not refusal and (profile := ask.profile_on(card.card.mig_profiles, card.usable_mib))
        ]
    wanted = [ask for ask in asks for _ in range(ask.count)]
    wanted.sort(key=lambda ask: -options[ask][0][1].memory_slices)
    # A depth-first search, on a stack since a pod may want hundreds of instances.
    picks: list[_Pick] = []
    stack = [_picks(wanted[0], options[wanted[0]], (), numa_bind)]
    for _ in range(containers.MAX_STEPS):
        if pick := next(stack[-1], None):
            picks.append(pick)
            if len(picks) == len(wanted):
                return {a.container: tuple(_share(p) for p in picks if p.ask is a) for a in asks}
            ask = wanted[len(picks)]
            stack.append(_picks(ask, options[ask], tuple(picks), numa_bind))
        elif picks:
            del stack[-1], picks[-1]
        else:
            return Refusal.TOGETHER if len(asks) > 1 else Refusal.MIG_ROOM
    return Refusal.TOO_COMPLEX


def _picks(
    ask: Ask,
    options: Sequence[tuple[CardState, MigProfile]],
    earlier: Sequence[_Pick],
    numa_bind: bool,
) -> Iterator[_Pick]:
    """The ways to give the container one more instance, best first."""
    ranked, seen = [], set()
    for card, profile in options:
        here = [pick for pick in earlier if pick.card is card]
        if card.load.shares + len(here) >= card.slots:
            continue
        # Only a request for instances may have several of one card.
        if not ask.instances and any(pick.ask is ask for pick in here):
            continue
        if numa_bind and not all(_near(card, pick.card) for pick in earlier if pick.ask is ask):
            continue
        table, taken = card.card.mig_profiles, card.instances | {pick.slot for pick in here}
        # A container may take over the instance of one that it never runs beside.
        busy = {pick.slot for pick in here if pick.ask.span.meets(ask.span)}
        slots = [pick.slot for pick in here if pick.profile is profile and pick.slot not in busy]
        slots += [MigSlot(profile.name, start) for start in open_starts(table, taken, profile)]
        existing = {instance.slot for instance in card.card.mig_instances}
        for slot in slots:
            before = prospects(table, taken)
            rank = (before - prospects(table, taken | {slot}), before, slot not in existing)
            ranked.append((rank, _Pick(ask, card, profile, slot), taken, bool(here)))
    for _, pick, taken, touched in sorted(ranked, key=lambda entry: entry[0]):
        # Cards that are alike, and that the pod has not touched, lead to the same outcome.
        facts = pick.card.card
        sort = (facts.model, pick.card.load.shares, facts.numa if numa_bind else None)
        alike = facts.uuid if touched else sort
        if (alike, taken, pick.slot) not in seen:
            seen.add((alike, taken, pick.slot))
            yield pick


def _near(one: CardState, other: CardState) -> bool:
    return one is other or (one.card.numa is not None and one.card.numa == other.card.numa)


def _share(pick: _Pick) -> Share:
    card = pick.card
    return Share(
        card.card.uuid,
        card.card.index,
        min(pick.profile.memory_mib, card.usable_mib),
        compute_percent(card.card.mig_profiles, pick.profile),
        pick.slot,
    )
