"""The queue by team and person. Each stands where its first job does."""

from consumers.api.items import Listing
from consumers.explain.answers import QueueItem
from gpubus.console.source import Context, Query, Source
from gpubus.render.queue import folded

_MOST_ROWS = 400


async def show(source: Source, query: Query) -> Context:
    queue = await source.listed("/v1/queue", Listing[QueueItem])
    sought = query.get("q", "").strip().lower()
    rows = folded([i for i in queue.value or () if sought in f"{i.key} {i.team} {i.user}".lower()])
    teams: dict[str, dict[str, list[list[QueueItem]]]] = {}
    for row in rows[:_MOST_ROWS]:
        teams.setdefault(row[0].team, {}).setdefault(row[0].user, []).append(row)
    return {"queue": queue, "teams": teams, "hidden": sum(map(len, rows[_MOST_ROWS:]))}
