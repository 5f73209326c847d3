"""The flags that say whose pods gpubus takes, for `serve` and `up`."""

from typing import Annotated

from gpubus.cli.options import flag
from pipeline.routing import Routing, RoutingSettings

_PANEL = {"rich_help_panel": "Routing"}

SHARE_NODES = RoutingSettings().share_node_selector
RoutingFlag = Annotated[
    Routing, flag("routing", "Take all GPU pods, or only those that opt in.", **_PANEL)
]
LeaveScheduler = Annotated[
    list[str] | None,
    flag("leave-scheduler", "It keeps its whole-card pods. Repeatable.", metavar="NAME", **_PANEL),
]
MapResource = Annotated[
    list[str] | None,
    flag("map-resource", "Read a resource as another. Repeatable.", metavar="OWN=KNOWN", **_PANEL),
]
ShareNodeSelector = Annotated[
    str, flag("share-node-selector", "The nodes that left-out pods are kept off.", **_PANEL)
]


def routing_settings(
    routing: Routing, leave: list[str] | None, mapped: list[str] | None, share_nodes: str
) -> RoutingSettings:
    return RoutingSettings(
        routing=routing,
        leave_schedulers=tuple(leave or ()),
        resource_map=RoutingSettings.read_map(mapped or ()),
        share_node_selector=share_nodes,
    )
