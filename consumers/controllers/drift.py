"""Turns findings into Kubernetes events, and evicts pods that stay over their share if told to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from consumers.controllers.evictor import Evictor
from consumers.controllers.findings import OVER_SHARE, Finding, Subject, findings
from consumers.controllers.rounds import rounds
from consumers.scheduler.actions import Evict
from consumers.state.subjects import signed
from consumers.state.view import View
from pipeline.events import Decision
from pipeline.evictions import Cause
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import attempt
from pipeline.kube.pods import pod_reference, record_event
from pipeline.tasks import Outage

_PERIOD_S = 1.0
_REPEAT_S = 1800
"""The API server keeps an event for an hour, so one that still holds is written again."""
_EVENTS_PER_ROUND = 20


class _Overrun(NamedTuple):
    since: float
    sample: object
    """The last usage sample that was judged."""


@dataclass(eq=False)
class DriftController:
    view: View
    client: KubeClient
    evict_after_s: float | None
    evictor: Evictor
    others_findings: Callable[[], Sequence[Finding]] = tuple

    def __post_init__(self) -> None:
        self._told: dict[Subject, float] = {}
        self._overruns: dict[Subject, _Overrun] = {}
        self._events = Outage(__name__, "writing events")
        self._evictions = Outage(__name__, "evicting a pod that is over its share")

    async def run(self) -> None:
        async for now in rounds(self.view, _PERIOD_S):
            await self.inspect(now)

    async def inspect(self, now: float) -> None:
        found = [*findings(self.view), *self.others_findings()]
        overdue = self._overdue(found, now)
        self._told = {subject: at for subject, at in self._told.items() if now - at < _REPEAT_S}
        news = [finding for finding in found if finding.subject not in self._told]
        for finding in news[:_EVENTS_PER_ROUND]:
            if await self._tell(finding):
                self._told[finding.subject] = now
        for finding in overdue:
            await self._evict(finding)

    def _overdue(self, found: list[Finding], now: float) -> list[Finding]:
        """Only a new sample can convict: time alone also passes while we are blind."""
        if self.evict_after_s is None:
            return []
        overdue, overruns = [], {}
        for finding in found:
            subject = finding.subject
            if subject.reason == OVER_SHARE:
                reports = self.view.agents.reports[subject.node]
                sample = reports.usage.of(reports.run)
                last = self._overruns.get(subject, _Overrun(now, sample))
                overruns[subject] = _Overrun(last.since, sample)
                if sample is not last.sample and now - last.since >= self.evict_after_s:
                    overdue.append(finding)
        self._overruns = overruns
        return overdue

    async def _evict(self, finding: Finding) -> None:
        subject, text = finding.subject, f"Evicted. {finding.message}"

        def needed() -> bool:
            return any(
                drift.pod_uid == subject.pod_uid
                for card in self.view.node(subject.node).cards
                for drift in card.drift
            )

        action = Evict([subject.pod_uid or ""], Cause.OVER_SHARE, text, needed=needed)
        # A disruption budget answers 429; the next sample tries again.
        with attempt(self._evictions, f"{finding.pod}: "):
            await self.evictor.evict(action)

    async def _tell(self, finding: Finding) -> bool:
        reason, node, uuid, uid = finding.subject
        # kubectl describe looks for a node's events under its name in place of a UID.
        about = (
            pod_reference(finding.pod, uid)
            if finding.pod
            else {"kind": "Node", "name": node, "uid": node}
        )
        try:
            await record_event(self.client, about, "Warning", reason, finding.message)
        except ApiError as error:
            self._events.failed(str(error))
            # A refusal, as in a namespace that is being deleted, must not hold up the others.
            if error.status is None or error.status == 429 or error.status >= 500:
                return False
        else:
            self._events.over()
        decision = Decision(
            kind="warning",
            node=node,
            pod=finding.pod,
            pod_uid=uid,
            gpus=(uuid,),
            reason=f"{reason}: {finding.message}",
        )
        self.view.decisions.put(signed(self.view, decision))
        return True
