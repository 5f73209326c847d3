"""The API's last answers. They are read again only while a page asks for them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from pipeline.errors import GpubusError

T = TypeVar("T")
Ping = Callable[[], Awaitable[object]]
"""A question that costs the server nothing, so that its time is the network's."""

OFTEN_S = 2.0
_REST = 500
"""An answer is kept so many times as long as the server worked on it."""
_SLOWEST = 30
"""But for no more than so many of its usual periods."""
_FIRST_S, _PATIENCE_S = 5.0, 0.5
_KEPT = 32


class Reading(Generic[T]):
    """With neither a value nor an error, the first answer is still to come."""

    def __init__(self) -> None:
        self.value: T | None = None
        self.at = 0.0
        """When the value was read, in seconds since 1970."""
        self.error: str | None = None
        """Why the last try failed. The value is then an older one."""
        self.news = asyncio.Event()

    def put(self, value: T) -> None:
        self.value, self.at, self.error = value, time.time(), None
        self.news.set()

    def fail(self, error: Exception) -> None:
        self.error = str(error)
        self.news.set()

    async def wait(self) -> None:
        """A page waits a little for a read that is under way, and then shows what there is."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S if self.at or self.error else _FIRST_S):
                await self.news.wait()


class _Paced(Reading[T]):
    ended = due = 0.0
    busy = False

    async def read(self, read: Callable[[], Awaitable[T]], every_s: float, ping: Ping) -> None:
        """A first read is not held up by a ping, and so says nothing of the server's work."""
        began = pinged = time.monotonic()
        try:
            if self.ended:
                await ping()
                pinged = time.monotonic()
            self.put(await read())
        except GpubusError as error:
            self.fail(error)
        finally:
            now, least_s = time.monotonic(), OFTEN_S if self.error else every_s
            work_s = (now - pinged) - (pinged - began) if self.ended else 0
            self.due = now + min(max(least_s, _REST * work_s), _SLOWEST * every_s)
            self.ended, self.busy = now, False


class Readings:
    """All of a console's tabs share them."""

    def __init__(self, ping: Ping) -> None:
        self._ping = ping
        self._kept = LRUCache[Hashable, _Paced[Any]](_KEPT)
        self._reads: set[asyncio.Task[None]] = set()

    async def get(
        self, key: Hashable, read: Callable[[], Awaitable[T]], every_s: float = OFTEN_S
    ) -> Reading[T]:
        reading = self._kept.setdefault(key, _Paced())
        if not reading.busy and time.monotonic() >= reading.due and len(self._reads) < _KEPT:
            reading.busy = True
            reading.news.clear()
            self._reads.add(task := asyncio.create_task(reading.read(read, every_s, self._ping)))
            task.add_done_callback(self._reads.discard)
        await reading.wait()
        return reading

    def hurry(self) -> None:
        """Somebody who opens or reloads a page expects the present."""
        for reading in self._kept.values():
            reading.due = min(reading.due, reading.ended + OFTEN_S)

    def close(self) -> None:
        for task in self._reads:
            task.cancel()
