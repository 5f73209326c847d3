"""Drives the pure fold by hand: the test plays the agents, the API server and the clock."""

import copy
import itertools

import msgspec

from consumers.placement.policies import make_policy
from consumers.scheduler.actions import Evict
from consumers.scheduler.scheduler import Scheduler, SchedulerSettings
from consumers.state.joined import ViewSettings
from consumers.state.view import View
from pipeline.assignment import ASSIGNMENT_ANNOTATION
from pipeline.bus.base import Batch, Record
from pipeline.events import (
    Card,
    ContainerDevices,
    GpuSnapshot,
    Heartbeat,
    PodDevices,
    PodResourcesSnapshot,
    encode,
)
from pipeline.kube.objects import Node
from pipeline.request import DEFAULT_POLICY
from pipeline.topics import Topic
from tests.support.manifests import decoded

SEEING = frozenset({0})
EPOCH_MS = 1_800_000_000_000


def card(size, model="Tesla T4", **facts):
    return {"memory_mib": size, "model": model} | facts


def kube_node(name, *, ready=True, slots=48, host=None, labels=None):
    status = {
        "allocatable": {"nvidia.com/gpu": str(slots)} | (host or {}),
        "conditions": [{"type": "Ready", "status": str(ready)}],
    }
    metadata = {"name": name, "uid": name, "labels": labels}
    return msgspec.convert({"metadata": metadata, "status": status}, Node)


class FakeAgent:
    """Makes one node's records. Cards are named `<node>-<index>`."""

    def __init__(self, name, cards, mode="share", slots=48, run="run-1"):
        self.name, self.mode, self.slots, self.run = name, mode, slots, run
        self.cards = [card(each) if isinstance(each, int) else each for each in cards]
        self.given = {}
        self.offered = None
        self.seq = dict.fromkeys(Topic, 0)

    def record(self, topic, kind, at_ms, **fields):
        self.seq[topic] += 1
        event = kind(node=self.name, boot_id=self.run, seq=self.seq[topic], **fields)
        return Record(topic, 0, self.name.encode(), encode(event), at_ms)

    def gpus(self, at_ms=EPOCH_MS):
        cards = tuple(Card(index=i, uuid=f"{self.name}-{i}", **c) for i, c in enumerate(self.cards))
        fields = {"mode": self.mode, "slots_per_card": self.slots, "cards": cards}
        return self.record(Topic.GPUS, GpuSnapshot, at_ms, **fields)

    def pod_resources(self, at_ms=EPOCH_MS):
        pods = tuple(
            PodDevices(
                namespace="default",
                name=name,
                containers=(
                    ContainerDevices(name="main", resource="nvidia.com/gpu", device_ids=ids),
                ),
            )
            for name, ids in self.given.items()
        )
        offered = [f"{self.name}-{i}" for i in range(len(self.cards)) if self.mode == "observe"]
        fields = {"pods": pods, "allocatable": tuple(self.offered or offered)}
        return self.record(Topic.POD_RESOURCES, PodResourcesSnapshot, at_ms, **fields)

    def heartbeat(self, at_ms=EPOCH_MS):
        seqs = {
            "gpus_seq": self.seq[Topic.GPUS],
            "pod_resources_seq": self.seq[Topic.POD_RESOURCES],
        }
        return self.record(Topic.HEARTBEATS, Heartbeat, at_ms, **seqs)

    def everything(self, at_ms=EPOCH_MS):
        return [self.gpus(at_ms), self.pod_resources(at_ms), self.heartbeat(at_ms)]


