"""The routes under `/v1/accounts`, for `gpubus accounts`. See docs/api.md."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from datetime import datetime
from typing import TypeVar

from aiohttp import web
from msgspec import Struct, field

from consumers.accounting.backup import covered, exported, store
from consumers.accounting.books import Books
from consumers.accounting.report import moment
from consumers.accounting.witness import Loss, Witness
from consumers.api.accounts import Accountant
from pipeline.accounts import Imported, Seconds
from pipeline.bus.base import MAX_RECORD_BYTES, Bus
from pipeline.errors import GpubusError, UsageError
from pipeline.events import MalformedError, decode
from pipeline.http import json_reply, read_body, streamed_reply

log = logging.getLogger(__name__)

T = TypeVar("T")


class Coverage(Struct):
    spans: list[tuple[Seconds, Seconds]]
    """In seconds since 1970, as the records have them."""


class LostSpan(Struct, kw_only=True):
    since: datetime = field(name="from")
    until: datetime = field(name="to")


class LostSpans(Struct):
    items: list[LostSpan]


def lost_spans(losses: Iterable[Loss]) -> list[LostSpan]:
    return [LostSpan(since=moment(each.since), until=moment(each.until)) for each in losses]


class Backups:
    def __init__(self, accountant: Accountant, bus: Bus, books: Books) -> None:
        self._accountant = accountant
        self._bus = bus
        self._books = books
        self._exporting = asyncio.Lock()

    async def export(self, request: web.Request) -> web.StreamResponse:
        if self._exporting.locked():
            return json_reply({"error": "another export is running; try again"}, 429)
        async with self._exporting:
            try:
                async with self._accountant.reading():
                    lines = exported(self._bus, self._books)
                    # The second line needs the topic, so a refusal to read it is still a status.
                    first = await anext(lines) + await anext(lines)
            except GpubusError as error:
                return json_reply({"error": str(error)}, 503)

            async def body() -> AsyncIterator[bytes]:
                yield first
                try:
                    async for line in lines:
                        yield line
                except GpubusError as error:
                    log.warning("an export was cut short: %s", error)
                    raise ConnectionError from error

            async with contextlib.aclosing(lines):
                return await streamed_reply(request, body(), {"Content-Type": "application/jsonl"})

    async def coverage(self, _: web.Request) -> Coverage:
        async with self._accountant.reading():
            return Coverage([*await covered(self._bus, self._books)])

    async def store_piece(self, request: web.Request) -> dict[str, object]:
        await store(self._bus, await _body(request, Imported))
        return {}


async def fill(witness: Witness | None, request: web.Request) -> LostSpans:
    """Answers with what is still lost."""
    spans = (await _body(request, Coverage)).spans
    return LostSpans(lost_spans(await witness.fill(spans) if witness else []))


async def accept(witness: Witness | None, request: web.Request) -> LostSpans:
    """Answers with what was lost."""
    await _body(request, dict[str, object])
    return LostSpans(lost_spans(await witness.accept() if witness else []))


async def _body(request: web.Request, kind: type[T]) -> T:
    # A server on loopback checks no caller. A browser names the page in `Origin`, and sends
    # this type to another site only after a preflight, which nothing here answers.
    if "Origin" in request.headers or request.content_type != "application/json":
        raise UsageError(
            "no web page may change the accounts; send application/json, and no Origin"
        )
    try:
        body = await read_body(request.clone(client_max_size=2 * MAX_RECORD_BYTES))
        return decode(body, kind, deep=False)
    except MalformedError as error:
        raise UsageError(f"the body cannot be read ({error}); use gpubus accounts") from error
