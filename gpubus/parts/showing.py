"""The view as others see it: lists, watches, and the formats of the replaced systems."""

from functools import partial

from aiohttp import web

from consumers.api.lists import own_rights, watch_routes
from consumers.compat.gpu_scheduler_reads import model_probes, model_reads
from consumers.compat.gpu_scheduler_verbs import ModelVerbs
from consumers.compat.gpushare_marks import advertise_capacity, pod_annotations
from consumers.compat.gpushare_routes import gpushare_reads, gpushare_verbs
from consumers.compat.nos import mirror_nos_status
from consumers.mirror.loop import mirror
from consumers.watch.hub import Hub
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.tasks import Loop, restarting


def showing(core: Core, settings: ServerSettings) -> Part:
    view, client, hub = core.view, core.client, Hub(core.view, core.metrics)
    writers: dict[str, Loop] = {"nos": partial(mirror_nos_status, view, client)}
    if mirror_namespace := settings.mirror_namespace:
        writers["mirror"] = partial(mirror, view, client, core.metrics, mirror_namespace)
    if settings.gpushare_compat:
        writers["gpushare capacity"] = partial(advertise_capacity, view, client)
        core.binder.annotators.append(partial(pod_annotations, view))
    return Part(
        reads=[
            *watch_routes(hub),
            web.get("/v1/rights", own_rights),
            *gpushare_reads(view),
            *model_reads(view, hub, mirror_namespace or "default"),
        ],
        verbs=[
            *gpushare_verbs(view, core.verbs, core.binder),
            *ModelVerbs(view, core.verbs).routes(),
        ],
        probes=model_probes(),
        loops=restarting({"watches": hub.run}),
        leader_loops=restarting(writers),
    )
