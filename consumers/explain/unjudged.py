"""What kube-scheduler weighs of a pod, and a plan cannot."""

from collections.abc import Iterator, Mapping
from typing import Any

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def unjudged(spec: Mapping[str, Any], *, resolved: bool) -> Iterator[str]:
    """A pod that the API server has `resolved` carries all that its classes stand for."""
    affinity = spec.get("affinity") or {}
    ports = (port for each in spec.get("containers", ()) for port in each.get("ports") or ())
    volumes = spec.get("volumes") or ()
    spread = spec.get("topologySpreadConstraints") or ()
    found = {
        "volumes": any(v.keys() & {"persistentVolumeClaim", "ephemeral"} for v in volumes),
        "host ports": any(port.get("hostPort") or spec.get("hostNetwork") for port in ports),
        "pod affinity": any(
            (affinity.get(kind) or {}).get(_REQUIRED) for kind in ("podAffinity", "podAntiAffinity")
        ),
        "topology spread": any(rule.get("whenUnsatisfiable") == "DoNotSchedule" for rule in spread),
        "scheduling gates": spec.get("schedulingGates"),
        "resource claims": spec.get("resourceClaims"),
        "priority class": not resolved and spec.get("priorityClassName"),
        "runtime class": not resolved and spec.get("runtimeClassName"),
    }
    if names := [name for name, there in found.items() if there]:
        yield f"plan could not judge its {', '.join(names)}"
