"""The `ClusterSnapshot` of docs/python.md: the scheduler's own, with a way to fill and ask it."""

from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from consumers.explain.admission import Admission
from consumers.explain.planner import Candidate, Planner
from consumers.explain.plans import PlannedPod
from consumers.placement.policies import PolicyChoice, make_policy
from consumers.state import snapshot
from consumers.state.facts import empty_node
from consumers.state.pods import GpuPod, summarize
from gpubus.inputs.nodes import load_nodes
from gpubus.replay.nodes import PlayedNode
from pipeline.errors import UsageError, describe
from pipeline.kube.objects import Pod
from pipeline.kube.templates import pod_of
from pipeline.request import DEFAULT_POLICY
from pipeline.routing import RoutingSettings


class ClusterSnapshot(snapshot.ClusterSnapshot):
    """Nodes on which pods can be tried. Here a pod's UID is its `namespace/name`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._placed: dict[str, GpuPod] = {}

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """The empty nodes of a node file, as `gpubus up --nodes` takes. Raises GpubusError."""
        nodes = map(PlayedNode, load_nodes(Path(path)))
        return cls(empty_node(node.manifest(), node.inventory()) for node in nodes)

    def place(
        self, *pods: dict[str, Any], policy: PolicyChoice = DEFAULT_POLICY
    ) -> list[PlannedPod]:
        """Book each Pod manifest where it fits, in turn. Give a gang's members in one call.

        Raises GpubusError, and books nothing, if a pod is invalid or its name is taken.
        """
        admission = Admission(RoutingSettings(), {}, (), (), self.volumes)
        new: dict[str, GpuPod] = {}
        warnings = {}
        for manifest in pods:
            pod, remarks = _admitted(admission, manifest)
            if pod.uid in new or self.home_of(pod.uid):
                raise UsageError(f"there are two pods named {pod.uid}; rename or remove one")
            new[pod.uid], warnings[pod.uid] = pod, list(remarks)
        traits = {}
        for facts in filter(None, map(self.facts, self.names())):
            self.set_node(facts)  # A new planner reads only the nodes that are marked as changed.
            if facts.kube.traits:
                traits[facts.name] = facts.kube.traits
        there = {
            u: replace(p, node=node) for u, p in self._placed.items() if (node := self.home_of(u))
        }
        planner = Planner(self, traits, make_policy(policy), pods=there)
        planned = planner.plan(list(map(Candidate, new.values())), there.values()).pods
        self._placed |= {each.pod: new[each.pod] for each in planned if each.node}
        return [replace(each, warnings=warnings[each.pod]) for each in planned]


def _admitted(admission: Admission, manifest: dict[str, Any]) -> tuple[GpuPod, tuple[str, ...]]:
    """The pod as the webhook would pass it on, and the warnings for its owner."""
    try:
        if (kind := manifest.get("kind", "Pod")) != "Pod":
            raise UsageError(f"a {kind} is no Pod; give a Pod manifest for each of its replicas")
        admitted = admission.admit(pod_of(manifest | {"kind": "Pod"}))
        pod = msgspec.convert(admitted.manifest, Pod)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else describe(error)
        raise UsageError(f"this is no Pod ({cause}); give what kubectl apply takes") from error
    if reason := admitted.refused or admitted.left_out:
        raise UsageError(f"gpubus would not place {pod.key}: {reason}")
    pod.metadata.uid = pod.key
    return summarize(pod, "GiB"), admitted.warnings
