"""What `gpubus report` prints."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from consumers.accounting.report import LABEL, NO_OWNERS, Item, Unknown
from gpubus.client.bill import HOURS, SPLIT, Bill, totals
from gpubus.render.format import UNKNOWN, clock, printable
from gpubus.render.grid import Grid, Page

_SPANS_SHOWN = 10
_CAUSES = {
    "no-records": "the accounts have no records of it, so pods that ended in it are missing",
    "not-watched": "no server was watching, so pods that were deleted in it may lack hours",
    NO_OWNERS: "an older release kept the accounts, so its hours count as borrowed, by namespace "
    "and pod, and for no user",
}
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NOT_TEXT = re.compile(
    rf"\s*[=+\-@].*|true|false|\d[\d.,/: e+-]*(?:[ap]m?)?|[\d./ -]*{_MONTH}[./ -]*\d[\d./ -]*"
    rf"|\d+[./ -]*{_MONTH}",
    re.IGNORECASE | re.DOTALL,
)
"""What a spreadsheet would take for a formula, a truth value, a number or a date."""


def draw_bill(page: Page, bill: Bill, by: Sequence[str], selector: str) -> None:
    namespaces = bill.namespaces or []
    only = f", only namespace{'s' * (len(namespaces) > 1)} {', '.join(namespaces)}" * bool(
        namespaces
    )
    only += f", only pods with {selector}" if selector else ""
    page.say(f"{clock(bill.since)} to {clock(bill.until)}, {bill.timezone}{only}", "bold")
    split = any(item.get("guaranteed_gpu_hours") for item in bill.items)
    figures = ["GPU-HOURS", *(["GUARANTEED", "BORROWED"] if split else []), "MEASURED", "USED"]
    if bill.currency is not None:
        figures.append(f"COST {bill.currency}".strip())
    keys, roots = list(by), [item for item in bill.items if not item.get("parent")]
    if nested := len(roots) < len(bill.items):
        keys.insert(keys.index("team") + 1, "parent")
    grid = Grid(*(key.removeprefix(LABEL).upper() for key in keys), *figures, right=figures)
    for item in bill.items:
        grid.add(*(str(item[key] or "-") for key in keys), *_figures(item, split=split))
    if len(bill.items) > 1:
        total = _figures(totals(roots), split=split)
        grid.add("total", *[""] * (len(keys) - 1), *total, style="bold")
    page.table(grid)
    if nested:
        page.say("A team's row includes its children's hours. The total counts them once.")
    if not bill.items:
        page.say("No GPU time is on record for that span.")
    for text in warnings(bill):
        page.say(text, "yellow", indent=2)


def warnings(bill: Bill) -> Iterator[str]:
    yield from _unknown_spans(bill.unknown)
    if bill.unsized_pod_hours:
        yield (
            f"Not counted: {bill.unsized_pod_hours:.3g} pod-hours on cards or devices "
            "whose size the server never knew."
        )
    if bill.unpriced_models:
        models = ", ".join(model or "cards of unknown model" for model in bill.unpriced_models)
        yield f"The price file has no row for {models}; add one, or a row for *."
    if bill.malformed:
        yield f"{bill.malformed} record(s) on the topic are no accounts, and were skipped."


def _unknown_spans(spans: Sequence[Unknown]) -> Iterator[str]:
    longest = sorted(spans, key=lambda each: each.since - each.until)[:_SPANS_SHOWN]
    for each in sorted(longest, key=lambda each: each.since):
        label = each.reason.removeprefix(LABEL)
        cause = _CAUSES.get(each.reason) or (
            f"the label {label} was not recorded; give the server --account-label {label}"
        )
        yield f"Incomplete from {clock(each.since)} to {clock(each.until)}: {cause}."
    if len(spans) > len(longest):
        yield f"{len(spans) - len(longest)} shorter span(s) are incomplete too; -o json lists all."


def csv_text(bill: Bill, by: Sequence[str]) -> str:
    """Each row says its span and whether it is complete, so the file can stand alone."""
    figures = [*HOURS, *(["cost"] if bill.currency is not None else [])]
    complete = not (bill.unknown or bill.unsized_pod_hours or bill.malformed)
    span = [each.isoformat(timespec="seconds") for each in (bill.since, bill.until)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = [*by, "parent"] if "team" in by else by
    writer.writerow([*names, *figures, "from", "to", "complete", *SPLIT])
    for item in bill.items:
        keys = (item[key] if key == "day" else _as_text(str(item[key] or "")) for key in names)
        numbers, split = _numbers(item, figures), _numbers(item, SPLIT)
        writer.writerow([*keys, *numbers, *span, "yes" if complete else "no", *split])
    return text.getvalue()


def utc_span(since: datetime, until: datetime) -> str:
    return f"from {clock(since.astimezone(UTC))} to {clock(until.astimezone(UTC))} UTC"


def _as_text(cell: str) -> str:
    return printable(f"'{cell}" if _NOT_TEXT.fullmatch(cell) else cell)


def _numbers(item: Item, keys: Sequence[str]) -> list[str]:
    return ["" if item.get(key) is None else f"{item[key]:.6f}" for key in keys]


def _figures(item: Item, *, split: bool) -> list[str]:
    booked, measured, used = (item[key] for key in HOURS)
    part = float(measured or 0) / float(booked or 1)
    cells = [f"{item[key]:,.3f}" for key in ("gpu_hours", *(SPLIT if split else ()))]
    cells += [f"{part:.0%}", UNKNOWN if used is None else f"{used:,.3f}"]
    if "cost" in item:
        cells.append(UNKNOWN if item["cost"] is None else f"{item['cost']:,.2f}")
    return cells
