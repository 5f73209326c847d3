"""What every move has in common: who can be moved, where to, and holding that room."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from consumers.placement.evaluation import Cluster, Earmarked, Evaluation, Placed
from consumers.placement.index import Ints
from consumers.placement.trial import place
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.replacements import ExpectedReplacement, stand_in_for
from consumers.state.view import View
from pipeline.kube.stamps import seconds

_HELD_FOR_S = 120.0
"""After the pod's grace period, by when its controller has made another."""
_ZONE = "topology.kubernetes.io/zone"


def why_stuck(pod: GpuPod) -> str | None:
    """Why nobody could promise this pod a place elsewhere, whatever it has agreed to."""
    if not pod.controller or pod.static:
        return "no controller would replace it"
    if pod.gang:
        return "it is a member of a gang"
    if pod.constraints.order_matters or pod.constraints.anti_affinity:
        return "it has required pod affinity or spread"
    if not (pod.ours and pod.request):
        return "gpubus does not place it"
    return None if pod.running else "it is starting or stopping"


def keeping_its_size(pod: GpuPod, cluster: Cluster) -> GpuPod:
    """A percentage or a whole card is another size on another model, so it keeps to its own."""
    request = pod.request
    if request is None or all(ask.memory_mib is not None or ask.profile for ask in request.asks):
        return pod
    cards = (each for each in cluster.node(pod.node).cards if pod.key in each.pods)
    models = tuple(sorted({each.card.model.strip().lower() for each in cards}))
    allowed = replace(request.cards, models=models or request.cards.models)
    return replace(pod, request=replace(request, cards=allowed))


def age_s(charge: Charge, wall_s: float) -> float:
    return max(0.0, wall_s - seconds(charge.started_at)) if charge.started_at else 0.0


class Zones:
    """A pod is moved only within its zone, which its volumes may not be able to leave."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self._epoch = -1
        self._rows: dict[str | None, Ints] = {}

    def of(self, node: str) -> str | None:
        return self._evaluation.cluster.residents.labels_of(node).get(_ZONE)

    def rows_beside(self, node: str) -> Ints:
        index, zone = self._evaluation.index, self.of(node)
        if self._epoch != self._evaluation.epoch:
            self._epoch, self._rows = self._evaluation.epoch, {}
        if zone not in self._rows:
            rows = index.occupied()
            same = [self.of(index.names[row]) == zone for row in rows.tolist()]
            self._rows[zone] = rows[np.array(same, bool)]
        return self._rows[zone]


def fills_its_quota(evaluation: Evaluation, pod: GpuPod) -> bool:
    """The pod counts while it stops, so its replacement would be refused, and lose its room."""
    return bool(pod.request and evaluation.quota_cost.stops([stand_in_for(pod)]))


def rehouse(
    evaluation: Evaluation, pods: Sequence[GpuPod], reach: Callable[[GpuPod], Ints], held: Earmarked
) -> list[Placed] | None:
    """Places for all of their replacements, in room and quota that are free already."""
    evaluation.index.catch_up()
    taken, places = dict(held), []
    for namespace in sorted({pod.namespace for pod in pods}):
        stand_ins = [
            (stand_in_for(keeping_its_size(pod, evaluation.cluster)), pod)
            for pod in pods
            if pod.namespace == namespace
        ]
        old = {stand_in.uid: pod for stand_in, pod in stand_ins}
        rows = {uid: reach(pod) for uid, pod in old.items()}
        found = place(
            evaluation,
            [stand_in for stand_in, _ in stand_ins],
            partial(_rows_of, rows),
            lambda: taken,
        )
        if found is None:
            return None
        for each in found:
            taken[each.node] = [*taken.get(each.node, ()), charge_for(*each, Stage.HELD)]
            places.append(each._replace(pod=old[each.pod.uid]))
    return places


def _rows_of(rows: Mapping[str, Ints], pod: GpuPod) -> Ints:
    return rows[pod.uid]


def hold_for_replacements(view: View, places: Sequence[Placed]) -> None:
    """Hold each pod's new room. Evict them next, and then call `forget_spared`."""
    for pod, node, assignment in places:
        stand_in = stand_in_for(pod)
        replacement = ExpectedReplacement(stand_in, "moved", view.now + pod.grace_s + _HELD_FOR_S)
        view.expect_replacement(replacement, charge_for(stand_in, node, assignment, Stage.HELD))


def forget_spared(view: View, victims: Sequence[str]) -> None:
    """Those that were not evicted after all get no replacement."""
    for uid in victims:
        each, pod = view.replacements.of(uid), view.pods.get(uid)
        if each and pod and not pod.terminating:
            view.forget_replacement(each.stand_in.uid)
