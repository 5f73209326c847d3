"""The cheapest pods to evict, so that another fits. It works on a snapshot and evicts nothing."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from consumers.placement.fit import fit
from consumers.placement.fit.card import gap
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from consumers.state.snapshot import ClusterSnapshot
from pipeline.assignment import Assignment
from pipeline.host import Host
from pipeline.kube.selectors import LabelSelector

ENOUGH_NODES = 50
"""The search ends once so many nodes would do, as kube-scheduler's own does."""
_ENOUGH_FOR_THE_SCHEDULER = 5
"""Fewer while the scheduler is waiting for the answer."""


class Budget(NamedTuple):
    """A PodDisruptionBudget, with the evictions that it allows now."""

    namespace: str
    selector: LabelSelector
    allowed: int

    def covers(self, pod: GpuPod) -> bool:
        return pod.namespace == self.namespace and self.selector.matches(pod.labels or {})


class Preemption(NamedTuple):
    node: str
    assignment: Assignment
    evicted: tuple[Charge, ...]
    """Running pods that would have to be evicted."""
    leaving: tuple[Charge, ...]
    """Those in the way that cost nothing: pods that are stopping anyway, and lesser claims."""

    @property
    def cost(self) -> tuple[float, int, int, int, int]:
        """The highest priority that is hit, then how many pods, how important and how large."""
        priorities = [charge.priority for charge in self.evicted]
        highest = max(priorities, default=-float("inf"))
        size = sum(map(_size, self.evicted))
        return highest, len(priorities), sum(priorities), size, len(self.leaving)


