"""Finds out how pods ended. The watch of live pods shows only their state before that."""

import asyncio
import contextlib

from msgspec.structs import replace

from pipeline.endings import UNSEEN, ending_of
from pipeline.errors import GpubusError
from pipeline.events import Decision, MalformedError
from pipeline.kube.client import KubeClient, pod_path, read_object
from pipeline.kube.objects import Pod
from pipeline.tasks import wait_at_most

_AT_ONCE, _MOST_S = 4, 1.0


async def add_endings(client: KubeClient, unsent: dict[int, Decision]) -> None:
    """As far as the API server tells in a moment, since other decisions wait behind these."""
    unseen = [place for place, decision in unsent.items() if decision.cause == UNSEEN]

    async def work() -> None:
        while unseen:
            decision = unsent[place := unseen.pop()]
            with contextlib.suppress(GpubusError, MalformedError):
                pod = await read_object(client, pod_path(*(decision.pod or "/").split("/")), Pod)
                if pod and pod.metadata.uid == decision.pod_uid and pod.finished:
                    pod.metadata.deletion_timestamp = None  # It was deleted after its end.
                    unsent[place] = replace(decision, cause=ending_of(pod))

    async def share_out() -> None:
        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    if unseen:
        await wait_at_most(_MOST_S, share_out())
