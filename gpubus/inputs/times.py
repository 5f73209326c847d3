"""Months, dates, times and durations, as people type them. dateutil reads the calendar's forms."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta, timezone
from typing import NamedTuple

from dateutil import parser
from dateutil.relativedelta import relativedelta

from pipeline.errors import UsageError

# pytimeparse2 would also read `03:00`, `11` and `1M` as durations.
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,9}) ?([smhdw]) ?"
_UNIT_WORD = re.compile(r"(?:sec(?:ond)?|min(?:ute)?|h(?:ou)?r|day|week)s?", re.I | re.A)
_CLOCK = re.compile(r"\d:\d\d|\d ?[ap]m\b")
_FORMS = "write it as 90s, 7d, 03:00, 2026-11-03, '2026-11-03 14:30', 2026-11 or 'last month'"
_FUTURE_FORMS = "write it as 2h, 22:00, 'tomorrow 08:00', 'sat 08:00' or '2027-03-04 08:00'"
_LONGEST_DAY_S = 26 * 3600


class Period(NamedTuple):
    """A month, a day, or a moment, which starts and ends at once."""

    start: datetime
    end: datetime


class _Vocabulary(parser.parserinfo):
    """Without these, dateutil would read `1.5h` as 01:30 and `monday` as a day to come."""

    HMS = []  # noqa: RUF012 (dateutil's own class attributes)
    WEEKDAYS = []  # noqa: RUF012


def duration_s(text: str) -> int | None:
    text = _UNIT_WORD.sub(lambda word: word[0][0].lower(), text.strip().removesuffix(" ago"))
    if not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(int(count) * _UNITS_S[unit] for count, unit in re.findall(_PART, text))


def read_period(flag: str, text: str, now: datetime) -> Period:
    """In the time zone of `now`. A date or time that lacks its year or day is the latest past."""
    with _reading(flag, text, _FORMS):
        return _in_range(_period(text[:100], now))


def read_future(flag: str, text: str, now: datetime) -> datetime | None:
    """None for `now`. A time or weekday is the next one, and a date is its midnight."""
    words = " ".join(text[:100].split())
    if words.lower() == "now":
        return None
    with _reading(flag, text, _FUTURE_FORMS):
        if (ahead_s := duration_s(re.sub(r"(?i)^(in |\+)", "", words))) is not None:
            moment = _after(now, -ahead_s if words.endswith(" ago") else ahead_s)
            period = Period(moment, moment)
        else:
            period = _on_the_calendar(_coming_day(words.lower(), now), now, ahead=True)
        if period.end.timestamp() - period.start.timestamp() > _LONGEST_DAY_S:
            raise UsageError(f"is a whole month; {_FUTURE_FORMS}")
        if _in_range(period).start.timestamp() <= now.timestamp():
            raise UsageError(
                f"is in the past, at {period.start:%F %R %Z}; check the date and --timezone, "
                f"or leave {flag} out to begin now"
            )
        return period.start


@contextlib.contextmanager
def _reading(flag: str, text: str, forms: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{flag}: {text[:60]!r} {error}") from None
    except (ValueError, ArithmeticError):
        raise UsageError(f"{flag}: {text[:60]!r} is no duration, date or time; {forms}") from None


def _in_range(period: Period) -> Period:
    if not 1970 < period.start.year < 3000:
        raise UsageError("is out of range; write the year in four digits, after 1970")
    return period


def read_end(flag: str, text: str, now: datetime, start: datetime) -> datetime:
    """The end of a span. From `1 Mar` to `31 Mar`, asked on the 20th, ends this March."""
    end = read_period(flag, text, now).end
    relative = duration_s(text) or re.search("day|month|now", text.lower())
    if relative or end.timestamp() > start.timestamp():
        return end
    tonight = datetime.combine(now, time.max, now.tzinfo)
    has_date = "month" in _parse(_spelt_out(text, now))[1]
    return read_period(flag, text, tonight.replace(month=12, day=31) if has_date else tonight).end


def _period(text: str, now: datetime) -> Period:
    if (ago_s := duration_s(text)) or text.strip().lower() == "now":
        moment = _after(now, -(ago_s or 0))
        return Period(moment, moment)
    return _on_the_calendar(text, now)


def _after(now: datetime, seconds: int) -> datetime:
    return (now.astimezone(UTC) + timedelta(seconds=seconds)).astimezone(now.tzinfo)


def _coming_day(words: str, now: datetime) -> str:
    """With a date in place of `tomorrow`, or of a weekday that has none."""
    words = re.sub(r"^tomorrow\b", f"{now + timedelta(days=1):%F}", words)
    word, _, rest = words.partition(" ")
    if (weekday := parser.parserinfo().weekday(word.removesuffix(","))) is None:
        return words
    if rest and "month" in _parse(_spelt_out(rest, now))[1]:
        if (day := _on_the_calendar(rest, now, ahead=True).start).weekday() != weekday:
            raise UsageError(f"names two days, as {day:%F} is a {day:%A}; leave one out")
        return rest
    days = (weekday - now.weekday()) % 7
    if not days and _on_the_calendar(f"{now:%F} {rest}", now).start <= now:
        days = 7
    return f"{now + timedelta(days=days):%F} {rest}"


def _on_the_calendar(text: str, now: datetime, *, ahead: bool = False) -> Period:
    if zone := _parse(_spelt_out(text, now))[0].tzinfo:
        now = now.astimezone(timezone(zone.utcoffset(None) or timedelta()))
    at, given = _parse(_spelt_out(text, now))
    if "month" not in given:
        at = datetime.combine(now.date() + timedelta(ahead - (at.time() > now.time())), at.time())
    elif "year" not in given:
        # Last week's date is a mistake, and not a plan for next year.
        latest = now + relativedelta(months=6 * ahead)
        at = at.replace(year=latest.year - ((at.month, at.day) > (latest.month, latest.day)))
    at = at.replace(tzinfo=now.tzinfo)
    if "hour" not in given:
        return Period(
            at, at + (relativedelta(days=1) if "day" in given else relativedelta(months=1))
        )
    if at.utcoffset() != at.replace(fold=1).utcoffset():
        raise UsageError(
            f"came twice or never in {now.tzinfo}, as the clocks changed; "
            f"add its offset, as in {at.isoformat(timespec='minutes')}"
        )
    return Period(at, at)


def _spelt_out(text: str, now: datetime) -> str:
    """The text in the forms that dateutil reads."""
    words = " ".join(text.lower().replace("_", " ").split())
    for pattern, plain in (
        (r"^today\b", f"{now:%F}"),
        (r"^yesterday\b", f"{now - timedelta(days=1):%F}"),
        (r"^this\Wmonth$", f"{now:%Y-%m}"),
        (r"^last\Wmonth$", f"{now - relativedelta(months=1):%Y-%m}"),
        (r"^(mon|tue|wed|thu|fri|sat|sun),? (?=\d\d? [a-z]{3} )", ""),  # From kubectl describe.
        (r"^(\d+)\.(\d+)$", r"\1-\2"),  # A month such as 2026.02 is no decimal number.
        (r"(utc|gmt)(?=[+-])", ""),  # dateutil takes UTC+5 to be west of Greenwich.
        (r"(z|utc|gmt)$", "+00:00"),
    ):
        words = re.sub(pattern, plain, words)
    return words


def _parse(words: str) -> tuple[datetime, set[str]]:
    """With the names of the fields that are given. Raises ValueError where dateutil would guess."""
    read = parser.parser(_Vocabulary()).parse
    numeric = re.match(r"\d\d?(\W+)\d\d?\W+\d{4}", words)
    at = read(words, datetime(2000, 1, 1), dayfirst=bool(numeric))
    if numeric and "." not in numeric[1] and (other := read(words, at)).date() != at.date():
        first, second = sorted((at.date(), other.date()))
        raise UsageError(f"can be read in two ways; write {first} or {second}")
    # A field that is given does not change with the default.
    again = read(words, datetime(2004, 3, 3, 3), dayfirst=bool(numeric))
    given = {
        key for key in ("year", "month", "day", "hour") if getattr(at, key) == getattr(again, key)
    }
    if not _is_plain(words, at, given):
        raise ValueError(words)
    return at, given


def _is_plain(words: str, at: datetime, given: set[str]) -> bool:
    """A clock has a colon or am, a year four digits, and a month without a year its name."""
    if "hour" in given and not (_CLOCK.search(words) and ("day" in given) == ("month" in given)):
        return False
    if "year" in given:
        return "month" in given and bool(re.search(rf"(?<!\d){at.year}(\d{{4}})?(?!\d)", words))
    return given == {"hour"} or ("month" in given and f"{at:%b}".lower() in words)
