"""The cards that a new pod could have now, by model. See docs/cli.md."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import fields

from consumers.explain.free_model import FreeModel
from consumers.placement.evaluation import charged
from consumers.placement.fit import fit
from consumers.placement.fit.card import need, no_room, unsuitable
from consumers.placement.fit.mig import obstacle
from consumers.placement.trial import Work
from consumers.scheduler.scheduler import Scheduler
from consumers.state.ledger import Charge
from consumers.state.nodes import CardState, NodeState
from consumers.state.refusals import Refusal
from pipeline.kube.objects import Node
from pipeline.mig import MigSlot, open_starts
from pipeline.request import GPU_RESOURCE, Ask, CardFilter, GpuRequest

_ANY = CardFilter()
_COUNTS = [each.name for each in fields(FreeModel) if each.type is int]
_LARGEST = ("most_on_one_node", "largest_share_mib")
_WHOLE, _LEAST = Ask(container=""), Ask(container="", memory_mib=1, cores=0)


class _Counted(NamedTuple):
    node: NodeState
    traits: Node | None
    models: dict[str, FreeModel]


class FreeCards:
    """It keeps each node's count until that node changes."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._counted: dict[str, _Counted] = {}

    def by_model(self, now: float) -> Work[list[FreeModel]]:
        view, counted = self._scheduler.view, dict[str, _Counted]()
        self._scheduler.allocator.sync(now)
        earmarked: dict[str, list[Charge]] = {}
        for earmark in self._scheduler.ranking.binding(now):
            for charge in earmark.charges:
                earmarked.setdefault(charge.node, []).append(charge)
        for name in view.names():
            if (kube := view.kube_node(name)) and view.has_node(name):
                node, known = (
                    charged(view.node(name), earmarked.get(name, ())),
                    self._counted.get(name),
                )
                if not (known and known.node is node and known.traits is kube.traits):
                    known = _Counted(node, kube.traits, {})
                    _count(node, view.node(name), kube.traits, known.models)
                    yield None
                counted[name] = known
        self._counted, rows = counted, dict[str, list[FreeModel]]()
        for each in counted.values():
            for model, row in each.models.items():
                rows.setdefault(model, []).append(row)
        return [_added(model, rows[model]) for model in sorted(rows)]


def _added(model: str, rows: list[FreeModel]) -> FreeModel:
    found = FreeModel(model=model)
    for name in _COUNTS:
        setattr(found, name, (max if name in _LARGEST else sum)(map(attrgetter(name), rows)))
    for row in rows:
        found.held_on |= row.held_on
        for profile, count in row.mig_room.items():
            found.mig_room[profile] = found.mig_room.get(profile, 0) + count
    return found


def _count(
    node: NodeState, unheld: NodeState, traits: Node | None, models: dict[str, FreeModel]
) -> None:
    """`unheld` is the same node without the room that the queue holds."""
    spare, wholes = unheld.spare, Counter[str]()
    exhausted = min(spare.cpu_milli, spare.memory_mib, spare.pods) <= 0
    usable = node.mode == "share" or _plugin_serves(node)
    unplaced, units = node.unplaced, node.units
    for card in node.cards:
        model = card.card.model
        if (row := models.get(model)) is None:
            row = models[model] = FreeModel(model=model)
        row.cards += 1
        if card.held.shares or node.unplaced > unheld.unplaced:
            row.held_on.setdefault(node.name, []).extend([card.card.index] * bool(card.held.shares))
        if card.card.fault:
            row.faulty += 1
        elif card.cordon is not None or (traits and traits.spec.unschedulable):
            row.cordoned += 1
        elif node.refusal or (exhausted and not card.pods):
            row.closed += 1
        elif exhausted:
            row.full += 1
        elif units is not None and usable and card.pickable:
            row.plugin_devices, units = row.plugin_devices + units, 0
            row.partly_free += 1
        elif node.mode == "observe":
            empty = card.pickable and units is None and _takes(card, _WHOLE)
            if empty and usable and unplaced <= 0:
                wholes[model] += 1
            elif empty and unplaced > unheld.unplaced:
                row.held += 1
            else:
                row.full += 1
            unplaced -= empty
        else:
            wholes[model] += _count_shared(card, row)
    for model, count in wholes.items():
        row = models[model]
        row.whole += count
        row.most_on_one_node = max(row.most_on_one_node, count)
        row.tainted += count if traits and _tainted(traits) else 0


def _count_shared(card: CardState, row: FreeModel) -> bool:
    """Counts a card that gpubus hands out itself, unless it is a whole one, which it reports."""
    instances = dict(_mig_room(card))
    for profile, count in instances.items():
        row.mig_room[profile] = row.mig_room.get(profile, 0) + count
    if shareable := _takes(card, _LEAST):
        row.largest_share_mib = max(row.largest_share_mib, card.free_mib)
    if _takes(card, _WHOLE):
        return True
    if card.held.shares and not card.pods:
        row.held += 1
    elif instances:
        row.mig += 1
    elif shareable:
        row.partly_free += 1
    else:
        row.full += 1
    return False


def _takes(card: CardState, ask: Ask) -> bool:
    return not (unsuitable(card, ask, _ANY) or no_room(card, need(ask, card)))


def _plugin_serves(node: NodeState) -> bool:
    return not isinstance(fit(node, GpuRequest((_WHOLE,)), lambda card, load: 0.0), Refusal)


def _mig_room(card: CardState) -> Iterator[tuple[str, int]]:
    table = card.card.mig_profiles if card.card.mig else ()
    for profile in sorted(table, key=lambda each: (each.compute_slices, each.memory_slices)):
        if profile.plain and not obstacle(card, Ask(container="", profile=profile.name), _ANY):
            slots, count = set(card.instances), 0
            while starts := open_starts(table, slots, profile):
                slots.add(MigSlot(profile.name, starts[0]))
                count += 1
            yield profile.name, min(count, card.slots - card.load.shares)


def _tainted(node: Node) -> bool:
    taints = node.spec.taints
    return any(each.key != GPU_RESOURCE and each.effect != "PreferNoSchedule" for each in taints)
