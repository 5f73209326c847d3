"""Backups that were imported into the topic, and the time for which each is read.

An import is a log of its own inside the topic. Every moment is read from one log alone, so no pod
is counted twice, however the backups overlap and in whatever order they came.
"""

import bisect
import contextlib
import math
from collections.abc import AsyncGenerator
from itertools import pairwise
from typing import NamedTuple

from consumers.accounting.log import is_imported, parsed, replayed
from consumers.accounting.spans import Span, Spans
from pipeline.accounts import Imported
from pipeline.bus.base import Bus, BusError, Record
from pipeline.slices import sliced
from pipeline.topics import Topic

_SEEK_EARLIER_S = 60


class Import(NamedTuple):
    id: str
    stored_at: float
    """The broker's stamp on its first piece."""
    watched: Spans

    async def values(self, bus: Bus, now: float, since: float = 0) -> AsyncGenerator[bytes]:
        """Its records in order, less some that speak only of the time before `since`."""
        stored = replayed(bus, Topic.ACCOUNTS, now - self.stored_at + _SEEK_EARLIER_S)
        async with contextlib.aclosing(stored):
            async for record in stored:
                if (piece := _piece(record)) and piece.id == self.id:
                    async for text in sliced(piece.records if piece.until >= since else ()):
                        yield bytes(text)
                    if piece.spans is not None:
                        return
        raise BusError("the accounts topic changed while it was read; try again")


class Imports:
    """The finished imports among the records that have been read so far."""

    def __init__(self) -> None:
        self.finished: dict[str, Import] = {}
        self._begun_at: dict[str, float] = {}

    def note(self, record: Record) -> None:
        if piece := _piece(record):
            at = self._begun_at.setdefault(piece.id, record.appended_ms / 1000)
            if piece.spans:
                self.finished[piece.id] = Import(piece.id, at, Spans(piece.spans))

    def share_out(self, own: Spans, since: float, until: float) -> list[tuple[Span, Import | None]]:
        """The stretches of a span, each with its import, or None for the servers' own records."""
        logs: list[tuple[Spans, Import | None]] = [(own, None)]
        logs += [(each.watched, each) for each in self.finished.values()]
        edges = {at for spans, _ in logs for part in spans.parts for at in part}
        stretches: list[tuple[Span, Import | None]] = []
        for start, end in pairwise([since, *sorted(e for e in edges if since < e < until), until]):
            _, source = min(logs, key=lambda log: _rank(log[0], start, imported=bool(log[1])))
            if stretches and stretches[-1][1] is source:
                start = stretches.pop()[0].since
            stretches.append((Span(start, end), source))
        return stretches


def _rank(watched: Spans, at: float, *, imported: bool) -> tuple[float, bool, float]:
    """The log that watched this moment comes first, or else the one that watched soonest after.

    That log knows most of the pods that ran then. On a tie, the log that reaches furthest wins.
    """
    parts = watched.parts
    place = bisect.bisect(parts, at, key=lambda part: part.until)
    if place == len(parts):
        return math.inf, imported, 0
    return max(at, parts[place].since), imported, -parts[-1].until


def _piece(record: Record) -> Imported | None:
    found = parsed(record) if is_imported(record) else None
    return found.imported if found and isinstance(found.imported, Imported) else None
