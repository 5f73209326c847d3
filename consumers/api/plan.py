"""`POST /v1/plan`: a read-only what-if. A public format: see docs/formats.md."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from consumers.api._snapshots import snapshot_of
from consumers.explain.planner import Candidate, Plan, Planner
from consumers.placement.order import Key
from consumers.placement.placer import Placer
from consumers.placement.policy import Policy
from consumers.placement.queue import Job
from consumers.state.facts import empty_node
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod, queue_order, summarize
from consumers.state.view import View
from pipeline.errors import UsageError
from pipeline.events import GpuSnapshot, MalformedError, decode, encode
from pipeline.gangs import POD_GROUP_VERSIONS, PodGroup
from pipeline.http import read_body
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Node, Pod
from pipeline.kube.selectors import NodeRules
from pipeline.kube.watch import list_all
from pipeline.slices import sliced

MAX_PODS = 10_000
_MAX_NODES = 10_000


class NewNode(Struct):
    node: Raw
    """A Node object."""
    gpus: GpuSnapshot


class Question(Struct, kw_only=True):
    pods: Annotated[list[Raw], Meta(max_length=MAX_PODS)] | None = None
    """Pod objects. Without them the plan is for the pods that wait."""
    add_nodes: Annotated[list[NewNode], Meta(max_length=_MAX_NODES)] = []
    without: Annotated[list[str], Meta(max_length=_MAX_NODES)] = []
    pod_groups: Annotated[list[PodGroup], Meta(max_length=MAX_PODS)] = []
    """Those that the pods name, unless the cluster has them."""


class _Ruled(Struct):
    spec: NodeRules = field(default_factory=NodeRules)


class Planning:
    def __init__(
        self,
        view: View,
        client: KubeClient,
        new_policy: Callable[[], Policy],
        placer: Placer | None = None,
    ) -> None:
        self._placer = placer
        self._view = view
        self._client = client
        self._new_policy = new_policy
        self._busy = asyncio.Lock()

    async def handle(self, request: web.Request) -> web.Response:
        if self._busy.locked():
            return web.json_response({"error": "another plan is running; try again"}, status=429)
        if not self._view.ready:
            return web.json_response({"error": "the server is still loading"}, status=503)
        try:
            async with self._busy:
                plan = await self._plan(decode(await read_body(request), Question))
        except (MalformedError, UsageError) as error:
            return web.json_response({"error": str(error)}, status=400)
        except ApiError as error:
            return web.json_response({"error": str(error)}, status=503)
        return web.Response(body=encode(plan), content_type="application/json")

    async def _plan(self, question: Question) -> Plan:
        view, without = self._view, set(question.without)
        if unknown := without - set(view.names()):
            raise UsageError(
                f"--without: no GPU node is named {min(unknown)!r}; see gpubus top node"
            )
        # A taint that was set a moment ago counts, and the view keeps no bound pod's selector.
        listed = await list_all(self._client, "/api/v1/nodes")
        traits = {
            node.metadata.name: node async for node in sliced(decode(n, Node) for n in listed)
        }
        sources = [*sorted(without), *([""] if question.pods is None else [])]
        existing = [
            raw
            for name in sources
            for raw in await list_all(self._client, "/api/v1/pods", f"spec.nodeName={name}")
        ]
        found = [each async for raw in sliced(existing) if (each := self._existing(raw))]
        order, held = self._queue()
        candidates = sorted(found, key=lambda each: order(each.pod))[:MAX_PODS]
        moving = {each.pod.uid for each in candidates}
        snapshot, _ = await snapshot_of(view, set(view.names()) - without, moving)
        gangs, quotas = view.gangs.copy(), view.quotas.copy()
        for each in candidates:
            quotas.book(each.pod.namespace, each.pod.uid, None)
        for group in question.pod_groups:
            for kind in POD_GROUP_VERSIONS.keys() & {group.api_version.partition("/")[0]}:
                gangs.groups[kind, group.key] = group
        for new in question.add_nodes:
            name = new.gpus.node
            if snapshot.get_node(name):
                raise UsageError(f"--add-nodes: a node named {name} exists; rename the new one")
            snapshot.set_node(empty_node(decode(new.node, Node), new.gpus))
            traits[name] = decode(new.node, Node)
        studied = list(self._placer.studied if self._placer else ())
        known = [] if studied else list(view.pods.values())

        def work() -> Plan:
            given = [self._given(number, raw) for number, raw in enumerate(question.pods or ())]
            planner = Planner(
                snapshot, traits, self._new_policy(), gangs=gangs, held=held, quotas=quotas
            )
            planner.learn(studied)
            return planner.plan([*candidates, *given], known)

        # The snapshot shares nothing that changes, so scheduling goes on meanwhile.
        return await asyncio.to_thread(work)

    def _queue(self) -> tuple[Callable[[GpuPod], Any], Callable[[GpuPod], Sequence[Charge]]]:
        """A pod's place in the queue as it is now, and the room that is held from it."""
        if self._placer is None:
            return queue_order, lambda pod: ()
        dispatcher, now = self._placer.dispatcher, time.monotonic()
        dispatcher.sync(now)
        order, jobs = dispatcher.order(now), dict(dispatcher.queue.jobs)
        holds = dispatcher.all_holds(now)

        def key(pod: GpuPod) -> Key:
            job = jobs.get(pod.uid) or jobs.get(pod.gang.gang if pod.gang else "")
            return order.key(job or Job(pod.uid, (pod,)))

        return key, lambda pod: [c for hold in holds if hold.binds(key(pod)) for c in hold.charges]

    def _existing(self, raw: Raw) -> Candidate | None:
        pod = decode(raw, Pod)
        known = self._view.pods.get(pod.metadata.uid)
        if known is None or known.terminating or known.node != pod.spec.node_name:
            return None
        if known.node and (known.daemon or known.static):  # It would end with its node, not move.
            return None
        return Candidate(known, decode(raw, _Ruled).spec, known=True)

    def _given(self, number: int, raw: Raw) -> Candidate:
        pod = decode(raw, Pod)
        pod.metadata.uid, pod.spec.node_name = f"planned-{number}", ""
        summary = summarize(pod, self._view.settings.gpushare_unit)
        if summary.request:  # The webhook would add the slot resource.
            asks = tuple(replace(ask, counted=True) for ask in summary.request.asks)
            summary.request = replace(summary.request, asks=asks)
        return Candidate(summary, decode(raw, _Ruled).spec)
