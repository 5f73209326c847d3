"""How far a pod is from fitting."""

from collections import Counter
from collections.abc import Iterable

from consumers.state.nodes import CardState, NodeState
from consumers.state.pods import GpuPod
from pipeline.host import Host
from pipeline.manifests import HAMI_CORES, HAMI_MEMORY, MIG_PREFIX
from pipeline.mig import MigSlot, open_starts
from pipeline.request import ALL, GPU_RESOURCE, Ask, CardFilter

_NO_NODE = NodeState(name="", host_total=Host(cpu_milli=1))


def shortfall(pod: GpuPod, nodes: Iterable[NodeState]) -> dict[str, int]:
    """The least that any one of these nodes lacks. Empty if one has room for each resource."""
    wanted = _on(pod, _NO_NODE)

    def distance(lacking: Counter[str]) -> tuple[float, int]:
        parts = sum(min(1, n / wanted[key]) if key in wanted else 0.5 for key, n in lacking.items())
        return parts, lacking.total()

    found = (_on(pod, node) for node in nodes if node.refusal is None)
    return dict(min(found, key=distance, default=wanted))


def _on(pod: GpuPod, node: NodeState) -> Counter[str]:
    lacking = Counter(pod.host.shortfall(node.spare))
    if pod.request is not None:
        asks = pod.request.asks
        if node.units is not None and all(ask.whole for ask in asks):
            return lacking + Counter({GPU_RESOURCE: pod.request.peak_count - node.units})
        for stage in {ask.span.first for ask in asks}:
            room = [_Room(card) for card in node.cards if _allowed(card, pod.request.cards)]
            if node.mode == "observe":
                room = [each for each in room if each.empty][node.unplaced :]
            short: Counter[str] = Counter()
            for ask in sorted(asks, key=lambda ask: -(ask.memory_mib or 2**53)):
                if stage in ask.span.stages:
                    short += _take(ask, room if ask.whole or node.mode == "share" else [])
            lacking |= short
    return lacking


def _allowed(card: CardState, allowed: CardFilter) -> bool:
    facts = card.card
    return card.in_service and allowed.allows_model(facts.model) and allowed.allows_uuid(facts.uuid)


class _Room:
    """What one card has left as a pod's containers take from it."""

    def __init__(self, card: CardState) -> None:
        self.slots = card.slots - card.load.shares
        self.card = card
        self.empty = not card.load.shares and not card.extra_mib and not card.card.mig
        self.mib = 0 if card.load.exclusive else card.free_mib
        self.cores = ALL - card.load.cores
        self.instances = set(card.instances)

    def lacks(self, ask: Ask) -> Counter[str] | None:
        """None if no amount of freeing memory or compute would do."""
        card = self.card
        memory = ask.memory_on(card.usable_mib)
        if self.slots <= 0 and not card.load.exclusive:
            return None
        if card.card.mig or ask.instances:
            return Counter() if self._slot(ask) else None
        if memory > card.usable_mib or (ask.cores == ALL and not self.empty):
            return None
        return +Counter({HAMI_MEMORY: memory - self.mib, HAMI_CORES: ask.cores - self.cores})

    def take(self, ask: Ask) -> None:
        if slot := self._slot(ask):
            self.instances.add(slot)
        self.empty, self.slots = False, self.slots - 1
        self.mib = 0 if ask.cores == ALL else max(0, self.mib - ask.memory_on(self.card.usable_mib))
        self.cores = max(0, self.cores - ask.cores)

    def _slot(self, ask: Ask) -> MigSlot | None:
        card = self.card
        profile = ask.profile_on(card.card.mig_profiles, card.usable_mib)
        starts = open_starts(card.card.mig_profiles, self.instances, profile) if profile else []
        return MigSlot(profile.name, starts[-1]) if profile and starts else None


def _take(ask: Ask, room: list[_Room]) -> Counter[str]:
    short: Counter[str] = Counter()
    room = list(room)
    for _ in range(ask.count):
        options = [(lack, each) for each in room if (lack := each.lacks(ask)) is not None]
        if not options:
            short[MIG_PREFIX + ask.profile if ask.profile else GPU_RESOURCE] += 1
            continue
        lack, best = min(options, key=lambda option: (option[0].total(), option[1].mib))
        short += lack
        best.take(ask)
        if not ask.instances:
            room.remove(best)
    return short
