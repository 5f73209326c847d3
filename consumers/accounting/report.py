"""GPU-hours for a span of time, added up by some keys. A public format: see docs/accounts.md."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from operator import itemgetter

from msgspec import Struct, field

from consumers.accounting.books import Books
from consumers.accounting.reading import Reading, read_accounts
from pipeline.accounts import Tenure
from pipeline.bus.base import Bus
from pipeline.errors import UsageError
from pipeline.slices import sliced_in_order

MAX_ROWS = 100_000
MAX_LABELS = 16
LABEL = "label:"
_NOTHING_S = 1e-6
"""A row with less time than this is only a rounding error, and is left out."""
_LABEL_KEY = re.compile(
    r"(?:[a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?", re.ASCII
)
_KEYS: dict[str, Callable[[Tenure], str]] = {
    "namespace": lambda tenure: tenure.pod.partition("/")[0],
    "pod": lambda tenure: tenure.pod,
}

Item = dict[str, str | float | None]
"""The keys, and `gpu_hours`, `measured_gpu_hours` and `used_gpu_hours`."""


class Unknown(Struct, kw_only=True):
    """A span for which the report may lack something."""

    since: datetime = field(name="from")
    until: datetime = field(name="to")
    reason: str
    """`no-records`, `not-watched`, or `label:KEY` for a label that was not being recorded."""


class Report(Struct, kw_only=True):
    since: datetime = field(name="from")
    until: datetime = field(name="to")
    items: list[Item]
    unknown: list[Unknown]
    unsized_pod_hours: float = 0.0
    """Hours of pods whose cards the server never knew. They are in no item."""
    malformed: int = 0


def check_label_keys(keys: Sequence[str], flag: str) -> None:
    if len(keys) > MAX_LABELS:
        raise UsageError(f"{flag}: {len(keys)} labels are too many; name at most {MAX_LABELS}")
    for key in keys:
        if not _LABEL_KEY.fullmatch(key):
            raise UsageError(
                f"{flag}: {key[:80]!r} is no label's key; write one key with no value, such as team"
            )


def check_keys(by: Sequence[str]) -> None:
    for key in by:
        if key != "model" and key not in _KEYS and not key.startswith(LABEL):
            raise UsageError(
                f"--by: {key[:80]!r} is not known; write namespace, model, pod or label:KEY"
            )
    check_label_keys(_labels(by), "--by")


class Tally:
    """Adds up what a `Reading` finds."""

    def __init__(self, by: Sequence[str], namespace: str | None) -> None:
        check_keys(by)
        self._by = list(dict.fromkeys(by))
        self._others = [key for key in self._by if key != "model"]
        self._keys = [_KEYS.get(key) or _label_of(key.removeprefix(LABEL)) for key in self._others]
        self._prefix = f"{namespace}/" if namespace else ""
        self._by_model = "model" in by
        self._rows: dict[tuple[str, ...], list[float]] = {}
        self._unsized_s = 0.0

    def reading(self, since: float, until: float) -> Reading:
        """Empty the tally, and return a reading that fills it."""
        self._rows.clear()
        self._unsized_s = 0.0
        return Reading(since, until, self._add, _labels(self._by))

    def _add(self, tenure: Tenure, held_s: float, measured_s: float, used_s: float) -> None:
        if self._prefix and not tenure.pod.startswith(self._prefix):
            return
        # Plain loops, as a month has a million calls and each comprehension is one more.
        whole, keys = 0.0, []
        for gpu in tenure.gpus:
            whole += gpu.share
        if not whole:
            self._unsized_s += 0 if tenure.gpus else held_s
            return
        for key in self._keys:
            keys.append(key(tenure))
        for gpu in tenure.gpus:
            group = (*keys, gpu.model if self._by_model else "")
            row = self._rows.get(group) or self._new_row(group)
            row[0] += gpu.share * held_s
            row[1] += gpu.share * measured_s
            row[2] += gpu.share / whole * used_s

    def _new_row(self, group: tuple[str, ...]) -> list[float]:
        if len(self._rows) >= MAX_ROWS:
            raise UsageError(
                f"the report would have over {MAX_ROWS:,} rows; ask for one namespace with -n, "
                "for a shorter time, or for fewer keys"
            )
        return self._rows.setdefault(group, [0.0, 0.0, 0.0])

    async def report(self, reading: Reading) -> Report:
        names = [*self._others, "model"]
        places = [names.index(key) for key in self._by]
        items: list[Item] = []
        async for group in sliced_in_order(self._rows, itemgetter(*places)):
            if self._rows[group][0] < _NOTHING_S:
                continue
            booked, measured, used = (round(max(0.0, each) / 3600, 6) for each in self._rows[group])
            items.append(
                {names[place]: group[place] or None for place in places}
                | {"gpu_hours": booked, "measured_gpu_hours": measured}
                | {"used_gpu_hours": used if measured else None}
            )
        return Report(
            since=moment(reading.since),
            until=moment(reading.until),
            items=items,
            unknown=list(unknown_spans(reading)),
            unsized_pod_hours=round(max(0.0, self._unsized_s) / 3600, 6),
            malformed=reading.malformed,
        )


async def read_report(
    bus: Bus,
    since: float,
    until: float,
    by: Sequence[str],
    *,
    now: float,
    namespace: str | None = None,
    books: Books | None = None,
) -> Report:
    """Times are in seconds since 1970."""
    tally = Tally(by, namespace)
    begin = partial(tally.reading, since, min(until, round(now - 0.001, 3)))
    return await tally.report(await read_accounts(bus, now, books, begin))


def unknown_spans(reading: Reading) -> Iterator[Unknown]:
    parts = reading.watched.parts
    for since, until in reading.watched.holes(reading.since, reading.until):
        reason = "not-watched" if parts and parts[0].since <= since else "no-records"
        yield Unknown(since=moment(since), until=moment(until), reason=reason)
    for key, spans in reading.labelled.items():
        for part in parts:
            within = max(part.since, reading.since), min(part.until, reading.until)
            for since, until in spans.holes(*within):
                yield Unknown(since=moment(since), until=moment(until), reason=LABEL + key)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _labels(by: Sequence[str]) -> list[str]:
    return [key.removeprefix(LABEL) for key in by if key.startswith(LABEL)]


def _label_of(key: str) -> Callable[[Tenure], str]:
    return lambda tenure: tenure.labels.get(key, "") if tenure.labels else ""