class VictimSearch:
    def __init__(
        self,
        snapshot: ClusterSnapshot,
        preemptor: GpuPod,
        pods: Mapping[str, GpuPod],
        budgets: Sequence[Budget] = (),
        immovable: Collection[str] = (),
    ) -> None:
        """`immovable` has the UIDs of pods that could not be evicted, or would not stop."""
        self._immovable = immovable
        self._snapshot = snapshot
        self._preemptor = preemptor
        self._pods = pods
        self._budgets = budgets
        self._covering: dict[str, list[int]] = {}

    def best(self, names: Iterable[str]) -> Preemption | None:
        found: list[Preemption] = []
        for name in sorted(names, key=self._promise):
            if preemption := self.on(name):
                found.append(preemption)
                if len(found) == ENOUGH_NODES or not preemption.evicted:
                    break
        return min(found, key=lambda preemption: preemption.cost, default=None)

    def on(self, name: str) -> Preemption | None:
        charges = self._charges(name)
        leaving = [charge for charge in charges if self._is_leaving(charge)]
        lesser = [c for c in charges if not self._is_leaving(c) and self._is_evictable(c)]
        return self._cheapest(name, lesser, leaving, with_host=True)

    def beside(self, doomed: Mapping[str, Sequence[str]]) -> Preemption | None:
        """The best of the scheduler's own choices: nodes with their victims' UIDs, best first.

        Those victims make the CPU and memory. The scheduler deletes any that we add without
        asking their budgets, so we add none that has one.
        """
        found: list[Preemption] = []
        for name, uids in doomed.items():
            charges = self._charges(name)
            leaving = [c for c in charges if c.uid in uids or self._is_leaving(c)]
            lesser = [c for c in charges if c not in leaving and self._is_evictable(c)]
            lesser = [charge for charge in lesser if not self._budgets_of(charge)]
            if uids and (preemption := self._cheapest(name, lesser, leaving, with_host=False)):
                if not preemption.evicted:
                    return preemption
                found.append(preemption)
                if len(found) == _ENOUGH_FOR_THE_SCHEDULER:
                    break
        return min(found, key=lambda preemption: preemption.cost, default=None)

    def confirm(self, found: Preemption) -> Preemption | None:
        """The same victims on this newer snapshot, if they still make the room."""
        present = {(charge.uid, charge.stage): charge for charge in self._charges(found.node)}
        evicted, leaving = (
            [present[c.uid, c.stage] for c in charges if (c.uid, c.stage) in present]
            for charges in (found.evicted, found.leaving)
        )
        assignment = self._fit_without(found.node, [*evicted, *leaving], with_host=False)
        if assignment is None:
            return None
        return Preemption(found.node, assignment, tuple(evicted), tuple(leaving))

    def _charges(self, name: str) -> Sequence[Charge]:
        node = self._snapshot.get_node(name)
        return node.charges if node else ()

    def _cheapest(
        self, name: str, lesser: list[Charge], leaving: list[Charge], *, with_host: bool
    ) -> Preemption | None:
        if self._fit_without(name, [*leaving, *lesser], with_host=with_host) is None:
            return None
        cards = sorted({uuid for charge in lesser for uuid in charge.loads})
        by_card = [[charge for charge in lesser if uuid in charge.loads] for uuid in cards]
        # One card's pods are few, and mostly enough. Only then are all of the node's tried.
        for groups in (by_card, [lesser]):
            orders = (order for group in groups for order in self._orders(group))
            found = (self._spare(name, order, leaving, with_host=with_host) for order in orders)
            if allowed := [each for each in found if each and self._within_budgets(each.evicted)]:
                return min(allowed, key=lambda preemption: preemption.cost)
        return None

    def _orders(self, group: list[Charge]) -> Iterator[list[Charge]]:
        """The orders in which to try sparing these pods."""
        for sign in (1, -1) if len(set(map(_size, group))) > 1 else (1,):
            yield sorted(group, key=lambda c: (-c.priority, sign * _size(c), c.uid))
        if any(map(self._budgets_of, group)):
            yield sorted(group, key=lambda c: (not self._budgets_of(c), -c.priority, c.uid))

    def _spare(
        self, name: str, lesser: list[Charge], free: list[Charge], *, with_host: bool
    ) -> Preemption | None:
        """Take them all away, then put back each one that is not in the way."""
        gone = [*lesser, *free]
        if (assignment := self._fit_without(name, gone, with_host=with_host)) is None:
            return None
        for charge in list(gone):
            rest = [other for other in gone if other is not charge]
            if (still := self._fit_without(name, rest, with_host=with_host)) is not None:
                gone, assignment = rest, still
        evicted = tuple(charge for charge in gone if charge not in free)
        return Preemption(name, assignment, evicted, tuple(c for c in gone if c in free))

    def _fit_without(
        self, name: str, gone: Sequence[Charge], *, with_host: bool
    ) -> Assignment | None:
        snapshot, request = self._snapshot, self._preemptor.request
        if request is None or (node := snapshot.get_node(name)) is None:
            return None
        snapshot.fork()
        try:
            snapshot.set_node(node.without(gone))
            state = snapshot.node(name)
        finally:
            snapshot.revert()
        # The scheduler found the CPU and memory free, but knows nothing of other pods' claims.
        if (
            with_host
            and state.host_total != Host()
            and self._preemptor.host.exceeds(state.host_free)
        ):
            return None
        result = fit(state, request, gap)
        return result if isinstance(result, Assignment) else None

    def _is_leaving(self, charge: Charge) -> bool:
        if charge.stage is Stage.CLAIMED:
            return charge.priority < self._preemptor.priority
        pod = self._movable(charge)
        return charge.stage is Stage.BOOKED and pod is not None and pod.terminating

    def _is_evictable(self, charge: Charge) -> bool:
        lesser = charge.stage is Stage.BOOKED and charge.priority < self._preemptor.priority
        pod = self._movable(charge)
        return lesser and pod is not None and not pod.static and self._within_budgets([charge])

    def _movable(self, charge: Charge) -> GpuPod | None:
        return None if charge.uid in self._immovable else self._pods.get(charge.uid)

    def _within_budgets(self, victims: Sequence[Charge]) -> bool:
        covering = [self._budgets_of(charge) for charge in victims]
        spent = Counter(number for numbers in covering for number in numbers)
        # The Eviction API refuses a pod that has two budgets.
        single = all(len(numbers) <= 1 for numbers in covering)
        return single and all(n <= self._budgets[number].allowed for number, n in spent.items())

    def _budgets_of(self, charge: Charge) -> list[int]:
        if charge.uid not in self._covering:
            pod = self._pods[charge.uid]
            self._covering[charge.uid] = [n for n, b in enumerate(self._budgets) if b.covers(pod)]
        return self._covering[charge.uid]

    def _promise(self, name: str) -> tuple[bool, int, str]:
        """Nodes with pods that are leaving come first, then those with the least important."""
        charges = self._charges(name)
        lowest = min((charge.priority for charge in charges), default=0)
        return not any(map(self._is_leaving, charges)), lowest, name


def _size(charge: Charge) -> int:
    return sum(load.memory_mib for load in charge.loads.values()) or charge.whole_cards
