"""Whether a pod may run beside the others: host ports, pod affinity and topology spread.

The rules are those of kube-scheduler's NodePorts, InterPodAffinity and PodTopologySpread.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from consumers.state.residents import Query, Resident, Residents, Tally
from pipeline.kube.constraints import UNCONSTRAINED, Port, Spread, Term
from pipeline.kube.selectors import rules_of


class _UsingPorts(Struct, frozen=True):
    ports: tuple[Port, ...]

    def candidates(self, residents: Residents) -> Iterable[str]:
        return residents.with_ports

    def domain(self, residents: Residents, pod: Resident) -> str | None:
        clash = any(one.clashes(other) for other in pod.constraints.ports for one in self.ports)
        return pod.node if clash else None


class _Selected(Struct, frozen=True):
    """The pods that all of these terms select."""

    topology_key: str
    terms: tuple[Term, ...]

    def candidates(self, residents: Residents) -> Iterable[str]:
        return residents.covered_by(self.terms[0])

    def domain(self, residents: Residents, pod: Resident) -> str | None:
        selected = all(residents.selects(term, pod) for term in self.terms)
        return residents.labels_of(pod.node).get(self.topology_key) if selected else None


class _Repelling(Struct, frozen=True):
    """The pods that have this anti-affinity term."""

    term: Term

    def candidates(self, residents: Residents) -> Iterable[str]:
        return residents.having(self.term)

    def domain(self, residents: Residents, pod: Resident) -> str | None:
        has_it = self.term in pod.constraints.anti_affinity
        return residents.labels_of(pod.node).get(self.term.topology_key) if has_it else None


class _Spreading(Struct, frozen=True):
    """The pods that one spread constraint counts, on the nodes that it counts."""

    spread: Spread
    keys: tuple[str, ...]
    """A node counts only if it has the labels of all of the pod's constraints."""
    rules: bytes

    def candidates(self, residents: Residents) -> Iterable[str]:
        return residents.covered_by(self.spread.term)

    def domain(self, residents: Residents, pod: Resident) -> str | None:
        term = self.spread.term
        counts = term.selector and not pod.terminating and residents.selects(term, pod)
        return self.domain_of(residents, pod.node) if counts else None

    def domain_of(self, residents: Residents, node: str) -> str | None:
        kube, spread, rules = residents.nodes.get(node), self.spread, rules_of(self.rules)
        labels = residents.labels_of(node)
        if kube is None or kube.traits is None or not all(key in labels for key in self.keys):
            return None
        if spread.honours_affinity and not rules.selects(kube.traits):
            return None
        if spread.honours_taints and not rules.tolerates(kube.traits):
            return None
        return labels[spread.term.topology_key]


class _Bound(Struct, frozen=True):
    """Those pods of another query that kube-scheduler knows of."""

    query: Query

    def candidates(self, residents: Residents) -> Iterable[str]:
        return self.query.candidates(residents)

    def domain(self, residents: Residents, pod: Resident) -> str | None:
        return self.query.domain(residents, pod) if pod.bound else None


