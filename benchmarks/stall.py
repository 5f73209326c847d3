"""The CPU of each route and search at two sizes, and the longest that it holds the event loop.

The whole server runs here, on the in-process bus and a canned API server. A hold is the CPU time
of all threads between two turns of the loop, so it counts the garbage collector and any thread
that has the interpreter's lock, but not other processes. Holds are counted in ordinary decisions.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import NamedTuple

import aiohttp
import uvloop
from aiohttp import web

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.beacons import CARDS, Beacon, Tenants, node_name
from benchmarks.canned_api import CannedApi, write_kubeconfig
from benchmarks.growth import PODS_PER_NODE, booked_pod, decide, places
from consumers.compat.gpu_scheduler_reads import FIRST, SECOND
from gpubus.cli.running import tune_collector
from gpubus.local.certificate import write_certificate
from gpubus.local.process import HOST, free_port
from gpubus.server import serve
from gpubus.server_settings import ServerSettings, WebhookSettings
from pipeline.bus.memory import MemoryBus
from pipeline.errors import GpubusError
from pipeline.events import Decision, encode
from pipeline.http import listening
from pipeline.topics import Topic

TARGET = 20
_DECISIONS, _HISTORY, _READERS = 100, 20_000, 4
_TIMEOUT_S = 300

Work = Callable[[], Awaitable[object]]


class Server(NamedTuple):
    url: str
    webhook_url: str
    api: CannedApi


def stored(manifest: Json) -> Json:
    """As the API server would give it back."""
    name = manifest["metadata"]["name"]
    manifest["metadata"] |= {
        "uid": _uid(name),
        "resourceVersion": "1",
        "creationTimestamp": "2026-01-01T00:00:00Z",
    }
    return manifest


def _uid(name: str) -> str:
    return f"{hash(name) % 2**64:016x}{name:->20}"


class Scene:
    """The cluster of `benchmarks.growth`, and the questions that are put to its server."""

    def __init__(self, nodes: int, api: CannedApi, session: aiohttp.ClientSession) -> None:
        self._nodes = nodes
        self._api = api
        self._session = session
        self._numbers = itertools.count()

    def works(self) -> Iterator[tuple[str, Work]]:
        lists = {
            "/v1/nodes": self._nodes,
            "/v1/pods": self._nodes * PODS_PER_NODE,
            f"{FIRST}/podresources": self._nodes * PODS_PER_NODE,
            f"{SECOND}/gpupods": self._nodes * PODS_PER_NODE,
            f"{SECOND}/gpunodes": self._nodes,
        }
        others = [f"{FIRST}/gpuinfos", "/gpushare-scheduler/inspect", "/metrics"]
        others += ["/v1/idle?limit=10000", "/v1/report", "/v1/quotas", "/v1/status"]
        others += [f"/gpushare-scheduler/inspect/{node_name(0)}", "/v1/accounts/export"]
        others += [f"/v1/holders?node={node_name(0)}", f"/v1/drain?node={node_name(0)}"]
        for path in (*lists, *others, "/v1/history?limit=10000"):
            yield path, partial(self._read, path)
        yield f"/v1/nodes, {_READERS} at once", partial(self._read_at_once, "/v1/nodes")
        for path, lines in lists.items():
            yield f"{path}?watch=true", partial(self._watch, path, lines)
        yield "/v1/why", self._why
        yield "/v1/plan", partial(self._plan, 100)
        yield "/v1/plan, a pod for every 5 nodes", partial(self._plan, self._nodes // 5)
        for path in ("/v1/queue", "/v1/defrag"):
            yield path, partial(self._read_with_a_wait, path)
        yield "a victim search", self._preempt

    async def _read(self, path: str, body: Json | None = None) -> None:
        method, data = ("POST", encode(body)) if body else ("GET", None)
        async with self._session.request(method, path, data=data) as reply:
            async for _ in reply.content.iter_any():
                pass

    async def _read_at_once(self, path: str) -> None:
        await asyncio.gather(*(self._read(path) for _ in range(_READERS)))

    async def _watch(self, path: str, lines: int) -> None:
        async with self._session.get(path, params={"watch": "true"}) as reply:
            while lines > 0:
                if not (piece := await reply.content.readany()):
                    raise GpubusError(f"the watch of {path} ended early")
                lines -= piece.count(b"\n")
        await asyncio.sleep(1)  # The server lets go of its copy.

    async def _refused(self, priority: int) -> str:
        """A pod that wants a whole node, of which none is empty."""
        name = f"large-{next(self._numbers)}"
        pod = self._api.unbound[name] = stored(rig.pod(name, CARDS, None))
        pod["spec"]["priority"] = priority
        names = [node_name(number) for number in range(self._nodes)]
        await self._read("/filter", {"Pod": pod, "NodeNames": names})
        return name

    async def _why(self) -> None:
        await self._read(f"/v1/why?pod=default/{await self._refused(0)}")

    async def _read_with_a_wait(self, path: str) -> None:
        await self._refused(0)
        await self._read(path)

    async def _plan(self, pods: int) -> None:
        await self._read("/v1/plan", {"pods": rig.mixed_pods(pods)})

    async def _preempt(self) -> None:
        self._api.evicted.clear()
        await self._refused(1000 + next(self._numbers))
        await asyncio.wait_for(self._api.evicted.wait(), _TIMEOUT_S)


async def longest_hold(work: Work) -> float:
    task, longest = asyncio.ensure_future(work()), 0.0
    while not task.done():
        before = time.process_time()
        await asyncio.sleep(0)
        longest = max(longest, time.process_time() - before)
    await task
    return longest


async def decision_seconds(url: str, nodes: int) -> float:
    """CPU time for filter, prioritize and bind, less that of the same calls answered by rote."""
    pods = [stored(pod) for pod in rig.mixed_pods(2 * _DECISIONS)]
    reply = {"NodeNames": [node_name(0)], "Error": ""}
    replies = {"filter": reply, "prioritize": [{"Host": node_name(0), "Score": 0}], "bind": reply}

    async def by_rote(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=encode(replies[request.match_info["verb"]]))

    async def timed(address: str, some: list[Json]) -> float:
        before = time.process_time()
        await decide(address, nodes, some)
        return (time.process_time() - before) / len(some)

    app, port = web.Application(), free_port()
    app.add_routes([web.post("/{verb}", by_rote)])
    await timed(url, pods[:_DECISIONS])  # To warm the caches.
    async with listening(app, HOST, port):
        return await timed(url, pods[_DECISIONS:]) - await timed(f"http://{HOST}:{port}", pods)


async def _filled_bus(nodes: int) -> MemoryBus:
    bus = MemoryBus(retained=max(nodes, _HISTORY))
    tenants: Tenants = {}
    for name, (node, index) in places(nodes).items():
        tenants.setdefault(node, []).append((name, _uid(name), index))
    for number, (node, pods) in enumerate(tenants.items()):
        await Beacon(bus, node, pods).report(-number)  # The beat on which it sends its usage.
    for number in range(_HISTORY):
        decision = Decision(kind="bound", node=node_name(number % nodes), pod=f"default/{number}")
        await bus.publish(Topic.DECISIONS, "", encode(decision))
    return bus


@contextlib.asynccontextmanager
async def served(nodes: int) -> AsyncIterator[Server]:
    api = CannedApi(
        (stored(rig.node(number)) for number in range(nodes)),
        (stored(booked_pod(name, *place)) for name, place in places(nodes).items()),
    )
    api_port, port, tls_port = free_port(), free_port(), free_port()
    with rig.scratch() as folder:
        kubeconfig = write_kubeconfig(folder / "kubeconfig", f"http://{HOST}:{api_port}")
        write_certificate(certificate := folder / "tls.crt", key := folder / "tls.key")
        settings = ServerSettings(
            kubeconfig=kubeconfig,
            host=HOST,
            port=port,
            webhook=WebhookSettings(tls_port, certificate, key),
            allow_scale_down=True,  # Or it would edit each node while the routes are measured.
            election=None,
            node_lease_s=3600,
        )
        async with listening(api.app, HOST, api_port):
            server = asyncio.create_task(serve(settings, await _filled_bus(nodes)))
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    while not await rig.get(f"http://{HOST}:{port}/readyz"):
                        if server.done():
                            server.result()
                        await asyncio.sleep(0.2)
                yield Server(f"http://{HOST}:{port}", f"https://{HOST}:{tls_port}", api)
            finally:
                server.cancel()
                await asyncio.gather(server, return_exceptions=True)


async def cpu_seconds(work: Work) -> float:
    """With that of the caller, the canned API server, and what the server does meanwhile."""
    before = time.process_time()
    await work()
    return time.process_time() - before


async def measure(
    nodes: int, rounds: int, only: str, smaller: dict[str, float]
) -> tuple[float, dict[str, float]]:
    """The worst hold, and each row's CPU. `smaller` has that of the size before."""
    timeout, worst, cpu = aiohttp.ClientTimeout(total=_TIMEOUT_S), 0.0, {}
    async with (
        served(nodes) as (url, _, api),
        aiohttp.ClientSession(
            url, timeout=timeout, raise_for_status=True, auto_decompress=False
        ) as session,
    ):
        decision_s = await decision_seconds(url, nodes)
        print(f"{nodes} nodes, {nodes * PODS_PER_NODE} pods: {decision_s * 1000:.1f} ms a decision")
        print(f"{'':62}  longest hold, ms  in decisions  median of rounds  CPU, ms  growth")
        for name, work in Scene(nodes, api, session).works():
            if only in name:
                holds = [await longest_hold(work) / decision_s for _ in range(rounds)]
                cpu[name] = statistics.median([await cpu_seconds(work) for _ in range(rounds)])
                worst = max(worst, *holds)
                print(
                    f"{name:62}  {max(holds) * decision_s * 1000:16.1f}  {max(holds):12.1f}"
                    f"  {statistics.median(holds):16.1f}  {cpu[name] * 1000:7.0f}"
                    + (f"  {cpu[name] / smaller[name]:6.1f}" if smaller else ""),
                    flush=True,
                )
        before = time.process_time()
        gc.collect()
        full_s = time.process_time() - before
        print(f"A full garbage collection would take {full_s / decision_s:.0f} decisions.\n")
    return worst, cpu


async def run(nodes: list[int], rounds: int, only: str) -> bool:
    """The target is for the largest size."""
    tune_collector()
    worst, cpu = 0.0, dict[str, float]()
    for size in sorted(nodes):
        worst, cpu = await measure(size, rounds, only, cpu)
    print(f"The target of {TARGET} decisions is {'met' if worst <= TARGET else 'MISSED'}.")
    return worst <= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the rows whose name has this text")
    sys.exit(not uvloop.run(run(**vars(parser.parse_args()))))
