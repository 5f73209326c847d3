"""`GET /v1/report` and `GET /v1/holders`, read from the accounts. See docs/api.md."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import datetime

from aiohttp import web
from msgspec import Struct

from consumers.accounting.books import Books
from consumers.accounting.reading import Reading, read_accounts
from consumers.accounting.report import Report, Unknown, moment, read_report, unknown_spans
from consumers.api.throttle import moment_in, require_ready, whole_number
from consumers.explain.sight import Sight
from consumers.security.callers import asked_of, sight_of
from consumers.state.view import View
from pipeline.accounts import Tenure
from pipeline.bus.base import Bus, BusError
from pipeline.errors import UsageError
from pipeline.events import MAX_CARDS
from pipeline.zones import read_zone

MOST_S = 900
_DAY_S = 86400
_INSTANT_S = 0.001


class Holder(Struct, kw_only=True):
    pod: str
    pod_uid: str
    node: str
    gpu: int | None
    """The card's index at that time. Null if it is not known which of the node's it was."""
    model: str | None
    gpu_share: float | None
    started_at: datetime | None
    """Null for another team's pod, which has no name or UID here either."""


class Holders(Struct, kw_only=True):
    at: datetime
    items: list[Holder]
    unknown: list[Unknown]


class Accountant:
    def __init__(self, view: View, bus: Bus, books: Books, restored: asyncio.Event) -> None:
        self._restored = restored
        self._view = view
        self._bus = bus
        self._books = books

    async def report(self, request: web.Request) -> Report:
        query, now = request.query, self._books.clock()
        until = moment_in(request, "to") or now
        since = moment_in(request, "from") or min(until, now) - _DAY_S
        if since >= min(until, now):
            limit = "--to" if since >= until else "the present"
            raise UsageError(f"--from is not before {limit}; choose an earlier time")
        by, sight = query.getall("by", ["namespace"]), asked_of(request)
        # To find a zone by its name takes a look through the system's files.
        zone = await asyncio.to_thread(read_zone, query.get("timezone", "UTC"))
        bus, books = self._bus, self._books
        async with self.reading():
            return await read_report(
                bus, since, until, by, now=now, sight=sight, books=books, zone=zone
            )

    async def holders(self, request: web.Request) -> Holders:
        now, node = self._books.clock(), request.query.get("node")
        at = moment_in(request, "at") or now
        if not node:
            raise UsageError("--at asks about one node; add --node")
        if at > now + 60:
            raise UsageError("--at is in the future; check the date and --timezone")
        at, index = min(at, round(now - 3 * _INSTANT_S, 3)), gpu_index(request)
        found: dict[str, Tenure] = {}

        def note(tenure: Tenure, held_s: float, *_: float) -> None:
            if held_s < 0:
                found.pop(tenure.uid, None)
            elif tenure.node == node:
                found[tenure.uid] = tenure

        def begin() -> Reading:
            found.clear()
            return Reading(at, at + _INSTANT_S, note)

        async with self.reading():
            reading = await read_accounts(self._bus, now, self._books, begin)
        if not found and not self._view.has_node(node):
            raise UsageError(
                f"no pod was on {node[:253]!r} then, and no GPU node has that name now; "
                "`gpubus top node` lists them"
            )
        sight = sight_of(request)
        items = [each for tenure in found.values() for each in _holders(tenure, sight)]
        items = [each for each in items if index is None or each.gpu in (index, None)]
        items.sort(key=lambda each: (each.gpu is None, each.gpu, each.pod))
        return Holders(at=moment(at), items=items, unknown=list(unknown_spans(reading)))

    @contextlib.asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """Waits until the books are whole, and limits the time of a read."""
        require_ready(self._view)
        try:
            async with asyncio.timeout(MOST_S):
                await self._restored.wait()
                yield
        except TimeoutError:
            raise BusError(f"reading that takes over {MOST_S} s; ask for a shorter time") from None


def gpu_index(request: web.Request) -> int | None:
    return whole_number(request, "gpu", 0, MAX_CARDS, least=0) if "gpu" in request.query else None


def _holders(tenure: Tenure, sight: Sight) -> list[Holder]:
    seen = sight.sees(tenure.pod)
    return [
        Holder(
            pod=sight.pod(tenure.pod),
            pod_uid=tenure.uid if seen else "",
            node=tenure.node,
            gpu=gpu.index if gpu else None,
            model=gpu.model or None if gpu else None,
            gpu_share=gpu.share if gpu else None,
            started_at=moment(tenure.start) if seen else None,
        )
        for gpu in tenure.gpus or (None,)
    ]
