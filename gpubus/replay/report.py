"""What a replay prints and writes."""

import csv
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from gpubus.render.nodes import plain, table_of
from gpubus.replay.cluster import Placement
from gpubus.replay.run import Summary
from gpubus.replay.workload import Job
from pipeline.errors import UsageError

_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")
_REASONS_SHOWN = 5


def print_summaries(summaries: Sequence[Summary]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    first = summaries[0]
    console.print(f"{first.pods} pod(s) ask for {first.arrived_percent}% of {first.gpus} GPU(s).\n")
    figures = ("PLACED", "REFUSED", "GPUS", "ALLOCATED", "AT 100% ASKED")
    table = table_of("POLICY", *figures, right=figures)
    reasons = table_of("POLICY", "PODS", "REFUSED BECAUSE", right=("PODS",))
    for each in summaries:
        at_100 = each.allocated_percent_at_100
        table.add_row(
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
            reasons.add_row("" if position else each.policy, str(count), plain(reason))
    console.print(table)
    if reasons.rows:
        console.print()
        console.print(reasons)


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
