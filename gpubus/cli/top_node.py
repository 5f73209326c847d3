"""`gpubus top node`."""

from typing import Annotated

import typer

from consumers.api.items import NodeItem
from gpubus.cli.listing import Columns, ListFlags
from gpubus.cli.options import flag
from gpubus.cli.output import Output, Report
from gpubus.cli.viewing import INTERVAL_S, AccessFlags, Interval, Watch
from gpubus.render.format import total
from gpubus.render.nodes import draw_details, draw_nodes, node_status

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
    namespace: Annotated[
        str | None, flag("namespace", "Ignored, as a node is in no namespace.", "-n")
    ] = None,
) -> Report:
    """Show each node's cards and pods, and the pods that wait with their reasons."""
    listing.check(NODES, name)
    client = await access.server()
    nodes = await client.nodes() if name is None else [await client.node(name)]
    nodes = listing.sorted(listing.matching(nodes, lambda each: each.labels), NODES)
    names, whole = {each.name for each in nodes}, name is None and not listing.selector
    listed = await client.pods() if whole or details else []
    pods = [each for each in listed if whole or each.node in names]
    waiting = [each for each in pods if each.state == "waiting"]
    data = {"items": nodes, "waiting": waiting}
    if details:
        data["pods"] = [each for each in pods if each.node]
        return listing.report(data, len(nodes), lambda page: draw_details(page, nodes, pods))
    return listing.report(data, len(nodes), lambda page: draw_nodes(page, nodes, waiting))
