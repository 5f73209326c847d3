"""One node's cards, with their pods and their use."""

from gpubus.console.pages.map import cluster
from gpubus.console.source import Context, Query, Source
from gpubus.render.nodes import notes_of


async def show(source: Source, query: Query) -> Context:
    context = await cluster(source)
    if node := (context["nodes"].value or {}).get(query.get("name", "")):
        [row] = (each for each in context["rows"] if each.name == node.name)
        context |= {
            "held": context["rooms"].get(node.name, {}),
            "row": row,
            "notes": notes_of(node),
        }
    return context | {"node": node}
