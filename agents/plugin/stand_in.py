"""Stands in for gpushare's device plugin on a node that had it.

A kubelet that has known a plugin for `aliyun.com/gpu-mem` needs one from then on: without it, it
restarts no container that has the resource and admits no new one. These devices give nothing.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from agents.plugin.checkpoint import Entry, read_checkpoint
from agents.plugin.offers import Offer
from agents.plugin.wire import wire
from pipeline.events import Card
from pipeline.gpushare import card_units
from pipeline.manifests import GPUSHARE_MEMORY, GpushareUnit

_MARK = "GPUBUS_STAND_IN"
"""Tells our answers from those of gpushare's plugin, which did give a card."""


def stand_in_offer(cards: Sequence[Card], unit: GpushareUnit) -> Offer:
    """It has gpushare's ids, since a kubelet that restarts looks for those that its pods hold."""
    counts = {f"{card.uuid}-_-": card_units(card, unit) for card in cards}
    answer = wire.Answer(envs=[{"key": _MARK, "value": "1"}]).SerializeToString().hex()
    return Offer(GPUSHARE_MEMORY, "gpubus-gpushare.sock", counts, [], answer)


def without_slot(folder: Path, ids: Collection[str]) -> list[Entry]:
    """The containers that have these units, and no slot through which to get a card. Blocks."""
    slots, units = {entry.key for entry in read_checkpoint(folder)}, frozenset(ids)
    return [
        entry
        for entry in read_checkpoint(folder, GPUSHARE_MEMORY)
        if entry.device_ids == units and _MARK in entry.env and entry.key not in slots
    ]
