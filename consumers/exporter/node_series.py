"""One node's series as exposition text, and what it adds to the cluster's totals.

prometheus-client would build an object for each of the 100,000 samples of a large cluster at
every scrape. Text can be kept until the node changes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from consumers.exporter.stranded import why_stranded
from consumers.state.ledger import Charge
from consumers.state.nodes import NodeState
from consumers.state.view import View
from pipeline.events import UsageSnapshot

BOOKING_FAMILIES = {
    "node_info": "1, with the node's mode",
    "node_alive": "1 while the node's lease holds",
    "node_refusing": "1, with the reason, while the node takes no GPU pod",
    "gpu_info": "1, with the card's model and whether MIG is on",
    "gpu_healthy": "1 if the card has no fault",
    "gpu_cordoned": "1 if an operator took the card out",
    "gpu_pods": "Pods on the card",
    "gpu_usable_mib": "The card's memory for sale",
    "gpu_booked_mib": "The card's memory that is booked",
    "gpu_booked_compute_percent": "The card's compute that is booked",
    "gpu_stranded_mib": "The card's free memory, while an ordinary pod cannot have it",
    "drift_mib": "Use beyond the bookings",
}
READING_FAMILIES = {
    "gpu_measured_mib": "The card's memory in use",
    "gpu_utilization_percent": "The part of the time in which a kernel ran",
    "gpu_temperature_celsius": "The card's temperature",
    "gpu_power_watts": "The card's power draw",
}

Totals = Counter[tuple[str, str]]
"""By metric and the value of its one label, which is empty if it has none."""


class Series(NamedTuple):
    text: dict[str, bytes]
    """The node's lines of each family."""
    totals: Totals


def quoted(value: str) -> str:
    return '"' + value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'


def card_labels(node: NodeState) -> dict[str, str]:
    """Each card's labels by UUID. They include it, since a lost card's index may be reused."""
    name = quoted(node.name)
    return {
        card.uuid: f'node={name},gpu="{card.index}",uuid={quoted(card.uuid)}'
        for card in (state.card for state in node.cards)
    }


def bookings(node: NodeState, labels: dict[str, str], charges: Iterable[Charge]) -> Series:
    """The series that follow from the node's state, without its measurements."""
    lines: dict[str, list[tuple[str, int]]] = defaultdict(list)
    totals = Totals({("nodes", ""): 1, ("nodes_alive", ""): node.alive})
    name = f"node={quoted(node.name)}"
    lines["node_info"].append((f'{name},mode="{node.mode}"', 1))
    lines["node_alive"].append((name, node.alive))
    if node.refusal:
        lines["node_refusing"].append((f'{name},reason="{node.refusal.name.lower()}"', 1))
    for state in node.cards:
        card, own = state.card, labels[state.card.uuid]
        healthy, cordoned = not card.fault, state.cordon is not None
        stranded, free, booked = why_stranded(node, state), state.free_mib, state.booked_mib
        mig = "true" if card.mig else "false"
        lines["gpu_info"].append((f'{own},model={quoted(card.model)},mig="{mig}"', 1))
        lines["gpu_healthy"].append((own, healthy))
        lines["gpu_cordoned"].append((own, cordoned))
        lines["gpu_pods"].append((own, len(state.pods)))
        lines["gpu_usable_mib"].append((own, state.usable_mib))
        lines["gpu_booked_mib"].append((own, booked))
        lines["gpu_booked_compute_percent"].append((own, state.booked_cores))
        totals["gpus", ""] += 1
        totals["gpus_healthy", ""] += healthy
        totals["gpus_cordoned", ""] += cordoned
        totals["usable_mib", ""] += state.usable_mib
        totals["booked_mib", ""] += booked
        totals["model_gpus", card.model] += 1
        totals["model_usable_mib", card.model] += state.usable_mib
        totals["model_booked_mib", card.model] += booked
        if not stranded:
            totals["available_mib", ""] += free
            totals["model_unused_gpus", card.model] += not (
                card.mig or state.load.shares or state.extra_mib
            )
        elif free:
            lines["gpu_stranded_mib"].append((f'{own},reason="{stranded}"', free))
            totals["stranded_mib", stranded] += free
        for kind in sorted({each.kind for each in state.drift}):
            excess = sum(each.excess_mib for each in state.drift if each.kind is kind)
            lines["drift_mib"].append((f'{name},uuid={quoted(card.uuid)},kind="{kind}"', excess))
    _add_namespaces(node, charges, totals)
    return Series(_text(lines), totals)


def _add_namespaces(node: NodeState, charges: Iterable[Charge], totals: Totals) -> None:
    sized = set()
    for charge in charges:
        if not charge.stage.tentative and (charge.loads or node.mode == "share"):
            sized.add(charge.pod)
            booked = sum(load.memory_mib for load in charge.loads.values())
            totals["namespace_booked_mib", _namespace(charge.pod)] += booked
    if node.mode == "observe":  # The rest have whole cards, and only the kubelet knows which.
        for state in node.cards:
            for pod in set(state.pods) - sized:
                totals["namespace_booked_mib", _namespace(pod)] += state.usable_mib


def readings(view: View, usage: UsageSnapshot | None, labels: dict[str, str]) -> Series:
    """What the agent measured. A reading that the card does not support has no series."""
    lines: dict[str, list[tuple[str, int]]] = defaultdict(list)
    totals = Totals()
    for card in usage.cards if usage else ():
        if (own := labels.get(card.uuid)) is None:
            continue
        values = (card.memory_used_mib, card.utilization_percent, card.temperature_c, card.power_w)
        for family, value in zip(READING_FAMILIES, values, strict=True):
            if value is not None:
                lines[family].append((own, value))
        totals["measured_mib", ""] += card.memory_used_mib or 0
        for pod in card.pods or ():
            if key := view.pod_key(pod.uid):
                totals["namespace_measured_mib", _namespace(key)] += pod.memory_mib
    return Series(_text(lines), totals)


def _namespace(pod: str) -> str:
    return pod.partition("/")[0]


def _text(lines: dict[str, list[tuple[str, int]]]) -> dict[str, bytes]:
    return {
        family: "".join([f"gpubus_{family}{{{own}}} {+value}\n" for own, value in each]).encode()
        for family, each in lines.items()
    }
