"""The map: a row for each node, and a cell for each card."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from consumers.api.items import GpuItem, NodeItem
from consumers.explain.answers import QueueItem
from consumers.explain.free_model import FreeModel
from gpubus.console.palette import Badge, Palette
from gpubus.render.format import short_model
from gpubus.render.nodes import card_notes, node_status
from pipeline.mig import describe_layout

Held = Mapping[int | None, str]
"""For which job each of a node's cards is held. None stands for cards of the kubelet's choice."""

_STEPS = 8
_ANY_CARD = (None,)
_SOME_JOB = "a job that waits"


class Cell(NamedTuple):
    style: str
    mark: str
    text: str


class Row(NamedTuple):
    name: str
    model: str
    remark: str
    """What its cells do not say."""
    closed: bool
    empty: bool
    held: bool
    mig: bool
    troubled: bool
    teams: frozenset[str]
    cells: tuple[Cell, ...]


SHOWS: dict[str, tuple[str, Callable[[Row], bool]]] = {
    "": ("All nodes", lambda row: True),
    "empty": ("With empty cards", lambda row: row.empty),
    "held": ("Held", lambda row: row.held),
    "mig": ("MIG", lambda row: row.mig),
    "trouble": ("In trouble", lambda row: row.troubled),
}


class _Drawn(NamedTuple):
    node: NodeItem
    looks: NodeItem
    held: Held
    row: Row


class ClusterMap:
    """It keeps each row until its node changes."""

    def __init__(self, palette: Palette) -> None:
        self._palette = palette
        self._drawn: dict[str, _Drawn] = {}

    def rows(self, nodes: Mapping[str, NodeItem], rooms: Mapping[str, Held]) -> list[Row]:
        before, self._drawn = self._drawn, {}
        if not before:
            cards = (gpu for node in nodes.values() for gpu in node.gpus)
            self._palette.learn(team for gpu in cards for team in gpu.teams)
        for name in sorted(nodes):
            node, held, drawn = nodes[name], rooms.get(name, {}), before.get(name)
            if drawn is None or drawn.node is not node or drawn.held != held:
                looks = _unmeasured(node)
                same = drawn and (drawn.looks, drawn.held) == (looks, held) and drawn.row
                drawn = _Drawn(node, looks, held, same or self._row(node, held))
            self._drawn[name] = drawn
        return [each.row for each in self._drawn.values()]

    def _row(self, node: NodeItem, held: Held) -> Row:
        gpus, status = node.gpus, node_status(node)
        closed = bool(node.refusal or node.unschedulable)
        cells = tuple(self._cell(gpu, held.get(gpu.index)) for gpu in gpus)
        return Row(
            name=node.name,
            model=" + ".join(sorted({short_model(gpu.model) for gpu in gpus})) or "No cards",
            remark=status if closed else "room held" if None in held else "",
            closed=closed,
            empty=not closed and any(not cell.style for cell in cells),
            held=bool(held) or any(gpu.held_mib for gpu in gpus),
            mig=any(gpu.mig for gpu in gpus),
            troubled=status != "ready" or any(gpu.drift for gpu in gpus),
            teams=frozenset(team for gpu in gpus for team in gpu.teams),
            cells=cells,
        )

    def _cell(self, gpu: GpuItem, held_for: str | None) -> Cell:
        badges = [self._palette.badge(team) for team in dict.fromkeys(gpu.teams)]
        part = min(1, gpu.booked_mib / max(1, gpu.usable_mib))
        states = {
            "faulty": not gpu.healthy,
            "cordoned": gpu.cordon is not None,
            "held": bool(held_for or gpu.held_mib),
            "mig": gpu.mig,
        }
        styles = [state for state, applies in states.items() if applies]
        mark = _mark(styles, badges)
        if badges:
            styles += [f"c{badges[0].colour}", f"f{max(1, round(part * _STEPS))}"]
            styles += [f"s{each.colour}" for each in badges[1:2]]
        facts = "; ".join(_facts(gpu, badges, part, held_for))
        return Cell(" ".join(styles), mark, facts)


def chosen(rows: Iterable[Row], query: Mapping[str, str]) -> list[Row]:
    """Those that a page's `show`, `team` and `q` leave. `q` is a part of a name or a model."""
    shown = SHOWS.get(query.get("show", ""), SHOWS[""])[1]
    team, text = query.get("team"), query.get("q", "").strip().lower()
    return [
        row
        for row in rows
        if shown(row) and (not team or team in row.teams)
        if text in row.name or text in row.model.lower()
    ]


def held_rooms(free: Iterable[FreeModel], queue: Iterable[QueueItem]) -> dict[str, Held]:
    """By node. The queue says for whom, but has only the jobs that the reader may see."""
    rooms: dict[str, dict[int | None, str]] = defaultdict(dict)
    for item in queue:
        for room in item.held:
            for index in room.gpus or _ANY_CARD:
                rooms[room.node].setdefault(index, item.key)
    for model in free:
        for name, cards in model.held_on.items():
            for index in cards or _ANY_CARD:
                rooms[name].setdefault(index, _SOME_JOB)
    return dict(rooms)


def _unmeasured(node: NodeItem) -> NodeItem:
    """Most of a node's changes are new samples of its use, which the map does not show."""
    gpus = [replace(gpu, measured_mib=None, utilization_percent=None) for gpu in node.gpus]
    return replace(node, gpus=gpus)


def _mark(states: Sequence[str], badges: Sequence[Badge]) -> str:
    if "faulty" in states:
        return "✕"
    if badges:
        return badges[0].mark + "+" * (len(badges) > 1)
    return states[0][0].upper() if states else ""


def _facts(gpu: GpuItem, badges: Sequence[Badge], part: float, whose: str | None) -> Iterator[str]:
    teams = ", ".join(badge.name for badge in badges)
    yield f"GPU {gpu.index}: " + (f"{teams}, {part:.0%} booked" if teams else "no pod")
    if whose or gpu.held_mib:
        yield f"held for {whose or _SOME_JOB}"
    if gpu.mig:
        yield f"MIG: {describe_layout(gpu.mig_desired)}"
    yield from (note.lstrip(": ") for note in card_notes(gpu))
