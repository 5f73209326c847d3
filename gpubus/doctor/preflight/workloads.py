"""What the webhook would do to the GPU pods of today, once they are routed to gpubus."""

from collections import Counter
from typing import Any, Literal

from msgspec import Struct

from gpubus.doctor.preflight.survey import Cluster
from gpubus.doctor.preflight.values import gpushare_unit, ignored_namespaces, left_schedulers
from pipeline.events import decode, encode
from pipeline.kube.objects import Pod
from pipeline.manifests import read_request
from pipeline.routing import RoutingSettings, review

_Outcome = Literal["refused", "changed", "left-out"]
_WHOLE = (
    "it has a time slice today, and would book whole cards; "
    "to go on sharing, give a size with nvidia.com/gpumem"
)


class Difference(Struct, frozen=True):
    namespace: str
    workload: str
    """`Kind/name` of the pods' owner."""
    outcome: _Outcome
    reasons: tuple[str, ...]
    pods: int


def differences(cluster: Cluster) -> list[Difference]:
    """The refused come first. A workload that would run as it does today is not listed."""
    settings = RoutingSettings(
        leave_schedulers=tuple(left_schedulers(cluster)),
        ignored_namespaces=tuple(ignored_namespaces(cluster)),
        gpushare_unit=gpushare_unit(cluster) or "GiB",
    )
    advertised = {name for node in cluster.nodes for name in node.offered}
    sliced = {node.metadata.name for node in cluster.nodes if node.time_sliced}
    found: Counter[tuple[str, str, _Outcome, tuple[str, ...]]] = Counter()
    for pod in cluster.gpu_pods:
        namespace = pod["metadata"]["namespace"]
        labels = cluster.namespaces.get(namespace)
        result = review(_as_created(pod), settings, namespace_labels=labels, advertised=advertised)
        if result.outcome != "routed":
            outcome: _Outcome = "refused" if result.outcome == "denied" else "left-out"
            found[namespace, _owner(pod), outcome, (result.reason, *result.warnings)] += 1
            continue
        reasons = result.warnings
        if not reasons and pod["spec"].get("nodeName") in sliced:
            request = read_request(decode(encode(result.pod), Pod), settings.gpushare_unit)
            reasons = (_WHOLE,) if request and any(ask.whole for ask in request.asks) else ()
        if reasons:
            found[namespace, _owner(pod), "changed", reasons] += 1
    rows = [Difference(*key, pods) for key, pods in found.items()]
    return sorted(rows, key=lambda row: (row.outcome != "refused", row.namespace, row.workload))


def _as_created(pod: dict[str, Any]) -> dict[str, Any]:
    """The pod without its nodeName, unless managedFields shows that its author set that."""
    managers = pod["metadata"].get("managedFields", ())
    if any("f:nodeName" in each.get("fieldsV1", {}).get("f:spec", ()) for each in managers):
        return pod
    return pod | {"spec": {key: value for key, value in pod["spec"].items() if key != "nodeName"}}


def _owner(pod: dict[str, Any]) -> str:
    metadata = pod["metadata"]
    owner = next(iter(metadata.get("ownerReferences", ())), {"kind": "Pod"} | metadata)
    revision = metadata.get("labels", {}).get("pod-template-hash")
    if owner["kind"] == "ReplicaSet" and owner["name"].endswith(f"-{revision}"):
        return f"Deployment/{owner['name'].removesuffix(f'-{revision}')}"
    return f"{owner['kind']}/{owner['name']}"
