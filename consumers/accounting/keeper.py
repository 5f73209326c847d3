"""Keeps the books on the bus, and takes them up again after a restart."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec import Raw

from consumers.accounting.books import Books
from consumers.accounting.finished import FinishedPod
from consumers.accounting.log import own_account, replayed, stored_accounts
from consumers.state.view import View
from pipeline.accounts import CLOSING_EVERY_S, KEY, AccountRecord, Tenure, Watched
from pipeline.bus.base import Batch, Bus, BusError
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, UsageSnapshot, decode, encode
from pipeline.kube.client import ApiError
from pipeline.slices import run_sliced, sliced
from pipeline.tasks import Outage, until_first, wait_at_most
from pipeline.topics import Topic

ROUND_S = 10.0
_ROUND_S_A_POD = 0.002
"""A round takes from 1 s to `ROUND_S`, so that a large cluster has fewer and fuller records."""
_STANDBY_WAITS_S = 2.0
"""How long after a round a standby stores what the leader has not."""
_QUIET_S = 60.0
_REFUSED_S = 60.0
_STALLED_S = 10.0
_UNNOTICED_S = 90.0
"""A watch may have hung for so long before it counts as broken."""
_LAST_ROUND_S = 2.0
_TENURES_A_RECORD = 100
_USAGE_REPLAYED_S = CLOSING_EVERY_S + 600
_LOOK_BACK_S = (_USAGE_REPLAYED_S, 8 * 3600, 7 * 86400)


@dataclass(eq=False)
class Keeper:
    """The leader stores the accounts. Every server follows the topic, and adds what it lacks."""

    books: Books
    view: View
    bus: Bus
    finished: Callable[[], AsyncGenerator[FinishedPod]]

    def __post_init__(self) -> None:
        self._outage = Outage(__name__, "keeping the accounts")
        self._last: Watched | None = None
        """The last span that we stored in this term."""
        self.leading = False
        self.restored = asyncio.Event()
        self.view.use.rewind()  # Report no use until the past samples have been replayed.

    def failure(self) -> str | None:
        """If it leads, why its last try to store the accounts has failed."""
        return self._outage.cause if self.leading else None

    async def run(self) -> None:
        """Restore the books, follow the topic, and store what is due. Every server runs this."""
        while not self.view.knows_pods:
            await asyncio.sleep(0.05)
        self.books.open()
        try:
            while not self.view.ready:
                await asyncio.sleep(0.05)
            await until_first(self._keep(), self._follow())
        finally:
            await wait_at_most(_LAST_ROUND_S, self.stop())

    async def lead(self) -> None:
        """Lead until cancelled. A leader writes every pod at first and then on the hour."""
        self.take_over()
        try:
            await asyncio.Future()
        finally:
            self.leading = False

    def take_over(self) -> None:
        self.leading, self._last = True, None

    async def stop(self) -> None:
        """Store all that we have, as a standby too: we may be the only one to have it."""
        with contextlib.suppress(GpubusError):
            if self.restored.is_set() or self.books.has_news:
                self.books.find_sizes()
                await self.write(closing=False)

    async def round(self) -> None:
        """Store what is due."""
        books = self.books
        await run_sliced(books.follow_teams())
        books.find_sizes()
        try:
            await self._look_through_finished()
        except ApiError:
            if books.has_news:
                await self.write(closing=False)
            raise
        if not self.leading:
            if books.overdue(self._round_s() + _STANDBY_WAITS_S, _QUIET_S + 2 * ROUND_S):
                await self.write(closing=False)
            return
        now, last, breaks = books.clock(), self._last, self.view.pod_breaks
        if last and breaks.since is not None:  # The pod watch is broken.
            closing, due = False, books.has_news
        elif last:
            relisted = bool(breaks.gaps) and last.until < round(breaks.gaps[-1][1], 3)
            closing = relisted or now // CLOSING_EVERY_S != last.until // CLOSING_EVERY_S
            due = closing or books.has_news or now - last.until >= _QUIET_S
        else:
            closing = due = True
        if due:
            watched = await self.write(closing=closing)
            if watched and self._last is last:
                self._last = watched

    async def write(self, *, closing: bool) -> Watched | None:
        """Store a draft, in order. Returns its last span.

        While ends are in doubt it has no spans, so that a server which starts after our crash
        still finds the topic ending where the doubt began.
        """
        mark, draft, watched = self.books.mark(), self.books.draft(closing=closing), None
        if self.view.pod_breaks.doubt_since is not None or not self.restored.is_set():
            draft = (item for item in draft if not isinstance(item, Watched))
        for value, watched in records(draft):  # noqa: B007
            await self.bus.publish(Topic.ACCOUNTS, KEY, value)
        self.books.written(mark, watched)
        return watched

    async def hear(self, batch: Batch) -> None:
        """Take in a batch of the accounts topic."""
        if batch.reset:
            self.books.forget_what_is_stored()
            self.view.pod_breaks.doubt(0)
            self._last = None
        async for record in sliced(batch.records):
            if found := own_account(record):
                self._found(found)

    async def restore(self) -> None:
        """Load the stored totals, and add the samples, starts and ends since the last closing."""
        use, closed_at, stored_until = self.view.use, -math.inf, 0.0
        use.rewind()
        await self.books.begin_metering()
        try:
            closed_at, stored_until = await self._restore_totals()
        except GpubusError as error:  # We may be denied the topic, and still have the samples.
            self._outage.failed(str(error))
        history_s = min(self.books.clock() - closed_at + _QUIET_S, _USAGE_REPLAYED_S)
        async for record in replayed(self.bus, Topic.USAGE, history_s):
            with contextlib.suppress(MalformedError):
                sample, at = decode(record.value or b"", UsageSnapshot), record.appended_ms / 1000
                use.fold(sample, at, partial(self.books.began_by, at=at))
        await run_sliced(use.resume())
        await self.books.catch_up(closed_at, stored_until)
        self.view.pod_breaks.doubt(min(stored_until, self.books.opened_at or stored_until))
        try:
            await self._look_through_finished()
        except GpubusError as error:  # Each round tries again.
            self._outage.failed(str(error))
        self.restored.set()

    async def _keep(self) -> None:
        clock = self.books.clock
        while True:
            try:
                if not self.restored.is_set():
                    await self.restore()
                await self.round()
                self._outage.over()
                pause_s = min(self._round_s(), -clock() % CLOSING_EVERY_S + 0.01)
            except GpubusError as error:
                self._outage.failed(str(error))
                pause_s = ROUND_S / 2 if isinstance(error, BusError | ApiError) else _REFUSED_S
            slept_at = clock()
            await asyncio.sleep(pause_s)
            if clock() - slept_at > pause_s + _STALLED_S:  # We were paused, and saw ends late.
                self.view.pod_breaks.doubt(slept_at)

    async def _follow(self) -> None:
        while True:
            with contextlib.suppress(GpubusError):  # A write meets the same refusal, and names it.
                batches = self.bus.follow([Topic.ACCOUNTS], history_s=_QUIET_S)
                async with contextlib.aclosing(batches):
                    async for batch in batches:
                        await self.hear(batch)
            await asyncio.sleep(_REFUSED_S)

    def _round_s(self) -> float:
        return min(max(1.0, _ROUND_S_A_POD * len(self.view.pods)), ROUND_S)

    def _found(self, record: AccountRecord) -> None:
        for tenure in record.tenures:
            self.books.found_stored(tenure)
        if record.watched:
            self.books.found_watched(record.watched)

    async def _look_through_finished(self) -> None:
        """Find the ends that we missed or saw late, among the pods that are still listed."""
        books, breaks = self.books, self.view.pod_breaks
        if (since := breaks.doubt_since) is None:
            return
        last_break = breaks.last
        if books.half_full:
            await self.write(closing=False)
        try:
            async with contextlib.aclosing(self.finished()) as pods:
                async for pod in pods:
                    # With no accounts at all, others' pods may be from before the install.
                    books.found_finished(pod, since - _UNNOTICED_S, ours_only=not since)
                    if books.half_full:
                        await self.write(closing=False)
        except MalformedError as error:
            raise ApiError(f"the list of finished pods cannot be read ({error})") from error
        if (breaks.doubt_since, breaks.last) == (since, last_break):
            breaks.doubt_since = None

    async def _restore_totals(self) -> tuple[float, float]:
        """Returns the time of the last closing, and the end of the last span."""
        closed_at, stored_until = -math.inf, 0.0
        for history_s in _LOOK_BACK_S:
            async for record in stored_accounts(self.bus, history_s):
                for tenure in record.tenures:
                    self.books.restore(tenure)
                self._found(record)
                if watched := record.watched:
                    stored_until = max(stored_until, watched.until)
                    closed_at = watched.until if watched.closing else closed_at
            if closed_at > 0:
                break
        return closed_at, stored_until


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
    if tenures:
        yield encode({"version": 1, "tenures": tenures, "watched": None}), None
