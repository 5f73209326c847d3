"""What `gpubus history` prints."""

from datetime import date, tzinfo
from itertools import groupby

from consumers.api.accounts import Holders
from consumers.api.history import Entry, History
from consumers.api.timeline import evicts
from gpubus.render.format import UNKNOWN, clock, figure, ranges, short_model
from gpubus.render.grid import Grid, Page
from pipeline.endings import ENDINGS


def draw_history(page: Page, history: History, since: str, zone: tzinfo) -> None:
    """`since` is a duration, or the span in words that begin with `from`."""
    if not history.items:
        when = since if since.startswith("from") else f"in the last {since.removesuffix(' ago')}"
        page.say(f"Nothing that matches was decided {when}; --since looks further.")

    victims = {entry.pod_uid for entry in history.items if evicts(entry)}

    def day_of(entry: Entry) -> date:
        return entry.time.astimezone(zone).date()

    for day, entries in groupby(sorted(history.items, key=day_of), day_of):
        page.say(f"{day}, {zone}", "bold")
        grid = Grid("TIME", "WHAT", "NODE", "GPU", "POD")
        for entry in entries:
            time = f"{entry.time.astimezone(zone):%H:%M:%S}"
            grid.add(time, entry.kind, entry.node or "-", _cards(entry), entry.pod or "-")
            ending = None if entry.pod_uid in victims else ENDINGS.get(entry.cause or "")
            if reason := ". ".join(filter(None, (entry.reason, ending))):
                grid.remark(reason, indent=len(time) + 4, style="dim")
        page.table(grid, spaced=False)
        page.gap()
    if history.matched > len(history.items):
        page.say(f"The newest {len(history.items)} of {history.matched}; --limit shows more.")
    if history.malformed:
        page.say(f"{history.malformed} record(s) on the topic are no decisions, and were skipped.")
    if history.kept_days:
        page.say(
            f"By default, decisions are kept for {history.kept_days} days. "
            "--at and `gpubus report` reach further back."
        )


def draw_holders(page: Page, holders: Holders, zone: tzinfo) -> None:
    page.say(f"At {clock(holders.at.astimezone(zone))}, {zone}", "bold")
    grid = Grid("GPU", "MODEL", "POD", "SHARE", "SINCE", right=["SHARE"])
    for each in holders.items:
        grid.add(
            figure(each.gpu),
            short_model(each.model or UNKNOWN),
            each.pod,
            figure(each.gpu_share, form=".2f"),
            clock(each.started_at.astimezone(zone)) if each.started_at else "-",
        )
    page.table(grid)
    if holders.unknown:
        page.say("The accounts do not cover that time, so pods may be missing.", "yellow")
    elif not holders.items:
        page.say("No pod held it then.")


def _cards(entry: Entry) -> str:
    known = ranges({index for index in entry.gpu_indexes if index is not None})
    return ",".join(filter(None, (known, "?" if None in entry.gpu_indexes else ""))) or "-"
