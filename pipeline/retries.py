"""What a Job's owner has said of lost pods, and so whether an eviction may spare its retries."""

from enum import Enum, auto

from msgspec import field

from pipeline.kube.objects import Condition, KubeStruct, Named
from pipeline.routing.creators import controller_of

JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
"""The Job controller counts the end of only those pods that have it."""

_STOPPED_BY_SIGNAL = frozenset({137, 143})


class Loss(Enum):
    """How a Job takes a pod that gpubus evicts."""

    SPARED = auto()
    NO_RETRIES = auto()
    """Its owner does not want a pod to run twice."""
    BY_DISRUPTION = auto()
    """Its owner has written a rule for evictions."""
    BY_EXIT_CODE = auto()
    """A rule of its owner's covers the exit code of a container that is stopped."""


class _ExitCodes(KubeStruct):
    operator: str = "In"
    values: frozenset[int] = frozenset()


class _Rule(KubeStruct):
    action: str = ""
    on_exit_codes: _ExitCodes | None = None
    on_pod_conditions: tuple[Condition, ...] | None = None


class _FailurePolicy(KubeStruct):
    rules: tuple[_Rule, ...] | None = None


class JobSpec(KubeStruct):
    backoff_limit: int | None = None
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _FailurePolicy | None = None

    def loss(self, *, in_job_set: bool) -> Loss:
        """A JobSet's Jobs have no retries so that it can restart them together."""
        for rule in (self.pod_failure_policy and self.pod_failure_policy.rules) or ():
            if any(map(_is_disruption, rule.on_pod_conditions or ())):
                return Loss.SPARED if rule.action == "Ignore" else Loss.BY_DISRUPTION
            if rule.on_exit_codes and _covers_a_stop(rule.on_exit_codes):
                return Loss.SPARED if rule.action == "Ignore" else Loss.BY_EXIT_CODE
        once = 0 in (self.backoff_limit, self.backoff_limit_per_index)
        return Loss.NO_RETRIES if once and not in_job_set else Loss.SPARED


class Job(Named):
    spec: JobSpec = field(default_factory=JobSpec)

    @property
    def loss(self) -> Loss:
        owner = controller_of(self.metadata)
        return self.spec.loss(in_job_set=bool(owner and owner.kind == "JobSet"))


def _is_disruption(pattern: Condition) -> bool:
    return pattern.type == "DisruptionTarget" and pattern.status in ("", "True")


def _covers_a_stop(codes: _ExitCodes) -> bool:
    listed = _STOPPED_BY_SIGNAL & codes.values
    return bool(listed) if codes.operator == "In" else listed != _STOPPED_BY_SIGNAL
