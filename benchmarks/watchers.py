"""What watchers and a scraper cost in pods a second through the real kube-scheduler.

Half of the watchers follow the nodes and half the pods. The arms take turns, each on a new control
plane, and all run beside the same Kafka traffic. The exit status is 1 if a watcher missed anything.
"""

import argparse
import asyncio
import contextlib
import json
import re
import signal
import statistics
import sys

import uvloop

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.beacons import node_name
from benchmarks.meters import peak_mib
from benchmarks.progress import PODS
from benchmarks.throughput import time_binds
from gpubus.scheduler_config import scheduler_config

_LAST_ROUND_S = 2.5
"""For the watches to carry the last bind."""


async def run_arm(kafka: str, nodes: int, pods: int, watchers: int) -> Json:
    async with rig.cluster(nodes) as cluster, contextlib.AsyncExitStack() as stack:
        await cluster.create(PODS, rig.mixed_pods(pods))
        server, url = cluster.extender("gpubus", "serve", rig.ALONE, f"--kafka={kafka}")
        await stack.enter_context(server).wait_until(lambda: rig.all_alive(url, nodes))
        metered, folder = [server], cluster.folder

        async def watching() -> bool:
            return (folder / "watching").exists()

        if watchers:
            load = rig.python(
                "load", folder, "benchmarks.watch_load", url, str(watchers), str(folder)
            )
            await stack.enter_context(load).wait_until(watching)
            metered.append(load)
        config = scheduler_config(url, str(cluster.plane.kubeconfig))
        rate, costs = await time_binds(cluster, config, pods, metered)
        result: Json = {"pods_per_second": round(rate, 1), "server_peak_mib": peak_mib(server.pid)}
        for name, cost in zip(("server", "readers"), costs, strict=False):
            result[f"{name}_cpu_ms_per_pod"] = round(cost, 2)
        if watchers:
            await asyncio.sleep(_LAST_ROUND_S)
            metrics = await rig.get(f"{url}/metrics") or ""
            (dropped,) = re.findall(r"^gpubus_dropped_watchers_total (\S+)", metrics, re.M)
            server.send(signal.SIGTERM)
            await load.finish()
            result |= json.loads((folder / "watched.json").read_text())
            result["cut_off"] = int(float(dropped))
    return result


async def measure(nodes: int, pods: int, watchers: int, rounds: int) -> Json:
    runs: dict[int, list[Json]] = {0: [], watchers: []}
    async with rig.kafka() as kafka:
        with rig.beacons(kafka, {node_name(number): [] for number in range(nodes)}):
            for turn in range(rounds):
                for count in sorted(runs, reverse=turn % 2 == 1):
                    runs[count].append(await run_arm(kafka, nodes, pods, count))
                    print(f"{count} watchers: {runs[count][-1]}", file=sys.stderr)
    ratios = [
        round(watched["pods_per_second"] / alone["pods_per_second"], 3)
        for alone, watched in zip(runs[0], runs[watchers], strict=True)
    ]
    counts = ("that_got_everything", "pods_seen_booked", "pods_seen_on_cards")
    return {
        "nodes": nodes,
        "pods": pods,
        "watchers": watchers,
        "watched / alone": {"median": statistics.median(ratios), "rounds": ratios},
        "cost_percent": round(100 * (1 - statistics.median(ratios)), 1),
        "nothing_missed": all(
            [run[key] for key in counts] == [watchers - 1, pods, pods] for run in runs[watchers]
        ),
        "alone": _medians(runs[0]),
        "watched": _medians(runs[watchers]),
    }


def _medians(runs: list[Json]) -> Json:
    return {key: round(statistics.median(run[key] for run in runs), 2) for key in runs[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--watchers", type=int, default=100, help="at least 3; one is stalled")
    parser.add_argument("--rounds", type=int, default=3)
    if (args := parser.parse_args()).watchers < 3:
        parser.error("--watchers: give at least 3, one for each list and one to stall")
    report = uvloop.run(measure(**vars(args)))
    print(json.dumps(report, indent=2))
    sys.exit(0 if report["nothing_missed"] else 1)
