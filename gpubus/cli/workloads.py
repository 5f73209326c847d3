"""`gpubus jobs` and `gpubus serving`. They read the API server alone."""

from typing import Annotated

import typer

from gpubus.cli.options import flag
from gpubus.cli.viewing import Viewing, with_view_flags

JobName = Annotated[str | None, typer.Argument(help="Show this job with its pods.")]
JobType = Annotated[str | None, flag("type", "Only this trainer, such as tfjob or job.", "-T")]


@with_view_flags
def jobs(viewing: Viewing, name: JobName = None, kind: JobType = None) -> None:
    """Show training jobs and plain Jobs, with their GPUs."""
    from gpubus.cli.showing import Report
    from gpubus.render.workloads import draw_job, draw_jobs
    from gpubus.workloads.choosing import choose_jobs

    scope, name = viewing.locate(name)

    async def read() -> Report:
        found = await choose_jobs(viewing.access, scope, name, kind)
        if name:
            return Report({"items": found}, lambda page: draw_job(page, found[0]))
        return Report({"items": found}, lambda page: draw_jobs(page, found, scope))

    viewing.show(read)


@with_view_flags
def serving(
    viewing: Viewing,
    name: Annotated[str | None, typer.Argument(help="Show this one with its pods.")] = None,
    kind: Annotated[str | None, flag("type", "Only this type, such as triton.", "-T")] = None,
    version: Annotated[str | None, flag("version", "Only this version.", "-v")] = None,
) -> None:
    """Show arena's model servers, with their addresses and GPUs."""
    from gpubus.cli.showing import Report
    from gpubus.render.workloads import draw_serving, draw_servings
    from gpubus.workloads.choosing import choose_servings

    scope, name = viewing.locate(name)

    async def read() -> Report:
        found = await choose_servings(viewing.access, scope, name, kind, version)
        if name:
            return Report({"items": found}, lambda page: draw_serving(page, found[0]))
        return Report({"items": found}, lambda page: draw_servings(page, found, scope))

    viewing.show(read)
