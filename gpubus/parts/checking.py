"""The server's account of itself."""

import asyncio
import time
from collections.abc import Callable

from aiohttp import web

from consumers.api.status import Status
from consumers.security.tls import Tls
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.bus.kafka import KafkaBus
from pipeline.errors import GpubusError
from pipeline.http import json_reply


def checking(
    core: Core, settings: ServerSettings, tls: Tls | None, has_leader: Callable[[], bool]
) -> Part:
    checks: list[asyncio.Task[str | None]] = []

    async def topic_problem() -> str | None:
        try:
            if isinstance(core.bus, KafkaBus):
                await core.bus.check_topics()
        except GpubusError as error:
            return str(error)
        return None

    async def handle(_: web.Request) -> web.Response:
        if not checks or checks[0].done():  # Callers share one connection to the broker.
            checks[:] = [asyncio.create_task(topic_problem())]
        problem = await asyncio.shield(checks[0])
        ends = tls.current.ends if tls else {}
        status = Status(
            waiting_for=core.view.waiting_for,
            checks_callers=settings.security is not None,
            namespace=settings.election.namespace if settings.election else None,
            has_leader=has_leader(),
            bind_deadline_seconds=settings.bind_deadline_s,
            bus_blind_seconds=core.view.agents.blind_for,
            topic_problem=problem,
            certificate_seconds_left={name: end - time.time() for name, end in ends.items()},
        )
        return json_reply(status)

    return Part(reads=[web.get("/v1/status", handle)])
