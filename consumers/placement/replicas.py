"""Keeps a workload's replicas from all sharing one card, whose failure would end every one."""

from collections.abc import Container, Mapping

from msgspec.structs import replace

from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod
from consumers.state.snapshot import ClusterSnapshot
from consumers.state.view import View
from pipeline.request import GpuRequest


def workload_of(pod: GpuPod) -> str:
    """The UID of the controller that keeps replicas of this pod, or nothing.

    A Job's pods and a gang's members do not stand in for each other, so they are packed. So are
    pods that ask for `binpack`.
    """
    batch = pod.gang or pod.owner_name.startswith("Job/")
    packed = pod.request is None or pod.request.card_packing == "binpack"
    return "" if batch or packed else pod.controller


def avoiding(request: GpuRequest, uuid: str) -> GpuRequest:
    excluded = (*request.cards.excluded_uuids, uuid)
    return replace(request, cards=replace(request.cards, excluded_uuids=excluded))


class Replicas:
    """The charges of each workload's replicas. Those that are `stopping` do not count."""

    def __init__(self, stopping: Container[str] = ()) -> None:
        self._stopping = stopping
        self._charges: dict[str, dict[str, Charge]] = {}
        self._workloads: dict[str, str] = {}

    @classmethod
    def following(cls, view: View) -> "Replicas":
        replicas = cls(view.stopping)

        def changed(old: Charge | None, new: Charge | None) -> None:
            if new and (pod := view.pods.get(new.uid)):
                replicas.add(pod, new)
            elif old:
                replicas.remove(old.uid)

        for charge in view.ledger:
            changed(None, charge)
        view.ledger.listeners["replicas"] = changed
        return replicas

    def add_all(self, snapshot: ClusterSnapshot, pods: Mapping[str, GpuPod]) -> None:
        for facts in filter(None, map(snapshot.facts, snapshot.names())):
            for charge in facts.charges:
                if (pod := pods.get(charge.uid)) and not pod.terminating:
                    self.add(pod, charge)

    def add(self, pod: GpuPod, charge: Charge) -> None:
        self.remove(pod.uid)
        if charge.loads and (workload := workload_of(pod)):
            self._workloads[pod.uid] = workload
            self._charges.setdefault(workload, {})[pod.uid] = charge

    def remove(self, uid: str) -> None:
        if workload := self._workloads.pop(uid, None):
            del self._charges[workload][uid]
            if not self._charges[workload]:
                del self._charges[workload]

    def only_card(self, pod: GpuPod) -> tuple[str, str] | None:
        """The node and UUID of the card that holds all of the pod's other replicas, if one does."""
        cards: set[tuple[str, str]] = set()
        for uid, charge in self._charges.get(workload_of(pod), {}).items():
            if uid != pod.uid and uid not in self._stopping:
                cards.update((charge.node, uuid) for uuid in charge.loads)
                if len(cards) > 1:
                    return None
        return next(iter(cards), None)
