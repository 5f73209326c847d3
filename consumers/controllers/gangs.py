"""What gangs need from outside a scheduling cycle: events, and a look at the past."""

import contextlib
import math
import sys
from collections import Counter
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote

from consumers.controllers.rounds import rounds
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.state.refusals import Refusal
from consumers.state.subjects import signed
from consumers.state.view import View
from pipeline.events import Decision, MalformedError
from pipeline.gangs import GroupKind, read_said
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import Pod
from pipeline.kube.pods import pod_reference, record_event
from pipeline.kube.watch import pages
from pipeline.pod_groups import POD_GROUP_VERSIONS
from pipeline.tasks import Outage

_PERIOD_S = 0.5
_LOOK_BACK_AFTER_S, _LOOK_BACK_EVERY_S = 5.0, 30.0
_GIVEN_UP_AFTER_S = 60.0
_VOLCANO: GroupKind = "scheduling.volcano.sh"


@dataclass(eq=False)
class GangController:
    view: View
    scheduler: Scheduler
    client: KubeClient
    metrics: Metrics
    enqueue_volcano: bool = False

    def __post_init__(self) -> None:
        self._look_back_at: dict[str, float] = {}
        self._short_since: dict[str, float] = {}
        self._outage = Outage(__name__, "looking after gangs")

    async def run(self) -> None:
        async for now in rounds(self.view, _PERIOD_S):
            await self._tell_aborts()
            causes = []
            for work in (self._look_back, self._enqueue):
                try:
                    await work(now)
                except (ApiError, MalformedError) as error:
                    causes.append(str(error))
            self._outage.failed(causes[0]) if causes else self._outage.over()

    async def _tell_aborts(self) -> None:
        for abort in self.scheduler.plans.aborts.take(sys.maxsize):
            text = f"No member of the gang {abort.gang} was bound, since {abort.cause}"
            self.metrics.gang_aborts.inc()
            decision = Decision(kind="gang-aborted", pod=abort.pod, pod_uid=abort.uid, reason=text)
            self.view.decisions.put(signed(self.view, decision))
            with contextlib.suppress(ApiError):
                about = pod_reference(abort.pod, abort.uid)
                await record_event(self.client, about, "Warning", "GangAborted", text[:1000])

    async def _look_back(self, now: float) -> None:
        """Members that have succeeded count, and the pod watch does not show them."""
        queue = self.scheduler.queue
        short = [
            name
            for name, readiness in queue.readiness.items()
            if readiness.refusal is Refusal.GANG_INCOMPLETE
            and any(uid in queue.entries for uid in self.view.gangs.members.get(name, ()))
        ]
        self._short_since = {name: self._short_since.get(name, now) for name in short}
        first_look = now + _LOOK_BACK_AFTER_S
        self._look_back_at = {name: self._look_back_at.get(name, first_look) for name in short}
        due = min(short, key=self._look_back_at.__getitem__, default="")
        if self._look_back_at.get(due, math.inf) > now:
            return
        namespace = due.partition("/")[0]
        names = [name for name in short if name.startswith(f"{namespace}/")]
        self._look_back_at |= dict.fromkeys(names, now + _LOOK_BACK_EVERY_S)
        counts = {name: Counter[str]() for name in names}
        path, selector = f"/api/v1/namespaces/{quote(namespace)}/pods", "status.phase=Succeeded"
        async for page in pages(self.client, path, Pod, {"fieldSelector": selector}):
            for pod in page.items or ():
                for name in names if (said := read_said(pod)) else ():
                    if said and (membership := self.view.gangs.ended_in(name, said)):
                        counts[name][membership.task] += 1
        for name, by_task in counts.items():
            self.view.succeeded_seen(name, by_task)
        self.scheduler.allocator.sync(now)
        for name in counts.keys() & queue.readiness.keys():
            if now >= self._short_since[name] + _GIVEN_UP_AFTER_S and self._runs_unmarked(name):
                self.view.succeeded_seen(
                    name, counts[name] + Counter(queue.readiness[name].lacking)
                )

    def _runs_unmarked(self, name: str) -> bool:
        """Such a gang's missing members may have succeeded, and have been deleted since."""
        pods = filter(None, map(self.view.pods.get, self.view.gangs.get(name).bound))
        return any(pod.said and not pod.said.marker for pod in pods)

    async def _enqueue(self, now: float) -> None:
        """Kubeflow makes no pod while a Volcano PodGroup is pending, and Volcano is not there."""
        groups = list(self.view.gangs.groups.items()) if self.enqueue_volcano else []
        for (kind, _), group in groups:
            if kind == _VOLCANO and group.status.phase in ("", "Pending"):
                where = group.metadata
                path = (
                    f"/apis/{kind}/{POD_GROUP_VERSIONS[kind]}/namespaces/{quote(where.namespace)}"
                    f"/podgroups/{quote(where.name)}"
                )
                patch = {"status": {"phase": "Inqueue"}}
                with ignoring(HTTPStatus.NOT_FOUND):
                    await self.client.call("PATCH", f"{path}/status", patch)
                    continue
                # Its definition need not have a status subresource.
                await self.client.call("PATCH", path, patch)
