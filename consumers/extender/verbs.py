"""kube-scheduler's verbs over HTTP."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler
from cachetools import LRUCache

from consumers.extender import wire
from consumers.extender.binder import Binder
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.scheduler.verdicts import Verdict
from consumers.state.pods import wants_gpu
from consumers.state.view import View
from pipeline.events import MalformedError
from pipeline.http import read_body
from pipeline.kube.objects import Pod

log = logging.getLogger(__name__)


_WAITS = ContextVar[bool]("waits")
"""The call is a gang member's bind, whose time says nothing of the server's speed."""

Answer = Callable[[bytes], Awaitable[bytes | web.Response]]


class Verbs:
    def __init__(self, view: View, scheduler: Scheduler, binder: Binder, metrics: Metrics) -> None:
        self._view = view
        self._scheduler = scheduler
        self._binder = binder
        self._metrics = metrics
        self._refusals: LRUCache[int, tuple[Verdict, bytes]] = LRUCache(16)

    def routes(self) -> list[web.RouteDef]:
        # Of a reply that is not 200 the scheduler shows only the code, so filter and bind put
        # their complaint in `Error`. The other replies have no such field.
        return [
            web.post("/filter", self.handler("filter", self.answer_filter, 200)),
            web.post("/prioritize", self.handler("prioritize", self._prioritize, 400)),
            web.post("/preempt", self.handler("preempt", self._preempt, 400)),
            web.post("/bind", self._bind),
        ]

    def filter(self, args: wire.ExtenderArgs, barred: Mapping[str, str] | None = None) -> Verdict:
        """`barred` has the nodes that the caller rules out for a GPU pod, with the reasons."""
        now = time.monotonic()
        if (pod := self._view.pod_offered(args.pod, now=now)) is None:
            return self._scheduler.plain_pods.filter(args.pod.metadata.uid, args.names)
        if pod.gang:
            self._binder.refiltered(pod.uid)
        return self._scheduler.placer.filter(pod, args.names, now=now, barred=barred)

    def passed(self, uid: str) -> None:
        """The caller lets a pod go on that `filter` has refused."""
        self._scheduler.queue.passed(self._view.pods[uid])

    def prioritize(self, args: wire.ExtenderArgs) -> dict[str, int]:
        now = time.monotonic()
        if (pod := self._view.pod_offered(args.pod, now=now)) is None:
            return self._scheduler.plain_pods.prioritize(args.pod.metadata.uid, args.names)
        return self._scheduler.placer.prioritize(pod, args.names, now=now)

    def preempt(self, manifest: Pod, victims: Mapping[str, wire.Victims]) -> bytes:
        """kube-scheduler evicts nobody for a GPU pod, since it knows neither cards nor gangs."""
        if pod := self._view.pod_offered(manifest, now=time.monotonic()):
            self._scheduler.placer.preempt(pod, {node: each.uids for node, each in victims.items()})
        kept = {} if wants_gpu(manifest) else victims
        return wire.preempt_reply({node: each for node, each in kept.items() if each.uids})

    async def answer_filter(self, body: bytes) -> bytes:
        args = wire.read_args(body)
        verdict = self.filter(args)
        if verdict.passed or args.objects is not None:
            return wire.filter_reply(args, verdict)
        # A backlog is refused again and again with the very same verdict.
        kept = self._refusals.get(id(verdict))
        if kept is None:
            kept = self._refusals[id(verdict)] = verdict, wire.filter_reply(args, verdict)
        return kept[1]

    async def _prioritize(self, body: bytes) -> bytes:
        return wire.prioritize_reply(self.prioritize(wire.read_args(body)))

    async def _preempt(self, body: bytes) -> bytes:
        return self.preempt(*wire.read_preempt_args(body))

    async def _bind(self, request: web.Request) -> web.StreamResponse:
        def hung_up() -> bool:
            return request.transport is None or request.transport.is_closing()

        async def answer(body: bytes) -> bytes:
            args = wire.read_bind_args(body)
            _WAITS.set(self._scheduler.plans.of(args.uid) is not None)
            return wire.error_reply(await self._binder.bind(args, hung_up))

        return await self.handler("bind", answer, 200)(request)

    def handler(self, verb: str, answer: Answer, malformed_status: int) -> Handler:
        """Times a verb, and turns away a malformed call of it."""
        latency = self._metrics.verb_seconds.labels(verb)

        async def handle(request: web.Request) -> web.Response:
            started, status = time.perf_counter(), 200
            _WAITS.set(False)
            try:
                reply = await answer(await read_body(request))
            except MalformedError as error:
                self._metrics.malformed_calls.labels(verb).inc()
                log.warning("refused a malformed %s call: %.200s", verb, error)
                text = f"malformed {verb} call: {error}; send it as kube-scheduler does"
                reply, status = wire.error_reply(text), malformed_status
            if not _WAITS.get():
                latency.observe(time.perf_counter() - started)
            if isinstance(reply, web.Response):
                return reply
            return web.Response(body=reply, status=status, content_type="application/json")

        return handle
