"""Reads the accounts for a span of time, counting each second of each pod once.

It remembers the pods that run at one time and those that ended within two hours, and no others.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from consumers.accounting._log import replayed
from consumers.accounting._spans import Spans
from consumers.accounting.books import Books
from consumers.accounting.keeper import records
from consumers.state.use import GAP_S
from pipeline.accounts import CLOSING_EVERY_S, HeldGpu, Seconds, Tenure, Watched
from pipeline.bus.base import Bus
from pipeline.events import MalformedError, decode
from pipeline.slices import run_sliced, sliced
from pipeline.topics import Topic

_LATE_S = 3600
"""Of a pod that we do not know, a tenure that is so much behind the log is a duplicate."""
_SLACK_S = 600

Sink = Callable[[Tenure, float, float, float], None]
"""Is given a pod, and for a stretch of it: seconds held, seconds measured and GPU-seconds used."""


class _Entry(Struct, gc=False):
    """What a reading needs of a `Tenure`. A month has millions, most saying what the last did."""

    uid: str
    pod: str
    node: str
    start: Seconds
    until: Seconds
    ended: bool = False
    gpus: Raw = Raw(b"[]")
    labels: Raw = Raw(b"null")
    measured_s: Seconds = 0.0
    used_gpu_s: Seconds = 0.0


class _Record(Struct, gc=False):
    version: Literal[1] = 1
    tenures: tuple[_Entry, ...] = ()
    watched: Watched | None = None


class _Traits(Struct, frozen=True, gc=False):
    """Many pods share one."""

    gpus_text: Raw
    labels_text: Raw
    gpus: tuple[HeldGpu, ...]
    labels: dict[str, str]


@lru_cache(maxsize=4096)
def _traits(gpus: bytes, labels: bytes) -> _Traits:
    named = {} if labels == b"null" else decode(labels, dict[str, str])
    return _Traits(Raw(gpus), Raw(labels), decode(gpus, tuple[HeldGpu, ...]), named)


class _Run(Struct, gc=False):
    """A pod's time that has yet to be counted, and its totals at both ends of that."""

    pod: str
    node: str
    start: float
    traits: _Traits
    since: float
    until: float
    measured_s: float
    used_s: float
    measured_before_s: float = 0.0
    used_before_s: float = 0.0


