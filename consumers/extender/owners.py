"""Reads the workloads that own a new pod. The pods of one workload share a read."""

import asyncio
import re
from typing import Any

from cachetools import TTLCache
from msgspec import Struct, field

from pipeline.cordon import JOB_DEADLINE_ANNOTATION
from pipeline.gangs import JOB_PODS_ANNOTATION, OWNERS_KEYS
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import attempt
from pipeline.kube.objects import Metadata, Owner
from pipeline.operators import JobSpec
from pipeline.routing.creators import WORKLOADS, controller_of, plural, read_note
from pipeline.routing.people import INHERITED_LABELS, Ancestor
from pipeline.tasks import Outage

_DEEPEST = 4
_READ_S = 2.0
"""For each owner, so that all are read within the 10 s that the API server gives the webhook."""
_KEPT, _KEPT_S = 4096, 10.0
_READS_AT_ONCE = 16
"""Anyone may call the webhook, and binds need the client's other connections."""
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_LONGEST_UID = 253
_JOB = ("batch/v1", "Job")

_Found = tuple[Ancestor, Owner | None] | None


class _Spec(Struct, rename="camel"):
    selector: Any = None
    parallelism: Any = None
    completions: Any = None
    active_deadline_seconds: Any = None


class _Workload(Struct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)


class Owners:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._reads: TTLCache[tuple[str, str], asyncio.Task[_Found]] = TTLCache(_KEPT, _KEPT_S)
        self._turn = asyncio.Semaphore(_READS_AT_ONCE)
        self._outage = Outage(__name__, "reading whose work new pods are")

    async def of(self, pod: Metadata) -> list[Ancestor]:
        """The nearest first, up to one that is gone, of another kind, or cannot be read."""
        ancestors: list[Ancestor] = []
        owner = controller_of(pod)
        while owner and len(ancestors) < _DEEPEST and (path := _path(pod.namespace, owner)):
            if (read := self._reads.get((path, owner.uid))) is None:
                read = self._reads[path, owner.uid] = asyncio.create_task(self._read(path, owner))
            if (found := await asyncio.shield(read)) is None:
                break
            ancestor, owner = found
            ancestors.append(ancestor)
        return ancestors

    async def _read(self, path: str, owner: Owner) -> _Found:
        workload = None
        try:
            with attempt(self._outage):
                async with asyncio.timeout(_READ_S), self._turn:
                    workload = await read_object(self._client, path, _Workload)
        except TimeoutError:
            self._outage.failed(f"no answer within {_READ_S:g} s")
        if workload is None or workload.metadata.uid != owner.uid:
            return None
        labels, selector = workload.metadata.labels or {}, str(workload.spec.selector)
        ancestor = Ancestor(
            group=owner.api_version.partition("/")[0],
            uid=owner.uid,
            creator=read_note(owner.kind, workload.metadata),
            labels={key: labels[key] for key in INHERITED_LABELS if key in labels},
            selects_by=frozenset(key for key in INHERITED_LABELS if key in selector),
            notes=_handed_down(workload, is_job=(owner.api_version, owner.kind) == _JOB),
        )
        return ancestor, controller_of(workload.metadata)


def _handed_down(workload: _Workload, *, is_job: bool) -> dict[str, str]:
    own, spec = workload.metadata.annotations or {}, workload.spec
    notes = {key: own[key] for key in OWNERS_KEYS if key in own}
    if is_job:
        notes[JOB_PODS_ANNOTATION] = str(JobSpec(spec.parallelism, spec.completions).at_once)
    if is_job and spec.active_deadline_seconds:
        notes[JOB_DEADLINE_ANNOTATION] = str(spec.active_deadline_seconds)
    return notes


def _path(namespace: str, owner: Owner) -> str | None:
    group, _, version = owner.api_version.partition("/")
    named = all(map(_NAME.fullmatch, (version, namespace, owner.name)))
    if not named or len(owner.uid) > _LONGEST_UID or owner.kind not in WORKLOADS.get(group, ()):
        return None
    return f"/apis/{group}/{version}/namespaces/{namespace}/{plural(owner.kind)}/{owner.name}"
