"""How the server's costs grow with the cluster: eight cards and ten running pods a node."""

import argparse
import asyncio
import json
import statistics
import sys
import time
from operator import truediv
from typing import Any

import aiohttp
import uvloop

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.beacons import SHARE_MIB, Tenants, card_uuid, node_name
from benchmarks.meters import cpu_seconds, peak_mib
from benchmarks.progress import PODS
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from pipeline.errors import GpubusError
from pipeline.events import encode

PODS_PER_NODE = 10
STARTS = 3


def places(nodes: int) -> dict[str, tuple[str, int]]:
    """Each pod's node and card. Nodes differ in how their pods lie on the cards."""
    return {
        f"old-{number}-{slot}": (node_name(number), slot % (3 + number % 6))
        for number in range(nodes)
        for slot in range(PODS_PER_NODE)
    }


def booked_pod(name: str, node: str, index: int) -> Json:
    share = Share(card_uuid(node, index), index, SHARE_MIB, 0)
    text = Assignment(version=1, containers={"main": (share,)}).to_json()
    manifest = rig.pod(name, 1, SHARE_MIB)
    manifest["metadata"]["annotations"] = {ASSIGNMENT_ANNOTATION: text}
    manifest["spec"]["nodeName"] = node
    return manifest


async def populate(cluster: rig.Rig, nodes: int) -> Tenants:
    where = places(nodes)
    manifests = (booked_pod(name, *place) for name, place in where.items())
    tenants: Tenants = {}
    for name, uid in (await cluster.create(PODS, manifests)).items():
        tenants.setdefault(where[name][0], []).append((name, uid, where[name][1]))
    return tenants


async def bare_read(cluster: rig.Rig, kafka: str) -> tuple[float, int]:
    """Seconds, and the records read."""
    arguments = ("benchmarks.bare_read", kafka, str(cluster.plane.kubeconfig))
    started = time.monotonic()
    with rig.python("bare-read", cluster.folder, *arguments) as child:
        await child.finish(300)
    return time.monotonic() - started, int(child.log.read_text().split()[-1])


async def decide(url: str, nodes: int, pods: list[Json]) -> None:
    """Filter, prioritize and bind each pod, with every node on offer."""
    names = [node_name(number) for number in range(nodes)]
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=30)) as session:

        async def call(verb: str, body: Json) -> Any:
            async with session.post(verb, data=encode(body)) as reply:
                return json.loads(await reply.read())

        for pod in pods:
            passed = (await call("/filter", {"Pod": pod, "NodeNames": names}))["NodeNames"]
            scores = await call("/prioritize", {"Pod": pod, "NodeNames": passed})
            best = max(scores, key=lambda entry: entry["Score"])["Host"]
            name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
            binding = {"PodName": name, "PodNamespace": "default", "PodUID": uid, "Node": best}
            if error := (await call("/bind", binding))["Error"]:
                raise GpubusError(f"a bind failed: {error}")


async def measure_size(nodes: int, decisions: int, idle_s: float, age_s: float) -> Json:
    async with rig.kafka() as kafka, rig.cluster(nodes) as cluster:
        tenants = await populate(cluster, nodes)
        pods = rig.mixed_pods(decisions)
        uids = await cluster.create(PODS, pods)
        for pod in pods:
            pod["metadata"]["uid"] = uids[pod["metadata"]["name"]]
        server, url = cluster.extender("gpubus", "serve", rig.ALONE, f"--kafka={kafka}")

        async def ready() -> bool:
            return await rig.get(f"{url}/readyz") is not None

        with rig.beacons(kafka, tenants):
            await asyncio.sleep(age_s)
            bare, cold = [], []
            for _ in range(STARTS):
                seconds, records = await bare_read(cluster, kafka)
                bare.append(seconds)
                started = time.monotonic()
                with server:
                    await server.wait_until(ready, 300)
                    cold.append(time.monotonic() - started)
            with server:
                await server.wait_until(lambda: rig.all_alive(url, nodes), 300)
                await asyncio.sleep(5)
                before = cpu_seconds(server.pid)
                await asyncio.sleep(idle_s)
                idle = (cpu_seconds(server.pid) - before) / idle_s
                before, started = cpu_seconds(server.pid), time.monotonic()
                await decide(url, nodes, pods)
                busy = cpu_seconds(server.pid) - before - idle * (time.monotonic() - started)
                return {
                    "pods": nodes * PODS_PER_NODE,
                    "records_replayed": records,
                    "cold_start_s": round(statistics.median(cold), 2),
                    "bare_read_s": round(statistics.median(bare), 2),
                    "cold_start_ratio": round(statistics.median(map(truediv, cold, bare)), 2),
                    "idle_percent_of_a_core": round(100 * idle, 1),
                    "cpu_ms_per_decision": round(1000 * busy / decisions, 2),
                    "all_nodes_alive_at_end": await rig.all_alive(url, nodes),
                    "peak_mib": peak_mib(server.pid),
                }


async def measure(
    sizes: list[int], decisions: int, idle_seconds: float, age_seconds: float
) -> Json:
    report: Json = {}
    for nodes in sizes:
        report[str(nodes)] = await measure_size(nodes, decisions, idle_seconds, age_seconds)
        print(nodes, report[str(nodes)], file=sys.stderr)
    small, large = report[str(sizes[0])], report[str(sizes[-1])]
    keys = ("cpu_ms_per_decision", "peak_mib", "cold_start_s")
    return report | {"growth": {key: round(large[key] / small[key], 1) for key in keys}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--decisions", type=int, default=500)
    parser.add_argument("--idle-seconds", type=float, default=60, help="whole cycles of snapshots")
    parser.add_argument("--age-seconds", type=float, default=60, help="of the log, before a start")
    print(json.dumps(uvloop.run(measure(**vars(parser.parse_args()))), indent=2))
