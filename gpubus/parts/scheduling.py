"""The view, the scheduling verbs, and the loops that act on the cluster."""

import asyncio
from functools import partial

from consumers.api.probes import probe_routes
from consumers.controllers.decisions import publish_decisions
from consumers.controllers.drift import DriftController
from consumers.controllers.evacuation import EvacuationController
from consumers.controllers.evictor import Evictor
from consumers.controllers.gangs import GangController
from consumers.controllers.listed_sizes import ListedSizes
from consumers.controllers.marker_events import MarkerEvents
from consumers.controllers.node_gc import erase_removed_nodes
from consumers.controllers.overusers import Overusers
from consumers.controllers.peers import PeerLookout
from consumers.controllers.performer import Performer
from consumers.controllers.placeholders import Placeholders
from consumers.controllers.quotas import QuotaController
from consumers.controllers.refusals import Refusals
from consumers.controllers.scale_down import NodeGuard
from consumers.controllers.scale_up import ScaleUp
from consumers.extender.binder import Binder
from consumers.extender.verbs import Verbs
from consumers.feed import (
    dra_watchers,
    follow_bus,
    gang_watchers,
    live_view,
    node_watcher,
    other_watchers,
    pod_watcher,
)
from consumers.metrics import Metrics
from consumers.placement.policies import make_policy
from consumers.scheduler.scheduler import Scheduler, SchedulerSettings
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.bus.base import Bus
from pipeline.kube.client import KubeClient
from pipeline.tasks import restarting


def scheduling(settings: ServerSettings, client: KubeClient, bus: Bus) -> tuple[Core, Part]:
    view = live_view(settings.view)
    metrics = Metrics(view)
    tuning = SchedulerSettings(
        shortlist_over=settings.shortlist_over,
        shortlist_size=settings.shortlist_size,
        gate_over=settings.gate_over,
        reserve_after_s=settings.reserve_after_s,
        moves_per_hour=settings.moves_per_hour,
    )
    scheduler = Scheduler(view, make_policy(settings.policy), tuning)
    binder = Binder(view, scheduler, client, metrics, settings.bind_deadline_s)
    evictor = Evictor(view, client, metrics)
    performer = Performer(scheduler, client, evictor, metrics)
    verbs = Verbs(view, scheduler, binder, metrics)
    quotas = QuotaController(view, client)
    marker_events = MarkerEvents(client)
    evacuation = EvacuationController(view, client, evictor, settings.evacuations_per_hour)
    core = Core(
        view=view,
        scheduler=scheduler,
        binder=binder,
        verbs=verbs,
        evictor=evictor,
        client=client,
        bus=bus,
        metrics=metrics,
    )
    pools, home = settings.node_pools, settings.placeholder_namespace

    async def scale_up() -> None:
        await ScaleUp(view, scheduler, client, metrics, pools, home).run()

    async def gangs() -> None:
        enqueue = settings.enqueue_volcano_groups
        await GangController(view, scheduler, client, metrics, enqueue_volcano=enqueue).run()

    async def sizes() -> None:
        await ListedSizes(view, client, gpushare_compat=settings.gpushare_compat).run()

    return core, Part(
        verbs=verbs.routes(),
        probes=probe_routes(view, metrics),
        loops={
            **other_watchers(client, view),
            "bus": partial(follow_bus, bus, view, metrics),
            "pods": pod_watcher(client, view, marker_events.seen).run,
            "nodes": node_watcher(client, view).run,
            "placement": partial(_tend, scheduler),
            **gang_watchers(client, view),
            **dra_watchers(client, view),
            **quotas.watchers(),
            "peers": PeerLookout(view, client).run,
        },
        leader_loops={
            **restarting({"scheduler": performer.run}, pause_s=0.5),
            "decisions": partial(publish_decisions, bus, view.decisions, metrics, client),
            # A new one for each term: what it timed in an earlier one says nothing of the gap.
            "warden": lambda: DriftController(
                view, client, settings.evict_over_share_s, evictor, evacuation.findings
            ).run(),
            # Pods that fit are still placed while one of these fails.
            **restarting({"quotas": quotas.run, "gangs": gangs, "sizes": sizes}),
            **restarting({"evacuation": evacuation.run}),
            **restarting({"scale-up": scale_up if pools else Placeholders(client, home).sweep}),
            **restarting({"refusals": Refusals(view, client, evictor).run}),
            **restarting(
                {"overusers": lambda: Overusers(view, evictor).run()}
                if settings.evict_overusers
                else {}
            ),
            **restarting(
                {
                    "sparing": evictor.sparing.run,
                    "resuming": evictor.suspending.run,
                    "notices": marker_events.run,
                }
            ),
            "janitor": partial(erase_removed_nodes, bus, view),
            "scale-down": lambda: NodeGuard(view, client, allow=settings.allow_scale_down).run(),
        },
    )


async def _tend(scheduler: Scheduler) -> None:
    """Placement's upkeep, one slice at a time, with waiting calls answered in between."""
    while True:
        await asyncio.sleep(0 if scheduler.tend() else 0.05)
