"""GPU-hours for a span of time, added up by some keys. A public format: see docs/accounts.md."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from functools import partial
from operator import itemgetter

from msgspec import Struct, field

from consumers.accounting.books import Books
from consumers.accounting.days import Days
from consumers.accounting.reading import Reading, read_accounts
from consumers.accounting.spans import Spans
from consumers.explain.sight import EVERYTHING, Sight
from pipeline.accounts import Owner, Tenure
from pipeline.bus.base import Bus
from pipeline.errors import UsageError
from pipeline.slices import sliced, sliced_in_order

MAX_ROWS = 100_000
MAX_LABELS = 16
LABEL = "label:"
NO_OWNERS = "no-owners"
_NOTHING_S = 1e-6
"""A row with less time than this is only a rounding error, and is left out."""
_LABEL_KEY = re.compile(
    r"(?:[a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?", re.ASCII
)
_NOBODY = Owner()
_BELOW = "\0"
"""Joins the names of a team's path. It sorts a team's children straight after it."""


def _namespace(tenure: Tenure) -> str:
    return tenure.pod.partition("/")[0]


def _job(tenure: Tenure) -> str:
    job = (tenure.owner or _NOBODY).job
    return f"{_namespace(tenure)}/{job}" if job else tenure.pod


_KEYS: dict[str, Callable[[Tenure], str]] = {
    "namespace": _namespace,
    "pod": lambda tenure: tenure.pod,
    "team": lambda tenure: _BELOW.join((tenure.owner or _NOBODY).team) or _namespace(tenure),
    "user": lambda tenure: (tenure.owner or _NOBODY).user,
    "job": _job,
}
_PARTS = ("day", "model")
"""The keys that divide one pod's hours."""

Item = dict[str, str | float | None]
"""The keys, and `gpu_hours`, `measured_gpu_hours`, `used_gpu_hours`, `guaranteed_gpu_hours` and
`borrowed_gpu_hours`. With `team` comes `parent`, the path of the team that has these hours too."""


class Unknown(Struct, kw_only=True):
    """A span for which the report may lack something."""

    since: datetime = field(name="from")
    until: datetime = field(name="to")
    reason: str
    """`no-records`, `not-watched`, `label:KEY` for a label that was not being recorded, or
    `no-owners` where teams, people, jobs and guarantees were not."""


class Report(Struct, kw_only=True):
    since: datetime = field(name="from")
    until: datetime = field(name="to")
    items: list[Item]
    unknown: list[Unknown]
    unsized_pod_hours: float = 0.0
    """Hours of pods whose cards the server never knew. They are in no item."""
    malformed: int = 0
    namespaces: list[str] | None = None
    """Those whose hours it has, unless it has everybody's."""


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
        if key not in _PARTS and key not in _KEYS and not key.startswith(LABEL):
            raise UsageError(
                f"--by: {key[:80]!r} is not known; "
                "write namespace, team, user, job, pod, model, day or label:KEY"
            )
    check_label_keys(_labels(by), "--by")


