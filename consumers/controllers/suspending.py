"""Stops a Kubeflow job by suspending it, where the loss of a pod would fail it, and resumes it.

The label that is written with the suspension lets any leader find the job again.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from http import HTTPStatus
from math import inf
from typing import NamedTuple
from urllib.parse import quote

from consumers.controllers.calls import if_allowed
from consumers.controllers.rounds import rounds
from consumers.state.view import View
from pipeline.evictions import SUSPENDED_LABEL
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import attempt, ignoring
from pipeline.kube.objects import Metadata, Named, Pod
from pipeline.kube.watch import list_of
from pipeline.operators import KUBEFLOW, KUBEFLOW_KINDS
from pipeline.retries import KubeflowJob, Loss
from pipeline.routing.creators import plural
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_API = "/apis/kubeflow.org/v1"
_PERIOD_S, _LOOK_EVERY_S = 1.0, 60.0
_STOPS_WITHIN_S, _STOPS_CHECK_S = 10.0, 0.05
_TRIES = 5


class Fragile(NamedTuple):
    """A job that has to be suspended if a pod of it is to go."""

    path: str
    uid: str
    pods: list[str]
    """The UIDs of all that run, since all will go."""


class Suspending:
    def __init__(self, view: View, client: KubeClient) -> None:
        self._view = view
        self._client = client
        self._suspended: dict[str, bool] = {}
        """By the job's path, whether the last round found its pods gone."""
        self._outage = Outage(log, "resuming evicted Kubeflow jobs")

    async def fragile(self, victims: Iterable[str]) -> list[Fragile]:
        roles: dict[str, dict[str, str]] = {}
        for uid in victims:
            if pod := self._view.resident(uid):
                kind, _, name = pod.owner_name.partition("/")
                if kind in KUBEFLOW_KINDS:
                    role = pod.labels.get(f"{KUBEFLOW}/replica-type", "")
                    roles.setdefault(_path(kind, pod.namespace, name), {})[uid] = role
        found = []
        for path, lost in roles.items():
            with if_allowed(path):
                job = await read_object(self._client, path, KubeflowJob)
                if job and job.loss(lost.values()) is Loss.SUSPENDED:
                    pods = {pod.metadata.uid for pod in await self._pods_of(job.metadata)}
                    if not pods.isdisjoint(lost):
                        found.append(
                            Fragile(path, job.metadata.uid, sorted(filter(self._runs, pods)))
                        )
        return found

    async def stop(self, job: Fragile) -> list[str]:
        """Returns the pods that its operator has stopped, once it has or has had its time."""
        running = list(filter(self._runs, job.pods))
        with if_allowed(job.path), contextlib.suppress(TimeoutError):
            if not await self._suspend(job):
                return []
            async with asyncio.timeout(_STOPS_WITHIN_S):
                while any(map(self._runs, running)):
                    await asyncio.sleep(_STOPS_CHECK_S)
        return [uid for uid in running if not self._runs(uid)]

    async def _suspend(self, job: Fragile) -> bool:
        """One that is suspended already is left as it is."""
        for _ in range(_TRIES):
            latest = await read_object(self._client, job.path, KubeflowJob)
            if latest is None or latest.metadata.uid != job.uid or latest.suspended:
                break
            with ignoring(HTTPStatus.CONFLICT):
                try:
                    await self._set(job.path, latest.metadata, suspend=True)
                finally:  # It may have landed without an answer.
                    self._suspended[job.path] = False
                return True
        return False

    async def run(self) -> None:
        looked_at = -inf
        async for now in rounds(self._view, _PERIOD_S):
            if now - looked_at >= _LOOK_EVERY_S:
                with attempt(self._outage):
                    await self.look()
                    looked_at = now
            await self.resume()

    async def look(self) -> None:
        """Find the jobs that an earlier leader has suspended."""
        selector = {"labelSelector": SUSPENDED_LABEL}
        for kind in KUBEFLOW_KINDS:
            # Without the right to list them, none can have been suspended either.
            with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                for job in await list_of(self._client, f"{_API}/{plural(kind)}", Named, selector):
                    path = _path(kind, job.metadata.namespace, job.metadata.name)
                    self._suspended.setdefault(path, False)

    async def resume(self) -> None:
        """The operator counts a stopping pod as failed, so it gets a round to see the last go."""
        for path, was_empty in list(self._suspended.items()):
            with attempt(self._outage, f"{path}: ", benign=[HTTPStatus.CONFLICT]):
                job = await read_object(self._client, path, Named)
                if job is None or SUSPENDED_LABEL not in (job.metadata.labels or {}):
                    del self._suspended[path]
                    continue
                self._suspended[path] = empty = not await self._pods_of(job.metadata)
                if empty and was_empty:
                    await self._set(path, job.metadata, suspend=False)

    async def _set(self, path: str, seen: Metadata, *, suspend: bool) -> None:
        """It is refused if the job has changed, as its owner may just have suspended it."""
        labels = {SUSPENDED_LABEL: "true" if suspend else None}
        patch = {
            "metadata": {"resourceVersion": seen.resource_version, "labels": labels},
            "spec": {"runPolicy": {"suspend": suspend}},
        }
        await self._client.call("PATCH", path, patch)

    async def _pods_of(self, job: Metadata) -> list[Pod]:
        path = f"/api/v1/namespaces/{quote(job.namespace, safe='')}/pods"
        selector = {"labelSelector": f"{KUBEFLOW}/job-name={job.name}"}
        return [p for p in await list_of(self._client, path, Pod, selector) if p.owner == job.uid]

    def _runs(self, uid: str) -> bool:
        pod = self._view.resident(uid)
        return bool(pod and pod.bound and not pod.terminating)


def _path(kind: str, namespace: str, name: str) -> str:
    return f"{_API}/namespaces/{quote(namespace, safe='')}/{plural(kind)}/{quote(name, safe='')}"
