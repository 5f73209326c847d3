"""Runs cases on the fake cluster, which has the real scheduler and a clock that can jump."""

import asyncio
import json
import traceback
import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlencode

import msgspec
from aiohttp.test_utils import make_mocked_request

from benchmarks.judge.case import Case, Json, Node, key_of, merged
from benchmarks.judge.fit import Placed
from benchmarks.judge.player import PATIENCE_S, Action, Outcome, play
from benchmarks.judge.pods import read_pod
from benchmarks.judge.record import Applied, Bound, Broke, Deleted, Event, Evicted, Gone, shares_of
from benchmarks.judge.world import World
from consumers.api.queue import QueueReads
from consumers.api.why import Why
from consumers.placement.policies import make_policy
from consumers.scheduler.actions import Action as SchedulerAction
from gpubus.inputs.models import known_size
from gpubus.inputs.nodes import GpuSpec, NodeSpec, TaintSpec
from gpubus.replay.cluster import Cluster
from pipeline.assignment import ASSIGNMENT_ANNOTATION
from pipeline.evictions import EVICTING_ANNOTATION, KEPT_AGE_ANNOTATION, Evicting, KeptAge
from pipeline.request import DEFAULT_POLICY, SCHEDULER_NAME
from pipeline.routing import RoutingSettings

_EPOCH, _MOST_STEPS = 1_800_000_000, 500
_RUNNING: Json = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


def node_spec(node: Node) -> NodeSpec:
    size = known_size(node.model)
    assert size
    card = partial(
        GpuSpec, model=node.model, memory_mib=size.memory_mib, reserved_mib=size.reserved_mib
    )
    return NodeSpec(
        name=node.name,
        cpu=node.allocatable["cpu"],
        memory=node.allocatable["memory"],
        labels=node.labels,
        taints=(TaintSpec(key=node.taint),) if node.taint else (),
        gpus=tuple(card(mig=at < node.mig_cards) for at in range(node.cards)),
    )


def _timestamp(at: float) -> str:
    return f"{datetime.fromtimestamp(_EPOCH + at, UTC):%FT%TZ}"


def _identity(manifest: Json) -> tuple[str, ...]:
    metadata = manifest["metadata"]
    return (
        manifest["kind"],
        metadata["name"],
        metadata.get("namespace", "") * (manifest["kind"] != "Node"),
    )


def gate_of(case: Case) -> int:
    """By its name, a case has no gate, or one that closes at the second or the fourth pod."""
    return (0, 1, 3)[zlib.crc32(case.name.encode()) % 3]


def run_in_process(case: Case) -> Outcome:
    return asyncio.run(play(case, InProcessDriver(case, gate_of(case))))


