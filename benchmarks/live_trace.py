"""Schedules an openb trace through real Kafka and the real kube-scheduler, then audits it."""

import argparse
import asyncio
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop
from rich.console import Console
from rich.progress import track

from benchmarks.audit import Json, audit
from benchmarks.launch import LaunchedStack, launched_stack
from benchmarks.meters import peak_mib
from benchmarks.progress import PODS, until, watched
from gpubus.inputs.trace import trace_manifest, trace_rows
from pipeline.errors import GpubusError
from pipeline.kube.client import KubeClient
from pipeline.request import SCHEDULER_NAME

WINDOW = 16
"""Pods undecided at once: enough to keep the scheduler busy, too few to reorder the trace."""


async def schedule(client: KubeClient, pods: list[Json], quiet_s: float) -> float:
    """Returns the seconds from the first pod's creation to the last bind."""
    async with watched(client) as progress:
        started, created = time.monotonic(), 0

        def has_room() -> bool:
            return created - len(progress.decided) < WINDOW

        def settled() -> bool:
            quiet = time.monotonic() - progress.last_bind > quiet_s
            return quiet and len(progress.decided) == created

        for pod in track(pods, "Scheduling", console=Console(stderr=True)):
            await until(has_room, "the scheduler")
            await client.call("POST", PODS, pod)
            created += 1
        await until(settled, "the last binds")
    return progress.last_bind - started


async def items(client: KubeClient, path: str) -> list[Json]:
    found: list[Json] = json.loads(await client.call("GET", path, timeout_s=120))["items"]
    return found


async def taints_written(stack: LaunchedStack) -> None:
    """A cluster has them long before its pods come."""
    async with KubeClient.connect(Path(stack.info.kubeconfig)) as client:
        counts: list[int] = []
        while len(counts) < 2 or counts[-1] != counts[-2]:
            await asyncio.sleep(10)
            nodes = await items(client, "/api/v1/nodes")
            counts.append(sum(len(node["spec"].get("taints", ())) for node in nodes))


def _waits_without_gpus(pod: Json) -> bool:
    limits = (each.get("resources", {}).get("limits", {}) for each in pod["spec"]["containers"])
    wants_gpus = any(name.startswith("nvidia.com/") for each in limits for name in each)
    return not (wants_gpus or pod["spec"].get("nodeName"))


async def measure(stack: LaunchedStack, pods: list[Json], quiet_s: float) -> Json:
    async with KubeClient.connect(Path(stack.info.kubeconfig)) as client:
        seconds = await schedule(client, pods, quiet_s)
        nodes = await items(client, "/api/v1/nodes")
        result = audit(nodes, stored := await items(client, PODS))
    timeout = aiohttp.ClientTimeout(total=30)
    async with aiohttp.request("GET", f"{stack.info.server}/metrics", timeout=timeout) as reply:
        metrics = await reply.text()
    binds = re.findall(r'^gpubus_binds_total\{result="(\w+)"\} (\S+)', metrics, re.MULTILINE)
    return {
        "nodes": len(nodes),
        "gpus": result.cards,
        "pods": len(pods),
        "bound": result.bound,
        "waiting": result.waiting,
        "waiting_without_gpus": sum(map(_waits_without_gpus, stored)),
        "seconds": round(seconds, 1),
        "pods_per_second": round(result.bound / seconds, 1),
        "gpu_allocation_percent": round(100 * result.cards_allocated / result.cards, 2),
        "server_peak_mib": peak_mib(stack.pid("server")),
        "server_binds": {name: int(float(count)) for name, count in binds},
        "over_booked_cards": len(result.over_booked),
        "wrong_bookings": len(result.wrong_bookings),
        "waiting_pods_that_would_fit": len(result.would_fit),
        "waiting_pods_not_judged": len(result.unjudged),
        "first_findings": result.findings[:10],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the folder of the openb CSVs")
    parser.add_argument("--nodes", default="openb_node_list_gpu_node.csv")
    parser.add_argument("--pods", default="openb_pod_list_default.csv")
    parser.add_argument(
        "--plain-pods",
        choices=[SCHEDULER_NAME, "default-scheduler"],
        default=SCHEDULER_NAME,
        help="the scheduler of the pods without GPUs",
    )
    parser.add_argument(
        "--quiet-seconds", type=float, default=15, help="audit after this long with no bind"
    )
    parser.add_argument("--steer-plain-pods", action="store_true", help="as for gpubus serve")
    args = parser.parse_args()
    flags = ["--bus=kafka", f"--nodes={args.trace / args.nodes}"]
    flags += ["--steer-plain-pods"] * args.steer_plain_pods
    pods = [trace_manifest(row) for row in trace_rows(args.trace / args.pods)]
    for pod in pods:
        pod["spec"]["schedulerName"] = args.plain_pods  # The webhook reroutes the GPU pods.
    with (
        tempfile.TemporaryDirectory(prefix="gpubus-bench-") as folder,
        launched_stack(Path(folder), *flags) as stack,
    ):
        if args.steer_plain_pods:
            uvloop.run(taints_written(stack))
        report = uvloop.run(measure(stack, pods, args.quiet_seconds))
    print(json.dumps(report, indent=2))
    sys.exit(1 if report["first_findings"] else 0)


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"live_trace: {error}")
