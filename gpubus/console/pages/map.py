"""What is free, and every node with its cards."""

import asyncio

from consumers.api.items import Listing
from consumers.explain.answers import QueueItem
from consumers.explain.free_model import FreeModel
from gpubus.console.cluster_map import SHOWS, chosen, held_rooms
from gpubus.console.source import Context, Query, Source


async def show(source: Source, query: Query) -> Context:
    context = await cluster(source)
    rows = context["rows"]
    teams = sorted({team for row in rows for team in row.teams})
    return context | {"teams": teams, "rows": chosen(rows, query), "shows": SHOWS}


async def cluster(source: Source) -> Context:
    nodes, free, queue = await asyncio.gather(
        source.nodes.get(),
        source.listed("/v1/free", Listing[FreeModel]),
        source.listed("/v1/queue", Listing[QueueItem]),
    )
    rooms = held_rooms(free.value or (), queue.value or ())
    rows = source.map.rows(nodes.value or {}, rooms)
    return {"nodes": nodes, "free": free, "queue": queue, "rooms": rooms, "rows": rows}
