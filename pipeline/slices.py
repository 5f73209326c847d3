"""Long work on the event loop, in slices, so that the scheduler is answered in between."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

_SLICE_S, _LONGEST_SLICE_S = 0.001, 0.01


async def sliced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn of the loop after each millisecond of making and using them.

    Anything may change in such a turn, so pass a copy of a collection that others edit. On a
    busy loop a slice grows by a quarter of the wait before it, or the work would hardly move.
    """
    pause_at = time.perf_counter() + _SLICE_S
    for item in items:
        yield item
        if (paused_at := time.perf_counter()) > pause_at:
            await pause()
            now = time.perf_counter()
            pause_at = now + min(_SLICE_S + (now - paused_at) / 4, _LONGEST_SLICE_S)


async def run_sliced(steps: Iterable[object]) -> None:
    """Run a generator to its end. It yields wherever it may be paused."""
    async for _ in sliced(steps):
        pass


async def result_of(work: Generator[object, None, T]) -> T:
    """`run_sliced`, for a generator that returns something."""
    results: list[T] = []

    def steps() -> Iterator[object]:
        results.append((yield from work))

    await run_sliced(steps())
    return results[0]


async def sliced_in_order(
    items: Iterable[T], key: Callable[[T], Any] = lambda item: item
) -> AsyncIterator[T]:
    """`sliced(sorted(items, key=key))`, with the sorting in slices too."""
    runs = [sorted(batch, key=key) async for batch in sliced(batches(list(items)))]
    async for item in sliced(heapq.merge(*runs, key=key)):
        yield item


def batches(items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
    """For work that is done on many items at once."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


async def pause() -> None:
    """Let the loop turn. Jobs go on one at a time, so many hold it no longer than one does."""
    async with _turnstile(asyncio.get_running_loop()):
        await asyncio.sleep(0)


@lru_cache(maxsize=1)
def _turnstile(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
