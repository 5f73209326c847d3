"""The tables of `gpubus top pod` and `top job`. The most idle come first."""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from statistics import fmean
from typing import Self

from msgspec import Struct, structs

from consumers.api.items import PodGpu, PodItem
from gpubus.client.scope import Scope
from gpubus.render.format import age, figure, ranges, total
from gpubus.render.grid import Grid, Page
from gpubus.workloads.jobs import Job

_FIGURES = ("BOOKED", "USED", "IDLE", "LOAD")
_NOTHING = ["-"] * len(_FIGURES)


class Use(Struct, kw_only=True):
    """Booked beside used, for a pod or a job. What is not known is None."""

    booked_mib: int | None
    used_mib: int | None
    idle_mib: int | None
    """Booked and not used. Use beyond one booking does not make up for another that is idle."""
    utilization_percent: int | None
    """The mean over the cards."""

    @classmethod
    def of(cls, gpus: Sequence[PodGpu]) -> Self:
        """Without cards, as until the kubelet has named those it chose, nothing is known."""
        if not gpus:
            return cls(booked_mib=None, used_mib=None, idle_mib=None, utilization_percent=None)
        loads = [gpu.utilization_percent for gpu in gpus]
        return cls(
            booked_mib=sum(gpu.booked_mib for gpu in gpus),
            used_mib=total(gpu.used_mib for gpu in gpus),
            idle_mib=total(map(_idle, gpus)),
            utilization_percent=None if None in loads else round(fmean(x or 0 for x in loads)),
        )

    @property
    def mostly_idle(self) -> bool:
        return 2 * (self.idle_mib or 0) > (self.booked_mib or 0)

    @property
    def rank(self) -> tuple[int, int]:
        """Sorts the most idle first."""
        return -(self.idle_mib or 0), -(self.booked_mib or 0)


def _idle(gpu: PodGpu) -> int | None:
    return None if gpu.used_mib is None else max(0, gpu.booked_mib - gpu.used_mib)


class JobUse(Struct, kw_only=True):
    job: Job
    use: Use | None
    """None while none of its pods has a booking."""
    pods: list[PodItem]


class AgedPod(PodItem, kw_only=True):
    age: str | None
    """In seconds, such as `90s`, as the JSON of `gpubus jobs` has it."""


def pod_age_s(pod: PodItem) -> int | None:
    if pod.created is None:
        return None
    return max(0, int(time.time() - datetime.fromisoformat(pod.created).timestamp()))


def aged(pod: PodItem) -> AgedPod:
    seconds = pod_age_s(pod)
    return AgedPod(**structs.asdict(pod), age=None if seconds is None else f"{seconds}s")


def job_uses(jobs: Iterable[Job], pods: Iterable[PodItem]) -> list[JobUse]:
    by_uid: Mapping[str, PodItem] = {pod.uid: pod for pod in pods}
    found = []
    for job in jobs:
        own = [by_uid[each.uuid] for each in job.instances if each.uuid in by_uid]
        booked = [pod for pod in own if pod.node]
        gpus = [gpu for pod in booked for gpu in pod.gpus] if all(p.gpus for p in booked) else []
        found.append(JobUse(job=job, use=Use.of(gpus) if booked else None, pods=own))
    return sorted(found, key=lambda each: each.use.rank if each.use else (1, 0))


def draw_pods(page: Page, pods: Sequence[PodItem], scope: Scope, *, in_order: bool) -> None:
    """`in_order` keeps the order that is given."""
    if not pods:
        page.say(scope.none_of("GPU pod"))
        return
    grid = Grid("POD", "NODE", "GPU", *_FIGURES, wide=("AGE", "OWNER", "GANG"), right=_FIGURES)
    rows = [(Use.of(pod.gpus), pod) for pod in pods]
    if not in_order:
        rows.sort(key=lambda row: (not row[1].node, row[0].rank))
    for use, pod in rows:
        cards = ranges([gpu.index for gpu in pod.gpus]) or figure(None)
        held = [pod.node, cards, *_figures(use)] if pod.node else [f"({pod.state})", "-", *_NOTHING]
        grid.add(scope.label(pod.namespace, pod.name), *held, *_origin(pod), style=_style(use))
    page.table(grid)
    page.say(_describe_total((use for use, pod in rows if pod.node), "pod"))
    unplaced = [pod for pod in pods if not pod.node]
    if unplaced:
        page.say(f"{len(unplaced)} pod(s) have no GPU yet; ask `gpubus why POD`.")


def draw_job_uses(page: Page, jobs: Sequence[JobUse], scope: Scope) -> None:
    if not jobs:
        page.say(scope.none_of("unfinished GPU job"))
        return
    numbers = ("PLACED", *_FIGURES)
    grid = Grid("JOB", "STATUS", *numbers, wide=("TRAINER", "NODES"), right=numbers)
    for each in jobs:
        grid.add(
            scope.label(each.job.namespace, each.job.name),
            each.job.status,
            f"{sum(bool(pod.node) for pod in each.pods)}/{len(each.pods)}",
            *(_figures(each.use) if each.use else _NOTHING),
            each.job.trainer,
            sorted({pod.node for pod in each.pods if pod.node}) or "-",
            style=_style(each.use) if each.use else "",
        )
    page.table(grid)
    page.say(_describe_total((each.use for each in jobs if each.use), "job"))


def draw_job_pods(page: Page, job: JobUse, *, in_order: bool) -> None:
    page.say(f"{job.job.namespace}/{job.job.name} ({job.job.trainer}) is {job.job.status}.")
    if job.pods:
        draw_pods(page, job.pods, Scope(job.job.namespace), in_order=in_order)
    else:
        page.say("It has no pod that holds or waits for a GPU.")


def _describe_total(uses: Iterable[Use], noun: str) -> str:
    every = list(uses)
    known = [use for use in every if use.used_mib is not None]
    text = f"Booked: {sum(use.booked_mib or 0 for use in every)} MiB."
    if known:
        used, idle = sum(u.used_mib or 0 for u in known), sum(u.idle_mib or 0 for u in known)
        text += f" Used: {used} MiB. Idle: {idle} MiB."
    if unknown := len(every) - len(known):
        text += f" The use of {unknown} {noun}(s) is not known."
    return text


def _origin(pod: PodItem) -> list[str]:
    seconds = pod_age_s(pod)
    return [figure(None) if seconds is None else age(seconds), pod.owner or "-", pod.gang or "-"]


def _figures(use: Use) -> list[str]:
    sizes = (use.booked_mib, use.used_mib, use.idle_mib)
    return [*(figure(size, "Mi") for size in sizes), figure(use.utilization_percent, "%")]


def _style(use: Use) -> str:
    if (use.used_mib or 0) > (use.booked_mib or 0):
        return "red"
    return "yellow" if use.mostly_idle else ""
