"""Servers' books over one bus, on a clock that the test turns."""

import copy
import types
from datetime import UTC, datetime

import msgspec
import pytest

from consumers.accounting.books import Books
from consumers.accounting.finished import FinishedPod
from consumers.accounting.keeper import Keeper
from consumers.accounting.report import read_report
from pipeline.bus.base import Batch, BusError
from pipeline.bus.memory import MemoryBus
from pipeline.events import UsageSnapshot
from pipeline.kube.client import ApiError
from pipeline.topics import Topic
from tests.support.manifests import decoded, pod
from tests.support.quotas import typed
from tests.support.use import start
from tests.support.world import EPOCH_MS, World, card

EPOCH = EPOCH_MS / 1000


class FlakyBus(MemoryBus):
    down = False

    def _check(self):
        if self.down:
            raise BusError("the bus is down")

    async def publish(self, topic, key, value):
        self._check()
        await super().publish(topic, key, value)

    def follow(self, topics, *, history_s=None):
        self._check()
        return super().follow(topics, history_s=history_s)

    @property
    def accounts(self):
        return [record for _, record in self._logs[Topic.ACCOUNTS].values()]

    def keep_accounts(self, kept):
        """Lose all but this slice of them."""
        self._logs[Topic.ACCOUNTS] = dict(list(self._logs[Topic.ACCOUNTS].items())[kept])


class Server:
    def __init__(self, rig, labels):
        self.rig, self.world = rig, World()
        self.world.now = rig.now
        self.world.add_node("a", card(16000, "T4"), card(80000, "H100"))
        if rig.bus.down:
            self.world.tick(reset=True)
        self.books = Books(self.world.view, labels, rig.clock)
        self.keeper = Keeper(self.books, self.world.view, rig.bus, self.finished)
        self.heard = len(rig.bus.accounts)
        for quota in rig.quotas:
            self.world.view.quota_seen(*typed(quota))
        for manifest in rig.running.values():
            self.see(manifest)
        self.books.open()

    async def finished(self):
        if self.world.view.pod_breaks.since is not None:
            raise ApiError("no answer from the API server")
        for manifest in list(self.rig.finished.values()):
            yield msgspec.convert(manifest, FinishedPod)

    def see(self, manifest):
        self.world.view.pod_seen(decoded(manifest), now=self.rig.now)

    async def lead(self):
        self.keeper.take_over()
        await self.round()

    async def round(self, *, reset=False):
        """What the keeper's loops do once a second."""
        if not self.rig.bus.down:
            stored = self.rig.bus.accounts
            await self.keeper.hear(Batch(stored[0 if reset else self.heard :], reset=reset))
            self.heard = len(stored)
        if not self.keeper.restored.is_set():
            await self.keeper.restore()
        await self.keeper.round()


class Rig:
    """Plays the API server and the agent of node `a` to every server."""

    def __init__(self):
        self.now, self.bus, self.servers = 0.0, FlakyBus(), []
        self.running, self.finished, self.quotas = {}, {}, []
        self._scheduler = World(lease_s=1e9)
        self._agent = self._scheduler.add_node("a", card(16000, "T4"), card(80000, "H100"))

    def clock(self):
        return EPOCH + self.now

    def stamp(self, off_s=0):
        return datetime.fromtimestamp(int(self.clock() + off_s), UTC).strftime("%FT%TZ")

    async def boot(self, labels=("team",)):
        server = Server(self, labels)
        if not self.bus.down:
            await server.keeper.restore()
        self.servers.append(server)
        return server

    def apply(self, *quotas):
        self.quotas += quotas
        for server in self.servers:
            for quota in quotas:
                server.world.view.quota_seen(*typed(quota))

    def bind(self, key, *, kubelet_off_s=0, metadata=None, **asked):
        """As `run`, with the API server's stamp."""
        servers, self.servers = self.servers, []
        self.run(key, **asked)
        manifest = self.running[key.partition("/")[2]]
        for field, value in (metadata or {}).items():
            old = manifest["metadata"].get(field)
            manifest["metadata"][field] = old | value if isinstance(old, dict) else value
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": self.stamp()}
        manifest["status"] = {"startTime": self.stamp(kubelet_off_s), "conditions": [scheduled]}
        self.servers = servers
        for server in servers:
            server.see(manifest)

    def finish(self, name, phase="Succeeded", *, kubelet_off_s=0):
        """As `end`, but the pod stays listed."""
        manifest = self.finished[name] = copy.deepcopy(self.running[name])
        state = {"terminated": {"finishedAt": self.stamp(kubelet_off_s)}}
        manifest["status"] |= {"phase": phase, "containerStatuses": [{"state": state}]}
        manifest["metadata"]["uid"] = f"uid-{name}"
        manifest["metadata"]["managedFields"] = [{"subresource": "status", "time": self.stamp()}]
        self.end(name)

    def fail(self, fault="Xid 79", node="a", indexes=(0,)):
        for server in self.servers:
            agent = server.world.agents[node]
            for index in indexes:
                agent.cards[index]["fault"] = fault
            server.world.tick(*agent.everything(server.world.wall_ms))

    def cut_off(self, server):
        self.servers.remove(server)
        server.world.view.pod_breaks.broke(self.clock())

    def relist(self, server):
        for manifest in self.running.values():
            server.see(manifest)
        server.world.view.pods_listed({f"uid-{name}" for name in self.running}, self.now + 1)
        server.world.view.pod_breaks.mended(self.clock(), listed=True)
        self.servers.append(server)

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


@pytest.fixture
async def leader(rig):
    server = await rig.boot()
    await server.lead()
    return server
