"""nvidia-gpu-scheduler's scheduling routes, which choose nodes by GPU model.

Its scheduler entry has no bind verb, so no booking gets written. That is safe where the scheduler
and the kubelet count whole cards themselves. On a `share` node they count slots, and the agent
would fail the pod, so no such node passes.
"""

from collections.abc import Iterable
from http import HTTPStatus

from aiohttp import web

from consumers.compat.gpu_scheduler_reads import FIRST, SECOND
from consumers.extender import wire
from consumers.extender.verbs import Verbs
from consumers.scheduler.verdicts import Verdict
from consumers.state.pods import wants_gpu
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.request import CardFilter

NEEDS_BIND = "node shares its GPUs, which needs the bind verb of gpubus's scheduler"


class ModelVerbs:
    def __init__(self, view: View, verbs: Verbs) -> None:
        self._view = view
        self._verbs = verbs

    def routes(self) -> list[web.RouteDef]:
        answers = {"filter": self._filter, "prioritize": self._prioritize, "preempt": self._preempt}
        return [
            web.post(
                f"{prefix}/schedule/{verb}",
                self._verbs.handler(verb, answer, HTTPStatus.BAD_REQUEST),
            )
            for prefix in (FIRST, SECOND)
            for verb, answer in answers.items()
        ]

    async def _filter(self, body: bytes) -> bytes:
        args = wire.read_args(body)
        verdict = self._verbs.filter(args, dict.fromkeys(self._sharing(args.names), NEEDS_BIND))
        # A pod that any card suits needs no agent, so nodes can be moved over one by one.
        agentless = [name for name, why in verdict.refused.items() if why == Refusal.NO_AGENT]
        if agentless and self._suits_any_card(args.pod.metadata.uid):
            refused = {n: why for n, why in verdict.refused.items() if why != Refusal.NO_AGENT}
            verdict = Verdict([*verdict.passed, *agentless], refused)
            self._verbs.passed(args.pod.metadata.uid)
        return wire.filter_reply(args, verdict)

    async def _prioritize(self, body: bytes) -> bytes:
        args = wire.read_args(body)
        scores = dict.fromkeys(args.names, 0)
        # This entry sends us every pod. Those without GPUs are left to the scheduler's own scores.
        if wants_gpu(args.pod):
            sharing = self._sharing(args.names)
            names = [name for name in args.names if name not in sharing]
            scores |= self._verbs.prioritize(args._replace(names=names)) if names else {}
        return wire.prioritize_reply(scores)

    async def _preempt(self, body: bytes) -> bytes:
        pod, victims = wire.read_preempt_args(body)
        sharing = self._sharing(victims) if wants_gpu(pod) else set()
        return self._verbs.preempt(pod, {n: v for n, v in victims.items() if n not in sharing})

    def _sharing(self, names: Iterable[str]) -> set[str]:
        nodes = map(self._view.node, names)
        return {n.name for n in nodes if n.mode == "share" and n.refusal is not Refusal.NO_AGENT}

    def _suits_any_card(self, uid: str) -> bool:
        request = self._view.pods[uid].request
        assert request is not None  # An invalid request is refused on every node before this.
        return request.cards == CardFilter() and all(a.whole and a.counted for a in request.asks)
