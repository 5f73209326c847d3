"""Every live pod, with or without GPUs, as its node and its neighbours see it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from itertools import chain
from typing import Protocol, TypeVar

from msgspec import Struct

from consumers.state.facts import KubeNode
from pipeline.host import Host
from pipeline.kube.constraints import UNCONSTRAINED, Constraints, Term

_NOTHING = Host()
_NO_LABELS: Mapping[str, str] = {}
_QUERIES_KEPT, _KEPT_FOR_CHANGES = 256, 4096
"""Each tally costs a little at every change, so all are dropped now and then."""
_ANY_NAMESPACE = ""

K = TypeVar("K")


class Readiness(IntEnum):
    """It decides whether a pod's eviction counts against a disruption budget."""

    PENDING = 0
    UNREADY = 1
    READY = 2


class Resident(Struct, frozen=True, gc=False, kw_only=True):
    namespace: str
    name: str
    node: str
    """Empty while the pod is neither bound nor expected anywhere."""
    need: Host
    labels: Mapping[str, str] = _NO_LABELS
    constraints: Constraints = UNCONSTRAINED
    priority: int = 0
    bound: bool = False
    terminating: bool = False
    grace_s: int = 0
    readiness: Readiness = Readiness.PENDING
    pinned: bool = False
    """It is static or a DaemonSet's, so it would only come back to the same node."""
    known_since: float = 0.0
    owner_name: str = ""
    """Such as `Job/train`."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


Tally = dict[str, set[str]]
"""The UIDs of some pods, by their topology domain. No set is empty."""


class Query(Protocol):
    """A hashable question of which pods are in which domain."""

    def candidates(self, residents: "Residents") -> Iterable[str]:
        """The UIDs of at least all the pods that it counts."""

    def domain(self, residents: "Residents", pod: Resident) -> str | None:
        """Where this pod counts, if it does."""


class Residents:
    """A pod for which room is promised counts on that node, as one that is bound does."""

    def __init__(self, nodes: Mapping[str, KubeNode]) -> None:
        self.nodes = nodes
        self.namespaces: dict[str, Mapping[str, str]] = {}
        """Their labels."""
        self.all: dict[str, Resident] = {}
        self.priorities: Counter[int] = Counter()
        """Of the pods that have a node, and could leave it."""
        self.changes = 0
        """Rises whenever a pod comes to a node, leaves it, or looks different to its neighbours."""
        self.with_ports: set[str] = set()
        self._repelling: dict[str, dict[Term, set[str]]] = {}
        """The pods that have each anti-affinity term, by a namespace that the term may cover."""
        self._by_node: dict[str, dict[str, None]] = {}
        self._by_namespace: dict[str, set[str]] = {}
        self._used: dict[str, Host] = {}
        self._tallies: dict[Query, Tally] = {}

    def used(self, node: str) -> Host:
        return self._used.get(node, _NOTHING)

    def on(self, node: str) -> Collection[str]:
        return self._by_node.get(node, ())

    def labels_of(self, node: str) -> Mapping[str, str]:
        kube = self.nodes.get(node)
        return (kube and kube.traits and kube.traits.metadata.labels) or _NO_LABELS

    def selects(self, term: Term, pod: Resident) -> bool:
        return self._covers(term, pod.namespace) and term.selects(pod.labels)

    def covered_by(self, term: Term) -> Iterable[str]:
        """The UIDs of the pods in the namespaces that the term looks at."""
        spaces = self._by_namespace
        return chain.from_iterable(spaces[name] for name in spaces if self._covers(term, name))

    @property
    def any_repel(self) -> bool:
        return bool(self._repelling)

    def repelling(self, pod: Resident) -> list[Term]:
        """The anti-affinity terms, of any pod, that select this one."""
        terms = (self._repelling.get(name, ()) for name in (pod.namespace, _ANY_NAMESPACE))
        return [term for term in chain.from_iterable(terms) if self.selects(term, pod)]

    def having(self, term: Term) -> Collection[str]:
        """The UIDs of the pods that have this anti-affinity term."""
        return self._repelling.get(_scopes(term)[0], {}).get(term, ())

    def tally(self, query: Query) -> Tally:
        """It is kept up to date for a while. Callers must not change it."""
        if (tally := self._tallies.get(query)) is None:
            if len(self._tallies) == _QUERIES_KEPT:
                del self._tallies[next(iter(self._tallies))]
            tally = self._tallies[query] = {}
            for uid in query.candidates(self):
                self.recount(tally, query, uid, None, self.all[uid])
        return tally

    def recount(
        self, tally: Tally, query: Query, uid: str, old: Resident | None, new: Resident | None
    ) -> None:
        if old and old.node and (domain := query.domain(self, old)) in tally:
            assert domain is not None
            tally[domain].discard(uid)
            if not tally[domain]:
                del tally[domain]
        if new and new.node and (domain := query.domain(self, new)) is not None:
            tally.setdefault(domain, set()).add(uid)

    def relabelled(self) -> None:
        """A node or a namespace has other labels or taints, or has come or gone."""
        self._tallies.clear()
        self.changes += 1

    def put(self, uid: str, new: Resident | None) -> set[str]:
        """Move, add or remove a pod. Returns the nodes whose use changed."""
        old = self.all.pop(uid, None)
        if new:
            self.all[uid] = new
        if old and new and _appearance(old) == _appearance(new):
            return set()
        for pod, sign in ((old, -1), (new, 1)):
            if pod:
                self._index(uid, pod, sign)
        nodes = {pod.node for pod in (old, new) if pod and pod.node}
        if nodes:
            self.changes += 1
            if not self.changes % _KEPT_FOR_CHANGES:
                self._tallies.clear()
            for query, tally in self._tallies.items():
                self.recount(tally, query, uid, old, new)
        return set() if old and new and (old.node, old.need) == (new.node, new.need) else nodes

    def copy(self, nodes: Mapping[str, KubeNode]) -> "Residents":
        """On these nodes. It shares nothing that changes, so a thread may use it."""
        other = Residents(nodes)
        other.all, other.namespaces = dict(self.all), dict(self.namespaces)
        other.priorities, other.with_ports = self.priorities.copy(), set(self.with_ports)
        other._used = dict(self._used)
        other._by_node = {node: dict(uids) for node, uids in self._by_node.items()}
        other._by_namespace = {name: set(uids) for name, uids in self._by_namespace.items()}
        for scope, terms in self._repelling.items():
            other._repelling[scope] = {term: set(uids) for term, uids in terms.items()}
        return other

    def _covers(self, term: Term, namespace: str) -> bool:
        return term.covers(namespace, self.namespaces.get(namespace, _NO_LABELS))

    def _index(self, uid: str, pod: Resident, sign: int) -> None:
        """Add the pod to the indexes, or with a negative sign take it out."""
        _enter(self._by_namespace, pod.namespace, uid, sign)
        if pod.constraints.ports:
            (self.with_ports.add if sign > 0 else self.with_ports.discard)(uid)
        for term in pod.constraints.anti_affinity:
            for scope in _scopes(term):
                _enter(self._repelling.setdefault(scope, {}), term, uid, sign)
                if not self._repelling[scope]:
                    del self._repelling[scope]
        if not pod.node:
            return
        self.priorities[pod.priority] += sign * (not pod.pinned)
        if not self.priorities[pod.priority]:
            del self.priorities[pod.priority]
        if sign > 0:
            self._by_node.setdefault(pod.node, {})[uid] = None
            self._used[pod.node] = self.used(pod.node) + pod.need
        elif len(self._by_node[pod.node]) > 1:
            del self._by_node[pod.node][uid]
            self._used[pod.node] -= pod.need
        else:
            del self._by_node[pod.node], self._used[pod.node]


def _appearance(pod: Resident) -> tuple[object, ...]:
    """All that the indexes and tallies rest on."""
    seen = pod.labels, pod.constraints, pod.terminating, pod.bound
    return pod.node, pod.need, pod.priority, pod.pinned, *seen


def _scopes(term: Term) -> tuple[str, ...]:
    return term.namespaces if term.namespace_selector is None else (_ANY_NAMESPACE,)


def _enter(index: dict[K, set[str]], key: K, uid: str, sign: int) -> None:
    uids = index.setdefault(key, set())
    (uids.add if sign > 0 else uids.discard)(uid)
    if not uids:
        del index[key]
