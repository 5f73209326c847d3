"""When a watch of the API server was broken. Times are in seconds since 1970."""

from collections import deque

_GAPS_KEPT = 1000


class Breaks:
    def __init__(self) -> None:
        self.since: float | None = None
        """Set while the watch is broken."""
        self.gaps: deque[tuple[float, float]] = deque(maxlen=_GAPS_KEPT)
        """The breaks that ended in a list, which does not show what happened in between."""

    def broke(self, at: float) -> None:
        self.since = self.since or at

    def mended(self, at: float, *, listed: bool) -> None:
        if listed and self.since is not None:
            self.gaps.append((self.since, at))
        self.since = None
