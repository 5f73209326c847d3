"""The probes and the metrics over HTTP."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib.metadata import version

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, gzip_accepted

from consumers.metrics import Metrics
from consumers.state.view import View
from consumers.watch.ready import once_ready
from pipeline.http import joined, json_reply, streamed_reply


def always(content: object) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return json_reply(content)

    return handle


def probe_routes(view: View, metrics: Metrics) -> list[web.RouteDef]:
    return [
        web.get("/readyz", once_ready(view, lambda _: {"status": "ready"})),
        web.get("/healthz", always({"status": "ok"})),
        web.get("/version", always({"version": version("gpubus")})),
        web.get("/metrics", partial(_exposition, metrics)),
    ]


def webhook_probe(view: View, ready: Callable[[], bool]) -> web.RouteDef:
    """The chart's readiness probe."""

    async def handle(_: web.Request) -> web.Response:
        return json_reply({"waiting_for": view.waiting_for}, 200 if ready() else 503)

    return web.get("/readyz/webhook", handle)


async def _exposition(metrics: Metrics, request: web.Request) -> web.StreamResponse:
    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    body = metrics.exposition(request.query.getall("name[]", ()))
    if gzip_accepted(request.headers.get(hdrs.ACCEPT_ENCODING, "")):
        headers["Content-Encoding"], body = "gzip", _gzipped(body)
    return await streamed_reply(request, body, headers)


async def _gzipped(text: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """In a thread, where zlib lets go of the interpreter's lock."""
    packer = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)
    async for piece in joined(text, 2**21):  # Each costs turns of the loop, which may be busy.
        yield await asyncio.to_thread(packer.compress, piece)
    yield packer.flush()
