"""Reads that are too costly to run side by side."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from datetime import datetime

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.security.callers import ForbiddenError, caller_of
from consumers.state.view import View
from pipeline.errors import GpubusError, UsageError
from pipeline.events import MalformedError
from pipeline.http import json_reply

MAX_CALLERS = 8
_MOST_TENANTS, _MOST_OF_ONE = 6, 3
"""So no tenant takes all the places, and tenants together leave some to the administrators."""


class NotFoundError(GpubusError):
    """What the caller named does not exist."""


def in_turn(answer: Callable[[web.Request], Awaitable[object]]) -> Handler:
    """One call runs, a few wait, and the rest are told to try again."""
    turn, room = asyncio.Lock(), asyncio.Semaphore(MAX_CALLERS)
    tenants: list[str] = []

    async def handle(request: web.Request) -> web.Response:
        tenant = caller_of(request).tenant
        crowded = tenant and (
            len(tenants) >= _MOST_TENANTS or tenants.count(tenant) >= _MOST_OF_ONE
        )
        if room.locked() or crowded:
            return json_reply({"error": "too many such questions at once; try again"}, 429)
        if tenant:
            tenants.append(tenant)
        try:
            async with room, turn:
                if request.transport is None:
                    return json_reply({"error": "the caller has left"}, 408)
                return json_reply(await answer(request))
        except (GpubusError, MalformedError) as error:
            statuses: dict[type, int] = {UsageError: 400, ForbiddenError: 403, NotFoundError: 404}
            return json_reply({"error": str(error)}, statuses.get(type(error), 503))
        finally:
            if tenant:
                tenants.remove(tenant)

    return handle


def require_ready(view: View) -> None:
    if waits := view.waiting_for:
        raise GpubusError(f"still waiting for {' and '.join(waits)}")


def whole_number(request: web.Request, key: str, default: int, most: int, least: int = 1) -> int:
    text = request.query.get(key, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most):
        raise UsageError(f"{key} is {text[:40]!r}; write a whole number from {least} to {most}")
    return int(text)


def moment_in(request: web.Request, key: str) -> float | None:
    """The query parameter's time, in seconds since 1970."""
    if (text := request.query.get(key)) is None:
        return None
    with contextlib.suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo and 1970 < moment.year < 3000:
            return moment.timestamp()
    raise UsageError(f"{key} is {text[:40]!r}; write a time such as 2026-11-01T00:00:00Z")
