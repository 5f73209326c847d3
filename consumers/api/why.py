"""`GET /v1/why`: why one pod waits. A public format: see docs/api.md."""

import asyncio
import re
import time
from collections.abc import Sequence
from http import HTTPStatus
from itertools import islice
from math import inf

from aiohttp import web
from msgspec import convert
from msgspec.structs import asdict, replace

from consumers.api.queue import QueueReads
from consumers.api.throttle import NotFoundError, require_ready, whole_number
from consumers.explain.advice import diagnose
from consumers.explain.answers import Answer, Diagnosis, Remedy, Step, Turn
from consumers.explain.foreign import not_ours, unserved_scheduler
from consumers.explain.in_the_way import spared_pods, stuck_pods
from consumers.explain.members import split_sentence, strays
from consumers.explain.narrowing import narrow_diagnosis
from consumers.explain.obstacles import describe_links
from consumers.explain.quotas import quota_sentences
from consumers.explain.rehearsal import Rehearsal
from consumers.explain.rollouts import without_waiting
from consumers.explain.sight import Sight
from consumers.scheduler.eviction.claims import claim_of, remaining_victims
from consumers.security.callers import not_yours, sight_of
from consumers.state.gang_reasons import GangReasons
from consumers.state.pods import GpuPod, scheduler_says, summarize
from consumers.state.view import View
from pipeline.errors import UsageError
from pipeline.events import decode
from pipeline.kube.client import KubeClient, pod_path, read_object
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import Pod
from pipeline.kube.selectors import Requirement
from pipeline.kube.watch import namespace_labels
from pipeline.request import SCHEDULER_NAME
from pipeline.routing import ROUTING_LABEL, RoutingSettings, review
from pipeline.routing.manifest import read_manifest
from pipeline.routing.markers import IGNORED_ANNOTATION
from pipeline.slices import result_of

NEAREST, MAX_NEAREST = 3, 5000
_SEARCH_CPU_S, _SEARCH_S = 3.0, 15.0
_REST, _CREDIT_S = 3, 30.0
"""A search slows the scheduler, so a rest of three times its CPU follows, which may be put off."""
_STRAYS_READ = 3
_NAME = r"[a-z0-9][-a-z0-9.]{0,252}"


