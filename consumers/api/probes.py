"""The probes and the metrics over HTTP."""

import asyncio
import zlib
from importlib.metadata import version

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, gzip_accepted

from consumers.metrics import Metrics
from consumers.state.view import View
from consumers.watch.ready import once_ready
from pipeline.http import json_reply


def probe_routes(view: View, metrics: Metrics) -> list[web.RouteDef]:
    def always(content: object) -> Handler:
        async def handle(_: web.Request) -> web.Response:
            return json_reply(content)

        return handle

    return [
        web.get("/readyz", once_ready(view, lambda _: {"status": "ready"})),
        web.get("/healthz", always({"status": "ok"})),
        web.get("/version", always({"version": version("gpubus")})),
        web.get("/metrics", _exposition(metrics)),
    ]


def _exposition(metrics: Metrics) -> Handler:
    turn = asyncio.Lock()  # However many ask at once, the scheduler waits for one slice only.

    async def handle(request: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        if packed := gzip_accepted(request.headers.get(hdrs.ACCEPT_ENCODING, "")):
            headers["Content-Encoding"] = "gzip"
        async with turn:
            pieces = await metrics.scrape(request.query.getall("name[]", ()))
            body = await asyncio.to_thread(_body, pieces, packed)
        return web.Response(body=body, headers=headers)

    return handle


def _body(pieces: list[bytes], packed: bool) -> bytes:
    """Both steps let go of the interpreter's lock for a large body."""
    text = b"".join(pieces)
    return zlib.compress(text, level=1, wbits=16 + zlib.MAX_WBITS) if packed else text
