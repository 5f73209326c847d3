"""Answers that have to wait until the view is whole."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.state.view import View
from pipeline.events import encode
from pipeline.http import json_reply, streamed_reply


@dataclass(frozen=True)
class LongList:
    """A JSON object with a list whose items are made while it is sent."""

    items: AsyncIterable[object]
    header: Mapping[str, object] = field(default_factory=dict)
    key: str = "items"


def once_ready(view: View, content: Callable[[View], object]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        if waits := view.waiting_for:
            return json_reply({"error": f"still waiting for {' and '.join(waits)}"}, 503)
        if isinstance(answer := content(view), LongList):
            headers = {"Content-Type": "application/json"}
            return await streamed_reply(request, _text(view, answer), headers)
        return json_reply(answer)

    return handle


async def _text(view: View, listing: LongList) -> AsyncIterator[bytes]:
    yield encode({**listing.header, listing.key: []}).removesuffix(b"]}")
    comma, resets = b"", view.agents.resets
    async for item in listing.items:
        yield comma + encode(item)
        comma = b","
    if view.agents.resets != resets:  # A client would take missing items for deleted.
        raise ConnectionAbortedError("the bus was replaced during the list")
    yield b"]}"
