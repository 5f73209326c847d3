"""A node of a replay: what its agent and its kubelet would say."""

import msgspec

from gpubus.inputs.boards import links_of
from gpubus.inputs.nodes import NodeSpec
from pipeline.bus.base import Record
from pipeline.events import (
    Card,
    ContainerDevices,
    GpuSnapshot,
    Heartbeat,
    NodeEvent,
    PodDevices,
    PodResourcesSnapshot,
    encode,
)
from pipeline.kube.objects import Metadata, Node
from pipeline.request import GPU_RESOURCE
from pipeline.topics import Topic

_RUN = "replay"


class PlayedNode:
    def __init__(self, spec: NodeSpec) -> None:
        self.spec = spec
        self.cards = tuple(
            gpu.card(index, f"GPU-{spec.name}-{index}", links)
            for index, (gpu, links) in enumerate(zip(spec.gpus, links_of(spec.gpus), strict=True))
        )
        self._offered = [card for card in self.cards if spec.mode == "observe" and not card.mig]
        self._given: dict[str, list[Card]] = {}
        self._pods: dict[str, Metadata] = {}
        self._seq = 0

    def manifest(self) -> Node:
        spec = self.spec
        status = {
            "allocatable": {"cpu": spec.cpu, "memory": spec.memory, GPU_RESOURCE: len(self.cards)},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": spec.name, "uid": spec.name, "labels": spec.node_labels}
        taints = {"taints": msgspec.to_builtins(spec.taints)}
        return msgspec.convert({"metadata": metadata, "spec": taints, "status": status}, Node)

    def inventory(self) -> GpuSnapshot:
        spec = self.spec
        return GpuSnapshot(
            node=spec.name, boot_id=_RUN, seq=self._seq, mode=spec.mode, cards=self.cards
        )

    def hand_out(self, uid: str, pod: Metadata, count: int) -> list[Card]:
        """On an `observe` node the kubelet picks: here, the first cards that are free."""
        taken = {card for cards in self._given.values() for card in cards}
        self._given[uid] = [card for card in self._offered if card not in taken][:count]
        self._pods[uid] = pod
        return self._given[uid]

    def take_back(self, uid: str) -> bool:
        self._pods.pop(uid, None)
        return self._given.pop(uid, None) is not None

    def records(self) -> list[Record]:
        self._seq += 1
        name, seq = self.spec.name, self._seq
        pods = tuple(
            PodDevices(
                namespace=pod.namespace, name=pod.name, containers=(_devices(self._given[uid]),)
            )
            for uid, pod in self._pods.items()
        )
        offered = tuple(card.uuid for card in self._offered)
        events: dict[Topic, NodeEvent] = {
            Topic.GPUS: self.inventory(),
            Topic.POD_RESOURCES: PodResourcesSnapshot(
                node=name, boot_id=_RUN, seq=seq, pods=pods, allocatable=offered
            ),
            Topic.HEARTBEATS: Heartbeat(
                node=name, boot_id=_RUN, seq=seq, gpus_seq=seq, pod_resources_seq=seq
            ),
        }
        return [Record(topic, 0, name.encode(), encode(each), 0) for topic, each in events.items()]


def _devices(cards: list[Card]) -> ContainerDevices:
    uuids = tuple(card.uuid for card in cards)
    return ContainerDevices(name="main", resource=GPU_RESOURCE, device_ids=uuids)
