"""Binds a pod with one API call, and keeps its room charged until the outcome is certain."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus

from consumers.extender.gang_binder import GangBinder, Sender
from consumers.extender.wire import BindArgs
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod, wants_gpu
from consumers.state.subjects import signed
from consumers.state.view import View
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment
from pipeline.events import Decision
from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.pods import passing, touch
from pipeline.kube.stamps import seconds

log = logging.getLogger(__name__)

_GONE = "the pod is gone"
_NOT_LEADING = "this server is no longer the leader"
_REPLY_MARGIN_S = 2
_FENCED_TRIES = 5
_IN_FLIGHT = 48
"""Of the client's 64 connections, so that watches and requeues always get one."""
_SLOT_WAIT_S = 3.0
_BUSY = "too many binds are in flight"

Annotator = Callable[[GpuPod, str, Assignment], Mapping[str, str]]
"""Further annotations for the Binding of this pod to this node."""


@dataclass(eq=False)
class Binder:
    view: View
    scheduler: Scheduler
    client: KubeClient
    metrics: Metrics
    deadline_s: float

    def __post_init__(self) -> None:
        self.annotators: list[Annotator] = []
        self.term: Callable[[], int | None] = lambda: 0
        """Set where servers elect a leader. A lone server has one endless term."""
        self._sending = 0
        # One task for each charge in doubt, so the ledger bounds this.
        self._settling: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_IN_FLIGHT)
        sender = Sender(lambda: self.term(), self._try_out, self._send_member)
        self._gangs = GangBinder(self.view, self.scheduler, sender)

    async def bind(self, args: BindArgs, hung_up: Callable[[], bool] = bool) -> str:
        """Returns why the pod was not bound, or nothing. A gang's member waits for the others."""
        pod = self.view.pods.get(args.uid)
        if pod is None or not (pod.node or pod.resource_version):
            try:
                found = await self.client.read_pod(args.namespace, args.name, args.uid)
                if found and not wants_gpu(found):  # It names a GPU resource, but asks for 0.
                    await self._send(args, {})
                    return ""
            except ApiError as error:
                return self._conclude(args, "failed", str(error))
            pod = self.view.pod_seen(found, now=time.monotonic()) if found else None
        if pod is None or (pod.namespace, pod.name) != (args.namespace, args.name):
            return self._conclude(args, "refused", _GONE)
        if (plan := self.scheduler.plans.of(args.uid)) and not plan.committed:
            why = await self._gangs.wait(plan, args, hung_up)
            return why if args.uid in plan.sent else self._conclude(args, "refused", why)
        # A bind that cannot be sent yet must not be charged yet.
        try:
            async with asyncio.timeout(_SLOT_WAIT_S):
                await self._slots.acquire()
        except TimeoutError:
            return self._conclude(args, "refused", _BUSY)
        try:
            return await self._bind_alone(args)
        finally:
            self._slots.release()

    def refiltered(self, uid: str) -> None:
        """The scheduler asks about this pod again, so it has left any bind call of it."""
        if plan := self.scheduler.plans.of(uid):
            self._gangs.leave(plan, uid)

    async def _bind_alone(self, args: BindArgs) -> str:
        if (pod := self.view.pods.get(args.uid)) is None:
            return self._conclude(args, "refused", _GONE)
        if pod.node:
            return "" if pod.node == args.node else "the pod is already bound to another node"
        # The pod's version was read before this, which is what the fence rests on.
        if (term := self.term()) is None:
            return self._conclude(args, "refused", _NOT_LEADING)
        # No await may come between this check and its charge, which is why they are one call.
        assignment = self.scheduler.placer.begin_bind(pod, args.node, now=time.monotonic())
        if isinstance(assignment, str):
            return self._conclude(args, "refused", assignment)
        return await self._send_charged(args, pod, assignment, {}, term)

    async def _send_charged(
        self,
        args: BindArgs,
        pod: GpuPod,
        assignment: Assignment,
        more: Mapping[str, str],
        term: int,
    ) -> str:
        self._sending += 1
        try:
            annotations = {ASSIGNMENT_ANNOTATION: assignment.to_json(), **more}
            for annotator in self.annotators:
                annotations |= annotator(pod, args.node, assignment)
            await self._send_fenced(args, annotations, pod.resource_version, term)
        except ApiError as error:
            return self._failed(args, error)
        except BaseException as error:  # Whatever it was, the charge needs a way out.
            self._failed(args, ApiError(f"the bind was cut short by {type(error).__name__}"))
            raise
        finally:
            self._sending -= 1
        if pod.created:
            self.metrics.wait_seconds.observe(max(0, time.time() - seconds(pod.created)))
        gpus = {share.uuid: None for share in assignment.shares()}
        return self._conclude(args, "bound", "", tuple(gpus))

    async def _try_out(self, args: BindArgs, assignment: Assignment) -> str:
        try:
            async with self._slots:
                await self._send(args, {ASSIGNMENT_ANNOTATION: assignment.to_json()}, dry_run=True)
        except ApiError as error:
            return f"{args.name} cannot be bound ({error})"
        return ""

    async def _send_member(
        self, args: BindArgs, assignment: Assignment, more: Mapping[str, str], charged_in: int
    ) -> str:
        async with self._slots:
            pod = self.view.unbound.get(args.uid)
            if pod is None or self.term() != charged_in:
                self.view.release(args.uid, Stage.BINDING)
                return self._conclude(args, "refused", _NOT_LEADING if pod else _GONE)
            return await self._send_charged(args, pod, assignment, more, charged_in)

    async def finish(self) -> None:
        """Wait for the binds that are under way. Gangs that still gather start again elsewhere."""
        self._gangs.abort_all("the server is stopping")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.deadline_s):
                while self._sending or self._gangs.tasks:
                    await asyncio.sleep(0.01)

    def close(self) -> None:
        for task in (*self._settling, *self._gangs.tasks):
            task.cancel()

    async def _send_fenced(
        self, args: BindArgs, annotations: Mapping[str, str], version: str, term: int
    ) -> None:
        """Any edit of the pod makes a conflict. Only a new leader's is a reason to give up."""
        for tries_left in reversed(range(_FENCED_TRIES)):
            try:
                await self._send(args, annotations, version)
                return
            except ApiError as conflict:
                if conflict.status != HTTPStatus.CONFLICT or not tries_left:
                    raise
                try:
                    pod = await self.client.read_pod(args.namespace, args.name, args.uid)
                except ApiError:
                    raise conflict from None
                edited = pod and not pod.spec.node_name and pod.metadata.resource_version != version
                if not (pod and edited and self.term() == term):
                    raise
                version = pod.metadata.resource_version

    async def _send(
        self,
        args: BindArgs,
        annotations: Mapping[str, str],
        version: str = "",
        *,
        dry_run: bool = False,
    ) -> None:
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            # The UID is a precondition: without it a recreated namesake would be bound.
            "metadata": {
                "name": args.name,
                "uid": args.uid,
                "resourceVersion": version,
                "annotations": annotations,
            },
            "target": {"kind": "Node", "name": args.node},
        }
        await self.client.call(
            "POST",
            pod_path(args.namespace, args.name) + "/binding",
            binding,
            params={"timeout": f"{self.deadline_s:g}s"} | ({"dryRun": "All"} if dry_run else {}),
            timeout_s=self.deadline_s + _REPLY_MARGIN_S,
        )

    def _failed(self, args: BindArgs, error: ApiError) -> str:
        unknown = error.status is None or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        if unknown or error.status == HTTPStatus.CONFLICT:
            # A conflict wrote nothing, but may mean that the pod is bound and we have not heard.
            task = asyncio.create_task(self._settle(args, may_yet_land=unknown))
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)
        else:
            self.view.release(args.uid, Stage.BINDING)
        return self._conclude(args, "unknown" if unknown else "failed", str(error))

    async def _settle(self, args: BindArgs, *, may_yet_land: bool) -> None:
        """Once the write can no longer land, ask the API server: the watch may be lagging."""
        await asyncio.sleep(self.deadline_s if may_yet_land else 0)
        if may_yet_land:
            await self._outdate(args)
        while self._in_doubt(args.uid):
            try:
                pod = await self.client.read_pod(args.namespace, args.name, args.uid)
            except ApiError:
                await asyncio.sleep(1)
                continue
            self.view.settle_bind(args.uid, pod, now=time.monotonic())

    async def _outdate(self, args: BindArgs) -> None:
        """Edit the pod, so that a Binding which is still on its way will be refused.

        Its deadline does not do that: it starts only when the API server reads the call.
        """
        key, refusals = f"{args.namespace}/{args.name}", 0
        while self._in_doubt(args.uid):
            try:
                await touch(self.client, key, args.uid)
                return
            except ApiError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return
                refusals += not passing(error)
                if refusals == _FENCED_TRIES:  # A policy may forbid it for ever.
                    log.warning("%s cannot be edited, so a late bind may yet land (%s)", key, error)
                    return
            await asyncio.sleep(1)

    def _in_doubt(self, uid: str) -> bool:
        charge = self.view.ledger.get(uid)
        return charge is not None and charge.stage is Stage.BINDING

    def _conclude(self, args: BindArgs, result: str, error: str, gpus: tuple[str, ...] = ()) -> str:
        pod = f"{args.namespace}/{args.name}"
        self.metrics.binds.labels(result).inc()
        kind = f"bind-{result}" if error else "bound"
        decision = Decision(
            kind=kind, node=args.node, pod=pod, pod_uid=args.uid, gpus=gpus, reason=error
        )
        self.view.decisions.put(signed(self.view, decision))
        if error:
            log.info("did not bind %s to %s: %s", pod, args.node, error)
        return error
