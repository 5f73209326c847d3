"""Leaves no pod behind our scheduling gate when no server will be there to remove it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from consumers.leadership.lease import Lease
from consumers.scheduler.gate import Gate
from consumers.state.view import View
from pipeline.events import MalformedError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Pod
from pipeline.kube.watch import pages
from pipeline.queue_gate import nominate, ungate

log = logging.getLogger(__name__)

_PERIOD_S = 1.0
_SUCCESSOR_WITHIN_S, _OPEN_WITHIN_S = 3.0, 30.0
_AT_ONCE = 16


class GateKeeper:
    def __init__(self, view: View, gate: Gate, client: KubeClient, lease: Lease | None) -> None:
        self._view = view
        self._gate = gate
        self._client = client
        self._lease = lease
        self._has_gated = False
        """This server's webhook has gated a pod, which the view may not show yet."""

    def gates(self, pod: Pod) -> bool:
        """During an upgrade or a roll-back the leader may be one that would never remove it."""
        if self._lease and not self._lease.holder_ungates:
            return False
        self._has_gated |= (gated := self._gate.closes_on(pod, time.monotonic()))
        return gated

    async def run(self) -> None:
        lease = self._lease
        while True:
            await asyncio.sleep(_PERIOD_S)
            if lease and lease.leader_url and not lease.holder_ungates and self._any_gated():
                await self._open("the leader is of a release that knows no gates")

    async def hand_over(self) -> None:
        """This server has stopped."""
        if not (self._has_gated or self._any_gated()):
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SUCCESSOR_WITHIN_S):
                if self._lease and await self._lease.next_leader_ungates():
                    return
        await self._open("no server that removes gates has taken over")

    def _any_gated(self) -> bool:
        return any(pod.behind_gate for pod in self._view.unbound.values())

    async def _open(self, why: str) -> None:
        """The pods then wait in kube-scheduler's own queue, in the same order."""
        try:
            async with asyncio.timeout(_OPEN_WITHIN_S):
                unbound = {"fieldSelector": "spec.nodeName="}
                listed = pages(self._client, "/api/v1/pods", Pod, unbound)
                pods = [pod async for page in listed for pod in page.items or ()]
                if gated := [pod for pod in pods if pod.behind_gate]:
                    log.warning("removing the gate from %d pod(s), as %s", len(gated), why)
                # Time may run out, and a stale message does less harm than a gate.
                for edit in (self._ungate, self._clear):
                    left = iter(gated)
                    await asyncio.gather(*(edit(left) for _ in range(_AT_ONCE)))
        except (ApiError, MalformedError, TimeoutError) as error:
            log.warning("some pods are still gated (%r); CHANGELOG.md says how to free them", error)

    async def _ungate(self, pods: Iterator[Pod]) -> None:
        for pod in pods:
            try:
                await ungate(self._client, pod.key, pod.metadata.uid)
            except ApiError as error:
                log.warning("%s keeps its gate: %s", pod.key, error)

    async def _clear(self, pods: Iterator[Pod]) -> None:
        for pod in pods:
            with contextlib.suppress(ApiError):  # A roll-back takes this right away.
                await nominate(self._client, pod.key, pod.metadata.uid, "")
