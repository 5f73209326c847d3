"""All the watches of one server: their limits, their pace and their end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.metrics import Metrics
from consumers.security.callers import Caller, asked_of, caller_of
from consumers.state.view import View
from consumers.watch.stream import Stream, WatchFormat
from consumers.watch.table import SourceOf
from consumers.watch.watcher import Watcher
from pipeline.http import json_reply

log = logging.getLogger(__name__)

_WATCH_VALUES = {"true": True, "1": True, "false": False, "0": False}
_PERIOD_S, _LONGEST_PERIOD_S = 0.1, 1.0
_PERIOD_S_PER_WATCHER = 0.005
"""Each round costs a write for every watcher, so many watchers get fewer, larger rounds."""
_MOST_WATCHERS = 500
_MOST_OF_TENANTS, _MOST_OF_ONE = 400, 32
_BEHIND_S = 15.0
_BACKLOG_BYTES = 64 * 2**20
"""Watchers of one list share their backlogs, so this also bounds them all together."""
_FAREWELL_S = 30.0
"""How long a reader that was cut off has to collect its last line."""
_KEEP_ALIVE_S = 5.0


class Hub:
    def __init__(self, view: View, metrics: Metrics) -> None:
        self.view = view
        self._metrics = metrics
        self._streams: list[Stream] = []
        self._tenants: list[str] = []
        """One entry for each watch that a tenant has."""
        self._stopped = False

    def handler(self, answer: Handler, source: SourceOf[Any], wire_format: WatchFormat) -> Handler:
        """Gives the list that `answer` does or, given `?watch=true`, a watch of it."""
        stream = Stream(self.view, source, wire_format)
        self._streams.append(stream)

        async def handle(request: web.Request) -> web.StreamResponse:
            watch = _WATCH_VALUES.get(request.query.get("watch", "false").lower())
            if watch is None:
                return json_reply({"error": "watch is neither true nor false; give one"}, 400)
            if not watch or request.method != "GET" or not self.view.ready:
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
                    await stream.publish(_KEEP_ALIVE_S)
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
            return json_reply({"error": "the server stops; watch again"}, 503)
        caller = caller_of(request)
        if limit := self._limit_reached(caller.tenant):
            text = f"{limit} watches are open, which is the limit; close some"
            refusal = json_reply({"error": text}, 429)
            refusal.headers["Retry-After"] = "5"
            return refusal
        headers = {"Content-Type": "application/json", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)
        watcher = Watcher(request.transport, asked_of(request))
        response.force_close()
        stream.watchers.add(watcher)
        if caller.tenant:
            self._tenants.append(caller.tenant)
        checking = asyncio.create_task(_end_when_lapsed(caller, watcher, stream.wire_format))
        try:
            with self._metrics.watchers.track_inprogress(), contextlib.suppress(ConnectionError):
                await response.prepare(request)
                async for piece in watcher.pieces():
                    await response.write(piece)
                await response.write_eof()
        finally:
            checking.cancel()
            stream.watchers.remove(watcher)
            if caller.tenant:
                self._tenants.remove(caller.tenant)
        return response

    def _limit_reached(self, tenant: str | None) -> int | None:
        counts = [(self._count(), _MOST_WATCHERS)]
        if tenant:
            counts += [
                (len(self._tenants), _MOST_OF_TENANTS),
                (self._tenants.count(tenant), _MOST_OF_ONE),
            ]
        return next((most for count, most in counts if count >= most), None)

    def _drop_stalled(self, now: float) -> None:
        for stream, watcher in self._everyone():
            if watcher.ended_at is not None:
                if now - watcher.ended_at > _FAREWELL_S:
                    # The reply then lacks its last chunk, which any HTTP client takes as an error.
                    watcher.transport.abort()
            elif watcher.transport.is_closing():
                watcher.end()
            elif watcher.behind_s(now) > _BEHIND_S or watcher.backlog_bytes > _BACKLOG_BYTES:
                text = "this reader fell too far behind and has missed changes; watch again"
                watcher.end(stream.wire_format.farewell("TooSlow", text))
                self._metrics.dropped_watchers.inc()
                peer = watcher.transport.get_extra_info("peername")
                log.warning("cut off the watcher at %s, which reads too slowly", peer)

    def _everyone(self) -> Iterator[tuple[Stream, Watcher]]:
        return ((stream, watcher) for stream in self._streams for watcher in stream.watchers)

    def _count(self) -> int:
        return sum(len(stream.watchers) for stream in self._streams)


async def _end_when_lapsed(caller: Caller, watcher: Watcher, wire_format: WatchFormat) -> None:
    if caller.lapsed:
        watcher.end(wire_format.farewell("Forbidden", await caller.lapsed()))
