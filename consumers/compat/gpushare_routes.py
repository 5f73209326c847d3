"""The routes of gpushare's extender."""

import logging
from functools import partial
from http import HTTPStatus
from typing import Any

from aiohttp import web

from consumers.extender import wire
from consumers.extender.binder import Binder
from consumers.extender.verbs import Verbs
from consumers.state.view import View
from consumers.watch.ready import LongList, once_ready
from pipeline.gpushare import card_units, units_for
from pipeline.http import json_reply
from pipeline.request import GPU_RESOURCE
from pipeline.slices import sliced

log = logging.getLogger(__name__)

PREFIX = "/gpushare-scheduler"


def gpushare_verbs(view: View, verbs: Verbs, binder: Binder) -> list[web.RouteDef]:
    """Its entry has no prioritize verb, so the scheduler chooses and bind has the last word."""

    async def bind(body: bytes) -> web.Response:
        args = wire.read_bind_args(body)
        error = await binder.bind(args)
        pod = view.pods.get(args.uid)
        if not error and pod and pod.request and not all(a.counted for a in pod.request.asks):
            log.warning(
                "%s is booked but lacks %s, so the kubelet will not ask the agent for its card; "
                "let the webhook see the pod, or add that limit",
                pod.key,
                GPU_RESOURCE,
            )
        status = HTTPStatus.INTERNAL_SERVER_ERROR if error else HTTPStatus.OK
        return json_reply({"Error": error}, status)

    return [
        web.post(f"{PREFIX}/filter", verbs.handler("filter", verbs.answer_filter, HTTPStatus.OK)),
        web.post(f"{PREFIX}/bind", verbs.handler("bind", bind, HTTPStatus.INTERNAL_SERVER_ERROR)),
    ]


def gpushare_reads(view: View) -> list[web.RouteDef]:
    async def inspect(request: web.Request) -> web.StreamResponse:
        return await once_ready(view, partial(_inspect, request.match_info.get("node")))(request)

    return [web.get(f"{PREFIX}/inspect{tail}", inspect) for tail in ("", "/", "/{node}")]


def _inspect(name: str | None, view: View) -> LongList | dict[str, Any]:
    if name is None:
        nodes = (_node(view, each) async for each in sliced(view.names()) if view.has_node(each))
        return LongList(nodes, key="nodes")
    if view.has_node(name):
        return {"nodes": [_node(view, name)]}
    return {"nodes": [], "error": f"no GPU agent has reported for node {name}; check its name"}


def _node(view: View, name: str) -> dict[str, Any]:
    unit, devices = view.settings.gpushare_unit, []
    charges = {charge.pod: charge for charge in view.ledger.on(name) if not charge.stage.tentative}
    for state in view.node(name).cards:
        total, pods = card_units(state.card, unit), []
        for key in state.pods:
            load = charges[key].loads.get(state.card.uuid) if key in charges else None
            whole = load is None or load.memory_mib >= state.usable_mib
            namespace, _, pod = key.partition("/")
            used = total if load is None or whole else units_for(load.memory_mib, unit)
            pods.append({"name": pod, "namespace": namespace, "usedGPU": used})
        full = state.booked_mib >= state.usable_mib
        used = total if full else min(total, units_for(state.booked_mib, unit))
        devices.append({"id": state.card.index, "totalGPU": total, "usedGPU": used, "pods": pods})
    return {
        "name": name,
        "totalGPU": sum(device["totalGPU"] for device in devices),
        "usedGPU": sum(device["usedGPU"] for device in devices),
        "devs": devices,
    }
