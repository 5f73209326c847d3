"""Two of KAI's splits of 32 cards, played on the local stack, and whether they then stay put.

Teams arrive one after another with 40 one-card pods each. Every pod that goes is replaced.
"""

import argparse
import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import count, cycle, islice
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.launch import launched_stack
from benchmarks.progress import Progress, watched
from pipeline.kube.client import KubeClient, pod_path
from pipeline.kube.objects import Pod
from pipeline.quotas import ANY_MODEL, KAI_QUEUE, TEAM, QuotaKind
from pipeline.teams import QUEUE_LABEL

_NODES, _CARDS, _FLOOD = 4, 32, 40
_PATIENCE_S, _QUIET_S, _BETWEEN_ENDS_S = 60.0, 5.0, 0.5


class Budget(NamedTuple):
    quota: int
    weight: int
    parent: str = ""
    limit: int = -1
    priority: int = 100


class Arrival(NamedTuple):
    team: str
    split: Mapping[str, int]
    evictions: int | None = None
    """KAI's, where they were counted."""


_TREE = {
    "x": Budget(12, 1),
    "y": Budget(8, 2),
    "a": Budget(8, 1, "x"),
    "b": Budget(4, 3, "x"),
    "c": Budget(0, 1, "y"),
}
_IN_TREE = [
    Arrival("a", {"a": 32}, 0),
    Arrival("b", {"a": 13, "b": 19}, 19),
    Arrival("c", {"a": 9, "b": 7, "c": 16}, 16),
]
_FLAT = {"a": Budget(4, 1), "b": Budget(4, 3), "c": Budget(4, 1, limit=10, priority=200)}
_IN_FLAT = [
    Arrival("a", {"a": 32}),
    Arrival("b", {"a": 10, "b": 22}),
    Arrival("c", {"a": 8, "b": 14, "c": 10}),
]
# A Team has no priority, so it cannot say the flat one.
CASES = {
    "tree-as-queue": (KAI_QUEUE, _TREE, _IN_TREE),
    "tree-as-team": (TEAM, _TREE, _IN_TREE),
    "flat-as-queue": (KAI_QUEUE, _FLAT, _IN_FLAT),
}


class Floods(Progress):
    """Each team has a namespace and a queue of its name, after the case's prefix."""

    def __init__(self, client: KubeClient, prefix: str) -> None:
        super().__init__()
        self._client, self._prefix, self._numbers = client, prefix, count()
        self._running: dict[str, Pod] = {}
        self._lost: list[str] = []
        self.evictions = 0
        self._ended: set[str] = set()

    def seen(self, pod: Pod) -> None:
        if pod.metadata.deletion_timestamp:
            self.gone(pod)
        elif pod.spec.node_name and pod.metadata.uid not in self._ended:
            self._running[pod.metadata.uid] = pod

    def gone(self, pod: Pod) -> None:
        if self._running.pop(pod.metadata.uid, None):
            self.evictions += 1
            self._lost.append(self._team(pod))

    @property
    def split(self) -> dict[str, int]:
        return dict(sorted(Counter(map(self._team, self._running.values())).items()))

    def _team(self, pod: Pod) -> str:
        return pod.metadata.namespace.removeprefix(self._prefix)

    async def submit(self, team: str) -> None:
        name = self._prefix + team
        pod = rig.submitted(rig.pod(f"p{next(self._numbers)}", 1, None, name))
        pod["metadata"]["labels"] = {QUEUE_LABEL: name}
        await self._client.call("POST", f"/api/v1/namespaces/{name}/pods", pod)

    async def end_oldest(self, team: str) -> None:
        if pod := next((p for p in self._running.values() if self._team(p) == team), None):
            own = pod.metadata
            del self._running[own.uid]
            self._ended.add(own.uid)
            await self._client.call("DELETE", pod_path(own.namespace, own.name))
            await self.submit(team)

    async def settle(self, done: Callable[[], bool], quiet_s: float) -> None:
        """Wait until it is so, and then a while for any eviction that should not come."""
        deadline, reached = time.monotonic() + _PATIENCE_S, False
        while time.monotonic() < deadline:
            if not reached and (reached := done()):
                deadline = time.monotonic() + quiet_s
            while self._lost:
                await self.submit(self._lost.pop())
            await asyncio.sleep(0.05)


def _manifest(kind: QuotaKind, prefix: str, name: str, budget: Budget) -> Json:
    parent = budget.parent and prefix + budget.parent
    spec: Json
    if kind == TEAM:
        spec = {"parent": parent, "namespaces": [prefix + name], "weight": budget.weight}
        spec["guarantee"] = {ANY_MODEL: budget.quota}
    else:
        gpu = {"quota": budget.quota, "overQuotaWeight": budget.weight, "limit": budget.limit}
        spec = {"parentQueue": parent, "priority": budget.priority, "resources": {"gpu": gpu}}
    metadata = {"name": prefix + name}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, "spec": spec}


async def _arrive(floods: Floods, arrival: Arrival) -> Json:
    before = floods.evictions
    for _ in range(_FLOOD):
        await floods.submit(arrival.team)
    await floods.settle(lambda: floods.split == arrival.split, _QUIET_S)
    return _step(f"{arrival.team} arrives", floods, before, arrival)


async def _churn(floods: Floods, last: Arrival, ends: int) -> Json:
    before = floods.evictions
    for team in islice(cycle(last.split), ends):
        await floods.end_oldest(team)
        await floods.settle(lambda: sum(floods.split.values()) == _CARDS, _BETWEEN_ENDS_S)
    await floods.settle(lambda: True, _QUIET_S)
    return _step(f"{ends} pods end", floods, before, last._replace(evictions=0))


def _step(name: str, floods: Floods, before: int, wanted: Arrival) -> Json:
    evictions = floods.evictions - before
    same = floods.split == wanted.split and wanted.evictions in (None, evictions)
    step = {"step": name, "split": floods.split, "evictions": evictions, "as_expected": same}
    print(json.dumps(step), file=sys.stderr, flush=True)
    return step


async def play(kubeconfig: Path, case: str, ends: int) -> list[Json]:
    (kind, budgets, arrivals), prefix = CASES[case], f"{case}-"
    async with KubeClient.connect(kubeconfig) as client:
        for name, budget in budgets.items():
            await client.call("POST", "/api/v1/namespaces", {"metadata": {"name": prefix + name}})
            await client.call("POST", kind.path(), _manifest(kind, prefix, name, budget))
        async with watched(client, floods := Floods(client, prefix)):
            steps = [await _arrive(floods, arrival) for arrival in arrivals]
            return [*steps, await _churn(floods, arrivals[-1], ends)]


def measure(case: str, ends: int) -> list[Json]:
    cards = [{"model": "NVIDIA A100-SXM4-80GB"}] * (_CARDS // _NODES)
    nodes = [{"name": f"n{number}", "gpus": cards} for number in range(_NODES)]
    with rig.scratch() as folder:
        (folder / "nodes.yaml").write_text(json.dumps({"nodes": nodes}))
        with launched_stack(folder, f"--nodes={folder / 'nodes.yaml'}") as stack:
            return uvloop.run(play(Path(stack.info.kubeconfig), case, ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--ends", type=int, default=64)
    args = parser.parse_args()
    report = {case: measure(case, args.ends) for case in ([args.only] if args.only else CASES)}
    print(json.dumps(report, indent=2))
    if not all(step["as_expected"] for steps in report.values() for step in steps):
        raise SystemExit("a split or a count of evictions is not as expected")


if __name__ == "__main__":
    main()
