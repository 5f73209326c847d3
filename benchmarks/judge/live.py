"""Runs cases on a local stack: the real API server and kube-scheduler, and a gpubus server."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from http import HTTPStatus
from pathlib import Path

import aiohttp
import msgspec
import yaml

from benchmarks.judge.case import GANG_NAME, Case, Json, Node, key_of, merged
from benchmarks.judge.in_process import node_spec
from benchmarks.judge.player import PATIENCE_S, Action, Outcome, play
from benchmarks.judge.record import (
    Aborted,
    Applied,
    Bound,
    Deleted,
    Event,
    Evicted,
    Gone,
    shares_of,
)
from benchmarks.judge.world import World
from benchmarks.launch import launched_stack
from benchmarks.rig import scratch
from gpubus.sim.lifecycle import RUN_ANNOTATION, STOP_ANNOTATION
from gpubus.sim.nvml import cards_of
from gpubus.stack_file import StackInfo
from pipeline.assignment import ASSIGNMENT_ANNOTATION
from pipeline.errors import GpubusError
from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.objects import QUEUE_GATE

_CASES_PER_STACK, _CASES_AT_ONCE = 50, 7
_QUIET_S, _LONGEST_WAIT_S, _LONGEST_SETTLE_S = 1.0, 2.0, 10.0
_EVICTIONS = ("Preempted", "Reclaimed", "GangRolledBack", "ReclaimedIdle", "Moved")
_AT_ONCE: Json = {"gracePeriodSeconds": 0}
_Use = Callable[[Case, "LiveDriver"], Awaitable[None]]


def _node_entry(node: Node) -> Json:
    entry: Json = msgspec.to_builtins(node_spec(node))
    cards = [merged({}, card) for card in entry["gpus"]]
    return entry | {"gpus": cards, "taints": list(entry["taints"])}


def run_live(
    cases: Sequence[Case],
    done: Callable[[Outcome], None],
    *,
    python: Path | None = None,
    patience_s: float = PATIENCE_S,
) -> None:
    """`python` is that of the checkout whose server is to run."""

    async def played(case: Case, driver: LiveDriver) -> None:
        done(await play(case, driver))

    playable = [case.for_live_run() for case in cases]
    flat = [case for case in playable if not case.tree]
    batches = [flat[at : at + _CASES_PER_STACK] for at in range(0, len(flat), _CASES_PER_STACK)]
    # A tree divides all the cards of its cluster, so it has one to itself.
    for batch in batches + [[case] for case in playable if case.tree]:
        on_one_stack(batch, played, python=python, patience_s=patience_s)


def on_one_stack(
    cases: list[Case], use: _Use, *, python: Path | None = None, patience_s: float = PATIENCE_S
) -> None:
    with scratch() as folder:
        nodes = [_node_entry(node) for case in cases for node in case.nodes]
        (folder / "nodes.yaml").write_text(yaml.safe_dump({"nodes": nodes}))
        with launched_stack(folder, f"--nodes={folder / 'nodes.yaml'}", python=python) as stack:
            asyncio.run(_run_batch(stack.info, cases, use, patience_s))


async def _run_batch(stack: StackInfo, cases: list[Case], use: _Use, patience_s: float) -> None:
    async with KubeClient.connect(Path(stack.kubeconfig)) as client:
        drivers: dict[str, LiveDriver] = {}
        # All quotas of a cluster lend to each other, so cases that have some take turns.
        with_quotas = iter([case for case in cases if case.of_kind("ElasticQuota")])
        others = iter([case for case in cases if not case.of_kind("ElasticQuota")])

        async def work(lane: int) -> None:
            for case in others if lane else with_quotas:
                driver = LiveDriver(client, stack.server, case, patience_s)
                drivers.update((n["metadata"]["name"], driver) for n in case.of_kind("Namespace"))
                await driver.set_up()
                await use(case, driver)
                await driver.tear_down()

        async def follow(plural: str, tell: Callable[[LiveDriver, str, Json], None]) -> None:
            async for change, item in _watch(client, f"/api/v1/{plural}"):
                if driver := drivers.get(item["metadata"]["namespace"]):
                    tell(driver, change, item)

        async with asyncio.TaskGroup() as tasks:
            pods = tasks.create_task(follow("pods", LiveDriver.pod_changed))
            events = tasks.create_task(follow("events", LiveDriver.event_written))
            await asyncio.wait([tasks.create_task(work(n)) for n in range(1 + _CASES_AT_ONCE)])
            pods.cancel()
            events.cancel()


async def _watch(client: KubeClient, path: str) -> AsyncIterator[tuple[str, Json]]:
    """Every change in order, which a watcher that lists again after a break would not give."""
    version = json.loads(await client.call("GET", path))["metadata"]["resourceVersion"]
    while True:
        params = {"watch": "1", "resourceVersion": version}
        async for line in client.lines(path, params, silence_s=600):
            change = json.loads(line)
            if change["type"] == "ERROR":
                raise GpubusError(f"the watch of {path} broke: {change['object']['message']}")
            version = change["object"]["metadata"]["resourceVersion"]
            yield change["type"], change["object"]


def _collection(manifest: Json) -> str:
    version, kind = manifest["apiVersion"], manifest["kind"].lower()
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    namespace = manifest["metadata"].get("namespace")
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{kind}{'es' if kind.endswith('s') else 's'}"


class LiveDriver:
    def __init__(self, client: KubeClient, server: str, case: Case, patience_s: float) -> None:
        self.patience_s = patience_s
        self._client = client
        self._server = server
        self._case = case
        self._began = self._changed = time.monotonic()
        self._pods: dict[str, Json] = {}
        """As the watch last showed them."""
        self._created: dict[str, list[Json]] = {}
        """With the gates that the case has given each."""
        self._stopping: set[str] = set()
        self._removed: set[str] = set()
        self._causes: dict[str, Json] = {}
        self._events: list[tuple[float, Event]] = []

    def now(self) -> float:
        return time.monotonic() - self._began

    async def set_up(self) -> None:
        for node in self._case.nodes:
            status = {"capacity": node.allocatable, "allocatable": node.allocatable}
            await self._call("PATCH", f"/api/v1/nodes/{node.name}/status", {"status": status})
        for manifest in self._case.objects:
            path = _collection(manifest)
            await self._call("POST", path, manifest, benign=HTTPStatus.CONFLICT)
            if "status" in manifest:
                path += f"/{manifest['metadata']['name']}/status"
                await self._call("PATCH", path, {"status": manifest["status"]})
        await asyncio.sleep(_QUIET_S)  # The schedulers and the admission plugins have caches.

    async def tear_down(self) -> None:
        for namespace in self._case.of_kind("Namespace"):
            path = f"/api/v1/namespaces/{namespace['metadata']['name']}/pods"
            # The waiting pods go first, or they would start as the others end.
            await self._call("DELETE", f"{path}?fieldSelector=spec.nodeName%3D", _AT_ONCE)
            await self._call("DELETE", path, _AT_ONCE)
        for quota in self._case.of_kind("ElasticQuota"):
            await self._call("DELETE", _collection(quota), None)

    async def put(self, change: Json) -> None:
        path = _collection(change)
        if change["kind"] == "PriorityClass":
            await self._call("POST", path, change, benign=HTTPStatus.CONFLICT)
        else:
            path += f"/{change['metadata']['name']}" + "/status" * ("status" in change)
            await self._client.call("PATCH", path, change)
        await asyncio.sleep(_QUIET_S)

    def card_uuid(self, node: str, index: int) -> str:
        (spec,) = (node_spec(each) for each in self._case.nodes if each.name == node)
        return cards_of(spec)[index].uuid

    async def why(self, key: str) -> Json:
        url, timeout = f"{self._server}/v1/why", aiohttp.ClientTimeout(total=60)
        async with aiohttp.request("GET", url, params={"pod": key}, timeout=timeout) as reply:
            if not reply.ok:
                raise GpubusError(f"why answered {reply.status}: {await reply.text()}")
            return dict(await reply.json())

    async def act(self, actions: Sequence[Action]) -> None:
        for action in actions:
            match action:
                case Applied(manifest):
                    await self._apply(manifest)
                case Deleted(key):
                    self._stopping.add(key)
                    await self._call("DELETE", pod_path(*key.split("/")), {})
                case Gone(key):
                    self._removed.add(key)
                    await self._call("DELETE", pod_path(*key.split("/")), _AT_ONCE)
        self._changed = time.monotonic()

    async def _apply(self, manifest: Json) -> None:
        key, metadata = key_of(manifest), manifest["metadata"]
        if key in self._created:
            path, gates = pod_path(*key.split("/")), manifest["spec"].get("schedulingGates") or []
            lifted = [g | {"$patch": "delete"} for g in self._created[key] if g not in gates]
            patch = {"metadata": {"labels": metadata["labels"]}}
            await self._call(
                "PATCH", path, patch | ({"spec": {"schedulingGates": lifted}} if lifted else {})
            )
            self._created[key] = gates
            if "status" in manifest:
                await self._call("PATCH", f"{path}/status", {"status": manifest["status"]})
            return
        self._created[key] = manifest["spec"].get("schedulingGates") or []
        # The player is the controller. The garbage collector spares the pods of a kind that it
        # cannot look up, and the simulated kubelet ends no pod before its grace period is over.
        owners = [o | {"apiVersion": "example.com/v1"} for o in metadata.get("ownerReferences", ())]
        patient = dict.fromkeys((RUN_ANNOTATION, STOP_ANNOTATION), "86400")
        changes = {"ownerReferences": owners, "annotations": patient}
        await self._call("POST", _collection(manifest), merged(manifest, {"metadata": changes}))

    async def wait(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, _LONGEST_WAIT_S))

    async def settle(self, world: World) -> list[tuple[float, Event]]:
        deadline = time.monotonic() + _LONGEST_SETTLE_S
        while time.monotonic() < deadline and not (await self._counted() and self._rests(world)):
            await asyncio.sleep(0.05)
        events, self._events = self._events, []
        return [(at, self._explained(e) if isinstance(e, Evicted) else e) for at, e in events]

    def _rests(self, world: World) -> bool:
        """Each pod runs or was refused, and if some wait, nothing has happened for a while."""
        if self._pods.keys() != self._created.keys() - self._removed:
            return False
        waits = False
        for key, pod in self._pods.items():
            conditions = {c["type"] for c in pod["status"].get("conditions", ())}
            if pod["spec"].get("schedulingGates") == [{"name": QUEUE_GATE}]:
                # The API server wrote its condition, so only our message shows that it was judged.
                conditions = conditions if pod["status"].get("message") else set()
            bound = bool(pod["spec"].get("nodeName"))
            if ("Ready" if bound else "PodScheduled") not in conditions:
                return False
            waits |= not bound and not world.pods[key].gated
        evicted = {event.key for _, event in self._events if isinstance(event, Evicted)}
        quiet = time.monotonic() - self._changed >= _QUIET_S
        return evicted <= self._causes.keys() and (quiet or not waits)

    async def _counted(self) -> bool:
        """The disruption controller has caught up with the pods."""
        for budget in self._case.of_kind("PodDisruptionBudget"):
            namespace, name = key_of(budget).split("/")
            labels = budget["spec"]["selector"]["matchLabels"]
            healthy = sum(
                pod["metadata"]["namespace"] == namespace
                and labels.items() <= pod["metadata"]["labels"].items()
                and key not in self._stopping
                and pod["status"]["phase"] == "Running"
                and {("Ready", "True")}
                <= {(c["type"], c["status"]) for c in pod["status"]["conditions"]}
                for key, pod in self._pods.items()
            )
            stored = json.loads(await self._client.call("GET", f"{_collection(budget)}/{name}"))
            if (
                not stored["status"].get("observedGeneration")
                or stored["status"]["currentHealthy"] != healthy
            ):
                return False
        return True

    def pod_changed(self, change: str, pod: Json) -> None:
        key, node = key_of(pod), pod["spec"].get("nodeName")
        if node and not self._pods.get(key, {}).get("spec", {}).get("nodeName"):
            booking = pod["metadata"].get("annotations", {}).get(ASSIGNMENT_ANNOTATION)
            self._note(Bound(key, node, shares_of(json.loads(booking)) if booking else ()))
        ends = change == "DELETED" or "deletionTimestamp" in pod["metadata"]
        if ends and key not in self._stopping | self._removed:
            self._stopping.add(key)
            self._note(Evicted(key, "", ""))
        self._pods[key] = pod
        if change == "DELETED":
            del self._pods[key]
            if key not in self._removed:
                self._removed.add(key)
                self._note(Gone(key))

    def event_written(self, change: str, event: Json) -> None:
        about = event["involvedObject"]
        key = f"{about.get('namespace')}/{about['name']}"
        if event["reason"] in _EVICTIONS:
            self._causes.setdefault(key, event)
        elif event["reason"] == "GangAborted" and change == "ADDED":
            self._note(Aborted(key, event["message"]))

    def _note(self, event: Event) -> None:
        self._changed = time.monotonic()
        self._events.append((self.now(), event))

    def _explained(self, evicted: Evicted) -> Evicted:
        """The victim's event names the pod or the gang for which it went, or has a pod's UID."""
        if not (event := self._causes.get(evicted.key)):
            return evicted
        words = {word.rstrip(".") for word in re.findall(r"[\w.-]+", event["message"])}
        words.add(event.get("related", {}).get("uid", ""))
        named = [
            (bool(pod["spec"].get("nodeName")), key)
            for key, pod in self._pods.items()
            if key not in self._stopping
            and words
            & {pod["metadata"]["uid"], key.split("/")[1], pod["metadata"]["labels"].get(GANG_NAME)}
        ]
        return Evicted(evicted.key, event["reason"], min(named, default=(False, ""))[1])

    async def _call(
        self, method: str, path: str, body: Json | None, benign: int = HTTPStatus.NOT_FOUND
    ) -> None:
        try:
            await self._client.call(method, path, body, timeout_s=60, strategic=True)
        except ApiError as error:
            if error.status != benign:
                raise
