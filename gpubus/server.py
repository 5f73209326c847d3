"""Wires up `gpubus serve`: its parts, who leads them, and who may call them."""

import contextlib
import logging
import ssl
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.api.probes import webhook_probe
from consumers.api.throttle import require_ready
from consumers.controllers.decisions import flush_decisions
from consumers.explain.members import gang_is_ours
from consumers.extender.admission import admission_routes
from consumers.extender.claims import ClaimReader
from consumers.leadership.forwarding import Forwarder, PeerTls
from consumers.leadership.gates import GateKeeper
from consumers.leadership.leader import Leader
from consumers.leadership.lease import Lease
from consumers.leadership.readiness import WebhookReadiness, reads_bus
from consumers.security.local import LocalOnly, is_local
from consumers.security.logins import Logins
from consumers.security.readers import Readers
from consumers.security.rights import READ, SCRAPE, WRITE, Rights
from consumers.security.scheduler import SchedulerOnly
from consumers.security.sources import FileSource
from consumers.security.tls import Tls
from gpubus.parts.accounting import accounting
from gpubus.parts.base import Core, Part
from gpubus.parts.checking import checking
from gpubus.parts.explaining import explaining
from gpubus.parts.reclaiming import reclaiming
from gpubus.parts.scheduling import scheduling
from gpubus.parts.showing import showing
from gpubus.server_settings import EVERY_ADDRESS, ServerSettings
from pipeline.bus.base import Bus
from pipeline.errors import UsageError, describe
from pipeline.http import MAX_BODY_BYTES, json_refusals, limited, listening, short_lived
from pipeline.kube.client import KubeClient
from pipeline.tasks import Loop, restarting, supervise

log = logging.getLogger(__name__)

MAX_REVIEW_BYTES = 8 * 2**20
"""The API server takes no pod over 3 MiB, and anyone may call the webhook."""
_WEBHOOK_CONNECTION_S = 1.5
"""Well within the 5 s for which the chart lets a server run on after it has left its Service."""
_NEEDS_AUTHORITY = "to let others log in, give the server --tls-secret and --namespace"


async def serve(settings: ServerSettings, bus: Bus) -> None:
    """Serve until cancelled. It listens at once, and is ready when the view is."""
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(KubeClient.connect(settings.kubeconfig))
        core, main = scheduling(settings, client, bus)
        stack.callback(core.binder.close)
        tls = _tls(settings, core)
        duties: dict[str, Loop] = {}
        # Binds that queue for a connection must not keep the Lease from being renewed.
        renewing = await stack.enter_async_context(KubeClient.connect(settings.kubeconfig))
        leading, forwarder, lease = await _leading(
            settings, core, renewing, partial(supervise, duties), tls
        )
        gate_keeper = GateKeeper(core.view, core.scheduler.gate, client, lease)
        stack.push_async_callback(gate_keeper.hand_over)
        accounts, keeper = accounting(core, settings.account_labels or ())
        has_leader = forwarder.has_leader if forwarder else lambda: True
        readiness = WebhookReadiness(
            core.view, forwarder.leader_reads_bus if forwarder else lambda: False
        )
        parts = [
            main,
            reclaiming(core, settings),
            explaining(core, settings),
            accounts,
            showing(core, settings),
            checking(core, settings, tls, has_leader, keeper.failure),
            Part(
                probes=[webhook_probe(core.view, readiness)],
                loops={"leading": leading, "gates": gate_keeper.run}
                | (restarting({"certificates": tls.run}) if tls else {}),
            ),
        ]
        probes = [route for part in parts for route in part.probes]
        scrapes = [route for route in probes if route.path == SCRAPE["path"]]
        probes = [route for route in probes if route not in scrapes]
        reads = [route for part in parts for route in part.reads]
        writes = [route for part in parts for route in part.writes]
        leader_reads = [route for part in parts for route in part.leader_reads]
        verbs = [route for part in parts for route in part.verbs]
        loops = {name: loop for part in parts for name, loop in part.loops.items()}
        duties |= {name: loop for part in parts for name, loop in part.leader_loops.items()}
        admission = _around(
            limited(MAX_REVIEW_BYTES),
            admission_routes(
                settings.webhook_routing,
                core.metrics,
                core.view.advertised,
                client,
                core.scheduler.evaluation,
                _known,
                gate_keeper.gates,
                settings.shared_accounts,
                partial(gang_is_ours, core.view),
                ClaimReader(client, core.view),
            ),
        )
        admission = _around(short_lived(_WEBHOOK_CONNECTION_S), admission)
        if forwarder:
            stack.push_async_callback(forwarder.aclose)
            verbs = _around(forwarder.around, verbs)
            leader_reads = _around(forwarder.preferring_leader, leader_reads)
        reads += leader_reads

        async def listen(
            routes: Sequence[web.RouteDef],
            port: int,
            context: ssl.SSLContext | None = None,
            host: str = settings.host,
        ) -> None:
            app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[json_refusals])
            app.add_routes(routes)
            await stack.enter_async_context(listening(app, host, port, context))
            log.info("listening on %s:%d%s", host, port, " with TLS" if context else "")

        security, secure = settings.security, settings.security or settings.webhook
        cure = f"send a token to the TLS port {secure.port}" if secure else _NEEDS_AUTHORITY
        local_reader = LocalOnly(core.metrics, "reads", cure).around
        plain = [*probes, *_around(local_reader, scrapes)]
        guarded = [*probes, *admission]
        if tls:
            logins = Logins(client, lambda: tls.current.pems.key)
            readers = Readers(
                client, core.metrics, logins, Rights(client, partial(_namespaces, core))
            )
            loops |= restarting({"logins": logins.sweep})
            guarded.append(readers.login_route())
            for right, routes in ((SCRAPE, scrapes), (READ, reads), (WRITE, writes)):
                guarded += [readers.guarded(route, right) for route in routes]
        if tls and security:
            scheduler = SchedulerOnly(security.scheduler_name, tls, core.metrics)
            guarded += _around(scheduler.around, verbs)
        else:
            plain += _around(local_reader, [*reads, *writes])
            plain += _around(LocalOnly(core.metrics, "verbs", _NEEDS_AUTHORITY).around, verbs)
            if settings.host not in (*EVERY_ADDRESS, settings.loopback):
                await listen(plain, settings.port, host=settings.loopback)
            if settings.host != settings.loopback:
                log.warning("only a scheduler on loopback can call; %s", _NEEDS_AUTHORITY)
        await listen(plain, settings.port)
        if tls and secure:
            await listen(guarded, secure.port, await tls.start())
        await supervise(loops)


