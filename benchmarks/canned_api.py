"""Stands in for the API server of a large cluster: it lists what it was given and takes writes."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from aiohttp import web
from msgspec import Raw

from benchmarks.audit import Json
from pipeline.events import encode

_PAGE = 500
_WATCH_S = 2
"""A watch shows the unbound pods that are new, and ends. The server then opens the next."""


class CannedApi:
    def __init__(self, nodes: Iterable[Json], pods: Iterable[Json]) -> None:
        self._lists = {
            "nodes": [Raw(encode(node)) for node in nodes],
            "pods": [Raw(encode(pod)) for pod in pods],
        }
        self.unbound: dict[str, Json] = {}
        """The pods that can be read one by one, by name."""
        self._shown: set[str] = set()
        self.evicted = asyncio.Event()
        self.app = web.Application()
        self.app.add_routes([web.route("*", "/{path:.*}", self._answer)])

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        last, query = request.path.rpartition("/")[2], request.query
        if query.get("watch"):
            await asyncio.sleep(_WATCH_S)
            new = sorted(self.unbound.keys() - self._shown) if last == "pods" else []
            self._shown.update(new)
            events = (encode({"type": "ADDED", "object": self.unbound[name]}) for name in new)
            return web.Response(body=b"".join(event + b"\n" for event in events))
        if last == "eviction":
            self.evicted.set()
        if request.method != "GET" or last in self.unbound:
            return web.Response(body=encode(self.unbound.get(last, {"metadata": {}})))
        items = self._lists.get(last, [])
        if "spec.nodeName" in query.get("fieldSelector", ""):
            items = [Raw(encode(pod)) for pod in self.unbound.values()]
        start = int(query.get("continue") or 0)
        following = str(start + _PAGE) if start + _PAGE < len(items) else ""
        metadata = {"resourceVersion": "1", "continue": following}
        return web.Response(body=encode({"metadata": metadata, "items": items[start:][:_PAGE]}))


def write_kubeconfig(path: Path, url: str) -> Path:
    config = {
        "current-context": "canned",
        "contexts": [{"name": "canned", "context": {"cluster": "canned"}}],
        "clusters": [{"name": "canned", "cluster": {"server": url}}],
    }
    path.write_bytes(encode(config))
    return path
