"""Stands in for a cloud's storage, by making a volume for each claim that would get one there."""

import asyncio
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from msgspec import field

from pipeline.kube.client import ApiError, KubeClient, read_object
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import KubeStruct, Named, Requirements
from pipeline.kube.watch import Callbacks, Watcher
from pipeline.tasks import Outage, supervise

_VOLUMES = "/api/v1/persistentvolumes"
_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
_PROVISIONER = "volume.kubernetes.io/storage-provisioner"
"""Kubernetes writes this on a claim once its class's provisioner is to act."""
_EVERY_S = 1.0
"""A claim waits this long at least, so that a volume of the user's own can take it first."""


class _Spec(KubeStruct):
    access_modes: tuple[str, ...] = ()
    resources: Requirements = field(default_factory=Requirements)
    storage_class_name: str | None = None
    volume_mode: str = "Filesystem"
    volume_name: str = ""
    selector: dict[str, Any] | None = None


class _Claim(Named):
    spec: _Spec


async def provision_volumes(kubeconfig: Path) -> None:
    """Kubernetes' own controller binds them. The volumes hold nothing, and suit every node."""
    unbound: dict[str, _Claim] = {}

    def seen(claim: _Claim) -> None:
        spec, unbound[claim.metadata.uid] = claim.spec, claim
        if spec.volume_name or spec.selector or spec.storage_class_name == "":
            gone(claim)

    def gone(claim: _Claim) -> None:
        unbound.pop(claim.metadata.uid, None)

    async with KubeClient.connect(kubeconfig) as client:
        sink = Callbacks[_Claim](seen, gone, lambda *_: None)
        watch = Watcher(client, "/api/v1/persistentvolumeclaims", _Claim, sink)
        await supervise({"claims": watch.run, "volumes": partial(_serve, client, unbound)})


async def _serve(client: KubeClient, unbound: dict[str, _Claim]) -> None:
    outage = Outage(__name__, "making volumes")
    while True:
        earlier = list(unbound)
        await asyncio.sleep(_EVERY_S)
        for claim in filter(None, map(unbound.get, earlier)):
            try:
                if await _is_due(client, claim):
                    with ignoring(HTTPStatus.CONFLICT):
                        await client.call("POST", _VOLUMES, _volume(claim))
                    unbound.pop(claim.metadata.uid, None)
                outage.over()
            except ApiError as error:
                outage.failed(str(error))


async def _is_due(client: KubeClient, claim: _Claim) -> bool:
    """A class that does not exist here stands for one of the user's real cluster."""
    name = claim.spec.storage_class_name
    if name is None or _PROVISIONER in (claim.metadata.annotations or {}):
        return True
    return await read_object(client, f"{_CLASSES}/{name}", Named) is None


def _volume(claim: _Claim) -> dict[str, Any]:
    meta, spec = claim.metadata, claim.spec
    return {
        "metadata": {"name": f"pvc-{meta.uid}"},
        "spec": {
            "accessModes": spec.access_modes,
            "capacity": spec.resources.requests,
            "claimRef": {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid},
            "hostPath": {"path": f"/simulated/{meta.uid}"},
            "storageClassName": spec.storage_class_name,
            "volumeMode": spec.volume_mode,
        },
    }
