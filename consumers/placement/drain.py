"""Who has to leave the cards that are being drained, and what stops them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from consumers.placement.defrag.emptying import charges_on
from consumers.placement.preemption.victims import Budget, over_budget
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from consumers.state.view import View


class Leaving(NamedTuple):
    """One pod, or the members of one gang, on the cards."""

    charges: list[Charge]
    victims: list[str]
    """The UIDs to evict together. Empty if they are stopping, or blocked."""
    obstacle: str = ""


def tenants_of(view: View, node: str, uuids: Collection[str]) -> list[Charge]:
    cards = view.node(node).cards
    charges = [charge for charge in view.ledger.on(node) if not charge.stage.tentative]
    chosen = [card for card in cards if card.card.uuid in uuids]
    return charges if len(chosen) == len(cards) else list(charges_on(chosen, charges))


def leaving(
    view: View, charges: Sequence[Charge], budgets: Sequence[Budget], *, force: bool
) -> Iterator[Leaving]:
    """The budgets count all of them together."""
    groups: dict[str, list[Charge]] = {}
    for charge in sorted(charges, key=lambda charge: charge.pod):
        if view.pods[charge.uid].terminating:
            yield Leaving([charge], [])
        elif charge.stage is not Stage.BOOKED:
            yield Leaving([charge], [], "it is being bound")
        else:
            groups.setdefault(view.gangs.name_of(charge.uid) or charge.uid, []).append(charge)
    spent: list[GpuPod] = []
    for group in groups.values():
        victims = _with_gang(view, [charge.uid for charge in group])
        pods = [view.pods.get(uid) or view.heads[uid] for uid in victims]
        if obstacle := _obstacle(pods, spent, budgets, force=force):
            yield Leaving(group, [], obstacle)
        else:
            spent += pods
            yield Leaving(group, victims)


def _with_gang(view: View, uids: list[str]) -> list[str]:
    """These come last, so that a gang whose eviction was cut short is still found on the cards."""
    if (name := view.gangs.name_of(uids[0])) is None:
        return uids
    if not view.gangs.too_small(name, uids):
        return uids
    return [*(uid for uid in view.gangs.get(name).bound if uid not in uids), *uids]


def _obstacle(
    pods: Sequence[GpuPod], spent: Sequence[GpuPod], budgets: Sequence[Budget], *, force: bool
) -> str:
    if any(pod.static for pod in pods):
        return "it is a static pod; remove its file from the node"
    if not force and not all(pod.controller for pod in pods):
        return "no controller would replace it elsewhere; give --force to evict it all the same"
    if not over_budget([*spent, *pods], budgets):
        return ""
    covering = [b for b in budgets if any(map(b.covers, pods))]
    whom = f"all {len(pods)} pods of its gang" if len(pods) > 1 else "it"
    names = " and ".join(f"{budget.namespace}/{budget.name}" for budget in covering)
    return f"the disruption budget {names} does not let {whom} go now"
