"""Stands in for gpushare's device plugin on a node that had it.

A kubelet that has known a plugin for `aliyun.com/gpu-mem` needs one from then on: without it, it
restarts no container that has the resource and admits no new one. These devices give nothing.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agents.plugin.service import BasePlugin
from agents.plugin.wire import wire
from pipeline.events import Card
from pipeline.gpushare import card_units
from pipeline.manifests import GPUSHARE_MEMORY, GpushareUnit


class GpushareStandIn(BasePlugin):
    resource = GPUSHARE_MEMORY
    socket_name = "gpubus-gpushare.sock"
    options = wire.Options()

    def __init__(
        self,
        cards: Callable[[], Sequence[Card]],
        unit: GpushareUnit,
        require_slot: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__()
        self._cards = cards
        self._unit = unit
        self._require_slot = require_slot

    def revision(self) -> tuple[tuple[str, int], ...]:
        return tuple((card.uuid, card_units(card, self._unit)) for card in self._cards())

    def devices(self) -> bytes:
        """gpushare's ids, since a kubelet that restarts looks for those that its pods hold."""
        ids = (f"{uuid}-_-{unit}" for uuid, units in self.revision() for unit in range(units))
        devices = [wire.Device(id=each, health="Healthy") for each in ids]
        message: bytes = wire.DeviceList(devices=devices).SerializeToString()
        return message

    async def answer(self, ids: Sequence[str]) -> Any:
        await self._require_slot()
        return wire.Answer()

    async def verify(self, ids: Sequence[str]) -> None:
        """The kubelet does not ask, and the card's own hand-over is verified."""
