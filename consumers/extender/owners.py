"""Reads a new pod's owners and its PodGroup. The pods of one workload share a read of it."""

import asyncio
import re
from collections.abc import Callable
from typing import TypeVar

from cachetools import TTLCache
from msgspec import Raw, ValidationError, convert

from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import attempt
from pipeline.kube.objects import Metadata, Named, Owner
from pipeline.operators import LWS
from pipeline.pod_groups import POD_GROUP_VERSIONS, PodGroupObject
from pipeline.routing.creators import WORKLOADS, controller_of, plural
from pipeline.routing.kin import Kin, Owning, group_named, read_owner
from pipeline.routing.manifest import Json, read_manifest
from pipeline.tasks import Outage

T = TypeVar("T")

_DEEPEST = 4
_READ_S = 2.0
"""For each owner, so that all are read within the 10 s that the API server gives the webhook."""
_KEPT, _KEPT_S = 4096, 10.0
_READS_AT_ONCE = 16
"""Anyone may call the webhook, and binds need the client's other connections."""
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_LONGEST_UID = 253

_Found = tuple[Owning, Owner | None] | None


class Owners:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._reads: TTLCache[tuple[object, ...], asyncio.Task[_Found]] = TTLCache(_KEPT, _KEPT_S)
        self._turn = asyncio.Semaphore(_READS_AT_ONCE)
        self._outage = Outage(__name__, "reading the owners and PodGroups of new pods")

    async def kin(self, pod: Json) -> Kin:
        """Without whatever is gone or cannot be read."""
        metadata = convert(pod, Named).metadata
        return Kin(*await asyncio.gather(self._owners(metadata), self._group(pod, metadata)))

    async def _owners(self, pod: Metadata) -> list[Owning]:
        owners: list[Owning] = []
        owner = controller_of(pod)
        while owner and len(owners) < _DEEPEST and (path := _path(pod.namespace, owner)):
            if (read := self._reads.get(key := (path, owner.uid, owner.controller))) is None:
                read = self._reads[key] = asyncio.create_task(self._owner(path, owner))
            if (found := await asyncio.shield(read)) is None:
                break
            owning, owner = found
            owners.append(owning)
        return owners

    async def _owner(self, path: str, owner: Owner) -> _Found:
        def found(workload: Json) -> _Found:
            metadata, owning = convert(workload, Named).metadata, read_owner(workload)
            if owner.controller and metadata.uid != owner.uid:
                return None
            ancestor = owning.ancestor._replace(uid=owner.uid)
            return owning._replace(ancestor=ancestor), _above(metadata)

        return await self._read(path, found)

    async def _group(self, pod: Json, metadata: Metadata) -> PodGroupObject | None:
        """It is read for each pod, since nothing shows that a PodGroup was made again or edited."""
        kind, name = group_named(metadata, pod["spec"])
        for api, version in POD_GROUP_VERSIONS.items():
            if api == kind and _NAME.fullmatch(name) and _NAME.fullmatch(metadata.namespace):
                path = f"/apis/{api}/{version}/namespaces/{metadata.namespace}/podgroups/{name}"
                return await self._read(path, lambda item: convert(item, PodGroupObject))
        return None

    async def _read(self, path: str, digest: Callable[[Json], T]) -> T | None:
        found = None
        try:
            with attempt(self._outage):
                async with asyncio.timeout(_READ_S), self._turn:
                    item = await read_object(self._client, path, Raw)
                found = None if item is None else digest(read_manifest(item))
        except TimeoutError:
            self._outage.failed(f"no answer within {_READ_S:g} s")
        except ValidationError as error:
            self._outage.failed(f"{path}: {error}")
        return found


def _above(workload: Metadata) -> Owner | None:
    """A LeaderWorkerSet's workers belong to their leader pod, for which the set itself stands in.

    That reference has the leader's UID, and is told from a real one by being no controller's.
    """
    owner, name = controller_of(workload), (workload.labels or {}).get(f"{LWS}/name")
    if owner and owner.kind == "Pod" and name:
        return Owner("LeaderWorkerSet", owner.uid, name, api_version="leaderworkerset.x-k8s.io/v1")
    return owner


def _path(namespace: str, owner: Owner) -> str | None:
    group, _, version = owner.api_version.partition("/")
    named = all(map(_NAME.fullmatch, (version, namespace, owner.name)))
    if not named or len(owner.uid) > _LONGEST_UID or owner.kind not in WORKLOADS.get(group, ()):
        return None
    return f"/apis/{group}/{version}/namespaces/{namespace}/{plural(owner.kind)}/{owner.name}"
