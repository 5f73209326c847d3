"""`gpubus drain` and `gpubus defrag`. They mark cards on their Nodes, and the leader evicts."""

import asyncio
import time
from typing import Annotated, Literal
from urllib.parse import urlencode

import typer

from consumers.api.emptying import DefragPlan, DrainItem
from consumers.api.items import Listing
from gpubus.cli.cordon import NodeName, cards_named, edit_node
from gpubus.cli.options import flag
from gpubus.cli.output import TABLES, Output, Report
from gpubus.cli.viewing import AccessFlags
from gpubus.client.discovery import Access
from gpubus.render.emptying import draw_defrag, draw_drain
from gpubus.render.format import place, printable
from pipeline.cordon import BEING_EMPTIED, CORDON_PREFIX, DRAIN, EMPTY_PREFIX, FORCED
from pipeline.errors import GpubusError

_EVERY_S = 0.5
_SEEN_WITHIN_S = 15.0
"""A mark that has not shown by then has come and gone between two reads."""
_Timeout = Annotated[float, flag("timeout-seconds", "Stop waiting after so long.", min=0)]


async def drain(
    access: AccessFlags,
    node: NodeName,
    gpu: Annotated[str | None, flag("gpu", "A card's index or UUID; by default all.")] = None,
    reason: Annotated[str, flag("reason", "Shown by gpubus top.")] = "",
    force: Annotated[bool, flag("force", "Evict pods that have no controller, too.")] = False,
    dry_run: Annotated[bool, flag("dry-run", "Only show who would go, and who not.")] = False,
    timeout_s: _Timeout = 600,
    output: Output = "table",
) -> None:
    """Cordon a node's cards, or one, and evict their pods within the disruption budgets."""
    cards = await cards_named(access, node, gpu)
    name = place(node, [card.index for card in cards])
    asked = {"node": node, "gpu": [card.uuid for card in cards], "force": str(force).lower()}

    async def tenants() -> list[DrainItem]:
        path = f"/v1/drain?{urlencode(asked, doseq=True)}"
        return (await (await access.server()).fetch(path, Listing[DrainItem])).items

    def report(items: list[DrainItem]) -> Report:
        return Report(Listing(items), lambda page: draw_drain(page, items))

    if dry_run:
        report(await tenants()).print(output)
        return
    marks: dict[str, str | None] = {}
    for card in cards:
        earlier = card.cordon if card.cordon != BEING_EMPTIED else None
        marks[CORDON_PREFIX + card.uuid] = reason or earlier or "drained"
        marks[EMPTY_PREFIX + card.uuid] = DRAIN + FORCED * force
    await edit_node(access, node, marks)
    _say(f"cordoned {name}", output)
    deadline, left, closed = time.monotonic() + timeout_s, list[DrainItem](), False
    while True:
        # Until the server has seen the cordon, it may yet place a pod there.
        closed = closed or all(c.cordon is not None for c in await cards_named(access, node, gpu))
        before, left = left, await tenants()
        _progress(before, left, output)
        if (closed and not left) or time.monotonic() >= deadline:
            break
        await asyncio.sleep(_EVERY_S)
    if output not in TABLES:
        report(left).print(output)
    undo = f"gpubus uncordon {node}" + ("" if gpu is None else f" --gpu {cards[0].index}")
    if left:
        raise GpubusError(f"{len(left)} pod(s) are still on {name}; the drain goes on until {undo}")
    _say(f"drained {name}; {undo} returns it to service", output)


def _progress(before: list[DrainItem], items: list[DrainItem], output: str) -> None:
    there = {(item.namespace, item.name) for item in items}
    for item in before:
        if (item.namespace, item.name) not in there:
            _say(f"{item.namespace}/{item.name} is gone; {len(items)} left", output)
    for item in items:
        if item not in before:
            state = "to be evicted" if item.state == "evictable" else item.state
            text = f"{item.namespace}/{item.name} is {state}: {item.reason}"
            _say(text.removesuffix(": "), output)


async def defrag(
    access: AccessFlags,
    apply: Annotated[bool, flag("apply", "Make the moves, and wait for them.")] = False,
    goal: Annotated[
        Literal["cards", "nodes"], flag("goal", "What to empty; an autoscaler needs nodes.")
    ] = "cards",
    force: Annotated[bool, flag("force", "Move pods that are not marked movable, too.")] = False,
    timeout_s: _Timeout = 600,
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
    for node, annotations in marks.items():
        await edit_node(access, node, annotations)
    moving = {f"{move.namespace}/{move.name}" for move in plan.items}
    deadline, waiting, marked, failed = time.monotonic() + wait_s, plan.frees, set[str](), []
    seen_by = time.monotonic() + _SEEN_WITHIN_S
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(_EVERY_S)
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
                _say(f"{'kept' if stayed else 'emptied'} {place(each.node, each.gpus)}", output)
    if waiting:
        names = ", ".join(place(each.node, each.gpus) for each in waiting)
        raise GpubusError(f"not yet emptied: {names}; the moves go on, see gpubus top node")
    if failed:
        raise GpubusError(f"not moved: {', '.join(failed)}; run gpubus defrag again to see why")


def _say(text: str, output: str) -> None:
    """Beside JSON or YAML, progress goes to stderr."""
    typer.echo(printable(text), err=output not in TABLES)
