"""The pace of the leader's periodic loops."""

import asyncio
import time
from collections.abc import AsyncIterator

from consumers.state.view import View


async def rounds(view: View, period_s: float) -> AsyncIterator[float]:
    """The monotonic time after each period, while the view is ready."""
    while True:
        await asyncio.sleep(period_s)
        if view.ready:
            yield time.monotonic()
