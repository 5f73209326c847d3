"""Reads the accounts for a span of time, counting each second of each pod once.

It remembers the pods that run at one time and those that ended within two hours. What nobody
watched may be filled in at any later time, so it also remembers the pods that began or ended then.
"""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Literal

from msgspec import Raw, Struct

from consumers.accounting.books import Books
from consumers.accounting.imports import Import, Imports
from consumers.accounting.keeper import records
from consumers.accounting.log import is_imported, replayed
from consumers.accounting.spans import SEEN_LATE_S, Spans
from consumers.state.use import GAP_S
from pipeline.accounts import CLOSING_EVERY_S, HeldGpu, Owner, Seconds, Tenure, Watched
from pipeline.bus.base import Bus
from pipeline.events import MalformedError, decode
from pipeline.slices import run_sliced, sliced
from pipeline.topics import Topic

_LATE_S = 3600
"""A tenure this far behind the log is a duplicate, if its start was watched and its pod is no
longer remembered."""
_SLACK_S = 600
LOOK_BACK_S = CLOSING_EVERY_S + _SLACK_S
"""The records from so long before a span on name every pod that ran in it."""
_STARTS_DIFFER_S = 2
"""By how much two servers' records of one pod's start may differ."""

Sink = Callable[[Tenure, float, float, float, float, float], None]
"""Is given a pod, and for a stretch of it: seconds held, seconds measured, GPU-seconds used,
seconds guaranteed, and when the stretch began.

Negative amounts take back a stretch, when another server turns out to have seen the pod end sooner,
or when a pod that was counted without a size gets one.
"""
_ABSENT = Raw(b"null")


class _Entry(Struct, gc=False):
    """What a reading needs of a `Tenure`. A month has millions, most saying what the last did."""

    uid: str
    pod: str
    node: str
    start: Seconds
    until: Seconds
    ended: bool = False
    gpus: Raw = Raw(b"[]")
    measured_s: Seconds = 0.0
    used_gpu_s: Seconds = 0.0
    guaranteed_s: Seconds = 0.0


class _NamedEntry(_Entry, gc=False):
    """For a reading that needs these. The others are faster for passing over them."""

    labels: Raw = _ABSENT
    owner: Raw = _ABSENT
    waited_s: Seconds = 0.0


class _Record(Struct, gc=False):
    version: Literal[1] = 1
    tenures: tuple[_Entry, ...] = ()
    watched: Watched | None = None


class _NamedRecord(_Record, gc=False):
    tenures: tuple[_NamedEntry, ...] = ()


@lru_cache(maxsize=4096)
def _gpus(text: bytes) -> tuple[Raw, tuple[HeldGpu, ...]]:
    """Many pods share these. The `Raw` is a copy, which keeps no record in memory."""
    return Raw(text), decode(text, tuple[HeldGpu, ...])


@lru_cache(maxsize=4096)
def _labels(text: bytes) -> tuple[Raw, dict[str, str]]:
    return Raw(text), {} if text == b"null" else decode(text, dict[str, str])


@lru_cache(maxsize=4096)
def _owner(text: bytes) -> tuple[Raw, Owner]:
    return Raw(text), decode(text, Owner)


class _Run:
    """A pod's time that has yet to be counted, and its totals at both ends of that.

    It is no Struct, since Python sets plain slots several times faster.
    """

    __slots__ = (
        *("gpus", "gpus_text", "labels", "labels_text", "node", "pod"),
        *("measured_before_s", "measured_s", "since", "start", "until", "used_before_s", "used_s"),
        *("guaranteed_before_s", "guaranteed_s", "limit", "owner", "owner_text", "waited_s"),
    )

    def __init__(self, first: _Entry, limit: float) -> None:
        self.limit = limit
        """How far it may grow before it is counted. 0 while `since` is before the span."""
        self.pod, self.node, self.start = first.pod, first.node, first.start
        self.gpus_text, self.gpus = _gpus(bytes(first.gpus))
        self.since, self.until = first.start, first.until
        self.measured_s, self.used_s = first.measured_s, first.used_gpu_s
        self.labels: dict[str, str] | None = None
        self.owner: Owner | None = None
        self.labels_text = self.owner_text = _ABSENT
        self.waited_s = 0.0
        if type(first) is _NamedEntry:
            self.name(first)
        self.guaranteed_s = first.guaranteed_s
        self.measured_before_s = self.used_before_s = self.guaranteed_before_s = 0.0

    def name(self, entry: _NamedEntry) -> None:
        self.labels_text, self.labels = _labels(bytes(entry.labels))
        self.waited_s = self.waited_s or entry.waited_s
        if entry.owner != _ABSENT:  # A server of an older release takes no pod out of its team.
            self.owner_text, self.owner = _owner(bytes(entry.owner))

    def guaranteed_part(self) -> float:
        """Of its life so far. It goes on where no record says otherwise."""
        return min(1.0, self.guaranteed_s / max(self.until - self.start, 0.001))


