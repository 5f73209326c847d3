"""`gpubus jobs` and `gpubus serving`. They read the API server alone."""

from typing import Annotated

import typer

from gpubus.cli.listing import NAMES, Columns, ListFlags
from gpubus.cli.options import flag
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
from gpubus.render.workloads import draw_job, draw_jobs, draw_serving, draw_servings
from gpubus.workloads.choosing import choose_jobs, choose_servings
from gpubus.workloads.jobs import Job
from gpubus.workloads.serving import Serving

JobName = Annotated[str | None, typer.Argument(help="Show this job with its pods.")]
JobType = Annotated[str | None, flag("type", "Only this trainer, such as tfjob or job.", "-T")]
JOBS: Columns[Job] = {
    **NAMES,
    "status": lambda job: job.status,
    "trainer": lambda job: job.trainer,
    "duration": lambda job: int(job.duration.removesuffix("s")),
    "gpus": lambda job: job.request_gpus,
    "held": lambda job: job.allocated_gpus,
    "age": lambda job: -job.creation_timestamp,
}
SERVINGS: Columns[Serving] = {
    **NAMES,
    "type": lambda each: each.type,
    "version": lambda each: each.version,
    "status": lambda each: each.status,
    "ready": lambda each: each.available_instances,
    "gpus": lambda each: each.request_gpus,
    "age": lambda each: -each.creation_timestamp,
}


async def jobs(
    viewing: ViewFlags, listing: ListFlags, name: JobName = None, kind: JobType = None
) -> Report:
    """Show training jobs and plain Jobs, with their GPUs."""
    listing.check(JOBS, name)
    scope, name = viewing.locate(name)
    found = await choose_jobs(viewing.access, scope, name, kind)
    if name:
        return Report({"items": found}, lambda page: draw_job(page, found[0]))
    found = listing.sorted(listing.matching(found, lambda job: job.labels), JOBS)
    return listing.report({"items": found}, len(found), lambda page: draw_jobs(page, found, scope))


async def serving(
    viewing: ViewFlags,
    listing: ListFlags,
    name: Annotated[str | None, typer.Argument(help="Show this one with its pods.")] = None,
    kind: Annotated[str | None, flag("type", "Only this type, such as triton.", "-T")] = None,
    version: Annotated[str | None, flag("version", "Only this version.", "-v")] = None,
) -> Report:
    """Show model servers, such as vLLM's or KServe's, with their addresses and GPUs."""
    listing.check(SERVINGS, name)
    scope, name = viewing.locate(name)
    found = await choose_servings(viewing.access, scope, name, kind, version)
    if name:
        return Report({"items": found}, lambda page: draw_serving(page, found[0]))
    found = listing.sorted(listing.matching(found, lambda each: each.labels), SERVINGS)
    return listing.report(
        {"items": found}, len(found), lambda page: draw_servings(page, found, scope)
    )
