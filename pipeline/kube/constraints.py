"""What a pod demands of its neighbours: free host ports, pod affinity and topology spread."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, field

from pipeline.events import MalformedError, decode, encode
from pipeline.kube.objects import KubeStruct, Pod
from pipeline.kube.selectors import LabelSelector, Requirement

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_ANY_ADDRESS = "0.0.0.0"
_NOBODY = (Requirement("", "Exists"),)

Selector = tuple[Requirement, ...]


class Term(Struct, frozen=True, cache_hash=True, gc=False):
    """A set of pods, and the node label whose values are the topology domains."""

    topology_key: str
    selector: Selector
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None = None

    def covers(self, namespace: str, labels: Mapping[str, str]) -> bool:
        """Whether it looks at the namespace of this name and these labels."""
        chosen = self.namespace_selector
        return namespace in self.namespaces or (chosen is not None and _holds(chosen, labels))

    def selects(self, labels: Mapping[str, str]) -> bool:
        return _holds(self.selector, labels)


class Spread(Struct, frozen=True, gc=False):
    term: Term
    max_skew: int
    min_domains: int
    honours_affinity: bool
    honours_taints: bool


class Port(NamedTuple):
    address: str
    protocol: str
    number: int

    def clashes(self, other: "Port") -> bool:
        addresses = {self.address, other.address}
        return self[1:] == other[1:] and (len(addresses) == 1 or _ANY_ADDRESS in addresses)


class Constraints(Struct, frozen=True, cache_hash=True, gc=False):
    """Only what is required. Preferences are left to kube-scheduler's scores."""

    ports: tuple[Port, ...] = ()
    affinity: tuple[Term, ...] = ()
    anti_affinity: tuple[Term, ...] = ()
    spread: tuple[Spread, ...] = ()

    @property
    def order_matters(self) -> bool:
        """A node that refuses the pod may take it once another pod has been placed."""
        return bool(self.affinity or self.spread)


UNCONSTRAINED = Constraints()


class _Rule(KubeStruct):
    """An affinity term or a spread constraint, as it is written."""

    topology_key: str = ""
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    max_skew: int = 1
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"

    def term(self, namespace: str, labels: Mapping[str, str]) -> Term:
        selector = self.label_selector.requirements if self.label_selector else _NOBODY
        # The API server merges these keys into the selector, but a file has not passed through it.
        merged = {each.key for each in selector}
        for keys, operator in ((self.match_label_keys, "In"), (self.mismatch_label_keys, "NotIn")):
            own = (key for key in keys if key in labels and key not in merged)
            selector += tuple(Requirement(key, operator, (labels[key],)) for key in own)
        if self.namespace_selector is None:
            return Term(self.topology_key, selector, self.namespaces or (namespace,))
        chosen = self.namespace_selector.requirements
        return Term(self.topology_key, selector, self.namespaces, chosen)

    def spread(self, namespace: str, labels: Mapping[str, str]) -> Spread:
        policies = (self.node_affinity_policy == "Honor", self.node_taints_policy == "Honor")
        return Spread(self.term(namespace, labels), self.max_skew, self.min_domains, *policies)


class _Rules(Struct, array_like=True):
    affinity: list[_Rule] = field(default_factory=list)
    anti_affinity: list[_Rule] = field(default_factory=list)
    spread: list[_Rule] = field(default_factory=list)


def read_constraints(pod: Pod) -> Constraints:
    kinds, ports = pod.spec.affinity or {}, tuple(_ports(pod))
    written = [
        *(
            (kinds.get(kind) or {}).get(_REQUIRED) or ()
            for kind in ("podAffinity", "podAntiAffinity")
        ),
        [
            rule
            for rule in pod.spec.topology_spread_constraints
            if rule.get("whenUnsatisfiable") == "DoNotSchedule"
        ],
    ]
    if not any(written):
        return _shared(Constraints(ports)) if ports else UNCONSTRAINED
    rules, own = _decoded(encode(written)), (pod.metadata.namespace, pod.metadata.labels or {})
    return _shared(
        Constraints(
            ports,
            tuple(rule.term(*own) for rule in rules.affinity),
            tuple(rule.term(*own) for rule in rules.anti_affinity),
            tuple(rule.spread(*own) for rule in rules.spread),
        )
    )


def _ports(pod: Pod) -> Iterator[Port]:
    sidecars = (each for each in pod.spec.init_containers if each.restart_policy == "Always")
    for container in (*sidecars, *pod.spec.containers):
        for port in container.ports:
            if number := port.host_port or (port.container_port if pod.spec.host_network else 0):
                yield Port(port.host_ip or _ANY_ADDRESS, port.protocol or "TCP", number)


def _holds(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(each.holds(labels) for each in selector)


@lru_cache(maxsize=1024)
def _decoded(text: bytes) -> _Rules:
    try:
        return decode(text, _Rules)
    except MalformedError:  # The API server lets none through, and the scheduler has the last word.
        return _Rules()


@lru_cache(maxsize=4096)
def _shared(constraints: Constraints) -> Constraints:
    """Replicas demand alike, so they can share one object."""
    return constraints
