"""What a scrape of `/metrics` costs, and the longest that it keeps the scheduler waiting.

python -m benchmarks.scrape --nodes 1000
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from consumers.api.probes import probe_routes
from consumers.metrics import Metrics
from consumers.state.view import View
from gpubus.cli.running import tune_collector
from gpubus.local.process import HOST, free_port
from pipeline import events
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from pipeline.bus.base import Batch, Record
from pipeline.http import listening
from pipeline.kube.objects import Node, Pod
from pipeline.topics import Topic

CARDS = 8
ROUNDS = 9


class Scene:
    """A view of nodes with a pod on every card."""

    def __init__(self, nodes: int) -> None:
        self.view = View()
        self.names = [f"gpu-node-{number:04}" for number in range(nodes)]
        self._seq = 0
        self.view.nodes_listed(set())
        self.view.pods_listed(set(), 0)
        status = {
            "allocatable": {"nvidia.com/gpu": "384"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        for name in self.names:
            node = {"metadata": {"name": name, "uid": name}, "status": status}
            self.view.node_seen(msgspec.convert(node, Node))
            cards = tuple(
                events.Card(index=i, uuid=_uuid(name, i), model="NVIDIA A10", memory_mib=23028)
                for i in range(CARDS)
            )
            self._fold(Topic.GPUS, events.GpuSnapshot, name, mode="share", cards=cards)
            self._fold(Topic.POD_RESOURCES, events.PodResourcesSnapshot, name, pods=())
            self._fold(Topic.HEARTBEATS, events.Heartbeat, name, gpus_seq=0, pod_resources_seq=0)
            for index in range(CARDS):
                self.bind(name, index, f"{name}-{index}")
            self.measure(name)

    def bind(self, node: str, index: int, uid: str) -> None:
        share = Share(_uuid(node, index), index, 1024, 0)
        booking = Assignment(version=1, containers={"main": (share,)}).to_json()
        container = {"name": "main", "resources": {"limits": {"nvidia.com/gpumem": "1024"}}}
        metadata = {"name": uid, "uid": uid, "namespace": f"team-{self._seq % 50}"}
        pod = {
            "metadata": metadata | {"annotations": {ASSIGNMENT_ANNOTATION: booking}},
            "spec": {"nodeName": node, "containers": [container]},
        }
        self._seq += 1
        self.view.pod_seen(msgspec.convert(pod, Pod), now=0)

    def measure(self, node: str) -> None:
        cards = tuple(
            events.CardUsage(
                uuid=_uuid(node, index),
                memory_used_mib=self._seq % 1000,
                utilization_percent=self._seq % 100,
                temperature_c=60,
                power_w=120,
                pods=(events.PodUsage(uid=f"{node}-{index}", memory_mib=self._seq % 1000),),
            )
            for index in range(CARDS)
        )
        self._fold(Topic.USAGE, events.UsageSnapshot, node, cards=cards)

    def five_seconds(self, binds_on: int) -> None:
        """Half the nodes send a sample, and this many get a pod."""
        for name in self.names[::2]:
            self.measure(name)
        for name in self.names[:binds_on]:
            self.bind(name, 0, f"pod-{self._seq}")
        list(self.view.nodes())  # Placement does this whether or not anyone scrapes.

    def _fold(self, topic: Topic, kind: Callable[..., object], node: str, **fields: object) -> None:
        self._seq += 1
        value = events.encode(kind(node=node, boot_id="run", seq=self._seq, **fields))
        batch = Batch([Record(topic, 0, node.encode(), value, 0)], frozenset({0}), replayed=True)
        self.view.fold(batch, now=0, wall_ms=0)


def _uuid(node: str, index: int) -> str:
    return f"GPU-{hash((node, index)) % 2**64:016x}-{hash((index, node)) % 2**76:019x}"


async def timed_scrape(session: aiohttp.ClientSession, url: str) -> tuple[float, float, float, int]:
    """CPU seconds: on the event loop, in its longest turn and in other threads. Then the size."""
    turns = [0.0]

    async def watch() -> None:
        # Only callbacks that are ready run between two of these, so each gap is one turn.
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.0001)
            turns.append(time.thread_time() - before)

    watcher = asyncio.create_task(watch())
    loop_s, all_s = time.thread_time(), time.process_time()
    async with session.get(url) as reply:
        size = len(await reply.read())
    loop_s, all_s = time.thread_time() - loop_s, time.process_time() - all_s
    watcher.cancel()
    return sum(turn for turn in turns if turn > 0.0001), max(turns), all_s - loop_s, size


async def run(nodes: int) -> None:
    tune_collector()
    scene, app, port = Scene(nodes), web.Application(), free_port()
    metrics = Metrics(scene.view)
    app.add_routes(probe_routes(scene.view, metrics))
    text = b"".join([piece async for piece in metrics.exposition(())])
    series = text.count(b"\ngpubus_")
    print(f"{nodes} nodes of {CARDS} cards: {series} series, {len(text) / 1e6:.1f} MB")
    print("nodes with a bind  loop ms  longest turn ms  thread ms  gzip MB")
    timeout = aiohttp.ClientTimeout(total=60)
    async with (
        listening(app, HOST, port),
        aiohttp.ClientSession(timeout=timeout, auto_decompress=False) as session,
    ):
        for binds_on in (0, nodes // 10, nodes):
            rounds = []
            for _ in range(ROUNDS):
                scene.five_seconds(binds_on)
                rounds.append(await timed_scrape(session, f"http://{HOST}:{port}/metrics"))
            loop_s, turn_s, thread_s, size = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{binds_on:17}  {loop_s * 1000:7.0f}  {turn_s * 1000:15.1f}"
                f"  {thread_s * 1000:9.0f}  {size / 1e6:7.1f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    uvloop.run(run(parser.parse_args().nodes))
