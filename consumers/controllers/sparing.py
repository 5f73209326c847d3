"""Sees to it that an eviction costs a job neither a retry nor its age in the queue.

The Job controller removes its finalizer from a pod that it deletes itself, so as not to count it.
The same is done here for each victim. Unlike suspending the Job, that leaves its other pods
running, and the eviction itself still answers to the disruption budgets.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from consumers.controllers.calls import for_each, if_allowed
from consumers.controllers.rounds import rounds
from consumers.state.view import View
from pipeline.evictions import EVICTING_ANNOTATION, Evicting, read_evicting
from pipeline.kube.client import ApiError, KubeClient, pod_path, read_object
from pipeline.kube.failures import attempt, ignoring
from pipeline.kube.objects import Pod
from pipeline.kube.pods import annotate
from pipeline.retries import JOB_FINALIZER, Job, Loss
from pipeline.routing.creators import controller_of
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 1.0
_CAREFUL_TRIES = 2
"""After so many conflicts no version is named, or a tenant could keep a pod by editing it."""


class Sparing:
    def __init__(self, view: View, client: KubeClient) -> None:
        self._view = view
        self._client = client
        self._under_way = Counter[str]()
        self._untracked: dict[str, str] = {}
        """By UID, the pods whose finalizer may be off. The view forgets one that has ended."""
        self._tidying = asyncio.Lock()
        self._outage = Outage(log, "undoing the notes of pods that were not evicted")

    @contextlib.contextmanager
    def under_way(self, uids: Sequence[str]) -> Iterator[None]:
        """Once it is over, `tidy` undoes what was prepared for the pods that have stayed."""
        self._under_way += Counter(uids)
        try:
            yield
        finally:
            self._under_way -= Counter(uids)

    async def prepare(self, uids: Sequence[str], *, keeps_age: bool) -> None:
        """Raises ApiError if a Job might be spared at another try, but not at this one."""
        async with self._tidying:
            pass  # An earlier try's undoing must not land after what follows.
        one = partial(self._prepare, {}, keeps_age)
        await for_each(uids[:1], one)  # The others are likely to be of the same Job.
        await for_each(uids[1:], one)

    async def _prepare(self, spared: dict[str, bool], keeps_age: bool, uid: str) -> None:
        view = self._view
        if (resident := view.resident(uid)) is None or resident.terminating:
            return
        queued = view.pods.get(uid)
        note = Evicting(uid=uid, keeps_age=keeps_age and bool(queued and queued.controller))
        if resident.owner_name.startswith("Job/"):
            with if_allowed(resident.key):
                if await self._untrack(resident.key, note, spared):
                    return
        if note.keeps_age:
            view.ages.note(uid, note)
            with contextlib.suppress(ApiError):  # Without it, only a new leader would not know.
                await annotate(self._client, resident.key, uid, {EVICTING_ANNOTATION: note.text()})

    async def _untrack(self, key: str, plain: Evicting, spared: dict[str, bool]) -> bool:
        """Says whether the pod needs nothing more."""
        note = Evicting(uid=plain.uid, keeps_age=plain.keeps_age, untracked=True)
        for tries in range(_CAREFUL_TRIES + 1):
            pod = await self._read(key, note.uid)
            if pod is None or pod.finished or pod.metadata.deletion_timestamp:
                return True  # Its end is not our doing, and has to count.
            before = read_evicting(pod)
            tracked = JOB_FINALIZER in (pod.metadata.finalizers or ())
            if not (before and before.untracked) and not (
                tracked and await self._may_spare(pod, spared)
            ):
                return False
            self._untracked[note.uid] = key
            edit = {
                "$deleteFromPrimitiveList/finalizers": [JOB_FINALIZER],
                "annotations": {EVICTING_ANNOTATION: note.text()},
            }
            with ignoring(HTTPStatus.CONFLICT):
                await self._patch(pod, edit, careful=tries < _CAREFUL_TRIES)
                if self._view.resident(note.uid):
                    self._view.ages.note(note.uid, note)
                return True
        return False

    async def _may_spare(self, pod: Pod, spared: dict[str, bool]) -> bool:
        if (owner := controller_of(pod.metadata)) is None:
            return False
        if owner.uid not in spared:
            namespace, name = (quote(s, safe="") for s in (pod.metadata.namespace, owner.name))
            path = f"/apis/batch/v1/namespaces/{namespace}/jobs/{name}"
            job = await read_object(self._client, path, Job)
            spared[owner.uid] = bool(job and job.loss is Loss.SPARED)
        return spared[owner.uid]

    async def run(self) -> None:
        async for _ in rounds(self._view, _PERIOD_S):
            await self.tidy()

    async def tidy(self) -> None:
        """Undo the notes of evictions that did not happen, whichever leader began them."""
        view = self._view
        async with self._tidying:
            noted = {uid: pod.key for uid in view.ages.evicting if (pod := view.resident(uid))}
            keys = noted | self._untracked

            async def undo(uid: str) -> None:
                with attempt(self._outage, f"{keys[uid]}: ", benign=[HTTPStatus.CONFLICT]):
                    await self._undo(uid, keys[uid])

            await for_each(list(filter(self._is_over, keys)), undo)

    def gone(self, uid: str) -> None:
        """It was evicted, so there is nothing to undo."""
        self._untracked.pop(uid, None)

    def _is_over(self, uid: str) -> bool:
        """The rest of a gang whose eviction was cut short is still to go, and may fail first."""
        gangs = self._view.gangs
        return uid not in self._under_way and uid not in gangs.evictions.get(
            gangs.name_of(uid) or "", ()
        )

    async def _undo(self, uid: str, key: str) -> None:
        pod = await self._read(key, uid)
        # A victim that has failed is taken to have lost its peers.
        if pod and not pod.metadata.deletion_timestamp and pod.status.phase != "Failed":
            if note := read_evicting(pod):
                edit: dict[str, Any] = {"annotations": {EVICTING_ANNOTATION: None}}
                tracked = {"finalizers": [JOB_FINALIZER]} if note.untracked else {}
                await self._patch(pod, edit | tracked, careful=True)
            self._view.ages.note(uid, None)
        self._untracked.pop(uid, None)

    async def _read(self, key: str, uid: str) -> Pod | None:
        pod = await read_object(self._client, pod_path(*key.split("/", 1)), Pod)
        return pod if pod and pod.metadata.uid == uid else None

    async def _patch(self, pod: Pod, edit: dict[str, Any], *, careful: bool) -> None:
        """A `careful` edit is refused if the pod has changed since it was read."""
        own = pod.metadata
        same = {"uid": own.uid} | ({"resourceVersion": own.resource_version} if careful else {})
        path = pod_path(own.namespace, own.name)
        await self._client.call("PATCH", path, {"metadata": same | edit}, strategic=True)
