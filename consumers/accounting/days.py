"""The calendar days of one time zone."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache


class Days:
    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self._day = lru_cache(maxsize=1024)(self._name_and_end)

    def end(self, at: float) -> float:
        """The next midnight."""
        return self._of(at)[1]

    def parts(self, since: float, seconds: float) -> Iterator[tuple[str, float]]:
        """Each day of a span, with its part of the span from 0 to 1."""
        until = since + seconds
        while True:
            name, end = self._of(since)
            if end >= until:
                yield name, (until - since) / seconds
                return
            yield name, (end - since) / seconds
            since = end

    def _of(self, at: float) -> tuple[str, float]:
        name, end = self._day(datetime.fromtimestamp(at, self._zone).date())
        # Some zones have put their clocks back across midnight, into a day that had ended.
        return name, end if end > at else at + 60

    def _name_and_end(self, day: date) -> tuple[str, float]:
        return str(day), datetime.combine(day + timedelta(days=1), time(), self._zone).timestamp()
