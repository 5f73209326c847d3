"""Keeps the books on the bus, and takes them up again after a restart."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterable, Iterator

from msgspec import Raw

from consumers.accounting._log import replayed, stored_accounts
from consumers.accounting.books import Books
from consumers.state.view import View
from pipeline.accounts import CLOSING_EVERY_S, KEY, Tenure, Watched
from pipeline.bus.base import Bus, BusError
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, UsageSnapshot, decode, encode
from pipeline.slices import run_sliced
from pipeline.tasks import Outage
from pipeline.topics import Topic

log = logging.getLogger(__name__)

ROUND_S = 10.0
_QUIET_S = 60.0
_REFUSED_S = 60.0
_STANDBY_S = 300.0
_LAST_ROUND_S = 0.5
_TENURES_A_RECORD = 100
_USAGE_REPLAYED_S = CLOSING_EVERY_S + 600
_LOOK_BACK_S = (_USAGE_REPLAYED_S, 8 * 3600, 7 * 86400)


class Keeper:
    def __init__(self, books: Books, view: View, bus: Bus) -> None:
        self._books = books
        self._view = view
        self._bus = bus
        self._outage = Outage(log, "keeping the accounts")
        self._stored_until = -math.inf
        self.restored = asyncio.Event()
        view.use.rewind()  # No answer may rest on the few samples that come before the replay.

    def failure(self) -> str | None:
        """If it leads, why its last try to store the accounts has failed."""
        return self._outage.cause if self._books.writing else None

    async def run(self) -> None:
        """For every server."""
        while not self._view.ready:
            await asyncio.sleep(0.05)
        self._books.open()
        while not self.restored.is_set():
            try:
                await self._restore()
                self.restored.set()
            except GpubusError as error:
                self._outage.failed(str(error))
                await asyncio.sleep(ROUND_S)
        while True:
            await asyncio.sleep(_STANDBY_S)
            if not self._books.writing:
                with contextlib.suppress(GpubusError):  # Then the books keep more.
                    await self._fill_in()

    async def lead(self) -> None:
        """For the leader. It lists every pod at first and then on the hour, and else only news."""
        books, last = self._books, None
        await self.restored.wait()
        books.writing = True
        try:
            while True:
                pause_s = min(ROUND_S, -books.clock() % CLOSING_EVERY_S + 0.01)
                try:
                    if last is None:
                        await self.drop_what_is_stored()
                    last = await self._write_if_due(last)
                    self._outage.over()
                except GpubusError as error:
                    self._outage.failed(str(error))
                    pause_s = pause_s if isinstance(error, BusError) else _REFUSED_S
                await asyncio.sleep(pause_s)
        finally:
            books.writing = False
            if last and not self._outage.cause:
                with contextlib.suppress(GpubusError, TimeoutError):
                    async with asyncio.timeout(_LAST_ROUND_S):
                        await self.write(closing=False)

    async def write(self, *, closing: bool) -> Watched:
        """Store a whole draft, in order."""
        watched = None
        for value, watched in records(self._books.draft(closing=closing)):  # noqa: B007
            await self._bus.publish(Topic.ACCOUNTS, KEY, value)
        assert watched, "a draft ends with a span"
        self._books.written(watched)
        return watched

    async def _write_if_due(self, last: Watched | None) -> Watched:
        self._books.size_ends()
        now, breaks = self._books.clock(), self._view.pod_breaks
        if last is None:
            return await self.write(closing=True)
        if breaks.since is not None:  # We know no more than we did.
            return await self.write(closing=False) if self._books.has_news else last
        relisted = bool(breaks.gaps) and last.until < round(breaks.gaps[-1][1], 3)
        if relisted or now // CLOSING_EVERY_S != last.until // CLOSING_EVERY_S:
            return await self.write(closing=True)
        if self._books.has_news or now - last.until >= _QUIET_S:
            return await self.write(closing=False)
        return last

    async def drop_what_is_stored(self) -> None:
        async for record in stored_accounts(self._bus, _STANDBY_S + _QUIET_S):
            for tenure in record.tenures:
                self._books.found_stored(tenure)
            if record.watched:
                self._stored_until = max(self._stored_until, record.watched.until)

    async def _fill_in(self) -> None:
        """For a standby: store what the topic lacks, once the leader has caught up.

        A reader skips what is an hour behind the log, so we must not overtake a leader's backlog.
        """
        self._books.size_ends()
        await self.drop_what_is_stored()
        if not self._books.writing and self._books.clock() - self._stored_until < 2 * _QUIET_S:
            await self.write(closing=False)

    async def _restore(self) -> None:
        """The stored totals, and on top of them the samples since the last closing."""
        use, closed_at = self._view.use, -math.inf
        use.rewind()
        try:
            closed_at = await self._restore_totals()
        except GpubusError as error:  # We may be denied the topic, and still have the samples.
            self._outage.failed(str(error))
        history_s = min(self._books.clock() - closed_at + _QUIET_S, _USAGE_REPLAYED_S)
        async for record in replayed(self._bus, Topic.USAGE, history_s):
            with contextlib.suppress(MalformedError):
                self._fold(decode(record.value or b"", UsageSnapshot), record.appended_ms)
        await run_sliced(use.resume())

    def _fold(self, sample: UsageSnapshot, at_ms: int) -> None:
        at = at_ms / 1000
        self._view.use.fold(sample, at, lambda uid: self._books.began_by(uid, at))

    async def _restore_totals(self) -> float:
        closed_at = -math.inf
        for history_s in _LOOK_BACK_S:
            async for record in stored_accounts(self._bus, history_s):
                for tenure in record.tenures:
                    self._books.restore(tenure)
                if record.watched and record.watched.closing:
                    closed_at = record.watched.until
            if closed_at > 0 or not self._view.pods:
                break
        return closed_at


def records(draft: Iterable[Tenure | Raw | Watched]) -> Iterator[tuple[bytes, Watched | None]]:
    """A draft as `AccountRecord`s, each with the span that ends it, if one does."""
    tenures: list[Tenure | Raw] = []
    for item in draft:
        watched = item if isinstance(item, Watched) else None
        if not isinstance(item, Watched):
            tenures.append(item)
        if watched or len(tenures) == _TENURES_A_RECORD:
            yield encode({"version": 1, "tenures": tenures, "watched": watched}), watched
            tenures = []
