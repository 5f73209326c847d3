"""What a person does who reads a remedy. It knows the JSON of an answer, and nothing of gpubus."""

from collections.abc import Callable

from benchmarks.judge.case import (
    GANG_SIZE,
    GPU_TYPE,
    MIG_PREFIX,
    PREEMPTIBILITY,
    Json,
    key_of,
    merged,
)
from benchmarks.judge.manifests import UNGATE
from benchmarks.judge.world import World

_HOST_UNITS = {"cpu": "m", "memory": "Mi"}
_HIGHEST_PRIORITY = 1_000_000_000
"""The API server refuses a PriorityClass above it."""


class UnusableError(Exception):
    """A step does not say enough, or asks for what nobody can do."""


def node_patch(name: str, **body: Json) -> Json:
    metadata = {"name": name, **body.get("metadata", {})}
    return {"apiVersion": "v1", "kind": "Node", **body, "metadata": metadata}


class Reader:
    """Reads the steps of one remedy for one pod, and gathers what is then to be done."""

    def __init__(self, world: World, manifests: dict[str, Json], key: str) -> None:
        self._world, self._pod = world, world.pods[key]
        gang, size = self._pod.gang, (self._pod.ask, self._pod.requests)
        self._alike = {k for k, each in world.pods.items() if (each.ask, each.requests) == size}
        self.members = {
            each.key: manifests[each.key]
            for each in world.pods.values()
            if (each.key == key or (gang and each.gang == gang))
            and each.phase != "Succeeded"
            and not (each.key in world.placed and world.placed[each.key].stopping)
        }
        """The pod, or its whole gang, as the steps leave them."""
        self.changed: set[str] = set()
        """The members to delete and create again."""
        self.ungated: list[str] = []
        self._lacking = 0
        self.removed: dict[str, bool] = {}
        """With whether a controller then replaces each."""
        self.awaited: list[str] = []
        self.patches: list[Json] = []
        """Of objects other than pods."""
        self.uncordoned: list[tuple[str, int]] = []

    def read(self, step: Json) -> None:
        if not (follow := getattr(self, f"_{step['kind'].replace('-', '_')}_step", None)):
            raise UnusableError(f"nothing in this cluster answers to the step {step['kind']}")
        try:
            follow(step)
        except KeyError as error:
            raise UnusableError(f"the step {step['kind']} lacks or misnames {error}") from error

    @property
    def added(self) -> list[Json]:
        """The gang's new members, which are like this pod once every step is done."""
        names = (f"{self._pod.labels['app']}-new{number}" for number in range(self._lacking))
        return [merged(self.members[self._pod.key], {"metadata": {"name": n}}) for n in names]

    def _rewrite(self, edit: Callable[[Json], Json], *, everyone: bool = False) -> None:
        """A gang has one template for its workers, so a change is made to all that wait."""
        world, before = self._world, dict(self.members)
        for key, manifest in before.items():
            if everyone or (world.pods[key].ask.cards and key not in world.placed):
                self.members[key] = edit(manifest)
        if not (changed := {key for key in before if before[key] != self.members[key]}):
            raise UnusableError("a step changes nothing in the pod")
        self.changed |= changed

    def _patch(self, patch: Json, *, everyone: bool = False) -> None:
        self._rewrite(lambda pod: merged(pod, patch), everyone=everyone)

    def _container(self, edit: Callable[[Json], Json], *, alike: bool = False) -> None:
        """With `alike`, only in the members that asked for the same amounts as this one."""

        def rewritten(pod: Json) -> Json:
            if alike and key_of(pod) not in self._alike:
                return pod
            (container,) = pod["spec"]["containers"]
            return merged(pod, {"spec": {"containers": [merged(container, edit(container))]}})

        self._rewrite(rewritten)

    # The pod's own manifest.

    def _ask_less_step(self, step: Json) -> None:
        resource, value = step["resource"], step["value"]
        text = f"{value}{_HOST_UNITS.get(resource, '')}"

        def lowered(container: Json) -> Json:
            resources = container["resources"]
            part = "requests" if resource in resources["requests"] else "limits"
            change: Json = {resource: text if value else None}
            if resource.startswith(MIG_PREFIX):
                change = {n: None for n in resources[part] if n.startswith(MIG_PREFIX)} | change
            return {"resources": {part: change}}

        self._container(lowered, alike=True)

    _resource_step = _ask_less_step

    def _outrank_step(self, step: Json) -> None:
        if (value := step["value"] + 1) > _HIGHEST_PRIORITY:
            raise UnusableError(f"no PriorityClass can have a value above {step['value']}")
        name = f"priority-{value}" + "-never" * (not self._pod.preempts)
        self.patches.append(
            {
                "apiVersion": "scheduling.k8s.io/v1",
                "kind": "PriorityClass",
                "metadata": {"name": name},
                "value": value,
                "preemptionPolicy": "PreemptLowerPriority" if self._pod.preempts else "Never",
            }
        )
        self._patch({"spec": {"priority": value, "priorityClassName": name}}, everyone=True)

    def _select_step(self, step: Json) -> None:
        selector: Json
        if "old" in step:
            selector = {step["old"].partition("=")[0]: None}
            selector |= [step["new"].split("=")] if "new" in step else []
        else:
            labels = self._world.site.nodes[step["node"]].labels
            selector = {k: None for k, v in self._pod.selector.items() if labels.get(k) != v}
        self._patch({"spec": {"nodeSelector": selector}})

    def _tolerate_step(self, step: Json) -> None:
        taint, _, effect = step["new"].rpartition(":")
        new = {"key": taint.partition("=")[0], "operator": "Exists", "effect": effect}
        self._rewrite(
            lambda p: merged(p, {"spec": {"tolerations": [*p["spec"].get("tolerations", ()), new]}})
        )

    def _model_step(self, step: Json) -> None:
        self._patch({"metadata": {"annotations": {GPU_TYPE: step["new"]}}})

    def _any_card_step(self, _: Json) -> None:
        self._patch({"metadata": {"annotations": {GPU_TYPE: None}}})

    def _port_step(self, _: Json) -> None:
        self._container(lambda _: {"ports": None})

    def _spread_step(self, _: Json) -> None:
        self._patch({"spec": {"topologySpreadConstraints": None}})

    def _pod_affinity_step(self, step: Json) -> None:
        which = "podAntiAffinity" if "anti-affinity" in step["text"] else "podAffinity"
        self._patch({"spec": {"affinity": {which: None}}})

    def _volume_step(self, step: Json) -> None:
        """To the scheduler, a claim that every node can reach is the same as none."""
        if step["old"] not in self._pod.claims:
            raise UnusableError(f"the pod has no claim {step['old']}")
        self._patch({"spec": {"volumes": None}})

    def _unmark_step(self, _: Json) -> None:
        self._patch({"metadata": {"labels": {PREEMPTIBILITY: "preemptible"}}}, everyone=True)

    # Its gang.

    def _ungate_step(self, _: Json) -> None:
        for key, manifest in self.members.items():
            if self._world.pods[key].gated:
                self.members[key] = merged(manifest, UNGATE)
                self.ungated.append(key)

    def _add_members_step(self, step: Json) -> None:
        self._ungate_step(step)
        self._lacking = step["value"] - len(self.ungated)

    def _shrink_gang_step(self, step: Json) -> None:
        self._patch({"metadata": {"labels": {GANG_SIZE: str(step["value"])}}}, everyone=True)

    # Other pods.

    def _remove_step(self, step: Json) -> None:
        """Its workload is scaled down only if the step says that this is needed."""
        pod = self._world.pods[step["pod"]]
        self.removed[pod.key] = bool(pod.owner) and not step.get("replaced")

    def _wait_step(self, step: Json) -> None:
        world = self._world
        if not (placed := world.placed[step["pod"]]).stopping:
            raise UnusableError(f"{step['pod']} has not been told to stop")
        if world.now >= world.uncounted_at(placed) and "by force" not in step["text"]:
            raise UnusableError(f"{step['pod']} is long past its grace period, and does not stop")
        self.awaited.append(step["pod"])

    # Nodes and quotas.

    def _uncordon_node_step(self, step: Json) -> None:
        self.patches.append(node_patch(step["node"], spec={"unschedulable": None}))

    def _uncordon_step(self, step: Json) -> None:
        self.uncordoned.append((step["node"], step["gpu"]))

    def _pod_limit_step(self, step: Json) -> None:
        pods = {"pods": str(step["value"])}
        self.patches.append(
            node_patch(step["node"], status={"allocatable": pods, "capacity": pods})
        )

    def _raise_quota_step(self, step: Json) -> None:
        self._raise(step, {"Team": "limit", "Queue": "limit", "ElasticQuota": "max"})

    def _raise_guarantee_step(self, step: Json) -> None:
        self._raise(step, {"Team": "guarantee", "Queue": "quota", "ElasticQuota": "min"})

    def _raise(self, step: Json, fields: dict[str, str]) -> None:
        named = {_as_named(each): each for each in self._world.case.objects}
        target, key, new = named[step["old"]], step["resource"], step["new"]
        kind, field = target["kind"], fields[target["kind"]]
        spec: Json = {field: {key: new if kind == "ElasticQuota" else float(new)}}
        if kind == "Queue":
            spec = {"resources": {"gpu": {field: float(new)}}}
        self.patches.append(target | {"spec": spec})


def _as_named(manifest: Json) -> str:
    """Such as `teams.gpubus.io/speech`."""
    metadata, group = manifest["metadata"], manifest["apiVersion"].partition("/")[0]
    parts = f"{manifest['kind'].lower()}s.{group}", metadata.get("namespace"), metadata["name"]
    return "/".join(filter(None, parts))
