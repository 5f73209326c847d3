"""The agent's answers to its holder."""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from agents.errors import HandoverError, ReadError
from agents.plugin.handover import Handover
from agents.plugin.offers import SLOT, Offer, is_retired
from agents.plugin.stand_in import stand_in_offer
from pipeline.manifests import GPUSHARE_MEMORY
from pipeline.request import GPU_RESOURCE
from pipeline.tasks import wait_at_most

log = logging.getLogger(__name__)

SOCKET_NAME = "gpubus.sock"
_NEWS_WITHIN_S = 2.0
_SILENCE_S = 5.0


@dataclass(eq=False)
class Desk:
    handover: Handover
    slots_per_card: int
    stands_in: bool = False
    """Whether the kubelet needs a plugin for gpushare's resource too."""
    _said: list[Offer] | None = field(default=None, init=False)
    _edition: str = field(default="", init=False)
    _watched_at: float = field(default=-math.inf, init=False)
    _withdrawn: asyncio.Event | None = field(default=None, init=False)

    @property
    def watched(self) -> bool:
        """Whether a holder has lately said that the kubelet is connected to it."""
        return time.monotonic() - self._watched_at < _SILENCE_S

    async def turns_out_watched(self) -> bool:
        """The holder may be just about to say so."""
        until = time.monotonic() + _NEWS_WITHIN_S
        while not self.watched and time.monotonic() < until:
            await asyncio.sleep(0.05)
        return self.watched

    def require(self) -> None:
        """Raises ReadError while a pod that was bound to this node would be rejected."""
        if not self.watched:
            raise ReadError(
                "the kubelet has not connected to the device plugin; check its log and the holder's"
            )

    async def withdraw(self) -> None:
        """Has the holder give the node up, as it would otherwise outlast the agent."""
        self._withdrawn = asyncio.Event()
        await wait_at_most(_SILENCE_S, self._withdrawn.wait())

    async def ask(self, method: str, arguments: dict[str, Any]) -> Any:
        methods: dict[str, Callable[..., Awaitable[Any]]] = {
            "offers": self._offers,
            "allocate": self._allocate,
            "pre_start": self._pre_start,
        }
        return await methods[method](**arguments)

    async def _offers(self, known: str | None, watched: bool) -> dict[str, Any] | None:
        """None if the holder has them already."""
        self._watched_at = time.monotonic() if watched else -math.inf
        if (offers := self._current()) != self._said:
            self._said, self._edition = offers, uuid.uuid4().hex
        if known != self._edition:
            return {"edition": self._edition, "offers": offers}
        if self._withdrawn:
            self._withdrawn.set()
        return None

    def _current(self) -> list[Offer]:
        if self._withdrawn:
            return []
        handover, cards = self.handover, self.handover.cards()
        count = len(cards) * self.slots_per_card
        # A kubelet that restarts fails a pod whose ids are no longer offered. Retired ids come on
        # top of the count, so that a full node has no need to give one out again.
        others = [i for i in handover.held_slots if is_retired(i) or int(i[1:]) >= count]
        offers = [Offer(GPU_RESOURCE, SOCKET_NAME, {SLOT: count}, others, handover.blank_ticket())]
        if self.stands_in:
            offers.append(stand_in_offer(cards, handover.settings.gpushare_unit))
        return offers

    async def _allocate(self, slots: int) -> str:
        with _logged():
            return bytes((await self.handover.allocate(slots)).SerializeToString()).hex()

    async def _pre_start(self, resource: str, ids: list[str]) -> None:
        with _logged():
            if resource == GPUSHARE_MEMORY:
                await self.handover.require_slot(ids)
            else:
                await self.handover.verify(ids)


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except (HandoverError, ReadError) as error:
        log.warning("refused a container: %s", error)
        raise
