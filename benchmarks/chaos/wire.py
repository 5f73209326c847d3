"""The network between the servers and the API server, on which some calls can be trapped."""

import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple
from weakref import WeakSet

import aiohttp
from aiohttp import web

from benchmarks.audit import Json
from gpubus.local.control_plane import ControlPlane
from gpubus.local.process import HOST
from pipeline.events import decode
from pipeline.http import listening

BINDING, EVICTION = "binding", "eviction"


class Reply(NamedTuple):
    status: int
    body: bytes


@dataclass(frozen=True)
class Call:
    """A Binding or an Eviction."""

    sender: str
    body: Json
    deliver: Callable[[], Awaitable[Reply | None]]
    """Passes it on. None if the API server gives no answer."""


Trap = Callable[[Call], Awaitable[Reply | None]]
"""Returns what the sender is told. On None its connection is reset."""


class Wire:
    def __init__(self, plane: ControlPlane) -> None:
        self.landed: list[tuple[float, str]] = []
        """When each successful Binding was answered, and which server had sent it."""
        self._plane = plane
        self._traps: dict[str, list[Trap]] = {BINDING: [], EVICTION: []}
        self._watches: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._session = aiohttp.ClientSession(
            f"https://{HOST}:{plane.port}",
            connector=aiohttp.TCPConnector(
                ssl=ssl.create_default_context(cafile=plane.cert_file), limit=512
            ),
            timeout=aiohttp.ClientTimeout(connect=60, sock_read=90),
        )

    async def aclose(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def entrance(self, sender: str, port: int) -> AsyncIterator[None]:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._plane.cert_file, self._plane.key_file)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", partial(self._handle, sender))
        async with listening(app, HOST, port, tls):
            try:
                yield
            finally:
                for watch in self._watches:  # Or the listener would wait for them.
                    watch.close()

    @contextlib.contextmanager
    def trapping(self, trap: Trap, kind: str = BINDING) -> Iterator[None]:
        """While several traps are set, the newest gets each call."""
        self._traps[kind].append(trap)
        try:
            yield
        finally:
            self._traps[kind].remove(trap)

    async def _handle(self, sender: str, request: web.Request) -> web.StreamResponse:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            body = await request.read()
            if "watch" in request.query:
                return await self._stream(request)
            deliver = partial(self._call, request, body)
            last = "" if "dryRun" in request.query else request.path.rpartition("/")[2]
            if last == BINDING:
                deliver = partial(self._bind, sender, request, body)
            if traps := self._traps.get(last):
                reply = await traps[-1](Call(sender, decode(body, dict[str, Any]), deliver))
            else:
                reply = await deliver()
            if reply:
                kind = "application/json"
                return web.Response(status=reply.status, body=reply.body, content_type=kind)
        if request.transport:
            request.transport.abort()
        return web.Response(status=HTTPStatus.BAD_GATEWAY)

    async def _bind(self, sender: str, request: web.Request, body: bytes) -> Reply | None:
        reply = await self._call(request, body)
        if reply and reply.status == HTTPStatus.CREATED:
            self.landed.append((time.monotonic(), sender))
        return reply

    async def _call(self, request: web.Request, body: bytes) -> Reply | None:
        try:
            async with self._open(request, body) as answer:
                return Reply(answer.status, await answer.read())
        except (aiohttp.ClientError, OSError):
            return None

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        async with self._open(request, b"") as answer:
            self._watches.add(answer)
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response

    def _open(
        self, request: web.Request, body: bytes
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = {key: request.headers[key] for key in ("Authorization", "Content-Type")}
        return self._session.request(request.method, request.rel_url, data=body, headers=headers)
