"""How a listener treats its connections."""

from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from pipeline import http


async def test_a_connection_is_kept_until_it_is_old_and_then_ended_by_a_reply(monkeypatch):
    async def peer(request):
        return http.json_reply(request.get_extra_info("peername"))

    clock, app, ports = SimpleNamespace(), web.Application(), []
    monkeypatch.setattr(http, "time", clock)
    app.router.add_post("/", http.short_lived(2)(peer))
    async with TestClient(TestServer(app)) as client:
        for now in (0, 1, 2, 2, 3):
            clock.monotonic = lambda now=now: now
            reply = await client.post("/")
            ports.append(((await reply.json())[1], reply.headers.get("Connection")))
    first, second = ports[0][0], ports[3][0]
    assert ports == [(first, None), (first, None), (first, "close"), (second, None), (second, None)]
