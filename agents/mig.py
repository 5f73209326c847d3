"""Gives booked MIG slots their devices, off the event loop and within a deadline."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from agents.blocking import BlockingCalls
from agents.errors import HandoverError, ReadError
from agents.mig_card import MigCard
from agents.mig_plan import InUseError
from pipeline.assignment import Load, Share
from pipeline.events import Card
from pipeline.mig import MigSlot

T = TypeVar("T")
Booked = Mapping[str, Load]
"""What live pods hold, by card UUID."""

TIMEOUT_S = 15.0
"""For one card. The kubelet admits no other pod meanwhile, and gives PreStart 30 s."""
LINGER_S = 2.0
"""How long a process may outlast its pod."""
_PAUSE_S = 0.1


class Partitioner:
    """`library` is the `pynvml` module, or a simulated driver; a reader has initialised it."""

    def __init__(self, library: Any) -> None:
        self._nvml = library
        self._cards: dict[str, MigCard] = {}
        self._threads = defaultdict[str, BlockingCalls](lambda: BlockingCalls("NVML", TIMEOUT_S))
        self.on_change: Callable[[], None] = lambda: None
        """Called on the event loop when a layout may have changed."""

    def described(self, card: Card) -> Card:
        """The card with its table and instances, if MIG is on. Blocks."""
        if not card.mig:
            return card
        profiles, instances = self._card(card.uuid).layout()
        return replace(card, mig_profiles=profiles, mig_instances=instances)

    async def provide(self, shares: Collection[Share], booked: Booked) -> list[str]:
        """The UUID of each share's device: its MIG instance, made if need be, or else its card."""
        devices: dict[tuple[str, MigSlot | None], str] = {}
        for uuid, wanted in _slots_by_card(shares).items():
            try:
                made = await self._provide(uuid, wanted, booked.get(uuid, Load()).instances)
            finally:
                self.on_change()
            devices |= {(uuid, slot): device for slot, device in made.items()}
        return [devices[share.uuid, share.mig] if share.mig else share.uuid for share in shares]

    async def intact(self, given: Mapping[Share, str]) -> bool:
        """Whether each share's instance still exists, as the device that it was."""
        for uuid in _slots_by_card(given):
            present = await self._run(uuid, MigCard.devices)
            if not _on_card(given, uuid).items() <= present.items():
                return False
        return True

    async def restore(
        self, needed: Collection[Share], given: Mapping[Share, str], booked: Booked
    ) -> None:
        """Recreate what is `given` on the cards of `needed`, and raise unless those are back."""
        for uuid, slots in _slots_by_card(needed).items():
            held = booked.get(uuid, Load()).instances
            try:
                failures = await self._run(uuid, MigCard.restore, _on_card(given, uuid), held)
            finally:
                self.on_change()
            for slot in slots:
                if slot in failures:
                    raise failures[slot]

    async def _provide(
        self, uuid: str, wanted: Collection[MigSlot], booked: Collection[MigSlot]
    ) -> dict[MigSlot, str]:
        clock = asyncio.get_running_loop().time
        patient_until = clock() + LINGER_S
        while True:
            try:
                return await self._run(uuid, MigCard.provide, wanted, booked)
            except InUseError:
                if clock() >= patient_until:
                    raise
            await asyncio.sleep(_PAUSE_S)

    async def _run(self, uuid: str, method: Callable[..., T], *arguments: object) -> T:
        card, abandoned = self._card(uuid), threading.Event()
        try:
            return await self._threads[uuid].run(lambda: method(card, *arguments, abandoned))
        except ReadError as error:
            raise HandoverError(f"cannot partition {uuid}: {error}") from error
        finally:
            abandoned.set()
            self._threads[uuid].close()  # Changes are rare, so no thread waits for the next.

    def _card(self, uuid: str) -> MigCard:
        # `setdefault` is atomic, and the reader's thread comes here too.
        return self._cards.get(uuid) or self._cards.setdefault(uuid, MigCard(self._nvml, uuid))


def _slots_by_card(shares: Iterable[Share]) -> dict[str, list[MigSlot]]:
    slots = defaultdict(list)
    for share in shares:
        if share.mig:
            slots[share.uuid].append(share.mig)
    return slots


def _on_card(given: Mapping[Share, str], uuid: str) -> dict[MigSlot, str]:
    return {s.mig: device for s, device in given.items() if s.mig and s.uuid == uuid}
