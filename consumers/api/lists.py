"""The read API over HTTP."""

from collections.abc import AsyncIterator, Callable, Iterable
from operator import attrgetter

from aiohttp import web
from aiohttp.typedefs import Handler

from consumers.api.items import NodeItem, OwnRights, PodItem
from consumers.api.models import narrowed_node, node_item, pod_item
from consumers.api.throttle import one_by_one
from consumers.explain.sight import EVERYTHING, Sight
from consumers.security.callers import asked_of, caller_of
from consumers.state.changes import Changes
from consumers.state.gang_reasons import GangReasons
from consumers.state.view import View
from consumers.watch.hub import Hub
from consumers.watch.ready import LongList, once_ready
from consumers.watch.stream import WatchFormat
from consumers.watch.table import Source, pods_on
from pipeline.http import json_reply
from pipeline.slices import sliced_in_order


class NodeItems(Source[NodeItem]):
    def everything(self) -> Iterable[str]:
        return self.view.names()

    def touched(self, changes: Changes) -> Iterable[str]:
        return changes.nodes | changes.sampled

    def render(self, group: str) -> dict[str, NodeItem]:
        view = self.view
        return {group: node_item(view, view.node(group))} if view.has_node(group) else {}

    def homes(self, item: NodeItem) -> Iterable[str]:
        keys = (key for gpu in item.gpus for key in (*gpu.pods, *(each.pod for each in gpu.drift)))
        return (key.partition("/")[0] for key in keys if key)

    def narrowed(self, item: NodeItem, sight: Sight) -> NodeItem:
        return narrowed_node(item, sight)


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

    def homes(self, item: PodItem) -> Iterable[str]:
        return (item.namespace,)

    def narrowed(self, item: PodItem, sight: Sight) -> PodItem | None:
        return item if sight.sees(item.namespace) else None


def _nodes(view: View, sight: Sight = EVERYTHING) -> LongList:
    return LongList(narrowed_node(item, sight) async for item in NodeItems(view).in_slices())


def _pods(view: View, sight: Sight = EVERYTHING) -> LongList:
    async def items() -> AsyncIterator[PodItem]:
        musters = GangReasons(view)
        seen = [pod for pod in view.pods.values() if sight.sees(pod.namespace)]
        async for listed in sliced_in_order(seen, attrgetter("namespace", "name")):
            if pod := view.pods.get(listed.uid):
                yield pod_item(view, musters.current(pod))

    return LongList(items())


async def own_rights(request: web.Request) -> web.Response:
    name, sight, _ = caller_of(request)
    names = None if sight.namespaces is None else sorted(sight.namespaces)
    return json_reply(OwnRights(user=name, namespaces=names))


def watch_routes(hub: Hub) -> list[web.RouteDef]:
    """The two lists, which can also be watched while the hub runs."""

    def answer(listing: Callable[[View, Sight], LongList]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            sight = asked_of(request)
            return await once_ready(hub.view, lambda view: listing(view, sight))(request)

        return one_by_one(handle)

    return [
        web.get("/v1/nodes", hub.handler(answer(_nodes), NodeItems, WatchFormat())),
        web.get("/v1/pods", hub.handler(answer(_pods), PodItems, WatchFormat())),
    ]
