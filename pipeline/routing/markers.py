"""What a pod, its owners and its PodGroup ask of other batch schedulers, and gpubus does not do.

A key is judged by whose it is, so one that nobody here has heard of is warned of too.
docs/markers.md is the user's side of this file.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.gangs import HONOURED_KEYS, GroupKind
from pipeline.kube.objects import Metadata, Pod
from pipeline.manifests import HAMI_CARD_POLICY, HAMI_NODE_POLICY
from pipeline.pod_groups import HONOURED_FIELDS, PodGroupObject
from pipeline.request import container_spans
from pipeline.routing.settings import HAMI_ROUTING_LABEL
from pipeline.teams import (
    PREEMPTIBILITY_LABEL,
    QUEUE_LABEL,
    VOLCANO_MARK,
    read_keep,
    read_volcano_keep,
)

IGNORED_ANNOTATION = "gpubus.io/ignored-markers"
"""The warnings, one a line, for those who were not there when the pod was created."""
SLICE_PREFIX = "kueue.x-k8s.io/podset-slice-"
GANG_KEYS: dict[str, GroupKind | None] = {
    "scheduling.x-k8s.io/pod-group": "scheduling.x-k8s.io",
    "scheduling.k8s.io/group-name": "scheduling.volcano.sh",
    "scheduling.volcano.sh/group-name": "scheduling.volcano.sh",
    "pod-group.scheduling.sigs.k8s.io/name": None,
    "pod-group-name": "scheduling.run.ai",
    "pod-group.scheduling.sigs.k8s.io": None,
    "gang.scheduling.koordinator.sh/name": None,
    "yunikorn.apache.org/app-id": None,
    "applicationId": None,
}
"""Their values name pods that some scheduler starts together, and a PodGroup that gpubus reads."""

_KAI, _KUEUE, _HAMI, _YUNIKORN = "KAI", "Kueue", "HAMi", "YuniKorn"
_DOMAINS = {
    "volcano.sh": "Volcano",
    "kai.scheduler": _KAI,
    "run.ai": _KAI,
    "runai": _KAI,
    "kueue.x-k8s.io": _KUEUE,
    "yunikorn.apache.org": _YUNIKORN,
    "scheduling.x-k8s.io": "scheduler-plugins",
    "scheduling.sigs.k8s.io": "scheduler-plugins",
    "diktyo.x-k8s.io": "scheduler-plugins",
    "koordinator.sh": "Koordinator",
    "grove.io": "Grove",
    "hami.io": _HAMI,
    "scheduling.k8s.io": "Kubernetes",
}
"""Each with its subdomains."""
_DOMAIN = re.compile(rf"(?:[^/]*\.)?({'|'.join(map(re.escape, _DOMAINS))})(?:/|\Z)")
_PRIORITY = "priorityClassName"
_BARE_KEYS = {_PRIORITY: _KAI, "pod-group-name": _KAI}
_YUNIKORNS_APP = ("applicationId", "yunikorn.apache.org/app-id")

_HONOURED = HONOURED_KEYS | {HAMI_ROUTING_LABEL, HAMI_NODE_POLICY, HAMI_CARD_POLICY}
_ONLY_ON_PODS = re.compile(r".*(pod-group|group-name|podset-|scheduler-policy|/webhook)")
"""Of the honoured keys, those that neither their own scheduler nor gpubus reads on an owner."""
_BOOKKEEPING = re.compile(
    r"volcano\.sh/(job-(name|namespace|version|retry-count|type|allocated-hypernode)"
    r"|task-(index|spec)|template-uid|partition-id|createdBy\w+|cronjob-scheduled-timestamp)"
    r"|kai\.scheduler/([-a-z]+-timestamp|top-owner-metadata|skip-podgrouper)"
    r"|runai/shared-gpu-configmap"
    r"|yunikorn\.apache\.org/(app-id|user\.info)"
    r"|node\.koordinator\.sh/extended-resource-spec"
    r"|grove\.io/(podclique[-a-z]*|podgangset[-a-z]*|base-podgang|pod-template-hash)"
)
_BOOKKEEPING_FIELDS = frozenset(
    {"minResources", "markUnschedulable", "schedulingBackoff", "podGroupTemplateRef", "workloadRef"}
)
_ADMITTED = tuple(
    f"kueue.x-k8s.io/{name}" for name in ("managed", "podset", "workload", "pod-suspending-parent")
)
"""Kueue writes one of these on each pod or template that it looks after."""

_CURES = {
    "preempt[ai]ble|allow-preemption": f"the label {PREEMPTIBILITY_LABEL} takes its place",
    "priority": f"gpubus ranks pods by their own spec.{_PRIORITY}",
    "^(?!.*numa).*(topology|slice|segment|subgroup|partition)": (
        "to keep pods in one rack, annotate them kueue.x-k8s.io/podset-required-topology"
    ),
    r"gang\b|task-group|pod-group|workloadRef": (
        "to start pods together, label them pod-group.scheduling.sigs.k8s.io/name and "
        "pod-group.scheduling.sigs.k8s.io/min-available"
    ),
}
"""By what a key is about. The first that matches counts."""
_MOST_KEYS, _MOST_NAMED, _LONGEST = 256, 4, 100


class Markers(NamedTuple):
    """The labels and annotations of one object that belong to some scheduler."""

    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}

    @property
    def all(self) -> dict[str, str]:
        return {**self.labels, **self.annotations}


class _Asked(NamedTuple):
    key: str
    system: str


def system_of(key: str) -> str:
    """The scheduler that a key, a resource or an API group belongs to, or nothing."""
    match = _DOMAIN.match(key)
    return _DOMAINS[match[1]] if match else _BARE_KEYS.get(key, "")


def markers_of(metadata: Metadata) -> Markers:
    def owned(given: Mapping[str, str] | None) -> dict[str, str]:
        found = [(key, value[:253]) for key, value in (given or {}).items() if system_of(key)]
        return dict(found[:_MOST_KEYS])

    return Markers(owned(metadata.labels), owned(metadata.annotations))


def pod_warnings(pod: Pod, spec: Mapping[str, Any]) -> Iterator[str]:
    """`spec` is the pod's, as JSON. HAMi's annotations are judged with the request."""
    labels, notes = markers_of(pod.metadata)
    own = Markers(labels, {key: text for key, text in notes.items() if system_of(key) != _HAMI})
    asked = list(_unread(own, pod, spec))
    for container, _ in container_spans(pod):
        given = (container.resources.requests or {}) | (container.resources.limits or {})
        asked += [_Asked(name, system) for name in given if (system := system_of(name))]
    # So common a word is YuniKorn's only on a pod that is meant for it.
    either = pod.annotations | (pod.metadata.labels or {})
    meant = pod.spec.scheduler_name == "yunikorn" or not either.keys().isdisjoint(_YUNIKORNS_APP)
    if meant and "queue" in either:
        asked.append(_Asked("queue", _YUNIKORN))
    if spec.get("workloadRef"):
        asked.append(_Asked("spec.workloadRef", "Kubernetes"))
    yield from _sentences(asked)
    yield from _misread(own)


def owner_warnings(owner: Markers, pod: Pod, spec: Mapping[str, Any]) -> Iterator[str]:
    """Of the keys that the pod does not have itself."""
    own = pod.annotations | (pod.metadata.labels or {})
    owner = Markers(*({k: v for k, v in part.items() if k not in own} for part in owner))
    yield from _sentences(_unread(owner, pod, spec))
    yield from _misread(owner)
    misplaced = [k for k in owner.all if k in _HONOURED and _ONLY_ON_PODS.match(k)]
    if misplaced:
        yield f"{_have(misplaced)} no effect on a workload; write such keys in its pod template"


def group_warnings(
    group: PodGroupObject, pod: Pod | None, spec: Mapping[str, Any]
) -> Iterator[str]:
    """`pod` is a member, if one is known, and `spec` is that pod's."""
    kind, markers = group.api_version.rpartition("/")[0], markers_of(group.metadata)
    system = system_of(kind)
    honoured = (fields for api, fields in HONOURED_FIELDS.items() if api == kind)
    read = _BOOKKEEPING_FIELDS.union(*honoured)
    asked = [
        _Asked(f"the PodGroup's {name}", system)
        for name, value in group.fields.items()
        if value and name not in read and not _is_so(name, value, spec)
    ]
    yield from _sentences(asked)
    yield from _sentences(_unread(markers, pod, spec))
    yield from _misread(markers)


