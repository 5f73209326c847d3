"""What `gpubus history` prints."""

from itertools import groupby

from consumers.api.history import Entry, History
from gpubus.render.format import ranges
from gpubus.render.grid import Grid, Page


def draw_history(page: Page, history: History, since: str) -> None:
    if not history.items:
        page.say(f"Nothing that matches was decided in the last {since}; --since looks further.")
    for day, entries in groupby(history.items, lambda entry: entry.time.date()):
        page.say(f"{day}, UTC", "bold")
        grid = Grid("TIME", "WHAT", "NODE", "GPU", "POD")
        for entry in entries:
            time = f"{entry.time:%H:%M:%S}"
            grid.add(time, entry.kind, entry.node or "-", _cards(entry), entry.pod or "-")
            if entry.reason:
                grid.remark(entry.reason, indent=len(time) + 4, style="dim")
        page.table(grid, spaced=False)
        page.gap()
    if history.matched > len(history.items):
        page.say(f"The newest {len(history.items)} of {history.matched}; --limit shows more.")
    if history.malformed:
        page.say(f"{history.malformed} record(s) on the topic are no decisions, and were skipped.")


def _cards(entry: Entry) -> str:
    known = ranges({index for index in entry.gpu_indexes if index is not None})
    return ",".join(filter(None, (known, "?" if None in entry.gpu_indexes else ""))) or "-"
