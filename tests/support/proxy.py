"""A loopback HTTP proxy that can delay, drop or answer calls on their way to a real server."""

import asyncio
import contextlib
import ssl

import aiohttp
from aiohttp import web

from gpubus.local.process import HOST, free_port
from pipeline.http import listening


class Proxy:
    def __init__(self, upstream, session):
        self.port = free_port()
        self.intercept = None
        """`async (request, forward) -> response`, for the calls that a test wants to disturb."""
        self.streams = []
        self._upstream, self._session = upstream, session

    def cut_streams(self):
        for task in self.streams:
            task.cancel()

    async def handle(self, request):
        body = await request.read()

        async def forward():
            headers = {
                k: request.headers[k]
                for k in ("Authorization", "Content-Type", "Impersonate-User")
                if k in request.headers
            }
            url = self._upstream + request.raw_path
            async with self._session.request(
                request.method, url, data=body, headers=headers
            ) as reply:
                if request.query.get("watch"):
                    return await self._stream(request, reply)
                return web.Response(
                    body=await reply.read(), status=reply.status, content_type="application/json"
                )

        return await (self.intercept(request, forward) if self.intercept else forward())

    async def _stream(self, request, reply):
        response = web.StreamResponse(status=reply.status)
        self.streams.append(asyncio.current_task())
        with contextlib.suppress(ConnectionError, aiohttp.ClientError):
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response


@contextlib.asynccontextmanager
async def proxy_to(upstream, plane=None):
    """With a control plane, both sides use its certificate."""
    serving, trusting = None, True
    if plane:
        serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        serving.load_cert_chain(plane.cert_file, plane.key_file)
        trusting = ssl.create_default_context(cafile=plane.cert_file)
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trusting, limit=0))
    proxy, app = Proxy(upstream, session), web.Application()
    app.router.add_route("*", "/{path:.*}", proxy.handle)
    async with listening(app, HOST, proxy.port, serving), session:
        try:
            yield proxy
        finally:
            proxy.cut_streams()


@contextlib.asynccontextmanager
async def proxied_api(plane, folder):
    """A proxy to the API server, with a `kubeconfig` that goes through it."""
    async with proxy_to(f"https://{HOST}:{plane.port}", plane) as proxy:
        proxy.kubeconfig = folder / "proxied-kubeconfig"
        plane.write_kubeconfig(proxy.kubeconfig, proxy.port)
        yield proxy