class Why:
    """Only the leader knows of holds and claims, so a standby asks it when it can."""

    def __init__(
        self, view: View, client: KubeClient, queue: QueueReads, routing: RoutingSettings
    ) -> None:
        self._routing = routing
        self._queue = queue
        self._view = view
        self._client = client
        self._rests_until = -inf

    async def answer(self, request: web.Request) -> Answer:
        nearest = whole_number(request, "nearest", NEAREST, MAX_NEAREST)
        sight = sight_of(request)
        raw = await self._read(request.query.get("pod", ""), sight)
        require_ready(self._view)
        manifest = decode(raw, Pod)
        pod = summarize(manifest, self._view.settings.gpushare_unit)
        notes = await self._splits(pod) + unserved_scheduler(manifest, time.time())
        if pod.request is None and pod.problem is None:  # Readers may see no more of such a pod.
            return not_ours(manifest, self._view.advertised, notes)
        # Its gang and its queue may come from other objects, which only the view has.
        if known := self._view.pods.get(pod.uid):
            pod = replace(pod, host=known.host, gang=known.gang, payer=known.payer)
        quota, in_the_way = list[str](), list[str]()
        found, turn = Diagnosis(), await self._queue.turn(pod, sight)
        outcome = self._outright(raw, manifest, pod, sight)
        outcome = outcome or await self._left_out(raw, pod) or _by_turn(turn)
        if outcome is None:
            found = await self._advise(manifest, pod, nearest, [])
            outcome = _conclusion(found, manifest.spec.scheduler_name, turn)
            scheduler = self._queue.scheduler
            job, cost = scheduler.queue.job_of(pod), scheduler.evaluation.quota_cost
            stop, quota = cost.stops(job.pods), quota_sentences(cost, job.pods, sight)
            if stop and outcome[0] != "other-scheduler":
                outcome = "over-quota", f"waits for quota: {turn.item.reason if turn else stop}."
            elif outcome[0] == "gang-waiting" and found.fitting_nodes and not found.cause:
                found.cause = _gang_cause(found.remedies)
            if outcome[0] in ("waiting", "gang-waiting", "over-quota"):
                in_the_way = stuck_pods(self._view, pod, found, sight)
                in_the_way += await result_of(spared_pods(scheduler, job, sight))
        elif cures := _cures(outcome[0], manifest, pod, turn):
            tried = await self._advise(manifest, pod, 0, cures)
            found = Diagnosis(remedies=tried.remedies, cut_short=tried.cut_short)
            if not found.remedies:
                notes.append(f"First {' or '.join(s.text for s in cures)}. It then needs more.")
        ignored = manifest.annotations.get(IGNORED_ANNOTATION, "") if pod.ours else ""
        notes += [f"Of its markers, {line}." for line in ignored.splitlines()]
        if outcome[0] in ("waiting", "gang-waiting"):
            notes += self._view.growth.sentences(pod.uid)
        outdated = GangReasons(self._view).current(pod).message != pod.message
        narrow_diagnosis(found, sight, self._view.quotas)
        return Answer(
            pod=pod.key,
            state=outcome[0],
            summary=f"{pod.key} {outcome[1]}",
            node=pod.node or None,
            asks=pod.request.asks if pod.request else (),
            scheduler_says=None if outdated else scheduler_says(pod) or None,
            queue=turn,
            quota=without_waiting(quota, found),
            in_the_way=in_the_way,
            notes=notes,
            **asdict(found),
        )

    async def _read(self, key: str, sight: Sight) -> bytes:
        if not re.fullmatch(f"{_NAME}/{_NAME}", key):
            raise UsageError(f"{key[:300]!r} names no pod; write namespace/name, in lower case")
        namespace, name = key.split("/")
        if not sight.sees(namespace):
            raise not_yours(namespace)
        with ignoring(HTTPStatus.NOT_FOUND):
            return await self._client.call("GET", pod_path(namespace, name))
        homes = (pod.namespace for pod in self._view.pods.values() if pod.name == name)
        namesakes = sorted(filter(sight.sees, homes))
        cure = f"try -n {namesakes[0]}" if namesakes else "`gpubus top pod -A` lists the GPU pods"
        raise NotFoundError(f"namespace {namespace} has no pod named {name}; {cure}")

    async def _splits(self, pod: GpuPod) -> list[str]:
        """The view does not keep a pod's scheduler."""
        keys = list(islice(strays(self._view, pod.uid), _STRAYS_READ))
        members = [await read_object(self._client, pod_path(*key.split("/")), Pod) for key in keys]
        return list(filter(None, map(split_sentence, filter(None, members))))

    def _outright(
        self, raw: bytes, manifest: Pod, pod: GpuPod, sight: Sight
    ) -> tuple[str, str] | None:
        """The state and its sentence, unless it is a question of room."""
        if manifest.finished:
            status = read_manifest(raw)["status"]
            cause = ": ".join(filter(None, map(status.get, ("reason", "message"))))
            how = f"{manifest.status.phase}, {cause}" if cause else manifest.status.phase
            return "ended", f"has ended ({how}) and holds no GPU."
        if pod.terminating:
            return "terminating", "is being deleted. It keeps any share until it has stopped."
        if pod.node:
            starting = manifest.status.phase == "Pending"
            more = " It has not started; `kubectl describe pod` says why." if starting else ""
            if (charge := self._view.ledger.get(pod.uid)) and charge.assignment:
                more += describe_links(self._view.node(pod.node), charge.assignment)
            return "bound", f"does not wait for a GPU: it is bound to {pod.node}.{more}"
        if pod.problem:
            return "invalid", f"has an invalid request: {pod.problem}."
        if gates := ", ".join(manifest.others_gates):
            return "gated", f"is not scheduled until its gates are removed: {gates}."
        if (charge := self._view.ledger.get(pod.uid)) and not charge.stage.tentative:
            return "binding", f"is being bound to {charge.node}."
        if claim := claim_of(self._view, pod.uid):
            victims = sorted(each.key for each in remaining_victims(self._view, claim).values())
            names = ", ".join(dict.fromkeys(map(sight.pod, victims)))
            more = f" It waits for {names} to stop." if victims else ""
            return "preempting", f"is preempting, and room is kept for it on {claim.node}.{more}"
        return None

    async def _left_out(self, raw: bytes, pod: GpuPod) -> tuple[str, str] | None:
        """The state and its sentence, if the webhook leaves the pod to another scheduler."""
        manifest = read_manifest(raw)
        labels = await namespace_labels(self._client, pod.namespace)
        found = review(
            manifest, self._routing, namespace_labels=labels, advertised=self._view.advertised
        )
        # One of ours that lacks a left-out pod's affinity was routed before the labels changed.
        if found.outcome != "left-out" or (pod.ours and found.patch):
            return None
        text = f"is left out by gpubus, and gets no share node: {found.reason}."
        return "left-out", f"{text} Its scheduler is {manifest['spec']['schedulerName']}."

    async def _advise(
        self, manifest: Pod, pod: GpuPod, nearest: int, cures: Sequence[Step]
    ) -> Diagnosis:
        await asyncio.sleep(max(0, self._rests_until - _CREDIT_S - time.monotonic()))
        stage = Rehearsal(*await result_of(self._queue.scheduler.fork()), pod.uid)
        end = time.monotonic() + _SEARCH_S
        added = convert(self._routing.other_nodes(), list[Requirement])

        def work() -> Diagnosis:
            spent = (began := time.thread_time()) + _SEARCH_CPU_S
            stage.may_go_on = lambda: time.thread_time() < spent and time.monotonic() < end
            found = diagnose(stage, manifest, nearest, cures, added)
            rest_s = _REST * (time.thread_time() - began)
            self._rests_until = max(self._rests_until, time.monotonic()) + rest_s
            return found

        return await asyncio.to_thread(work)


