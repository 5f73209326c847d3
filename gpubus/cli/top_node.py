"""`gpubus top node`."""

from typing import Annotated

import typer

from consumers.api.items import NodeItem
from gpubus.cli.listing import Columns, ListFlags
from gpubus.cli.options import flag
from gpubus.cli.output import Output, Report
from gpubus.cli.viewing import INTERVAL_S, AccessFlags, IgnoredNamespace, Interval, Watch
from gpubus.render.format import total
from gpubus.render.free import draw_free
from gpubus.render.grid import Page
from gpubus.render.nodes import draw_details, draw_nodes, node_status
from pipeline.errors import GpubusError

NODES: Columns[NodeItem] = {
    "name": lambda node: node.name,
    "node": lambda node: node.name,
    "status": node_status,
    "model": lambda node: next((gpu.model for gpu in node.gpus), None),
    "gpus": lambda node: len(node.gpus),
    "booked": lambda node: sum(gpu.booked_mib for gpu in node.gpus),
    "used": lambda node: total(gpu.measured_mib for gpu in node.gpus),
}


async def node(
    access: AccessFlags,
    listing: ListFlags,
    name: Annotated[str | None, typer.Argument(help="Show this node alone.")] = None,
    output: Output = "table",
    details: Annotated[bool, flag("details", "Each card's and pod's use.", "-d")] = False,
    watch: Watch = False,
    interval_s: Interval = INTERVAL_S,
    namespace: IgnoredNamespace = None,
) -> Report:
    """Show each node's cards and pods, the pods that wait, and what is free."""
    listing.check(NODES, name)
    client = await access.server()
    nodes = await client.nodes() if name is None else [await client.node(name)]
    nodes = listing.sorted(listing.matching(nodes, lambda each: each.labels), NODES)
    names, whole = {each.name for each in nodes}, name is None and not listing.selector
    listed = await client.pods() if whole or details else []
    pods = [each for each in listed if whole or each.node in names]
    waiting = [each for each in pods if each.state == "waiting"]
    free, unknown = None, ""
    try:
        free = await client.free() if whole else None
    except GpubusError as error:  # It is the leader's answer, and the nodes are any server's.
        unknown = f"What is free is not known: {error}"
    data = {"items": nodes, "waiting": waiting} | ({"free": free} if whole else {})
    if details:
        data["pods"] = [each for each in pods if each.node]

    def draw(page: Page) -> None:
        if details:
            draw_details(page, nodes, pods)
        else:
            draw_nodes(page, nodes, waiting)
        if free:
            page.gap()
            draw_free(page, free)
        elif unknown:
            page.say(unknown, "yellow")

    return listing.report(data, len(nodes), draw)
