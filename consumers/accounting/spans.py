"""Spans of time."""

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SEEN_LATE_S = 0.25
"""Of two ends of one pod, the earlier counts if it is earlier by more than this."""


class Span(NamedTuple):
    since: float
    until: float


class Spans:
    """A union of spans."""

    def __init__(self, spans: Iterable[tuple[float, float]] = ()) -> None:
        self.parts: list[Span] = []
        self.update(spans)

    def update(self, spans: Iterable[tuple[float, float]]) -> None:
        for span in spans:
            self.add(*span)

    def add(self, since: float, until: float) -> None:
        parts, later = self.parts, []
        if parts and parts[-1].since <= since <= parts[-1].until <= until:
            parts[-1] = Span(parts[-1].since, until)
            return
        while parts and parts[-1].until >= since:
            last = parts.pop()
            if last.since > until:
                later.append(last)
            else:
                since, until = min(since, last.since), max(until, last.until)
        parts += (Span(since, until), *later[::-1])

    def end_of(self, at: float) -> float:
        """The end of the part that holds this time, or else the time itself."""
        place = bisect.bisect(self.parts, (at, math.inf))
        return max(at, self.parts[place - 1].until) if place else at

    def covers(self, since: float, until: float) -> bool:
        return self.end_of(since) >= until

    def holes(self, since: float, until: float) -> Iterator[Span]:
        for part in (*self.parts, Span(until, until)):
            if since < (end := min(part.since, until)):
                yield Span(since, end)
            since = max(since, part.until)
