"""Sends waiting pods back to the scheduler when room is reserved for them.

kube-scheduler knows nothing of cards, so it would leave them for five minutes. Any edit of a
waiting pod gets it filtered again within milliseconds.
"""

import asyncio
import logging
import time
from http import HTTPStatus
from itertools import islice

from consumers.metrics import Metrics
from consumers.placement.gates import obstacle
from consumers.placement.placer import Placer
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate
from pipeline.tasks import Outage, supervise

log = logging.getLogger(__name__)

NUDGE_ANNOTATION = "gpubus.io/nudge"
_PERIOD_S = 0.05
_AT_ONCE = 16
_RETRY_S, _LONGEST_RETRY_S = 1.0, 30.0


async def touch(client: KubeClient, key: str, uid: str) -> None:
    """Give the pod a new version."""
    await annotate(client, key, uid, {NUDGE_ANNOTATION: str(time.time_ns())})


def passing(error: ApiError) -> bool:
    """The API server was out of reach or busy, which says nothing of whether it allows an edit."""
    return error.status in (None, 429, 502, 503, 504)


class Requeuer:
    def __init__(self, view: View, placer: Placer, client: KubeClient, metrics: Metrics) -> None:
        self._view = view
        self.placer = placer
        self._client = client
        self._metrics = metrics
        self._failures: dict[str, tuple[float, float]] = {}
        """By UID: when to try again, and the pause after that."""
        self._outage = Outage(log, "requeueing waiting pods")

    async def run(self) -> None:
        await supervise({"dispatch": self._dispatch, "requeue": self._requeue_due})

    async def step(self, now: float) -> bool:
        """Requeue some of the pods that are due. Says whether there were any."""
        view, due = self._view, self.placer.dispatcher.due
        for uid in self.placer.queue.in_passing:
            if uid in view.unbound and obstacle(view, view.unbound[uid]) is None:
                due[uid] = None
        for uid in due.keys() - view.unbound.keys():
            del due[uid]
        self._failures = {uid: retry for uid, retry in self._failures.items() if uid in due}
        ready = (uid for uid in due if self._failures.get(uid, (now,))[0] <= now)
        uids = list(islice(ready, _AT_ONCE))
        for uid in uids:
            del due[uid]
        done = await asyncio.gather(*(self.requeue(view.unbound[uid]) for uid in uids))
        for uid in (uid for uid, ok in zip(uids, done, strict=True) if not ok):
            _, pause_s = self._failures.get(uid, (now, _RETRY_S))
            due[uid], self._failures[uid] = (
                None,
                (now + pause_s, min(2 * pause_s, _LONGEST_RETRY_S)),
            )
        return bool(uids)

    async def _dispatch(self) -> None:
        while True:
            await asyncio.sleep(0 if self.placer.dispatch(now=time.monotonic()) else _PERIOD_S)

    async def _requeue_due(self) -> None:
        while True:
            await asyncio.sleep(0 if await self.step(time.monotonic()) else _PERIOD_S)

    async def requeue(self, pod: GpuPod) -> bool:
        """Says whether it need not be tried again."""
        refusals = pod.refusals
        self.placer.queue.requeued(pod.uid)  # Now, since the retry can overtake the call's reply.
        try:
            await touch(self._client, pod.key, pod.uid)
        except ApiError as error:
            self.placer.queue.requeued(pod.uid, refusals or {})
            if error.status == HTTPStatus.NOT_FOUND:
                self._view.pod_missing(pod.uid)
            # A pod that was deleted a moment ago is no news, unless it is still there next time.
            if error.status != HTTPStatus.NOT_FOUND or pod.uid in self._failures:
                self._metrics.failed_nudges.inc()
                self._outage.failed(f"{pod.key}: {error}")
            return False
        self._metrics.nudges.inc()
        self._outage.over()
        return True
