"""A standby passes the scheduling verbs to the leader, one hop."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Raw

from consumers.leadership.leader import Leader
from consumers.leadership.lease import Lease
from consumers.metrics import Metrics
from consumers.scheduler.gang_plans import ASSEMBLE_S
from consumers.security.callers import sight_of
from pipeline.events import MalformedError
from pipeline.http import json_reply, read_body
from pipeline.tokens import TOKEN_HEADER

NO_LEADER = "gpubus is changing its leader; the scheduler will try again"
_FORWARDED = "X-Gpubus-Forwarded"
_TOKENS = ("Authorization", TOKEN_HEADER)
_QUICK_VERB_S, _READ_S = 5.0, 15.0
_FIRST_ELECTION_S = 3.0


class PeerTls(NamedTuple):
    context: ssl.SSLContext
    server_name: str


@dataclass(eq=False)
class Forwarder:
    leader: Leader
    lease: Lease
    metrics: Metrics
    bind_deadline_s: float
    tls: Callable[[], PeerTls] | None

    def __post_init__(self) -> None:
        self._bind_s = ASSEMBLE_S + self.bind_deadline_s + _QUICK_VERB_S
        self._starting = True
        # Binds must not queue up in front of the filter that the scheduler is waiting for.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1024))

    async def aclose(self) -> None:
        await self._session.close()

    def has_leader(self) -> bool:
        return self.leader.term() is not None or self.lease.leader_url is not None

    def leader_reads_bus(self) -> bool:
        return self.lease.leader_reads_bus()

    def around(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            await self._first_election()
            if self.leader.term() is not None:
                return await handler(request)
            url = self.lease.leader_url
            if url is None and self.leader.loading and request.path.endswith("/filter"):
                return await handler(request)  # It refuses every node, which tells the pod why.
            if url is None or _FORWARDED in request.headers:
                return _try_again(request)
            self.metrics.forwarded.inc()
            timeout_s = self._bind_s if request.path.endswith("/bind") else _QUICK_VERB_S
            try:
                return await self._forward(request, url, timeout_s)
            except (aiohttp.ClientError, OSError, MalformedError):
                return _try_again(request)

        return handle

    def preferring_leader(self, handler: Handler) -> Handler:
        """Forward a read that needs the leader's state, and answer it here if that fails."""

        async def handle(request: web.Request) -> web.StreamResponse:
            # Without TLS the leader takes any call from here for one that may see everything.
            checked = self.tls is not None or sight_of(request).everything
            if (url := self.lease.leader_url) and checked and _FORWARDED not in request.headers:
                with contextlib.suppress(aiohttp.ClientError, OSError, MalformedError):
                    return await self._forward(request, url, _READ_S)
            return await handler(request)

        return handle

    async def _first_election(self) -> None:
        """A server is ready a moment before it leads. Its first calls wait for that."""
        if self._starting and not self.leader.loading:
            deadline = time.monotonic() + _FIRST_ELECTION_S
            while not self.has_leader() and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            self._starting = False

    async def _forward(self, request: web.Request, url: str, timeout_s: float) -> web.Response:
        tls = self.tls() if self.tls else None
        tokens = {key: request.headers[key] for key in _TOKENS if key in request.headers}
        async with self._session.request(
            request.method,
            url + request.path,
            params=request.query,
            data=await read_body(request),
            headers={_FORWARDED: "1", **tokens},
            timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=2),
            ssl=tls.context if tls else True,
            server_hostname=tls.server_name if tls else None,
            allow_redirects=False,
        ) as reply:
            return json_reply(Raw(await reply.read()), reply.status)


def _try_again(request: web.Request) -> web.Response:
    """After an error, unlike a refusal, the scheduler comes back by itself within 10 s."""
    has_error_field = request.path.endswith(("/filter", "/bind"))
    return json_reply({"Error": NO_LEADER}, 200 if has_error_field else 503)
