"""Asks the API server who a reader is, and whether they may read."""

import asyncio
import hashlib
import time
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from cachetools import LRUCache
from msgspec import Struct, field

from consumers.metrics import Metrics
from pipeline.events import MalformedError, decode
from pipeline.http import json_reply
from pipeline.kube.client import ApiError, KubeClient
from pipeline.tokens import AUDIENCE, TOKEN_HEADER

READ = {"verb": "get", "group": "gpubus.io", "resource": "views"}
WRITE = {"verb": "update", "group": "gpubus.io", "resource": "accounts"}
SCRAPE = {"verb": "get", "path": "/metrics"}
_ALLOWED_S, _DENIED_S = 30.0, 2.0
_VERDICTS_KEPT = 1024
_REVIEWS_AT_ONCE, _REVIEWS_A_PEER = 32, 8
"""Limits on token reviews, so that unknown callers cannot crowd out binds or other readers."""
_REVIEW_S = 5.0


class _User(Struct):
    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _Outcome(Struct):
    authenticated: bool = False
    user: _User = field(default_factory=_User)
    allowed: bool = False


class _Review(Struct):
    status: _Outcome


class _Verdict(NamedTuple):
    status: int
    error: str = ""


_NO_TOKEN = _Verdict(401, "this needs a token; send Authorization: Bearer, or use --kubeconfig")
_BAD_TOKEN = _Verdict(401, "the cluster does not accept this token; get a new one")
_BUSY = _Verdict(429, "too many tokens are being checked; try again")


class ReadersOnly:
    def __init__(self, client: KubeClient, metrics: Metrics, right: dict[str, str]) -> None:
        self._client = client
        self._right = right
        self._denied = metrics.denied.labels("reads")
        self._verdicts: LRUCache[bytes, tuple[_Verdict, float]] = LRUCache(_VERDICTS_KEPT)
        self._reviews: dict[bytes, tuple[asyncio.Task[_Verdict], str | None]] = {}

    def around(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
            token = request.headers.get(TOKEN_HEADER, bearer if scheme.lower() == "bearer" else "")
            verdict = (
                await self._verdict(token.strip(), request.remote) if token.strip() else _NO_TOKEN
            )
            if verdict.status == 200:
                return await handler(request)
            self._denied.inc()
            return json_reply({"error": verdict.error}, verdict.status)

        return handle

    async def _verdict(self, token: str, peer: str | None) -> _Verdict:
        if not token.isascii():
            return _BAD_TOKEN
        key = hashlib.sha256(token.encode()).digest()
        if (known := self._verdicts.get(key)) and time.monotonic() < known[1]:
            return known[0]
        if key not in self._reviews:
            own = sum(asker == peer for _, asker in self._reviews.values())
            if own >= _REVIEWS_A_PEER or len(self._reviews) >= _REVIEWS_AT_ONCE:
                return _BUSY
            self._reviews[key] = asyncio.create_task(self._review_and_note(key, token)), peer
        return await asyncio.shield(self._reviews[key][0])

    async def _review_and_note(self, key: bytes, token: str) -> _Verdict:
        try:
            verdict = await self._review(token)
        except (ApiError, MalformedError) as error:
            return _Verdict(503, f"the token cannot be checked now: {error}")
        finally:
            del self._reviews[key]
        lasts_s = _ALLOWED_S if verdict.status == 200 else _DENIED_S
        self._verdicts[key] = verdict, time.monotonic() + lasts_s
        return verdict

    async def _review(self, token: str) -> _Verdict:
        reviews = "authentication.k8s.io/v1/tokenreviews"
        found = await self._ask(reviews, {"token": token, "audiences": [AUDIENCE]})
        if not found.authenticated:  # Then it may be one for the API server itself.
            found = await self._ask(reviews, {"token": token})
        if not found.authenticated:
            return _BAD_TOKEN
        user = found.user
        who = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
        path = self._right.get("path")
        question = who | {"nonResourceAttributes" if path else "resourceAttributes": self._right}
        if (await self._ask("authorization.k8s.io/v1/subjectaccessreviews", question)).allowed:
            return _Verdict(200)
        action = ("{verb} {path}" if path else "{verb} {resource}.{group}").format_map(self._right)
        return _Verdict(403, f"{user.username} may not {action}; bind a role that may")

    async def _ask(self, path: str, spec: object) -> _Outcome:
        reply = await self._client.call(
            "POST", f"/apis/{path}", {"spec": spec}, timeout_s=_REVIEW_S
        )
        return decode(reply, _Review).status
