"""What a job's owner has said of lost pods, and so whether an eviction may spare its retries."""

from collections.abc import Iterable
from enum import Enum, auto

from msgspec import field

from pipeline.kube.jobs import ExitCodes, JobSpec
from pipeline.kube.objects import Condition, KubeStruct, Named
from pipeline.routing.creators import controller_of

JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
"""The Job controller counts the end of only those pods that have it."""

KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_STOPPED_BY_SIGNAL = frozenset({137, 143})


class Loss(Enum):
    """How a job takes a pod that gpubus evicts."""

    SPARED = auto()
    SUSPENDED = auto()
    """It fails unless it is suspended first."""
    LEFT_TO_KUEUE = auto()
    """The same, but only Kueue may suspend it."""
    NO_RETRIES = auto()
    """Its owner does not want a pod to run twice."""
    BY_DISRUPTION = auto()
    """Its owner has written a rule for evictions."""
    BY_EXIT_CODE = auto()
    """A rule of its owner's covers the exit code of a container that is stopped."""


def job_loss(spec: JobSpec, *, in_job_set: bool) -> Loss:
    """A JobSet's Jobs have no retries so that it can restart them together."""
    for rule in (spec.pod_failure_policy and spec.pod_failure_policy.rules) or ():
        if any(map(_is_disruption, rule.on_pod_conditions or ())):
            return Loss.SPARED if rule.action == "Ignore" else Loss.BY_DISRUPTION
        if rule.on_exit_codes and _covers_a_stop(rule.on_exit_codes):
            return Loss.SPARED if rule.action == "Ignore" else Loss.BY_EXIT_CODE
    once = 0 in (spec.backoff_limit, spec.backoff_limit_per_index)
    return Loss.NO_RETRIES if once and not in_job_set else Loss.SPARED


class Job(Named):
    spec: JobSpec = field(default_factory=JobSpec)

    @property
    def loss(self) -> Loss:
        owner = controller_of(self.metadata)
        return job_loss(self.spec, in_job_set=bool(owner and owner.kind == "JobSet"))


class _Role(KubeStruct):
    restart_policy: str = ""


class _RunPolicy(KubeStruct):
    suspend: bool = False
    backoff_limit: int | None = None


class _KubeflowSpec(KubeStruct):
    """The roles are read only for the kinds that heed their `restartPolicy` when a pod is lost."""

    run_policy: _RunPolicy = field(default_factory=_RunPolicy)
    enable_dynamic_worker: bool = False
    pytorch_replica_specs: dict[str, _Role] | None = None
    paddle_replica_specs: dict[str, _Role] | None = None
    jax_replica_specs: dict[str, _Role] | None = None


class KubeflowJob(Named):
    """Of `kubeflow.org/v1`."""

    spec: _KubeflowSpec = field(default_factory=_KubeflowSpec)

    @property
    def suspended(self) -> bool:
        return self.spec.run_policy.suspend

    def loss(self, roles: Iterable[str]) -> Loss:
        """Given the roles of the pods that go, in lower case."""
        spec, lost = self.spec, set(roles)
        if spec.run_policy.backoff_limit == 0:
            return Loss.NO_RETRIES
        if (
            heeded := spec.pytorch_replica_specs
            or spec.paddle_replica_specs
            or spec.jax_replica_specs
        ):
            fatal = {
                name.lower() for name, role in heeded.items() if role.restart_policy == "Never"
            }
        else:
            fatal = lost - {"worker"} if spec.enable_dynamic_worker else lost
        if lost.isdisjoint(fatal):
            return Loss.SPARED
        return Loss.LEFT_TO_KUEUE if KUEUE_LABEL in (self.metadata.labels or {}) else Loss.SUSPENDED


def _is_disruption(pattern: Condition) -> bool:
    return pattern.type == "DisruptionTarget" and pattern.status in ("", "True")


def _covers_a_stop(codes: ExitCodes) -> bool:
    listed = _STOPPED_BY_SIGNAL & codes.values
    return bool(listed) if codes.operator == "In" else listed != _STOPPED_BY_SIGNAL