def _unread(markers: Markers, pod: Pod | None, spec: Mapping[str, Any]) -> Iterator[_Asked]:
    keys = {*pod.annotations, *(pod.metadata.labels or ())} if pod else set()
    admitted = not keys.isdisjoint(_ADMITTED)
    for key, value in markers.all.items():
        system = system_of(key)
        if key in _HONOURED or key in (QUEUE_LABEL, PREEMPTIBILITY_LABEL, VOLCANO_MARK):
            continue
        if _BOOKKEEPING.fullmatch(key) or _is_so(key, value, spec):
            continue
        if admitted and _is_for_admission(key):
            continue
        # Grove's backends write their own scheduler's marker beside this one.
        if key != "grove.io/podgang" or keys.isdisjoint(GANG_KEYS):
            yield _Asked(key, system)


def _is_for_admission(key: str) -> bool:
    """Kueue acts on such a key before any scheduler sees the pod."""
    return system_of(key) == _KUEUE and "/podset-" not in key


def _is_so(key: str, value: object, spec: Mapping[str, Any]) -> bool:
    """It asks for what holds anyway. Volcano writes its default queue by itself."""
    if key == _PRIORITY:
        return value == spec.get(_PRIORITY)
    return key in ("queue", "volcano.sh/queue-name") and value == "default"


