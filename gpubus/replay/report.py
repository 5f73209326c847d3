"""What a replay prints and writes."""

import csv
from collections.abc import Sequence
from pathlib import Path

from gpubus.render.grid import Grid, Page
from gpubus.render.nodes import text_console
from gpubus.replay.cluster import Placement
from gpubus.replay.run import Summary
from gpubus.replay.workload import Job
from pipeline.errors import UsageError

_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")
_REASONS_SHOWN = 5


def print_summaries(summaries: Sequence[Summary]) -> None:
    page = Page(text_console())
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
    page.print()


def write_placements(path: Path, jobs: Sequence[Job], placements: Sequence[Placement]) -> None:
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("pod", "node", "gpus"))
            for job, placement in zip(jobs, placements, strict=True):
                cards = "|".join(map(str, placement.cards))
                writer.writerow((_as_text(job.listed.name), placement.node, cards))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; check the path") from error


def _as_text(name: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{name}" if name.startswith(_FORMULA_SIGNS) else name
