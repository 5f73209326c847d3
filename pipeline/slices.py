"""Long work on the event loop, in slices, so that the scheduler is answered in between."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE_S = 0.001


async def sliced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn of the loop after each millisecond of making and using them.

    Anything may change in such a turn, so pass a copy of a collection that others edit.
    """
    pause_at = time.perf_counter() + _SLICE_S
    for item in items:
        yield item
        if time.perf_counter() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.perf_counter() + _SLICE_S


async def run_sliced(steps: Iterable[object]) -> None:
    """Run a generator to its end. It yields wherever it may be paused."""
    async for _ in sliced(steps):
        pass
