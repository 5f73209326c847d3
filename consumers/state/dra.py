"""The cards that NVIDIA's DRA driver publishes, and the claims that have them.

kube-scheduler picks the cards there, as the kubelet does on any other `observe` node.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from pipeline.assignment import Assignment, Share
from pipeline.claims import Device, ResourceClaim, ResourceSlice, Result, mib
from pipeline.device_classes import DeviceClass
from pipeline.events import Card, ContainerDevices, PodDevices, PodResourcesSnapshot
from pipeline.request import ALL, GPU_RESOURCE

CLAIMS = "claims"
"""In place of a container's name, since several containers may use one claim."""

_Name = tuple[str, str]


class _Claim(NamedTuple):
    results: Sequence[Result]
    payer: str
    """The UID of its first pod, so that a card which several pods share counts once."""
    users: frozenset[str]
    """The pods that it is reserved for, or was made for."""
    holder: _Name
    """The namespace and name of its last payer, or else its own."""


class Dra:
    def __init__(self) -> None:
        self.classes: dict[str, bool] = {}
        """NVIDIA's DeviceClasses, each with whether its devices are whole cards."""
        self.stand_for: dict[str, str] = {}
        """By any class, the extended resource that it stands for."""
        self.classes_listed = False
        self._slices: dict[str, tuple[str, dict[_Name, Device]]] = {}
        self._on_node: dict[str, dict[str, None]] = {}
        self._devices: dict[_Name, tuple[str, Device]] = {}
        self._claims: dict[str, _Claim] = {}
        self._in_pool: dict[str, set[str]] = {}
        self._paid_by: dict[str, set[str]] = {}

    @property
    def nodes(self) -> Sequence[str]:
        return list(self._on_node)

    def takes(self, node: str) -> Literal["", "claims", "any"]:
        """Which requests the driver serves there."""
        if node not in self._on_node:
            return ""
        return "any" if GPU_RESOURCE in map(self.stand_for.get, self.classes) else "claims"

    def class_seen(self, name: str, item: DeviceClass | None) -> set[str]:
        """Returns the nodes that it concerns."""
        self.classes.pop(name, None)
        self.stand_for.pop(name, None)
        if item:
            self.stand_for[name] = item.spec.extended_resource_name
            if item.whole_cards is not None:
                self.classes[name] = item.whole_cards
        return set(self._on_node)

    def slice_seen(self, name: str, item: ResourceSlice | None) -> set[str]:
        """Returns the nodes that it concerns."""
        nodes = set()
        if old := self._slices.pop(name, None):
            nodes.add(node := old[0])
            del self._on_node[node][name]
            for key in old[1]:
                self._devices.pop(key, None)
            if not self._on_node[node]:
                del self._on_node[node]
        if item and item.spec.node_name and (devices := item.devices()):
            nodes.add(node := item.spec.node_name)
            self._slices[name] = node, devices
            self._on_node.setdefault(node, {})[name] = None
        for node in nodes:  # While a pool is replaced, two slices have its devices.
            self._devices |= {key: (node, device) for key, device in self._published(node)}
        return nodes

    def claim_seen(self, key: str, item: ResourceClaim | None) -> set[str]:
        """Returns the nodes that it concerns."""
        if old := self._claims.pop(key, None):
            for index, name in self._indexes(old):
                index[name].discard(key)
                if not index[name]:
                    del index[name]
        if item and (results := item.results):
            own, users = item.metadata, item.status.reserved_for or ()
            uids = frozenset(each.uid for each in (*users, *(own.owner_references or ())))
            name = users[0].name if users else old.holder[1] if old else own.name
            self._claims[key] = claim = _Claim(
                results, users[0].uid if users else "", uids, (own.namespace, name)
            )
            for index, entry in self._indexes(claim):
                index.setdefault(entry, set()).add(key)
        claims = filter(None, (old, self._claims.get(key)))
        found = (self._devices.get((r.pool, r.device)) for each in claims for r in each.results)
        return {each[0] for each in found if each}

    def payers(self, node: str) -> set[str]:
        return {claim.payer for claim in self._claims_on(node)}

    def assignment(self, uid: str, cards: Sequence[Card]) -> Assignment | None:
        """What the pod pays for. `cards` are its node's, if an agent reports them."""
        if uid not in self._paid_by:
            return None
        known, shares = {card.uuid: card for card in cards}, []
        for key in sorted(self._paid_by[uid]):
            for result, device in self._devices_of(self._claims[key]):
                card, part = known.get(device.card), mib(result.consumed_capacity.get("memory"))
                if whole := device.whole and not 0 < part < device.memory_mib:
                    part = card.usable_mib if card else device.memory_mib
                index = card.index if card else 0
                shares.append(Share(device.card, index, part or device.memory_mib, ALL * whole))
        return Assignment(version=1, containers={CLAIMS: tuple(shares)}) if shares else None

    def as_reported(
        self, node: str, out_of_service: set[str], counted: Callable[[str], bool]
    ) -> PodResourcesSnapshot:
        """What a kubelet would say if a device plugin had the cards, less the `counted` pods."""
        pods, claimed = [], set[str]()
        for claim in self._claims_on(node):
            claimed.update(uuids := tuple(d.card for _, d in self._devices_of(claim) if d.whole))
            if not any(map(counted, claim.users)):
                given = ContainerDevices(name=CLAIMS, resource=GPU_RESOURCE, device_ids=uuids)
                namespace, name = claim.holder
                pods.append(PodDevices(namespace=namespace, name=name, containers=(given,)))
        whole = {device.card for _, device in self._published(node) if device.whole}
        offered = tuple(sorted(whole - (claimed & out_of_service)))
        return PodResourcesSnapshot(
            node=node, boot_id=CLAIMS, seq=0, pods=tuple(pods), allocatable=offered
        )

    def _published(self, node: str) -> Iterator[tuple[_Name, Device]]:
        for name in self._on_node.get(node, ()):
            yield from self._slices[name][1].items()

    def _claims_on(self, node: str) -> list[_Claim]:
        pools = {pool for (pool, _), _ in self._published(node)}
        keys = {key for pool in pools for key in self._in_pool.get(pool, ())}
        return [self._claims[key] for key in sorted(keys)]

    def _devices_of(self, claim: _Claim) -> Iterator[tuple[Result, Device]]:
        for result in claim.results:
            if found := self._devices.get((result.pool, result.device)):
                yield result, found[1]

    def _indexes(self, claim: _Claim) -> Iterator[tuple[dict[str, set[str]], str]]:
        yield self._paid_by, claim.payer
        yield from ((self._in_pool, pool) for pool in {result.pool for result in claim.results})
