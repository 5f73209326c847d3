"""`POST /v1/plan`: a read-only what-if. A public format: see docs/api.md."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, repeat
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from consumers.explain.admission import Admission, Admitted, ResourceQuota, unjudged
from consumers.explain.planner import Candidate, Planner
from consumers.explain.plans import MAX_PODS, DryRun, LeftOut, Plan, PlannedPod
from consumers.placement.policy import Policy
from consumers.scheduler.earmarks import Earmark
from consumers.scheduler.eviction.victims import Victims
from consumers.scheduler.lines import Job
from consumers.scheduler.order import Key
from consumers.scheduler.scheduler import Scheduler
from consumers.snapshots import snapshot_of
from consumers.state.facts import empty_node
from consumers.state.gangs import is_expected
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod, summarize
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from consumers.state.view import View
from pipeline.device_classes import advertised_by
from pipeline.errors import UsageError
from pipeline.events import GpuSnapshot, MalformedError, decode, encode
from pipeline.http import read_body
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Named, Node, Pod
from pipeline.kube.watch import list_all
from pipeline.pod_groups import POD_GROUP_VERSIONS, PodGroup
from pipeline.routing import RoutingSettings
from pipeline.routing.manifest import read_manifest
from pipeline.slices import sliced

_MAX_NODES = 10_000
_UNPLANNED = "plan could not judge its pod affinity to the pods that are left out"
_WITH_ITS_GANG = "its node stays, but a drain evicts it with the rest of its gang"


class NewNode(Struct):
    node: Raw
    """A Node object."""
    gpus: GpuSnapshot


class _Tried(DryRun):
    pods: Annotated[int, Meta(ge=1, le=MAX_PODS)] = 1
    """How many replicas it stands for."""


class Question(Struct, kw_only=True):
    pods: Annotated[list[Raw], Meta(max_length=MAX_PODS)] | None = None
    """Pod objects. Without them the plan is for the pods that wait."""
    add_nodes: Annotated[list[NewNode], Meta(max_length=_MAX_NODES)] = []
    without: Annotated[list[str], Meta(max_length=_MAX_NODES)] = []
    pod_groups: Annotated[list[PodGroup], Meta(max_length=MAX_PODS)] = []
    """Those that the pods name, unless the cluster has them."""
    namespace_labels: dict[str, dict[str, str]] = {}
    """By namespace, on top of those that the cluster has."""
    dry_runs: Annotated[list[_Tried], Meta(max_length=MAX_PODS)] = []
    """For `pods`, in their order. The server has no right to create pods, so the caller tries."""


class Planning:
    def __init__(
        self,
        view: View,
        client: KubeClient,
        new_policy: Callable[[], Policy],
        scheduler: Scheduler,
        routing: RoutingSettings,
    ) -> None:
        self._routing = routing
        self._scheduler = scheduler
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
        along = self._taken_along(without)
        sources = [*sorted({*without, *along.values()}), *([""] if question.pods is None else [])]
        existing = [
            raw
            for name in sources
            for raw in await list_all(self._client, "/api/v1/pods", f"spec.nodeName={name}")
        ]
        found, doubts = [], {}
        async for raw in sliced(existing):
            pod = decode(raw, Pod)
            stays = (
                pod.spec.node_name
                and pod.spec.node_name not in without
                and pod.metadata.uid not in along
            )
            if not stays and (one := self._existing(pod)):
                found.append(one)
                spec, unbound = read_manifest(raw)["spec"], view.volumes.lacks(pod)
                doubts[one.pod.key] = list(unjudged(spec, resolved=True, unbound=unbound))
                doubts[one.pod.key] += [_WITH_ITS_GANG] * (one.pod.uid in along)
        for uid in filter(is_expected, view.unbound if question.pods is None else ()):
            found.append(Candidate(view.unbound[uid], known=True))
            doubts[view.unbound[uid].key] = []
        order, earmarks = self._queue()
        keys = {each.pod.uid: order(each.pod) async for each in sliced(found)}
        found.sort(key=lambda each: keys[each.pod.uid])
        candidates, too_many = found[:MAX_PODS], f"a plan takes only the first {MAX_PODS:,} pods"
        moving = {each.pod.uid for each in candidates}
        snapshot = await snapshot_of(view, set(view.names()) - without, moving)
        async for name in sliced(without):
            snapshot.leave_out(name)
            traits.pop(name, None)
        gangs, quotas = view.gangs.copy(), view.quotas.copy()
        for each in candidates:
            quotas.book(each.pod.payer, each.pod.uid, None)
        for group in question.pod_groups:
            for kind in POD_GROUP_VERSIONS.keys() & {group.api_version.partition("/")[0]}:
                gangs.groups[kind, group.key] = group
        for new in question.add_nodes:
            name = new.gpus.node
            if snapshot.facts(name):
                raise UsageError(f"--add-nodes: a node named {name} exists; rename the new one")
            snapshot.set_node(empty_node(decode(new.node, Node), new.gpus))
            traits[name] = decode(new.node, Node)
        uses = [self._use(each.pod) for each in candidates]
        admitted = await self._admit(question, traits, snapshot)
        async for given in sliced(self._given(*each) for each in enumerate(admitted)):
            given.pod.gang = gangs.membership(given.pod.said)
            candidates.append(given)
        # A key reads the live shares, so the thread must not ask for one.
        keys |= {each.pod.uid: order(each.pod) async for each in sliced(candidates[len(uses) :])}
        studied = list(self._scheduler.studied)
        pods = dict(view.pods)

        def held(pod: GpuPod) -> Sequence[Charge]:
            return [c for each in earmarks if each.binds(keys[pod.uid]) for c in each.charges]

        def work() -> Plan:
            policy = self._new_policy()
            planner = Planner(
                snapshot, traits, policy, gangs=gangs, held=held, quotas=quotas, pods=pods
            )
            planner.learn(studied)
            plan = planner.plan(candidates, () if studied else pods.values())
            for planned, used_mib in zip(plan.pods, uses, strict=False):
                planned.warnings = _too_small(planned, used_mib, snapshot) + doubts[planned.pod]
            plan.left_out = [LeftOut(each.pod.key, too_many) for each in found[MAX_PODS:]]
            return _with_admission(plan, admitted)

        # The snapshot shares nothing that changes, so scheduling goes on meanwhile.
        return await asyncio.to_thread(work)

    def _taken_along(self, without: Collection[str]) -> dict[str, str]:
        """By UID, the nodes of the gangs' other members, which a drain would evict too."""
        view = self._view
        drained = (charge.uid for name in without for charge in view.ledger.on(name))
        pods = filter(None, map(view.pods.get, Victims(view).whole(drained)))
        return {pod.uid: pod.node for pod in pods if pod.node and pod.node not in without}

    def _queue(self) -> tuple[Callable[[GpuPod], Key], list[Earmark]]:
        """A pod's place in the queue as it is now, and all the room that is held."""
        allocator, now = self._scheduler.allocator, time.monotonic()
        allocator.sync(now)
        order, jobs = allocator.ranking.order(now), dict(allocator.queue.jobs)
        earmarks = allocator.ranking.all_earmarks(now)

        def key(pod: GpuPod) -> Key:
            job = jobs.get(pod.uid) or jobs.get(pod.gang.gang if pod.gang else "")
            return order.key(job or Job(pod.uid, (pod,)))

        return key, earmarks

    def _existing(self, pod: Pod) -> Candidate | None:
        known = self._view.pods.get(pod.metadata.uid)
        if known is None or known.terminating or known.node != pod.spec.node_name:
            return None
        if known.node and (known.daemon or known.static):  # It would end with its node, not move.
            return None
        if known.node:  # Its replacement gets new ephemeral volumes, which are named after the pod.
            pod.metadata.name = ""
        return Candidate(replace(known, volume_claims=pod.volume_claims), known=True)

    async def _admit(
        self, question: Question, traits: Mapping[str, Node], snapshot: ClusterSnapshot
    ) -> list[Admitted]:
        if not question.pods:
            return []
        spaces = (decode(raw, Named) for raw in await list_all(self._client, "/api/v1/namespaces"))
        labels = {each.metadata.name: each.metadata.labels or {} for each in spaces}
        relabelled = set()
        for name, own in question.namespace_labels.items():
            if name in labels and not own.items() <= labels[name].items():
                relabelled.add(name)
            labels[name] = labels.get(name, {"kubernetes.io/metadata.name": name}) | own
        snapshot.residents.namespaces |= labels
        quotas = await list_all(self._client, "/api/v1/resourcequotas")

        def work() -> list[Admitted]:
            advertised = {name for node in traits.values() for name in advertised_by(node)}
            decoded = (decode(raw, ResourceQuota) for raw in quotas)
            admission = Admission(self._routing, labels, advertised, decoded, snapshot.volumes)
            tries = chain.from_iterable(repeat(each, each.pods) for each in question.dry_runs)
            admitted = []
            for raw in question.pods or ():
                tried: DryRun | None = next(tries, None)
                if tried and decode(raw, Pod).metadata.namespace in relabelled:
                    tried = DryRun(unjudged="the file changes the labels of its namespace")
                admitted.append(admission.admit(decode(raw, dict[str, Any]), tried))
            return admitted

        return await asyncio.to_thread(work)

    def _given(self, number: int, admitted: Admitted) -> Candidate:
        pod = decode(encode(admitted.manifest), Pod)
        pod.metadata.uid, pod.spec.node_name = f"planned-{number}", ""
        summary = summarize(pod, self._view.settings.gpushare_unit)
        if admitted.refused or admitted.left_out:
            summary.request, summary.problem = None, admitted.refused
        # A member without GPUs still counts towards its gang, unless it is never created.
        summary.gang = None if admitted.refused else summary.gang
        return Candidate(summary)

    def _use(self, pod: GpuPod) -> int:
        """The most that it was last seen to use of one card."""
        facts = self._view.facts(pod.node) if pod.node else None
        cards = facts.usage.cards if facts and facts.usage else ()
        used = (each.memory_mib for c in cards for each in c.pods or () if each.uid == pod.uid)
        return max(used, default=0)


