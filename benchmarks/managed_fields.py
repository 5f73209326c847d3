"""How long a pod with 1 MB of `managedFields` holds the server's loop, against a flat one.

The server is that of `benchmarks.stall`. The flat pod has the same bytes in one string.
"""

import argparse
import asyncio
import itertools
import statistics
from functools import partial

import aiohttp
import uvloop
from msgspec import Raw

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.beacons import node_name
from benchmarks.stall import Server, Work, longest_hold, served, stored
from gpubus.cli.running import tune_collector
from pipeline.events import encode

_BYTES = 10**6


def _chain(levels: int) -> str:
    return '{"f:a":' * levels + "{}" + "}" * levels


_PARTS = {
    "flat": '{"f:' + "a" * (_BYTES - 20) + '":{}}',
    "wide": "{}",
    "wide, with escapes": '{"k:{\\"name\\":\\"a\\"}":{}}',
    "800 deep": _chain(800),
    "9,000 deep": _chain(9000),
}
"""Each is repeated up to the size. Python can follow 800 levels, but not 9,000."""


def _pod(name: str, part: str) -> Json:
    fields = ",".join(f'"f:{n:06}":{part}' for n in range(_BYTES // (len(part) + 12)))
    entry = {"manager": "m", "operation": "Apply", "fieldsV1": Raw(f"{{{fields}}}")}
    pod = stored(rig.pod(name, 1, 1024))
    pod["metadata"]["managedFields"] = [entry]
    return pod


def _works(server: Server, session: aiohttp.ClientSession, pod: Json) -> dict[str, Work]:
    name = pod["metadata"]["name"]

    async def call(url: str, body: Json | None = None) -> bytes:
        method, data = ("POST", encode(body)) if body else ("GET", None)
        async with session.request(method, url, data=data, ssl=False) as reply:
            return await reply.read()

    async def watched() -> None:
        server.api.unbound[name] = pod
        while f'"{name}"'.encode() not in await call(f"{server.url}/v1/pods"):
            await asyncio.sleep(0.1)

    offer = {"Pod": pod, "NodeNames": [node_name(0)]}
    review = {"request": {"uid": name, "object": pod}}
    return {
        "the watch": watched,
        "/filter": partial(call, f"{server.url}/filter", offer),
        "/admit": partial(call, f"{server.webhook_url}/admit", review),
        "/v1/why": partial(call, f"{server.url}/v1/why?pod=default/{name}"),
    }


async def _hold(work: Work) -> tuple[float, str]:
    try:
        return await longest_hold(work), ""
    except aiohttp.ClientResponseError as refusal:
        return 0, f"refused with {refusal.status}"


async def run(rounds: int) -> None:
    tune_collector()
    holds: dict[str, dict[str, list[tuple[float, str]]]] = {}
    timeout = aiohttp.ClientTimeout(total=60)
    async with (
        served(10) as server,
        aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
    ):
        for number, (_, shape) in enumerate(itertools.product(range(rounds), _PARTS)):
            for way, work in _works(server, session, _pod(f"big-{number}", _PARTS[shape])).items():
                holds.setdefault(way, {}).setdefault(shape, []).append(await _hold(work))
    print(f"{'':32}  longest hold, ms  against flat")
    for way, shapes in holds.items():
        medians = {shape: statistics.median_low(each) for shape, each in shapes.items()}
        for shape, (hold_s, refusal) in medians.items():
            figures = f"{hold_s * 1000:16.1f}  {hold_s / medians['flat'][0]:12.1f}"
            print(f"{way:12}{shape:20}  {refusal or figures}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    uvloop.run(run(parser.parse_args().rounds))
