"""Where pods would go, worked out on a snapshot by the code that places them for real."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from msgspec.structs import replace

from consumers.explain.evaluating import reasons_of
from consumers.explain.plans import LayoutChange, Plan, PlannedPod
from consumers.explain.queue import gang_reason
from consumers.placement.domains import Domains, domains_of
from consumers.placement.evaluation import Earmarked, Evaluation, Placed
from consumers.placement.fit.card import FITS
from consumers.placement.policy import Policy
from consumers.placement.priced.mix import sizable
from consumers.placement.quota import cost_on
from consumers.placement.trial import place
from consumers.scheduler.readiness import Waiting, gang_readiness
from consumers.state.gangs import Gangs, Member, Members, describe_gang
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import CardState
from consumers.state.partitioning import PartitioningState
from consumers.state.pods import Arrival, GpuPod, charge_for
from consumers.state.quotas import Quotas
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from pipeline.gangs import Domain
from pipeline.kube.objects import Node
from pipeline.mig import open_starts, profile_named

_PASSES = 8


class Candidate(NamedTuple):
    pod: GpuPod
    known: bool = False
    """It exists in the cluster, so the policy has counted it."""


class Planner:
    """It needs a policy of its own, and changes the snapshot and its copy of the quotas."""

    def __init__(
        self,
        snapshot: ClusterSnapshot,
        traits: Mapping[str, Node],
        policy: Policy,
        *,
        gangs: Gangs | None = None,
        held: Callable[[GpuPod], Sequence[Charge]] = lambda pod: (),
        quotas: Quotas | None = None,
        pods: Mapping[str, GpuPod] | None = None,
    ) -> None:
        """`gangs` has the PodGroups and live members. `held` gives what is held from a pod.

        `traits` has labels and taints that may be newer than the snapshot's, and `pods` its pods.
        """
        self._snapshot = snapshot
        self._policy = policy
        self._gangs = gangs or Gangs()
        self._held = held
        self._names = [name for name in snapshot.names() if name in traits]
        snapshot.set_traits(traits)
        self._evaluation = Evaluation(snapshot, snapshot, policy, quotas)
        self._evaluation.replicas.add_all(snapshot, pods or {})
        self._index = self._evaluation.index
        self._placed: set[str] = set()
        self._homes: dict[str, dict[Domain, str]] = {}
        self._domains = Domains(self._evaluation, lambda gang: self._homes.get(gang, {}))

    def learn(self, arrivals: Sequence[Arrival]) -> None:
        """Teach the policy these pods, such as those that the live one has learnt from."""
        self._index.catch_up()
        while self._policy.study(arrivals, self._index):
            arrivals = []

    def plan(self, candidates: Sequence[Candidate], known: Iterable[GpuPod]) -> Plan:
        """Place the candidates in turn. `known` teaches the policy the cluster's mix of pods."""
        before = PartitioningState.desired(self._snapshot.nodes())
        self._study(known)
        done = self._pass(left := candidates)
        # A pod may be waiting for a neighbour that comes after it.
        for _ in range(_PASSES):
            if len(missed := [each for each in left if not done[each.pod.uid].node]) == len(left):
                break
            begun = {_job(each.pod) for each in left if done[each.pod.uid].node}
            waits = {_job(c.pod) for c in missed if c.pod.constraints.order_matters} - begun
            left = [Candidate(each.pod, known=True) for each in missed if _job(each.pod) in waits]
            done |= self._pass(left)
        after = PartitioningState.desired(self._snapshot.nodes())
        changes = [
            change
            for node in self._snapshot.nodes()
            for card in node.cards
            if before.layout(node.name, card.card.uuid) != after.layout(node.name, card.card.uuid)
            and (change := _change(node.name, card))
        ]
        return Plan(pods=[done[each.pod.uid] for each in candidates], layouts=changes)

    def _pass(self, candidates: Sequence[Candidate]) -> dict[str, PlannedPod]:
        gangs: dict[str, list[Candidate]] = {}
        for each in candidates:
            if each.pod.gang:
                gangs.setdefault(each.pod.gang.gang, []).append(each)
        done: dict[str, PlannedPod] = {}
        misses: dict[object, PlannedPod] = {}  # Replicas miss alike until something is placed.
        for candidate in candidates:
            pod, count = candidate.pod, len(self._placed)
            if pod.gang and (members := gangs.pop(pod.gang.gang, None)):
                done |= self._place_gang(pod.gang.gang, members)
            misses = misses if count == len(self._placed) else {}
            shape = self._evaluation.shape(pod), pod.problem, pod.priority, pod.payer, pod.gang
            if pod.uid not in done and shape in misses:
                done[pod.uid] = replace(misses[shape], pod=pod.key, moved_from=pod.node or None)
            elif pod.uid not in done:
                done |= self._place([candidate])
                misses = {} if done[pod.uid].node else misses | {shape: done[pod.uid]}
        return done

    def _study(self, pods: Iterable[GpuPod]) -> None:
        self.learn(sizable(Arrival(p.request, p.host, p.node, True) for p in pods if p.request))

    def _place_gang(self, name: str, members: Sequence[Candidate]) -> dict[str, PlannedPod]:
        """Those that it needs, all or none. The others then follow as plain pods."""
        live, by_uid = self._gangs.get(name), {each.pod.uid: each for each in members}
        given = {u: Member(c.pod.gang, False, False) for u, c in by_uid.items() if c.pod.gang}
        gang = describe_gang(name, Members({**live.members, **given}), live.succeeded)
        ready = [
            each.pod
            for each in members
            if each.pod.request and not given[each.pod.uid].marker.singly
        ]
        # Members without GPUs, and leaders that go ahead, are taken to find their place.
        placed = {*live.bound, *by_uid} - {pod.uid for pod in ready}
        for uid in live.bound:
            if (own := live.members[uid].marker.domains) and (node := self._snapshot.home_of(uid)):
                self._homes.setdefault(name, {}).update(dict.fromkeys(own, node))
        waiting = Waiting()
        for pod in ready:
            waiting.add(pod, given[pod.uid].marker.task)
        found = gang_readiness(gang, Counter(gang.members[u].marker.task for u in placed), waiting)
        done = self._place([by_uid[pod.uid] for pod in found.core]) if found.core else {}
        if found.refusal or not all(each.node for each in done.values()):
            reason = gang_reason(gang, found) if found.refusal else Refusal.GANG_ROOM.value
            done = {pod.uid: _unplaced(pod, {reason: len(self._names)}) for pod in ready} | done
        return done

    def _place(self, job: Sequence[Candidate]) -> dict[str, PlannedPod]:
        pods, evaluation = [each.pod for each in job], self._evaluation
        if pods[0].request is None:
            reason = pods[0].problem or "it asks for no GPU"
            return {pods[0].uid: _unplaced(pods[0], {reason: len(self._names)})}
        self._study(each.pod for each in job if not each.known)
        rows, held = evaluation.rows(self._names), self._held_from(pods)
        for reach in self._domains.narrowed(pods, lambda _: rows):
            if placed := place(evaluation, pods, reach, lambda: held):
                return {each.pod.uid: self._book(each) for each in placed}
        if refusal := evaluation.quota_cost.stops(pods):
            return {pod.uid: _unplaced(pod, {refusal.value: len(self._names)}) for pod in pods}
        return {pod.uid: self._miss(pod, held) for pod in pods}

    def _held_from(self, pods: Sequence[GpuPod]) -> Earmarked:
        held: dict[str, list[Charge]] = {}
        for charge in self._held(pods[0]):
            if charge.uid not in self._placed and all(charge.uid != pod.uid for pod in pods):
                held.setdefault(charge.node, []).append(charge)
        return held

    def _book(self, placed: Placed) -> PlannedPod:
        pod, node, assignment = placed
        self._snapshot.add_pod(pod, node, assignment)
        self._evaluation.replicas.add(pod, charge_for(*placed, Stage.BOOKED))
        self._placed.add(pod.uid)
        if (quotas := self._evaluation.quota_cost.quotas).objects and pod.request:
            cost = cost_on(quotas, self._snapshot.node(node), pod.request, assignment)
            quotas.book(pod.payer, pod.uid, cost)
        if pod.gang:
            self._homes.setdefault(pod.gang.gang, {}).update(dict.fromkeys(domains_of(pod), node))
        return PlannedPod(
            pod=pod.key,
            moved_from=pod.node or None,
            node=node,
            containers=assignment.containers,
            whole_cards=assignment.whole_cards,
        )

    def _miss(self, pod: GpuPod, held: Earmarked) -> PlannedPod:
        evaluation, rows = self._evaluation, self._evaluation.rows(self._names)
        # A node that passes has room for this member, though not for its whole gang.
        otherwise = Refusal.GANG_ROOM if pod.gang else Refusal.TOO_COMPLEX
        nodes = [self._snapshot.node(name) for name in self._names]
        found = reasons_of(nodes, rows, evaluation.judge(pod, rows, lambda: held))
        reasons = Counter(
            f"not enough {next(iter(pod.host.shortfall(node.spare)))}"
            if why is Refusal.RESOURCE
            else str(why or otherwise)
            for node, why in zip(nodes, found, strict=True)
        )
        planned = _unplaced(pod, dict(reasons))
        accepted = compress(self._names, (evaluation.by_rules(pod, rows) == FITS).tolist())
        planned.lacking = dict(self._snapshot.lacking_resources(pod, accepted))
        return planned


def _job(pod: GpuPod) -> str:
    return pod.gang.gang if pod.gang else pod.uid


def _unplaced(pod: GpuPod, reasons: dict[str, int]) -> PlannedPod:
    return PlannedPod(pod=pod.key, moved_from=pod.node or None, reasons=reasons)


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
