"""What lies outside a pod and bears on it: its owners, its PodGroup and its fellow members."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import ValidationError, convert

from pipeline.cordon import JOB_DEADLINE_ANNOTATION, NO_RETRY_ANNOTATION
from pipeline.gangs import JOB_PODS_ANNOTATION, OWNERS_KEYS
from pipeline.kube.objects import Metadata, Named, Pod
from pipeline.manifests import has_kai_share
from pipeline.operators import JOBSET, KUBEFLOW, LWS, pod_sets
from pipeline.pod_groups import PodGroupObject
from pipeline.quantity import is_zero
from pipeline.request import SCHEDULER_NAME, container_spans
from pipeline.retries import Job, Loss
from pipeline.routing.creators import read_note
from pipeline.routing.manifest import Json
from pipeline.routing.markers import (
    GANG_KEYS,
    Markers,
    group_warnings,
    markers_of,
    owner_warnings,
)
from pipeline.routing.people import INHERITED_LABELS, Ancestor
from pipeline.routing.settings import HAMI_ROUTING_LABEL, ROUTING_LABEL
from pipeline.teams import VOLCANO_MARK

OPERATOR_KEYS = ("ray.io/cluster", f"{JOBSET}/jobset-name", f"{LWS}/name", f"{KUBEFLOW}/job-name")
"""KAI makes a gang of such pods by itself, and a later webhook may yet add a marker."""
PLAIN_SCHEDULERS = ("default-scheduler", SCHEDULER_NAME)

_MOST_TEMPLATES = 32


class Role(NamedTuple):
    """All of a pod or a template that decides whose it is."""

    scheduler: str
    labels: Mapping[str, str]
    resources: frozenset[str]
    """The extended resources that it asks for."""
    kai_share: bool = False
    gang: str = ""


class Owning(NamedTuple):
    """A workload that owns a pod, or owns its owner."""

    ancestor: Ancestor
    roles: tuple[Role, ...]


class Kin(NamedTuple):
    owners: Sequence[Owning] = ()
    """The nearest first."""
    group: PodGroupObject | None = None
    routed: bool = False
    """A GPU member of its gang is gpubus's already."""

    @property
    def ancestors(self) -> list[Ancestor]:
        return [each.ancestor for each in self.owners]

    def fellows(self, own: Role) -> list[Role]:
        """What the other members will be like.

        An operator names the scheduler and the gang on all pods whose template does not.
        """
        found = []
        for _, roles in self.owners:
            alike = [role for role in roles if role.gang == own.gang]
            for role in alike or [role for role in roles if not role.gang]:
                unnamed = role.scheduler == "default-scheduler"
                found.append(role._replace(scheduler=own.scheduler) if unnamed else role)
        if self.group and isinstance(total := self.group.fields.get("minResources"), dict):
            found.append(own._replace(resources=_extended(total), kai_share=False))
        return found

    def warnings(self, pod: Pod, spec: Mapping[str, Any]) -> Iterator[str]:
        """Of what the owners and the PodGroup ask for this pod."""
        for owner in self.ancestors:
            yield from owner_warnings(owner.markers, pod, spec)
        if self.group:
            yield from group_warnings(self.group, pod, spec)


def role_of(pod: Pod) -> Role:
    labels = pod.metadata.labels or {}
    asked = [
        _extended(given or {})
        for container, _ in container_spans(pod)
        for given in (container.resources.requests, container.resources.limits)
    ]
    return Role(
        scheduler=pod.spec.scheduler_name,
        labels={key: labels[key] for key in (ROUTING_LABEL, HAMI_ROUTING_LABEL) if key in labels},
        resources=frozenset().union(*asked),
        kai_share=has_kai_share(pod),
        gang=group_named(pod.metadata, {})[1],
    )


def may_follow(pod: Pod) -> bool:
    """Whether another scheduler may be keeping it for a gang. The registration repeats this."""
    keys = {*pod.annotations, *(pod.metadata.labels or ())}
    foreign = pod.spec.scheduler_name not in PLAIN_SCHEDULERS
    return foreign and not keys.isdisjoint((*GANG_KEYS, *OPERATOR_KEYS))


def group_named(pod: Metadata, spec: Json) -> tuple[str | None, str]:
    """The API group of the pod's PodGroup, if it has one that gpubus reads, and its gang's name."""
    either, native = (pod.annotations or {}) | (pod.labels or {}), spec.get("schedulingGroup")
    for key, kind in GANG_KEYS.items():
        if name := either.get(key):
            return kind, name[:253]
    if isinstance(native, dict):
        return "scheduling.k8s.io", str(native.get("podGroupName"))
    return None, ""


def templates_of(workload: Json) -> list[Json]:
    """The pod templates of a Job or an operator's object, or none if it is misshapen."""
    with contextlib.suppress(ValidationError):
        return [each.template for each in pod_sets(workload)[:_MOST_TEMPLATES]]
    return []


def read_owner(workload: Json) -> Owning:
    """Raises msgspec.ValidationError for a misshapen Job, or misshapen metadata."""
    metadata, spec = convert(workload, Named).metadata, workload.get("spec")
    selector = str(spec.get("selector") if isinstance(spec, dict) else None)
    ancestor = Ancestor(
        group=_api_group(workload),
        uid=metadata.uid,
        creator=read_note(str(workload.get("kind")), metadata),
        markers=(markers := markers_of(metadata)),
        selects_by=frozenset(key for key in INHERITED_LABELS if key in selector),
        notes=_handed_down(workload, markers),
    )
    roles = []
    for template in templates_of(workload):
        with contextlib.suppress(ValidationError):
            shaped = template | {"metadata": template.get("metadata") or {}}
            roles.append(role_of(convert(shaped, Pod)))
    return Owning(ancestor, tuple(roles))


def _handed_down(workload: Json, markers: Markers) -> dict[str, str]:
    notes = {key: value for key, value in markers.annotations.items() if key in OWNERS_KEYS}
    if mark := markers.all.get(VOLCANO_MARK):
        notes[VOLCANO_MARK] = mark
    if (_api_group(workload), workload.get("kind")) == ("batch", "Job"):
        job = convert(workload, Job)
        notes[JOB_PODS_ANNOTATION] = str(job.spec.at_once)
        if deadline := job.spec.active_deadline_seconds:
            notes[JOB_DEADLINE_ANNOTATION] = str(deadline)
        if job.loss is not Loss.SPARED:
            notes[NO_RETRY_ANNOTATION] = "true"
    return notes


def _api_group(item: Json) -> str:
    return str(item.get("apiVersion", "")).rpartition("/")[0]


def _extended(given: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(key for key, text in given.items() if "/" in key and not is_zero(str(text)))
