"""Writes to a pod. They name its UID, so they never reach a new pod of the same name."""

import time
from collections.abc import Mapping
from urllib.parse import quote

from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.times import timestamp

NUDGE_ANNOTATION = "gpubus.io/nudge"


async def annotate(
    client: KubeClient, key: str, uid: str, annotations: Mapping[str, str | None]
) -> None:
    """`key` is `namespace/name`. None removes an annotation."""
    patch = {"metadata": {"uid": uid, "annotations": annotations}}
    await client.call("PATCH", pod_path(*key.split("/", 1)), patch)


async def touch(client: KubeClient, key: str, uid: str) -> None:
    """Give the pod a new version."""
    await annotate(client, key, uid, {NUDGE_ANNOTATION: str(time.time_ns())})


def passing(error: ApiError) -> bool:
    """The API server was out of reach or busy, which says nothing of whether it allows an edit."""
    return error.status in (None, 429, 502, 503, 504)


async def evict(client: KubeClient, key: str, uid: str, *, dry_run: bool) -> None:
    """Raises ApiError: 429 if a disruption budget refuses, and 409 for another UID."""
    namespace, name = key.split("/", 1)
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name},
        "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else []},
    }
    await client.call("POST", pod_path(namespace, name) + "/eviction", eviction)


async def record_event(
    client: KubeClient,
    about: Mapping[str, str | None],
    kind: str,
    reason: str,
    message: str,
    related: str | None = None,
) -> None:
    """`about` is an object reference, `kind` is Normal or Warning, and `related` a pod's UID."""
    now = timestamp()
    event = {
        "metadata": {"generateName": "gpubus-"},
        "involvedObject": {"apiVersion": "v1", **about},
        "related": related and {"apiVersion": "v1", "kind": "Pod", "uid": related},
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": "gpubus"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    namespace = quote(about.get("namespace") or "default", safe="")
    await client.call("POST", f"/api/v1/namespaces/{namespace}/events", event)


def pod_reference(key: str, uid: str | None) -> dict[str, str | None]:
    namespace, name = key.split("/", 1)
    return {"kind": "Pod", "namespace": namespace, "name": name, "uid": uid}
