"""Answers that have to wait until the view is whole."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.state.view import View
from pipeline.http import json_reply


def once_ready(view: View, content: Callable[[View], object]) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        if waits := view.waiting_for:
            return json_reply({"error": f"still waiting for {' and '.join(waits)}"}, 503)
        return json_reply(content(view))

    return handle
