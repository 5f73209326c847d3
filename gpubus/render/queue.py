"""What `gpubus queue` prints, and what `gpubus why` says of a pod's turn."""

from collections.abc import Sequence

from consumers.explain.answers import HeldRoom, QueueItem, Turn
from gpubus.render.format import UNKNOWN, age, place
from gpubus.render.grid import Grid, Page
from gpubus.render.starts import start_range, start_sentence

_NODES_NAMED = 4
_SWEEP = 5
"""So many like jobs of one person share a row."""


def draw_queue(
    page: Page,
    items: Sequence[QueueItem],
    namespace: str | None,
    elsewhere: int,
    *,
    unfold: bool = False,
) -> None:
    if not items:
        where = f" in namespace {namespace}" if namespace else ""
        others = f" Others have {elsewhere} waiting; -A shows all." if elsewhere else ""
        page.say(f"Nothing waits for a GPU{where}.{others}")
    numbers = ("#", "PRIORITY", "GPUS", "WAITED")
    grid = Grid("NAME", *numbers, "START", "HELD", "REASON", right=numbers, wide=("TEAM", "USER"))
    rows = [[item] for item in items] if unfold else folded(items)
    for row in rows:
        item = row[0]
        waits = [each.waited_seconds for each in row if each.waited_seconds is not None]
        places = sorted(each.position for each in row if each.position)
        whose = f" by {item.user}" if item.user else ""
        size = "" if item.state == "incomplete" else f" of {item.pods}"  # Its reason gives that.
        name = f"{item.key} (gang{size})" if item.kind == "gang" else item.key
        grid.add(
            f"{name} and {len(row) - 1} more{whose}" if row[1:] else name,
            f"{places[0]}-{places[-1]}" if places[1:] else str(item.position or "-"),
            str(item.priority),
            str(item.gpus),
            age(max(waits)) if waits else UNKNOWN,
            start_range(item.start),
            rooms(item.held) or "-",
            item.reason,
            item.team or "-",
            item.user or "-",
        )
    page.table(grid)
    if len(rows) < len(items):
        page.say("A sweep has one row, with its first and last number; --unfold lists each job.")
    if any(item.position is None for item in items):
        page.say("Those without a number lack more than room, and hold up nobody.")


def folded(items: Sequence[QueueItem]) -> list[list[QueueItem]]:
    """A sweep stands where its first job does. A job for which room is held keeps its own row."""

    def likeness(item: QueueItem) -> object:
        whose = item.namespace, item.team, item.user, item.key if item.held else ""
        return whose, item.kind, item.priority, item.pods, item.gpus, item.state, item.reason

    sweeps: dict[object, list[QueueItem]] = {}
    for item in items:
        sweeps.setdefault(likeness(item), []).append(item)
    found = ((item, sweeps[likeness(item)]) for item in items)
    return [
        [item] if len(sweep) < _SWEEP else sweep
        for item, sweep in found
        if len(sweep) < _SWEEP or item is sweep[0]
    ]


def draw_turn(page: Page, turn: Turn) -> None:
    item, gang = turn.item, turn.gang
    if gang and item.state == "incomplete" and gang.size:
        page.say(f"Of its members, {gang.waiting} wait for GPUs and {gang.bound} are bound.")
    if gang and gang.not_ready:
        page.say(f"Gated, or not bound for reasons of their own: {', '.join(gang.not_ready)}.")
    if turn.domain:
        page.say(f"{turn.domain[0].upper()}{turn.domain[1:]}.", indent=2)
    if item.position and item.state != "placing":
        more = turn.ahead - len(turn.first_ahead)
        ahead = ", ".join(turn.first_ahead) + (f" and {more} more" if more else "")
        behind = f"number {item.position} in the queue, behind {ahead}"
        page.say(f"It is {behind if ahead else 'first in the queue'}.", indent=2)
    if item.state != "placing" and (item.position or item.start):
        page.say(start_sentence(item.start), indent=2)
    for sentence in turn.order:
        page.say(sentence, indent=2)
    if item.held and item.state == "waiting":
        page.say(f"Room is held for it on {', '.join(rooms(item.held))}.", indent=2)
    for whom, nodes in list(turn.held_for.items())[:_NODES_NAMED]:
        page.say(f"Room is held for {whom} on {', '.join(_some(nodes))}.", indent=2)


def rooms(held: Sequence[HeldRoom]) -> list[str]:
    return _some([place(room.node, room.gpus) for room in held])


def _some(texts: Sequence[str]) -> list[str]:
    more = len(texts) - _NODES_NAMED
    return [*texts[:_NODES_NAMED], f"{more} more nodes"] if more > 0 else list(texts)
