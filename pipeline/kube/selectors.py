"""Label selectors, node affinity and taints, as Kubernetes evaluates them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from msgspec import Struct, field

from pipeline.events import MalformedError, decode, encode
from pipeline.kube.objects import KubeStruct, Metadata, Node, Pod, Taint


class Requirement(Struct, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("Gt", "Lt"):
            try:
                # Go reads no underscore in a number, and Python does.
                difference = int((value or "").replace("_", "!")) - int(self.values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if self.operator == "Gt" else difference < 0
        results = {
            "In": value in self.values,
            "NotIn": value not in self.values,
            "Exists": value is not None,
            "DoesNotExist": value is None,
        }
        return results.get(self.operator, False)


class LabelSelector(KubeStruct):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Requirement, ...] = ()

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        equal = (Requirement(key, "In", (value,)) for key, value in self.match_labels.items())
        return (*equal, *self.match_expressions)

    def matches(self, labels: Mapping[str, str]) -> bool:
        equal = self.match_labels.items() <= labels.items()
        return equal and all(each.holds(labels) for each in self.match_expressions)


class Toleration(Taint):
    operator: str = "Equal"

    def covers(self, taint: Taint) -> bool:
        same = self.key in ("", taint.key) and self.effect in ("", taint.effect)
        return same and (self.operator == "Exists" or self.value == taint.value)


class NodeTerm(KubeStruct):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def matches(self, node: Metadata) -> bool:
        checks = [each.holds(node.labels or {}) for each in self.match_expressions]
        checks += [each.holds({"metadata.name": node.name}) for each in self.match_fields]
        return bool(checks) and all(checks)


class NodeTerms(KubeStruct):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class _NodeAffinity(KubeStruct):
    required_during_scheduling_ignored_during_execution: NodeTerms | None = None


class _Affinity(KubeStruct):
    node_affinity: _NodeAffinity = field(default_factory=_NodeAffinity)


class NodeRules(KubeStruct):
    """The part of a pod's spec that says which nodes it accepts."""

    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: _Affinity = field(default_factory=_Affinity)
    tolerations: tuple[Toleration, ...] = ()

    def obstacle(self, node: Node) -> str | None:
        cordon = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
        if node.spec.unschedulable and not self._tolerates(cordon):
            return "node is unschedulable"
        if not self.tolerates(node):
            return "node has an untolerated taint"
        return None if self.selects(node) else "node does not match the pod's selector or affinity"

    def tolerates(self, node: Node) -> bool:
        return all(self._tolerates(t) for t in node.spec.taints if t.effect != "PreferNoSchedule")

    def selects(self, node: Node) -> bool:
        required = self.affinity.node_affinity.required_during_scheduling_ignored_during_execution
        return self.node_selector.items() <= (node.metadata.labels or {}).items() and (
            not required or any(t.matches(node.metadata) for t in required.node_selector_terms)
        )

    def with_terms(self, terms: Iterable[NodeTerm]) -> "NodeRules":
        """In place of its selector and its affinity."""
        affinity = _Affinity(_NodeAffinity(NodeTerms(tuple(terms))))
        return NodeRules(affinity=affinity, tolerations=self.tolerations)

    def _tolerates(self, taint: Taint) -> bool:
        return any(toleration.covers(taint) for toleration in self.tolerations)


def rules_text(pod: Pod) -> bytes:
    """A pod's `NodeRules` as a key, which replicas share. `rules_of` reads it."""
    spec = pod.spec
    affinity = (spec.affinity or {}).get("nodeAffinity")
    if not (spec.node_selector or affinity or spec.tolerations):
        return b"{}"
    rules = {"nodeSelector": spec.node_selector or {}, "tolerations": spec.tolerations}
    return _shared(encode(rules | {"affinity": {"nodeAffinity": affinity or {}}}))


@lru_cache(maxsize=1024)
def _shared(text: bytes) -> bytes:
    return text


@lru_cache(maxsize=1024)
def rules_of(text: bytes) -> NodeRules:
    try:
        return decode(text, NodeRules)
    except MalformedError:  # The API server lets none through, and the scheduler has the last word.
        return NodeRules()
