"""What the server remembers of jobs, for answers that have to do without it if it is away."""

import contextlib
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import urlencode

from msgspec import Struct

from consumers.api.items import Listing
from consumers.api.timeline import Moment, Timeline
from gpubus.client.discovery import Access
from gpubus.client.scope import Scope
from gpubus.workloads.jobs import Job
from gpubus.workloads.kinds import kind_named
from gpubus.workloads.why import WorkloadAnswer
from pipeline.errors import GpubusError
from pipeline.lineage import named_by

_TIMEOUT_S = 5


class Evicted(Struct):
    time: datetime
    pod: str
    reason: str
    jobs: tuple[str, ...] = ()


async def past_of(access: Access, namespace: str, job: str) -> list[Moment] | None:
    """`job` is `kind/name`, or a name of any kind. None if the past cannot be read now."""
    path = "/v1/timeline?" + urlencode({"namespace": namespace, "job": job})
    with contextlib.suppress(GpubusError):
        return (await (await access.server()).fetch(path, Timeline, timeout_s=_TIMEOUT_S)).items
    return None


async def gone_answer(access: Access, namespace: str, job: str) -> WorkloadAnswer | None:
    """For a pod or a workload that no longer exists, if the server remembers it."""
    past = await past_of(access, namespace, job)
    if not past:
        return None
    return WorkloadAnswer(
        workload=f"{namespace}/{job}",
        state="gone",
        summary=f"The namespace {namespace} no longer has {job}.",
        wanted=0,
        created=0,
        bound=0,
        timeline=past,
    )


def past_notes(past: Sequence[Moment] | None) -> list[str]:
    if past is None:
        return ["Its past could not be read in time; `gpubus history --pod` waits longer."]
    return []


async def last_evictions(access: Access, scope: Scope, jobs: Sequence[Job]) -> dict[str, Evicted]:
    """By the job's UID, for those that gpubus has evicted within a day."""
    query = {"namespace": scope.namespace or "", "evicted": "true", "since": 86400, "limit": 1000}
    by_home: dict[str, list[Evicted]] = {}
    with contextlib.suppress(GpubusError):
        server, path = await access.server(), "/v1/history?" + urlencode(query)
        for each in (await server.fetch(path, Listing[Evicted], timeout_s=_TIMEOUT_S)).items:
            by_home.setdefault(each.pod.partition("/")[0], []).append(each)
    found = {}
    for job in (job for job in jobs if job.namespace in by_home):
        named = named_by(words_for(job))
        for each in by_home[job.namespace]:
            if each.time.timestamp() >= job.creation_timestamp and named("", each.jobs):
                found[job.uuid] = each
    return found


def words_for(job: Job) -> str:
    """arena has its own words for some kinds, and there the name alone has to do."""
    kind = kind_named(job.trainer)
    return f"{kind}/{job.name}" if kind else job.name
