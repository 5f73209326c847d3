"""The leader's preemptor on a replay, with a played API server and played controllers."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from msgspec.structs import replace

from consumers.controllers.evictor import Evictor
from consumers.controllers.preemption import Preemptor
from consumers.controllers.reclaiming import move_cause, reclaim_cause
from consumers.controllers.requeue import Requeuer
from consumers.metrics import Metrics
from consumers.placement.defrag.mover import MOVES_AN_HOUR, Mover
from gpubus.inputs.pods import ListedPod
from gpubus.replay.queued import QueuedCluster
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Owner


def opted_in(template: ListedPod, annotations: Mapping[str, str]) -> ListedPod:
    """With a controller. One will do for all, as each replacement comes before any other pod."""
    pod, owner = template.pod, Owner(kind="Job", uid="owner", controller=True)
    metadata = replace(pod.metadata, annotations={**annotations}, owner_references=[owner])
    return template._replace(pod=replace(pod, metadata=metadata))


class PlayedLeader:
    """There are no disruption budgets, and an evicted pod stops at once."""

    def __init__(
        self, cluster: QueuedCluster, runner: asyncio.Runner, moves_an_hour: int = MOVES_AN_HOUR
    ) -> None:
        view, placer, client = cluster.view, cluster.placer, cast(KubeClient, self)
        self._view, self._runner, self._evicted = view, runner, list[str]()
        metrics, evictor = Metrics(view), Evictor(view, client)
        requeuer = Requeuer(view, placer, client, metrics)
        self._preemptor = Preemptor(view, client, requeuer, metrics, evictor)
        self._preemptor.causes[:0] = [
            reclaim_cause(view, metrics),
            move_cause(Mover(view, placer, moves_an_hour), client, evictor, metrics),
        ]

    def step(self, evict: Callable[[str], None]) -> Sequence[str]:
        """Returns the UIDs that it has passed to `evict`."""
        if self._view.unbound:
            self._runner.run(self._preemptor.step(self._view.now))
        evicted, self._evicted = self._evicted, []
        for uid in evicted:
            evict(uid)
        return evicted

    async def call(self, method: str, path: str, body: Any = None, **_: object) -> bytes:
        if path.endswith("/eviction") and not body["deleteOptions"]["dryRun"]:
            self._evicted.append(body["deleteOptions"]["preconditions"]["uid"])
        return b"{}"