class InProcessDriver:
    """It also plays admission and the disruption controller. A pod's UID is its key."""

    patience_s = PATIENCE_S

    def __init__(self, case: Case, gate_over: int = 0) -> None:
        specs = [*map(node_spec, case.nodes)]
        self.cluster = Cluster(specs, make_policy(DEFAULT_POLICY), gate_over=gate_over)
        self._budgets = case.of_kind("PodDisruptionBudget")
        self.objects: dict[tuple[str, ...], Json] = {}
        self._statuses: dict[str, Json] = {}
        self._events: list[Event] = []
        self._now = 0.0
        self._steps = 0
        self._real_step = self.cluster.scheduler.step
        self.cluster.scheduler.step = self._counted_step  # type: ignore[method-assign]
        self.cluster.advance(_EPOCH)
        for node in case.nodes:
            bare = msgspec.to_builtins(self.cluster.nodes[node.name].manifest())
            self._store(merged(bare, {"kind": "Node", "status": {"allocatable": node.allocatable}}))
        for number, manifest in enumerate(case.objects):
            if manifest["kind"] not in ("PriorityClass", "PodDisruptionBudget"):
                created = _timestamp(number - len(case.objects))
                metadata = {"uid": str(number), "creationTimestamp": created}
                self._store(merged(manifest, {"metadata": metadata}))

    def _store(self, manifest: Json) -> None:
        self.objects[_identity(manifest)] = manifest
        self.cluster.apply(manifest)

    async def put(self, change: Json) -> None:
        if change["kind"] != "PriorityClass":  # Its pods have its value written in.
            self._store(merged(self.objects.get(_identity(change), {}), change))

    def card_uuid(self, node: str, index: int) -> str:
        return self.cluster.nodes[node].cards[index].uuid

    async def why(self, key: str) -> Json:
        cluster = self.cluster

        async def call(_: str, path: str, **__: object) -> bytes:
            if "/pods/" in path:
                return msgspec.json.encode(cluster.pods["/".join(path.split("/")[-3::2])])
            return msgspec.json.encode({"metadata": {}})

        client: Any = SimpleNamespace(call=call)
        request = make_mocked_request("GET", "/?" + urlencode({"pod": key}))
        reads = QueueReads(cluster.view, cluster.scheduler, lambda: cluster.view.now)
        answer = await Why(cluster.view, client, reads, RoutingSettings()).answer(request)
        return dict(msgspec.to_builtins(answer))

    def _counted_step(self, now: float) -> list[SchedulerAction]:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise RuntimeError(f"the scheduler has not come to rest in {_MOST_STEPS} steps")
        return self._real_step(now)

    def now(self) -> float:
        return self._now

    async def wait(self, seconds: float) -> None:
        self._now += seconds
        self.cluster.advance(_EPOCH + self._now)

    async def act(self, actions: Sequence[Action]) -> None:
        for action in actions:
            match action:
                case Applied(manifest) if manifest.get("status", {}).get("phase") == "Succeeded":
                    self.cluster.end(key_of(manifest))  # The server watches only live pods.
                case Applied(manifest):
                    self._apply(manifest)
                case Deleted(key):
                    self.cluster.delete(key)
                case Gone(key) if key in self.cluster.pods:
                    self.cluster.end(key)

    def _apply(self, manifest: Json) -> None:
        key, spec = key_of(manifest), manifest["spec"]
        old = self.cluster.pods.get(key)
        if "nodeName" in spec and not old:
            self._events.append(Bound(key, spec["nodeName"]))
        if "nodeName" in spec or (old and old.spec.node_name):
            manifest = manifest | {"status": _RUNNING | manifest.get("status", {})}
        (container,) = spec["containers"]
        limits = container["resources"]["limits"]
        admitted = {"containers": [merged(container, {"resources": {"requests": limits}})]}
        manifest = merged(manifest, {"spec": admitted})
        if read_pod(manifest).ask.cards:
            manifest = merged(manifest, {"spec": {"schedulerName": SCHEDULER_NAME}})
        self.cluster.apply(manifest)

    def restore(self, world: World, manifests: dict[str, Json]) -> None:
        """Put the cluster in this state, as a new leader would find it."""
        self._now = world.now
        self.cluster.advance(_EPOCH + world.now)
        for key, pod in world.pods.items():
            queued, notes = world.queued.get(key, world.now), {}
            if (since := world.since.get(key, queued)) < queued:
                kept = KeptAge(uid=key, since=int(_EPOCH + since), evicted="")
                notes[KEPT_AGE_ANNOTATION] = kept.text()
            if key in world.vacated:
                notes[EVICTING_ANNOTATION] = Evicting(uid=key, keeps_age=True).text()
            metadata = {"creationTimestamp": _timestamp(queued), "annotations": notes}
            manifest = merged(manifests[key], {"metadata": metadata})
            if placed := world.placed.get(key):
                manifest = merged(manifest, self._binding(placed))
            if pod.phase != "Succeeded":
                self._apply(manifest)
            if placed and placed.stopping:
                self.cluster.delete(key)
        self._events.clear()

    def _binding(self, placed: Placed) -> Json:
        cards = self.cluster.nodes[placed.node].cards
        shares = [
            {"uuid": cards[s.card].uuid, "index": s.card, "memory_mib": s.mib, "cores": s.cores}
            | ({"mig": {"profile": s.profile, "start": s.start}} if s.profile else {})
            for s in placed.shares
        ]
        booking = json.dumps({"version": 1, "containers": {"main": shares}}) if shares else None
        annotations = {ASSIGNMENT_ANNOTATION: booking}
        return {"metadata": {"annotations": annotations}, "spec": {"nodeName": placed.node}}

    async def settle(self, world: World) -> list[tuple[float, Event]]:
        world, began, timeline = world.copy(), self._now, list[tuple[float, Event]]()
        while True:
            self._count(world)
            try:
                events = self._schedule(world)
            except Exception:  # noqa: BLE001 (whatever it is, it is a finding)
                return [*timeline, (self._now, Broke(traceback.format_exc(limit=-3).strip()))]
            for event in events:
                world.fold(self._now, event)
                timeline.append((self._now, event))
            if events:
                continue
            # Timestamps have whole seconds, so a round takes some, and never ends near a deadline.
            if self._now > began and all(abs(at - self._now) > 2 for at in world.deadlines()):
                return timeline
            await self.wait(2)

    def _schedule(self, world: World) -> list[Event]:
        self._steps = 0
        cluster, events, self._events = self.cluster, self._events, []
        for placement in cluster.settle():
            booking = cluster.pods[placement.uid].annotations.get(ASSIGNMENT_ANNOTATION)
            shares = shares_of(json.loads(booking)) if booking else ()
            events.append(Bound(placement.uid, placement.node, shares))
        members = {pod.gang: pod.key for pod in world.waiting() if pod.ask.cards}
        events += [
            Evicted(e.uid, e.cause.value, members.get(e.job, e.job)) for e in cluster.evicted
        ]
        cluster.evicted.clear()
        return events

    def _count(self, world: World) -> None:
        """The budgets' status, and the members of each gang that have succeeded."""
        for manifest, budget in zip(self._budgets, world.budgets, strict=True):
            healthy = world.healthy(budget)
            status = {
                "currentHealthy": healthy,
                "desiredHealthy": budget.available,
                "disruptionsAllowed": max(0, healthy - budget.available),
            }
            if self._statuses.get(budget.name) != status:
                self._statuses[budget.name] = status
                self.cluster.apply(manifest | {"status": status})
        done = Counter(pod.gang for pod in world.pods.values() if pod.phase == "Succeeded")
        for gang, count in done.items():
            self.cluster.view.succeeded_seen(gang, {"": count})
