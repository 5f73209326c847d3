"""`gpubus jobs` and `gpubus serving`. They need only the API server."""

from functools import partial
from typing import Annotated

import typer

from gpubus.cli.listing import NAMES, Columns, ListFlags
from gpubus.cli.options import flag
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
from gpubus.render.why import draw_workload
from gpubus.render.workloads import draw_job, draw_jobs, draw_serving, draw_servings
from gpubus.workloads.choosing import MissingError, choose_jobs, choose_servings
from gpubus.workloads.jobs import Job
from gpubus.workloads.past import gone_answer, last_evictions, past_of, words_for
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
    access = viewing.access
    try:
        found = await choose_jobs(access, scope, name, kind)
    except MissingError:
        if not (
            name and scope.namespace and (gone := await gone_answer(access, scope.namespace, name))
        ):
            raise
        return Report({"items": [], "timeline": gone.timeline}, partial(draw_workload, answer=gone))
    if name:
        past = await past_of(access, found[0].namespace, words_for(found[0]))
        data = {"items": found} | ({"timeline": past} if past else {})
        return Report(data, lambda page: draw_job(page, found[0], past or ()))
    found = listing.sorted(listing.matching(found, lambda job: job.labels), JOBS)
    evicted = await last_evictions(access, scope, found) if found else {}
    listed = {"items": found} | ({"evicted": evicted} if evicted else {})
    return listing.report(listed, len(found), lambda page: draw_jobs(page, found, scope, evicted))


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
