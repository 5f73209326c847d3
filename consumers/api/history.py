"""`GET /v1/history` and `/v1/timeline`: past decisions, read from the bus. See docs/api.md."""

import asyncio
import contextlib
import heapq
import math
import time
from datetime import UTC, datetime

from aiohttp import web
from msgspec import Struct
from msgspec.structs import asdict

from consumers.accounting.log import past_batches
from consumers.api.accounts import gpu_index
from consumers.api.throttle import moment_in, whole_number
from consumers.api.timeline import Past, Timeline, evicts, moments
from consumers.explain.narrowing import narrow_decision
from consumers.security.callers import sight_of
from consumers.state.subjects import jobs_of, signed
from consumers.state.view import View
from pipeline.bus.base import Bus, BusError, Record
from pipeline.errors import GpubusError, UsageError
from pipeline.events import Decision, MalformedError, decode
from pipeline.lineage import named_by
from pipeline.slices import sliced, sliced_in_order
from pipeline.topics import DECISIONS_KEPT_DAYS, Topic

SINCE_S, MAX_SINCE_S = 3600, 3650 * 86400
LIMIT, MAX_LIMIT = 200, 10_000
_SILENCE_S, _MOST_S = 8, 25


class Entry(Decision, frozen=True, kw_only=True):
    time: datetime
    """When the bus stored it."""
    gpu_indexes: tuple[int | None, ...] = ()
    """The present index of each of `gpus`, or null for a card that is gone."""


class History(Struct, kw_only=True):
    items: list[Entry]
    """The newest that match, oldest first."""
    matched: int
    malformed: int = 0
    kept_days: int | None = None
    """Given if the question reaches back further than decisions are kept by default."""


class _Newest:
    """The newest few matches. Partitions arrive in no order, so this is a heap."""

    def __init__(self, request: web.Request, limit: int, until: float, card: str | None) -> None:
        self._until_ms, self._card = until * 1000, card
        self._sight, query = sight_of(request), request.query
        self._wanted = [query.get(key, "") for key in ("node", "namespace", "pod")]
        self._limit = limit
        self._named = named_by(job[:600]) if (job := query.get("job")) else None
        self._only_evictions = query.get("evicted") == "true"
        self.kept: list[tuple[int, int, Decision]] = []
        self.matched = self.malformed = 0

    def offer(self, record: Record) -> None:
        if record.appended_ms >= self._until_ms:
            return
        try:
            decision = narrow_decision(decode(record.value or b"", Decision), self._sight)
        except MalformedError:
            self.malformed += 1
            return
        if decision is None or (self._card and self._card not in decision.gpus):
            return
        namespace, _, pod = (decision.pod or "").partition("/")
        if (self._only_evictions and not evicts(decision)) or (
            self._named and not self._named(pod, decision.jobs)
        ):
            return
        found = (decision.node, namespace, pod)
        if all(want in ("", has) for want, has in zip(self._wanted, found, strict=True)):
            self.matched += 1
            keep = heapq.heappush if len(self.kept) < self._limit else heapq.heappushpop
            keep(self.kept, (record.appended_ms, self.matched, decision))


class Historian:
    def __init__(self, view: View, bus: Bus) -> None:
        self._view = view
        self._bus = bus

    async def answer(self, request: web.Request) -> History:
        now, until = time.time(), moment_in(request, "until") or math.inf
        since = moment_in(request, "from")
        since_s = now - since if since else whole_number(request, "since", SINCE_S, MAX_SINCE_S)
        if since_s <= 0 or now - since_s >= until:
            raise UsageError(
                "--since is not before --until and the present; choose an earlier time"
            )
        limit, card = whole_number(request, "limit", LIMIT, MAX_LIMIT), self._card(request)
        newest = _Newest(request, limit, until, card)
        batches = past_batches(self._bus, Topic.DECISIONS, since_s, _SILENCE_S)
        try:
            async with asyncio.timeout(_MOST_S), contextlib.aclosing(batches):
                async for batch in batches:
                    if batch.reset:
                        newest = _Newest(request, limit, until, card)
                    async for record in sliced(batch.records):
                        newest.offer(record)
        except TimeoutError:
            raise GpubusError(
                f"that much history takes over {_MOST_S:g} s to read; shorten --since"
            ) from None
        except UsageError as error:  # A topic's settings, which are not the caller's doing.
            raise BusError(str(error)) from error
        kept = sliced_in_order(newest.kept)
        items = [self._entry(at_ms, decision) async for at_ms, _, decision in kept]
        return History(
            items=items,
            matched=newest.matched,
            malformed=newest.malformed,
            kept_days=DECISIONS_KEPT_DAYS if since_s > DECISIONS_KEPT_DAYS * 86400 + 60 else None,
        )

    async def timeline(self, request: web.Request) -> Timeline:
        namespace, job = (request.query.get(key, "")[:600] for key in ("namespace", "job"))
        if not (namespace and job):
            raise UsageError("name the job, as in ?namespace=ml&job=job/train")
        since = request.query.get("since", DECISIONS_KEPT_DAYS * 86400)
        query = {"namespace": namespace, "job": job, "since": since, "limit": MAX_LIMIT}
        history = await self.answer(request.clone(rel_url=request.rel_url.with_query(query)))
        past: list[Past] = [(entry.time, entry) for entry in history.items]
        view, named = self._view, named_by(job)
        async for pod in sliced(list(view.unbound.values())):  # Not all of them have been tried.
            if pod.namespace == namespace and named(pod.name, jobs_of(view, pod.uid)):
                waits = Decision(kind="queued", pod=pod.key, pod_uid=pod.uid)
                past.append((datetime.now(UTC), signed(view, waits)))
        cut_short = history.matched > len(history.items)
        part_of = next((list(each.jobs) for _, each in reversed(past) if each.jobs), [])
        return Timeline(
            namespace=namespace, job=job, items=moments(past), cut_short=cut_short, part_of=part_of
        )

    def _card(self, request: web.Request) -> str | None:
        """The UUID of the card that is asked about."""
        index, node = gpu_index(request), request.query.get("node")
        if index is None:
            return None
        if not node:
            raise UsageError("--gpu is a card of one node; add --node")
        for card in self._view.cards(node):
            if card.index == index:
                return card.uuid
        raise UsageError(f"{node[:253]!r} has no GPU {index}; `gpubus top node` lists the cards")

    def _entry(self, at_ms: int, decision: Decision) -> Entry:
        cards = self._view.node(decision.node).cards if decision.node and decision.gpus else ()
        indexes = {state.card.uuid: state.card.index for state in cards}
        return Entry(
            time=datetime.fromtimestamp(at_ms / 1000, UTC),
            gpu_indexes=tuple(map(indexes.get, decision.gpus)),
            **asdict(decision),
        )
