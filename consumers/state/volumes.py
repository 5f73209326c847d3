"""Which nodes a pod's bound volumes can be used on."""

from collections.abc import Iterable

from msgspec import field

from pipeline.events import encode
from pipeline.kube.objects import KubeStruct, Metadata

_ZONE_LABELS = (
    ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"),
    ("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"),
)


class _ClaimSpec(KubeStruct):
    volume_name: str = ""


class VolumeClaim(KubeStruct):
    metadata: Metadata
    spec: _ClaimSpec = field(default_factory=_ClaimSpec)


class _Affinity(KubeStruct):
    required: dict[str, object] | None = None


class _VolumeSpec(KubeStruct):
    node_affinity: _Affinity | None = None


class Volume(KubeStruct):
    metadata: Metadata
    spec: _VolumeSpec = field(default_factory=_VolumeSpec)


class Volumes:
    """A claim that is missing or not bound yet limits nothing here. kube-scheduler judges it."""

    def __init__(self) -> None:
        self._claims: dict[str, str] = {}
        """The volume's name, by the claim's `namespace/name`."""
        self._rules: dict[str, tuple[bytes, ...]] = {}
        self.edition = 0

    def rules(self, namespace: str, claims: Iterable[str]) -> tuple[bytes, ...]:
        """`NodeRules` as text, all of which a node has to satisfy."""
        volumes = (self._claims.get(f"{namespace}/{claim}", "") for claim in claims)
        return tuple(sorted({text for name in volumes for text in self._rules.get(name, ())}))

    def claim_seen(self, key: str, claim: VolumeClaim | None) -> None:
        volume = claim.spec.volume_name if claim else ""
        self.edition += self._claims.pop(key, "") != volume
        if volume:
            self._claims[key] = volume

    def volume_seen(self, name: str, volume: Volume | None) -> None:
        rules = tuple(map(_as_node_rules, _selectors(volume))) if volume else ()
        self.edition += self._rules.pop(name, ()) != rules
        if rules:
            self._rules[name] = rules


def _selectors(volume: Volume) -> Iterable[object]:
    if volume.spec.node_affinity and volume.spec.node_affinity.required:
        yield volume.spec.node_affinity.required
    # Older volumes name their zones in a label. A node with no such label at all is not limited.
    labels = volume.metadata.labels or {}
    unzoned = [{"key": key, "operator": "DoesNotExist"} for keys in _ZONE_LABELS for key in keys]
    for keys in _ZONE_LABELS:
        for zones in (labels[key].split("__") for key in keys if key in labels):
            terms = [[{"key": key, "operator": "In", "values": zones}] for key in keys]
            yield {"nodeSelectorTerms": [{"matchExpressions": t} for t in (*terms, unzoned)]}


def _as_node_rules(selector: object) -> bytes:
    required = {"requiredDuringSchedulingIgnoredDuringExecution": selector}
    return encode({"affinity": {"nodeAffinity": required}, "tolerations": [{"operator": "Exists"}]})
