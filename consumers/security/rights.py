"""Asks the API server what a user may do, and remembers its answers for a short while."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf

from cachetools import LRUCache
from msgspec import Struct

from consumers.explain.sight import EVERYTHING, Sight
from pipeline.errors import GpubusError
from pipeline.events import decode, encode
from pipeline.kube.client import KubeClient
from pipeline.logins import User

READ = {"verb": "get", "group": "gpubus.io", "resource": "views"}
WRITE = {"verb": "update", "group": "gpubus.io", "resource": "accounts"}
SCRAPE = {"verb": "get", "path": "/metrics"}
_LIST_PODS = {"verb": "list", "resource": "pods"}
ALLOWED_S, DENIED_S = 30.0, 2.0
REVIEW_S = 5.0
_SURVEY_S, _EMPTY_SURVEY_S = 300.0, 15.0
"""How soon all namespaces are asked about again, for one who has some and one who has none."""
_USERS_KEPT, _USERS_AT_ONCE = 1024, 32
_REVIEWS_AT_ONCE, _REVIEWS_A_USER = 16, 8
"""Of namespaces. They leave most connections to the binds."""


class BusyError(GpubusError):
    def __init__(self) -> None:
        super().__init__("too many callers are being checked; try again")


class _Access(Struct):
    allowed: bool = False


class _Review(Struct):
    status: _Access


@dataclass(slots=True)
class _Known:
    """Of one user."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    answers: dict[str, tuple[bool, float]] = field(default_factory=dict)
    """To the questions about the whole cluster, each with its time."""
    own: frozenset[str] = frozenset()
    checked_at: float = -inf
    surveyed: frozenset[str] = frozenset()
    surveyed_at: float = -inf


class Rights:
    def __init__(self, client: KubeClient, namespaces: Callable[[], Collection[str]]) -> None:
        self._client = client
        self._namespaces = namespaces
        self._names = frozenset[str]()
        self._known: LRUCache[bytes, _Known] = LRUCache(_USERS_KEPT)
        self._surveys = asyncio.Semaphore(_USERS_AT_ONCE)
        self._reviews = asyncio.Semaphore(_REVIEWS_AT_ONCE)

    async def may(self, user: User, right: Mapping[str, str], denied_s: float = DENIED_S) -> bool:
        known, key = self._of(user), str(right)
        async with known.lock:
            allowed, at = known.answers.get(key, (False, -inf))
            if (now := time.monotonic()) - at >= (ALLOWED_S if allowed else denied_s):
                allowed = await self._allowed(user, right)
                known.answers[key] = allowed, now
            return allowed

    async def sight(self, user: User, named: Collection[str]) -> Sight:
        """A new right in a namespace that the question has `named` counts at once."""
        known = self._of(user)
        wait_s = ALLOWED_S if known.own and known.own.issuperset(named) else DENIED_S
        if await self.may(user, READ, wait_s) or await self.may(user, _LIST_PODS, wait_s):
            return EVERYTHING
        if self._names != (names := frozenset(self._namespaces())):
            self._names = names  # All users share one copy.
        async with known.lock:
            names, now = self._names, time.monotonic()
            survey = now - known.surveyed_at >= (_SURVEY_S if known.own else _EMPTY_SURVEY_S)
            check = survey or now - known.checked_at >= wait_s
            due = names if survey else names - known.surveyed
            due |= names & {*known.own, *named} if check else frozenset()
            found = await self._listable(user, due) if due else ()
            known.own, known.surveyed = ((known.own & names) - due).union(found), names
            known.checked_at = now if check else known.checked_at
            known.surveyed_at = now if survey else known.surveyed_at
            return Sight(known.own)

    def _of(self, user: User) -> _Known:
        return self._known.setdefault(hashlib.sha256(encode(user)).digest(), _Known())

    async def _listable(self, user: User, namespaces: Iterable[str]) -> list[str]:
        """A few workers share the namespaces, so that users take turns."""
        if self._surveys.locked():
            raise BusyError
        left, found = list(namespaces), []

        async def work() -> None:
            while left:
                namespace = left.pop()
                async with self._reviews:
                    if await self._allowed(user, _LIST_PODS | {"namespace": namespace}):
                        found.append(namespace)

        async with self._surveys:
            try:
                await asyncio.gather(*(work() for _ in range(_REVIEWS_A_USER)))
            finally:
                left.clear()  # After a failure, the others stop.
        return found

    async def _allowed(self, user: User, right: Mapping[str, str]) -> bool:
        who = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
        spec = who | {"nonResourceAttributes" if "path" in right else "resourceAttributes": right}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        reply = await self._client.call("POST", path, {"spec": spec}, timeout_s=REVIEW_S)
        return decode(reply, _Review).status.allowed