class Tally:
    """Adds up what a `Reading` finds."""

    def __init__(self, by: Sequence[str], sight: Sight, zone: tzinfo) -> None:
        check_keys(by)
        self._by = list(dict.fromkeys(by))
        self._others = [key for key in self._by if key not in _PARTS]
        self._keys = [_KEYS.get(key) or _label_of(key.removeprefix(LABEL)) for key in self._others]
        self._namespaces = sight.namespaces
        self._by_model = "model" in by
        self._days = Days(zone) if "day" in by else None
        self._rows: dict[tuple[str, ...], list[float]] = {}
        self._unsized_s = 0.0

    def reading(self, since: float, until: float) -> Reading:
        """Empty the tally, and return a reading that fills it."""
        self._rows.clear()
        self._unsized_s = 0.0
        owners, labels = not {"team", "user", "job"}.isdisjoint(self._by), _labels(self._by)
        if self._days:
            return Reading(since, until, self._add_days, labels, self._days.end, owners=owners)
        return Reading(since, until, self._add, labels, owners=owners)

    def _add_days(
        self,
        tenure: Tenure,
        held_s: float,
        measured_s: float,
        used_s: float,
        guaranteed_s: float,
        since: float,
    ) -> None:
        assert self._days
        for day, part in self._days.parts(since, abs(held_s)):
            amounts = held_s * part, measured_s * part, used_s * part, guaranteed_s * part
            self._add(tenure, *amounts, since, day)

    def _add(
        self,
        tenure: Tenure,
        held_s: float,
        measured_s: float,
        used_s: float,
        guaranteed_s: float,
        _since: float,
        day: str = "",
    ) -> None:
        if self._namespaces is not None and _namespace(tenure) not in self._namespaces:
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
            group = (*keys, day, gpu.model if self._by_model else "")
            row = self._rows.get(group) or self._new_row(group)
            row[0] += gpu.share * held_s
            row[1] += gpu.share * measured_s
            row[2] += gpu.share / whole * used_s
            row[3] += gpu.share * guaranteed_s

    def _new_row(self, group: tuple[str, ...]) -> list[float]:
        if len(self._rows) >= MAX_ROWS:
            raise UsageError(
                f"the report would have over {MAX_ROWS:,} rows; ask for one namespace with -n, "
                "for a shorter time, or for fewer keys"
            )
        return self._rows.setdefault(group, [0.0, 0.0, 0.0, 0.0])

    async def _add_to_parents(self) -> None:
        place = self._others.index("team")
        own = [(group, tuple(row)) async for group, row in sliced(self._rows.items())]
        async for group, amounts in sliced(own):
            team = group[place]
            while team := team.rpartition(_BELOW)[0]:
                above = (*group[:place], team, *group[place + 1 :])
                row = self._rows.get(above) or self._new_row(above)
                row[:] = map(sum, zip(row, amounts, strict=True))

    async def report(self, reading: Reading) -> Report:
        if "team" in self._by:
            await self._add_to_parents()
        names = [*self._others, *_PARTS]
        places = [names.index(key) for key in self._by]
        items: list[Item] = []
        async for group in sliced_in_order(self._rows, itemgetter(*places)):
            if self._rows[group][0] < _NOTHING_S:
                continue
            items.append(_item({names[place]: group[place] for place in places}, self._rows[group]))
        unknown = list(unknown_spans(reading))
        if reading.owners or any(row[3] for row in self._rows.values()):
            unknown += _unrecorded(reading, reading.with_owners, NO_OWNERS)
        return Report(
            since=moment(reading.since),
            until=moment(reading.until),
            items=items,
            unknown=unknown,
            unsized_pod_hours=round(max(0.0, self._unsized_s) / 3600, 6),
            malformed=reading.malformed,
            namespaces=None if self._namespaces is None else sorted(self._namespaces),
        )


def _item(keys: dict[str, str], row: list[float]) -> Item:
    item: Item = {key: value or None for key, value in keys.items()}
    if "team" in keys:
        *above, item["team"] = keys["team"].split(_BELOW)
        item["parent"] = "/".join(above) or None
    booked, measured, used, guaranteed = (round(max(0.0, each) / 3600, 6) for each in row)
    return item | {
        "gpu_hours": booked,
        "measured_gpu_hours": measured,
        "used_gpu_hours": used if measured else None,
        "guaranteed_gpu_hours": min(booked, guaranteed),
        "borrowed_gpu_hours": round(max(0.0, booked - guaranteed), 6),
    }


async def read_report(
    bus: Bus,
    since: float,
    until: float,
    by: Sequence[str],
    *,
    now: float,
    sight: Sight = EVERYTHING,
    books: Books | None = None,
    zone: tzinfo = UTC,
) -> Report:
    """Times are in seconds since 1970. The zone says where days end."""
    tally = Tally(by, sight, zone)
    begin = partial(tally.reading, since, min(until, round(now - 0.001, 3)))
    return await tally.report(await read_accounts(bus, now, books, begin))


def unknown_spans(reading: Reading) -> Iterator[Unknown]:
    parts = reading.watched.parts
    for since, until in reading.watched.holes(reading.since, reading.until):
        reason = "not-watched" if parts and parts[0].since <= since else "no-records"
        yield Unknown(since=moment(since), until=moment(until), reason=reason)
    for key, spans in reading.labelled.items():
        yield from _unrecorded(reading, spans, LABEL + key)


def _unrecorded(reading: Reading, recorded: Spans, reason: str) -> Iterator[Unknown]:
    for part in reading.watched.parts:
        within = max(part.since, reading.since), min(part.until, reading.until)
        for since, until in recorded.holes(*within):
            yield Unknown(since=moment(since), until=moment(until), reason=reason)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _labels(by: Sequence[str]) -> list[str]:
    return [key.removeprefix(LABEL) for key in by if key.startswith(LABEL)]


def _label_of(key: str) -> Callable[[Tenure], str]:
    return lambda tenure: tenure.labels.get(key, "") if tenure.labels else ""
