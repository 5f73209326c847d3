"""Here for the sandbox's own network, in which a server may listen on every address."""

import asyncio

import aiohttp
import uvloop
from aiohttp import web

from gpubus.local.process import free_port
from pipeline.http import listening
from tests.chart.helm import render
from tests.chart.test_chart import flags_of


async def test_the_charts_server_answers_on_ipv4_and_ipv6():
    host, port = flags_of(await render({}), "Deployment", "server")["host"], free_port()

    async def statuses():
        async with listening(web.Application(), host, port), aiohttp.ClientSession() as session:
            urls = [f"http://{address}:{port}" for address in ("127.0.0.1", "[::1]")]
            return [(await session.head(url)).status for url in urls]

    assert await asyncio.to_thread(uvloop.run, statuses()) == [404, 404]
