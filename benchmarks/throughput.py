"""Pods a second through the real kube-scheduler, with gpubus and without.

`queued` makes the pods beforehand, with no webhook, and times the first bind to the last. `created`
times the first creation to the last bind, and a gpubus server has its webhook. The arm `none` is
our scheduler profile without extenders, and `upstream` has kube-scheduler's own defaults but no
rate limit. Each run has a new control plane, and the arms take turns beside the same Kafka traffic.
"""

import argparse
import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import uvloop

from benchmarks import rig
from benchmarks.arms import OURS, SCHEDULER, medians, parse, ratios, scheduling, serving, tell
from benchmarks.audit import Json
from benchmarks.meters import Meter
from benchmarks.progress import PODS, until, watched
from gpubus.local.process import Child
from gpubus.scheduler_config import scheduler_config, stock_config
from pipeline.request import SCHEDULER_NAME
from pipeline.routing import BOOKED_RESOURCES

_STOCK = ("none", "upstream")
_DO_NOTHING = "do-nothing"
_FLAGS = {"no-shortlist": ["--shortlist-over=0"], "no-gate": ["--gate-over=0"]}


def stock_arm(arm: str, kubeconfig: str) -> Json:
    """The scheduler must go on ignoring the resources that only an extender counts."""
    if arm == "none":
        config = scheduler_config("", kubeconfig)
        del config["extenders"]
    else:
        config = stock_config(kubeconfig) | {"profiles": [{"schedulerName": SCHEDULER_NAME}]}
    ignoring = {"name": "NodeResourcesFit", "args": {"ignoredResources": list(BOOKED_RESOURCES)}}
    config["profiles"][0].setdefault("pluginConfig", []).append(ignoring)
    return config


@contextlib.asynccontextmanager
async def _extended(
    cluster: rig.Rig, arm: str, python: Path, kafka: str, nodes: int, *, webhook: bool
) -> AsyncIterator[tuple[Json, list[Child]]]:
    """kube-scheduler's configuration, and the extender if there is one."""
    kubeconfig = str(cluster.plane.kubeconfig)
    if arm in _STOCK:
        yield stock_arm(arm, kubeconfig), []
    elif arm == _DO_NOTHING:
        extender, url = cluster.extender("benchmarks.null_extender")

        async def ready() -> bool:
            return await rig.get(f"{url}/readyz") is not None

        with extender:
            await extender.wait_until(ready)
            yield scheduler_config(url, kubeconfig), [extender]
    else:
        flags = _FLAGS.get(arm, [])
        async with serving(cluster, python, kafka, nodes, *flags, webhook=webhook) as server:
            yield server.config, [server.child]


async def queued(arm: str, python: Path, kafka: str, nodes: int, pods: int) -> Json:
    async with rig.cluster(nodes) as cluster:
        await cluster.create(PODS, rig.mixed_pods(pods))
        async with _extended(cluster, arm, python, kafka, nodes, webhook=False) as (config, others):
            return await _binds(cluster, config, pods, others)


async def _binds(cluster: rig.Rig, config: Json, pods: int, others: Sequence[Child]) -> Json:
    async with watched(cluster.client) as progress:
        progress.bound.clear()  # Pods that already run are not counted.
        with cluster.plane.scheduler_from(SCHEDULER, config) as scheduler:
            await until(lambda: bool(progress.bound), "the first bind")
            meter = Meter([scheduler, *cluster.children, *others])
            await until(lambda: len(progress.bound) == pods, "the last bind")
            rate = (pods - 1) / (progress.last_bind - progress.first_bind)
            return {"pods_per_second": rate, "cpu_ms_per_pod": meter.ms(per=pods)}


async def time_binds(
    cluster: rig.Rig, config: Json, pods: int, metered: Sequence[Child]
) -> tuple[float, list[float]]:
    """Run a scheduler until all are bound. Returns pods a second, and each child's CPU ms a pod."""
    run = await _binds(cluster, config, pods, metered)
    return run["pods_per_second"], [run["cpu_ms_per_pod"][child.name] for child in metered]


async def created(arm: str, python: Path, kafka: str, nodes: int, pods: int) -> Json:
    manifests = rig.mixed_pods(pods)
    if arm not in (*_STOCK, _DO_NOTHING):
        manifests = [*map(rig.submitted, manifests)]
    async with (
        rig.cluster(nodes) as cluster,
        _extended(cluster, arm, python, kafka, nodes, webhook=True) as (config, others),
        watched(cluster.client) as progress,
        scheduling(cluster, config, *others) as children,
    ):
        meter = Meter(children)
        binds = await progress.binds((await cluster.create(PODS, manifests)).values())
        rate = pods / (binds[-1] - meter.started)
        return {"pods_per_second": rate, "cpu_ms_per_pod": meter.ms(per=pods)}


_CASES = {"queued": queued, "created": created}


async def measure(
    arms: dict[str, Path], cases: Sequence[str], nodes: int, pods: int, rounds: int
) -> Json:
    report: Json = {"nodes": nodes, "pods": pods}
    names = list(arms)
    async with rig.bus(nodes) as kafka:
        for case in cases:
            runs: dict[str, list[Json]] = {arm: [] for arm in arms}
            for turn in range(rounds):
                for arm in (*names[turn % len(names) :], *names[: turn % len(names)]):
                    run = await _CASES[case](arm, arms[arm], kafka, nodes, pods)
                    runs[arm].append(tell(f"{arm}, {case}", run))
            report[case] = {arm: medians(runs[arm]) for arm in arms}
            for other in (arm for arm in arms if arm != OURS and OURS in arms):
                each = [*map(ratios, runs[OURS], runs[other])]
                rates = {"rates_by_round": [ratio["pods_per_second"] for ratio in each]}
                report[case][f"{OURS} / {other}"] = medians(each) | rates
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parse(parser, _STOCK, (_DO_NOTHING, *_FLAGS))
    print(json.dumps(uvloop.run(measure(**vars(args))), indent=2))
