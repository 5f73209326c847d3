"""Watches the cards' memory between samples, and holds a container back while its room is taken."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agents.admission import Bookings
from agents.blocking import BlockingCalls
from agents.errors import HandoverError, ReadError
from agents.nvml_calls import memory_info, mib_up, reading
from agents.processes import Proc
from agents.usage import Meter
from pipeline.assignment import Share
from pipeline.events import Card
from pipeline.protection import CONTEXT_MIB

LOOK_S = 0.25
ROOM_WITHIN_S = 10.0
"""The kubelet then shows the cause, and asks again."""
_REPORT_AT = (0, 1, 5)
"""In looks since a danger was seen. The server needs two samples, and two may arrive as one."""
_GROWTH_MIB = 32
_NVML_TIMEOUT_S = 5.0


class Lookout:
    def __init__(
        self,
        nvml: Any,
        proc: Proc,
        cards: Callable[[], Sequence[Card]],
        bookings: Callable[[], Awaitable[Bookings]],
        report: Callable[[], None],
    ) -> None:
        """`report` has a usage sample sent at once."""
        self._nvml = nvml
        self._meter = Meter(nvml, proc)
        self._cards = cards
        self._bookings = bookings
        self._report = report
        self._calls = BlockingCalls("NVML", _NVML_TIMEOUT_S)
        self._used: dict[str, int] = {}
        """Of each card, the least since its pods were last looked at."""

    async def run(self) -> None:
        looks_ago = max(_REPORT_AT)
        with contextlib.closing(self._calls):
            while True:
                await asyncio.sleep(LOOK_S)
                looks_ago = 0 if await self.sees_danger() else looks_ago + 1
                if looks_ago in _REPORT_AT:
                    self._report()

    async def sees_danger(self) -> bool:
        """Whether a card's use has grown since the last look, and a pod may have another's memory.

        Bookings of ended pods count too, so this errs towards a report. The server judges.
        """
        with contextlib.suppress(ReadError):  # The agent's reports tell of that.
            usable = {c.uuid: c.usable_mib for c in self._cards() if not (c.mig or c.fault)}
            grown = []
            for uuid, used in (await self._used_mib(list(usable))).items():
                if used >= (least := self._used.get(uuid, 0)) + _GROWTH_MIB:
                    grown.append(uuid)
                self._used[uuid] = used if uuid in grown else min(used, least)
            bookings = await self._bookings() if grown else {}
            for uuid in grown:
                booked = {uid: own.get(uuid, 0) for uid, own in bookings.items()}
                by_pod = await self._by_pod(uuid)
                excess = sum(max(0, mib - booked.get(uid, 0)) for uid, mib in by_pod.items())
                if excess > max(0, usable[uuid] - sum(booked.values())):
                    return True
        return False

    async def await_room(self, pod_uid: str, shares: Sequence[Share]) -> None:
        """Returns once no other pod has this pod's memory, or if that cannot be known."""
        deadline = time.monotonic() + ROOM_WITHIN_S
        with contextlib.suppress(ReadError):
            while taken := await self._taken(pod_uid, shares):
                if time.monotonic() >= deadline:
                    raise HandoverError(
                        f"{taken}; the container starts once they have freed it or are evicted, "
                        "and `gpubus top node -d` names them"
                    )
                self._report()
                await asyncio.sleep(2 * LOOK_S)

    async def _taken(self, pod_uid: str, shares: Sequence[Share]) -> str | None:
        """Only pods that were given a card count, as nothing would make others leave."""
        usable = {card.uuid: card.usable_mib for card in self._cards()}
        plain = {share.uuid: share for share in shares if not share.mig and share.uuid in usable}
        for uuid, used in (await self._used_mib(list(plain))).items():
            share = plain[uuid]
            if share.memory_mib + used - usable[uuid] > CONTEXT_MIB:
                bookings, by_pod = await self._bookings(), await self._by_pod(uuid)
                others = sum(by_pod.get(uid, 0) for uid in bookings if uid != pod_uid)
                if (lacking := share.memory_mib + others - usable[uuid]) > CONTEXT_MIB:
                    return f"other pods use {lacking} MiB of its share of GPU {share.index}"
        return None

    async def _used_mib(self, uuids: Sequence[str]) -> dict[str, int]:
        def read() -> dict[str, int]:
            found = {uuid: reading(self._memory, uuid) for uuid in uuids}
            return {uuid: mib_up(memory.used) for uuid, memory in found.items() if memory}

        return await self._calls.run(read)

    def _memory(self, uuid: str) -> Any:
        return memory_info(self._nvml, self._nvml.nvmlDeviceGetHandleByUUID(uuid))

    async def _by_pod(self, uuid: str) -> dict[str, int]:
        def read() -> dict[str, int]:
            handle = reading(self._nvml.nvmlDeviceGetHandleByUUID, uuid)
            pods = None if handle is None else self._meter.measure(uuid, handle).pods
            return {pod.uid: pod.memory_mib for pod in pods or ()}

        return await self._calls.run(read)
