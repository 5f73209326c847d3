"""One watched list. Each change is encoded once, and all its watchers share those bytes."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from consumers.state.view import View
from consumers.watch.table import Change, SourceOf, Table
from consumers.watch.watcher import Watcher
from pipeline.events import encode
from pipeline.slices import run_sliced, sliced, sliced_in_order

Kind = Literal["ADDED", "MODIFIED", "DELETED"]
_PIECE_BYTES = 2**18


class WatchFormat:
    """How the lines of a watch are written. This one is gpubus's own."""

    def body(self, item: Any) -> bytes:
        return encode(item)

    def deleted_body(self, item: Any) -> bytes:
        """The body of the line that reports a deleted object."""
        return encode(item)

    def line(self, kind: Kind, body: bytes) -> bytes:
        return b'{"type":"%b","object":%b}\n' % (kind.encode(), body)

    def bookmark(self, items: int) -> bytes:
        return encode({"type": "BOOKMARK", "object": {"items": items}}) + b"\n"

    def farewell(self, reason: str, message: str) -> bytes:
        return encode({"type": "ERROR", "object": {"reason": reason, "message": message}}) + b"\n"


class Stream:
    """A list and its watchers. It follows the view only while it has any."""

    def __init__(self, view: View, source: SourceOf[Any], wire_format: WatchFormat) -> None:
        self.wire_format = wire_format
        self.watchers: set[Watcher] = set()
        self._view = view
        self._source = source
        self._following = contextlib.ExitStack()
        self._table: Table[Any] | None = None
        self._bodies: dict[str, bytes] = {}
        self._bookmarked_at = 0.0

    async def publish(self, keep_alive_s: float) -> None:
        """Send what has changed, and the present state to those who are new."""
        if not self.watchers:
            items = self._table.items if self._table else {}
            self.close()
            await run_sliced(items.popitem() for _ in range(len(items)))  # Free them in slices.
            return
        if self._table is None:
            changes = self._following.enter_context(self._view.followed())
            self._table = Table(self._source(self._view), changes)
        # A watcher that joins during the catch-up waits for the next, so it gets no stale state.
        newcomers = [watcher for watcher in self.watchers if not watcher.begun]
        async for piece in sliced(_pieces(self._news(await self._table.catch_up(), keep_alive_s))):
            now = time.monotonic()
            for watcher in self.watchers:
                watcher.put(piece, now)
        if newcomers and self._table.whole:
            bodies = [self._bodies[key] async for key in sliced_in_order(self._bodies)]
            for watcher in newcomers:
                watcher.begin(_pieces(self._present(bodies)))

    def close(self) -> None:
        self._following.close()
        self._table = None
        self._bodies.clear()

    def _news(self, changes: list[Change[Any]], keep_alive_s: float) -> Iterator[bytes]:
        yield from map(self._fold, changes)
        if (now := time.monotonic()) - self._bookmarked_at >= keep_alive_s:
            self._bookmarked_at = now
            yield self.wire_format.bookmark(len(self._bodies))

    def _fold(self, change: Change[Any]) -> bytes:
        if change.new is None:
            del self._bodies[change.key]
            return self.wire_format.line("DELETED", self.wire_format.deleted_body(change.old))
        body = self._bodies[change.key] = self.wire_format.body(change.new)
        return self.wire_format.line("ADDED" if change.old is None else "MODIFIED", body)

    def _present(self, bodies: list[bytes]) -> Iterator[bytes]:
        for body in bodies:
            yield self.wire_format.line("ADDED", body)
        yield self.wire_format.bookmark(len(bodies))


def _pieces(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Join whole lines into pieces of about `_PIECE_BYTES`, each for one write."""
    piece, size = [], 0
    for line in lines:
        piece.append(line)
        size += len(line)
        if size >= _PIECE_BYTES:
            yield b"".join(piece)
            piece, size = [], 0
    if size:
        yield b"".join(piece)
