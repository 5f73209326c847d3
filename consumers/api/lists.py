"""The read API over HTTP."""

from collections.abc import AsyncIterator, Iterable
from operator import attrgetter

from aiohttp import web

from consumers.api.items import NodeItem, PodItem
from consumers.api.models import node_item, pod_item
from consumers.state.changes import Changes
from consumers.state.gang_reasons import GangReasons
from consumers.state.view import View
from consumers.watch.hub import Hub
from consumers.watch.ready import LongList
from consumers.watch.stream import WatchFormat
from consumers.watch.table import Source, pods_on
from pipeline.slices import sliced_in_order


class NodeItems(Source[NodeItem]):
    def everything(self) -> Iterable[str]:
        return self.view.names()

    def touched(self, changes: Changes) -> Iterable[str]:
        return changes.nodes | changes.sampled

    def render(self, group: str) -> dict[str, NodeItem]:
        view = self.view
        return {group: node_item(view, view.node(group))} if view.has_node(group) else {}


class PodItems(Source[PodItem]):
    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._gang_reasons = GangReasons(view)

    def everything(self) -> Iterable[str]:
        return self.view.pods

    def touched(self, changes: Changes) -> Iterable[str]:
        gangs = changes.gangs.union(filter(None, map(self.view.gangs.name_of, changes.pods)))
        fellows = self._gang_reasons.recount(gangs)
        return changes.pods.union(fellows, pods_on(self.view, changes.nodes | changes.sampled))

    def render(self, group: str) -> dict[str, PodItem]:
        pod = self.view.pods.get(group)
        return {group: pod_item(self.view, self._gang_reasons.current(pod))} if pod else {}


def _nodes(view: View) -> LongList:
    return LongList(NodeItems(view).in_slices())


def _pods(view: View) -> LongList:
    async def items() -> AsyncIterator[PodItem]:
        musters = GangReasons(view)
        async for listed in sliced_in_order(view.pods.values(), attrgetter("namespace", "name")):
            if pod := view.pods.get(listed.uid):
                yield pod_item(view, musters.current(pod))

    return LongList(items())


def watch_routes(hub: Hub) -> list[web.RouteDef]:
    """The two lists, which can also be watched while the hub runs."""
    return [
        web.get("/v1/nodes", hub.handler(_nodes, NodeItems, WatchFormat())),
        web.get("/v1/pods", hub.handler(_pods, PodItems, WatchFormat())),
    ]
