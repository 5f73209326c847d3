"""One node as placement sees it: its agent's reports joined with the ledger."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from consumers.state.facts import NodeFacts
from consumers.state.ledger import Charge, Stage
from consumers.state.measured import Drift, DriftKind, Measured, reconcile
from consumers.state.refusals import Refusal
from consumers.state.units import count_units, given_out, on_other_resources
from pipeline.assignment import Load
from pipeline.events import STOPPING, Card, GpuSnapshot, Mode, PodResourcesSnapshot
from pipeline.host import Host
from pipeline.mig import MigSlot
from pipeline.request import ALL

_BOUNDLESS = 2**53
_NO_LOAD = Load()
_AS_BOOKED = Measured()


class CardState(Struct, frozen=True, kw_only=True, gc=False):
    card: Card
    usable_mib: int
    slots: int
    load: Load
    """Holds, binds in flight and bookings together."""
    held: Load = Load()
    """The part of the load that is only held or claimed."""
    pods: tuple[str, ...] = ()
    pickable: bool = False
    """On an `observe` node: the kubelet might give this card to the next pod."""
    cordon: str | None = None
    """The reason, perhaps empty, for which an operator took the card out of service."""
    booked_instances: frozenset[MigSlot] = _NO_LOAD.instances
    extra_mib: int = 0
    """Measured beyond the bookings."""
    drift: tuple[Drift, ...] = ()

    @property
    def in_service(self) -> bool:
        return self.card.fault is None and self.cordon is None

    @property
    def instances(self) -> frozenset[MigSlot]:
        """The MIG instances that may not be disturbed: those charged, and those with a process."""
        return self.load.instances.union(i.slot for i in self.card.mig_instances if i.in_use)

    @property
    def booked_mib(self) -> int:
        return self.load.memory_mib - self.held.memory_mib

    @property
    def booked_cores(self) -> int:
        return self.load.cores - self.held.cores

    @property
    def free_mib(self) -> int:
        return max(0, self.usable_mib - self.load.memory_mib - self.extra_mib)


class NodeState(Struct, frozen=True, kw_only=True):
    name: str
    mode: Mode = "share"
    alive: bool = False
    refusal: Refusal | None = None
    """Why the node takes no GPU pod at all."""
    cards: tuple[CardState, ...] = ()
    unplaced: int = 0
    """Whole cards that are booked, of which the kubelet has not yet said which they are."""
    host_total: Host = Host()
    host_free: Host = Host()
    """Less every pod that is bound here or expected here, with or without GPUs."""
    units: int | None = None
    """On an `observe` node whose plugin's devices are not whole cards: how many are free."""

    @property
    def spare(self) -> Host:
        """What a pod may take. A node that states no CPU, memory or pod limit has none."""
        total, free = self.host_total, self.host_free
        if not (total.cpu_milli or total.memory_mib):
            free = replace(free, cpu_milli=_BOUNDLESS, memory_mib=_BOUNDLESS)
        return free if total.pods else replace(free, pods=_BOUNDLESS)


class NodeSource(Protocol):
    """The view, or a snapshot of it."""

    def node(self, name: str) -> NodeState: ...

    def take_changed(self) -> set[str]: ...


