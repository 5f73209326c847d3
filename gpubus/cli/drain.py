"""`gpubus drain`. It marks cards on their Nodes, and the leader evicts."""

import asyncio
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated
from urllib.parse import urlencode

from consumers.api.emptying import Drain, DrainItem
from consumers.api.items import GpuItem, Listing
from gpubus.cli.cordon import Cards, Gpus, NodeNames, cards_named, edit_nodes
from gpubus.cli.emptying import EVERY_S, Timeout, say
from gpubus.cli.options import flag
from gpubus.cli.output import TABLES, Output, Report
from gpubus.cli.viewing import AccessFlags, TimeZone
from gpubus.client.discovery import Access
from gpubus.inputs.times import read_future
from gpubus.render.emptying import draw_drain, when
from gpubus.render.format import place
from gpubus.render.nodes import planned_drains
from pipeline.cordon import DRAIN_AT_PREFIX, PlannedDrain, drain_marks
from pipeline.errors import GpubusError
from pipeline.slices import batches
from pipeline.zones import read_zone

_NODES_A_CALL = 20
"""With the longest names, so many fit in the 8 KB of a request's first line."""


async def drain(
    access: AccessFlags,
    nodes: NodeNames,
    gpu: Gpus = None,
    at: Annotated[
        str | None, flag("at", "Begin later, such as 22:00, 'sat 08:00' or 2h.", metavar="TIME")
    ] = None,
    timezone: TimeZone = "UTC",
    reason: Annotated[str, flag("reason", "Shown by gpubus top.")] = "",
    force: Annotated[bool, flag("force", "Evict pods that have no controller, too.")] = False,
    dry_run: Annotated[bool, flag("dry-run", "Only show who would go, and who not.")] = False,
    timeout_s: Timeout = 600,
    output: Output = "table",
) -> None:
    """Cordon nodes' cards, now or later, and evict their pods within the disruption budgets."""
    now = datetime.now(read_zone(timezone))
    start = None if at is None else read_future("--at", at, now)
    cards = await cards_named(access, nodes, gpu)
    job = _Drain(access, cards, gpu, force=force, later=start is not None)
    # This also shows that the server knows what to do, before any card is marked.
    items = await job.tenants() if dry_run or start or len(cards) > 1 else []
    if dry_run:
        notes = [note for node, own in cards.items() for note in planned_drains(node, own)]
        notes += [f"This drain would begin at {when(start, now)}"] if start else []
        _report(items, notes).print(output)
    elif start:
        text = PlannedDrain(int(start.timestamp()), force, reason).text
        marks = {n: {DRAIN_AT_PREFIX + c.uuid: text for c in own} for n, own in cards.items()}
        await edit_nodes(access, marks)
        note = f"The drain of {job.name} begins at {when(start, now)}; {job.undo} cancels it"
        _report(items, [note]).print(output)
    else:
        await job.run(reason, timeout_s, output)


def _report(items: list[DrainItem], notes: list[str]) -> Report:
    return Report(Listing(items), lambda page: draw_drain(page, items, notes))


class _Drain:
    def __init__(
        self, access: Access, cards: Cards, gpu: str | None, *, force: bool, later: bool
    ) -> None:
        self._access = access
        self._cards = cards
        self._gpu = gpu
        self._force = force
        self._later = later
        self.name = ", ".join(place(n, [card.index for card in own]) for n, own in cards.items())
        self.undo = f"gpubus uncordon {' '.join(cards)}"
        if gpu is not None:
            self.undo += f" --gpu {next(iter(cards.values()))[0].index}"

    async def tenants(self) -> list[DrainItem]:
        server, items = await self._access.server(), list[DrainItem]()
        for nodes in batches(self._cards, _NODES_A_CALL):
            uuids = [self._cards[node][0].uuid for node in nodes if self._gpu is not None]
            query = {"node": nodes, "gpu": uuids, "force": str(self._force).lower()}
            found = await server.fetch(f"/v1/drain?{urlencode(query, doseq=True)}", Drain)
            if not found.nodes and (self._later or len(self._cards) > 1):
                raise GpubusError(
                    "the server is too old for --at or several nodes; upgrade it, "
                    "or drain one node at a time"
                )
            items += found.items
        return items

    async def run(self, reason: str, timeout_s: float, output: Output) -> None:
        marks = {node: self._marks(own, reason) for node, own in self._cards.items()}
        await edit_nodes(self._access, marks)
        say(f"cordoned {self.name}", output)
        deadline, left, closed = time.monotonic() + timeout_s, list[DrainItem](), False
        while True:
            # Until the server has seen the cordon, it may yet place a pod there.
            closed = closed or await self._closed()
            before, left = left, await self.tenants()
            _progress(before, left, output)
            if (closed and not left) or time.monotonic() >= deadline:
                break
            await asyncio.sleep(EVERY_S)
        if output not in TABLES:
            _report(left, []).print(output)
        if left:
            raise GpubusError(
                f"{len(left)} pod(s) are still on {self.name}; the drain goes on until {self.undo}"
            )
        whom = "them" if len(marks) > 1 else "it"
        say(f"drained {self.name}; {self.undo} returns {whom} to service", output)

    def _marks(self, cards: list[GpuItem], reason: str) -> Mapping[str, str]:
        cordons = {card.uuid: card.cordon for card in cards}
        return drain_marks(cordons, reason, force=self._force)

    async def _closed(self) -> bool:
        cards = await cards_named(self._access, self._cards, self._gpu)
        return all(card.cordon is not None for own in cards.values() for card in own)


def _progress(before: list[DrainItem], items: list[DrainItem], output: str) -> None:
    there = {(item.namespace, item.name) for item in items}
    for item in before:
        if (item.namespace, item.name) not in there:
            say(f"{item.namespace}/{item.name} is gone; {len(items)} left", output)
    for item in items:
        if item not in before:
            state = "to be evicted" if item.state == "evictable" else item.state
            text = f"{item.namespace}/{item.name} is {state}: {item.reason}"
            say(text.removesuffix(": "), output)
