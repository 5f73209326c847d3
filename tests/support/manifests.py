"""Builders of pod manifests."""

from datetime import UTC, datetime

import msgspec

from pipeline.kube.objects import Pod

NAMES = {
    "gpu": "nvidia.com/gpu",
    "mem": "nvidia.com/gpumem",
    "percent": "nvidia.com/gpumem-percentage",
    "cores": "nvidia.com/gpucores",
    "gpushare": "aliyun.com/gpu-mem",
}


def container(name="main", *, sidecar=False, **limits):
    resources = {"limits": {NAMES.get(key, key): str(value) for key, value in limits.items()}}
    policy = {"restartPolicy": "Always"} if sidecar else {}
    return {"name": name, "image": "none", "resources": resources} | policy


def pod(name="p", *containers, init=(), annotations=None, on=None, spec=None, **limits):
    """`on` confines the pod to a node through the scheduler. Limits make a single container."""
    spec = {"containers": list(containers) or [container(**limits)]} | (spec or {})
    if init:
        spec["initContainers"] = list(init)
    if on:
        spec["nodeSelector"] = {"kubernetes.io/hostname": on}
    metadata = {"name": name, "namespace": "default", "annotations": dict(annotations or {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def decoded(manifest):
    result = msgspec.convert(manifest, Pod)
    result.metadata.uid = result.metadata.uid or f"uid-{result.metadata.name}"
    return result


def waiter(name, age=0, priority=0, cpu=0, gang=None, size=None, **options):
    """A pod that was created `age` seconds before a `World` began, perhaps as a gang's member."""
    manifest = pod(name, **options)
    manifest["spec"] |= {"priority": priority, "schedulerName": "gpubus"}
    manifest["spec"]["containers"][0]["resources"]["requests"] = {"cpu": str(cpu)}
    stamp = datetime.fromtimestamp(1_800_000_000 - age, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    manifest["metadata"] |= {"creationTimestamp": stamp, "labels": gang_labels(gang, size)}
    return manifest


def gang_labels(name, size):
    key = "pod-group.scheduling.sigs.k8s.io"
    return {f"{key}/name": name, f"{key}/min-available": str(size)} if name else {}
