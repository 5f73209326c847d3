"""Finds out who a reader is, and lets them through to what they may read."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from aiohttp import web
from cachetools import LRUCache
from msgspec import Struct, field

from consumers.explain.sight import EVERYTHING
from consumers.metrics import Metrics
from consumers.security.callers import CALLER, NARROWED, Caller, ForbiddenError, not_yours
from consumers.security.logins import SESSION, Logins
from consumers.security.rights import ALLOWED_S, DENIED_S, READ, REVIEW_S, BusyError, Rights
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, decode
from pipeline.http import json_reply
from pipeline.kube.client import KubeClient
from pipeline.logins import PROOF, ROUTE, Session, User
from pipeline.tokens import AUDIENCE, TOKEN_HEADER

_TOKENS_KEPT = 1024
_REVIEWS_AT_ONCE, _REVIEWS_A_PEER = 32, 8
"""Limits on token reviews, so that unknown callers cannot crowd out binds or other readers."""
_RECHECK_S, _MOST_UNANSWERED = 10.0, 3

_Admit = Callable[[web.Request], Awaitable[Caller]]


class _UnknownError(GpubusError):
    """Nothing shows who the caller is."""


_STATUSES: dict[type, int] = {_UnknownError: 401, ForbiddenError: 403, BusyError: 429}


class _Outcome(Struct):
    authenticated: bool = False
    user: User = field(default_factory=User)


class _Review(Struct):
    status: _Outcome


class Readers:
    def __init__(
        self, client: KubeClient, metrics: Metrics, logins: Logins, rights: Rights
    ) -> None:
        self._client = client
        self._logins = logins
        self._rights = rights
        self._denied = metrics.denied.labels("reads")
        self._users: LRUCache[bytes, tuple[User | None, float]] = LRUCache(_TOKENS_KEPT)
        self._reviews: dict[bytes, tuple[asyncio.Task[User | None], str | None]] = {}

    def guarded(self, route: web.RouteDef, right: Mapping[str, str]) -> web.RouteDef:
        """For those who have the right. A read that is narrowed is for tenants too."""
        narrowed = right == READ and route.path in NARROWED
        admit: _Admit = self._with_sight if narrowed else partial(self._with_right, right)

        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                caller = await admit(request)
            except (GpubusError, MalformedError) as error:
                return self._refusal(error)
            request[CALLER] = caller._replace(lapsed=partial(_lapsed, admit, request, caller))
            return await route.handler(request)

        return web.route(route.method, route.path, handle, **route.kwargs)

    def login_route(self) -> web.RouteDef:
        """It is a GET, as tenants may send nothing else through the API server's proxy."""

        async def handle(request: web.Request) -> web.Response:
            try:
                user = await self._user(request, logging_in=True)
            except (GpubusError, MalformedError) as error:
                return self._refusal(error)
            reply = json_reply(Session(self._logins.token_of(user)))
            reply.headers["Cache-Control"] = "no-store"
            return reply

        return web.get(ROUTE, handle)

    def _refusal(self, error: Exception) -> web.Response:
        self._denied.inc()
        if status := _STATUSES.get(type(error)):
            return json_reply({"error": str(error)}, status)
        return json_reply({"error": f"the token cannot be checked now: {error}"}, 503)

    async def _with_right(self, right: Mapping[str, str], request: web.Request) -> Caller:
        user = await self._user(request)
        if await self._rights.may(user, right):
            return Caller(user.username, EVERYTHING)
        what = right.get("path") or "{resource}.{group}".format_map(right)
        cure = "this tells of every team, so ask an administrator for the role gpubus-viewer"
        cure = cure if right == READ else "bind a role that may"
        raise ForbiddenError(f"{user.username} may not {right['verb']} {what}; {cure}")

    async def _with_sight(self, request: web.Request) -> Caller:
        user, query = await self._user(request), request.query
        named = list(filter(None, query.getall("namespace", ())))
        home, slash, _ = query.get("pod", "").partition("/")
        sight = await self._rights.sight(user, named or [home] * bool(slash))
        for namespace in named:
            if not sight.sees(namespace):
                raise not_yours(namespace)
        if sight.namespaces == frozenset():
            raise ForbiddenError(
                f"{user.username} may list pods in no namespace; ask an administrator for that "
                "right in your team's"
            )
        return Caller(user.username, sight)

    async def _user(self, request: web.Request, *, logging_in: bool = False) -> User:
        """Only a Login gets a new token, or one token could be renewed for ever."""
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        token = request.headers.get(TOKEN_HEADER, bearer if scheme.lower() == "bearer" else "")
        if not (token := token.strip()):
            raise _UnknownError(
                "this needs a token; send Authorization: Bearer, or use --kubeconfig"
            )
        if not token.isascii() or token.startswith(PROOF) != logging_in:
            user = None
        elif token.startswith(SESSION):
            user = self._logins.user_of(token)
        else:
            user = await self._reviewed(token, request.remote)
        if user is None:
            raise _UnknownError("the cluster does not accept this token; get a new one")
        return user

    async def _reviewed(self, token: str, peer: str | None) -> User | None:
        key = hashlib.sha256(token.encode()).digest()
        if (known := self._users.get(key)) and time.monotonic() < known[1]:
            return known[0]
        if key not in self._reviews:
            own = sum(asker == peer for _, asker in self._reviews.values())
            if own >= _REVIEWS_A_PEER or len(self._reviews) >= _REVIEWS_AT_ONCE:
                raise BusyError
            self._reviews[key] = asyncio.create_task(self._review_and_note(key, token)), peer
        return await asyncio.shield(self._reviews[key][0])

    async def _review_and_note(self, key: bytes, token: str) -> User | None:
        try:
            if token.startswith(PROOF):  # It is good for one use.
                return await self._logins.redeem(token)
            # One that is not for us alone may be one for the API server itself.
            user = await self._review(token, [AUDIENCE]) or await self._review(token, [])
        finally:
            del self._reviews[key]
        self._users[key] = user, time.monotonic() + (ALLOWED_S if user else DENIED_S)
        return user

    async def _review(self, token: str, audiences: list[str]) -> User | None:
        path, spec = (
            "/apis/authentication.k8s.io/v1/tokenreviews",
            {"token": token, "audiences": audiences},
        )
        reply = await self._client.call("POST", path, {"spec": spec}, timeout_s=REVIEW_S)
        found = decode(reply, _Review).status
        return found.user if found.authenticated else None


async def _lapsed(admit: _Admit, request: web.Request, caller: Caller) -> str:
    unanswered = 0
    while unanswered < _MOST_UNANSWERED:
        await asyncio.sleep(_RECHECK_S)
        try:
            if await admit(request) != caller:
                return "your rights have changed; watch again"
            unanswered = 0
        except (_UnknownError, ForbiddenError) as error:
            return str(error)
        except (GpubusError, MalformedError):
            unanswered += 1
    return "your rights cannot be checked now; watch again"
