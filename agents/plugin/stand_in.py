"""Stands in for gpushare's device plugin on a node that had it.

A kubelet that has known a plugin for `aliyun.com/gpu-mem` needs one from then on: without it, it
restarts no container that has the resource and admits no new one. These devices give nothing.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agents.plugin.service import DevicePlugin
from agents.plugin.wire import wire
from pipeline.events import Card
from pipeline.gpushare import card_units
from pipeline.manifests import GPUSHARE_MEMORY, GpushareUnit


def gpushare_stand_in(
    cards: Callable[[], Sequence[Card]],
    unit: GpushareUnit,
    require_slot: Callable[[], Awaitable[None]],
) -> DevicePlugin:
    """It verifies nothing, since the card's own hand-over is verified."""

    def counts() -> dict[str, int]:
        """gpushare's ids, since a kubelet that restarts looks for those that its pods hold."""
        return {f"{card.uuid}-_-": card_units(card, unit) for card in cards()}

    async def allocate(_: int) -> Any:
        await require_slot()
        return wire.Answer()

    return DevicePlugin(GPUSHARE_MEMORY, "gpubus-gpushare.sock", counts, allocate)
