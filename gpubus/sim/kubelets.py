"""Plays the kubelet's part for every simulated node, from one watch of the bound pods."""

import asyncio
import math
from collections.abc import Mapping
from http import HTTPStatus

from gpubus.sim import lifecycle
from gpubus.sim.devices import AdmissionError
from gpubus.sim.node import SimulatedNode
from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.objects import Pod
from pipeline.tasks import Outage, wait_at_most

_CALLS_AT_ONCE = 16


class _Worker:
    """What is known of one pod. A task for each takes it from admission to deletion."""

    def __init__(self, pod: Pod) -> None:
        self.pod = pod
        self.changed = asyncio.Event()
        self.task: asyncio.Task[None]

    async def until_change(self, seconds: float = math.inf) -> None:
        await wait_at_most(None if math.isinf(seconds) else seconds, self.changed.wait())
        self.changed.clear()


class Kubelets:
    """A sink for a watch of pods."""

    def __init__(self, client: KubeClient, nodes: Mapping[str, SimulatedNode]) -> None:
        self._client = client
        self._nodes = nodes
        self._workers: dict[str, _Worker] = {}
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._outage = Outage(__name__, "reporting pods' status")

    def seen(self, pod: Pod) -> None:
        if worker := self._workers.get(pod.metadata.uid):
            if pod.finished and not worker.pod.finished:
                self._end(pod)
            worker.pod = pod
            worker.changed.set()
        elif node := self._nodes.get(pod.spec.node_name):
            worker = self._workers[pod.metadata.uid] = _Worker(pod)
            worker.task = asyncio.create_task(self._live(worker, node))

    def gone(self, pod: Pod) -> None:
        if worker := self._workers.pop(pod.metadata.uid, None):
            self._end(worker.pod)
            worker.task.cancel()

    def listed(self, uids: set[str], started_at: float) -> None:
        for uid in self._workers.keys() - uids:
            self.gone(self._workers[uid].pod)

    def close(self) -> None:
        self.listed(set(), 0)

    def _end(self, pod: Pod) -> None:
        """At once, since the next event may be the pod that takes its place."""
        if node := self._nodes.get(pod.spec.node_name):
            node.end_pod(pod.metadata.uid)

    async def _live(self, worker: _Worker, node: SimulatedNode) -> None:
        uid = worker.pod.metadata.uid
        try:
            if not worker.pod.finished:
                await node.admit(worker.pod)
                phase = await self._run(worker)
                node.end_pod(uid)
                await self._report(worker, lifecycle.status(worker.pod, phase))
        except AdmissionError as error:
            refusal = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
            await self._report(worker, refusal | {"message": f"Pod was rejected: {error}"})
        finally:
            node.end_pod(uid)
        while not worker.pod.metadata.deletion_timestamp:
            await worker.until_change()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        await self._call("DELETE", worker.pod, "", options)

    async def _run(self, worker: _Worker) -> str:
        """Returns the phase in which the pod ends."""
        if worker.pod.status.phase == "Pending":
            await self._report(worker, lifecycle.status(worker.pod, "Running"))
        clock = asyncio.get_running_loop().time
        started = clock()
        while not worker.pod.finished:
            if worker.pod.metadata.deletion_timestamp:
                await asyncio.sleep(lifecycle.stop_seconds(worker.pod))
                return "Failed"
            if (left := started + lifecycle.run_seconds(worker.pod) - clock()) <= 0:
                return "Succeeded"
            await worker.until_change(left)
        return worker.pod.status.phase

    async def _report(self, worker: _Worker, status: Mapping[str, object]) -> None:
        # The version keeps us from reviving a pod that someone else has just ended.
        while not worker.pod.finished:
            metadata = {"resourceVersion": worker.pod.metadata.resource_version}
            patch = {"metadata": metadata, "status": status}
            if await self._call("PATCH", worker.pod, "/status", patch):
                return
            await worker.until_change(1)

    async def _call(self, method: str, pod: Pod, suffix: str, body: object) -> bool:
        """Retry until the API server has answered. False means a conflict."""
        path = pod_path(pod.metadata.namespace, pod.metadata.name) + suffix
        while True:
            try:
                async with self._calls:
                    await self._client.call(method, path, body)
            except ApiError as error:
                if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                    return error.status == HTTPStatus.NOT_FOUND
                self._outage.failed(str(error))
                await asyncio.sleep(1)
            else:
                self._outage.over()
                return True
