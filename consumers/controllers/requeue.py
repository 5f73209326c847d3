"""Sends waiting pods back to the scheduler when room appears.

kube-scheduler knows nothing of cards, so it would leave them for five minutes. Any edit of a
waiting pod gets it filtered again within milliseconds.
"""

import asyncio
import logging
import time
from http import HTTPStatus

from consumers.metrics import Metrics
from consumers.placement.placer import Placer
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

NUDGE_ANNOTATION = "gpubus.io/nudge"
_PERIOD_S = 0.1
_YIELD_EVERY = 50
_NAMESAKE = (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


async def touch(client: KubeClient, key: str, uid: str) -> None:
    """Give the pod a new version."""
    await annotate(client, key, uid, {NUDGE_ANNOTATION: str(time.time_ns())})


def passing(error: ApiError) -> bool:
    """The API server was out of reach or busy, which says nothing of whether it allows an edit."""
    return error.status in (None, 429, 502, 503, 504)


class Requeuer:
    def __init__(self, view: View, placer: Placer, client: KubeClient, metrics: Metrics) -> None:
        self._view = view
        self._placer = placer
        self._client = client
        self._metrics = metrics
        self._outage = Outage(log, "nudging waiting pods")

    async def run(self) -> None:
        owed: dict[str, set[str]] = {}
        while True:
            await asyncio.sleep(1 if owed else _PERIOD_S)
            if self._view.ready:
                owed = await self._sweep(self._view.take_roomier(), owed)

    async def _sweep(self, roomier: set[str], owed: dict[str, set[str]]) -> dict[str, set[str]]:
        """Returns the nudges that failed, each with the nodes that gave cause for it."""
        failed = {}
        pods = [
            pod
            for pod in self._view.unbound.values()
            if roomier or pod.uid in owed or pod.refused_in_passing
        ]
        # The scheduler's own order. Each pod is judged just before its nudge, so once
        # the room is taken again the rest are left in peace.
        for position, pod in enumerate(sorted(pods, key=lambda pod: (-pod.priority, pod.created))):
            nodes = roomier | owed[pod.uid] if pod.uid in owed else roomier
            latest = self._view.unbound.get(pod.uid)
            if latest and self._placer.worth_retrying(latest, nodes):
                if not await self.requeue(latest):
                    failed[pod.uid] = nodes
            elif position % _YIELD_EVERY == _YIELD_EVERY - 1:
                await asyncio.sleep(0)
        return failed

    async def requeue(self, pod: GpuPod) -> bool:
        """Says whether it need not be tried again."""
        refusals = pod.refusals
        if pod.refused_in_passing:
            pod.refusals = {}  # Now, since the scheduler's retry can overtake the call's reply.
        try:
            await touch(self._client, pod.key, pod.uid)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._view.pod_gone(pod.uid)
            elif error.status not in _NAMESAKE:
                self._outage.failed(str(error))
                if (latest := self._view.unbound.get(pod.uid)) and latest.refusals == {}:
                    latest.refusals = refusals
                return False
        else:
            self._metrics.nudges.inc()
            self._outage.over()
        return True

    nudge = requeue  # The released name.


# The released name.
Nudger = Requeuer
