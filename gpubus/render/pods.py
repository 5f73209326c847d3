"""The tables of `gpubus top pod` and `top job`. The most idle come first."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from consumers.api.models import PodItem
from gpubus.client.scope import Scope
from gpubus.render.format import figure, ranges
from gpubus.render.grid import Grid, Page
from gpubus.render.usage import Use, describe_total
from gpubus.workloads.jobs import Job

_FIGURES = ("BOOKED", "USED", "IDLE", "LOAD")
_NOTHING = ["-"] * len(_FIGURES)


class JobUse(Struct, kw_only=True):
    job: Job
    use: Use | None
    """None while none of its pods has a booking."""
    pods: list[PodItem]


def job_uses(jobs: Iterable[Job], pods: Iterable[PodItem]) -> list[JobUse]:
    by_uid: Mapping[str, PodItem] = {pod.uid: pod for pod in pods}
    found = []
    for job in jobs:
        own = [by_uid[each.uuid] for each in job.instances if each.uuid in by_uid]
        booked = [pod for pod in own if pod.node]
        gpus = [gpu for pod in booked for gpu in pod.gpus] if all(p.gpus for p in booked) else []
        found.append(JobUse(job=job, use=Use.of(gpus) if booked else None, pods=own))
    return sorted(found, key=lambda each: each.use.rank if each.use else (1, 0))


def draw_pods(page: Page, pods: Sequence[PodItem], scope: Scope) -> None:
    if not pods:
        page.say(scope.none_of("GPU pod"))
        return
    grid = Grid("POD", "NODE", "GPU", *_FIGURES, right=_FIGURES)
    booked = sorted(((Use.of(p.gpus), p) for p in pods if p.node), key=lambda each: each[0].rank)
    for use, pod in booked:
        cards = ranges([gpu.index for gpu in pod.gpus]) or figure(None)
        name = scope.label(pod.namespace, pod.name)
        grid.add(name, pod.node or "", cards, *_figures(use), style=_style(use))
    unplaced = [pod for pod in pods if not pod.node]
    for pod in unplaced:
        grid.add(scope.label(pod.namespace, pod.name), f"({pod.state})", "-", *_NOTHING)
    page.table(grid)
    page.say(describe_total((use for use, _ in booked), "pod"))
    if unplaced:
        page.say(f"{len(unplaced)} pod(s) have no GPU yet; ask `gpubus why POD`.")


def draw_job_uses(page: Page, jobs: Sequence[JobUse], scope: Scope) -> None:
    if not jobs:
        page.say(scope.none_of("unfinished GPU job"))
        return
    grid = Grid("JOB", "STATUS", "PLACED", *_FIGURES, right=("PLACED", *_FIGURES))
    for each in jobs:
        grid.add(
            scope.label(each.job.namespace, each.job.name),
            each.job.status,
            f"{sum(bool(pod.node) for pod in each.pods)}/{len(each.pods)}",
            *(_figures(each.use) if each.use else _NOTHING),
            style=_style(each.use) if each.use else "",
        )
    page.table(grid)
    page.say(describe_total((each.use for each in jobs if each.use), "job"))


def draw_job_pods(page: Page, job: JobUse) -> None:
    page.say(f"{job.job.namespace}/{job.job.name} ({job.job.trainer}) is {job.job.status}.")
    if job.pods:
        draw_pods(page, job.pods, Scope(job.job.namespace))
    else:
        page.say("It has no pod that holds or waits for a GPU.")


def _figures(use: Use) -> list[str]:
    sizes = (use.booked_mib, use.used_mib, use.idle_mib)
    return [*(figure(size, "Mi") for size in sizes), figure(use.utilization_percent, "%")]


def _style(use: Use) -> str:
    if (use.used_mib or 0) > (use.booked_mib or 0):
        return "red"
    return "yellow" if use.mostly_idle else ""
