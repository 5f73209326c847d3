"""What gpubus reads of a Job's spec."""

from typing import Any

from msgspec import field

from pipeline.kube.objects import Condition, KubeStruct


class ExitCodes(KubeStruct):
    operator: str = "In"
    values: frozenset[int] = frozenset()


class _Rule(KubeStruct):
    action: str = ""
    on_exit_codes: ExitCodes | None = None
    on_pod_conditions: tuple[Condition, ...] | None = None


class _FailurePolicy(KubeStruct):
    rules: tuple[_Rule, ...] | None = None


class JobSpec(KubeStruct):
    parallelism: int | None = None
    completions: int | None = None
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _FailurePolicy | None = None
    template: dict[str, Any] = field(default_factory=dict)

    @property
    def at_once(self) -> int:
        parallelism = 1 if self.parallelism is None else self.parallelism
        return parallelism if self.completions is None else min(parallelism, self.completions)
