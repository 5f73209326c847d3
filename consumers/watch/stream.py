"""One watched list. Each change is encoded once, and all who see it alike share those bytes."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from consumers.explain.sight import EVERYTHING, Sight
from consumers.state.view import View
from consumers.watch.table import Change, Source, SourceOf, Table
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
        self._counts: dict[Sight, int] = {}
        """How many items there are for each tenant's sight."""
        self._bookmarked_at = 0.0

    async def publish(self, keep_alive_s: float) -> None:
        """Send what has changed, and the present state to those who are new."""
        if not self.watchers:
            items = self._table.items if self._table else {}
            self.close()
            await run_sliced(items.popitem() for _ in range(len(items)))  # Free them in slices.
            return
        if self._table is None:
            followed = self._following.enter_context(self._view.followed())
            self._table = Table(self._source(self._view), followed)
        # A watcher that joins during the catch-up waits for the next, so it gets no stale state.
        newcomers = [watcher for watcher in self.watchers if not watcher.begun]
        changes = await self._table.catch_up()
        if bookmark := time.monotonic() - self._bookmarked_at >= keep_alive_s:
            self._bookmarked_at = time.monotonic()
        await self._send(EVERYTHING, self._news(changes, bookmark=bookmark))
        await self._tell_tenants(self._table.source, changes, bookmark=bookmark)
        for sight in {watcher.sight for watcher in newcomers if self._table.whole}:
            bodies = await self._seen_by(self._table, sight)
            for watcher in (each for each in newcomers if each.sight == sight):
                watcher.begin(_pieces(self._present(bodies)))

    def close(self) -> None:
        self._following.close()
        self._table = None
        self._bodies.clear()
        self._counts.clear()

    async def _send(self, sight: Sight, lines: Iterable[bytes]) -> None:
        audience = [watcher for watcher in self.watchers if watcher.sight == sight]
        async for piece in sliced(_pieces(lines)):
            now = time.monotonic()
            for watcher in audience:
                watcher.put(piece, now)

    def _news(self, changes: list[Change[Any]], *, bookmark: bool) -> Iterator[bytes]:
        yield from map(self._fold, changes)
        if bookmark:
            yield self.wire_format.bookmark(len(self._bodies))

    def _fold(self, change: Change[Any]) -> bytes:
        line, body = self._written(change.old, change.new)
        if change.new is None:
            del self._bodies[change.key]
        else:
            self._bodies[change.key] = body
        return line

    def _written(self, old: Any, new: Any) -> tuple[bytes, bytes]:
        """A change's line, and the body in it."""
        wire = self.wire_format
        body = wire.deleted_body(old) if new is None else wire.body(new)
        kind: Kind = "DELETED" if new is None else "ADDED" if old is None else "MODIFIED"
        return wire.line(kind, body), body

    async def _tell_tenants(
        self, source: Source[Any], changes: list[Change[Any]], *, bookmark: bool
    ) -> None:
        """A change in what a tenant does not see sends them no line."""
        self._counts = {
            w.sight: self._counts[w.sight] for w in self.watchers if w.sight in self._counts
        }
        lines: dict[Sight, list[bytes]] = {sight: [] for sight in self._counts}
        async for _, *both in sliced(changes if lines else ()):
            homes = frozenset(home for item in both if item for home in source.homes(item))
            alike: dict[frozenset[str], tuple[bytes, int]] = {}
            for sight, own in lines.items():
                if (seen := homes & (sight.namespaces or frozenset())) not in alike:
                    old, new = (item and source.narrowed(item, sight) for item in both)
                    line = b"" if old == new else self._written(old, new)[0]
                    alike[seen] = line, (old is None) - (new is None)
                line, gain = alike[seen]
                if line:
                    own.append(line)
                    self._counts[sight] += gain
        for sight, own in lines.items():
            await self._send(
                sight, own + [self.wire_format.bookmark(self._counts[sight])] * bookmark
            )

    async def _seen_by(self, table: Table[Any], sight: Sight) -> list[bytes]:
        keys = sliced_in_order(self._bodies)
        if sight.everything:
            return [self._bodies[key] async for key in keys]
        items = (table.source.narrowed(table.items[key], sight) async for key in keys)
        bodies = [self.wire_format.body(item) async for item in items if item]
        self._counts[sight] = len(bodies)
        return bodies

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
