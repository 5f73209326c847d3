"""Reads that are too costly to run side by side."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from math import inf

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.security.callers import ForbiddenError, caller_of
from consumers.state.view import View
from pipeline.errors import GpubusError, UsageError
from pipeline.events import MalformedError
from pipeline.http import json_reply

MAX_CALLERS = 8
_MOST_TENANTS = 6
"""Each has one place, and together they leave some to the administrators."""


class NotFoundError(GpubusError):
    """What the caller named does not exist."""


@dataclass
class _Line:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    calls: int = 0


def one_by_one(handler: Handler, most_tenants: float = inf) -> Handler:
    """A tenant's calls wait for each other, so that anybody else waits for at most one of them."""
    lines: dict[str, _Line] = {}

    async def handle(request: web.Request) -> web.StreamResponse:
        if not (tenant := caller_of(request).tenant):
            return await handler(request)
        line = lines.get(tenant) or _Line()
        if line.calls >= MAX_CALLERS or (not line.calls and len(lines) >= most_tenants):
            return _too_many()
        lines[tenant] = line
        line.calls += 1
        try:
            async with line.turn:
                return await handler(request)
        finally:
            line.calls -= 1
            if not line.calls:
                del lines[tenant]

    return handle


def in_turn(answer: Callable[[web.Request], Awaitable[object]]) -> Handler:
    """One call runs, a few wait, and the rest are told to try again."""
    turn, room = asyncio.Lock(), asyncio.Semaphore(MAX_CALLERS)

    async def handle(request: web.Request) -> web.Response:
        if room.locked():
            return _too_many()
        try:
            async with room, turn:
                if request.transport is None:
                    return json_reply({"error": "the caller has left"}, 408)
                return json_reply(await answer(request))
        except (GpubusError, MalformedError) as error:
            statuses: dict[type, int] = {UsageError: 400, ForbiddenError: 403, NotFoundError: 404}
            return json_reply({"error": str(error)}, statuses.get(type(error), 503))

    return one_by_one(handle, _MOST_TENANTS)


def _too_many() -> web.Response:
    return json_reply({"error": "too many such questions at once; try again"}, 429)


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
