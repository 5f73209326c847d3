"""The one place where gpubus evicts. Callers choose the victims, and say why."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from prometheus_client import Counter

from consumers.controllers.calls import AT_ONCE, all_of, for_each
from consumers.controllers.sparing import Sparing
from consumers.controllers.suspending import Fragile, Suspending
from consumers.explain.sight import ANOTHERS_JOB, Sight
from consumers.metrics import Metrics
from consumers.scheduler.actions import Evict
from consumers.state.ledger import Charge
from consumers.state.residents import Resident
from consumers.state.subjects import jobs_of
from consumers.state.view import View
from pipeline.events import Decision
from pipeline.evictions import Cause
from pipeline.gangs import EVICTION_ANNOTATION, GangEviction
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate, evict, pod_reference, record_event
from pipeline.slices import batches

log = logging.getLogger(__name__)

_PASSED_OVER_S = 30.0
_MAYBE_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class _Report(NamedTuple):
    """How an eviction shows in the metrics, the decisions and the victim's event."""

    counter: Callable[[Metrics], Counter]
    decision: str = "evicted"
    severity: str = "Normal"


_REPORTS = {
    Cause.PRIORITY: _Report(lambda m: m.preemptions, "preempted"),
    Cause.BORROWED: _Report(lambda m: m.reclaims, "preempted"),
    Cause.IDLE: _Report(lambda m: m.waste_evictions.labels("idle")),
    Cause.MOVE: _Report(lambda m: m.waste_evictions.labels("moved")),
    Cause.DRAIN: _Report(lambda m: m.waste_evictions.labels("drain")),
    Cause.FAULT: _Report(lambda m: m.waste_evictions.labels("fault"), severity="Warning"),
    Cause.REFUSED: _Report(lambda m: m.waste_evictions.labels("refused"), severity="Warning"),
    Cause.ROLL_BACK: _Report(lambda m: m.gang_evictions, severity="Warning"),
    Cause.STALLED: _Report(lambda m: m.gang_evictions, severity="Warning"),
    Cause.OVER_SHARE: _Report(lambda m: m.evictions, "warning", "Warning"),
}


