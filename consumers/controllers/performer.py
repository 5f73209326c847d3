"""Runs the scheduler's step on the leader, and carries out its actions on the API server."""

import asyncio
import logging
import time
from http import HTTPStatus

from consumers.controllers.evictor import Evictor
from consumers.metrics import Metrics
from consumers.scheduler.actions import Action, Annotate, Evict, Tell, Wake
from consumers.scheduler.scheduler import Scheduler
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate, touch
from pipeline.queue_gate import nominate, tell, ungate
from pipeline.tasks import Outage, wait_at_most

log = logging.getLogger(__name__)

_PERIOD_S = 0.05
_OVERTAKEN = HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT


class Performer:
    def __init__(
        self, scheduler: Scheduler, client: KubeClient, evictor: Evictor, metrics: Metrics
    ) -> None:
        self._scheduler = scheduler
        self._client = client
        self._evictor = evictor
        self._metrics = metrics
        self._news = asyncio.Event()
        scheduler.view.on_pod_change = self._stir
        self._waking = Outage(log, "requeueing waiting pods")
        self._nominating = Outage(log, "nominating nodes")
        self._telling = Outage(log, "telling gated pods why they wait")
        self._annotating = Outage(log, "annotating pods")
        self._evicting = Outage(log, "evicting")

    async def run(self) -> None:
        """The scheduler bounds how many actions are under way."""
        self._scheduler.abandon(time.monotonic())
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._news.clear()
                for action in self._scheduler.step(time.monotonic()):
                    tasks.create_task(self.perform(action))
                await asyncio.sleep(0)
                if not self._scheduler.busy:
                    await wait_at_most(_PERIOD_S, self._news.wait())

    def _stir(self) -> None:
        if self._scheduler.queue.lines:
            self._news.set()

    async def perform(self, action: Action) -> None:
        failed = True
        try:
            failed = not await self._send(action)
        finally:
            self._scheduler.done(action, self._scheduler.view.now, failed=failed)
            self._news.set()

    async def _send(self, action: Action) -> bool:
        outage = self._evicting
        try:
            if isinstance(action, Wake):
                outage = self._waking
                await self._wake(action)
            elif isinstance(action, Tell):
                outage = self._telling
                await tell(
                    self._client,
                    action.pod,
                    action.uid,
                    action.version,
                    action.reason,
                    action.message,
                )
            elif isinstance(action, Annotate):
                outage = self._annotating
                await annotate(self._client, action.pod, action.uid, action.annotations)
            else:
                await self._evictor.evict(action)
        except ApiError as error:
            if isinstance(action, Tell) and error.status in _OVERTAKEN:
                return False
            if isinstance(action, Wake) and error.status == HTTPStatus.NOT_FOUND:
                self._scheduler.view.pod_missing(action.uid)
                # A pod that was deleted a moment ago is no news, unless it is still there later.
                if not action.again:
                    return False
            self._metrics.failed_nudges.inc(isinstance(action, Wake))
            outage.failed(str(error) if isinstance(action, Evict) else f"{action.pod}: {error}")
            return False
        outage.over()
        return True

    async def _wake(self, wake: Wake) -> None:
        if wake.nominee is not None:
            try:
                await nominate(self._client, wake.pod, wake.uid, wake.nominee)
                self._nominating.over()
            except ApiError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    raise
                # The pod starts without a nominee too, only at more cost to kube-scheduler.
                self._nominating.failed(f"{wake.pod}: {error}")
        await (ungate if wake.gated else touch)(self._client, wake.pod, wake.uid)
        self._metrics.nudges.inc()
