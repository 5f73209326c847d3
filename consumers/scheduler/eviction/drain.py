"""Who has to leave the cards that are being drained, and what stops them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from consumers.placement.defrag.emptying import charges_on
from consumers.scheduler.eviction.victims import Victims
from consumers.state.ledger import Charge, Stage
from consumers.state.view import View

NO_CONTROLLER = "no controller would replace it elsewhere; give --force to evict it all the same"


class Leaving(NamedTuple):
    """One pod, or the members of one gang, on the cards."""

    charges: list[Charge]
    victims: list[str]
    """The UIDs to evict together. Empty if they are stopping, or blocked."""
    obstacle: str = ""

    def due(self, view: View) -> bool:
        """They may go, and the API server has not just refused one of them."""
        return bool(self.victims) and not any(map(view.stopping.immovable, self.victims))


def tenants_of(view: View, node: str, uuids: Collection[str]) -> list[Charge]:
    cards = view.node(node).cards
    charges = [charge for charge in view.ledger.on(node) if not charge.stage.tentative]
    chosen = [card for card in cards if card.card.uuid in uuids]
    return charges if len(chosen) == len(cards) else list(charges_on(chosen, charges))


def leaving(view: View, charges: Sequence[Charge], *, force: bool) -> Iterator[Leaving]:
    """The budgets count all of them together."""
    groups: dict[str, list[Charge]] = {}
    for charge in sorted(charges, key=lambda charge: charge.pod):
        if view.pods[charge.uid].terminating:
            yield Leaving([charge], [])
        elif charge.stage is not Stage.BOOKED:
            yield Leaving([charge], [], "it is being bound")
        else:
            groups.setdefault(view.gangs.name_of(charge.uid) or charge.uid, []).append(charge)
    rules, spent = Victims(view), list[str]()
    for group in groups.values():
        victims = rules.whole(charge.uid for charge in group)
        pods = [view.pods.get(uid) or view.heads[uid] for uid in victims]
        if rules.static(victims):
            yield Leaving(group, [], "it is a static pod; remove its file from the node")
        elif not force and not all(pod.controller for pod in pods):
            yield Leaving(group, [], NO_CONTROLLER)
        elif budgets := " and ".join(rules.budgets_against([*spent, *victims])):
            whom = f"all {len(pods)} pods of its gang" if len(pods) > 1 else "it"
            yield Leaving(group, [], f"the disruption budget {budgets} does not let {whom} go now")
        else:
            spent += victims
            yield Leaving(group, victims)
