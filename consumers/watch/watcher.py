"""One reader of a watch, and what it has yet to be sent."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator

from consumers.explain.sight import EVERYTHING, Sight
from pipeline.slices import pause


class Watcher:
    def __init__(self, transport: asyncio.Transport, sight: Sight = EVERYTHING) -> None:
        self.sight = sight
        self.begun = False
        self.backlog_bytes = 0
        self.ended_at: float | None = None
        self.transport = transport
        self._present: Iterator[bytes] = iter(())
        self._backlog: deque[tuple[float, bytes]] = deque()
        self._writing_since: float | None = None
        self._farewell = b""
        self._news = asyncio.Event()

    def behind_s(self, now: float) -> float:
        """The age of the oldest line that its connection has not taken."""
        waiting_since = self._backlog[0][0] if self._backlog else now
        return now - min(waiting_since, self._writing_since or now)

    @property
    def blocked(self) -> bool:
        return self._writing_since is not None

    def begin(self, present: Iterator[bytes]) -> None:
        self.begun, self._present = True, present
        self._news.set()

    def put(self, piece: bytes, now: float) -> None:
        """Queue a piece without waiting. The hub ends a reader whose backlog grows too long."""
        if self.begun and self.ended_at is None:
            self._backlog.append((now, piece))
            self.backlog_bytes += len(piece)
            self._news.set()

    def end(self, farewell: bytes = b"") -> None:
        """Drop all that is unsent. The farewell is the last line."""
        if self.ended_at is None:
            self.ended_at, self._farewell = time.monotonic(), farewell
            self._present = iter(())
            self._backlog.clear()
            self.backlog_bytes = 0
            self._news.set()

    async def pieces(self) -> AsyncIterator[bytes]:
        while self.ended_at is None:
            if (piece := next(self._present, None)) is not None:
                await pause()  # A fast reader never makes a write wait.
            elif self._backlog:
                _, piece = self._backlog.popleft()
                self.backlog_bytes -= len(piece)
            else:
                self._news.clear()
                await self._news.wait()
                continue
            self._writing_since = time.monotonic()
            yield piece
            self._writing_since = None
        if self._farewell:
            yield self._farewell
