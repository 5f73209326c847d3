"""Servers' books over one bus, on a clock that the test turns."""

import types

import pytest

from consumers.accounting.books import Books
from consumers.accounting.keeper import Keeper
from consumers.accounting.report import read_report
from pipeline.bus.memory import MemoryBus
from pipeline.events import UsageSnapshot
from pipeline.topics import Topic
from tests.support.manifests import decoded, pod
from tests.support.servers import background
from tests.support.use import start
from tests.support.world import EPOCH_MS, World, card

EPOCH = EPOCH_MS / 1000


class Server:
    def __init__(self, rig, labels):
        self.rig, self.world = rig, World()
        self.world.now = rig.now
        self.world.add_node("a", card(16000, "T4"), card(80000, "H100"))
        self.books = Books(self.world.view, labels, rig.clock)
        self.keeper = Keeper(self.books, self.world.view, rig.bus)
        for manifest in rig.running.values():
            self.see(manifest)

    def see(self, manifest):
        self.world.view.pod_seen(decoded(manifest), now=self.rig.now)

    async def lead(self):
        await self.keeper.drop_what_is_stored()
        self.books.writing = True
        await self.keeper.write(closing=True)


class Rig:
    """Plays the API server and the agent of node `a` to every server."""

    def __init__(self):
        self.now, self.bus, self.servers, self.running = 0.0, MemoryBus(), [], {}
        self._scheduler = World(lease_s=1e9)
        self._agent = self._scheduler.add_node("a", card(16000, "T4"), card(80000, "H100"))

    def clock(self):
        return EPOCH + self.now

    async def boot(self, labels=("team",)):
        server = Server(self, labels)
        async with background(server.keeper.run()):
            await server.keeper.restored.wait()
        self.servers.append(server)
        return server

    def run(self, key, model="T4", labels=None, **asked):
        namespace, name = key.split("/")
        manifest = pod(name, annotations={"nvidia.com/use-gputype": model}, **asked)
        manifest["metadata"] |= {"namespace": namespace, "labels": labels}
        self._scheduler.now = self.now
        assert isinstance(self._scheduler.schedule(manifest), dict)
        start(self._scheduler, name)
        self.running[name] = self._scheduler.manifests[name]
        for server in self.servers:
            server.see(self.running[name])

    def end(self, name):
        del self.running[name]
        for world in (self._scheduler, *(server.world for server in self.servers)):
            world.view.pod_gone(f"uid-{name}")

    async def sample(self, *cards, times=1):
        for _ in range(times):
            self.now += 10
            at_ms = int(self.clock() * 1000)
            record = self._agent.record(Topic.USAGE, UsageSnapshot, at_ms, cards=cards)
            await self.bus.publish(Topic.USAGE, "a", record.value)
            for server in self.servers:
                server.world.now = self.now
                server.world.tick(record)

    async def report(self, since=0, until=1e8, by=("namespace",), server=None, **options):
        span, books = (EPOCH + since, EPOCH + until), server and server.books
        return await read_report(self.bus, *span, by, now=self.clock(), books=books, **options)

    async def hours(self, *span, key="gpu_hours", by=("namespace",), **options):
        found = await self.report(*span, by=by, **options)
        return {
            "|".join(str(item[k]) for k in by): item[key] and round(item[key], 4)
            for item in found.items
        }

    async def unknown(self, *span, **options):
        return [
            (
                round(each.since.timestamp() - EPOCH),
                round(each.until.timestamp() - EPOCH),
                each.reason,
            )
            for each in (await self.report(*span, **options)).unknown
        ]


@pytest.fixture
def rig(monkeypatch):
    made = Rig()
    monkeypatch.setattr("pipeline.bus.memory.time", types.SimpleNamespace(time=made.clock))
    return made