class _Tally:
    """One node's charges and the kubelet's list, added up by card."""

    def __init__(
        self, gpus: GpuSnapshot, resources: PodResourcesSnapshot | None, charges: Iterable[Charge]
    ) -> None:
        usable = {card.uuid: card.usable_mib for card in gpus.cards}
        self.loads: dict[str, Load] = defaultdict(Load)
        self.held: dict[str, Load] = defaultdict(Load)
        self.pods: dict[str, set[str]] = defaultdict(set)
        self.booked: dict[str, dict[str, int]] = defaultdict(dict)
        self.instances: dict[str, frozenset[MigSlot]] = defaultdict(frozenset)
        self.placed: set[str] = set()
        self.pickable = set(resources.allocatable if resources else ())
        self.unplaced = 0
        self.others = on_other_resources(gpus, resources)
        # Share slots have other ids than cards, and are left out.
        given = {pod: ids & usable.keys() for pod, ids in given_out(resources).items()}
        for pod, uuids in given.items():
            for uuid in uuids:
                self.loads[uuid] += Load(usable[uuid], ALL, 1, exclusive=True)
                self.pods[uuid].add(pod)
        for charge in charges:
            for uuid, load in charge.loads.items():
                self.loads[uuid] += load
                if charge.stage.tentative:
                    self.held[uuid] += load
                else:
                    self.pods[uuid].add(charge.pod)
                    self._book(uuid, charge, load.memory_mib)
                    if load.instances:
                        self.instances[uuid] |= load.instances
            elsewhere = charge.stage is Stage.BOOKED and charge.pod in self.others
            if charge.whole_cards and not elsewhere:
                # The kubelet knows pods by name, so until ours is bound any entry is a namesake's.
                own = given.pop(charge.pod, set()) if charge.stage is Stage.BOOKED else set()
                self.unplaced += max(0, charge.whole_cards - len(own))
                for uuid in own:
                    self._book(uuid, charge, usable[uuid])
                if charge.running:
                    self.pickable -= own

    def _book(self, uuid: str, charge: Charge, memory_mib: int) -> None:
        self.booked[uuid][charge.uid] = memory_mib
        self.placed.add(charge.uid)


def join(facts: NodeFacts) -> NodeState:
    gpus, kube, usage = facts.gpus, facts.kube, facts.usage
    tally = _Tally(gpus, facts.resources, facts.charges)
    if units := count_units(gpus, facts.resources, facts.charges):
        tally.pickable, tally.unplaced = set(units.cards), 0
    readings = {reading.uuid: reading for reading in usage.cards} if usage else {}
    cards = []
    for card in gpus.cards:
        uuid, measured = card.uuid, _AS_BOOKED
        if uuid in readings and card.usable_mib:
            stopped = {uid: loads.get(uuid, _NO_LOAD).memory_mib for uid, loads in facts.stopped}
            measured = reconcile(readings[uuid], tally.booked[uuid], tally.placed, stopped)
            if units or (tally.others and uuid not in tally.pickable):
                # The plugin's pods have a right to the card, though no booking of it.
                over = tuple(each for each in measured.drift if each.kind is DriftKind.OVER_SHARE)
                measured = Measured(measured.extra_mib, over)
        cards.append(
            CardState(
                card=card,
                usable_mib=card.usable_mib,
                slots=gpus.slots_per_card,
                load=tally.loads.get(uuid, _NO_LOAD),
                held=tally.held.get(uuid, _NO_LOAD),
                pods=tuple(sorted(tally.pods.get(uuid, ()))),
                pickable=uuid in tally.pickable,
                cordon=kube.cordons.get(uuid),
                booked_instances=tally.instances.get(uuid, _NO_LOAD.instances),
                extra_mib=measured.extra_mib,
                drift=measured.drift,
            )
        )
    obstacles = {
        Refusal.BUS_OUTAGE: facts.lost,
        Refusal.AGENT_SILENT: not facts.alive,
        Refusal.AGENT_STOPPING: gpus.closed == STOPPING,
        Refusal.NO_HANDOVER: gpus.closed is not None,
        Refusal.NOT_READY: not kube.ready,
        Refusal.NO_GPUS: not cards,
        # The kubelet would ignore the request and run the pod with no GPU.
        Refusal.NO_PLUGIN: not kube.has_plugin,
        Refusal.UNBOOKED_POD: gpus.mode == "share" and tally.unplaced > 0,
    }
    return NodeState(
        name=gpus.node,
        mode=gpus.mode,
        alive=facts.alive,
        refusal=next((refusal for refusal, applies in obstacles.items() if applies), None),
        cards=tuple(cards),
        unplaced=tally.unplaced,
        host_total=kube.host,
        host_free=kube.host - facts.host_used,
        units=units.free if units else None,
    )
