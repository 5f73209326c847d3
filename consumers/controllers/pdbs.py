"""Reads the cluster's PodDisruptionBudgets. Preemption is rare, so they are not watched."""

from msgspec import field

from consumers.placement.preemption.victims import Budget
from pipeline.events import MalformedError, decode
from pipeline.kube.client import TIMEOUT_S, ApiError, KubeClient
from pipeline.kube.objects import KubeStruct, Metadata
from pipeline.kube.selectors import LabelSelector


class _Spec(KubeStruct):
    selector: LabelSelector | None = None


class _Status(KubeStruct):
    disruptions_allowed: int = 0


class _Item(KubeStruct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


class _List(KubeStruct):
    items: list[_Item] | None = None


async def read_budgets(client: KubeClient, timeout_s: float = TIMEOUT_S) -> list[Budget]:
    body = await client.call("GET", "/apis/policy/v1/poddisruptionbudgets", timeout_s=timeout_s)
    try:
        items = decode(body, _List).items or ()
    except MalformedError as error:
        raise ApiError(f"the API server's reply is not a list of budgets: {error}") from error
    budgets: list[Budget] = []
    for item in items:
        if (selector := item.spec.selector) is not None:
            own, allowed = item.metadata, item.status.disruptions_allowed
            budgets.append(Budget(own.namespace, selector, allowed, own.name))
    return budgets
