"""The kinds of training job: where each is listed, which pods are its own, and how it stands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpubus.workloads.pods import Member
from gpubus.workloads.reading import Meta
from pipeline.kube.objects import KubeStruct
from pipeline.operators import JOBSET, KUBEFLOW, LWS

PENDING, RUNNING, SUCCEEDED, FAILED = "PENDING", "RUNNING", "SUCCEEDED", "FAILED"
SUSPENDED = "SUSPENDED"
ENDED = {SUCCEEDED, FAILED, "MAX_WAIT_TIME_EXCEEDED", "STOPPED", "ABORTED", "TERMINATED"}

Labels = Mapping[str, str]


class Workload(KubeStruct):
    """A CRD may hold anything, so its fields are read with `dig`."""

    metadata: Meta
    spec: Any = None
    status: Any = None
    api_version: str = ""
    kind: str = ""

    @property
    def suspended(self) -> bool:
        return bool(dig(self.spec, "suspend") or dig(self.spec, "runPolicy", "suspend"))


def dig(content: Any, *keys: str) -> Any:
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content


def _word(job: Workload, *keys: str) -> str:
    return str(dig(job.status, *keys) or "").upper()


def true_conditions(job: Workload) -> dict[str, Any]:
    listed = dig(job.status, "conditions")
    found = listed if isinstance(listed, list) else []
    return {str(dig(each, "type")): each for each in found if dig(each, "status") == "True"}


def _by_conditions(job: Workload, **meanings: str) -> str | None:
    true = true_conditions(job)
    return next((status for kind, status in meanings.items() if kind in true), None)


def _by_chief(chief: Member | None) -> str:
    return RUNNING if chief and chief.status.phase != "Pending" else PENDING


def _kubeflow(job: Workload, _: Member | None) -> str:
    ends = {"Succeeded": SUCCEEDED, "Failed": FAILED, "Suspended": SUSPENDED}
    return _by_conditions(job, **ends, Running=RUNNING, Queuing="QUEUING") or PENDING


def _mpi(job: Workload, chief: Member | None) -> str:
    if (launcher := _word(job, "launcherStatus")) in (SUCCEEDED, FAILED):
        return launcher
    status = _kubeflow(job, chief)
    return _by_chief(chief) if status in (PENDING, RUNNING) else status


def _elastic(job: Workload, chief: Member | None) -> str:
    phase = _word(job, "phase").replace("MAXWAITTIMEEXCEEDED", "MAX_WAIT_TIME_EXCEEDED")
    told = phase in (SUCCEEDED, FAILED, "SCALING", "MAX_WAIT_TIME_EXCEEDED")
    return phase if told else _by_chief(chief)


def _reported(*keys: str, **renamed: str) -> Callable[[Workload, Member | None], str]:
    def status(job: Workload, _: Member | None) -> str:
        word = _word(job, *keys) or PENDING
        return renamed.get(word, word)

    return status


def _batch(job: Workload, chief: Member | None) -> str:
    """A Job's status, from its conditions. Its counts say failed while it waits to retry."""
    ended = _by_conditions(job, Complete=SUCCEEDED, Failed=FAILED, Suspended=SUSPENDED)
    return ended or (_by_chief(chief) if chief and not chief.finished else PENDING)


def by_its_pods(job: Workload, _: Member | None) -> str:
    """These operators do not say whether a job runs. Its pods are left to show that."""
    ended = _by_conditions(job, Completed=SUCCEEDED, Complete=SUCCEEDED, Failed=FAILED)
    return ended or (SUSPENDED if job.suspended else PENDING)


def _ray_job(job: Workload, _: Member | None) -> str:
    """Ray's own word is stale while the operator suspends the job or tries it again."""
    deployment, own = _word(job, "jobDeploymentStatus"), _word(job, "jobStatus")
    if deployment in (FAILED, "VALIDATIONFAILED"):
        return FAILED
    if deployment != "COMPLETE" and job.suspended:
        return SUSPENDED
    return PENDING if deployment == "RETRYING" or not own else own


def _any_of(*pairs: tuple[str, str]) -> Callable[[Workload, Labels], bool]:
    return lambda _, labels: any(labels.get(key) == value for key, value in pairs)


def _always(_: Workload, __: Labels) -> bool:
    return True


def _tf_chief(job: Workload, labels: Labels) -> bool:
    specs = dig(job.spec, "tfReplicaSpecs")
    kind = labels.get("tf-replica-type") or labels.get(f"{KUBEFLOW}/replica-type") or ""
    index = labels.get("tf-replica-index") or labels.get(f"{KUBEFLOW}/replica-index")
    if isinstance(specs, dict) and "chief" in map(str.lower, specs):
        return kind.lower() == "chief"
    return (kind.lower(), index) == ("worker", "0")


def _submitter(job: Workload, labels: Labels) -> bool:
    return labels.get("job-name") == job.metadata.name


