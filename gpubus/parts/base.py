"""What a part of the server is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from aiohttp import web

from consumers.controllers.evictor import Evictor
from consumers.extender.binder import Binder
from consumers.extender.verbs import Verbs
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.state.view import View
from pipeline.bus.base import Bus
from pipeline.kube.client import KubeClient
from pipeline.tasks import Loop


@dataclass(frozen=True, kw_only=True)
class Core:
    view: View
    scheduler: Scheduler
    binder: Binder
    verbs: Verbs
    evictor: Evictor
    client: KubeClient
    bus: Bus
    metrics: Metrics


@dataclass(frozen=True, kw_only=True)
class Part:
    reads: Sequence[web.RouteDef] = ()
    """Every server answers these, to viewers, and to tenants if `NARROWED` lists the path."""
    leader_reads: Sequence[web.RouteDef] = ()
    """The same, but a standby first asks the leader."""
    writes: Sequence[web.RouteDef] = ()
    """Every server answers these, to callers who may update the accounts."""
    verbs: Sequence[web.RouteDef] = ()
    """Only the leader answers these, and only to the scheduler."""
    probes: Sequence[web.RouteDef] = ()
    """Open to all, but for `/metrics`."""
    loops: Mapping[str, Loop] = field(default_factory=dict)
    leader_loops: Mapping[str, Loop] = field(default_factory=dict)
    """Started at each take-over, and cancelled when the lead is lost."""