class Evictor:
    def __init__(self, view: View, client: KubeClient, metrics: Metrics) -> None:
        self._view = view
        self._client = client
        self._metrics = metrics
        self.sparing = Sparing(view, client)
        self.suspending = Suspending(view, client)

    async def evict(self, action: Evict) -> None:
        """Evict within the disruption budgets. Raises ApiError if one pod may not go.

        All are tried as a dry run first, as the others would go for nothing if one stayed.
        """
        fragile = await self.suspending.fragile(action.victims) if action.cause.blameless else []
        along = (uid for job in fragile for uid in job.pods)
        action = replace(action, victims=list(dict.fromkeys([*action.victims, *along])))
        with self.sparing.under_way(action.victims):
            await self._evict_all(action, fragile)

    async def _evict_all(self, action: Evict, fragile: list[Fragile]) -> None:
        gangs, groups = self._view.gangs, dict[str, list[str]]()
        for uid in action.victims:
            groups.setdefault(gangs.name_of(uid) or uid, []).append(uid)
        with self._view.evicting(groups):
            await for_each(action.victims, partial(self._send, dry_run=True))
            await for_each(
                action.claims, lambda c: annotate(self._client, c.pod, c.uid, c.annotations)
            )
            if action.cause.blameless:
                await self.sparing.prepare(action.victims, keeps_age=action.cause.keeps_age)
            for name, uids in groups.items():
                await self._mark(name, uids, action)
            # A single pod may find free room between two victims. A gang does not look for any.
            whole, at_once = list(groups.values()), AT_ONCE if len(action.claims) > 1 else 1
            for batch in (*batches(whole[:1]), *batches(whole[1:], at_once)):
                if not action.needed():
                    return
                going = {uid for uids in batch for uid in uids}
                due = [job for job in fragile if not going.isdisjoint(job.pods)]
                await all_of(self._suspend(action, job) for job in due)
                await all_of(_in_batches(uids, partial(self._evict, action)) for uids in batch)

    async def _mark(self, name: str, members: Sequence[str], action: Evict) -> None:
        """Note on each member that its gang goes whole, so that any leader can finish that.

        The first also names the rest of its plan, whose Bindings may land after the choice.
        """
        gangs, chosen = self._view.gangs, set(members)
        planned = (uid for plan in gangs.get(name).members.plans.values() for uid in plan)
        late = [uid for uid in planned if uid not in chosen and uid in self._view.pods]

        async def mark(uid: str) -> None:
            if uid not in gangs.evictions.get(name, ()) and (key := self._view.pod_key(uid)):
                uids = (uid, *late) if uid == members[0] else (uid,)
                eviction = GangEviction(action.cause, _told(action, key), uids)
                gangs.note_eviction(name, uid, eviction)
                with contextlib.suppress(ApiError):  # Without it, only a new leader would not know.
                    text = msgspec.json.encode(eviction).decode()
                    await annotate(self._client, key, uid, {EVICTION_ANNOTATION: text})

        if (late or len(members) > 1) and gangs.too_small(name, chosen):
            await _in_batches(members, mark)

    async def _suspend(self, action: Evict, job: Fragile) -> None:
        """What its operator has not stopped in time is evicted like any other pod."""
        view = self._view
        before = {
            uid: (pod, view.ledger.get(uid), jobs_of(view, uid))
            for uid in job.pods
            if (pod := view.resident(uid))
        }
        stopped = await self.suspending.stop(job)
        await for_each(stopped, lambda uid: self._record(action, uid, *before[uid]))

    async def _evict(self, action: Evict, uid: str) -> None:
        # These are read first, as the pod may be gone by the time that the answer comes.
        pod, charge = self._view.resident(uid), self._view.ledger.get(uid)
        jobs = jobs_of(self._view, uid)
        if pod and await self._send(uid, dry_run=False):
            await self._record(action, uid, pod, charge, jobs)

    async def _record(
        self, action: Evict, uid: str, pod: Resident, charge: Charge | None, jobs: tuple[str, ...]
    ) -> None:
        view, report = self._view, _REPORTS[action.cause]
        view.pod_evicted(uid)
        self.sparing.gone(uid)
        report.counter(self._metrics).inc()
        log.info("%s: %s", pod.key, action.text)
        decision = Decision(
            kind=report.decision,
            node=pod.node,
            pod=pod.key,
            pod_uid=uid,
            jobs=jobs,
            cause=action.cause.value,
            gpus=tuple(charge.loads) if charge else (),
            reason=f"{action.cause}: " * (report.decision == "warning") + action.text,
            for_job=action.for_job,
        )
        view.decisions.put(decision)
        with contextlib.suppress(ApiError):
            about, text = pod_reference(pod.key, uid), _told(action, pod.key)
            for_pod = next((each.uid for each in action.claims), None)
            await record_event(self._client, about, report.severity, action.cause, text, for_pod)

    async def _send(self, uid: str, *, dry_run: bool) -> bool:
        view = self._view
        if (pod := view.resident(uid)) is None or pod.terminating:
            return False
        try:
            await evict(self._client, pod.key, uid, dry_run=dry_run)
        except ApiError as error:
            if error.status in _MAYBE_GONE:  # Only the watch can tell.
                return False
            unknown = error.status is None or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
            if (
                unknown
                and not dry_run
                and ((seen := view.resident(uid)) is None or seen.terminating)
            ):
                return True  # The answer was lost, and the watch has shown the outcome.
            if error.status is not None:
                view.stopping.pass_over(uid, view.now + _PASSED_OVER_S)
            raise
        return True


def _told(action: Evict, victim: str) -> str:
    """Whoever reads the victim's events may have rights in its namespace alone."""
    sight = Sight(frozenset([victim.partition("/")[0]]))
    return sight.text(action.text, [action.for_job], ANOTHERS_JOB)


async def _in_batches(uids: Sequence[str], call: Callable[[str], Awaitable[object]]) -> None:
    """A gang's first and last members go alone, and those between them several at a time."""
    first, *rest = uids
    for batch in ([first], *batches(rest[:-1], AT_ONCE), rest[-1:]):
        await all_of(map(call, batch))
