"""The server's account of itself."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import islice

from aiohttp import web

from consumers.api.status import Status
from consumers.placement.scarce_cpu import scarcity
from consumers.security.tls import Tls
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.bus.kafka import KafkaBus
from pipeline.errors import GpubusError
from pipeline.http import json_reply
from pipeline.slices import result_of


def checking(
    core: Core,
    settings: ServerSettings,
    tls: Tls | None,
    has_leader: Callable[[], bool],
    accounts_failure: Callable[[], str | None] = lambda: None,
) -> Part:
    checks: list[asyncio.Task[tuple[str | None, str | None]]] = []

    async def problems() -> tuple[str | None, str | None]:
        """Of the topics that scheduling needs, and of the accounts."""
        if not isinstance(core.bus, KafkaBus):
            return None, None
        if problem := await _problem(core.bus.check_topics()):
            return problem, None
        return None, await _problem(core.bus.check_accounts_topic()) or accounts_failure()

    async def handle(_: web.Request) -> web.Response:
        if not checks or checks[0].done():  # Callers share one connection to the broker.
            checks[:] = [asyncio.create_task(problems())]
        problem, accounts_problem = await asyncio.shield(checks[0])
        starved = (
            [] if settings.steer_plain_pods else (await result_of(scarcity(core.view))).starved
        )
        ends = tls.current.ends if tls else {}
        troubled = islice((each for each in core.view.quotas.accounts if each.problems), 100)
        status = Status(
            quota_problems={each.quota.key: each.problems[0] for each in troubled},
            waiting_for=core.view.waiting_for,
            checks_callers=settings.security is not None,
            namespace=settings.election.namespace if settings.election else None,
            has_leader=has_leader(),
            bind_deadline_seconds=settings.bind_deadline_s,
            bus_blind_seconds=core.view.agents.blind_for,
            topic_problem=problem,
            accounts_problem=accounts_problem,
            starved_nodes=starved,
            certificate_seconds_left={name: end - time.time() for name, end in ends.items()},
        )
        return json_reply(status)

    return Part(reads=[web.get("/v1/status", handle)])


async def _problem(check: Awaitable[None]) -> str | None:
    try:
        await check
    except GpubusError as error:
        return str(error)
    return None
