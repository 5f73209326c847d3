"""Which nodes a pod's bound volumes can be used on."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec import field

from pipeline.events import encode
from pipeline.kube.objects import KubeStruct, Named, Pod
from pipeline.kube.selectors import NodeTerms, Requirement

_NEWER = {
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
_NO_RULES = ((), ())
_ZONE_LABELS = (*_NEWER, *_NEWER.values())


class _ClaimSpec(KubeStruct):
    volume_name: str = ""


class VolumeClaim(Named):
    spec: _ClaimSpec = field(default_factory=_ClaimSpec)


class _Affinity(KubeStruct):
    required: NodeTerms | None = None


class _VolumeSpec(KubeStruct):
    node_affinity: _Affinity | None = None


class Volume(Named):
    spec: _VolumeSpec = field(default_factory=_VolumeSpec)


class Volumes:
    """A claim that is missing or not bound yet limits nothing here. kube-scheduler judges it."""

    def __init__(self) -> None:
        self._claims: dict[str, tuple[str, bool]] = {}
        """By the claim's `namespace/name`: its volume's name, and whether that is ephemeral."""
        self._rules: dict[str, tuple[tuple[bytes, ...], ...]] = {}
        """By volume: all of its rules, and those that hold if it is ephemeral."""
        self.edition = 0

    def rules(self, namespace: str, claims: Iterable[str]) -> tuple[bytes, ...]:
        """`NodeRules` as text, all of which a node has to satisfy."""
        bound = filter(None, (self._claims.get(f"{namespace}/{claim}") for claim in claims))
        found = (self._rules.get(name, _NO_RULES)[ephemeral] for name, ephemeral in bound)
        return tuple(sorted(set(chain.from_iterable(found))))

    def lacks(self, pod: Pod) -> bool:
        """Whether some claim of the pod is missing or not bound."""
        return any(f"{pod.metadata.namespace}/{c}" not in self._claims for c in pod.volume_claims)

    def claim_seen(self, key: str, claim: VolumeClaim | None) -> None:
        old = self._claims.pop(key, None)
        if claim and claim.spec.volume_name:
            ephemeral = any(owner.kind == "Pod" for owner in claim.metadata.owner_references or ())
            self._claims[key] = claim.spec.volume_name, ephemeral
        self.edition += self._claims.get(key) != old

    def volume_seen(self, name: str, volume: Volume | None) -> None:
        old = self._rules.pop(name, None)
        # kube-scheduler does not read the zone labels of an ephemeral volume.
        if volume and (rules := (*(affinity := _by_affinity(volume)), *_by_zone_labels(volume))):
            self._rules[name] = rules, affinity
        self.edition += self._rules.get(name) != old


def _by_affinity(volume: Volume) -> tuple[bytes, ...]:
    """kube-scheduler passes over a volume's matchFields, so a term with only those allows all."""
    required = volume.spec.node_affinity and volume.spec.node_affinity.required
    terms = required.node_selector_terms if required else ()
    if not terms or any(term.match_fields and not term.match_expressions for term in terms):
        return ()
    return (_as_node_rules([term.match_expressions for term in terms]),)


def _by_zone_labels(volume: Volume) -> Iterator[bytes]:
    """Older volumes name their zones in a label. A node with no such label is not limited."""
    labels = volume.metadata.labels or {}
    unzoned = [Requirement(key, "DoesNotExist") for key in _ZONE_LABELS]
    for key in filter(labels.get, _ZONE_LABELS):
        zones = tuple(labels[key].split("__"))
        newer = [Requirement(key, "DoesNotExist"), Requirement(_NEWER.get(key, key), "In", zones)]
        yield _as_node_rules([[Requirement(key, "In", zones)], newer, unzoned])


def _as_node_rules(terms: Sequence[Sequence[Requirement]]) -> bytes:
    selector = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": selector}
    return encode({"affinity": {"nodeAffinity": required}, "tolerations": [{"operator": "Exists"}]})
