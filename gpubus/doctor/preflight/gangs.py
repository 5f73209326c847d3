"""The gangs of today that the webhook could not keep with one scheduler."""

from typing import Any, NamedTuple

from consumers.extender.owners import Owners
from gpubus.doctor.preflight.survey import Cluster
from gpubus.doctor.preflight.workloads import judge_in
from pipeline.kube.client import KubeClient
from pipeline.routing.kin import OPERATOR_KEYS, group_named, role_of
from pipeline.routing.manifest import checked


class Split(NamedTuple):
    gang: str
    member: str
    """A pod that would stay behind."""
    scheduler: str


async def splits(cluster: Cluster, client: KubeClient) -> list[Split]:
    """As if the members that stay came first, when no pod of their gang is there to follow."""
    judge, owners, found = judge_in(cluster), Owners(client), []
    for gang, members in _gangs(cluster).items():
        left = [pod for pod in members if judge(pod, None).outcome != "routed"]
        if len(left) == len(members):
            continue
        for pod in {repr(role_of(checked(pod))): pod for pod in left}.values():
            if judge(pod, await owners.kin(pod)).outcome in ("untouched", "left-out"):
                found.append(Split(gang, pod["metadata"]["name"], pod["spec"]["schedulerName"]))
                break
    return found


def _gangs(cluster: Cluster) -> dict[str, list[dict[str, Any]]]:
    gangs: dict[str, list[dict[str, Any]]] = {}
    for pod in cluster.gang_pods:
        own = checked(pod).metadata
        names = group_named(own, pod["spec"])[1], *map((own.labels or {}).get, OPERATOR_KEYS)
        gangs.setdefault(f"{own.namespace}/{next(filter(None, names), '')}", []).append(pod)
    return gangs