class Census:
    """The cluster's pods, with the changes of a what-if on top.

    A pod that only has a promise of room can close a node to another, but never opens one.
    """

    def __init__(self, residents: Residents) -> None:
        self.residents = residents
        self._changed: dict[str, Resident | None] = {}
        self._tallies: dict[Query, Tally] = {}
        self._domains: dict[_Spreading, int] = {}
        self._fewest: dict[Query, int] = {}
        self._repelled_by: dict[str, list[Term]] = {}
        self._added_terms: set[Term] = set()

    def put(self, uid: str, pod: Resident | None) -> None:
        """Have the pod on its node, or with None have it gone."""
        old = self._changed[uid] if uid in self._changed else self.residents.all.get(uid)
        self._changed[uid] = pod
        self._fewest.clear()
        if pod and (
            new := {t for t in pod.constraints.anti_affinity if t not in self._added_terms}
        ):
            self._added_terms |= new
            self._repelled_by.clear()
        for query, tally in self._tallies.items():
            self.residents.recount(tally, query, uid, old, pod)

    def restore(self, uid: str) -> None:
        self.put(uid, self.residents.all.get(uid))

    def matters(self, pod: GpuPod) -> bool:
        """Whether other pods have any say in where this one may run."""
        return pod.constraints is not UNCONSTRAINED or bool(self._repelling(pod))

    def refusal(self, pod: GpuPod, node: str) -> Refusal | None:
        conflicts = self.conflicts(pod, node) if self.matters(pod) else ()
        return next((refusal for refusal, _ in conflicts), None)

    def in_the_way(self, pod: GpuPod, node: str) -> list[str]:
        """The UIDs of the pods, on any node, of which some or all would have to go."""
        conflicts = self.conflicts(pod, node) if self.matters(pod) else ()
        return sorted({uid for _, uids in conflicts for uid in uids})

    def attracted(self, pod: GpuPod, node: str) -> bool:
        """Whether the node satisfies its required pod affinity."""
        terms, labels = pod.constraints.affinity, self.residents.labels_of(node)
        if not all(term.topology_key in labels for term in terms):
            return False
        queries = [_Selected(term.topology_key, terms) for term in terms]
        if all(labels[each.topology_key] in self._tally(_Bound(each)) for each in queries):
            return True
        # The first of some pods that want each other's company may start anywhere.
        return not any(map(self._tally, queries)) and self.attracts(pod, pod.resident)

    def attracts(self, pod: GpuPod, other: Resident) -> bool:
        """Whether `other` is a neighbour that the pod's affinity asks for."""
        terms = pod.constraints.affinity
        return bool(terms) and all(self.residents.selects(term, other) for term in terms)

    def clashes(self, pod: GpuPod, node: str, held: Mapping[str, Sequence[Charge]]) -> bool:
        """Whether it could not share the node with the pods for which room is held there."""
        others = (self.residents.all.get(charge.uid) for charge in held.get(node, ()))
        present = [replace(other, node=node) for other in others if other and _minds(pod, other)]
        return bool(present and self.closed_by(present, pod.resident, [node]))

    def closed_by(
        self, others: Iterable[Resident], pod: Resident, nodes: Sequence[str]
    ) -> set[str]:
        """The nodes from which these pods keep it, by a port or by anti-affinity either way."""
        closed, domains, labels_of = set(), set(), self.residents.labels_of
        for other in others:
            if any(a.clashes(b) for a in pod.constraints.ports for b in other.constraints.ports):
                closed.add(other.node)
            labels = labels_of(other.node)
            domains |= {
                (term.topology_key, labels[term.topology_key])
                for owner, target in ((pod, other), (other, pod))
                for term in owner.constraints.anti_affinity
                if term.topology_key in labels and self.residents.selects(term, target)
            }
        return closed.union(n for n in nodes if domains and domains & labels_of(n).items())

    def signature(self, pod: GpuPod) -> tuple[object, ...]:
        """Equal for pods whose labels make no difference to where they may run."""
        own = pod.constraints
        terms = (*own.affinity, *own.anti_affinity, *(each.term for each in own.spread))
        selected = (self.residents.selects(term, pod.resident) for term in terms)
        return own, frozenset(self._repelling(pod)), *selected

    def conflicts(self, pod: GpuPod, node: str) -> Iterator[tuple[Refusal, Collection[str]]]:
        """Each rule that the pod would break there, with the UIDs of the pods that make it so."""
        own, labels = pod.constraints, self.residents.labels_of(node)
        if own.ports and (uids := self._tally(_UsingPorts(own.ports)).get(node)):
            yield Refusal.PORT, uids
        keys = tuple(each.term.topology_key for each in own.spread)
        for spread in own.spread:
            query = _Spreading(spread, keys, pod.rules)
            domain = labels.get(spread.term.topology_key)
            own_count = spread.term.selects(pod.resident.labels)
            for counted in (query, _Bound(query)):
                there = self._tally(counted).get(domain, ()) if domain is not None else ()
                skew = len(there) + own_count - self._least(query, counted)
                if domain is None or skew > spread.max_skew:
                    yield Refusal.SPREAD, there
                    break
        avoided: list[tuple[Term, Query]] = [(t, _Repelling(t)) for t in self._repelling(pod)]
        avoided += ((term, _Selected(term.topology_key, (term,))) for term in own.anti_affinity)
        for term, against in avoided:
            domain = labels.get(term.topology_key)
            if domain is not None and (uids := self._tally(against).get(domain)):
                yield Refusal.ANTI_AFFINITY, uids
        if not self.attracted(pod, node):
            yield Refusal.AFFINITY, ()

    def _least(self, query: _Spreading, counted: Query) -> int:
        """How many pods the emptiest domain has."""
        if query not in self._domains:
            domains = {query.domain_of(self.residents, node) for node in self.residents.nodes}
            self._domains[query] = len(domains - {None})
        if counted not in self._fewest:
            tally, domains_there = self._tally(counted), self._domains[query]
            all_used = len(tally) >= domains_there >= query.spread.min_domains
            self._fewest[counted] = min(map(len, tally.values()), default=0) if all_used else 0
        return self._fewest[counted]

    def _repelling(self, pod: GpuPod) -> list[Term]:
        if not (self.residents.any_repel or self._added_terms):
            return []
        if (terms := self._repelled_by.get(pod.uid)) is None:
            own, residents = pod.resident, self.residents
            added = (term for term in self._added_terms if residents.selects(term, own))
            terms = self._repelled_by[pod.uid] = list({*residents.repelling(own), *added})
        return terms

    def _tally(self, query: Query) -> Tally:
        if (tally := self._tallies.get(query)) is None:
            residents = self.residents
            tally = {domain: set(uids) for domain, uids in residents.tally(query).items()}
            for uid, pod in self._changed.items():
                residents.recount(tally, query, uid, residents.all.get(uid), pod)
            self._tallies[query] = tally
        return tally


def _minds(pod: GpuPod, other: Resident) -> bool:
    return not pod.constraints is other.constraints is UNCONSTRAINED
