"""Builders of workloads and PodGroups, as their authors write them. Any pod is a template."""

from tests.support.manifests import pod

VOLCANO, KAI = "scheduling.volcano.sh/v1beta1", "scheduling.run.ai/v2alpha2"


def named(version, kind, name, spec, labels=None, annotations=None):
    metadata = {"name": name, "namespace": "default", "uid": f"uid-{name}"}
    metadata |= {"labels": labels or {}, "annotations": annotations or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def batch_job(template, name="job", **metadata):
    return named("batch/v1", "Job", name, {"template": template}, **metadata)


def stateful_set(name):
    return named("apps/v1", "StatefulSet", name, {"template": pod(gpu=1)})


def job_set(*templates, **metadata):
    jobs = [{"name": f"r{n}", "template": {"spec": {"template": t}}} for n, t in enumerate(templates)]  # fmt: skip
    return named("jobset.x-k8s.io/v1alpha2", "JobSet", "set", {"replicatedJobs": jobs}, **metadata)


def leader_worker_set(leader, worker):
    spec = {"leaderWorkerTemplate": {"size": 2, "leaderTemplate": leader, "workerTemplate": worker}}
    return named("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "lws", spec)


def ray_cluster(head, *workers, **metadata):
    groups = [{"groupName": f"g{n}", "replicas": 2, "template": t} for n, t in enumerate(workers)]
    spec = {"headGroupSpec": {"template": head}, "workerGroupSpecs": groups}
    return named("ray.io/v1", "RayCluster", "ray", spec, **metadata)


def mpi_job(launcher, worker, **policy):
    roles = {"Launcher": {"template": launcher}, "Worker": {"template": worker, "replicas": 2}}
    spec = {"mpiReplicaSpecs": roles, "runPolicy": {"schedulingPolicy": policy}}
    return named("kubeflow.org/v2beta1", "MPIJob", "mpi", spec)


def volcano_job(template, **spec):
    spec |= {"schedulerName": "volcano", "tasks": [{"name": "t", "template": template}]}
    return named("batch.volcano.sh/v1alpha1", "Job", "vc", spec)


def train_job(template, **metadata):
    spec = {"trainer": {"resourcesPerNode": template["spec"]["containers"][0]["resources"]}}
    return named("trainer.kubeflow.org/v1alpha1", "TrainJob", "train", spec, **metadata)


def pod_group(version=VOLCANO, annotations=None, **spec):
    return named(version, "PodGroup", "g", {"minMember": 2} | spec, annotations=annotations)