def _tls(settings: ServerSettings, core: Core) -> Tls | None:
    if settings.security:
        return Tls(settings.security.certificates, core.client, core.metrics)
    if webhook := settings.webhook:
        return Tls(FileSource(webhook.cert_file, webhook.key_file), core.client, core.metrics)
    return None


async def _leading(
    settings: ServerSettings, core: Core, renewing: KubeClient, duties: Loop, tls: Tls | None
) -> tuple[Loop, Forwarder | None, Lease | None]:
    """The loop that runs the leader's duties. A server without an election always leads."""
    if (election := settings.election) is None:
        core.metrics.leader.set(1)
        return duties, None, None
    deadline_s = settings.bind_deadline_s
    url = settings.peer_url(election.advertise_host or await _own_host(settings, renewing))
    lease = Lease(renewing, election, url, settings.lease_s, partial(reads_bus, core.view))
    leader = Leader(lease, core.view, core.scheduler, core.client, core.metrics, deadline_s)
    core.binder.term = leader.term

    async def wind_up() -> None:
        await core.binder.finish()
        await flush_decisions(core.bus, core.view.decisions)

    def peer_tls() -> PeerTls:
        assert tls is not None
        return PeerTls(tls.current.calling, tls.current.name)

    forwarder = Forwarder(
        leader, lease, core.metrics, deadline_s, peer_tls if settings.security else None
    )
    return partial(leader.run, duties, wind_up), forwarder, lease


async def _own_host(settings: ServerSettings, client: KubeClient) -> str:
    """Where a standby may call this server."""
    if not settings.security:
        return settings.loopback
    try:
        return await client.own_address() if settings.host in EVERY_ADDRESS else settings.host
    except OSError as error:
        raise UsageError(
            f"cannot tell where a standby would reach this server ({describe(error)}); "
            "give --advertise-host"
        ) from error


def _namespaces(core: Core) -> Collection[str]:
    require_ready(core.view)
    return core.view.residents.namespaces


def _known(request: web.Request) -> bool:
    """Whether the caller is local or showed a certificate, which few API servers do."""
    return is_local(request) or bool(request.get_extra_info("peercert"))


def _around(
    wrap: Callable[[Handler], Handler], routes: Iterable[web.RouteDef]
) -> list[web.RouteDef]:
    return [web.route(r.method, r.path, wrap(r.handler), **r.kwargs) for r in routes]
