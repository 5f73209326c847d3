"""Lists sizes in the capacity of `share` nodes, where a DeviceClass makes that necessary.

A scheduler profile without the DynamicResources plugin would need no such list, but it would bind
pods without their claims, and a pod that already waits cannot be moved to it.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Set
from functools import partial
from http import HTTPStatus
from urllib.parse import quote

from consumers.state.changes import Changes
from consumers.state.pods import GpuPod, lacks_listed_size
from consumers.state.view import View
from pipeline.device_classes import RIGHTS, UNLIMITED, sizes_to_list
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import touch
from pipeline.manifests import GPUSHARE_MEMORY, HAMI_CORES, HAMI_MEMORY, HAMI_PERCENTAGE
from pipeline.request import GPU_RESOURCE
from pipeline.slices import sliced
from pipeline.tasks import Outage

_USUAL = frozenset({GPU_RESOURCE, HAMI_MEMORY, HAMI_PERCENTAGE, HAMI_CORES})
"""Listed ahead of any pod. The hundreds of other sizes are listed only while pods have them."""
_PERIOD_S, _RETRY_S, _FORGET_EVERY_S = 0.25, 30.0, 600.0
_AT_ONCE = 8

_Edit = dict[str, str | None]
"""A merge patch of a node's capacity."""


class ListedSizes:
    def __init__(self, view: View, client: KubeClient, *, gpushare_compat: bool) -> None:
        """With `gpushare_compat`, another loop lists the true amount of gpushare's memory."""
        self._view = view
        self._client = client
        self._left_alone = {GPUSHARE_MEMORY} if gpushare_compat else set()
        self._asked: set[frozenset[str]] = set()
        self._forget_at = 0.0
        self._wanted: Set[str] | None = None
        self._again_at = math.inf
        self._gained = False
        self._pods_due: set[str] = set()
        self._retried: set[str] = set()
        """The waiting pods that have been tried again since a node last gained a size."""
        self._outage = Outage(__name__, "listing sizes on share nodes")

    async def run(self) -> None:
        with self._view.followed() as changes:
            while True:
                await asyncio.sleep(_PERIOD_S)
                touched = changes.take()
                if not (self._view.ready and self._view.dra.classes_listed):
                    self._wanted, self._forget_at = None, 0  # Look at everything afterwards.
                    continue
                await self._step(touched, time.monotonic())

    async def _step(self, touched: Changes, now: float) -> None:
        wanted, view = self._sizes(touched.pods, now), self._view
        nodes, pods = touched.nodes, touched.pods
        if wanted != self._wanted or now >= self._again_at:
            nodes, pods = set(view.kube_names()), set(view.unbound)
            self._wanted, self._again_at = wanted, math.inf
        edits = {name: edit async for name in sliced(nodes) if (edit := self._edit(name, wanted))}
        await self._send([partial(self._write, name, edit) for name, edit in edits.items()])
        self._pods_due |= pods
        if self._gained:  # The scheduler has until the next step to hear of it.
            self._retried.clear()
            self._pods_due.update(view.unbound)
            self._gained = False
        else:
            due, self._pods_due = self._pods_due - self._retried, set()
            waiting = (view.unbound[uid] for uid in due if uid in view.unbound)
            stopped = [pod for pod in waiting if lacks_listed_size(pod.message or "")]
            await self._send([partial(self._retry, pod) for pod in stopped])
        if self._again_at == math.inf:
            self._outage.over()

    def _sizes(self, touched: Set[str], now: float) -> Set[str]:
        pods = self._view.pods
        if now >= self._forget_at:
            self._asked = {_USUAL, *(pod.resources for pod in pods.values())}
            self._retried &= self._view.unbound.keys()
            self._forget_at = now + _FORGET_EVERY_S
        self._asked.update(pods[uid].resources for uid in touched if uid in pods)
        of_classes = set(self._view.dra.stand_for.values())
        return {size for each in self._asked for size in sizes_to_list(each, of_classes)}

    def _edit(self, name: str, wanted: Set[str]) -> _Edit:
        """A node whose mode is unknown stays as it is."""
        kube = self._view.kube_node(name)
        if kube is None or not (wanted or kube.sizes) or not self._view.cards(name):
            return {}
        edit = _corrections(kube.sizes, wanted, shares=self._view.node(name).mode == "share")
        return {size: edit[size] for size in edit.keys() - self._left_alone}

    async def _write(self, name: str, edit: _Edit) -> None:
        status = {"status": {"capacity": edit, "allocatable": edit}}
        await self._client.call("PATCH", f"/api/v1/nodes/{quote(name)}/status", status)
        self._gained |= UNLIMITED in edit.values()

    async def _retry(self, pod: GpuPod) -> None:
        """kube-scheduler 1.34 would leave a pod for five minutes after a node has gained a size."""
        await touch(self._client, pod.key, pod.uid)
        self._retried.add(pod.uid)

    async def _send(self, calls: list[Callable[[], Awaitable[None]]]) -> None:
        """A call that fails holds up no other, and all is looked at again after a while."""

        async def work() -> None:
            while calls:
                try:
                    await calls.pop()()
                except ApiError as error:
                    if error.status != HTTPStatus.NOT_FOUND:
                        cure = f"; {RIGHTS}" if error.status == HTTPStatus.FORBIDDEN else ""
                        self._outage.failed(f"{error}{cure}")
                        self._again_at = min(self._again_at, time.monotonic() + _RETRY_S)

        await asyncio.gather(*(work() for _ in range(min(len(calls), _AT_ONCE))))


def _corrections(listed: Mapping[str, str], wanted: Set[str], *, shares: bool) -> _Edit:
    """The amounts of other device plugins stay.

    A zero is left by a plugin that has gone, or by a kubelet that has lost its state. The kubelet
    would fail every pod that asks for that size.
    """
    if not shares:
        return {size: None for size, amount in listed.items() if amount == UNLIMITED}
    spare = {size for size, amount in listed.items() if amount in ("0", UNLIMITED)} - wanted
    lacking = {size for size in wanted if listed.get(size, "0") == "0"}
    return dict.fromkeys(spare) | dict.fromkeys(lacking, UNLIMITED)
