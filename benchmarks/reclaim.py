"""How soon a job is bound that takes back what its team lent, if its victims stop at once.

Two teams are guaranteed half of the cards each, and one has filled all with pods of one card.
Times are in seconds from the creation of the job's last pod, which comes through the webhook.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Sequence
from pathlib import Path

import uvloop

from benchmarks import rig
from benchmarks.arms import compared, medians, parse, scheduling, serving, tell
from benchmarks.audit import Json
from benchmarks.beacons import CARDS
from benchmarks.meters import Meter, quiet
from benchmarks.progress import PODS, Progress, watched
from gpubus.local.custom_resources import install_custom_resources
from pipeline.kube.client import KubeClient, pod_path
from pipeline.kube.objects import Pod
from pipeline.quotas import PLUGINS_QUOTA
from pipeline.request import GPU_RESOURCE

_OWNER = "owner"


class _Kubelets(Progress):
    """Ends each pod as soon as it is told to stop."""

    def __init__(self, client: KubeClient, tasks: asyncio.TaskGroup) -> None:
        super().__init__()
        self._client, self._tasks = client, tasks
        self.evicted: dict[str, float] = {}
        self.last_gone = 0.0

    def seen(self, pod: Pod) -> None:
        super().seen(pod)
        if pod.metadata.deletion_timestamp and pod.metadata.uid not in self.evicted:
            self.evicted[pod.metadata.uid] = time.monotonic()
            path = pod_path(pod.metadata.namespace, pod.metadata.name)
            self._tasks.create_task(self._client.call("DELETE", path, rig.AT_ONCE))

    def gone(self, pod: Pod) -> None:
        self.last_gone = time.monotonic()


async def _lend(cluster: rig.Rig, nodes: int) -> None:
    await install_custom_resources(cluster.plane.kubeconfig)
    await cluster.create("/api/v1/namespaces", [{"metadata": {"name": _OWNER}}])
    quota = {
        "apiVersion": PLUGINS_QUOTA.api_version,
        "kind": PLUGINS_QUOTA.kind,
        "metadata": {"name": "gpus"},
        "spec": {"min": {GPU_RESOURCE: nodes * CARDS // 2}},
    }
    for team in "default", _OWNER:
        await cluster.create(PLUGINS_QUOTA.path(team), [quota])
    await cluster.create(PODS, rig.holders(range(nodes), 1))


async def run_arm(
    arm: str, python: Path, kafka: str, nodes: int, sizes: Sequence[int], tries: int
) -> dict[int, Json]:
    runs: dict[int, list[Json]] = {size: [] for size in sizes}
    async with rig.cluster(nodes) as cluster, asyncio.TaskGroup() as tasks:
        await _lend(cluster, nodes)
        kubelets = _Kubelets(cluster.client, tasks)
        async with (
            serving(cluster, python, kafka, nodes) as server,
            watched(cluster.client, kubelets),
            scheduling(cluster, server.config, server.child) as children,
        ):
            for number, size in enumerate(size for size in sizes for _ in range(tries)):
                meter, before = Meter(children), len(kubelets.evicted)
                pods = rig.gang(f"job{number}", size, _OWNER)
                uids = await cluster.create(f"/api/v1/namespaces/{_OWNER}/pods", pods)
                created = time.monotonic()
                binds = await kubelets.binds(uids.values())
                evictions = [*kubelets.evicted.values()][before:]
                moments = {
                    "first_evicted_s": evictions[0],
                    "last_evicted_s": evictions[-1],
                    "last_gone_s": kubelets.last_gone,
                    "first_bound_s": binds[0],
                    "last_bound_s": binds[-1],
                }
                run: Json = {name: at - created for name, at in moments.items()}
                run |= {"creating_s": created - meter.started, "victims": len(evictions)}
                runs[size].append(tell(f"{arm}, job of {size}", run | {"cpu_ms": meter.ms()}))
                await quiet(children)
    return {size: medians(each) for size, each in runs.items()}


async def measure(arms: dict[str, Path], nodes: int, sizes: Sequence[int], tries: int) -> Json:
    async with rig.bus(nodes) as kafka:
        shape = kafka, nodes, sizes, tries
        found = {arm: await run_arm(arm, python, *shape) for arm, python in arms.items()}
    return {f"job of {size}": compared({arm: found[arm][size] for arm in arms}) for size in sizes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--sizes", type=int, nargs="+", default=(1, 16), help="in pods of one card")
    parser.add_argument("--tries", type=int, default=5, help="figures are their medians")
    if sum((args := parse(parser)).sizes) * args.tries > args.nodes * CARDS // 2:
        parser.error("the jobs would pass their team's guarantee; give more --nodes")
    print(json.dumps(uvloop.run(measure(**vars(args))), indent=2))
