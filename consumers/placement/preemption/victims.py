"""The cheapest pods to evict, so that another fits. It works on a snapshot and evicts nothing."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from consumers.placement.evaluation import fit_pod
from consumers.placement.fit import fit
from consumers.placement.fit.card import gap
from consumers.placement.quota import Fit
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import NodeState
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from pipeline.assignment import Assignment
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
    name: str = ""

    def covers(self, pod: GpuPod) -> bool:
        return pod.namespace == self.namespace and self.selector.matches(pod.labels or {})


def over_budget(pods: Iterable[GpuPod], budgets: Sequence[Budget]) -> bool:
    return _overspent(
        ([n for n, b in enumerate(budgets) if b.covers(pod)] for pod in pods), budgets
    )


def _overspent(covering: Iterable[list[int]], budgets: Sequence[Budget]) -> bool:
    """`covering` has the positions of each victim's budgets."""
    spent: Counter[int] = Counter()
    for numbers in covering:
        if len(numbers) > 1:  # The Eviction API refuses a pod that has two budgets.
            return True
        spent.update(numbers)
    return any(count > budgets[number].allowed for number, count in spent.items())


class VictimRule(Protocol):
    def allows(self, victims: Sequence[Charge]) -> bool:
        """Whether all of these may be evicted together. It may be called from a thread."""


@runtime_checkable
class Ranking(Protocol):
    """A rule that wants the fewest victims, and then has its own order among them."""

    def worth(self, charge: Charge) -> tuple[float, ...]:
        """The lowest goes first."""


Within = Callable[[NodeState, Fit], Assignment | Refusal]
"""Fits a pod within its quota."""


class ByPriority(NamedTuple):
    priority: int

    def allows(self, victims: Sequence[Charge]) -> bool:
        return all(charge.priority < self.priority for charge in victims)


class Fellowship(NamedTuple):
    """A running gang. It goes as a whole if it loses more than its surplus."""

    name: str
    members: tuple[Charge, ...]
    surplus: int


