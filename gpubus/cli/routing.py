"""The flags that say whose pods gpubus takes."""

from functools import partial
from typing import Annotated

from gpubus.cli.options import flag
from pipeline.routing import Routing, RoutingSettings

_flag = partial(flag, rich_help_panel="Routing")
_DEFAULT = RoutingSettings()


def routing_settings(
    routing: Annotated[
        Routing, _flag("routing", "Take all GPU pods, or only those that opt in.")
    ] = _DEFAULT.routing,
    leave_scheduler: Annotated[
        list[str] | None,
        _flag("leave-scheduler", "It keeps its whole-card pods. Repeatable.", metavar="NAME"),
    ] = None,
    map_resource: Annotated[
        list[str] | None,
        _flag("map-resource", "Read a resource as another. Repeatable.", metavar="OWN=KNOWN"),
    ] = None,
    share_node_selector: Annotated[
        str, _flag("share-node-selector", "The nodes that left-out pods are kept off.")
    ] = _DEFAULT.share_node_selector,
) -> RoutingSettings:
    return RoutingSettings(
        routing=routing,
        leave_schedulers=tuple(leave_scheduler or ()),
        resource_map=RoutingSettings.read_map(map_resource or ()),
        share_node_selector=share_node_selector,
    )