def _of_kubeflow(operator: str) -> Callable[[Workload, Labels], bool]:
    return _any_of(
        ("group-name", "kubeflow.org"),
        ("group_name", "kubeflow.org"),
        (f"{KUBEFLOW}/operator-name", f"{operator}-controller"),
    )


class Trainer(NamedTuple):
    resource: str
    types: Mapping[str, str]
    """By the `app` label. The first is also for an object that arena did not label."""
    status: Callable[[Workload, Member | None], str]
    is_chief: Callable[[Workload, Labels], bool]
    is_member: Callable[[Workload, Labels], bool] = _always
    """Asked of the pods that have the job's `app` and `release`."""
    parts: Sequence[str] = ()
    """The resources that stand between it and its pods."""
    required: bool = True
    """Without the right to list it, `gpubus jobs` fails. Otherwise it warns, and shows the rest."""

    @property
    def name(self) -> str:
        """As kubectl takes it."""
        return "vcjob" if "volcano" in self.resource else self.resource.partition("s.")[0]


def _named(*types: str) -> dict[str, str]:
    return {each: each for each in types}


def _first_of_jobset(_: Workload, labels: Labels) -> bool:
    keys = (f"{JOBSET}/job-global-index", "batch.kubernetes.io/job-completion-index")
    return all(labels.get(key, "0") == "0" for key in keys)


def _first_leader(_: Workload, labels: Labels) -> bool:
    return labels.get(f"{LWS}/group-index") == labels.get(f"{LWS}/worker-index") == "0"


def _group(resource: str, is_chief: Callable[[Workload, Labels], bool], *parts: str) -> Trainer:
    types = {"": resource.partition("s.")[0]}
    return Trainer(resource, types, by_its_pods, is_chief, parts=parts, required=False)


_JOBS, _JOBSETS, _RAY_CLUSTERS = "jobs.batch", "jobsets.jobset.x-k8s.io", "rayclusters.ray.io"
_RAY_HEAD = _any_of(("ray.io/node-type", "head"))
_MASTER = _any_of((f"{KUBEFLOW}/job-role", "master"))
BATCH = Trainer(
    _JOBS,
    {"": "job", "training": "standalonejob", "tf-horovod": "horovodjob"},
    _batch,
    _always,
)
TRAINERS: Sequence[Trainer] = (
    Trainer("tfjobs.kubeflow.org", _named("tfjob"), _kubeflow, _tf_chief, _of_kubeflow("tfjob")),
    Trainer(
        "pytorchjobs.kubeflow.org",
        _named("pytorchjob"),
        _kubeflow,
        _any_of(
            ("pytorch-replica-type", "master"),
            (f"{KUBEFLOW}/replica-type", "master"),
            (f"{KUBEFLOW}/job-role", "master"),
        ),
        _of_kubeflow("pytorchjob"),
    ),
    Trainer(
        "mpijobs.kubeflow.org",
        _named("mpijob"),
        _mpi,
        _any_of(
            ("mpi_role_type", "launcher"),
            (f"{KUBEFLOW}/replica-type", "launcher"),
            (f"{KUBEFLOW}/job-role", "launcher"),
        ),
        _of_kubeflow("mpijob"),
        parts=[_JOBS],
    ),
    Trainer(
        "trainingjobs.kai.alibabacloud.com",
        _named("etjob", "deepspeedjob"),
        _elastic,
        _any_of(("training-job-role", "launcher")),
        _any_of(("group-name", "kai.alibabacloud.com")),
    ),
    Trainer(
        "sparkapplications.sparkoperator.k8s.io",
        _named("sparkjob"),
        _reported("applicationState", "state", COMPLETED=SUCCEEDED, PENDING_RERUN=PENDING),
        _any_of(("spark-role", "driver")),
    ),
    Trainer(
        "jobs.batch.volcano.sh",
        _named("volcanojob"),
        _reported("state", "phase", COMPLETED=SUCCEEDED, INQUEUE="SUBMITTED"),
        _any_of(("volcano-role", "driver")),
    ),
    *(
        Trainer(f"{kind}s.kubeflow.org", {"": kind}, _kubeflow, _MASTER, required=False)
        for kind in ("xgboostjob", "paddlejob", "jaxjob")
    ),
    Trainer("rayjobs.ray.io", _named("rayjob"), _ray_job, _submitter, parts=[_RAY_CLUSTERS, _JOBS]),
    _group("rayservices.ray.io", _RAY_HEAD, _RAY_CLUSTERS),
    _group(_RAY_CLUSTERS, _RAY_HEAD),
    _group("trainjobs.trainer.kubeflow.org", _first_of_jobset, _JOBSETS, _JOBS),
    _group(_JOBSETS, _first_of_jobset, _JOBS),
    _group("leaderworkersets.leaderworkerset.x-k8s.io", _first_leader, "statefulsets.apps"),
    BATCH,
)
POD_GROUP = "podgroup"
TYPES = [*(name for trainer in TRAINERS for name in trainer.types.values()), POD_GROUP]
