"""Keeps autoscalers from removing a `share` node that holds bookings, or a node that is starting.

They measure a GPU node by its requested slots, so a node whose cards are full looks nearly empty.
Nor do they know that a share waits for a new node's driver.
"""

import asyncio
import time
from collections.abc import Mapping, Set
from http import HTTPStatus
from urllib.parse import quote

from consumers.state.growth import is_new
from consumers.state.view import View
from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Metadata, Named
from pipeline.kube.watch import list_of
from pipeline.tasks import Outage

_GUARDS = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
_WRITTEN = "gpubus.io/scale-down-guard"
"""Lists those of them that gpubus wrote. Any other is an operator's, whatever its value."""
_NODES = "/api/v1/nodes"
_PERIOD_S = 1.0
_PAUSE_S = 0.02
_RELIST_S = 600.0
"""What someone else has removed comes back after this long."""

_Marks = Mapping[str, str]


class NodeGuard:
    """With `allow` it guards no node for its bookings, and removes what it wrote for them."""

    def __init__(self, view: View, client: KubeClient, *, allow: bool = False) -> None:
        self._view = view
        self._client = client
        self._allow = allow
        self._known: dict[str, _Marks] = {}
        self._due: set[str] = set()
        self._awaited: Set[str] | None = None
        self._relist_at = 0.0
        self._outage = Outage(__name__, "guarding nodes against scale-down")

    async def run(self) -> None:
        with self._view.followed() as changes:
            while True:
                await asyncio.sleep(_PERIOD_S)
                await self.step(changes.take().nodes, time.monotonic())

    async def step(self, changed: set[str], now: float) -> None:
        self._due |= changed
        if (awaited := self._view.growth.awaited) != self._awaited:
            self._due.update(awaited or (), self._known if self._awaited is None else self._awaited)
            self._awaited = awaited
        if not self._view.ready:
            return
        try:
            if now >= self._relist_at:
                self._known = {node.name: _marks(node) for node in await self._read({})}
                self._due |= self._known.keys()
                self._relist_at = now + _RELIST_S
        except (ApiError, MalformedError) as error:
            self._outage.failed(str(error))
            return
        for name in sorted(self._due):
            try:
                await self._settle(name, now)
                self._due.remove(name)
            except (ApiError, MalformedError) as error:
                if not isinstance(error, ApiError) or error.status != HTTPStatus.CONFLICT:
                    self._outage.failed(str(error))
                await asyncio.sleep(_PAUSE_S)
        if not self._due:
            self._outage.over()

    async def _read(self, selector: Mapping[str, str]) -> list[Metadata]:
        return [node.metadata for node in await list_of(self._client, _NODES, Named, selector)]

    async def _settle(self, name: str, now: float) -> None:
        def edit(marks: _Marks) -> dict[str, str | None]:
            booked = not self._allow and _busy(self._view, name, marks)
            # A new leader leaves a new node as it is, until it knows whether a pod counts on it.
            awaited = _WRITTEN in marks if self._awaited is None else name in self._awaited
            new = is_new(self._view.kube_node(name), self._view.wall_s(now))
            return _edit(marks, busy=booked or (awaited and new))

        if self._view.kube_node(name) is None:
            self._known.pop(name, None)
        elif edit(self._known.get(name, {})):
            for node in await self._read({"fieldSelector": f"metadata.name={name}"}):
                if annotations := edit(_marks(node)):
                    # The version keeps us from claiming what an operator has just written.
                    patch = {"resourceVersion": node.resource_version, "annotations": annotations}
                    path = f"{_NODES}/{quote(name)}"
                    reply = await self._client.call("PATCH", path, {"metadata": patch})
                    node = decode(reply, Named).metadata
                self._known[name] = _marks(node)
            await asyncio.sleep(_PAUSE_S)


def _marks(node: Metadata) -> _Marks:
    annotations = node.annotations or {}
    return {key: annotations[key] for key in (*_GUARDS, _WRITTEN) if key in annotations}


def _busy(view: View, name: str, marks: _Marks) -> bool:
    # With no report, as after the loss of Kafka, a node stays as guarded as it was.
    shared = view.node(name).mode == "share" if view.cards(name) else _WRITTEN in marks
    return shared and any(not charge.stage.tentative for charge in view.ledger.on(name))


def _edit(marks: _Marks, *, busy: bool) -> dict[str, str | None]:
    """A merge patch of the node's annotations."""
    listed = marks.get(_WRITTEN, "").split(",")
    ours = [key for key in _GUARDS if key not in marks or (key in listed and marks[key] == "true")]
    wanted: dict[str, str | None] = dict.fromkeys(ours, "true" if busy else None)
    wanted[_WRITTEN] = ",".join(ours) if busy and ours else None
    return {key: value for key, value in wanted.items() if marks.get(key) != value}
