"""Winning back GPUs that are idle, scattered, or starved of CPU; and draining them."""

from functools import partial

from aiohttp import web

from consumers.api.emptying import EmptyingReads
from consumers.api.throttle import in_turn
from consumers.controllers.emptying import EmptyingController
from consumers.controllers.evictor import Evictor
from consumers.controllers.plain_pods import steer_plain_pods
from consumers.controllers.preemption import Preemptor
from consumers.controllers.reclaiming import (
    mark_replacements,
    move_cause,
    namespace_watcher,
    reclaim_cause,
)
from consumers.placement.defrag.mover import Mover
from consumers.placement.defrag.scatter import scatter
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.tasks import restarting


def reclaiming(
    core: Core, settings: ServerSettings, preemptor: Preemptor, evictor: Evictor
) -> Part:
    view, placer, client, metrics = core.view, core.placer, core.client, core.metrics
    mover = Mover(view, placer, settings.moves_per_hour)
    # These cost less than the eviction of a pod that works, and has nowhere to go.
    preemptor.causes[:0] = [
        reclaim_cause(view, metrics),
        move_cause(mover, client, evictor, metrics),
    ]
    metrics.scattered_gpus.set_function(lambda: scatter(placer.evaluation.index).gpus)
    metrics.scattered_nodes.set_function(lambda: scatter(placer.evaluation.index).nodes)
    emptying = EmptyingController(view, placer, client, evictor, metrics)
    reads = EmptyingReads(view, placer, client, emptying)
    steering = partial(steer_plain_pods, view, client, enabled=settings.steer_plain_pods)
    return Part(
        leader_reads=[
            web.get("/v1/defrag", in_turn(reads.defrag)),
            web.get("/v1/drain", in_turn(reads.drain)),
        ],
        loops={"namespaces": namespace_watcher(client, view).run},
        leader_loops=restarting(
            {
                "emptying": emptying.run,
                "replacements": partial(mark_replacements, view, client),
                "plain pods": steering,
            }
        ),
    )
