"""The console's web server, on loopback."""

import asyncio
import contextlib
import importlib
import secrets
import time
import zlib
from collections.abc import AsyncIterator
from datetime import tzinfo
from functools import partial
from pathlib import Path

from aiohttp import web
from jinja2 import Environment

from gpubus.client.discovery import Access
from gpubus.console.guard import add_headers, guard
from gpubus.console.pages import PAGES
from gpubus.console.readings import Reading
from gpubus.console.source import Source
from gpubus.console.templating import environment
from pipeline.errors import GpubusError, UsageError
from pipeline.http import listening

HOST = "127.0.0.1"


@contextlib.asynccontextmanager
async def serving(
    access: Access, zone: tzinfo, port: int, *, eager: bool = False
) -> AsyncIterator[str]:
    """Gives the address. Unless `eager`, it asks the server nothing until a page is opened."""
    source, secret = Source(access, zone), secrets.token_urlsafe(18)
    show = partial(_show, source, environment(source.palette, zone))
    app = web.Application(middlewares=[guard(secret)])
    app.on_response_prepare.append(add_headers)
    app.router.add_static(f"/{secret}/static", Path(__file__).with_name("static"))
    app.router.add_get(f"/{secret}/use.csv", partial(_download, source))
    for page in PAGES:
        app.router.add_get(f"/{secret}/{'' if page == 'map' else page}", partial(show, page))
    with contextlib.closing(source):
        async with listening(app, HOST, port) as bound:
            if eager:
                source.nodes.begin()
            yield f"http://{HOST}:{bound}/{secret}/"


async def _show(
    source: Source, templates: Environment, page: str, request: web.Request
) -> web.Response:
    if opening := request.headers.get("Sec-Fetch-Mode") == "navigate":
        source.readings.hurry()
    module = importlib.import_module(f"gpubus.console.pages.{page}")
    context, own = await asyncio.gather(module.show(source, request.query), source.own_namespaces())
    shown = [each for each in context.values() if isinstance(each, Reading) and each.at]
    stale = [each for each in shown if each.error]
    context |= {"page": page, "query": request.query, "stale": stale, "own_namespaces": own}
    context["opening"] = opening
    body = templates.get_template(f"{page}.html").render(context).encode()
    # The age of the data is not in the tag, so that a page with nothing new is not sent again.
    tag = f'"{zlib.crc32(body)}-{len(body)}"'
    age = f"{time.time() - min(each.at for each in shown):.0f}" if shown else ""
    headers = {"ETag": tag, "Data-Age": age}
    if request.headers.get("If-None-Match") == tag:
        return web.Response(status=304, headers=headers)
    body = body.replace(b"<body>", f"<body data-tag='{tag}' data-age='{age}'>".encode(), 1)
    return web.Response(body=body, headers=headers, content_type="text/html", charset="utf-8")


async def _download(source: Source, request: web.Request) -> web.Response:
    from gpubus.console.pages.use import csv_file

    try:
        name, text = await csv_file(source, request.query)
    except GpubusError as error:
        return web.Response(status=400 if type(error) is UsageError else 502, text=str(error))
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(text=text, headers=headers, content_type="text/csv")
