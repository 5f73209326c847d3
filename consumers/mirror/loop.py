"""The mirror's loop: read what is stored, then write what differs from the view."""

import asyncio
import contextlib
import time
from http import HTTPStatus
from urllib.parse import quote

from consumers.compat.crds import API_VERSION
from consumers.compat.resources import GpuNodes, GpuPods, Json, Resource
from consumers.metrics import Metrics
from consumers.mirror.leases import NodeLeases
from consumers.mirror.rate_limit import RateLimiter
from consumers.mirror.store import OvertakenError, Store
from consumers.state.view import View
from consumers.watch.table import Table
from pipeline.events import MalformedError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.times import timestamp
from pipeline.tasks import Outage

RELIST_S = 600.0
"""What someone else has edited or deleted is put right after so long at the latest."""
RETRY_S, _LONGEST_RETRY_S = 2.0, 60.0
_PERIOD_S = 0.5
_LEASE_CHECK_S = 5.0
_CURES: dict[int | None, str] = {
    HTTPStatus.NOT_FOUND: "the GpuNode and GpuPod definitions or the namespace are missing; "
    "install them, or leave out --mirror-namespace",
    HTTPStatus.FORBIDDEN: "it is forbidden; let the server get, list, create, update and delete "
    "gpunodes, gpupods, their status and leases there",
}

_Job = tuple[str, str]
"""A kind and a name."""


async def mirror(view: View, client: KubeClient, metrics: Metrics, namespace: str) -> None:
    """Run until cancelled. It starts from nothing but the view and the API server."""
    outage, pause_s = Outage(__name__, f"mirroring to namespace {namespace}"), RETRY_S
    while True:
        while not view.ready:
            await asyncio.sleep(0.1)
        try:
            with contextlib.ExitStack() as stack:
                await _Mirror(view, client, metrics, namespace, stack).run(outage)
        except (ApiError, MalformedError) as error:
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S) if outage.cause else RETRY_S
            outage.failed(_CURES.get(getattr(error, "status", None), str(error)))
            await asyncio.sleep(pause_s)


class _Mirror:
    def __init__(
        self,
        view: View,
        client: KubeClient,
        metrics: Metrics,
        namespace: str,
        stack: contextlib.ExitStack,
    ) -> None:
        def store(group: str, plural: str) -> Store:
            path = f"/apis/{group}/namespaces/{quote(namespace, safe='')}/{plural}"
            return Store(client, path, self._limiter, metrics)

        self._view = view
        self._namespace = namespace
        self._limiter = RateLimiter(stack.enter_context(view.followed()))
        self._wanted: dict[str, Table[Resource]] = {
            "GpuNode": Table(GpuNodes(view), stack.enter_context(view.followed())),
            "GpuPod": Table(GpuPods(view), stack.enter_context(view.followed())),
        }
        self._stores = {kind: store(API_VERSION, f"{kind.lower()}s") for kind in self._wanted}
        self._lease_store = store("coordination.k8s.io/v1", "leases")
        self._leases = NodeLeases(self._lease_store)
        # Ordered sets. Each job is of an object that is wanted or stored, which bounds them.
        self._urgent: dict[_Job, None] = {}
        self._routine: dict[_Job, None] = {}
        self._refusals = Outage(__name__, "the API server refuses a mirrored object")

    async def run(self, outage: Outage) -> None:
        relist_at = lease_check_at = 0.0
        while True:
            now = time.monotonic()
            self._limiter.tick()
            await self._notice_changes()
            if now >= relist_at:
                relist_at = now + RELIST_S
                await self._relist()
            if now >= lease_check_at:
                lease_check_at, nodes = now + _LEASE_CHECK_S, self._wanted["GpuNode"].items
                for name in self._leases.due(len(nodes)):
                    if name in nodes and nodes[name].healthy:
                        self._urgent["GpuNode", name] = None
            round_ends = time.monotonic() + _PERIOD_S
            while self._complete and time.monotonic() < round_ends and (job := self._next()):
                if await self._carry_out(job):
                    outage.over()
                await asyncio.sleep(0)
            if not (self._urgent or self._routine):
                outage.over()
            await asyncio.sleep(max(0, round_ends - time.monotonic()))

    @property
    def _complete(self) -> bool:
        """Whether the view is complete, so that an object which it lacks is really gone."""
        return self._view.ready and all(table.whole for table in self._wanted.values())

    async def _notice_changes(self) -> None:
        for kind, table in self._wanted.items():
            for name, old, new in await table.catch_up():
                if new is None and name not in self._stores[kind].objects:
                    self._routine.pop((kind, name), None)
                elif old and new and old.healthy != new.healthy:
                    self._urgent[kind, name] = None
                else:
                    self._routine[kind, name] = None

    async def _relist(self) -> None:
        for store in (*self._stores.values(), self._lease_store):
            await store.load()
        for kind, store in self._stores.items():
            names = store.objects.keys() | self._wanted[kind].items.keys()
            if kind == "GpuNode":
                names |= self._leases.nodes()
            self._routine |= dict.fromkeys((kind, name) for name in sorted(names))

    def _next(self) -> _Job | None:
        job = next(iter(self._urgent or self._routine), None)
        if job:
            self._urgent.pop(job, None)
            self._routine.pop(job, None)
        return job

    async def _carry_out(self, job: _Job) -> bool:
        """Bring one object in step with the view. Returns whether it wrote something."""
        kind, name = job
        store, wanted = self._stores[kind], self._wanted[kind].items.get(name)
        before = store.objects.get(name)
        try:
            if wanted is None:
                if kind == "GpuNode":
                    await self._leases.remove(name)
                await store.remove(name)
            else:
                stored = await self._write(store, wanted)
                if kind == "GpuNode":
                    await self._leases.keep(stored, alive=wanted.healthy)
        except OvertakenError:
            self._routine[job] = None
        except ApiError as error:
            # One invalid object must not hold up the others.
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            self._refusals.failed(str(error))
        return store.objects.get(name) is not before

    async def _write(self, store: Store, wanted: Resource) -> Json:
        manifest = wanted.manifest(self._namespace, timestamp())
        stored = store.objects.get(wanted.name)
        changed = stored is None or _differs(stored, wanted)
        if stored is None or changed:
            stored = await store.save(manifest)
        old, new = stored.get("status", {}), manifest["status"]
        if wanted.kind == "GpuPod":
            changed = changed or not old
        else:
            changed = not wanted.status.items() <= old.items()
            if old.get("health") == new["health"]:
                new = new | old | wanted.status
            elif old.get("health") == "True":
                new["last_health_time"] = new["last_transition_time"]
        # The API server takes a status only through its own subresource.
        return await store.save(manifest | {"status": new}, "/status") if changed else stored


def _differs(stored: Json, wanted: Resource) -> bool:
    spec = {key: value for key, value in stored.get("spec", {}).items() if key != "report_time"}
    labelled = wanted.labels.items() <= stored["metadata"].get("labels", {}).items()
    return spec != wanted.spec or not labelled
