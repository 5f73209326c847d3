"""The one place where gpubus evicts. Callers choose the victims, and say why."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from http import HTTPStatus
from itertools import groupby
from typing import NamedTuple

import msgspec
from prometheus_client import Counter

from consumers.state.hosts import HostCharge
from consumers.state.view import View
from pipeline.events import Decision
from pipeline.gangs import EVICTION_ANNOTATION, GangEviction
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate, evict, pod_reference, record_event

log = logging.getLogger(__name__)

_PASSED_OVER_S = _DELETED_WITHIN_S = 30.0
_AT_ONCE = 8
_MAYBE_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class Grounds(NamedTuple):
    """What the victim's event, the decision and the metrics say."""

    event: str
    text: str
    counter: Counter
    decision: str = "evicted"
    severity: str = "Normal"


class _Record(NamedTuple):
    """It is drawn up beforehand, as the pod may be gone by the time that it is due."""

    decision: Decision
    grounds: Grounds


class Evictor:
    def __init__(self, view: View, client: KubeClient) -> None:
        self._view = view
        self._client = client
        self._passed_over: dict[str, float] = {}
        self._left_to_scheduler: dict[str, tuple[float, _Record]] = {}
        self.at_work: list[str] = []
        """The gangs whose members are being evicted at this moment."""

    def immovable(self, now: float) -> frozenset[str]:
        """The pods that a search had better leave out for now."""
        self._passed_over = {uid: end for uid, end in self._passed_over.items() if end > now}
        return frozenset(self._passed_over).union(self._view.stuck)

    def pass_over(self, uid: str, until: float) -> None:
        self._passed_over[uid] = until

    async def evict(
        self,
        uids: Sequence[str],
        grounds: Grounds,
        *,
        now: float,
        still_needed: Callable[[], bool] = lambda: True,
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Evict these pods, within their disruption budgets. Raises ApiError if one may not go.

        All are tried as a dry run first, as the others would go for nothing if one stayed. Then
        comes `prepare`, and `still_needed` is asked just before each pod or batch of a gang.
        """
        by_gang: dict[str, list[str]] = {}
        for uid in uids:
            if name := self._view.gangs.name_of(uid):
                by_gang.setdefault(name, []).append(uid)
        self.at_work += by_gang
        try:
            await self.check(uids, now=now)
            if prepare:
                await prepare()
            for name, members in by_gang.items():
                await self._mark(name, members, grounds)
            for batch in self._batches(uids):
                if not still_needed():
                    return
                await _all(self._evict(uid, grounds, now) for uid in batch)
        finally:
            for name in by_gang:
                self.at_work.remove(name)

    def _batches(self, uids: Sequence[str]) -> Iterator[list[str]]:
        """A gang's first and last members go alone, and those between them several at a time."""
        for _, group in groupby(uids, lambda uid: self._view.gangs.name_of(uid) or uid):
            first, *rest = group
            yield [first]
            yield from (rest[:-1][at : at + _AT_ONCE] for at in range(0, len(rest) - 1, _AT_ONCE))
            if rest:
                yield rest[-1:]

    async def _mark(self, name: str, members: Sequence[str], grounds: Grounds) -> None:
        """Note that a gang goes whole, so that `GangController` can finish what is cut short."""
        gangs, last = self._view.gangs, members[-1]
        if len(members) == 1 or not gangs.too_small(name, set(members)):
            return
        earlier = gangs.evictions.get(name, {}).get(last)
        if (earlier and gangs.unevicted(name, earlier)) or not (key := self._view.pod_key(last)):
            return
        eviction = GangEviction(grounds.event, grounds.text, tuple(members))
        gangs.note_eviction(name, last, eviction)
        with contextlib.suppress(ApiError):  # Without it, only a new leader would not know.
            text = msgspec.json.encode(eviction).decode()
            await annotate(self._client, key, last, {EVICTION_ANNOTATION: text})

    async def _evict(self, uid: str, grounds: Grounds, now: float) -> None:
        if (tenant := self._view.tenant(uid)) is None or tenant.terminating:
            return
        record = self._draw_up(uid, tenant, grounds)
        self._left_to_scheduler.pop(uid, None)
        if not await self._send(uid, now, dry_run=False):
            return
        self._view.pod_evicted(uid)
        self._publish(record)
        with contextlib.suppress(ApiError):
            about = pod_reference(tenant.key, uid)
            await record_event(self._client, about, grounds.severity, grounds.event, grounds.text)

    def leave_to_scheduler(self, uids: Sequence[str], grounds: Grounds) -> None:
        """kube-scheduler is about to delete these pods, and writes their events itself."""
        until = self._view.now + _DELETED_WITHIN_S
        for uid in uids:
            if (tenant := self._view.tenant(uid)) and not tenant.terminating:
                self._left_to_scheduler[uid] = until, self._draw_up(uid, tenant, grounds)

    def record_deletions(self) -> None:
        """Those that the watch has shown. The scheduler may also have changed its mind."""
        for uid, (until, record) in list(self._left_to_scheduler.items()):
            if until < self._view.now:
                del self._left_to_scheduler[uid]
            elif (tenant := self._view.tenant(uid)) is None or tenant.terminating:
                del self._left_to_scheduler[uid]
                self._publish(record)

    def _draw_up(self, uid: str, tenant: HostCharge, grounds: Grounds) -> _Record:
        charge = self._view.ledger.get(uid)
        decision = Decision(
            kind=grounds.decision,
            node=tenant.node,
            pod=tenant.key,
            pod_uid=uid,
            gpus=tuple(charge.loads) if charge else (),
            reason=f"{grounds.event}: " * (grounds.decision == "warning") + grounds.text,
        )
        return _Record(decision, grounds)

    def _publish(self, record: _Record) -> None:
        record.grounds.counter.inc()
        log.info("%s: %s", record.decision.pod, record.grounds.text)
        self._view.decisions.put(record.decision)

    async def check(self, uids: Sequence[str], *, now: float) -> None:
        """The dry run by itself."""
        for batch in self._batches(uids):
            await _all(self._send(uid, now, dry_run=True) for uid in batch)

    async def _send(self, uid: str, now: float, *, dry_run: bool) -> bool:
        view = self._view
        tenant = view.tenant(uid)
        if tenant is None or tenant.terminating:
            return False
        try:
            await evict(self._client, tenant.key, uid, dry_run=dry_run)
        except ApiError as error:
            if error.status in _MAYBE_GONE:  # Only the watch can tell.
                return False
            unknown = error.status is None or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
            if unknown and not dry_run and ((seen := view.tenant(uid)) is None or seen.terminating):
                return True  # The answer was lost, and the watch has shown the outcome.
            if error.status is not None:
                self.pass_over(uid, now + _PASSED_OVER_S)
            raise
        return True


async def _all(calls: Iterable[Awaitable[object]]) -> None:
    """None is cancelled when another fails, as its pod might go without a record."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
