"""Pods a second through the real kube-scheduler: gpubus, a do-nothing extender, and none.

Each run has a new control plane with its pods queued beforehand. The arms take turns, share one
scheduler profile, and all run beside the same Kafka traffic.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
from collections.abc import Sequence

import uvloop

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.beacons import node_name
from benchmarks.meters import cpu_seconds, family_cpu_seconds
from benchmarks.progress import PODS, until, watched
from gpubus.local.process import Child
from gpubus.scheduler_config import scheduler_config

_FLAGS = {"gpubus": [], "gpubus, no shortlist": ["--shortlist-over=0"]}
_YARDSTICKS = ("do-nothing", "none")
ARMS = (*_FLAGS, *_YARDSTICKS)


async def run_arm(arm: str, kafka: str, nodes: int, pods: int) -> tuple[float, float]:
    """Pods a second from the first bind to the last, and the extender's CPU in ms a pod."""
    return (await _run_arm(arm, kafka, nodes, pods))[:2]


async def _run_arm(arm: str, kafka: str, nodes: int, pods: int) -> tuple[float, float, float]:
    """The same, and then the CPU of all processes together."""
    async with rig.cluster(nodes) as cluster, contextlib.AsyncExitStack() as stack:
        await cluster.create(PODS, rig.mixed_pods(pods))
        ours = ("gpubus", "serve", rig.ALONE, f"--kafka={kafka}", *_FLAGS.get(arm, ()))
        extender, url = cluster.extender(*ours if arm in _FLAGS else ["benchmarks.null_extender"])
        config = scheduler_config(url, str(cluster.plane.kubeconfig))

        async def ready() -> bool:
            if arm in _FLAGS:
                return await rig.all_alive(url, nodes)
            return await rig.get(f"{url}/readyz") is not None

        if arm == "none":
            _drop_extenders(config)
        stack.enter_context(extender)
        await extender.wait_until(ready)
        rate, (cost, total) = await _time_binds(cluster, config, pods, [extender])
    return rate, cost, total


def _drop_extenders(config: Json) -> None:
    """The scheduler must go on ignoring the resources that only an extender counts."""
    managed = (each.get("managedResources", ()) for each in config.pop("extenders"))
    ignored = {"ignoredResources": [resource["name"] for each in managed for resource in each]}
    config["profiles"][0]["pluginConfig"].append({"name": "NodeResourcesFit", "args": ignored})


async def time_binds(
    cluster: rig.Rig, config: Json, pods: int, metered: Sequence[Child]
) -> tuple[float, list[float]]:
    """Run a scheduler until all are bound. Returns pods a second, and each child's CPU ms a pod."""
    rate, costs = await _time_binds(cluster, config, pods, metered)
    return rate, costs[:-1]


async def _time_binds(
    cluster: rig.Rig, config: Json, pods: int, metered: Sequence[Child]
) -> tuple[float, list[float]]:
    """The last cost is that of this process and all that it has started."""

    def used() -> list[float]:
        return [*(cpu_seconds(child.pid) for child in metered), family_cpu_seconds()]

    async with watched(cluster.client) as progress:
        with cluster.plane.scheduler_from("scheduler", config):
            await until(lambda: bool(progress.bound), "the first bind")
            before = used()
            await until(lambda: len(progress.bound) == pods, "the last bind")
            costs = [1000 * (b - a) / pods for a, b in zip(before, used(), strict=True)]
    return (pods - 1) / (progress.last_bind - progress.first_bind), costs


async def measure(nodes: int, pods: int, rounds: int, arms: Sequence[str] = ARMS) -> Json:
    runs: dict[str, list[tuple[float, float, float]]] = {arm: [] for arm in arms}
    async with rig.kafka() as kafka:
        with rig.beacons(kafka, {node_name(number): [] for number in range(nodes)}):
            for turn in range(rounds):
                for arm in (*arms[turn % len(arms) :], *arms[: turn % len(arms)]):
                    runs[arm].append(run := await _run_arm(arm, kafka, nodes, pods))
                    text = "{:.1f} pods/s, {:.2f} ms, {:.2f} ms in all".format(*run)
                    print(f"{arm}: {text}", file=sys.stderr)
    report: Json = {"nodes": nodes, "pods": pods}
    for at, name in enumerate(("pods_per_second", "extender_cpu_ms_per_pod", "all_cpu_ms_per_pod")):
        report[name] = {a: round(statistics.median(run[at] for run in runs[a]), 2) for a in arms}
    for ours, other in itertools.product(_FLAGS, _YARDSTICKS):
        if ours in arms and other in arms:
            ratios = [round(a[0] / b[0], 3) for a, b in zip(runs[ours], runs[other], strict=True)]
            report[f"{ours} / {other}"] = {"median": statistics.median(ratios), "rounds": ratios}
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    print(json.dumps(uvloop.run(measure(**vars(parser.parse_args()))), indent=2))
