"""Months, dates, times and durations, as people type them."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from pipeline.errors import UsageError

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,9}) ?([smhdw]) ?"
_UNIT_WORD = re.compile(r"(?:sec(?:ond)?|min(?:ute)?|h(?:ou)?r|day|week)s?", re.I | re.A)
_OFFSET = r"(?:utc|gmt)?([+-])(\d\d?)(?::?(\d\d))?"
_CLOCK = re.compile(
    r"(?:(.*?)(?: at | |(?<=\d)t))??(\d\d?(?::\d\d(?::\d\d(?:\.\d+)?)?)? ?[ap]m"
    rf"|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?) ?(z|utc|gmt|{_OFFSET})?",
    re.ASCII,
)
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I%p", "%I:%M%p", "%I:%M:%S%p")
_MONTHS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y", "%Y %b", "%Y %B")
_DAYS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_FORMS = "write it as 90s, 7d, 03:00, 2026-11-03, '2026-11-03 14:30', 2026-11 or 'last month'"


class Period(NamedTuple):
    """A month or a day. A moment starts and ends at once."""

    start: datetime
    end: datetime


def duration_s(text: str) -> int | None:
    text = _UNIT_WORD.sub(lambda word: word[0][0].lower(), text.strip().removesuffix(" ago"))
    if not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(int(count) * _UNITS_S[unit] for count, unit in re.findall(_PART, text))


def read_zone(name: str) -> tzinfo:
    text = name.strip().lower().replace(" ", "_")
    with contextlib.suppress(ValueError):
        if zone := _fixed_zone(text):
            return zone
    for known in available_timezones():
        if known.lower() == text:
            return ZoneInfo(known)
    raise UsageError(
        f"--timezone: {name[:60]!r} is not known; write it as Europe/Berlin, UTC or +05:30"
    )


def read_period(flag: str, text: str, now: datetime) -> Period:
    """In the time zone of `now`. A date or time that lacks its year or day is the latest past."""
    words = " ".join(text[:100].lower().split())
    try:
        period = _period(words, now, duration_s(text[:100]))
        if period and not 1970 < period.start.year < 3000:
            raise UsageError("is out of range; write the year in four digits, after 1970")
    except UsageError as error:
        raise UsageError(f"{flag}: {text[:60]!r} {error}") from None
    except (ValueError, OverflowError):
        period = None
    if period is None:
        raise UsageError(f"{flag}: {text[:60]!r} is no duration, date or time; {_FORMS}")
    return period


def read_end(flag: str, text: str, now: datetime, start: datetime) -> datetime:
    """`1 Mar` to `31 Mar`, asked on the 20th, ends this March and not last year's."""
    end, words = read_period(flag, text, now).end, " ".join(text.lower().split())
    if end.timestamp() > start.timestamp() or duration_s(text) or re.search("day|month|now", words):
        return end
    clock, tonight = _CLOCK.fullmatch(words), datetime.combine(now, time.max, now.tzinfo)
    latest = tonight if clock and not clock[1] else tonight.replace(month=12, day=31)
    return read_period(flag, text, latest).end


def _period(words: str, now: datetime, ago_s: int | None) -> Period | None:
    if ago_s or words == "now":
        moment = (now.astimezone(UTC) - timedelta(seconds=ago_s or 0)).astimezone(now.tzinfo)
        return Period(moment, moment)
    # kubectl describe writes a weekday, and kubectl logs writes nanoseconds.
    words = re.sub(r"^(?:mon|tue|wed|thu|fri|sat|sun),? (?=\d\d? [a-z]{3} )", "", words)
    if match := _CLOCK.fullmatch(re.sub(r"(:\d\d\.\d{6})\d+", r"\1", words)):
        at = _moment(match[1], match[2], match[3], now)
        return Period(at, at) if at else None
    if first := _month(words, now.date()):
        after = (first + timedelta(days=31)).replace(day=1)
    elif first := _day(words, now.date()):
        after = first + timedelta(days=1)
    else:
        return None
    return Period(*(datetime.combine(day, time(), now.tzinfo) for day in (first, after)))


def _moment(day_text: str | None, clock: str, zone: str | None, now: datetime) -> datetime | None:
    now = now.astimezone(_fixed_zone(zone)) if zone else now
    at = next(_parsed(clock.replace(" ", ""), _CLOCKS), None)
    day = _day(day_text, now.date()) if day_text else now.date()
    if at is None or day is None:
        return None
    if not day_text and at.time() > now.time():
        day -= timedelta(days=1)
    moment = datetime.combine(day, at.time(), now.tzinfo)
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise UsageError(
            f"came twice or never in {now.tzinfo}, as the clocks changed; "
            f"add its offset, as in {moment.isoformat(timespec='minutes')}"
        )
    return moment


def _month(words: str, today: date) -> date | None:
    first, parts = today.replace(day=1), _parts(words)
    if parts in ("this month", "last month"):
        return first if parts == "this month" else (first - timedelta(days=1)).replace(day=1)
    found = next(_parsed(parts, _MONTHS), None)
    return found.date() if found else _latest(parts, ("%b %Y", "%B %Y"), today)


def _day(words: str, today: date) -> date | None:
    if words in ("today", "yesterday"):
        return today - timedelta(days=words == "yesterday")
    parts = _parts(words)
    if re.fullmatch(r"\d\d? \d\d? \d{4}", parts):
        orders = ("%d %m %Y",) if "." in words else ("%d %m %Y", "%m %d %Y")
        days = sorted({each.date() for each in _parsed(parts, orders)})
        if len(days) > 1:
            raise UsageError(f"can be read in two ways; write {days[0]} or {days[1]}")
        return days[0] if days else None
    if parts.isdigit() and len(parts) != 8:  # strptime would make a day of 202611.
        return None
    found = next(_parsed(parts, _DAYS), None)
    return found.date() if found else _latest(parts, _DAYS[2:], today)


def _latest(parts: str, forms: tuple[str, ...], today: date) -> date | None:
    years = (today.year, today.year - 1)
    days = (each.date() for year in years for each in _parsed(f"{parts} {year}", forms))
    return next((day for day in days if day <= today), None)


def _parts(words: str) -> str:
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", re.sub(r"\bsept\b", "sep", words))
    return " ".join(re.sub(r"[-/.,_]", " ", words).split())


def _parsed(text: str, forms: tuple[str, ...]) -> Iterator[datetime]:
    for form in forms:
        with contextlib.suppress(ValueError):
            yield datetime.strptime(text, form)


def _fixed_zone(text: str) -> tzinfo | None:
    if text in ("z", "utc", "gmt"):
        return UTC
    if match := re.fullmatch(_OFFSET, text, re.ASCII):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    return None
