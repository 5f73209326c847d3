"""What a replay prints and writes."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gpubus.render.grid import Grid, Page
from gpubus.replay.cluster import Placement
from gpubus.replay.run import Summary
from gpubus.replay.timeline import History
from gpubus.replay.waits import BIG_GPUS, TraceSummary, Waits
from gpubus.replay.workload import Job
from pipeline.errors import UsageError

_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")
_REASONS_SHOWN, _WAITERS_SHOWN = 5, 10


def draw_summaries(page: Page, summaries: Sequence[Summary]) -> None:
    first = summaries[0]
    page.say(f"{first.pods} pod(s) ask for {first.arrived_percent}% of {first.gpus} GPU(s).")
    figures = ("PLACED", "REFUSED", "GPUS", "ALLOCATED", "AT 100% ASKED")
    table = Grid("POLICY", *figures, right=figures)
    reasons = Grid("POLICY", "PODS", "REFUSED BECAUSE", right=("PODS",))
    for each in summaries:
        at_100 = each.allocated_percent_at_100
        table.add(
            each.policy,
            str(each.placed),
            str(each.refused),
            f"{each.allocated_gpus:.2f}",
            f"{each.allocated_percent:.2f}%",
            "-" if at_100 is None else f"{at_100:.2f}%",
        )
        counts = list(each.refusals.items())
        if rest := counts[_REASONS_SHOWN:]:
            counts[_REASONS_SHOWN:] = [("others; see -o yaml", sum(count for _, count in rest))]
        for position, (reason, count) in enumerate(counts):
            reasons.add("" if position else each.policy, str(count), reason)
    page.table(table)
    page.table(reasons)


def draw_waits(page: Page, summaries: Sequence[TraceSummary]) -> None:
    first = summaries[0]
    page.say(
        f"{first.jobs} job(s) on {first.gpus} GPU(s). "
        f"Waits are in hours, and a big job has {BIG_GPUS} GPUs or more."
    )
    figures = ["ENDED", "ALLOCATED", "MEAN WAIT", "P99", "LONGEST", "BIG MEAN", "BIG P99"]
    if evictions := any(each.evictions for each in summaries):
        figures += ["EVICTIONS", "LOST GPU-HOURS"]
    if guarantees := any(each.guaranteed_waits for each in summaries):
        figures.insert(7, "GUARANTEED P99")
    table = Grid("POLICY", *figures, right=tuple(figures))
    reasons = Grid("POLICY", "JOBS", "NEVER ENDED BECAUSE", right=("JOBS",))
    for each in summaries:
        every, big = each.waits, each.big_waits
        hours = (
            every.mean_hours,
            every.p99_hours,
            every.longest_hours,
            big.mean_hours,
            big.p99_hours,
            *([(each.guaranteed_waits or Waits(jobs=0)).p99_hours] if guarantees else ()),
        )
        table.add(
            each.policy,
            str(each.ended),
            f"{each.allocated_percent:.2f}%",
            *("-" if figure is None else f"{figure:.2f}" for figure in hours),
            *((str(each.evictions), f"{each.lost_gpu_hours:.2f}") if evictions else ()),
        )
        for position, (reason, count) in enumerate(each.never_ended.items()):
            reasons.add("" if position else each.policy, str(count), reason)
    page.table(table)
    page.table(reasons)
    page.table(_longest_waiting("TEAM", {each.policy: each.team_waits for each in summaries}))
    page.table(_longest_waiting("USER", {each.policy: each.user_waits for each in summaries}))


def _longest_waiting(title: str, by_policy: Mapping[str, Mapping[str, Waits]]) -> Grid:
    """It is empty where there is nobody to compare with."""
    figures = ("JOBS", "MEAN WAIT", "P99", "LONGEST")
    table = Grid("POLICY", title, *figures, right=figures)
    for policy, waits in by_policy.items():
        names = sorted(waits, key=lambda name: -(waits[name].mean_hours or 0))
        for position, name in enumerate(names[:_WAITERS_SHOWN] if names[1:] else ()):
            own = waits[name]
            hours = (f"{h:.2f}" for h in (own.mean_hours, own.p99_hours, own.longest_hours))
            table.add("" if position else policy, name, str(own.jobs), *hours)
        if rest := names[_WAITERS_SHOWN:]:
            table.remark(f"{len(rest)} more wait less; see -o yaml.", indent=2)
    return table


def write_placements(path: Path, jobs: Sequence[Job], placements: Sequence[Placement]) -> None:
    rows = (
        (_as_text(job.listed.name), placement.node, _cards(placement))
        for job, placement in zip(jobs, placements, strict=True)
    )
    _write(path, ("pod", "node", "gpus"), rows)


def write_schedule(path: Path, histories: Sequence[History]) -> None:
    rows = (
        (_as_text(each.job.name), pod, at.node, _cards(at), round(run.start_s), round(run.end_s))
        for each in histories
        for run in each.runs
        for pod, at in enumerate(run.placements)
    )
    _write(path, ("job", "pod", "node", "gpus", "start_s", "end_s"), rows)


def _cards(placement: Placement) -> str:
    return "|".join(map(str, placement.cards))


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(header)
            writer.writerows(rows)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; check the path") from error


def _as_text(name: str) -> str:
    """A spreadsheet would run it as a formula.

    Unlike in a report, a number stays as it is: traces number their jobs, and programs join
    these rows to the input by name.
    """
    return f"'{name}" if name.startswith(_FORMULA_SIGNS) else name
