"""Which pods have taken memory that was promised to a neighbour, and what guards against that."""

from collections.abc import Iterator
from typing import NamedTuple

from consumers.state.ledger import Stage
from consumers.state.measured import Drift
from consumers.state.nodes import CardState, NodeState
from consumers.state.view import View
from pipeline.events import CardUsage
from pipeline.protection import CONTEXT_MIB, Protection


class Culprit(NamedTuple):
    card: CardState
    drift: Drift
    lacking_mib: int
    """Of what the card's other pods have booked."""


def readings(view: View, node: NodeState) -> dict[str, CardUsage]:
    """By UUID. A silent node has none."""
    reports = view.agents.reports.get(node.name)
    usage = reports.usage.of(reports.run) if reports and node.alive else None
    return {card.uuid: card for card in usage.cards} if usage else {}


def culprits(view: View, node: NodeState) -> Iterator[Culprit]:
    """On each card the pod that is furthest over, if a neighbour could not get its share."""
    for card in node.cards if node.mode == "share" else ():
        if card.drift and not card.card.mig and (culprit := _culprit(view, node, card)):
            yield culprit


def _culprit(view: View, node: NodeState, card: CardState) -> Culprit | None:
    """Only pods with a booking on the node count. One that is stopping counts as gone."""
    usage = readings(view, node).get(card.card.uuid)
    if usage is None or not usage.pods:
        return None
    staying = {
        charge.uid: charge.loads
        for charge in view.ledger.on(node.name)
        if charge.stage is Stage.BOOKED and charge.loads and charge.uid not in view.stopping
    }
    booked = {uid: own[usage.uuid].memory_mib for uid, own in staying.items() if usage.uuid in own}
    used = {pod.uid: pod.memory_mib for pod in usage.pods if pod.uid in staying}
    over = [drift for drift in card.drift if drift.pod_uid in staying]
    # What another system sold, or sold twice, was no promise of ours.
    foreign = all(uid in view.inheritance for uid in booked | used)
    if not over or foreign or sum(booked.values()) > card.usable_mib:
        return None
    # Memory that processes share may be listed for each of them.
    free = card.usable_mib - min(sum(used.values()), usage.memory_used_mib or card.usable_mib)
    owed = sum(max(0, mib - used.get(uid, 0)) for uid, mib in booked.items())
    lacking = owed - max(0, free)
    if lacking <= (CONTEXT_MIB if free >= CONTEXT_MIB else 0):
        return None
    return Culprit(card, max(over, key=lambda drift: drift.excess_mib), lacking)


def protection(view: View, node: NodeState) -> tuple[Protection | None, str | None]:
    """What keeps the node's pods to their shares, if known, and why nothing better does."""
    reports = view.agents.reports.get(node.name)
    gpus = reports.gpus.of(reports.run) if reports and node.alive else None
    if gpus is None or gpus.mode != "share" or not gpus.cards:
        return None, None
    plain = [card.uuid for card in gpus.cards if not card.mig]
    if not plain:
        return Protection.MIG, None
    if gpus.limits == Protection.DRIVER:
        return Protection.DRIVER, None
    if gpus.limits == Protection.MPS:
        return Protection.MPS, gpus.no_driver_limit
    if not view.settings.evict_overusers:
        return Protection.NONE, "the server does not evict overusers"
    measured = readings(view, node)
    if any(uuid in measured and measured[uuid].pods is None for uuid in plain):
        return Protection.NONE, "the agent cannot tell whose memory is whose"
    return Protection.EVICTION, gpus.no_driver_limit
