"""All that is known of one node, as an immutable value."""

import sys
from collections.abc import Collection, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from consumers.state.ledger import Charge
from pipeline.assignment import Load
from pipeline.cordon import (
    BEING_EMPTIED,
    CORDON_PREFIX,
    EMPTY_PREFIX,
    by_card,
    evacuated_at,
    planned_drains,
)
from pipeline.device_classes import SIZES, advertised_by
from pipeline.events import Card, GpuSnapshot, PodResourcesSnapshot, UsageSnapshot
from pipeline.gpushare import COUNT_RESOURCE
from pipeline.host import PLENTY, STORAGE, Host, read_host
from pipeline.kube.objects import Metadata, Node, NodeStatus, Resources
from pipeline.manifests import GPUSHARE_MEMORY
from pipeline.quantity import parse_quantity
from pipeline.request import GPU_RESOURCE

_NO_STATUS = NodeStatus()
_NOS_DOMAINS = ("nos.nebuly.com", "n8s.nebuly.ai")


class KubeNode(Struct, frozen=True, gc=False):
    """What the view keeps of a Node object."""

    uid: str = ""
    ready: bool = False
    has_plugin: bool = False
    """Or NVIDIA's DRA driver."""
    dra: Literal["", "claims", "any"] = ""
    """If that driver has its cards: whether it takes `nvidia.com/gpu` too."""
    host: Host = Host()
    cordons: Mapping[str, str] = {}
    drains_at: Mapping[str, float] = {}
    """By a card's UUID, when its planned drain begins, in seconds since 1970."""
    evacuated_at: int = 0
    nos_prefix: str = ""
    """How nos's status annotations start, if the node has its partitioning label."""
    nos_status: Mapping[str, str] = {}
    gpushare_units: int | None = None
    """Allocatable `aliyun.com/gpu-mem`. A kubelet counts it if it is there, even at 0."""
    gpushare_cards: int | None = None
    advertised: frozenset[str] = frozenset()
    """The extended resources of which it has any."""
    traits: Node | None = None
    """Its name, age, labels and taints alone, as for a pod's `NodeRules`."""
    sizes: Mapping[str, str] = {}
    """What its capacity lists of the resources that give a share's size."""


def summarize_node(node: Node) -> KubeNode:
    allocatable, labels = node.status.allocatable, node.metadata.labels or {}
    nos = next((f"{d}/status-gpu-" for d in _NOS_DOMAINS if f"{d}/gpu-partitioning" in labels), "")
    return KubeNode(
        uid=node.metadata.uid,
        ready=node.ready,
        has_plugin=str(allocatable.get(GPU_RESOURCE, 0)) != "0",
        host=read_host(allocatable),
        cordons=dict.fromkeys(by_card(node, EMPTY_PREFIX), BEING_EMPTIED)
        | by_card(node, CORDON_PREFIX),
        drains_at={uuid: plan.at_s for uuid, plan in planned_drains(node).items()},
        evacuated_at=evacuated_at(node),
        nos_prefix=nos,
        nos_status={nos + key: text for key, text in by_card(node, nos).items()} if nos else {},
        gpushare_units=_amount(allocatable, GPUSHARE_MEMORY),
        gpushare_cards=_amount(allocatable, COUNT_RESOURCE),
        advertised=advertised_by(node),
        traits=_traits(node),
        sizes={name: str(amount) for name, amount in node.status.capacity.items() if name in SIZES},
    )


def _traits(node: Node) -> Node:
    """Nodes have dozens of labels, nearly all the same, so they share the texts."""
    labels = {sys.intern(k): sys.intern(v) for k, v in (node.metadata.labels or {}).items()}
    name, created = node.metadata.name, node.metadata.creation_timestamp
    return Node(Metadata(name, creation_timestamp=created, labels=labels), node.spec, _NO_STATUS)


def _amount(resources: Resources, name: str) -> int | None:
    try:
        return int(parse_quantity(resources[name]).value)
    except (KeyError, ValueError):  # One that is too large to read limits nobody.
        return None


class Advertised:
    """The extended resources that any of these nodes has, as they change."""

    def __init__(self, nodes: Mapping[str, KubeNode]) -> None:
        self._nodes = nodes

    def __contains__(self, resource: object) -> bool:
        return any(resource in node.advertised for node in self._nodes.values())


class NodeFacts(Struct, frozen=True, kw_only=True):
    gpus: GpuSnapshot
    kube: KubeNode
    resources: PodResourcesSnapshot | None = None
    usage: UsageSnapshot | None = None
    stopped: tuple[tuple[str, Mapping[str, Load]], ...] = ()
    """The pods that have ended since the usage sample arrived: UID and bookings."""
    charges: tuple[Charge, ...] = ()
    host_used: Host = Host()
    alive: bool = True
    lost: bool = False
    lingering: tuple[Charge, ...] = ()
    """Pods that have only just ended, which the agent may still report."""

    @property
    def name(self) -> str:
        return self.gpus.node

    def settled(self) -> "NodeFacts":
        """The node as it is about to be reported, with nothing left of the pods that have ended."""
        if not self.lingering:
            return self
        return replace(self.without(self.lingering), host_used=self.host_used, lingering=())

    def without(self, gone: Collection[Charge]) -> "NodeFacts":
        """The node as it will be reported once these pods have stopped."""
        uids = {charge.uid for charge in gone}
        running = [charge for charge in gone if not charge.stage.tentative]
        host_used, gpus, resources = self.host_used, self.gpus, self.resources
        for charge in gone:
            host_used -= charge.host
        if any(card.mig_instances for card in gpus.cards):
            gpus = replace(gpus, cards=tuple(_idled(card, running) for card in gpus.cards))
        if resources is not None:
            names = {charge.pod for charge in running}
            listed = (pod for pod in resources.pods if f"{pod.namespace}/{pod.name}" not in names)
            resources = replace(resources, pods=tuple(listed))
        return replace(
            self,
            gpus=gpus,
            resources=resources,
            stopped=(*self.stopped, *((charge.uid, charge.loads) for charge in running)),
            charges=tuple(charge for charge in self.charges if charge.uid not in uids),
            host_used=host_used,
        )


def empty_node(node: Node, gpus: GpuSnapshot) -> NodeFacts:
    """A node that does not exist yet, for a what-if. If it states no disk, it has enough."""
    offered = tuple(card.uuid for card in gpus.cards if gpus.mode == "observe")
    resources = PodResourcesSnapshot(
        node=gpus.node, boot_id="plan", seq=0, pods=(), allocatable=offered
    )
    status = replace(node.status, allocatable={STORAGE: PLENTY} | node.status.allocatable)
    kube = summarize_node(replace(node, status=status))
    return NodeFacts(gpus=gpus, kube=kube, resources=resources)


def _idled(card: Card, stopped: Collection[Charge]) -> Card:
    slots = {slot for charge in stopped for slot in charge.loads.get(card.uuid, Load()).instances}
    instances = (replace(i, in_use=False) if i.slot in slots else i for i in card.mig_instances)
    return replace(card, mig_instances=tuple(instances))
