"""Runs the scheduler's step on the leader, and carries out its actions on the API server."""

import asyncio
import contextlib
import logging
import time
from http import HTTPStatus

from consumers.controllers.evictor import Evictor
from consumers.metrics import Metrics
from consumers.scheduler.actions import Action, Annotate, Evict, Wake
from consumers.scheduler.scheduler import Scheduler
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate, touch
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 0.05


class Performer:
    def __init__(
        self, scheduler: Scheduler, client: KubeClient, evictor: Evictor, metrics: Metrics
    ) -> None:
        self._scheduler = scheduler
        self._client = client
        self._evictor = evictor
        self._metrics = metrics
        self._answered = asyncio.Event()
        self._waking = Outage(log, "requeueing waiting pods")
        self._annotating = Outage(log, "annotating pods")
        self._evicting = Outage(log, "evicting")

    async def run(self) -> None:
        """The scheduler bounds how many actions are under way."""
        self._scheduler.abandon(time.monotonic())
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._answered.clear()
                for action in self._scheduler.step(time.monotonic()):
                    tasks.create_task(self.perform(action))
                await asyncio.sleep(0)
                if not self._scheduler.busy:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_PERIOD_S):
                            await self._answered.wait()

    async def perform(self, action: Action) -> None:
        failed = True
        try:
            failed = not await self._send(action)
        finally:
            self._scheduler.done(action, self._scheduler.view.now, failed=failed)
            self._answered.set()

    async def _send(self, action: Action) -> bool:
        outage = self._evicting
        try:
            if isinstance(action, Wake):
                outage = self._waking
                await touch(self._client, action.pod, action.uid)
                self._metrics.nudges.inc()
            elif isinstance(action, Annotate):
                outage = self._annotating
                await annotate(self._client, action.pod, action.uid, action.annotations)
            else:
                await self._evictor.evict(action)
        except ApiError as error:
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
