"""How fast the mirror may write."""

import asyncio
import time

from consumers.state.changes import Changes

WRITES_PER_S = 25.0
WRITES_PER_S_IN_A_RUSH = 4.0
_BURST = 50.0
_RUSH_PODS_PER_S = 20


class RateLimiter:
    """A token bucket that fills slowly in a rush of pods: binds need the API server more."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._rate = WRITES_PER_S
        self._tokens = _BURST
        self._filled_at = self._judged_at = time.monotonic()

    def tick(self) -> None:
        now = time.monotonic()
        self._tokens = min(_BURST, self._tokens + (now - self._filled_at) * self._rate)
        self._filled_at = now
        if (elapsed := now - self._judged_at) >= 1:
            rush = len(self._changes.take().pods) > _RUSH_PODS_PER_S * elapsed
            self._rate, self._judged_at = WRITES_PER_S_IN_A_RUSH if rush else WRITES_PER_S, now

    async def turn(self) -> None:
        self.tick()
        self._tokens -= 1
        if self._tokens < 0:
            await asyncio.sleep(-self._tokens / self._rate)