class World:
    def __init__(self, *, start=True, policy=DEFAULT_POLICY, **settings):
        self.view = View(ViewSettings(**settings))
        self.restart(make_policy(policy))
        self.now = 0.0
        self.agents = {}
        self.manifests = {}
        self.view.nodes_listed(set())
        self.view.pods_listed(set(), 0)
        if start:
            self.tick()

    def restart(self, policy, **settings):
        """Give the view a new scheduler."""
        self.scheduler = Scheduler(self.view, policy, SchedulerSettings(**settings))
        self.placer = self.scheduler.placer

    @property
    def wall_ms(self):
        return EPOCH_MS + int(self.now * 1000)

    def tick(self, *records, after=0.0, current=SEEING, replayed=True, reset=False):
        self.now += after
        batch = Batch(records, current, replayed, reset)
        return self.view.fold(batch, now=self.now, wall_ms=self.wall_ms)

    def wait(self, seconds, *, beating=(), current=SEEING):
        """Let time pass a second at a time, with heartbeats from the named nodes only."""
        for _ in itertools.repeat(None, seconds):
            beats = [self.agents[name].heartbeat(self.wall_ms) for name in beating]
            self.tick(*beats, after=1, current=current)

    def add_node(self, name, *cards, host=None, labels=None, **options):
        agent = self.agents[name] = FakeAgent(name, cards, **options)
        self.view.node_seen(kube_node(name, host=host, labels=labels))
        self.tick(*agent.everything(self.wall_ms))
        return agent

    def alive(self, name):
        return self.view.node(name).alive

    def offer(self, manifest):
        self.manifests[manifest["metadata"]["name"]] = copy.deepcopy(manifest)
        return self.view.pod_seen(decoded(manifest), now=self.now)

    def filter(self, manifest, names=None):
        known = self.offer(manifest)
        self.idle()
        return self.placer.filter(known, names or list(self.agents), now=self.now)

    def idle(self):
        """Let placement finish its upkeep, as it does between calls."""
        while self.scheduler.tend():
            pass

    def bind(self, name, node):
        """Bind, and let the watch confirm it. Returns the assignment, or the refusal."""
        result = self.placer.begin_bind(self.view.pods[f"uid-{name}"], node, now=self.now)
        if not isinstance(result, str):
            self.manifests[name]["metadata"]["annotations"][ASSIGNMENT_ANNOTATION] = (
                result.to_json()
            )
            self.update(name, spec={"nodeName": node})
        return result

    def update(self, name, **sections):
        manifest = self.manifests[name]
        for section, fields in sections.items():
            manifest.setdefault(section, {}).update(fields)
        self.view.pod_seen(decoded(manifest), now=self.now)

    def schedule(self, manifest):
        """All three verbs. Returns each container's (card, MiB) pairs, or the set of refusals."""
        name, verdict = manifest["metadata"]["name"], self.filter(manifest)
        if not verdict.passed:
            return set(verdict.refused.values())
        scores = self.placer.prioritize(self.view.pods[f"uid-{name}"], verdict.passed, now=self.now)
        assignment = self.bind(name, max(scores, key=scores.get))
        shares = assignment.containers.items()
        return {
            key: [(s.uuid, s.memory_mib) for s in each] for key, each in shares
        } or assignment.whole_cards

    def charged(self, node):
        return [state.load.memory_mib for state in self.view.node(node).cards]

    def due(self):
        """Give out the free room, and return the names of the pods that would be requeued."""
        self.idle()
        while self.scheduler.allocator.allocate(self.now):
            pass
        due = self.scheduler.queue.due
        names = [self.view.unbound[uid].name for uid in due if uid in self.view.unbound]
        due.clear()
        return names

    def search(self):
        """Step until a job claims room. Returns its victims' names, and evicts nobody."""
        while (actions := self.scheduler.step(self.now)) or self.scheduler.busy:
            for action in actions:
                if isinstance(action, Evict):
                    self.scheduler.preemptor.stand_by()  # So that the claim stays as it is.
                    return {uid.removeprefix("uid-") for uid in action.victims}
                self.scheduler.done(action, self.now)
        return None

    def end(self, *names):
        for name in names:
            self.view.pod_gone(f"uid-{name}")

    def node_of(self, name):
        pod = self.view.pods.get(f"uid-{name}")
        return pod.node if pod else None