def _gang_cause(remedies: Sequence[Remedy]) -> str | None:
    """Of a gang whose members each fit alone."""
    for remedy in remedies:
        if all(step.kind in ("remove", "wait") for step in remedy.steps):
            return f"{len(remedy.steps)} other pod(s) have room that the whole gang needs"
    return None


def _by_turn(turn: Turn | None) -> tuple[str, str] | None:
    """The state and its sentence, if the queue alone explains them."""
    if turn is None:
        return None
    item = turn.item
    if item.state == "incomplete":
        return "gang-incomplete", f"waits for its gang {item.key}: {item.reason}."
    if item.state == "paused":
        return "gang-waiting", f"waits with its gang {item.key}, which pauses, as {item.reason}."
    if item.state == "placing":
        nodes = ", ".join(room.node for room in item.held[:3])
        return "placing", f"is next, and its room is kept on {nodes} until the scheduler binds it."
    return None


def _cures(state: str, manifest: Pod, pod: GpuPod, turn: Turn | None) -> list[Step]:
    """For the states that are no question of room. Any one lifts the obstacle."""
    if state == "gated":
        gates = ", ".join(manifest.others_gates)
        return [
            Step("ungate", f"have whatever set {gates} admit it, or remove its schedulingGates")
        ]
    if state == "left-out" and pod.request and not all(ask.whole for ask in pod.request.asks):
        text = (
            f"to get a share, create it again with the label {ROUTING_LABEL}=enabled and no "
            "ignore label, in a namespace that is not ignored"
        )
        return [Step("opt-in", text)]
    if state == "gang-incomplete" and turn and turn.gang and turn.gang.lacking:
        gang, lacking = turn.gang, sum(turn.gang.lacking.values())
        verb = "create or unblock" if gang.not_ready else "create"
        steps = [Step("add-members", f"{verb} {lacking} more member(s)", value=lacking)]
        if set(gang.lacking) == {""} and (size := gang.size - lacking) > 0:
            steps.append(Step("shrink-gang", f"lower the gang's size to {size}", value=size))
        return steps
    return []


def _conclusion(found: Diagnosis, scheduler: str, turn: Turn | None) -> tuple[str, str]:
    room = "No node can take it."
    if found.fitting_nodes:
        room = f"It fits on {found.fitting_nodes} node(s), such as {found.fits_on[0]}."
    if scheduler != SCHEDULER_NAME:
        return "other-scheduler", (
            f"names the scheduler {scheduler}. Unless that one has gpubus as its extender, create "
            f"the pod again with schedulerName: {SCHEDULER_NAME}, as the webhook would. {room}"
        )
    if turn and turn.item.kind == "gang":
        item = turn.item
        alone = "It would fit alone" if found.fitting_nodes else "Not even this member fits"
        never = f" But {item.reason}." if item.state == "stopped" else ""
        return "gang-waiting", (
            f"waits until all {item.pods} members of its gang {item.key} fit, on {item.gpus} "
            f"GPU(s). {alone}.{never}"
        )
    if found.fitting_nodes and found.cause:
        return "fits", "does not lack GPUs, but the scheduler cannot place it."
    if found.fitting_nodes:
        return "fits", (
            f"does not lack GPUs. {room} If it stays Pending, check that the {SCHEDULER_NAME} "
            "scheduler runs, and look at its volume claims and resource claims."
        )
    return "waiting", f"waits. {room}"
