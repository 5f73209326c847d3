"""When each fault was in force."""

import contextlib
import math
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass


@dataclass
class Span:
    target: str
    start: float
    end: float = math.inf


class Timeline:
    def __init__(self) -> None:
        self.spans: list[Span] = []

    @contextlib.contextmanager
    def in_force(self, target: str) -> Iterator[Span]:
        span = Span(target, time.monotonic())
        self.spans.append(span)
        try:
            yield span
        finally:
            span.end = time.monotonic()

    @property
    def began_at(self) -> float:
        return self.spans[0].start if self.spans else math.inf

    @property
    def recovered_at(self) -> float:
        """When the last fault was lifted. Infinite while one is in force."""
        return max((span.end for span in self.spans), default=-math.inf)

    def calm_for(self, seconds: float, start: float) -> float:
        """When so many seconds from `start` on will have passed. Each fault begins them again."""
        for span in sorted(self.spans, key=lambda span: span.start):
            if span.start <= start + seconds:
                start = max(start, span.end)
        return start + seconds

    def touches(self, start: float, end: float, targets: Container[str]) -> bool:
        """Whether a fault of one of these was in force at some time in between."""
        return any(
            span.start <= end and start <= span.end and span.target in targets
            for span in self.spans
        )
