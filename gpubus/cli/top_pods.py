"""`gpubus top pod` and `top job`."""

from functools import partial
from typing import Annotated

import typer

from consumers.api.items import PodItem
from gpubus.cli.listing import NAMES, Columns, ListFlags
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
from gpubus.cli.workloads import JobName, JobType
from gpubus.render.pods import (
    JobUse,
    Use,
    aged,
    draw_job_pods,
    draw_job_uses,
    draw_pods,
    job_uses,
    pod_age_s,
)
from gpubus.workloads.choosing import choose_jobs
from pipeline.errors import GpubusError

PODS: Columns[PodItem] = {
    **NAMES,
    "pod": lambda pod: pod.name,
    "node": lambda pod: pod.node,
    "booked": lambda pod: Use.of(pod.gpus).booked_mib,
    "used": lambda pod: Use.of(pod.gpus).used_mib,
    "idle": lambda pod: Use.of(pod.gpus).idle_mib,
    "load": lambda pod: Use.of(pod.gpus).utilization_percent,
    "age": pod_age_s,
    "owner": lambda pod: pod.owner,
}
JOB_USES: Columns[JobUse] = {
    "name": lambda each: each.job.name,
    "job": lambda each: each.job.name,
    "namespace": lambda each: each.job.namespace,
    "status": lambda each: each.job.status,
    "booked": lambda each: each.use.booked_mib if each.use else None,
    "used": lambda each: each.use.used_mib if each.use else None,
    "idle": lambda each: each.use.idle_mib if each.use else None,
    "load": lambda each: each.use.utilization_percent if each.use else None,
    "age": lambda each: -each.job.creation_timestamp,
}


async def pod(
    viewing: ViewFlags,
    listing: ListFlags,
    name: Annotated[str | None, typer.Argument(help="Show this pod alone.")] = None,
) -> Report:
    """Show what each GPU pod has booked beside what it uses, the most idle first."""
    listing.check(PODS, name)
    access, (scope, name) = viewing.access, viewing.locate(name)
    listed = await (await access.server()).pods(scope.namespace)
    pods = [each for each in listed if scope.holds(each.namespace) and name in (None, each.name)]
    scope = scope if listed else await access.own(scope)
    if name and not pods:
        raise GpubusError(scope.missing(f"GPU pod named {name}"))
    pods = listing.sorted(listing.matching(pods, lambda each: each.labels), PODS)
    return listing.report(
        {"items": list(map(aged, pods))},
        len(pods),
        lambda page: draw_pods(page, pods, scope, in_order=bool(listing.sort_by)),
    )


async def job(
    viewing: ViewFlags, listing: ListFlags, name: JobName = None, kind: JobType = None
) -> Report:
    """Show what each job has booked beside what it uses. With a name, by pod."""
    listing.check(PODS if name else JOB_USES, name)
    access, (scope, name) = viewing.access, viewing.locate(name)
    jobs = await choose_jobs(access, scope, name, kind)
    jobs = listing.matching(jobs, lambda each: each.labels)
    uses = job_uses(jobs, await (await access.server()).pods(scope.namespace))
    uses = [u for u in uses if name or u.pods or (u.job.gpus and not u.job.ended)]
    if name:
        uses[0].pods = listing.sorted(uses[0].pods, PODS)
        draw = partial(draw_job_pods, job=uses[0], in_order=bool(listing.sort_by))
    else:
        uses = listing.sorted(uses, JOB_USES)
        draw = partial(draw_job_uses, jobs=uses, scope=scope)
    return listing.report({"items": uses}, len(uses), draw)
