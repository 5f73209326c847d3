"""What the guard has found out about a caller, for the route that answers them."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from consumers.explain.sight import EVERYTHING, Sight
from pipeline.errors import GpubusError

NARROWED = frozenset(
    {
        "/v1/nodes",
        "/v1/pods",
        "/v1/why",
        "/v1/queue",
        "/v1/quotas",
        "/v1/free",
        "/v1/history",
        "/v1/timeline",
        "/v1/holders",
        "/v1/report",
        "/v1/idle",
        "/v1/rights",
    }
)
"""The reads whose answers keep to `sight_of(request)`. All others are closed to tenants."""


class ForbiddenError(GpubusError):
    """The caller is known, and may not ask this."""


def not_yours(namespace: str) -> ForbiddenError:
    """It is the same whether or not that namespace exists."""
    text = f"you may not list pods in the namespace {namespace[:63]}"
    return ForbiddenError(f"{text}; name one of yours with -n, or look in all of them with -A")


class Caller(NamedTuple):
    name: str = ""
    sight: Sight = EVERYTHING
    lapsed: Callable[[], Awaitable[str]] | None = None
    """It returns once their token or their rights no longer give this sight, and says why."""

    @property
    def tenant(self) -> str | None:
        """Whose limits the call counts against. None if they see everything.

        A namespace's service accounts count as one, since a tenant can make any number.
        """
        if self.sight.everything:
            return None
        is_account = self.name.startswith("system:serviceaccount:")
        return self.name.rpartition(":")[0] if is_account else self.name


CALLER = web.RequestKey("caller", Caller)
_LOCAL = Caller()


def caller_of(request: web.Request) -> Caller:
    """On the port without TLS only programs on this machine get through, and they see all."""
    caller: Caller = request.get(CALLER, _LOCAL)
    return caller


def sight_of(request: web.Request) -> Sight:
    return caller_of(request).sight


def asked_of(request: web.Request) -> Sight:
    """The caller's sight, less the namespaces that `?namespace=` leaves out."""
    return sight_of(request).only(filter(None, request.query.getall("namespace", ())))
