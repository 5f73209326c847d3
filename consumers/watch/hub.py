"""All the watches of one server: their limits, their pace and their end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.metrics import Metrics
from consumers.state.view import View
from consumers.watch.ready import once_ready
from consumers.watch.stream import Stream, WatchFormat
from consumers.watch.table import SourceOf
from consumers.watch.watcher import Watcher
from pipeline.http import json_reply

log = logging.getLogger(__name__)

_WATCH_VALUES = {"true": True, "1": True, "false": False, "0": False}
_PERIOD_S, _LONGEST_PERIOD_S = 0.1, 1.0
_PERIOD_S_PER_WATCHER = 0.005
"""Each round costs a write for every watcher, so many watchers get fewer, larger rounds."""


@dataclass(frozen=True, kw_only=True)
class WatchLimits:
    watchers: int = 500
    behind_s: float = 15.0
    backlog_bytes: int = 64 * 2**20
    """Watchers of one list share their backlogs, so this also bounds them all together."""
    farewell_s: float = 30.0
    """How long a reader that was cut off has to collect its last line."""
    keep_alive_s: float = 5.0


class Hub:
    def __init__(self, view: View, metrics: Metrics, limits: WatchLimits | None = None) -> None:
        self._view = view
        self._metrics = metrics
        self._limits = limits or WatchLimits()
        self._streams: list[Stream] = []
        self._stopped = False

    def handler(
        self, listing: Callable[[View], object], source: SourceOf[Any], wire_format: WatchFormat
    ) -> Handler:
        """Answers with the list or, given `?watch=true`, with a watch of it."""
        stream, answer = Stream(self._view, source, wire_format), once_ready(self._view, listing)
        self._streams.append(stream)

        async def handle(request: web.Request) -> web.StreamResponse:
            watch = _WATCH_VALUES.get(request.query.get("watch", "false").lower())
            if watch is None:
                return _refusal(HTTPStatus.BAD_REQUEST, "watch is neither true nor false; give one")
            if not watch or request.method != "GET" or not self._view.ready:
                return await answer(request)
            return await self._watch(request, stream)

        return handle

    async def run(self) -> None:
        """Feed the watchers until cancelled, and then end their watches."""
        self._stopped = False
        try:
            while True:
                period_s = self._count() * _PERIOD_S_PER_WATCHER
                await asyncio.sleep(min(max(_PERIOD_S, period_s), _LONGEST_PERIOD_S))
                self._drop_stalled(time.monotonic())
                for stream in self._streams:
                    await stream.publish(self._limits.keep_alive_s)
        finally:
            self._stopped = True
            for stream, watcher in self._everyone():
                watcher.end(
                    stream.wire_format.farewell("Stopping", "the server stops; watch again")
                )
                if watcher.blocked:
                    watcher.transport.abort()
            for stream in self._streams:
                stream.close()

    async def _watch(self, request: web.Request, stream: Stream) -> web.StreamResponse:
        if self._stopped or request.transport is None:
            return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server stops; watch again")
        if self._count() >= self._limits.watchers:
            text = f"{self._limits.watchers} watches are open, which is the limit; close some"
            refusal = _refusal(HTTPStatus.TOO_MANY_REQUESTS, text)
            refusal.headers["Retry-After"] = "5"
            return refusal
        headers = {"Content-Type": "application/json", "Cache-Control": "no-cache"}
        response, watcher = web.StreamResponse(headers=headers), Watcher(request.transport)
        response.force_close()
        stream.watchers.add(watcher)
        try:
            with self._metrics.watchers.track_inprogress(), contextlib.suppress(ConnectionError):
                await response.prepare(request)
                async for piece in watcher.pieces():
                    await response.write(piece)
                await response.write_eof()
        finally:
            stream.watchers.remove(watcher)
        return response

    def _drop_stalled(self, now: float) -> None:
        limits = self._limits
        for stream, watcher in self._everyone():
            if watcher.ended_at is not None:
                if now - watcher.ended_at > limits.farewell_s:
                    # The reply then lacks its last chunk, which any HTTP client takes as an error.
                    watcher.transport.abort()
            elif watcher.transport.is_closing():
                watcher.end()
            elif (
                watcher.behind_s(now) > limits.behind_s
                or watcher.backlog_bytes > limits.backlog_bytes
            ):
                text = "this reader fell too far behind and has missed changes; watch again"
                watcher.end(stream.wire_format.farewell("TooSlow", text))
                self._metrics.dropped_watchers.inc()
                peer = watcher.transport.get_extra_info("peername")
                log.warning("cut off the watcher at %s, which reads too slowly", peer)

    def _everyone(self) -> Iterator[tuple[Stream, Watcher]]:
        return ((stream, watcher) for stream in self._streams for watcher in stream.watchers)

    def _count(self) -> int:
        return sum(len(stream.watchers) for stream in self._streams)


def _refusal(status: HTTPStatus, text: str) -> web.Response:
    return json_reply({"error": text}, status)
