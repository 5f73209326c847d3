"""Keeps other sites, and this machine's other users, from reading the console."""

import hmac
import re

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

_OUR_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
"""With any port, since `ssh -L` may change it. A rebound name would be another site's."""
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def guard(secret: str) -> Middleware:
    """The secret is in the path, because a cookie would also go to every other port of the host."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _from_elsewhere(request):
            raise web.HTTPForbidden(text="The console answers only its own pages, on loopback.")
        shown = request.raw_path.removeprefix("/").partition("/")[0]
        if not hmac.compare_digest(shown.encode(errors="replace"), secret.encode()):
            raise web.HTTPForbidden(text="Open the whole address that gpubus printed at its start.")
        return await handler(request)

    return check


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _from_elsewhere(request: web.Request) -> bool:
    """A link may lead here from anywhere, as the page that has it cannot read the new one."""
    header = request.headers.get
    host = header("Host", "")
    if not _OUR_HOST.fullmatch(host) or header("Origin", f"http://{host}") != f"http://{host}":
        return True
    ours = header("Sec-Fetch-Site", "none") in ("none", "same-origin")
    return not ours and header("Sec-Fetch-Dest") != "document"
