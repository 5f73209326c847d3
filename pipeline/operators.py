"""The pods that an operator's object makes, and which of them are of no use without the others."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct, convert, field

from pipeline.kube.jobs import JobSpec
from pipeline.kube.objects import KubeStruct, Metadata

Json = dict[str, Any]
_Waits = dict[str, Literal["Ready", "Complete"]]

JOBSET, LWS, KUBEFLOW = (
    "jobset.sigs.k8s.io",
    "leaderworkerset.sigs.k8s.io",
    "training.kubeflow.org",
)
JOBSET_EXCLUSIVE, LWS_EXCLUSIVE = f"alpha.{JOBSET}/exclusive-topology", f"{LWS}/exclusive-topology"
JOBSET_BY_SELECTOR = f"alpha.{JOBSET}/node-selector"
RAY_HEAD, LEADER, WORKER = "headgroup", "leader", "worker"
KUBEFLOW_KINDS = ("PyTorchJob", "TFJob", "MPIJob", "XGBoostJob", "PaddleJob", "JAXJob")


class PodSet(Struct, frozen=True):
    """Pods of one template. Of a LeaderWorkerSet, those of one group."""

    name: str
    """As the operator writes it on them."""
    count: int
    """How many there are at once."""
    template: Json
    needed: int
    """So many have to run for the workload to be of any use."""
    after: _Waits = {}
    """The sets that its operator waits for, before it makes these pods."""
    jobs: int = 1
    """Of a JobSet: among how many Jobs they are divided."""
    exclusive: str = ""
    """A node label. The first pod of each Job or group picks a value, and the others follow it."""


def pod_sets(workload: Mapping[str, Any]) -> list[PodSet]:
    """Empty for a kind that is not known. Raises msgspec.ValidationError for a misshapen object."""
    group = str(workload.get("apiVersion", "")).rpartition("/")[0]
    reader = _READERS.get((group, str(workload.get("kind"))))
    notes = convert(workload.get("metadata") or {}, Metadata).annotations or {}
    return list(reader(workload.get("spec") or {}, notes)) if reader else []


def _job(spec: object, notes: Mapping[str, str]) -> Iterator[PodSet]:
    job = convert(spec, JobSpec)
    yield PodSet("main", job.at_once, job.template, 0)


class _JobTemplate(KubeStruct):
    metadata: Metadata | None = None
    spec: JobSpec = field(default_factory=JobSpec)


class _Dependency(KubeStruct):
    name: str
    status: Literal["Ready", "Complete"] = "Ready"


class _ReplicatedJob(KubeStruct):
    name: str
    template: _JobTemplate
    replicas: int = 1
    depends_on: tuple[_Dependency, ...] | None = None


class _Startup(KubeStruct):
    startup_policy_order: str = ""


class _JobSet(KubeStruct):
    replicated_jobs: tuple[_ReplicatedJob, ...] = ()
    startup_policy: _Startup | None = None


def _job_set(spec: object, notes: Mapping[str, str]) -> Iterator[PodSet]:
    given, before = convert(spec, _JobSet), None
    in_order = given.startup_policy and given.startup_policy.startup_policy_order == "InOrder"
    for each in given.replicated_jobs:
        job, own = each.template.spec, each.template.metadata
        after = {dependency.name: dependency.status for dependency in each.depends_on or ()}
        if in_order and before:
            after[before] = "Ready"
        count, before = each.replicas * job.at_once, each.name
        # More completions than pods make a work queue, whose pods do not need each other.
        needed = 0 if (job.completions or 0) > job.at_once else count
        told = {**notes, **((own and own.annotations) or {})}
        exclusive = "" if JOBSET_BY_SELECTOR in told else told.get(JOBSET_EXCLUSIVE, "")
        yield PodSet(each.name, count, job.template, needed, after, each.replicas, exclusive)


class _GroupTemplate(KubeStruct):
    worker_template: Json
    leader_template: Json | None = None
    size: int = 1


class _LeaderWorkerSet(KubeStruct):
    leader_worker_template: _GroupTemplate
    startup_policy: str = ""


def _leader_worker_set(spec: object, notes: Mapping[str, str]) -> Iterator[PodSet]:
    given, exclusive = convert(spec, _LeaderWorkerSet), notes.get(LWS_EXCLUSIVE, "")
    group, waits = given.leader_worker_template, exclusive or given.startup_policy == "LeaderReady"
    yield PodSet(LEADER, 1, group.leader_template or group.worker_template, 1, {}, 1, exclusive)
    workers, after = group.size - 1, _Waits({LEADER: "Ready"} if waits else {})
    yield PodSet(WORKER, workers, group.worker_template, workers, after, 1, exclusive)


class _RayGroup(KubeStruct):
    template: Json
    group_name: str = RAY_HEAD
    replicas: int | None = None
    min_replicas: int = 0
    max_replicas: int = 2**31
    num_of_hosts: int = 1
    suspend: bool = False


class _RayCluster(KubeStruct):
    head_group_spec: _RayGroup
    worker_group_specs: tuple[_RayGroup, ...] | None = None
    enable_in_tree_autoscaling: bool = False


def _ray_cluster(spec: object, notes: Mapping[str, str]) -> Iterator[PodSet]:
    given = convert(spec, _RayCluster)
    yield PodSet(RAY_HEAD, 1, given.head_group_spec.template, 1)
    for group in given.worker_group_specs or ():
        hosts = 0 if group.suspend else max(1, group.num_of_hosts)
        replicas = min(max(group.replicas or 0, group.min_replicas), group.max_replicas)
        needed = min(group.min_replicas, replicas) if given.enable_in_tree_autoscaling else replicas
        yield PodSet(group.group_name, replicas * hosts, group.template, needed * hosts)


class _RayOwner(KubeStruct):
    ray_cluster_spec: Json | None = None
    ray_cluster_config: Json | None = None


def _ray_owner(spec: object, notes: Mapping[str, str]) -> Iterator[PodSet]:
    given = convert(spec, _RayOwner)
    if cluster := given.ray_cluster_spec or given.ray_cluster_config:
        yield from _ray_cluster(cluster, notes)


class _Replicas(KubeStruct):
    template: Json = field(default_factory=dict)
    replicas: int = 1
    name: str = ""
    min_available: int | None = None


class _Elastic(KubeStruct):
    min_replicas: int | None = None


class _Scheduling(KubeStruct):
    min_available: int | None = None


class _RunPolicy(KubeStruct):
    scheduling_policy: _Scheduling | None = None


class _KubeflowJob(KubeStruct):
    elastic_policy: _Elastic | None = None
    enable_dynamic_worker: bool = False
    run_policy: _RunPolicy = field(default_factory=_RunPolicy)


def _kubeflow(spec: object, notes: Mapping[str, str]) -> Iterator[PodSet]:
    """Each kind has its own name for the replicas, as in `pytorchReplicaSpecs`."""
    given, fields = convert(spec, _KubeflowJob), convert(spec, Json)
    written: Json = next((v for key, v in fields.items() if key.endswith("ReplicaSpecs")), {})
    roles = {name.lower(): each for name, each in convert(written, dict[str, _Replicas]).items()}
    others = sum(each.replicas for name, each in roles.items() if name != WORKER)
    least = (
        (given.run_policy.scheduling_policy and given.run_policy.scheduling_policy.min_available)
        or (given.elastic_policy and given.elastic_policy.min_replicas)
        or (given.enable_dynamic_worker and others + 1)
    )
    for name, each in roles.items():
        needed = 0 if name == "evaluator" else each.replicas
        if name == WORKER and least:
            needed = min(needed, max(0, least - others))
        # An MPI launcher may be made only once the workers are ready.
        after = _Waits({WORKER: "Ready"} if name == "launcher" else {})
        yield PodSet(name, each.replicas, each.template, needed, after)


class _VolcanoJob(KubeStruct):
    tasks: tuple[_Replicas, ...] = ()


def _volcano_job(spec: object, notes: Mapping[str, str]) -> Iterator[PodSet]:
    for task in convert(spec, _VolcanoJob).tasks:
        needed = task.replicas if task.min_available is None else task.min_available
        yield PodSet(task.name, task.replicas, task.template, needed)


_READERS: dict[tuple[str, str], Callable[[object, Mapping[str, str]], Iterator[PodSet]]] = {
    ("batch", "Job"): _job,
    ("batch.volcano.sh", "Job"): _volcano_job,
    ("jobset.x-k8s.io", "JobSet"): _job_set,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
    ("ray.io", "RayCluster"): _ray_cluster,
    ("ray.io", "RayJob"): _ray_owner,
    ("ray.io", "RayService"): _ray_owner,
    ("kai.alibabacloud.com", "TrainingJob"): _kubeflow,
    **{("kubeflow.org", kind): _kubeflow for kind in KUBEFLOW_KINDS},
}
