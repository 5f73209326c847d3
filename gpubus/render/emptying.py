"""What `gpubus defrag` and `gpubus drain` print."""

from collections.abc import Sequence
from datetime import datetime

from consumers.api.emptying import DefragPlan, DrainItem
from gpubus.render.format import age, clock, place
from gpubus.render.grid import Grid, Page


def draw_defrag(page: Page, plan: DefragPlan, goal: str, *, applying: bool) -> None:
    grid, unit = Grid("POD", "FROM", "TO"), goal.removesuffix("s") + "(s)"
    for move in plan.items:
        name = f"{move.namespace}/{move.name}"
        grid.add(name, place(move.node, move.gpus), place(move.to_node, move.to_gpus))
    page.table(grid)
    if plan.items:
        advice = "" if applying else " Give --apply to make them."
        page.say(f"{len(plan.items)} move(s) would empty {len(plan.frees)} {unit}.{advice}")
    else:
        page.say(f"No move would empty a {goal.removesuffix('s')}.")
    for reason, count in sorted(plan.left.items()):
        page.say(f"{count} {unit} cannot be emptied: {reason}.", indent=2)
    page.say(
        f"Scattering now costs up to {plan.scattered_gpus} whole card(s) "
        f"and {plan.scattered_nodes} whole node(s)."
    )


def draw_drain(page: Page, items: Sequence[DrainItem], notes: Sequence[str]) -> None:
    several = len({item.node for item in items}) > 1
    grid = Grid("POD", *["NODE"] * several, "STATE", "REASON")
    for item in items:
        cells = (f"{item.namespace}/{item.name}", *[item.node] * several, item.state)
        grid.add(*cells, item.reason or "-", style="yellow" if item.state == "blocked" else "")
    page.table(grid)
    if not items:
        page.say("No pod is on it.")
    for note in notes:
        page.say(f"{note}.")


def when(moment: datetime, now: datetime) -> str:
    """With the time until then, which shows up a wrong day or time zone."""
    left = age(round(moment.timestamp() - now.timestamp()))
    return f"{clock(moment)} {moment.tzname()}, in {left}"
