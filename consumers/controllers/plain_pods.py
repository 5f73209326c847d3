"""Steers pods without GPUs away from the nodes that are short of CPU, with a soft taint."""

import asyncio
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import field

from consumers.controllers.rounds import rounds
from consumers.placement.scarce_cpu import is_tainted, scarcity
from consumers.state.view import View
from pipeline.kube.client import KubeClient
from pipeline.kube.failures import attempt, ignoring
from pipeline.kube.objects import KubeStruct, Named
from pipeline.kube.watch import list_of
from pipeline.routing import CPU_TAINT
from pipeline.slices import result_of, sliced
from pipeline.tasks import Outage

_PERIOD_S = 5.0
_PAUSE_S = 0.01
_OURS: dict[str, Any] = msgspec.to_builtins(CPU_TAINT)


class _Spec(KubeStruct):
    taints: tuple[dict[str, Any], ...] = ()


class _Node(Named):
    """A patch replaces all taints, so the others are kept just as they came."""

    spec: _Spec = field(default_factory=_Spec)


async def steer_plain_pods(view: View, client: KubeClient, *, enabled: bool) -> None:
    """If it is not enabled, it only removes the taints that it wrote before, and then rests."""
    outage = Outage(__name__, "tainting the nodes that are short of CPU")
    async for _ in rounds(view, _PERIOD_S):
        changed = True  # After a failed round, a node may still be wrong.
        with attempt(outage):
            changed = await retaint(view, client, enabled=enabled)
        if not (enabled or changed):
            await asyncio.Event().wait()


async def retaint(view: View, client: KubeClient, *, enabled: bool) -> bool:
    """Says whether any node was wrong."""
    short = (await result_of(scarcity(view))).short if enabled else set()
    wrong = [
        name async for name in sliced(view.names()) if is_tainted(view, name) != (name in short)
    ]
    for name in wrong:
        selector = {"fieldSelector": f"metadata.name={name}"}
        for node in await list_of(client, "/api/v1/nodes", _Node, selector):
            others = [taint for taint in node.spec.taints if taint != _OURS]
            # Kubernetes allows one taint of each key and effect, and an operator's own stays.
            taken = any((t["key"], t["effect"]) == (_OURS["key"], _OURS["effect"]) for t in others)
            taints = [*others, _OURS] if name in short and not taken else others
            if len(taints) != len(node.spec.taints):
                version = {"resourceVersion": node.metadata.resource_version}
                patch = {"metadata": version, "spec": {"taints": taints}}
                with ignoring(HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    await client.call("PATCH", f"/api/v1/nodes/{quote(name, safe='')}", patch)
        await asyncio.sleep(_PAUSE_S)
    return bool(wrong)
