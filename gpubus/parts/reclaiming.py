"""Winning back GPUs that are idle, scattered, or starved of CPU; and draining them."""

from functools import partial

from aiohttp import web

from consumers.api.emptying import EmptyingReads
from consumers.api.throttle import in_turn
from consumers.controllers.emptying import EmptyingController
from consumers.controllers.plain_pods import steer_plain_pods
from consumers.placement.defrag.scatter import scatter
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.tasks import restarting


def reclaiming(core: Core, settings: ServerSettings) -> Part:
    view, scheduler, client, metrics = core.view, core.scheduler, core.client, core.metrics
    metrics.scattered_gpus.set_function(lambda: scatter(scheduler.evaluation.index).gpus)
    metrics.scattered_nodes.set_function(lambda: scatter(scheduler.evaluation.index).nodes)
    emptying = EmptyingController(view, scheduler, client, core.evictor)
    reads = EmptyingReads(view, scheduler, emptying)
    steering = partial(steer_plain_pods, view, client, enabled=settings.steer_plain_pods)
    return Part(
        leader_reads=[
            web.get("/v1/defrag", in_turn(reads.defrag)),
            web.get("/v1/drain", in_turn(reads.drain)),
        ],
        leader_loops=restarting({"emptying": emptying.run, "plain pods": steering}),
    )
