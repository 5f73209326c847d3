"""Listening for HTTP."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler
from cachetools import LRUCache

from pipeline.errors import GpubusError, describe
from pipeline.events import MalformedError, encode

MAX_BODY_BYTES = 128 * 2**20
"""Room for 5,000 whole Node objects."""
_PIECE_BYTES = 2**18
_STALLED_S = 60
_CONNECTIONS_KEPT = 4096
_HEADER_BYTES = 2**16
"""A reader's token names their groups, of which some people have hundreds."""


def json_reply(content: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(content), status=status, content_type="application/json")


async def streamed_reply(
    request: web.Request, body: AsyncIterable[bytes], headers: Mapping[str, str]
) -> web.StreamResponse:
    """Sends the body as fast as the caller reads, so that it is never in memory as a whole.

    If the body raises ConnectionError, the reply lacks its last chunk, which clients notice.
    """
    response = web.StreamResponse(headers=headers)
    try:
        await response.prepare(request)
        if request.method != "HEAD":
            async for piece in joined(body):
                async with asyncio.timeout(_STALLED_S):
                    await response.write(piece)
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
    return response


async def joined(parts: AsyncIterable[bytes], least: int = _PIECE_BYTES) -> AsyncIterator[bytes]:
    """Join whole parts into pieces of `least` bytes or more, each for one write."""
    piece, size = [], 0
    async for part in parts:
        piece.append(part)
        size += len(part)
        if size >= least:
            yield b"".join(piece)
            piece, size = [], 0
    if size:
        yield b"".join(piece)


def limited(most_bytes: int) -> Callable[[Handler], Handler]:
    """Refuses a longer body: unread if its length is declared, and else on passing the limit."""

    def around(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if (request.content_length or 0) > most_bytes:
                raise web.HTTPRequestEntityTooLarge(most_bytes, request.content_length or 0)
            return await handler(request.clone(client_max_size=most_bytes))

        return handle

    return around


def short_lived(most_s: float) -> Callable[[Handler], Handler]:
    """A reply ends its connection once that is so old, which no caller can run into.

    A caller keeps its connection to a server that has left its Service. If the server closed that
    only when it stops, a call that is just being sent would fail.
    """
    opened: LRUCache[object, float] = LRUCache(_CONNECTIONS_KEPT)

    def around(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            peer, now = request.get_extra_info("peername"), time.monotonic()
            response = await handler(request)
            if now - opened.setdefault(peer, now) >= most_s:
                del opened[peer]
                response.force_close()
            return response

        return handle

    return around


@web.middleware
async def json_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    """aiohttp's own refusals, in the form that ours have."""
    try:
        return await handler(request)
    except web.HTTPClientError as refusal:
        if refusal.content_type == "application/json":
            raise
        text = f"{request.method} {request.path[:200]}: {refusal.text}"
        if isinstance(refusal, web.HTTPNotFound):
            # nvidia-gpu-scheduler's clients look for the last two keys.
            return json_reply({"error": text, "code": 404, "msg": "api not found"}, 404)
        return json_reply({"error": text}, refusal.status)


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Gives the port, which the system chooses if `port` is 0."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=3, max_field_size=_HEADER_BYTES)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024).start()
        except OSError as error:
            raise GpubusError(
                f"cannot listen on {host}:{port} ({describe(error)}); choose another host or port"
            ) from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        return await request.read()
    except (web.RequestPayloadError, ConnectionError) as error:
        raise MalformedError("its body is cut short or wrongly encoded") from error
