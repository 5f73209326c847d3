"""PodDisruptionBudgets, and which evictions the API server would allow under them."""

from collections import Counter
from collections.abc import Iterable

from msgspec import field
from msgspec.structs import replace

from consumers.state.residents import Readiness, Resident
from pipeline.kube.objects import KubeStruct, Named
from pipeline.kube.selectors import LabelSelector


class _Spec(KubeStruct):
    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class _Status(KubeStruct):
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class Budget(Named):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def lets_unready_go(self) -> bool:
        always = self.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
        return always or self.status.current_healthy >= self.status.desired_healthy > 0


class Budgets:
    def __init__(self) -> None:
        self._by_namespace: dict[str, dict[str, Budget]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_namespace)

    def put(self, key: str, budget: Budget | None) -> None:
        """A namespace's map is replaced and never edited, so that copies can share it."""
        namespace = key.partition("/")[0]
        others = {k: b for k, b in self._by_namespace.pop(namespace, {}).items() if k != key}
        if budgets := others | ({key: budget} if budget else {}):
            self._by_namespace[namespace] = budgets

    def copy(self) -> "Budgets":
        other = Budgets()
        other._by_namespace = dict(self._by_namespace)
        return other

    def spend(self, pod: Resident) -> None:
        """The pod is evicted, as the API server would count it."""
        for budget in self.guarding(pod):
            left = budget.status.disruptions_allowed - 1
            status = replace(budget.status, disruptions_allowed=left)
            self.put(budget.key, replace(budget, status=status))

    def guarding(self, pod: Resident) -> list[Budget]:
        """Those that the pod's eviction would count against."""
        if pod.terminating or pod.readiness is Readiness.PENDING:
            return []
        found = [
            budget
            for budget in self._by_namespace.get(pod.namespace, {}).values()
            if budget.spec.selector is not None and budget.spec.selector.matches(pod.labels)
        ]
        free = len(found) == 1 and pod.readiness is Readiness.UNREADY and found[0].lets_unready_go
        return [] if free else found

    def blocking(self, pods: Iterable[Resident]) -> list[str]:
        """The names of budgets that would not let all of these pods go."""
        spent: Counter[str] = Counter()
        for found in map(self.guarding, pods) if self._by_namespace else ():
            if len(found) > 1:  # The Eviction API refuses a pod that has two budgets.
                return [budget.key for budget in found]
            for budget in found:
                spent[budget.key] += 1
                if spent[budget.key] > budget.status.disruptions_allowed:
                    return [budget.key]
        return []