class Preemption(NamedTuple):
    node: str
    assignment: Assignment
    evicted: tuple[Charge, ...]
    """Running pods that would have to be evicted, with the rest of their gangs on other nodes."""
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
        *,
        rule: VictimRule | None = None,
        gangs: Mapping[str, Fellowship] | None = None,
        already: Sequence[Charge] = (),
        within: Within | None = None,
        heads: Mapping[str, Sequence[Charge]] | None = None,
    ) -> None:
        """`immovable` has the UIDs of pods that could not be evicted, or would not stop.

        `gangs` is by the UID of each member, and `already` has the victims of earlier members of
        the preemptor's own gang. `heads` has each gang's members without GPUs, by its name.
        """
        self._immovable = immovable
        self._snapshot = snapshot
        self._preemptor = preemptor
        self._pods = pods
        self._budgets = budgets
        self._rule = rule or ByPriority(preemptor.priority)
        self._gangs = gangs or {}
        self._heads = heads or {}
        self._already = already
        self._within = within
        self._worth = rule.worth if isinstance(rule, Ranking) else None
        self._covering: dict[str, list[int]] = {}
        self._tried: dict[object, Assignment | None] = {}
        """On the node at hand. The orders of sparing ask about the same victims many times."""
        self._tried_on: object = None

    def best(self, names: Iterable[str], roomy: Container[str] = ()) -> Preemption | None:
        """`roomy` nodes may need no victim at all."""
        names = sorted(names, key=self._promise)
        if free := self.for_free(n for n in names if n in roomy or not self._promise(n)[0]):
            return free
        found: list[Preemption] = []
        for name in names:
            if preemption := self.on(name):
                found.append(preemption)
                if len(found) == ENOUGH_NODES or not preemption.evicted:
                    break
        return min(found, key=self._cost, default=None)

    def victims(self, chosen: Sequence[Charge]) -> tuple[Charge, ...] | None:
        """These pods with the gangs that they take along, if all of them may go."""
        whole = self._whole(chosen)
        return whole if self._may_go(whole) else None

    def _cost(self, found: Preemption) -> tuple[object, ...]:
        if self._worth is None:
            return found.cost
        return len(found.evicted), max(map(self._worth, found.evicted), default=()), found.cost

    def for_free(self, names: Iterable[str]) -> Preemption | None:
        """The first of these nodes on which nobody has to be evicted."""
        for name in names:
            leaving = [charge for charge in self._charges(name) if self._is_leaving(charge)]
            if found := self._spare(name, [], leaving, with_host=True):
                return found
        return None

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
            lesser = [charge for charge in lesser if charge.uid not in self._gangs]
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
        fellows = (charge for charge in found.evicted if charge.node != found.node)
        leaving += (charge for charge in found.leaving if charge.node != found.node)
        return Preemption(found.node, assignment, (*evicted, *fellows), tuple(leaving))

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
            whole = (each._replace(evicted=self._whole(each.evicted)) for each in found if each)
            if allowed := [each for each in whole if self._may_go(each.evicted)]:
                return min(allowed, key=self._cost)
        return None

    def _orders(self, group: list[Charge]) -> Iterator[list[Charge]]:
        """The orders in which to try sparing these pods."""
        if worth := self._worth:
            yield sorted(group, key=worth, reverse=True)
            if len(set(map(_size, group))) > 1:
                yield sorted(group, key=lambda c: (-_size(c), worth(c)), reverse=True)
        for sign in (1, -1) if len(set(map(_size, group))) > 1 else (1,):
            yield sorted(group, key=lambda c: (-c.priority, sign * _size(c), c.uid))
        if any(map(_starts, group)):  # The last half of a MIG card has a slice fewer to clear.
            yield sorted(group, key=_starts)
        if any(map(self._budgets_of, group)):
            yield sorted(group, key=lambda c: (not self._budgets_of(c), -c.priority, c.uid))
        if any(charge.uid in self._gangs for charge in group):
            yield sorted(group, key=lambda c: (-len(self._whole([c])), -c.priority, c.uid))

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
        node = self._snapshot.get_node(name)
        if node is not self._tried_on:
            self._tried_on, self._tried = node, {}
        case = with_host, frozenset((charge.uid, charge.stage) for charge in gone)
        if case not in self._tried:
            self._tried[case] = self._fit_anew(name, gone, with_host=with_host)
        return self._tried[case]

    def _fit_anew(self, name: str, gone: Sequence[Charge], *, with_host: bool) -> Assignment | None:
        snapshot, request = self._snapshot, self._preemptor.request
        if request is None or (node := snapshot.get_node(name)) is None:
            return None
        snapshot.fork()
        try:
            snapshot.set_node(node.without(gone))
            state = snapshot.node(name)
        finally:
            snapshot.revert()

        def on(state: NodeState) -> Assignment | Refusal:
            # The scheduler may have found the CPU and memory free, but knows nothing of claims.
            return fit_pod(state, self._preemptor) if with_host else fit(state, request, gap)

        result = self._within(state, on) if self._within else on(state)
        return result if isinstance(result, Assignment) else None

    def _is_leaving(self, charge: Charge) -> bool:
        if charge.stage is Stage.CLAIMED:
            return charge.priority < self._preemptor.priority and charge.uid not in self._immovable
        pod = self._movable(charge)
        return charge.stage is Stage.BOOKED and pod is not None and pod.terminating

    def _is_evictable(self, charge: Charge) -> bool:
        return charge.stage is Stage.BOOKED and self._may_go(self._whole([charge]))

    def _movable(self, charge: Charge) -> GpuPod | None:
        return None if charge.uid in self._immovable else self._pods.get(charge.uid)

    def _whole(self, victims: Sequence[Charge]) -> tuple[Charge, ...]:
        """With the rest of each gang that they would take below its size."""
        gone = {charge.uid: charge for charge in (*self._already, *victims)}
        lost = Counter(self._gangs[uid].name for uid in gone if uid in self._gangs)
        for charge in victims:
            if (gang := self._gangs.get(charge.uid)) and lost.pop(gang.name, 0) > gang.surplus:
                gone |= {fellow.uid: fellow for fellow in gang.members if fellow.uid not in gone}
        return tuple(gone.values())[len(self._already) :]

    def _may_go(self, victims: Sequence[Charge]) -> bool:
        if self._heads:
            victims = [*victims, *self._heads_lost([*self._already, *victims])]
        everyone = [*self._already, *victims]
        return (
            all((pod := self._movable(charge)) and not pod.static for charge in victims)
            and self._rule.allows(everyone)
            and not _overspent(map(self._budgets_of, everyone), self._budgets)
        )

    def _heads_lost(self, victims: Sequence[Charge]) -> list[Charge]:
        gangs = [self._gangs[charge.uid] for charge in victims if charge.uid in self._gangs]
        lost = Counter(gang.name for gang in gangs)
        broken = {gang.name for gang in gangs if lost[gang.name] > gang.surplus}
        return [head for name in broken for head in self._heads.get(name, ())]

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


def _starts(charge: Charge) -> list[int]:
    return [slot.start for load in charge.loads.values() for slot in load.instances]


def _size(charge: Charge) -> int:
    return sum(load.memory_mib for load in charge.loads.values()) or charge.whole_cards
