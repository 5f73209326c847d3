"""Keeps a pod off the cards that are going to be drained before it ends."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from consumers.state.nodes import NodeState
from consumers.state.pods import GpuPod
from pipeline.teams import Keep


class Stay(NamedTuple):
    """All that a planned drain asks of a pod."""

    seconds: float
    """At most, by what it declares."""
    evictable: bool
    """It may take such cards if nothing else has room, since a controller would start it again."""


def stay_of(pod: GpuPod) -> Stay:
    seconds = pod.deadline_s + pod.grace_s if pod.deadline_s else math.inf
    spared = pod.no_retry or pod.payer.keep is Keep.YES
    return Stay(seconds, bool(pod.controller) and not spared)


def outlasted(pod: GpuPod, drains_at: Mapping[str, float], now_s: float) -> set[str]:
    """The UUIDs of the cards whose drain would find it running."""
    ends_s = now_s + stay_of(pod).seconds
    return {uuid for uuid, at_s in drains_at.items() if at_s <= ends_s}


def without(node: NodeState, uuids: set[str]) -> NodeState:
    cards = (replace(card, cordon="") if card.card.uuid in uuids else card for card in node.cards)
    return replace(node, cards=tuple(cards))
