"""`gpubus defrag`. It marks cards on their Nodes, and the leader evicts."""

import asyncio
import time
from typing import Annotated, Literal

import typer

from consumers.api.emptying import DefragPlan
from gpubus.cli.cordon import edit_nodes
from gpubus.cli.options import flag
from gpubus.cli.output import TABLES, Output, Report
from gpubus.cli.viewing import AccessFlags
from gpubus.client.discovery import Access
from gpubus.render.emptying import draw_defrag
from gpubus.render.format import place, printable
from pipeline.cordon import BEING_EMPTIED, EMPTY_PREFIX, FORCED
from pipeline.errors import GpubusError

EVERY_S = 0.5
_SEEN_WITHIN_S = 15.0
"""A mark that has not shown by then has come and gone between two reads."""
Timeout = Annotated[float, flag("timeout-seconds", "Stop waiting after so long.", min=0)]


async def defrag(
    access: AccessFlags,
    apply: Annotated[bool, flag("apply", "Make the moves, and wait for them.")] = False,
    goal: Annotated[
        Literal["cards", "nodes"], flag("goal", "What to empty; an autoscaler needs nodes.")
    ] = "cards",
    force: Annotated[bool, flag("force", "Move pods that are not marked movable, too.")] = False,
    timeout_s: Timeout = 600,
    output: Output = "table",
) -> None:
    """Show the moves of pods that would empty whole cards or nodes, or make them."""
    path = f"/v1/defrag?goal={goal}&force={str(force).lower()}"
    plan = await (await access.server()).fetch(path, DefragPlan, timeout_s=120)
    Report(plan, lambda page: draw_defrag(page, plan, goal, applying=apply)).print(output)
    if apply and plan.frees:
        await _apply(access, plan, goal + FORCED * force, timeout_s, output)


async def _apply(access: Access, plan: DefragPlan, text: str, wait_s: float, output: str) -> None:
    marks: dict[str, dict[str, str | None]] = {}
    for each in plan.frees:
        marks.setdefault(each.node, {}).update({EMPTY_PREFIX + uuid: text for uuid in each.uuids})
    await edit_nodes(access, marks)
    moving = {f"{move.namespace}/{move.name}" for move in plan.items}
    deadline, waiting, marked, failed = time.monotonic() + wait_s, plan.frees, set[str](), []
    seen_by = time.monotonic() + _SEEN_WITHIN_S
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(EVERY_S)
        nodes = await (await access.server()).nodes()
        cards = {card.uuid: card for node in nodes for card in node.gpus}
        marked |= {uuid for uuid, card in cards.items() if card.cordon == BEING_EMPTIED}
        for each in list(waiting):
            own = [cards[uuid] for uuid in each.uuids if uuid in cards]
            stayed = moving.intersection(pod for card in own for pod in card.pods)
            begun = not stayed or marked.issuperset(each.uuids) or time.monotonic() > seen_by
            if begun and all(card.cordon != BEING_EMPTIED for card in own):
                waiting = [other for other in waiting if other is not each]
                failed += sorted(stayed)
                say(f"{'kept' if stayed else 'emptied'} {place(each.node, each.gpus)}", output)
    if waiting:
        names = ", ".join(place(each.node, each.gpus) for each in waiting)
        raise GpubusError(f"not yet emptied: {names}; the moves go on, see gpubus top node")
    if failed:
        raise GpubusError(f"not moved: {', '.join(failed)}; run gpubus defrag again to see why")


def say(text: str, output: str) -> None:
    """Beside JSON or YAML, progress goes to stderr."""
    typer.echo(printable(text), err=output not in TABLES)