def _too_small(planned: PlannedPod, used_mib: int, snapshot: ClusterSnapshot) -> list[str]:
    if not (planned.node and used_mib):
        return []
    sizes = {card.card.uuid: card.usable_mib for card in snapshot.node(planned.node).cards}
    shares = [share for each in planned.containers.values() for share in each]
    given = (share.memory_mib if share.mig else sizes[share.uuid] for share in shares)
    most = max(given, default=min(sizes.values()))  # With no share, the kubelet picks the card.
    return [f"it uses {used_mib} MiB now, and would get at most {most}"] if most < used_mib else []


def _with_admission(plan: Plan, admitted: Sequence[Admitted]) -> Plan:
    """The plan's last pods are the given ones."""
    first = len(plan.pods) - len(admitted)
    pods, left_out = plan.pods[:first], list(plan.left_out)
    for planned, each in zip(plan.pods[first:], admitted, strict=True):
        if each.left_out:
            left_out.append(LeftOut(planned.pod, each.left_out))
        else:
            pods.append(replace(planned, refused=each.refused, warnings=list(each.warnings)))
    for planned in pods[first:] if len(pods) < len(plan.pods) else ():
        planned.warnings += [_UNPLANNED] * (Refusal.AFFINITY in planned.reasons)
    return replace(plan, pods=pods, left_out=left_out)
