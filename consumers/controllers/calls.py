"""How the evictor calls the API server."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from http import HTTPStatus
from typing import TypeVar

from pipeline.events import MalformedError
from pipeline.kube.client import ApiError
from pipeline.kube.pods import passing
from pipeline.slices import batches

log = logging.getLogger(__name__)

T = TypeVar("T")

AT_ONCE = 16


@contextlib.contextmanager
def if_allowed(what: str) -> Iterator[None]:
    """For a call that spares a job. An outage puts the eviction off, but a refusal must not."""
    try:
        yield
    except (ApiError, MalformedError) as error:
        if isinstance(error, ApiError) and _is_outage(error):
            raise
        log.warning("%s is evicted, though that may fail its job: %s", what, error)


def _is_outage(error: ApiError) -> bool:
    """Somebody's webhook may be down for good."""
    broken = error.status == HTTPStatus.INTERNAL_SERVER_ERROR
    return passing(error) or (broken and "calling webhook" not in str(error))


async def for_each(items: Iterable[T], call: Callable[[T], Awaitable[object]]) -> None:
    for batch in batches(items, AT_ONCE):
        await all_of(map(call, batch))


async def all_of(calls: Iterable[Awaitable[object]]) -> None:
    """None is cancelled when another fails, as its pod might go without a record."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
