"""What quotas cost the server, and how soon a lender starts once its victim has stopped.

`fold` times the view and the verbs alone, in one process. `live` uses the real kube-scheduler.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial

import msgspec
import uvloop

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.beacons import CARDS, node_name
from benchmarks.meters import cpu_seconds
from consumers.compat.crds import quota_definitions
from consumers.placement.policies import make_policy
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.local.custom_resources import DEFINITIONS
from gpubus.replay.cluster import Cluster
from gpubus.scheduler_config import scheduler_config
from pipeline.kube.objects import Pod
from pipeline.kube.watch import list_of
from pipeline.manifests import HAMI_MEMORY
from pipeline.quotas import NOS_QUOTA, RESOURCE_QUOTA, TEAM, QuotaKind, QuotaObject
from pipeline.request import DEFAULT_POLICY, GPU_RESOURCE

_TURN = 25
_RECLAIMS = 10


def _manifest(kind: QuotaKind, namespace: str, spec: Json) -> Json:
    metadata = {"name": "gpus", "namespace": namespace}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, "spec": spec}


def _quotas(count: int) -> Iterator[tuple[QuotaKind, Json]]:
    """Caps and elastic quotas in turn, which every pod is checked against and passes."""
    for number in range(count):
        elastic = {"min": {HAMI_MEMORY: "1000Gi"}, "max": {HAMI_MEMORY: "2000Gi"}}
        cap = {"hard": {f"limits.{HAMI_MEMORY}": "2000Gi"}}
        kind, spec = (NOS_QUOTA, elastic) if number % 2 else (RESOURCE_QUOTA, cap)
        yield kind, _manifest(kind, f"team-{number}", spec)


def _tree(count: int) -> tuple[list[tuple[QuotaKind, Json]], int]:
    """So many Teams, five deep, each with a limit. Returns them and the number of leaves."""
    sizes = [max(1, round(count * 0.75 / 4**up)) for up in (4, 3, 2, 1)]
    sizes.append(count - sum(sizes))
    found = []
    for depth, size in enumerate(sizes):
        for number in range(size):
            spec: Json = {"limit": {"A100": 10**6}, "weight": 1 + number % 3}
            spec |= {"parent": f"t{depth - 1}-{number % sizes[depth - 1]}"} if depth else {}
            if depth == len(sizes) - 1:
                spec |= {"namespaces": [f"team-{number}"], "guarantee": {"A100": 1}}
            found.append((TEAM, {"metadata": {"name": f"t{depth}-{number}"}, "spec": spec}))
    return found, sizes[-1]


def fold(nodes: int, pods: int, objects: Iterable[tuple[QuotaKind, Json]], namespaces: int) -> Json:
    """The two arms take turns every few pods, so that a noisy machine slows both alike."""
    cards = (GpuSpec(model="A100", memory_mib=81920),) * CARDS
    specs = [NodeSpec(name=node_name(number), gpus=cards) for number in range(nodes)]
    arms = {arm: Cluster(specs, make_policy(DEFAULT_POLICY)) for arm in ("none", "quotas")}
    for kind, manifest in objects:
        arms["quotas"].view.quota_seen(kind, msgspec.convert(manifest, QuotaObject))
    templates = [ListedPod("", msgspec.convert(each, Pod)) for each in rig.mixed_pods(pods)]
    spent = dict.fromkeys(arms, 0.0)
    for first in range(0, pods, _TURN):
        for arm, cluster in list(arms.items())[:: 1 if first // _TURN % 2 else -1]:
            before = time.process_time()
            for number in range(first, min(pods, first + _TURN)):
                cluster.submit(f"p{number}", f"team-{number % namespaces}", templates[number])
                if not cluster.settle():
                    raise SystemExit("a pod did not fit; give more --nodes or fewer --pods")
            spent[arm] += time.process_time() - before
    return _costs({arm: 1000 * seconds / pods for arm, seconds in spent.items()})


def _costs(ms: dict[str, float]) -> Json:
    rounded = {arm: round(each, 3) for arm, each in ms.items()}
    return {"cpu_ms_per_pod": rounded, "ratio": round(ms["quotas"] / ms["none"], 3)}


def _pods_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


async def _create(cluster: rig.Rig, namespace: str, manifest: Json) -> None:
    manifest["metadata"]["namespace"] = namespace
    await cluster.client.call("POST", _pods_path(namespace), manifest, timeout_s=60)


async def _all_bound(cluster: rig.Rig, every_s: float) -> None:
    params = {"fieldSelector": "spec.nodeName=", "limit": "1"}
    async with asyncio.timeout(600):
        while json.loads(await cluster.client.call("GET", "/api/v1/pods", params=params))["items"]:
            await asyncio.sleep(every_s)


async def _reclaim(cluster: rig.Rig, number: int) -> float:
    """Seconds from the victim's end to the lender's bind. There is no kubelet, so we end it."""
    await _create(cluster, "borrower", rig.pod(f"borrowed-{number}", 1, None))
    await _all_bound(cluster, 0.05)
    await _create(cluster, "lender", rig.pod("owner", 1, None))
    stop, victims = {"gracePeriodSeconds": 0}, list[Pod]()
    async with asyncio.timeout(60):
        while not victims:
            await asyncio.sleep(0.05)
            found = await list_of(cluster.client, _pods_path("borrower"), Pod)
            victims = [pod for pod in found if pod.metadata.deletion_timestamp]
    started = time.monotonic()
    await cluster.client.call(
        "DELETE", f"{_pods_path('borrower')}/{victims[0].metadata.name}", stop
    )
    await _all_bound(cluster, 0.05)
    waited = time.monotonic() - started
    await cluster.client.call("DELETE", f"{_pods_path('lender')}/owner", stop)
    return waited


async def _live_arm(
    kafka: str, nodes: int, pods: int, quotas: int, *, limited: bool
) -> tuple[float, list[float]]:
    async with rig.cluster(nodes) as cluster, contextlib.AsyncExitStack() as stack:
        await cluster.create(DEFINITIONS, quota_definitions())
        names = [*(f"team-{number}" for number in range(quotas)), "lender", "borrower"]
        await cluster.create("/api/v1/namespaces", ({"metadata": {"name": n}} for n in names))
        for number, manifest in enumerate(rig.mixed_pods(pods)):
            await _create(cluster, names[number % quotas], manifest)
        pair = [
            (NOS_QUOTA, _manifest(NOS_QUOTA, name, {"min": {GPU_RESOURCE: least}}))
            for name, least in (("lender", 1), ("borrower", 0))
        ]
        for kind, manifest in [*_quotas(quotas), *pair] if limited else ():
            await cluster.create(kind.path(manifest["metadata"]["namespace"]), [manifest])
        server, url = cluster.extender("gpubus", "serve", rig.ALONE, f"--kafka={kafka}")
        stack.enter_context(server)
        await server.wait_until(partial(rig.all_alive, url, nodes))
        config = scheduler_config(url, str(cluster.plane.kubeconfig))
        before = cpu_seconds(server.pid)
        stack.enter_context(cluster.plane.scheduler_from("scheduler", config))
        await _all_bound(cluster, 0.5)
        cost = 1000 * (cpu_seconds(server.pid) - before) / pods
        return cost, [await _reclaim(cluster, number) for number in range(_RECLAIMS * limited)]


async def live(nodes: int, pods: int, quotas: int) -> Json:
    async with rig.kafka() as kafka:
        with rig.beacons(kafka, {node_name(number): [] for number in range(nodes)}):
            limited, waits = await _live_arm(kafka, nodes, pods, quotas, limited=True)
            plain, _ = await _live_arm(kafka, nodes, pods, quotas, limited=False)
    seconds = {"median": round(statistics.median(waits), 2), "longest": round(max(waits), 2)}
    return _costs({"none": plain, "quotas": limited}) | {"lender_bound_after_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--quotas", type=int, default=500)
    parser.add_argument("--teams", type=int, default=2000)
    parser.add_argument("--only", choices=("fold", "live"))
    args = parser.parse_args()
    size = args.nodes, args.pods, args.quotas
    report = {}
    if args.only != "live":
        report["fold"] = fold(args.nodes, args.pods, _quotas(args.quotas), args.quotas)
        report["fold, a tree"] = fold(args.nodes, args.pods, *_tree(args.teams))
    if args.only != "fold":
        report["live"] = uvloop.run(live(*size))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
