"""A copy of the nodes on which victims are sought, for one pod or for a whole gang."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from consumers.placement.preemption.victims import (
    Budget,
    Fellowship,
    Preemption,
    VictimRule,
    VictimSearch,
    Within,
)
from consumers.placement.quota import cost_on, fit_within
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from consumers.state.quotas import Room
from consumers.state.snapshot import ClusterSnapshot
from consumers.state.view import View

Choice = list[tuple[GpuPod, Preemption]]
"""For each pod of a job, its place and who has to leave it."""


class Scene:
    """It holds copies, so a search may run in a thread. A search of several pods uses it up."""

    def __init__(
        self,
        view: View,
        job: Sequence[GpuPod],
        nodes: Iterable[str] = (),
        budgets: Sequence[Budget] = (),
        immovable: Collection[str] = (),
        rule: VictimRule | None = None,
        room: Room | None = None,
        *,
        with_heads: bool = True,
    ) -> None:
        """`room` bounds what the job's cards may cost.

        `with_heads` says that a gang's members without GPUs go with it, so the rule and the
        budgets have to allow that too.
        """
        self._with_heads = with_heads
        self._room = room
        self._view = view
        self._job = job
        self._own = {pod.uid for pod in job}
        self._budgets, self._immovable, self._rule = budgets, frozenset(immovable), rule
        self._snapshot = ClusterSnapshot()
        self._pods: dict[str, GpuPod] = {}
        self._gangs: dict[str, Fellowship] = {}
        self._heads: dict[str, list[Charge]] = {}
        self._evicted: list[Charge] = []
        for name in nodes:
            self.add(name)

    def add(self, name: str) -> None:
        """Take in a node as it is about to be, without what is held for the job itself."""
        view = self._view
        if (facts := view.facts(name)) is None:
            return
        own = [charge for charge in facts.charges if charge.uid in self._own]
        self._snapshot.set_node(facts.settled().without(own) if own else facts.settled())
        self._meet(facts.charges)

    def victims(self, chosen: Sequence[Charge]) -> tuple[Charge, ...] | None:
        """`VictimSearch.victims`, for pods of any node. It reads the view, so not in a thread."""
        self._meet(chosen)
        return self.search(self._job[0]).victims(chosen)

    def _meet(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            pod = self._pods[charge.uid] = self._view.pods[charge.uid]
            if pod.gang and charge.stage is Stage.BOOKED and charge.uid not in self._gangs:
                self._add_gang(pod.gang.gang)

    def search(self, pod: GpuPod) -> VictimSearch:
        return VictimSearch(
            self._snapshot,
            pod,
            self._pods,
            self._budgets,
            self._immovable,
            rule=self._rule,
            gangs=self._gangs,
            already=tuple(self._evicted),
            within=self._within(pod),
            heads=self._heads,
        )

    def _within(self, pod: GpuPod) -> Within | None:
        quotas, room, request = self._view.quotas, self._room, pod.request
        if room is None or request is None:
            return None
        return lambda node, fit: fit_within(quotas, room, node, request, fit)

    def best(
        self, nodes: Mapping[str, Sequence[str]], roomy: Collection[str] = ()
    ) -> Choice | None:
        """`nodes` has each pod's candidates, by UID. `roomy` ones may need no victim."""
        first = set(roomy)

        def choose(pod: GpuPod) -> Preemption | None:
            found = self.search(pod).best(nodes[pod.uid], first)
            first.update([found.node, *(c.node for c in found.evicted)] if found else ())
            return found

        return self._in_turn(choose)

    def confirm(self, choice: Choice) -> Choice | None:
        """The same victims on this newer scene, if they still make the room."""
        found = {pod.uid: preemption for pod, preemption in choice}
        return self._in_turn(lambda pod: self.search(pod).confirm(found[pod.uid]))

    def _in_turn(self, choose: Callable[[GpuPod], Preemption | None]) -> Choice | None:
        choice: Choice = []
        for pod in sorted(self._job, key=lambda p: -(p.request.peak_count if p.request else 0)):
            if choice:
                self._apply(*choice[-1])
            if (found := choose(pod)) is None:
                return None
            choice.append((pod, found))
        return choice

    def _apply(self, pod: GpuPod, found: Preemption) -> None:
        for charge in (*found.evicted, *found.leaving):
            facts = self._snapshot.get_node(charge.node)
            if facts and any(each.uid == charge.uid for each in facts.charges):
                self._snapshot.remove_pod(charge.uid)
        self._evicted += found.evicted
        if self._room and pod.request:
            node = self._snapshot.node(found.node)
            cost = cost_on(self._view.quotas, node, pod.request, found.assignment)
            self._room = self._room.less(cost)
        self._snapshot.add_pod(pod, found.node, found.assignment)
        self._pods.pop(pod.uid, None)  # So that no sibling takes it for a victim.

    def _add_gang(self, name: str) -> None:
        view, gang = self._view, self._view.gangs.get(name)
        bound = gang.bound
        charges = tuple(filter(None, map(view.ledger.get, bound)))
        fellowship = Fellowship(
            name, charges, 0 if gang.problem else max(0, len(bound) - gang.size)
        )
        for charge in charges:
            self._pods[charge.uid], self._gangs[charge.uid] = view.pods[charge.uid], fellowship
        if self._with_heads and (heads := [view.heads[u] for u in bound if u in view.heads]):
            self._pods.update((head.uid, head) for head in heads)
            self._heads[name] = list(map(_empty_charge, heads))


def _empty_charge(pod: GpuPod) -> Charge:
    return Charge(
        uid=pod.uid,
        pod=pod.key,
        node=pod.node,
        stage=Stage.BOOKED,
        assignment=None,
        loads={},
        priority=pod.priority,
    )
