"""The console on a large cluster: its first page, and what ten open ones cost the scheduler.

The first page is timed from the start of `gpubus ui` until a running Chromium has painted what is
free and a screen of the map. An open console is a process of its own, whose map is asked for
as its script does.
"""

import argparse
import asyncio
import contextlib
import json
import re
import statistics
import time
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import uvloop
from playwright.async_api import Browser

from benchmarks import rig
from benchmarks.arms import medians, tell
from benchmarks.audit import Json
from benchmarks.browser import chromium
from benchmarks.growth import PODS_PER_NODE, populate
from benchmarks.meters import quiet
from benchmarks.progress import until
from benchmarks.throughput import time_binds
from gpubus.local.process import Child
from gpubus.scheduler_config import scheduler_config

_POLL_S = 5
_FIRST_PAINT = """new Promise(done => new PerformanceObserver(list => {
    for (const each of list.getEntriesByName("first-contentful-paint"))
        done((performance.timeOrigin + each.startTime) / 1000);
}).observe({type: "paint", buffered: true}))"""
_WHOLE = 'document.querySelectorAll(".node, .tile.queue").length'
_NEW_PODS = "/api/v1/namespaces/new/pods"


@contextlib.asynccontextmanager
async def console(name: str, folder: Path, url: str) -> AsyncIterator[tuple[Child, str]]:
    child = rig.python(name, folder, "gpubus", "ui", "--no-open", f"--server={url}")
    child.log.write_text("")
    with child:
        await until(lambda: "\n" in child.log.read_text(), "the console's address")
        if not (found := re.search(r"is at (\S+)", child.log.read_text())):
            raise child.failure("did not start")
        yield child, found[1]


async def first_page(browser: Browser, folder: Path, url: str, nodes: int) -> Json:
    began = time.monotonic()
    with rig.python("top", folder, "gpubus", "top", "node", f"--server={url}") as top:
        await until(lambda: top.exit_code is not None, "gpubus top node")
        if top.exit_code:
            raise top.failure("failed")
    top_s = time.monotonic() - began
    async with await browser.new_page(viewport={"width": 1920, "height": 1080}) as page:
        began = time.time()
        async with console("console", folder, url) as (_, address), asyncio.timeout(120):
            reply = await page.goto(address)
            page_s = await page.evaluate(_FIRST_PAINT) - began
            while await page.evaluate(_WHOLE) < nodes + 1:
                await asyncio.sleep(0.02)
            whole_s = time.time() - began
            if not (reply and _has_the_map(await reply.body())):
                page_s = whole_s
    times = {"top_node_s": top_s, "first_page_s": page_s, "last_row_s": whole_s}
    return times | {"ratio": page_s / top_s}


def _has_the_map(page: bytes) -> bool:
    return b'class="tile queue"' in page and b'id="node-' in page


async def _keep_open(address: str, shown: asyncio.Event, ages: list[float]) -> None:
    tag = ""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)) as session:
        while True:
            async with session.get(address, headers={"If-None-Match": tag}) as reply:
                if _has_the_map(await reply.read()):
                    shown.set()
                tag = reply.headers["ETag"]
                ages.append(float(reply.headers["Data-Age"] or 0))
            await asyncio.sleep(_POLL_S)


async def throughput(cluster: rig.Rig, server: Child, url: str, pods: int, consoles: int) -> Json:
    manifests = rig.mixed_pods(pods)
    for manifest in manifests:
        manifest["metadata"]["namespace"] = "new"
    await cluster.create(_NEW_PODS, manifests)
    async with contextlib.AsyncExitStack() as stack:
        children, ages = [], [0.0]
        for number in range(consoles):  # One after another, so that their reads are not in step.
            opened = console(f"console-{number}", cluster.folder, url)
            child, address = await stack.enter_async_context(opened)
            children.append(child)
            shown = asyncio.Event()
            stack.callback(asyncio.create_task(_keep_open(address, shown, ages)).cancel)
            await asyncio.wait_for(shown.wait(), 120)
        config = scheduler_config(url, str(cluster.plane.kubeconfig))
        rate, (own, *others) = await time_binds(cluster, config, pods, [server, *children])
    await cluster.client.call("DELETE", _NEW_PODS, rig.AT_ONCE, timeout_s=300)
    result = {"pods_per_second": rate, "server_cpu_ms_per_pod": own}
    return result | {"consoles_cpu_ms_per_pod": sum(others), "oldest_reading_s": max(ages)}


async def measure(nodes: int, pods: int, consoles: int, rounds: int, only: str | None) -> Json:
    report: Json = {"nodes": nodes, "running_pods": nodes * PODS_PER_NODE}
    async with rig.kafka() as kafka, rig.cluster(nodes) as cluster:
        await cluster.create("/api/v1/namespaces", [{"metadata": {"name": "new"}}])
        server, url = cluster.extender("gpubus", "serve", rig.ALONE, f"--kafka={kafka}")
        with rig.beacons(kafka, await populate(cluster, nodes)), server:
            await server.wait_until(lambda: rig.all_alive(url, nodes), 300)
            await quiet([server])
            if only != "throughput":
                async with chromium() as browser:
                    firsts = [
                        tell("first page", await first_page(browser, cluster.folder, url, nodes))
                        for _ in range(2 * rounds)
                    ]
                report["first page"] = medians(firsts[1:])  # The first has warmed the caches.
            if only != "first-page":
                runs: dict[int, list[Json]] = {0: [], consoles: []}
                for turn in range(rounds):
                    for count in sorted(runs, reverse=turn % 2 == 1):
                        run = await throughput(cluster, server, url, pods, count)
                        runs[count].append(tell(f"{count} consoles", run))
                each = [
                    with_them["pods_per_second"] / alone["pods_per_second"]
                    for alone, with_them in zip(*runs.values(), strict=True)
                ]
                report |= {f"{count} consoles": medians(own) for count, own in runs.items()}
                report["rates by round"] = [round(ratio, 3) for ratio in each]
                report["cost_percent"] = round(100 * (1 - statistics.median(each)), 1)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="each runs ten pods")
    parser.add_argument("--pods", type=int, default=2000, help="to bind in each run")
    parser.add_argument("--consoles", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("first-page", "throughput"))
    args = parser.parse_args()
    if min(args.nodes, args.pods - 1, args.consoles, args.rounds) < 1:
        parser.error("give at least one node, console and round, and two pods")
    print(json.dumps(uvloop.run(measure(**vars(args))), indent=2))
