"""`GET /v1/idle`: what running pods have booked and not used. See docs/idle.md."""

import time

from aiohttp import web
from msgspec import Struct

from consumers.api.throttle import require_ready, whole_number
from consumers.explain.waste import NamespaceWaste, PodWaste, Survey
from consumers.security.callers import asked_of
from consumers.state.view import View
from pipeline.errors import GpubusError, UsageError
from pipeline.slices import run_sliced

LIMIT, MAX_LIMIT = 50, 10_000


class Idle(Struct, kw_only=True):
    matched: int
    unknown_pods: int
    """How many of the matching pods have a load that is not known now."""


class IdlePods(Idle, kw_only=True):
    items: list[PodWaste]


class IdleNamespaces(Idle, kw_only=True):
    items: list[NamespaceWaste]


async def answer(view: View, request: web.Request) -> IdlePods | IdleNamespaces:
    by, limit = request.query.get("by", "pod"), whole_number(request, "limit", LIMIT, MAX_LIMIT)
    if by not in ("pod", "namespace"):
        raise UsageError(f"by is {by[:40]!r}; write pod or namespace")
    require_ready(view)
    if view.use.replaying:
        raise GpubusError("the server has just started and is reading past use; try again shortly")
    survey = Survey(view, asked_of(request), limit if by == "pod" else 0)
    await run_sliced(survey.steps(time.monotonic))
    spaces = survey.namespaces()
    unknown = sum(each.unknown_pods for each in spaces)
    if by == "namespace":
        return IdleNamespaces(items=spaces[:limit], matched=len(spaces), unknown_pods=unknown)
    matched = sum(each.pods for each in spaces)
    return IdlePods(items=survey.pods(), matched=matched, unknown_pods=unknown)
