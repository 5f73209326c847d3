"""When a watch of the API server was broken. Times are in seconds since 1970."""

from collections import deque

_GAPS_KEPT = 1000


class Breaks:
    def __init__(self) -> None:
        self.since: float | None = None
        """Set while the watch is broken."""
        self.gaps: deque[tuple[float, float]] = deque(maxlen=_GAPS_KEPT)
        """The breaks that ended in a list, which does not show what happened in between."""
        self.last: tuple[float, float] | None = None
        """The last break that has ended, in a list or not."""
        self.doubt_since: float | None = None
        """Ends from this time on may have been missed or seen late, until the accounts have
        looked through the finished pods."""

    def broke(self, at: float) -> None:
        self.since = self.since or at

    def mended(self, at: float, *, listed: bool) -> None:
        if self.since is not None:
            self.last = self.since, at
            self.doubt(self.since)
            if listed:
                self.gaps.append(self.last)
        self.since = None

    def doubt(self, since: float) -> None:
        self.doubt_since = since if self.doubt_since is None else min(since, self.doubt_since)
