"""Where pods would go, worked out on a snapshot by the code that places them for real."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from consumers.placement.evaluator import Evaluator
from consumers.placement.fit.card import FITS
from consumers.placement.index import Index
from consumers.placement.placer import lowest, sizable
from consumers.placement.policy import Policy
from consumers.state.nodes import CardState
from consumers.state.partitioning import PartitioningState
from consumers.state.pods import Arrival, GpuPod
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from pipeline.assignment import Assignment, Share
from pipeline.events import encode
from pipeline.kube.objects import Node
from pipeline.kube.selectors import NodeRules
from pipeline.mig import MigSlot, open_starts, profile_named

_REFUSALS = list(Refusal)


class Candidate(NamedTuple):
    pod: GpuPod
    rules: NodeRules
    known: bool = False
    """It exists in the cluster, so the policy has counted it."""


class PlannedPod(Struct, kw_only=True):
    pod: str
    moved_from: str | None
    node: str | None = None
    containers: dict[str, tuple[Share, ...]] = {}
    whole_cards: int = 0
    reasons: dict[str, int] = {}
    """If it fits nowhere: how many nodes give each reason."""
    lacking: dict[str, int] = {}


class LayoutChange(Struct, kw_only=True):
    node: str
    index: int
    uuid: str
    before: list[MigSlot]
    after: list[MigSlot]


class Plan(Struct, kw_only=True):
    pods: list[PlannedPod]
    layouts: list[LayoutChange]


class Planner:
    """It needs a policy of its own, and changes the snapshot."""

    def __init__(
        self, snapshot: ClusterSnapshot, traits: Mapping[str, Node], policy: Policy
    ) -> None:
        self._snapshot = snapshot
        self._traits = traits
        self._policy = policy
        self._names = [name for name in snapshot.names() if name in traits]
        self._index = Index(snapshot)
        self._evaluator = Evaluator(snapshot, self._index, policy)
        self._accepted: tuple[NodeRules | None, list[str], Counter[str]] = (None, [], Counter())

    def plan(self, candidates: Sequence[Candidate], known: Iterable[GpuPod]) -> Plan:
        """Place the candidates in turn. `known` teaches the policy the cluster's mix of pods."""
        before = PartitioningState.desired(self._snapshot.nodes())
        self._study(known)
        pods = []
        misses: dict[object, PlannedPod] = {}  # Replicas miss alike until something is placed.
        for candidate in candidates:
            pod = candidate.pod
            shape = (pod.request, pod.problem, pod.host, encode(candidate.rules))
            if shape in misses:
                pods.append(replace(misses[shape], pod=pod.key, moved_from=pod.node or None))
                continue
            pods.append(self._place(candidate))
            misses = {} if pods[-1].node else misses | {shape: pods[-1]}
        after = PartitioningState.desired(self._snapshot.nodes())
        changes = [
            change
            for node in self._snapshot.nodes()
            for card in node.cards
            if before.layout(node.name, card.card.uuid) != after.layout(node.name, card.card.uuid)
            and (change := _change(node.name, card))
        ]
        return Plan(pods=pods, layouts=changes)

    def _study(self, pods: Iterable[GpuPod]) -> None:
        self._index.catch_up()
        arrivals = sizable(Arrival(p.request, p.host, p.node, True) for p in pods if p.request)
        while self._policy.study(arrivals, self._index):
            arrivals = []

    def _place(self, candidate: Candidate) -> PlannedPod:
        pod, request = candidate.pod, candidate.pod.request
        planned = PlannedPod(pod=pod.key, moved_from=pod.node or None)
        if request is None:
            planned.reasons = {pod.problem or "it asks for no GPU": len(self._names)}
            return planned
        accepted, reasons = self._accepted_by(candidate.rules)
        names = []
        for name in accepted:
            short = pod.host.shortfall(self._snapshot.node(name).host_free)
            if short.cpu_milli:
                reasons["not enough CPU"] += 1
            elif short.memory_mib:
                reasons["not enough memory"] += 1
            else:
                names.append(name)
        self._study([] if candidate.known else [pod])
        rows = self._index.rows(names)
        ranks = self._evaluator.verdicts(request, rows)
        reasons.update(_REFUSALS[rank].value for rank in ranks.tolist() if rank != FITS)
        rows = rows[ranks == FITS]
        for row in rows[lowest(self._evaluator.costs(request, pod.host, rows), rows)].tolist():
            name = self._index.names[row]
            result = self._evaluator.fit(self._snapshot.node(name), request)
            if isinstance(result, Assignment):
                self._snapshot.add_pod(pod, name, result)
                planned.node, planned.containers = name, result.containers
                planned.whole_cards = result.whole_cards
                return planned
            reasons[result.value] += 1
        planned.reasons = dict(reasons)
        planned.lacking = dict(self._snapshot.lacking_resources(pod, accepted))
        return planned

    def _accepted_by(self, rules: NodeRules) -> tuple[list[str], Counter[str]]:
        """The nodes that kube-scheduler would consider, and why not the rest."""
        if rules != self._accepted[0]:
            verdicts = {name: rules.obstacle(self._traits[name]) for name in self._names}
            accepted = [name for name, obstacle in verdicts.items() if obstacle is None]
            self._accepted = (rules, accepted, Counter(filter(None, verdicts.values())))
        return self._accepted[1], self._accepted[2].copy()


def _change(node: str, card: CardState) -> LayoutChange | None:
    """The agent makes what is booked, and removes an idle instance only if it is in the way."""
    table, before = card.card.mig_profiles, {each.slot for each in card.card.mig_instances}
    after = set(card.instances)
    for slot in sorted(before - after):
        profile = profile_named(table, slot.profile)
        if profile and slot.start in open_starts(table, after, profile):
            after.add(slot)
    if after == before:
        return None
    index, uuid = card.card.index, card.card.uuid
    return LayoutChange(
        node=node, index=index, uuid=uuid, before=sorted(before), after=sorted(after)
    )
