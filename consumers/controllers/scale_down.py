"""Keeps autoscalers from removing a `share` node that holds bookings.

They measure a GPU node by its requested slots, so a node whose cards are full looks nearly empty.
"""

import asyncio
import time
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import quote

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


async def guard_nodes(view: View, client: KubeClient, *, allow: bool = False) -> None:
    """With `allow` it only removes what it wrote before."""
    outage = Outage(__name__, "guarding nodes against scale-down")
    known: dict[str, _Marks] = {}
    due: set[str] = set()
    relist_at = 0.0
    with view.followed() as changes:
        while True:
            await asyncio.sleep(_PERIOD_S)
            due |= changes.take().nodes
            if not view.ready:
                continue
            try:
                if time.monotonic() >= relist_at:
                    known = {node.name: _marks(node) for node in await _read(client, {})}
                    due |= known.keys()
                    relist_at = time.monotonic() + _RELIST_S
            except (ApiError, MalformedError) as error:
                outage.failed(str(error))
                continue
            for name in sorted(due):
                try:
                    await _settle(view, client, name, known, allow=allow)
                    due.remove(name)
                except (ApiError, MalformedError) as error:
                    if not isinstance(error, ApiError) or error.status != HTTPStatus.CONFLICT:
                        outage.failed(str(error))
                    await asyncio.sleep(_PAUSE_S)
            if not due:
                outage.over()


async def _read(client: KubeClient, selector: Mapping[str, str]) -> list[Metadata]:
    return [node.metadata for node in await list_of(client, _NODES, Named, selector)]


async def _settle(
    view: View, client: KubeClient, name: str, known: dict[str, _Marks], *, allow: bool
) -> None:
    def edit(marks: _Marks) -> dict[str, str | None]:
        return _edit(marks, busy=not allow and _busy(view, name, marks))

    if view.kube_node(name) is None:
        known.pop(name, None)
    elif edit(known.get(name, {})):
        for node in await _read(client, {"fieldSelector": f"metadata.name={name}"}):
            if annotations := edit(_marks(node)):
                # The version keeps us from claiming what an operator has just written.
                patch = {"resourceVersion": node.resource_version, "annotations": annotations}
                reply = await client.call("PATCH", f"{_NODES}/{quote(name)}", {"metadata": patch})
                node = decode(reply, Named).metadata
            known[name] = _marks(node)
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
