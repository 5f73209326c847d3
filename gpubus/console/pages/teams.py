"""The tree of teams, and the quotas."""

from functools import partial

from consumers.explain.standings import Standings
from gpubus.console.source import Context, Query, Source
from gpubus.render.quotas import NO_BOUND, quota_grid, with_cards


async def show(source: Source, _: Query) -> Context:
    found = await source.readings.get("teams", partial(source.fetch, "/v1/quotas", Standings))
    items = found.value.items if found.value else []
    teams = with_cards(items)
    figures = (n for t in teams if t.cards for n in (t.cards.guarantee, t.cards.used) if n)
    scale = max((each for each in figures if each < NO_BOUND), default=1)
    return {"found": found, "teams": teams, "scale": scale, "quotas": quota_grid(items)}
