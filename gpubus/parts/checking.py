"""The server's account of itself."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from aiohttp import web

from consumers.accounting.witness import Loss, Witness
from consumers.api.backup import accept, fill, lost_spans
from consumers.api.status import Status, quota_problems, teamless_namespaces
from consumers.api.throttle import in_turn
from consumers.placement.scarce_cpu import scarcity
from consumers.security.tls import Tls
from gpubus.parts.base import Core, Part
from gpubus.server_settings import ServerSettings
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_topics import check_accounts_topic, ensure_topics
from pipeline.errors import GpubusError
from pipeline.http import json_reply
from pipeline.slices import result_of
from pipeline.tasks import restarting
from pipeline.topics import Topic

_WITNESS_S = 10


class _Problems(NamedTuple):
    topics: str | None = None
    """Of those that scheduling needs."""
    accounts: str | None = None
    lost: Sequence[Loss] = ()
    witness: str | None = None


def checking(
    core: Core,
    settings: ServerSettings,
    tls: Tls | None,
    has_leader: Callable[[], bool],
    accounts_failure: Callable[[], str | None],
) -> Part:
    checks: list[asyncio.Task[_Problems]] = []
    kafka = core.bus.settings if isinstance(core.bus, KafkaBus) else None
    witness = None
    if kafka:
        topic = kafka.topic_name(Topic.ACCOUNTS)
        witness = Witness(core.client, core.bus, settings.placeholder_namespace, topic)

    async def problems() -> _Problems:
        if not (kafka and witness):
            return _Problems()
        if problem := await _problem(ensure_topics(kafka)):  # Someone may have changed them.
            return _Problems(topics=problem)
        accounts = await _problem(check_accounts_topic(kafka)) or accounts_failure()
        try:
            async with asyncio.timeout(_WITNESS_S):
                return _Problems(accounts=accounts, lost=await witness.losses())
        except (GpubusError, TimeoutError) as error:
            cause = str(error) or f"the accounts gave no answer in {_WITNESS_S} s"
            return _Problems(accounts=accounts, witness=None if accounts else cause)

    async def handle(_: web.Request) -> web.Response:
        if not checks or checks[0].done():  # Callers share one connection to the broker.
            checks[:] = [asyncio.create_task(problems())]
        found = await asyncio.shield(checks[0])
        starved = (
            [] if settings.steer_plain_pods else (await result_of(scarcity(core.view))).starved
        )
        ends = tls.current.ends if tls else {}
        status = Status(
            quota_problems=await quota_problems(core.view.quotas),
            team_notes=core.view.team_notes(),
            teamless_namespaces=await teamless_namespaces(core.view.quotas),
            waiting_for=core.view.waiting_for,
            checks_callers=settings.security is not None,
            namespace=settings.election.namespace if settings.election else None,
            has_leader=has_leader(),
            bind_deadline_seconds=settings.bind_deadline_s,
            bus_blind_seconds=core.view.agents.blind_for,
            topic_problem=found.topics,
            accounts_problem=found.accounts,
            lost_accounts=lost_spans(found.lost),
            witness_problem=found.witness,
            starved_nodes=starved,
            certificate_seconds_left={name: end - time.time() for name, end in ends.items()},
        )
        return json_reply(status)

    return Part(
        reads=[web.get("/v1/status", handle)],
        writes=[
            web.post("/v1/accounts/filled", in_turn(partial(fill, witness))),
            web.post("/v1/accounts/accept-loss", in_turn(partial(accept, witness))),
        ],
        leader_loops=restarting({"witness": witness.run} if witness else {}),
    )


async def _problem(check: Awaitable[object]) -> str | None:
    try:
        await check
    except GpubusError as error:
        return str(error)
    return None
