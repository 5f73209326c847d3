"""What kube-scheduler weighs of a pod, and a plan cannot."""

from collections.abc import Iterator, Mapping
from typing import Any


def unjudged(spec: Mapping[str, Any], *, resolved: bool, unbound: bool) -> Iterator[str]:
    """A pod that the API server has `resolved` carries all that its classes stand for."""
    found = {
        "volumes, whose claims are missing or not bound": unbound,
        "scheduling gates": spec.get("schedulingGates"),
        "resource claims": spec.get("resourceClaims"),
        "priority class": not resolved and spec.get("priorityClassName"),
        "runtime class": not resolved and spec.get("runtimeClassName"),
    }
    if names := [name for name, there in found.items() if there]:
        yield f"plan could not judge its {' or its '.join(names)}"
