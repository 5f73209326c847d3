"""`gpubus top`."""

from functools import partial
from typing import Annotated

import typer

from gpubus.cli.listing import ListFlags
from gpubus.cli.options import AccessFlags, flag
from gpubus.cli.output import Output, Report
from gpubus.cli.viewing import INTERVAL_S, Interval, ViewFlags, Watch
from gpubus.cli.workloads import JobName, JobType
from pipeline.errors import GpubusError


async def node(
    access: AccessFlags,
    listing: ListFlags,
    name: Annotated[str | None, typer.Argument(help="Show this node alone.")] = None,
    output: Output = "table",
    details: Annotated[bool, flag("details", "Each card's and pod's use.", "-d")] = False,
    watch: Watch = False,
    interval_s: Interval = INTERVAL_S,
    namespace: Annotated[
        str | None, flag("namespace", "Ignored, as a node is in no namespace.", "-n")
    ] = None,
) -> Report:
    """Show each node's cards and pods, and the pods that wait with their reasons."""
    from gpubus.cli.columns import NODES
    from gpubus.render.nodes import draw_details, draw_nodes

    listing.check(NODES, name)
    client = await access.server()
    nodes = await client.nodes() if name is None else [await client.node(name)]
    nodes = listing.sorted(listing.matching(nodes, lambda each: each.labels), NODES)
    names, whole = {each.name for each in nodes}, name is None and not listing.selector
    listed = await client.pods() if whole or details else []
    pods = [each for each in listed if whole or each.node in names]
    waiting = [each for each in pods if each.state == "waiting"]
    data = {"items": nodes, "waiting": waiting}
    if details:
        data["pods"] = [each for each in pods if each.node]
        return listing.report(data, len(nodes), lambda page: draw_details(page, nodes, pods))
    return listing.report(data, len(nodes), lambda page: draw_nodes(page, nodes, waiting))


async def pod(
    viewing: ViewFlags,
    listing: ListFlags,
    name: Annotated[str | None, typer.Argument(help="Show this pod alone.")] = None,
) -> Report:
    """Show what each GPU pod has booked beside what it uses, the most idle first."""
    from gpubus.cli.columns import PODS
    from gpubus.render.pods import aged, draw_pods

    listing.check(PODS, name)
    access, (scope, name) = viewing.access, viewing.locate(name)
    listed = await (await access.server()).pods()
    pods = [each for each in listed if scope.holds(each.namespace) and name in (None, each.name)]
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
    from gpubus.cli.columns import JOB_USES, PODS
    from gpubus.render.pods import draw_job_pods, draw_job_uses, job_uses
    from gpubus.workloads.choosing import choose_jobs

    listing.check(PODS if name else JOB_USES, name)
    access, (scope, name) = viewing.access, viewing.locate(name)
    jobs = await choose_jobs(access, scope, name, kind)
    jobs = listing.matching(jobs, lambda each: each.labels)
    uses = job_uses(jobs, await (await access.server()).pods())
    uses = [u for u in uses if name or u.pods or (u.job.gpus and not u.job.ended)]
    if name:
        uses[0].pods = listing.sorted(uses[0].pods, PODS)
        draw = partial(draw_job_pods, job=uses[0], in_order=bool(listing.sort_by))
    else:
        uses = listing.sorted(uses, JOB_USES)
        draw = partial(draw_job_uses, jobs=uses, scope=scope)
    return listing.report({"items": uses}, len(uses), draw)
