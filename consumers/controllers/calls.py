"""Many calls to the API server, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from pipeline.slices import batches

T = TypeVar("T")

AT_ONCE = 16


async def for_each(items: Iterable[T], call: Callable[[T], Awaitable[object]]) -> None:
    for batch in batches(items, AT_ONCE):
        await all_of(map(call, batch))


async def all_of(calls: Iterable[Awaitable[object]]) -> None:
    """None is cancelled when another fails, as its pod might go without a record."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
