"""Repeats the webhook's warnings of markers as an event, since a controller shows them nobody."""

import asyncio
from typing import NamedTuple

from cachetools import TTLCache

from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Pod
from pipeline.kube.pods import passing, pod_reference, record_event
from pipeline.operators import JOBSET
from pipeline.request import SCHEDULER_NAME
from pipeline.routing.kin import group_named
from pipeline.routing.markers import IGNORED_ANNOTATION, SLICE_PREFIX
from pipeline.tasks import Outage

_KEPT = 4096
_DUE_S = 60.0
"""A standby that takes over tells what is this recent, so it may repeat an event."""
_EVENT_LASTS_S = 3600.0
_PERIOD_S = 0.5


class _Notice(NamedTuple):
    work: str
    text: str


class MarkerEvents:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._due: TTLCache[_Notice, tuple[str, str]] = TTLCache(_KEPT, _DUE_S)
        self._known: TTLCache[_Notice, bool] = TTLCache(_KEPT, _EVENT_LASTS_S)
        self._outage = Outage(__name__, "warning of ignored markers")

    def seen(self, pod: Pod) -> None:
        text = pod.annotations.get(IGNORED_ANNOTATION)
        concerns_us = pod.spec.scheduler_name == SCHEDULER_NAME or pod.spec.resource_claims
        if not text or pod.spec.node_name or not concerns_us:
            return
        notice = _Notice(_work(pod), text.replace("\n", ". ")[:1000])
        if notice not in self._known:
            self._known[notice], self._due[notice] = True, (pod.key, pod.metadata.uid)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            await self.tell()

    async def tell(self) -> None:
        for notice, pod in list(self._due.items()):
            reason = "GangSlicesIgnored" if SLICE_PREFIX in notice.text else "MarkersIgnored"
            about = pod_reference(*pod)
            try:
                await record_event(self._client, about, "Warning", reason, notice.text)
                self._outage.over()
            except ApiError as error:
                self._outage.failed(str(error))
                if passing(error):
                    return
            self._due.pop(notice, None)


def _work(pod: Pod) -> str:
    """What the pods that share one event have in common."""
    own = pod.metadata
    maker = (own.labels or {}).get(f"{JOBSET}/jobset-uid") or pod.owner
    return f"{own.namespace}/{maker or group_named(own, {})[1] or own.uid}"
