"""kube-scheduler's verbs over HTTP."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.controllers.preemption import Preemptor
from consumers.extender import wire
from consumers.extender.binder import Binder
from consumers.metrics import Metrics
from consumers.placement.kubelet_units import OUT_OF_UNITS, out_of_units
from consumers.placement.placer import Placer, Verdict
from consumers.state.view import View
from pipeline.events import MalformedError
from pipeline.http import MAX_BODY_BYTES, read_body
from pipeline.kube.objects import Pod

__all__ = ["MAX_BODY_BYTES", "OUT_OF_UNITS", "Answer", "Verbs", "out_of_units", "read_body"]

log = logging.getLogger(__name__)


Answer = Callable[[bytes], Awaitable[bytes | web.Response]]


class Verbs:
    def __init__(
        self, view: View, placer: Placer, binder: Binder, preemptor: Preemptor, metrics: Metrics
    ) -> None:
        self._view = view
        self._placer = placer
        self._binder = binder
        self._preemptor = preemptor
        self._metrics = metrics

    def routes(self) -> list[web.RouteDef]:
        # Of a reply that is not 200 the scheduler shows only the code, so filter and bind put
        # their complaint in `Error`. The other replies have no such field.
        return [
            web.post("/filter", self.handler("filter", self._filter, 200)),
            web.post("/prioritize", self.handler("prioritize", self._prioritize, 400)),
            web.post("/preempt", self.handler("preempt", self._preempt, 400)),
            web.post("/bind", self.handler("bind", self._bind, 200)),
        ]

    def filter(self, args: wire.ExtenderArgs, barred: Mapping[str, str] | None = None) -> Verdict:
        """`barred` has the nodes that the caller rules out for a GPU pod, with the reasons."""
        now = time.monotonic()
        if (pod := self._view.pod_seen(args.pod, now=now)) is None:
            return Verdict(args.names, {})
        barred = {**out_of_units(self._view, args.pod, args.names), **(barred or {})}
        names = [name for name in args.names if name not in barred] if barred else args.names
        if barred and pod.refusals:  # Or the placer would take each retry for a new reason.
            added = set(barred.values())
            pod.refusals = {why: count for why, count in pod.refusals.items() if why not in added}
        verdict = self._placer.filter(pod, names, now=now)
        if not verdict.passed:
            self._preemptor.refused(pod, verdict.refused, now=now)
        if not barred:
            return verdict
        verdict = Verdict(verdict.passed, verdict.refused | barred)
        if not verdict.passed:
            pod.refusals = Counter(verdict.refused.values())
        return verdict

    def prioritize(self, args: wire.ExtenderArgs) -> dict[str, int]:
        now = time.monotonic()
        if (pod := self._view.pod_seen(args.pod, now=now)) is None:
            return self._placer.prioritize_plain(args.pod.metadata.uid, args.names)
        return self._placer.prioritize(pod, args.names, now=now)

    async def preempt(self, manifest: Pod, victims: Mapping[str, wire.Victims]) -> bytes:
        if pod := self._view.pod_seen(manifest, now=time.monotonic()):
            barred = out_of_units(self._view, manifest, list(victims))
            offered = {node: each.uids for node, each in victims.items() if node not in barred}
            kept = await self._preemptor.vet(pod, offered)
            victims = {node: victims[node]._replace(uids=uids) for node, uids in kept.items()}
        return wire.preempt_reply({node: each for node, each in victims.items() if each.uids})

    async def _filter(self, body: bytes) -> bytes:
        args = wire.read_args(body)
        return wire.filter_reply(args, self.filter(args))

    async def _prioritize(self, body: bytes) -> bytes:
        return wire.prioritize_reply(self.prioritize(wire.read_args(body)))

    async def _preempt(self, body: bytes) -> bytes:
        return await self.preempt(*wire.read_preempt_args(body))

    async def _bind(self, body: bytes) -> bytes:
        return wire.error_reply(await self._binder.bind(wire.read_bind_args(body)))

    def handler(self, verb: str, answer: Answer, malformed_status: int) -> Handler:
        """Times a verb, and turns away a malformed call of it."""
        latency = self._metrics.verb_seconds.labels(verb)

        async def handle(request: web.Request) -> web.Response:
            started, status = time.perf_counter(), 200
            try:
                reply = await answer(await read_body(request))
            except MalformedError as error:
                self._metrics.malformed_calls.labels(verb).inc()
                log.warning("refused a malformed %s call: %.200s", verb, error)
                text = f"malformed {verb} call: {error}; send it as kube-scheduler does"
                reply, status = wire.error_reply(text), malformed_status
            latency.observe(time.perf_counter() - started)
            if isinstance(reply, web.Response):
                return reply
            return web.Response(body=reply, status=status, content_type="application/json")

        return handle
