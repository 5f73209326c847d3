"""The route through which `gpubus fault` reaches simulated nodes."""

import re
from collections.abc import Mapping
from typing import Literal

from aiohttp import web
from msgspec import Struct

from gpubus.sim.node import SimulatedNode
from pipeline.errors import UsageError
from pipeline.events import Count, MalformedError, decode

_UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Fault(Struct, kw_only=True):
    node: str
    kind: Literal["xid", "use", "stop", "start"]
    gpu: int | None = None
    code: int | None = None
    mib: Count | None = None
    pod_uid: str | None = None


def fault_app(nodes: Mapping[str, SimulatedNode]) -> web.Application:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response({"done": _inject(nodes, decode(await request.read(), Fault))})
        except (UsageError, MalformedError) as error:
            return web.json_response({"error": str(error)}, status=400)

    app = web.Application()
    app.router.add_post("/fault", handle)
    return app


def _inject(nodes: Mapping[str, SimulatedNode], fault: Fault) -> str:
    node = nodes.get(fault.node)
    if node is None:
        some = ", ".join(list(nodes)[:5])
        raise UsageError(f"there is no simulated node {fault.node!r}; name one such as {some}")
    if fault.kind == "stop":
        node.stop_agent()
        return f"stopped the agent of {fault.node}"
    if fault.kind == "start":
        node.start_agent()
        return f"started the agent of {fault.node}"
    if fault.kind == "use":
        return _use(node, fault)
    if fault.gpu is None or fault.code is None:
        raise UsageError("xid needs a card and a code; add them as in --gpu 0 --code 79")
    _check_index(node, fault.gpu)
    node.nvml.log_xid(fault.gpu, fault.code)
    return f"GPU {fault.gpu} of {fault.node} logged Xid {fault.code}"


def _use(node: SimulatedNode, fault: Fault) -> str:
    if fault.gpu is None or fault.mib is None:
        raise UsageError("use needs a card and a size; add them as in --gpu 0 --mib 4096")
    _check_index(node, fault.gpu)
    if fault.mib > (size := node.nvml.cards[fault.gpu].spec.memory_mib or 0):
        raise UsageError(f"--mib: GPU {fault.gpu} has {size} MiB; give no more than that")
    if fault.pod_uid is not None and not _UID.fullmatch(fault.pod_uid):
        raise UsageError(f"--pod-uid: {fault.pod_uid!r} is not a UID; copy the pod's metadata.uid")
    node.use(fault.gpu, fault.mib, fault.pod_uid)
    who = f"pod {fault.pod_uid}" if fault.pod_uid else "a process in no pod"
    return f"{who} holds {fault.mib} MiB on GPU {fault.gpu} of {fault.node}"


def _check_index(node: SimulatedNode, index: int) -> None:
    if not 0 <= index < (count := len(node.nvml.cards)):
        name = node.spec.name
        raise UsageError(f"--gpu: {name} has {count} card(s); give an index below {count}")
