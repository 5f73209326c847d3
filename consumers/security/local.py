"""Tells a program on this machine from a stranger, a proxy and a web page."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from consumers.metrics import Metrics
from pipeline.http import json_reply

_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Uri")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_local(request: web.Request) -> bool:
    """Whether a program on this machine calls directly. The peer's address alone does not tell.

    A mesh's sidecar calls from loopback too, but to the pod's address. An HTTP proxy, such as the
    API server's, adds a header. A web page sends its own name as the Origin, or as the Host.
    """
    headers, own = request.headers, request.get_extra_info("sockname")
    urls = (f"//{headers.get(hdrs.HOST, 'localhost')}", *headers.getall(hdrs.ORIGIN, ()))
    try:
        hosts = (request.remote, own and own[0], *(urlsplit(url).hostname for url in urls))
    except ValueError:
        return False
    return all(map(is_loopback, hosts)) and not any(name in headers for name in _PROXY_HEADERS)


class LocalOnly:
    """Guards the port without TLS. It takes no tokens, so that none is sent in plain text."""

    def __init__(self, metrics: Metrics, routes: str, cure: str) -> None:
        self._denied = metrics.denied.labels(routes)
        self._error = f"this port answers only direct calls to 127.0.0.1 or localhost; {cure}"

    def around(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if is_local(request):
                return await handler(request)
            self._denied.inc()
            return json_reply({"error": self._error}, 403)

        return handle
