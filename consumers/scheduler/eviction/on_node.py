"""The least sets of victims that make room for one pod on one node."""

from collections.abc import Callable, Iterator, Sequence

from consumers.placement.trial import Trial, Work
from consumers.scheduler.eviction.rules import Cost, size
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod

_MOST_SETS = 512
"""Where the usual orders find no victims that may go together, so many sets are tried."""

Picks = tuple[Charge, ...]
"""Pods that are in the way, without the gangs that they take along."""


class NodeSearch:
    def __init__(
        self,
        trial: Trial,
        pod: GpuPod,
        node: str,
        may_go: Callable[[Picks], bool],
        cost: Callable[[Picks], Cost],
    ) -> None:
        self._trial, self._pod, self._node = trial, pod, node
        self._may_go, self._cost = may_go, cost
        self._tried: dict[frozenset[str], bool] = {}

    def run(self, pool: Sequence[Charge], guarded: Callable[[Charge], bool]) -> Work[list[Picks]]:
        """The cheapest come first. `guarded` says which pods a disruption budget covers."""
        yield
        if self._fits(()):
            return [()]
        census, uids = self._trial.census, {charge.uid for charge in pool}
        in_the_way = census.in_the_way(self._pod, self._node)
        if in_the_way and uids.isdisjoint(in_the_way):  # As with a fellow member.
            return []
        costs = {charge.uid: self._cost((charge,)) for charge in pool if self._may_go((charge,))}
        pool = sorted((c for c in pool if c.uid in costs), key=lambda c: (costs[c.uid], c.uid))
        # More victims can only help, unless they are the neighbours that the pod needs.
        needs_some = bool(self._pod.constraints.affinity) and census.attracted(
            self._pod, self._node
        )
        if not pool or not (self._fits(pool) or needs_some):
            return []
        found: list[Picks] = []
        for groups in (self._by_card(pool), [pool]):
            for order in (o for group in groups for o in _orders(group, costs, guarded)):
                picks = yield from self._spare(order)
                if picks and picks not in found:
                    found.append(picks)
            if any(map(self._may_go, found)):
                break
        allowed = list(filter(self._may_go, found))
        if len(allowed) < len(found) or not found:
            needed = () if needs_some else (yield from self._needed(pool, found))
            allowed += yield from self._smallest_allowed(needed, pool)
        return sorted(allowed, key=self._cost)

    def _by_card(self, pool: Sequence[Charge]) -> Iterator[list[Charge]]:
        """One card's pods are few, and enough for a pod that lacks nothing but one card."""
        trial, pod = self._trial, self._pod
        assert pod.request is not None
        lacks_more = pod.host.shortfall(trial.node(self._node).spare)
        if pod.request.peak_count == 1 and not (lacks_more or trial.unwelcome(pod, self._node)):
            for uuid in sorted({uuid for charge in pool for uuid in charge.loads}):
                yield [charge for charge in pool if uuid in charge.loads]

    def _spare(self, order: Sequence[Charge]) -> Work[Picks | None]:
        """Take them all away, and then put back each one that is not in the way."""
        if not self._fits(gone := list(order)):
            return None
        for charge in order:
            yield
            if self._fits(rest := [other for other in gone if other is not charge]):
                gone = rest
        return tuple(sorted(gone, key=lambda charge: charge.uid))

    def _needed(self, pool: Sequence[Charge], found: Sequence[Picks]) -> Work[Picks]:
        """Those without which all the others would not make the room."""
        needed = []
        for charge in (each for each in pool if all(each in picks for picks in found)):
            yield
            if not self._fits([other for other in pool if other is not charge]):
                needed.append(charge)
        return tuple(needed)

    def _smallest_allowed(self, needed: Picks, pool: Sequence[Charge]) -> Work[list[Picks]]:
        """Grow each set that may go by one pod at a time, until it makes the room."""
        if needed and (self._fits(needed) or not self._may_go(needed)):
            return []  # Then the usual orders have found all that there is.
        pool = [charge for charge in pool if charge not in needed]
        found: list[Picks] = []
        sets: list[tuple[Picks, int]] = [(needed, 0)]
        for picks, start in sets:
            for at in range(start, len(pool)):
                grown = (*picks, pool[at])
                if len(sets) < _MOST_SETS and self._may_go(grown):
                    if not self._fits(grown):
                        sets.append((grown, at + 1))
                    elif not any(all(c in grown for c in less) for less in found):
                        found.append(grown)
                    yield
        return found

    def _fits(self, gone: Sequence[Charge]) -> bool:
        case = frozenset(charge.uid for charge in gone)
        if case not in self._tried:
            self._trial.remove(gone)
            self._tried[case] = next(self._trial.ways(self._pod, self._node), None) is not None
            self._trial.restore(gone)
        return self._tried[case]


def _orders(
    group: list[Charge], costs: dict[str, Cost], guarded: Callable[[Charge], bool]
) -> Iterator[list[Charge]]:
    """The orders in which to try sparing these pods, which come with the cheapest first."""
    dearest = group[::-1]
    yield dearest
    # Sparing the small ones first leaves a few large victims.
    yield sorted(dearest, key=lambda charge: (-costs[charge.uid][0], size(charge)))
    if any(charge.host != group[0].host for charge in group):
        yield sorted(dearest, key=lambda c: (-costs[c.uid][0], c.host.cpu_milli, c.host.memory_mib))
    if any(map(_starts, group)):  # The last half of a MIG card has a slice fewer to clear.
        yield sorted(dearest, key=_starts)
    if any(map(guarded, group)):
        yield sorted(dearest, key=lambda charge: not guarded(charge))


def _starts(charge: Charge) -> list[int]:
    return [slot.start for load in charge.loads.values() for slot in load.instances]
