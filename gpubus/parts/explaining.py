"""The routes that explain: plans, why a pod waits, and history."""

from functools import partial

from aiohttp import web

from consumers.api.history import Historian
from consumers.api.plan import Planning
from consumers.api.queue import QueueReads
from consumers.api.throttle import in_turn
from consumers.api.why import Why
from consumers.placement.policies import make_policy
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.tasks import restarting


def explaining(core: Core, settings: ServerSettings) -> Part:
    policy, routing = partial(make_policy, settings.policy), settings.webhook_routing
    planning = Planning(core.view, core.client, policy, core.scheduler, routing)
    historian = Historian(core.view, core.bus)
    queue = QueueReads(core.view, core.scheduler)
    measures = {"queue metrics": queue.measure, "quota metrics": queue.measure_quotas}
    return Part(
        reads=[
            web.post("/v1/plan", planning.handle),
            web.get("/v1/history", in_turn(historian.answer)),
            web.get("/v1/timeline", in_turn(historian.timeline)),
        ],
        leader_reads=[
            web.get("/v1/why", in_turn(Why(core.view, core.client, queue, routing).answer)),
            web.get("/v1/queue", in_turn(queue.answer)),
            web.get("/v1/free", in_turn(queue.free)),
            web.get("/v1/quotas", in_turn(queue.quotas)),
        ],
        leader_loops=restarting(
            {name: partial(loop, core.metrics) for name, loop in measures.items()}
        ),
    )
