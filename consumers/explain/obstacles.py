"""What stands between a pod and a node or a card, and by how much. Public: see docs/pending.md."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from msgspec.structs import replace

from consumers.explain.answers import Obstacle
from consumers.placement.fit import mig
from consumers.placement.fit.card import need, no_room, unsuitable
from consumers.placement.neighbours import Census
from consumers.state.nodes import CardState, NodeState
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment
from pipeline.host import as_quantity
from pipeline.links import link_name
from pipeline.mig import describe_layout
from pipeline.request import ALL, Ask, CardFilter, GpuRequest

_LASTING = {
    Refusal.MODEL: "not the requested model",
    Refusal.UUID: "not an allowed UUID",
    Refusal.MIG: "in MIG mode, so never given whole",
    Refusal.SIZE_UNKNOWN: "reports no memory size",
}
LASTING = frozenset(
    {*_LASTING, Refusal.NO_PROFILE, Refusal.TOO_SMALL, Refusal.TOO_FEW, Refusal.WHOLE_ONLY}
)
"""No wait helps against these."""
_HOST = {
    "cpu": (Refusal.CPU, "{}m of CPU short", "millicores"),
    "memory": (Refusal.HOST_MEMORY, "{} MiB of RAM short", "MiB"),
    "pods": (Refusal.PODS, "{} pod(s) too many", "pods"),
}
_BECAUSE_OF = {
    Refusal.PORT: "its host port is taken by {}",
    Refusal.SPREAD: "its spread allows no more beside {}",
    Refusal.ANTI_AFFINITY: "anti-affinity keeps it from {}",
}
_NAMED = 3


def pod_obstacles(pod: GpuPod, node: NodeState, census: Census) -> Iterator[Obstacle]:
    """What other pods take of the node besides its cards, and how they rule it out."""
    for name, short in pod.host.shortfall(node.spare).items():
        other = Refusal.RESOURCE, f"{as_quantity(name, short)} of {name} short", name
        reason, text, unit = _HOST.get(name, other)
        yield Obstacle(reason, text.replace("{}", str(short)), short, unit)
    for reason, uids in census.conflicts(pod, node.name):
        names = sorted(census.residents.all[uid].key for uid in uids)
        more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
        whom = ", ".join(names[:_NAMED]) + more
        text = _BECAUSE_OF[reason].format(whom) if whom else reason
        yield Obstacle(reason, text, pods=tuple(names[:_NAMED]))


def card_obstacles(card: CardState, ask: Ask, allowed: CardFilter) -> list[Obstacle]:
    """All of them, where placement stops at the first. Empty if the container alone would fit."""
    mended = card
    if not card.in_service:
        mended = replace(card, cordon=None, card=replace(card.card, fault=None))
    if card.card.mig:
        refusal = mig.obstacle(mended, ask, allowed)
    else:
        refusal = unsuitable(mended, ask, allowed) or no_room(mended, need(ask, mended))
    if refusal in LASTING:
        return [_lasting(card, ask, refusal)]
    found = []
    if card.cordon is not None:
        text = f"cordoned: {card.cordon}" if card.cordon else "cordoned"
        found.append(Obstacle(Refusal.CORDONED, text))
    if card.card.fault:
        found.append(Obstacle(Refusal.UNHEALTHY, f"unhealthy: {card.card.fault}"))
    if refusal is not None:
        found += [_no_instance(card, ask, refusal)] if card.card.mig else _no_room(card, ask)
    return found


def numa_obstacle(cards: Sequence[CardState], request: GpuRequest) -> Obstacle:
    """Of a node that would do but for `nvidia.com/numa-bind`."""
    ask = max(request.asks, key=lambda ask: ask.count)
    nodes: dict[int | None, list[str]] = {}
    for card in cards:
        if not card_obstacles(card, ask, request.cards):
            nodes.setdefault(card.card.numa, []).append(str(card.card.index))
    places = "; ".join(
        f"{', '.join(indexes)} on {'an unknown one' if numa is None else f'node {numa}'}"
        for numa, indexes in nodes.items()
    )
    text = f"numa-bind wants {ask.count} GPUs on one NUMA node, and those with room are {places}"
    short = ask.count - max((len(each) for n, each in nodes.items() if n is not None), default=0)
    return (
        Obstacle(Refusal.NUMA, text, short, "GPUs") if short > 0 else Obstacle(Refusal.NUMA, text)
    )


def describe_links(node: NodeState, assignment: Assignment) -> str:
    """A sentence for each container whose cards are known to be joined, each after a space."""
    ends = {each.card.uuid: (each.card.index, each.card.links) for each in node.cards}
    text = ""
    for shares in assignment.containers.values():
        own = [ends[uuid] for uuid in dict.fromkeys(share.uuid for share in shares) if uuid in ends]
        if names := Counter(filter(None, (link_name(*pair) for pair in combinations(own, 2)))):
            kinds = (f"{name} ({count} pair(s))" for name, count in names.most_common())
            indexes = ", ".join(str(index) for index, _ in own)
            text += f" Its GPUs {indexes} are joined by {' and '.join(kinds)}."
    return text


def _lasting(card: CardState, ask: Ask, refusal: Refusal) -> Obstacle:
    if refusal is Refusal.NO_PROFILE:
        return Obstacle(refusal, f"has no profile {ask.profile}" if card.card.mig else "MIG is off")
    if refusal is Refusal.MIG and ask.mig is False:
        return Obstacle(refusal, "in MIG mode, which the pod's nvidia.com/vgpu-mode rules out")
    if refusal is not Refusal.TOO_SMALL:
        return Obstacle(refusal, _LASTING[refusal])
    sizes = (profile.memory_mib for profile in card.card.mig_profiles if card.card.mig)
    short = ask.memory_on(card.usable_mib) - min(card.usable_mib, max(sizes, default=2**53))
    if short <= 0:
        return Obstacle(refusal, "no MIG profile is large enough")
    return Obstacle(refusal, f"{short} MiB too small", short, "MiB")


def _no_room(card: CardState, ask: Ask) -> Iterator[Obstacle]:
    load, added = card.load, need(ask, card)
    if load.exclusive or (added.exclusive and load.shares):
        reason = Refusal.NO_WHOLE_CARD if added.exclusive else Refusal.EXCLUSIVE
        how = "taken whole" if load.exclusive else f"not empty: {load.shares} share(s)"
        yield Obstacle(reason, how, load.shares, "shares")
        return
    if (short := added.memory_mib - card.free_mib) > 0:
        booked_out = load.memory_mib + added.memory_mib > card.usable_mib
        unbooked = f", with {card.extra_mib} MiB in unbooked use" if card.extra_mib else ""
        held = f", with {card.held.memory_mib} MiB held" if card.held.memory_mib else ""
        reason = Refusal.MEMORY if booked_out else Refusal.UNBOOKED_USE
        yield Obstacle(reason, f"{short} MiB short{unbooked}{held}", short, "MiB")
    if (short := load.cores + added.cores - ALL) > 0:
        yield Obstacle(Refusal.COMPUTE, f"{short}% of the cores short", short, "cores")
    if load.shares >= card.slots:
        yield _no_slot(card)


def _no_slot(card: CardState) -> Obstacle:
    short = card.load.shares + 1 - card.slots
    return Obstacle(Refusal.SLOTS, f"all {card.slots} slot(s) are taken", short, "slots")


def _no_instance(card: CardState, ask: Ask, refusal: Refusal) -> Obstacle:
    if refusal is Refusal.SLOTS:
        return _no_slot(card)
    if card.load.shares and not card.load.instances:
        return Obstacle(refusal, "has shares from before MIG was switched on")
    profile = ask.profile_on(card.card.mig_profiles, card.usable_mib)
    assert profile is not None  # Or the obstacle would be a lasting one.
    unbooked = card.instances - card.load.instances
    text = f"no position for {profile.name} beside {describe_layout(card.instances)}"
    if unbooked:
        text += f", with {describe_layout(unbooked)} in unbooked use"
    return Obstacle(refusal, text)
