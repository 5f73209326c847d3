"""Whatever happens to the view, a watch that is replayed gives the list."""

import asyncio
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.api.lists import NodeItems, PodItems
from consumers.compat.resources import GpuNodes, GpuPods
from consumers.explain.sight import EVERYTHING, Sight
from consumers.state.ledger import Stage
from consumers.watch.stream import Stream, WatchFormat
from consumers.watch.watcher import Watcher
from pipeline.bus.base import Record
from pipeline.events import encode
from pipeline.topics import Topic
from tests.support.inherited import by_gpushare
from tests.support.lists import list_nodes, list_pods, listing
from tests.support.manifests import pod
from tests.support.servers import background
from tests.support.usage import sample
from tests.support.world import World, card, kube_node

SOURCES = {
    NodeItems: (lambda item: item["name"], lambda view: list_nodes(view).items),
    PodItems: (lambda item: item["uid"], lambda view: list_pods(view).items),
    GpuNodes: (lambda item: item[1], lambda view: listing(GpuNodes(view))),
    GpuPods: (lambda item: item[1], lambda view: listing(GpuPods(view))),
}
KEYS = [("a-b", "c"), ("a", "b-c"), ("default", "web"), ("default", "job")]


class Play(World):
    """Each step takes one number, to choose with."""

    def __init__(self):
        super().__init__()
        self.add_node("a", 8192, 4096)
        self.add_node("o", 8192, mode="observe")
        self.made = 0

    def new(self, pick, **options):
        self.made += 1
        sizes = [{"mem": 3000}, {"gpu": 1}, {"mem": 9999}][pick % 3] if not options else {}
        manifest, (namespace, name) = pod(**sizes, **options), KEYS[pick % len(KEYS)]
        manifest["metadata"] |= {"namespace": namespace, "name": name, "uid": f"uid-{self.made}"}
        return manifest

    def some_pod(self, pick):
        uids = list(self.view.pods)
        return uids[pick % len(uids)] if uids else "none"

    def step_filter(self, pick):
        self.filter(self.new(pick))

    def step_bind(self, pick):
        manifest = self.new(pick)
        result = self.placer.begin_bind(self.offer(manifest), "ao"[pick % 2], now=self.now)
        if not isinstance(result, str) and pick % 5:
            manifest["metadata"]["annotations"]["gpubus.io/assignment"] = result.to_json()
            manifest["spec"]["nodeName"] = "ao"[pick % 2]
            self.offer(manifest)

    def step_bind_fails(self, pick):
        self.view.release(self.some_pod(pick), Stage.BINDING)

    def step_inherit(self, pick):
        self.offer(
            self.new(pick, gpushare=1, annotations=by_gpushare(1, 1), spec={"nodeName": "a"})
        )

    def step_evict(self, pick):
        self.view.pod_evicted(self.some_pod(pick))

    def step_end(self, pick):
        self.view.pod_gone(self.some_pod(pick))

    def step_sample(self, pick):
        running = [
            charge.uid for charge in self.view.ledger.on("a") if charge.stage is Stage.BOOKED
        ]
        sample(self, foreign=pick % 2 * 900, uids=dict.fromkeys(running, 100 * pick))

    def step_kubelet_picks(self, pick):
        self.agents["o"].given = {KEYS[2 + pick % 2][1]: ("o-0",)}
        self.tick(*self.agents["o"].everything(self.wall_ms))

    def step_report(self, pick):
        self.agents["a"].cards = [card(8192, fault="Xid" if pick % 2 else None), card(4096)][
            : 1 + pick % 3
        ]
        self.tick(*self.agents["a"].everything(self.wall_ms))

    def step_time(self, pick):
        self.wait([1, 9, 31][pick % 3], beating="ao"[: pick % 2])

    def step_node(self, pick):
        self.view.node_seen(
            kube_node("a", ready=pick % 2 == 0)
        ) if pick % 3 else self.view.node_gone("a")

    def step_erase(self, pick):
        self.tick(
            *(
                Record(topic, 0, b"a", None, 0)
                for topic in (Topic.GPUS, Topic.POD_RESOURCES, Topic.HEARTBEATS)
            )
        )

    def step_bus_is_replayed(self, pick):
        self.tick(reset=True, replayed=False)
        if pick % 2:
            self.tick(*self.agents["a"].everything(self.wall_ms))


class Reader:
    def __init__(self, stream, key, sight=EVERYTHING):
        self.key, self.items, self.watcher = key, {}, Watcher(None, sight)
        self.bookmarked = asyncio.Event()
        stream.watchers.add(self.watcher)

    async def read(self):
        async for piece in self.watcher.pieces():
            for event in map(json.loads, piece.splitlines()):
                self.fold(event["type"], event["object"])

    def fold(self, kind, item):
        if kind == "BOOKMARK":
            assert item == {"items": len(self.items)}
            self.bookmarked.set()
            return
        old = self.items.pop(self.key(item), None)
        assert (old is None) == (kind == "ADDED")
        assert (old == item) == (kind == "DELETED")
        if kind != "DELETED":
            self.items[self.key(item)] = item


STEPS = st.tuples(
    st.sampled_from([name for name in vars(Play) if name.startswith("step_")]), st.integers(0, 59)
)


@settings(max_examples=60)
@given(st.lists(st.lists(STEPS, min_size=1, max_size=3), min_size=3, max_size=15))
def test_a_replayed_watch_equals_the_list(rounds):
    async def follow(source, key, listing):
        play = Play()
        stream = Stream(play.view, source, WatchFormat())
        early, seeing = Reader(stream, key), source(play.view)
        tenants = [Reader(stream, key, Sight(frozenset([home]))) for home in ("a", "default")]
        everybody = asyncio.gather(*(each.read() for each in (early, *tenants)))
        async with background(everybody) as reading:
            for steps in rounds:
                for name, pick in steps:
                    getattr(play, name)(pick)
                if not play.view.ready:
                    before = dict(early.items)
                    await stream.publish(keep_alive_s=float("inf"))
                    await asyncio.sleep(0)
                    assert early.items == before
                    play.tick()
                late = Reader(stream, key)
                readers = early, late, *tenants
                for each in readers:
                    each.bookmarked.clear()
                await stream.publish(keep_alive_s=0)
                listed = {key(item): item for item in json.loads(encode(listing(play.view)))}
                async with background(late.read()):
                    while not all(each.bookmarked.is_set() for each in readers):
                        assert not reading.done()
                        await asyncio.sleep(0)
                assert early.items == late.items == listed
                for each in tenants:
                    seen = (
                        seeing.narrowed(item, each.watcher.sight) for item in listing(play.view)
                    )
                    assert each.items == {
                        key(i): i for i in json.loads(encode([*filter(None, seen)]))
                    }
                stream.watchers.remove(late.watcher)

    async def follow_each():
        for source, (key, listed) in SOURCES.items():
            await follow(source, key, listed)

    asyncio.run(follow_each())
