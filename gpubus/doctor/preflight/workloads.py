"""What the webhook would do to the GPU pods of today, once they are routed to gpubus."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from gpubus.doctor.preflight.survey import Cluster
from gpubus.doctor.preflight.values import gpushare_unit, ignored_namespaces, left_schedulers
from pipeline.events import decode, encode
from pipeline.kube.objects import Pod
from pipeline.manifests import read_request
from pipeline.routing import Review, RoutingSettings, review
from pipeline.routing.kin import Kin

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


def judge_in(cluster: Cluster) -> Callable[[dict[str, Any], Kin | None], Review]:
    """The webhook with this cluster's values, once routing is the default."""
    settings = RoutingSettings(
        leave_schedulers=tuple(left_schedulers(cluster)),
        ignored_namespaces=tuple(ignored_namespaces(cluster)),
        gpushare_unit=gpushare_unit(cluster) or "GiB",
    )
    advertised = {name for node in cluster.nodes for name in node.offered}

    def judge(pod: dict[str, Any], kin: Kin | None) -> Review:
        labels, new = cluster.namespaces.get(pod["metadata"]["namespace"]), _as_created(pod)
        return review(new, settings, namespace_labels=labels, advertised=advertised, kin=kin)

    return judge


def differences(cluster: Cluster) -> list[Difference]:
    """The refused come first. A workload that would run as it does today is not listed."""
    judge, unit = judge_in(cluster), gpushare_unit(cluster) or "GiB"
    sliced = {node.metadata.name for node in cluster.nodes if node.time_sliced}
    found: Counter[tuple[str, str, _Outcome, tuple[str, ...]]] = Counter()
    for pod in cluster.gpu_pods:
        namespace, result = pod["metadata"]["namespace"], judge(pod, None)
        if result.outcome != "routed":
            outcome: _Outcome = "refused" if result.outcome == "denied" else "left-out"
            found[namespace, _owner(pod), outcome, (result.reason, *result.warnings)] += 1
            continue
        reasons = result.warnings
        if not reasons and pod["spec"].get("nodeName") in sliced:
            request = read_request(decode(encode(result.pod), Pod), unit)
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
