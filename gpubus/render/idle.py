"""What `gpubus idle` prints."""

from consumers.api.idle import Idle, IdleNamespaces, IdlePods
from consumers.explain.waste import PodWaste
from gpubus.client.scope import Scope
from gpubus.render.format import UNKNOWN, age, figure
from gpubus.render.grid import Grid, Page


def draw_idle_pods(page: Page, found: IdlePods, scope: Scope) -> None:
    figures = ("GPUS", "IDLE GPU-H", "IDLE FOR", "LOAD", "PEAK/BOOKED MiB")
    grid = Grid("POD", *figures, right=figures)
    for pod in found.items:
        grid.add(
            scope.label(pod.namespace, pod.pod),
            figure(pod.gpus, form=".2f"),
            figure(pod.idle_gpu_hours, form=",.2f"),
            UNKNOWN if pod.idle_seconds is None else _idle_for(pod.idle_seconds),
            figure(pod.mean_load_percent, "%", form=".0f"),
            f"{figure(pod.peak_mib)}/{figure(pod.booked_mib)}",
        )
        if pod.suggested_mib:
            grid.remark(_suggestion(pod), indent=2, style="dim")
    page.table(grid)
    _foot(page, found, len(found.items), scope)


def draw_idle_namespaces(page: Page, found: IdleNamespaces, scope: Scope) -> None:
    figures = ("PODS", "IDLE", "UNKNOWN", "GPUS", "IDLE GPUS", "IDLE GPU-H", "UNUSED MiB")
    grid = Grid("NAMESPACE", *figures, right=figures)
    for each in found.items:
        counts = map(str, (each.pods, each.idle_pods, each.unknown_pods))
        amounts = (f"{n:,.2f}" for n in (each.gpus, each.idle_gpus, each.idle_gpu_hours))
        grid.add(each.namespace, *counts, *amounts, str(each.unused_mib))
    page.table(grid)
    _foot(page, found, len(found.items), scope)


def _foot(page: Page, found: Idle, shown: int, scope: Scope) -> None:
    if not found.matched:
        page.say(scope.none_of("running GPU pod"))
    if found.matched > shown:
        page.say(f"The first {shown} of {found.matched}; --limit shows more.")
    if found.unknown_pods:
        page.say(
            f"The load of {found.unknown_pods} pod(s) is not known, as under MIG or before "
            "a first sample. Such a pod never counts as idle."
        )


def _suggestion(pod: PodWaste) -> str:
    whose = (
        "its peak" if pod.suggestion_pods == 1 else f"the peak of {pod.suggestion_pods} replicas"
    )
    return (
        f"nvidia.com/gpumem: {pod.suggested_mib} would do, "
        f"by {whose} over {age(pod.suggestion_seconds)}"
    )


def _idle_for(seconds: int) -> str:
    return age(seconds) if seconds else "-"