class Reading:
    def __init__(
        self,
        since: float,
        until: float,
        sink: Sink,
        labels: Sequence[str] = (),
        next_break: Callable[[float], float] | None = None,
        *,
        owners: bool = False,
    ) -> None:
        """A stretch crosses a break only between two tenures. Owners are read only if asked."""
        self.since, self.until = since, until
        self.sink, self.next_break, self.owners = sink, next_break, owners
        self._runs: dict[str, _Run] = {}
        self._ended: dict[str, _Run] = {}
        self._began_unwatched: dict[str, _Run] = {}
        self._ended_unwatched: dict[str, _Run] = {}
        self._horizon = 0.0
        self._closings: list[float] = []
        self.watched = Spans()
        self.labelled = {key: Spans() for key in labels}
        """When each of these labels was being recorded."""
        self.with_owners = Spans()
        self.malformed = 0
        self.closed = False
        """True once no later record can add to the span."""

    async def read(
        self,
        bus: Bus,
        now: float,
        books: Books | None = None,
        imports: Imports | None = None,
    ) -> None:
        """What the servers have stored. What was imported is only noted, in `imports`.

        With a server's books it is right up to this moment, and else up to the last record.
        """
        history_s = now - self.since + LOOK_BACK_S
        with contextlib.ExitStack() as stack:
            missed = stack.enter_context(books.stored_meanwhile()) if books else []
            async with contextlib.aclosing(replayed(bus, Topic.ACCOUNTS, history_s)) as stored:
                async for record in stored:
                    if is_imported(record):
                        if imports:
                            imports.note(record)
                    elif steps := self.fold(record.value or b""):
                        await run_sliced(steps)
                    if self.closed:
                        break
            if books and not self.closed:
                async for value, _ in sliced(records(chain(missed, books.draft(closing=True)))):
                    await run_sliced(self.fold(value) or ())
        await run_sliced(self.finish())

    async def read_import(self, bus: Bus, now: float, source: Import) -> None:
        values = source.values(bus, now, self.since - LOOK_BACK_S)
        async with contextlib.aclosing(values):
            async for value in values:
                await run_sliced(self.fold(value) or ())
                if self.closed:
                    break
        await run_sliced(self.finish())

    def fold(self, value: bytes) -> Iterator[None] | None:
        """Count one record. For a closing it returns steps to run before the next record."""
        find, plain = self._runs.get, not (self.owners or self.labelled)
        try:
            record = decode(value, _Record if plain else _NamedRecord, deep=False)
            for new in record.tenures:
                run = find(new.uid)
                if run is None:
                    if (run := self._begin(new)) is None:
                        continue
                elif (
                    run.until < new.until <= run.limit
                    and 0.0 <= new.measured_s - run.measured_s <= new.until - run.until + GAP_S
                    and new.gpus == run.gpus_text
                    and new.guaranteed_s >= run.guaranteed_s
                    and (
                        type(new) is not _NamedEntry
                        or (new.labels == run.labels_text and new.owner == run.owner_text)
                    )
                ):
                    run.until = new.until
                    run.measured_s = new.measured_s
                    run.used_s = new.used_gpu_s
                    run.guaranteed_s = new.guaranteed_s
                elif new.until > run.until:
                    self._turn(new, run)
                if new.ended:
                    self._ended[new.uid] = self._runs.pop(new.uid)
                    self._count(new.uid, run)
                    if new.until < run.until:
                        self._cut(new, run)
        except MalformedError:
            self.malformed += 1
            return None
        return self._note(record.watched) if record.watched else None

    def finish(self) -> Iterator[None]:
        for uid, run in chain(self._runs.items(), self._ended_unwatched.items()):
            self._extend(uid, run)
            self._count(uid, run)
            yield
        self._runs.clear()
        self._ended_unwatched.clear()

    def _begin(self, new: _Entry) -> _Run | None:
        """None for a pod that has been counted, or that began after the span."""
        if (run := self._ended_unwatched.pop(new.uid, None)) is not None:
            self._runs[new.uid] = run
            if new.until > run.until:
                self._turn(new, run)
            return run
        if (ended := self._ended.get(new.uid) or self._began_unwatched.get(new.uid)) is not None:
            if not new.ended:
                return None
            self._cut(new, ended)
            if ended.gpus or not _gpus(bytes(new.gpus))[1]:
                return None
            # Its size is known at last, so it is counted anew.
            new.until = ended.until
            self._take_back(new.uid, ended, ended.start)
        elif new.start > self.until + _SLACK_S or self._is_forgotten(new):
            return None
        run = self._runs[new.uid] = _Run(new, self._limit(new.start))
        return run

    def _limit(self, since: float) -> float:
        if not self.since <= since < self.until:
            return 0.0
        return min(self.until, self.next_break(since)) if self.next_break else self.until

    def _is_forgotten(self, new: _Entry) -> bool:
        """Whether an earlier record must have had this pod, which we do not know."""
        if new.until < self._horizon and self._was_watched(new.start, _STARTS_DIFFER_S):
            return True
        # No closing lacks a pod that runs, so this would be an end that a server saw late. Of a
        # closing at the very beginning of our read we may have missed a part.
        after = max(new.start + _SLACK_S, self.since - CLOSING_EVERY_S)
        return new.ended and after < new.until and self._closing_after(after) < new.until

    def _closing_after(self, at: float) -> float:
        place = bisect.bisect(self._closings, at)
        return self._closings[place] if place < len(self._closings) else math.inf

    def _was_watched(self, at: float, around_s: float) -> bool:
        return self.watched.covers(at - around_s, at + around_s)

    def _cut(self, end: _Entry, run: _Run) -> None:
        """Take back what was counted past this end. No server sees an end before it happens."""
        until = max(end.until, run.start)
        if until < run.until - SEEN_LATE_S:
            self._take_back(end.uid, run, until)

    def _take_back(self, uid: str, run: _Run, until: float) -> None:
        """Leave only what was counted before this time."""
        held_s = min(run.until, self.until) - max(until, self.since)
        measured_s = min(run.measured_s, until - run.start)
        surplus_s = min(run.measured_s, run.until - run.start) - measured_s
        guaranteed_s = held_s * run.guaranteed_part()
        run.guaranteed_s -= (run.until - until) * run.guaranteed_part()
        run.since = run.until = until
        if held_s > 0:
            self._give(uid, run, -held_s, -min(held_s, surplus_s), 0.0, -guaranteed_s)

    def _turn(self, new: _Entry, run: _Run) -> None:
        """Go on across an end of the span, a change of the pod, or a break in its totals."""
        gpus_text, gpus = _gpus(bytes(new.gpus))
        exact = bool(gpus) and gpus[0].index is not None
        if not run.gpus or (exact and run.gpus[0].index is None):
            run.gpus = gpus  # What we knew of the cards was less.
        self._count(new.uid, run)
        if not 0 <= new.measured_s - run.measured_s <= new.until - run.until + GAP_S:
            run.measured_before_s = run.used_before_s = 0  # Totals that began at another time.
        run.gpus_text = gpus_text
        if type(new) is _NamedEntry:
            run.name(new)
        self._go_on(run, new.until, new.guaranteed_s)
        run.measured_s, run.used_s = new.measured_s, new.used_gpu_s
        self._count(new.uid, run)
        # A new size counts from now on, so that no past report changes.
        if exact or (gpus and bool(gpus[0].share) != bool(run.gpus[0].share)):
            run.gpus = gpus

    def _go_on(self, run: _Run, until: float, guaranteed_s: float = 0.0) -> None:
        """Lengthen a run that has just been counted. A total of 0 after a higher one is unknown."""
        if run.guaranteed_s and not guaranteed_s:
            guaranteed_s = run.guaranteed_s + run.guaranteed_part() * (until - run.until)
        run.until, run.guaranteed_s = until, guaranteed_s

    def _note(self, watched: Watched) -> Iterator[None] | None:
        if watched.since <= watched.until:
            self.watched.add(watched.since, watched.until)
            if watched.owners:
                self.with_owners.add(watched.since, watched.until)
            for key, spans in self.labelled.items():
                if key in watched.label_keys:
                    spans.add(watched.since, watched.until)
        if watched.until - _LATE_S > self._horizon:
            self._horizon = watched.until - _LATE_S
        return self._close(watched.until) if watched.closing else None

    def _close(self, at: float) -> Iterator[None]:
        # For an hour a standby may add its part, and for ever what nobody has watched.
        self.closed = at >= self.until + _LATE_S and self.watched.covers(self.since, self.until)
        if not self._closings or self._closings[-1] < at:
            self._closings.append(at)
        forgotten = self._horizon - _SLACK_S
        for uid in [uid for uid, run in self._ended.items() if run.until < forgotten]:
            run = self._ended.pop(uid)
            if not self._was_watched(run.start, 10 * _STARTS_DIFFER_S):
                self._began_unwatched[uid] = run
        # A pod that the closing lacks has ended unseen.
        for uid in [uid for uid, run in self._runs.items() if run.until < at]:
            run = self._runs[uid]
            self._extend(uid, run)
            if run.until < forgotten:
                self._ended_unwatched[uid] = self._runs.pop(uid)
            yield

    def _extend(self, uid: str, run: _Run) -> None:
        """Extend the run to the end of its watched span, unless a closing in between lacks it."""
        if (end := self.watched.end_of(run.until)) < self._closing_after(run.until):
            self._count(uid, run)
            self._go_on(run, end)

    def _count(self, uid: str, run: _Run) -> None:
        """Give the sink what is within the span. Use is taken to be even between two tenures."""
        since, until = run.since, run.until
        held_s = until - since
        if until > run.limit:
            held_s = min(until, self.until) - max(since, self.since)
        if held_s > 0.0:
            measured_s = run.measured_s - run.measured_before_s
            used_s = run.used_s - run.used_before_s
            if not 0.0 <= measured_s <= held_s == until - since:
                part = held_s / max(until - since, measured_s - GAP_S)
                measured_s, used_s = min(held_s, measured_s * part), used_s * part
            part = (run.guaranteed_s - run.guaranteed_before_s) / (until - since)
            guaranteed_s = 0.0 if part <= 0.0 else held_s * part if part < 1.0 else held_s
            self._give(uid, run, held_s, measured_s, used_s if used_s > 0.0 else 0.0, guaranteed_s)
        run.since, run.measured_before_s, run.used_before_s = until, run.measured_s, run.used_s
        run.guaranteed_before_s = run.guaranteed_s
        if until >= run.limit:
            run.limit = self._limit(until)

    def _give(
        self, uid: str, run: _Run, held_s: float, measured_s: float, used_s: float, sure_s: float
    ) -> None:
        tenure = Tenure(
            uid=uid,
            pod=run.pod,
            node=run.node,
            start=run.start,
            until=run.until,
            gpus=run.gpus,
            labels=run.labels,
            owner=run.owner,
            waited_s=run.waited_s,
        )
        since = run.since if run.since > self.since else self.since
        self.sink(tenure, held_s, measured_s, used_s, sure_s, since)


async def read_accounts(
    bus: Bus, now: float, books: Books | None, begin: Callable[[], Reading]
) -> Reading:
    """Reads each stretch of a span from the servers' records or from an import, never from both.

    `begin` empties the sink and makes a reading of the whole span. It may be called twice.
    """
    reading, imports = begin(), Imports()
    await reading.read(bus, now, books, imports)
    stretches = imports.share_out(reading.watched, reading.since, reading.until)
    if not any(source for _, source in stretches):
        return reading
    whole = begin()
    whole.malformed = reading.malformed
    for span, source in stretches:
        part = Reading(*span, whole.sink, [*whole.labelled], whole.next_break, owners=whole.owners)
        await (part.read_import(bus, now, source) if source else part.read(bus, now, books))
        whole.watched.update(part.watched.parts)
        whole.with_owners.update(part.with_owners.parts)
        for key, spans in whole.labelled.items():
            spans.update(part.labelled[key].parts)
    return whole
