"""A console before a server whose answers the test writes, in the API's own types."""

import asyncio
import contextlib
from collections import Counter
from datetime import UTC, datetime, timedelta

from aiohttp import web

from consumers.accounting.report import Report
from consumers.api.history import History
from consumers.api.idle import IdlePods
from consumers.api.items import GpuItem, Listing, NodeItem, OwnRights
from consumers.api.timeline import Moment, Timeline
from consumers.explain.answers import QueueItem
from consumers.explain.standings import Cards, QuotaItem, Standings
from consumers.watch.stream import WatchFormat
from gpubus.client.discovery import Access
from gpubus.console.app import HOST, serving
from pipeline.events import encode
from pipeline.http import json_reply, listening

MARKUP = '<img src=x onerror="document.title=1">&amp;\'"</script>'
NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)
WIRE = WatchFormat()


def card(*teams, **fields):
    usual = {"index": 0, "uuid": "GPU", "model": "NVIDIA H100", "healthy": True, "mig": False}
    usual |= dict.fromkeys(("fault", "fault_id", "cordon", "measured_mib", "utilization_percent"))
    usual |= {"mig_desired": [], "mig_observed": (), "drift": [], "held_mib": 0, "booked_cores": 0}
    usual |= {"usable_mib": 800, "booked_mib": 800 * bool(teams), "free_mib": 800 * (not teams)}
    return GpuItem(**usual | {"teams": teams, "pods": tuple(f"{t}/pod" for t in teams)} | fields)


def node(name, *cards, **fields):
    for index, each in enumerate(cards):
        each.index = index
    usual = {"alive": True, "mode": "share", "refusal": None, "unplaced_cards": 0}
    return NodeItem(name=name, gpus=list(cards), **usual | fields)


def waiting(key, position=1, **fields):
    namespace, _, name = key.partition("/")
    usual = {"kind": "pod", "priority": 0, "pods": 1, "gpus": 1, "waited_seconds": 90}
    usual |= {"state": "waiting", "reason": "no room", "team": namespace}
    return QueueItem(position=position, namespace=namespace, name=name, **usual | fields)


def team(name, guarantee=None, used=0, borrowed=0, **fields):
    usual = {"namespace": "", "kind": "Team", "api_version": "", "namespaces": [], "limits": []}
    usual |= {"waiting_pods": 0, "stopped_pods": 0, "blocked_pods": 0, "problems": []}
    cards = Cards(guarantee=guarantee, used=used, borrowed=borrowed)
    return QuotaItem(name=name, cards=cards, **usual | fields)


def story(*steps):
    """The timeline of two pods, with a step each minute."""
    items = [
        Moment(time=NOON + timedelta(minutes=n), count=2, **each) for n, each in enumerate(steps)
    ]
    return Timeline(namespace="ml", job="w0", items=items, part_of=["job/train"])


def hours(*rows, by="namespace"):
    """Each row is a day of March 2026, a name and its GPU-hours."""
    figures = ("gpu_hours", "measured_gpu_hours", "used_gpu_hours", "borrowed_gpu_hours")
    items = [
        {"day": f"2026-03-{day:02}", by: name, "guaranteed_gpu_hours": 0}
        | dict.fromkeys(figures, amount)
        for day, name, amount in rows
    ]
    return Report(since=NOON.replace(day=1, hour=0), until=NOON, items=items, unknown=[])


class Api:
    """An answer that is a pair is a refusal: its status and its text."""

    def __init__(self):
        self.answers = {
            "rights": OwnRights(user="", namespaces=None),
            "free": Listing([]),
            "queue": Listing([]),
            "quotas": Standings([]),
            "history": History(items=[], matched=0),
            "idle": IdlePods(items=[], matched=0, unknown_pods=0),
            "report": hours(),
            "timeline": story(),
            "why": (404, "it has no pod of that name"),
        }
        self.nodes, self.watches, self.calls, self.queries = {}, [], Counter(), {}
        self.down = False

    def put(self, *nodes):
        for each in nodes:
            self.nodes[each.name] = each
            self.send(WIRE.line("MODIFIED", encode(each)))

    def remove(self, name):
        self.send(WIRE.line("DELETED", encode(self.nodes.pop(name))))

    def send(self, line):
        for watch in self.watches:
            watch.put_nowait(line)

    def fail(self):
        self.down = True
        self.send(None)

    async def answer(self, request):
        route = request.match_info["route"]
        self.calls[route] += 1
        self.queries[route] = request.query
        if self.down:
            return json_reply({"error": "the server stops"}, 503)
        if route == "nodes":
            return await self._watch(request)
        found = self.answers.get(f"{route} by {request.query.get('by')}") or self.answers[route]
        return (
            json_reply({"error": found[1]}, found[0]) if type(found) is tuple else json_reply(found)
        )

    async def _watch(self, request):
        self.watches.append(lines := asyncio.Queue())
        present = [WIRE.line("ADDED", encode(each)) for each in self.nodes.values()]
        lines.put_nowait(b"".join([*present, WIRE.bookmark(len(present))]))
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while line := await lines.get():
                await response.write(line)
        self.watches.remove(lines)
        return response


@contextlib.asynccontextmanager
async def canned_api():
    api, app = Api(), web.Application()
    app.router.add_get("/v1/{route}", api.answer)
    async with listening(app, HOST, 0) as port:
        api.url = f"http://{HOST}:{port}"
        try:
            yield api
        finally:
            api.fail()


def console_of(api, folder):
    return serving(Access(api.url, None, folder), UTC, 0)
