"""The pod by which gpubus asks an autoscaler for one empty node. See docs/autoscaling.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.kube.objects import Taint

PLACEHOLDER_LABEL = "gpubus.io/placeholder"
PLACEHOLDER_SCHEDULER = "gpubus-placeholder"
"""Nobody serves this name. Once bound, a placeholder would keep labelled pods off its node."""
OCCUPIES_LABEL = "gpubus.io/occupies-node"
"""On placeholders, and on a bound GPU pod. No placeholder fits beside such a pod."""
UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "gpubus asks the autoscaler for one empty node of this pool",
}


def placeholder(
    name: str, pool: str, labels: Mapping[str, str], taints: Sequence[Taint]
) -> dict[str, Any]:
    """Its manifest. It requests nothing, so the autoscaler does not add it to real requests."""
    apart = {
        "labelSelector": {"matchExpressions": [{"key": OCCUPIES_LABEL, "operator": "Exists"}]},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    restricted = {
        "allowPrivilegeEscalation": False,
        "runAsNonRoot": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {
        "metadata": {"name": name, "labels": {PLACEHOLDER_LABEL: pool, OCCUPIES_LABEL: "true"}},
        "spec": {
            "schedulerName": PLACEHOLDER_SCHEDULER,
            "nodeSelector": labels,
            "tolerations": [{"key": taint.key, "operator": "Exists"} for taint in taints],
            "affinity": {
                "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
            },
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "never-run", "image": "pause", "securityContext": restricted}],
        },
    }