def _misread(markers: Markers) -> Iterator[str]:
    labels, notes = markers
    for key in (QUEUE_LABEL, PREEMPTIBILITY_LABEL):
        if key in notes and key not in labels:
            yield f"{key} has no effect as an annotation; write it as a label"
    if (mark := labels.get(PREEMPTIBILITY_LABEL)) and read_keep(mark) is None:
        yield f"{PREEMPTIBILITY_LABEL} is neither preemptible nor non-preemptible; write one"
    if (mark := markers.all.get(VOLCANO_MARK)) and read_volcano_keep(mark) is None:
        yield f'{VOLCANO_MARK} is neither "true" nor "false"; write one'


def _sentences(asked: Iterable[_Asked]) -> Iterator[str]:
    """One for all the keys that have the same cure."""
    queues: dict[str, list[str]] = {}
    others: dict[str, list[str]] = {}
    for key, system in dict.fromkeys(asked):
        cure = next((text for about, text in _CURES.items() if re.search(about, key, re.I)), "")
        if _is_for_admission(key) or (not cure and re.search("queue|quota", key)):
            queues.setdefault(system, []).append(key)
        else:
            others.setdefault(cure, []).append(key)
    for peer, keys in queues.items():
        yield f"gpubus does not enforce {peer}'s queues, so only {peer} acts on {_some(keys)}"
    for cure, keys in others.items():
        yield f"{_have(keys)} no effect under gpubus{cure and '; '}{cure}"


def _some(keys: list[str]) -> str:
    named = [key[:_LONGEST] for key in keys[:_MOST_NAMED]]
    if more := len(keys) - len(named):
        named.append(f"{more} more")
    return " and ".join(filter(None, (", ".join(named[:-1]), named[-1])))


def _have(keys: list[str]) -> str:
    return f"{_some(keys)} {'have' if len(keys) > 1 else 'has'}"
