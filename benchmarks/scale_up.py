"""A pool grows from nothing for a mix of pods and gangs, and shrinks again, under the stand-in.

The target is at most one node more than `gpubus plan` needs, and none once the pods have ended.
"""

import argparse
import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop
import yaml
from msgspec.structs import replace

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.launch import launched_stack
from benchmarks.progress import PODS
from consumers.explain.plans import Plan
from gpubus.client.server import ServerClient
from gpubus.inputs.pools import load_pools
from gpubus.replay.nodes import PlayedNode
from pipeline.errors import GpubusError
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Node, Pod
from pipeline.kube.watch import list_of
from pipeline.placeholders import PLACEHOLDER_LABEL

POOL = {"name": "a100", "labels": {"pool": "a100"}, "taints": [{"key": "gpu"}]} | {
    "gpus": [{"model": "NVIDIA A100-SXM4-80GB"}] * 8
}
_SIZES = ((1, 8192), (1, 20000), (1, 40000), (1, 4096), (1, None), (2, None))
_GROUP = "pod-group.scheduling.sigs.k8s.io"


def workload(count: int, seed: int) -> list[Json]:
    """Every eighth job is a gang of 2 to 4."""
    chance, pods = random.Random(seed), list[Json]()
    while len(pods) < count:
        size = min(count - len(pods), chance.randint(2, 4) if chance.random() < 1 / 8 else 1)
        shape = chance.choice(_SIZES if size == 1 else ((4, None), (1, None), (1, 20000)))
        labels = {f"{_GROUP}/name": f"g{len(pods)}", f"{_GROUP}/min-available": str(size)}
        for _ in range(size):
            pod = rig.pod(f"p{len(pods):03}", *shape)
            pod["metadata"]["labels"] = labels if size > 1 else {}
            pod["spec"]["tolerations"] = [{"key": "gpu", "operator": "Exists"}]
            pods.append(pod)
    return pods


async def planned(server: str, pools: Path, pods: list[Json]) -> int:
    """The fewest added nodes with which a plan places every pod."""
    (pool,), client = load_pools(pools), ServerClient(server)
    for count in range(1, len(pods) + 1):
        nodes = (PlayedNode(replace(pool, name=f"new-{n}")) for n in range(count))
        added = [{"node": node.manifest(), "gpus": node.inventory()} for node in nodes]
        plan = await client.fetch("/v1/plan", Plan, {"pods": pods, "add_nodes": added})
        if all(pod.node for pod in plan.pods):
            return count
    raise GpubusError("no number of nodes would take these pods")


async def grow_and_shrink(kubeconfig: Path, server: str, pools: Path, pods: list[Json]) -> Json:
    report: Json = {"pods": len(pods), "planned": await planned(server, pools, pods), "peak": 0}
    async with KubeClient.connect(kubeconfig) as client:

        async def counts() -> tuple[int, int, list[Pod]]:
            nodes, there = (
                len(await list_of(client, "/api/v1/nodes", Node)),
                await list_of(client, PODS, Pod),
            )
            report["peak"] = max(report["peak"], nodes)
            real = [pod for pod in there if PLACEHOLDER_LABEL not in (pod.metadata.labels or {})]
            return nodes, len(there) - len(real), real

        async def settled() -> bool:
            report["nodes"], placeholders, real = await counts()
            if len(real) < len(pods):
                raise GpubusError("a node was removed from under a pod")
            homes = {pod.spec.node_name for pod in real}
            return not placeholders and "" not in homes and len(homes) == report["nodes"]

        async def empty() -> bool:
            return await counts() == (0, 0, [])

        for pod in pods:
            await client.call("POST", PODS, pod)
        await _until(settled, "every pod to be bound, and every node to be in use")
        await asyncio.sleep(7)  # Longer than the stand-in takes to remove a node that looks idle.
        await settled()
        await client.call("DELETE", PODS, {"gracePeriodSeconds": 0}, timeout_s=120)
        await _until(empty, "the last node to go")
    return report


async def _until(done: Callable[[], Awaitable[bool]], what: str) -> None:
    for _ in range(400):
        if await done():
            return
        await asyncio.sleep(0.5)
    raise GpubusError(f"gave up waiting for {what}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    with rig.scratch() as folder:
        (file := folder / "pools.yaml").write_text(yaml.safe_dump({"nodes": [POOL]}))
        with launched_stack(folder, f"--node-pools={file}") as stack:
            where = (Path(stack.info.kubeconfig), stack.info.server, file)
            for seed in arguments.seeds:
                result = uvloop.run(grow_and_shrink(*where, workload(arguments.pods, seed)))
                print(json.dumps({"seed": seed} | result), flush=True)