class Reading:
    def __init__(self, since: float, until: float, sink: Sink, labels: Sequence[str] = ()) -> None:
        self.since, self.until = since, until
        self._sink = sink
        self._runs: dict[str, _Run] = {}
        self._ended: dict[str, float] = {}
        self._horizon = 0.0
        self.watched = Spans()
        self.labelled = {key: Spans() for key in labels}
        """When each of these labels was being recorded."""
        self.malformed = 0
        self.closed = False
        """No later record can have more of the span."""

    async def read(self, bus: Bus, now: float, books: Books | None = None) -> None:
        """With a server's books it is right up to this moment, and else up to the last record."""
        history_s = now - self.since + CLOSING_EVERY_S + _SLACK_S
        with contextlib.ExitStack() as stack:
            missed = stack.enter_context(books.stored_meanwhile()) if books else []
            async with contextlib.aclosing(replayed(bus, Topic.ACCOUNTS, history_s)) as stored:
                async for record in stored:
                    if steps := self.fold(record.value or b""):
                        await run_sliced(steps)
                    if self.closed:
                        break
            if books and not self.closed:
                async for value, _ in sliced(records(chain(missed, books.draft(closing=True)))):
                    await run_sliced(self.fold(value) or ())
        await run_sliced(self.finish())

    def fold(self, value: bytes) -> Iterator[None] | None:
        """After a closing there is more to do, in steps, before the next record."""
        runs, since, until = self._runs, self.since, self.until
        try:
            record = decode(value, _Record, deep=False)
            for new in record.tenures:
                run = runs.get(new.uid)
                if (
                    run is not None
                    and since <= run.since
                    and run.until < new.until <= until
                    and 0 <= new.measured_s - run.measured_s <= new.until - run.until + GAP_S
                    and new.gpus == run.traits.gpus_text
                    and new.labels == run.traits.labels_text
                ):
                    run.until, run.measured_s, run.used_s = (
                        new.until,
                        new.measured_s,
                        new.used_gpu_s,
                    )
                elif run is None:
                    if new.until < self._horizon or new.uid in self._ended:
                        continue
                    traits = _traits(bytes(new.gpus), bytes(new.labels))
                    amounts = new.start, new.until, new.measured_s, new.used_gpu_s
                    runs[new.uid] = _Run(new.pod, new.node, new.start, traits, *amounts)
                elif new.until > run.until:
                    self._turn(new, run)
                if new.ended:
                    self._count(new.uid, runs.pop(new.uid))
                    self._ended[new.uid] = new.until
        except MalformedError:
            self.malformed += 1
            return None
        return self._note(record.watched) if record.watched else None

    def finish(self) -> Iterator[None]:
        for uid, run in self._runs.items():
            if not self.closed:
                self._extend(uid, run)
            self._count(uid, run)
            yield
        self._runs.clear()

    def _turn(self, new: _Entry, run: _Run) -> None:
        """Go on across an end of the span, a change of labels or cards, or a break in totals."""
        old, traits = run.traits, _traits(bytes(new.gpus), bytes(new.labels))
        if traits.gpus and (traits.gpus[0].index is not None or not old.gpus):
            run.traits = replace(old, gpus=traits.gpus)  # What we knew of the cards was less.
        else:
            traits = replace(traits, gpus=old.gpus)
        self._count(new.uid, run)
        if not 0 <= new.measured_s - run.measured_s <= new.until - run.until + GAP_S:
            run.measured_before_s = run.used_before_s = 0  # Totals that began at another time.
        run.traits = traits
        run.until, run.measured_s, run.used_s = new.until, new.measured_s, new.used_gpu_s
        self._count(new.uid, run)

    def _note(self, watched: Watched) -> Iterator[None] | None:
        self.watched.add(watched.since, watched.until)
        for key, spans in self.labelled.items():
            if key in watched.label_keys:
                spans.add(watched.since, watched.until)
        self._horizon = max(self._horizon, watched.until - _LATE_S)
        return self._close(watched.until) if watched.closing else None

    def _close(self, at: float) -> Iterator[None]:
        self.closed = at >= self.until
        forgotten = self._horizon - _SLACK_S
        self._ended = {uid: end for uid, end in self._ended.items() if end >= forgotten}
        # A pod that the closing lacks has ended unseen. It ran for as long as it was watched.
        for uid, run in [each for each in self._runs.items() if each[1].until < at]:
            if self.watched.end_of(run.until) < at:
                self._extend(uid, run)
            if run.until < forgotten:
                self._count(uid, self._runs.pop(uid))
            yield

    def _extend(self, uid: str, run: _Run) -> None:
        self._count(uid, run)
        run.until = self.watched.end_of(run.until)

    def _count(self, uid: str, run: _Run) -> None:
        """Give the sink what is within the span. Use is taken to be even between two tenures."""
        held_s = min(run.until, self.until) - max(run.since, self.since)
        if held_s > 0:
            measured_s = run.measured_s - run.measured_before_s
            part = held_s / max(run.until - run.since, measured_s - GAP_S)
            used_s = max(0, run.used_s - run.used_before_s) * part
            gpus, labels = run.traits.gpus, run.traits.labels
            tenure = Tenure(
                uid=uid,
                pod=run.pod,
                node=run.node,
                start=run.start,
                until=run.until,
                gpus=gpus,
                labels=labels,
            )
            self._sink(tenure, held_s, min(held_s, measured_s * part), used_s)
        run.since, run.measured_before_s, run.used_before_s = run.until, run.measured_s, run.used_s
