"""The oracle's own reading of a pod's manifest. It knows the fields that cases use."""

import json
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from benchmarks.judge.case import (
    GANG_NAME,
    GANG_SIZE,
    GPU,
    GPU_CORES,
    GPU_MEMORY,
    GPU_TYPE,
    MIG_PREFIX,
    PERSON,
    PREEMPTIBILITY,
    QUEUE,
    Json,
    key_of,
)
from benchmarks.judge.manifests import REQUIRED

_UNITS: dict[str, Fraction | int] = {"m": Fraction(1, 1000), "": 1, "Mi": 2**20, "Gi": 2**30}


class Ask(NamedTuple):
    cards: int
    mib: int
    cores: int
    profile: str
    model: str

    @property
    def whole(self) -> bool:
        return not self.mib and not self.profile


class Term(NamedTuple):
    namespace: str
    labels: dict[str, str]
    topology: str = ""
    max_skew: int = 0

    def matches(self, pod: "Pod") -> bool:
        return pod.namespace == self.namespace and self.labels.items() <= pod.labels.items()


@dataclass(frozen=True, eq=False)
class Pod:
    key: str
    namespace: str
    labels: dict[str, str]
    priority: int
    preempts: bool
    ask: Ask
    requests: dict[str, int]
    ports: frozenset[int]
    selector: dict[str, str]
    tolerated: frozenset[str]
    claims: tuple[str, ...]
    near: tuple[Term, ...]
    apart: tuple[Term, ...]
    spread: tuple[Term, ...]
    gang: str
    gang_size: int
    owner: str
    permanent: bool
    """It is a static pod or a DaemonSet's, so it neither ends nor may be evicted."""
    person: str
    """With its namespace."""
    queue: str
    marked: bool
    """It asks not to be evicted."""
    gated: bool
    grace: int
    phase: str
    ready: bool
    shape: str
    """The same for pods that differ only in their names."""


def amount(text: str) -> int:
    """Parts of a core are rounded up. Only a remedy asks for them."""
    match = re.fullmatch(r"(\d+)(m|Mi|Gi|)", text)
    if not match:
        raise ValueError(f"the oracle cannot read the quantity {text!r}; write 4 or 4Gi")
    return math.ceil(int(match[1]) * _UNITS[match[2]])


def read_pod(manifest: Json) -> Pod:
    metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
    namespace, labels = metadata["namespace"], metadata["labels"]
    (container,) = spec["containers"]
    asked = container["resources"]["limits"] | container["resources"]["requests"]
    amounts = {name: amount(text) for name, text in asked.items()}
    instance = next((name for name in amounts if name.startswith(MIG_PREFIX)), "")
    ask = Ask(
        amounts.pop(instance or GPU, 0),
        amounts.pop(GPU_MEMORY, 0),
        amounts.pop(GPU_CORES, 0),
        instance.removeprefix(MIG_PREFIX),
        metadata["annotations"].get(GPU_TYPE, ""),
    )
    (owner,) = metadata.get("ownerReferences", [{}])
    affinity = spec.get("affinity", {})

    def terms(written: list[Json]) -> tuple[Term, ...]:
        return tuple(
            Term(
                namespace, t["labelSelector"]["matchLabels"], t["topologyKey"], t.get("maxSkew", 0)
            )
            for t in written
        )

    return Pod(
        key=key_of(manifest),
        namespace=namespace,
        labels=labels,
        priority=spec["priority"],
        preempts=spec["preemptionPolicy"] != "Never",
        ask=ask,
        requests=amounts | {"pods": 1},
        ports=frozenset(port["hostPort"] for port in container.get("ports", ())),
        selector=spec["nodeSelector"],
        tolerated=frozenset(each["key"] for each in spec.get("tolerations", ())),
        claims=tuple(v["persistentVolumeClaim"]["claimName"] for v in spec.get("volumes", ())),
        near=terms(affinity.get("podAffinity", {}).get(REQUIRED, [])),
        apart=terms(affinity.get("podAntiAffinity", {}).get(REQUIRED, [])),
        spread=terms(spec.get("topologySpreadConstraints", [])),
        gang=f"{namespace}/{labels[GANG_NAME]}" if GANG_NAME in labels else "",
        gang_size=int(labels.get(GANG_SIZE, 0)),
        owner=owner.get("uid", ""),
        permanent=owner.get("kind") in ("DaemonSet", "Node"),
        person=f"{namespace}/{metadata['annotations'].get(PERSON, '')}",
        queue=labels.get(QUEUE, ""),
        marked=labels[PREEMPTIBILITY] == "non-preemptible"
        if PREEMPTIBILITY in labels
        else QUEUE in labels and spec["priority"] >= 100,
        gated=bool(spec.get("schedulingGates")),
        grace=spec["terminationGracePeriodSeconds"],
        phase=status.get("phase", ""),
        ready=all(each["status"] == "True" for each in status.get("conditions", ())),
        shape=json.dumps([namespace, labels, ask, spec, status], sort_keys=True),
    )
