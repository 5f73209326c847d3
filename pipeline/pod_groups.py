"""What a PodGroup of any kind says of its gang."""

from collections.abc import Iterator
from typing import Any

from msgspec import ValidationError, convert, field

from pipeline.gangs import Domain, GroupKind, levels
from pipeline.kube.objects import Condition, KubeStruct, Named

POD_GROUP_VERSIONS: dict[GroupKind, str] = {
    "scheduling.x-k8s.io": "v1alpha1",
    "scheduling.volcano.sh": "v1beta1",
    "scheduling.run.ai": "v2alpha2",
    "scheduling.k8s.io": "v1beta1",
}
HONOURED_FIELDS: dict[GroupKind, frozenset[str]] = {
    "scheduling.x-k8s.io": frozenset({"minMember", "scheduleTimeoutSeconds"}),
    "scheduling.volcano.sh": frozenset({"minMember", "minTaskMember"}),
    "scheduling.run.ai": frozenset(
        {"minMember", "minSubGroup", "subGroups", "topologyConstraint", "queue", "preemptibility"}
    ),
    "scheduling.k8s.io": frozenset({"schedulingPolicy", "schedulingConstraints"}),
}
"""Of a PodGroup's spec."""


class _Levels(KubeStruct):
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _SubGroup(KubeStruct):
    name: str = ""
    parent: str | None = None
    min_member: int | None = None
    min_sub_group: int | None = None
    topology_constraint: _Levels | None = None


class _Count(KubeStruct):
    min_count: int = 1


class _Policy(KubeStruct):
    gang: _Count | None = None


class _Key(KubeStruct):
    key: str = ""


class _Constraints(KubeStruct):
    topology: tuple[_Key, ...] = ()


class _GroupSpec(_SubGroup):
    min_task_member: dict[str, int] = field(default_factory=dict)
    schedule_timeout_seconds: int = 0
    queue: str = ""
    preemptibility: str = ""
    sub_groups: tuple[_SubGroup, ...] = ()
    scheduling_policy: _Policy | None = None
    scheduling_constraints: _Constraints | None = None


class _GroupStatus(KubeStruct):
    phase: str = ""
    conditions: tuple[Condition, ...] | None = None


class PodGroup(Named):
    """Of any of the four kinds. Where two have the same field, it means the same."""

    api_version: str = ""
    spec: _GroupSpec = field(default_factory=_GroupSpec)
    status: _GroupStatus = field(default_factory=_GroupStatus)

    @property
    def tasks(self) -> dict[str, int]:
        """The least number of members of each of Volcano's tasks, or of KAI's subgroups."""
        children: dict[str, list[_SubGroup]] = {}
        for each in self.spec.sub_groups:
            children.setdefault(each.parent or "", []).append(each)
        found = dict(self.spec.min_task_member)
        needed = children.pop("", [])[: self.spec.min_sub_group]
        for each in needed:
            if below := children.pop(each.name, []):
                needed += below[: each.min_sub_group]
            else:
                found[each.name] = each.min_member or 0
        return found

    @property
    def size(self) -> int:
        spec, policy = self.spec, self.spec.scheduling_policy
        of_subgroups = sum(self.tasks.values()) if spec.sub_groups else 0
        native = policy.gang.min_count if policy and policy.gang else 0
        return max(spec.min_member or 0, of_subgroups, native)

    def domains(self, subgroup: str) -> Iterator[Domain]:
        """Of a member of this subgroup."""
        by_name, native = (
            {e.name: e for e in self.spec.sub_groups},
            self.spec.scheduling_constraints,
        )
        path: list[_SubGroup] = [self.spec]
        while each := by_name.pop(subgroup, None):
            path.append(each)
            subgroup = each.parent or ""
        for each in path:
            if asked := each.topology_constraint:
                keys = asked.required_topology_level, asked.preferred_topology_level
                yield from levels(*keys, sharers=each.name)
        yield from (Domain(each.key, True) for each in (native.topology if native else ()))


class PodGroupObject(Named):
    """As it was written. A definition may let a tenant write anything into these two."""

    api_version: str = ""
    spec: Any = field(default_factory=dict)
    status: Any = field(default_factory=dict)

    @property
    def fields(self) -> dict[str, Any]:
        return self.spec if isinstance(self.spec, dict) else {}


def read_group(item: PodGroupObject) -> PodGroup | None:
    """One that is misshapen counts as missing, which stops no gang but its own."""
    try:
        spec, status = convert(item.spec, _GroupSpec), convert(item.status, _GroupStatus)
    except ValidationError:
        return None
    return PodGroup(item.metadata, item.api_version, spec, status)
