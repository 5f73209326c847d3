"""What `gpubus queue` prints, and what `gpubus why` says of a pod's turn."""

from collections.abc import Sequence

from consumers.explain.answers import HeldRoom, QueueItem, Turn
from gpubus.render.format import UNKNOWN, age, place
from gpubus.render.grid import Grid, Page

_NODES_NAMED = 4


def draw_queue(
    page: Page, items: Sequence[QueueItem], namespace: str | None, elsewhere: int
) -> None:
    if not items:
        where = f" in namespace {namespace}" if namespace else ""
        others = f" Others have {elsewhere} waiting; -A shows all." if elsewhere else ""
        page.say(f"Nothing waits for a GPU{where}.{others}")
    numbers = ("#", "PRIORITY", "GPUS", "WAITED")
    grid = Grid("NAME", *numbers, "HELD", "REASON", right=numbers)
    for item in items:
        size = "" if item.state == "incomplete" else f" of {item.pods}"  # Its reason gives that.
        grid.add(
            f"{item.key} (gang{size})" if item.kind == "gang" else item.key,
            str(item.position or "-"),
            str(item.priority),
            str(item.gpus),
            UNKNOWN if item.waited_seconds is None else age(item.waited_seconds),
            _rooms(item.held) or "-",
            item.reason,
        )
    page.table(grid)
    if any(item.position is None for item in items):
        page.say("Those without a number lack more than room, and hold up nobody.")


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
    if item.held and item.state == "waiting":
        page.say(f"Room is held for it on {', '.join(_rooms(item.held))}.", indent=2)
    for whom, nodes in list(turn.held_for.items())[:_NODES_NAMED]:
        page.say(f"Room is held for {whom} on {', '.join(_some(nodes))}.", indent=2)


def _rooms(held: Sequence[HeldRoom]) -> list[str]:
    return _some([place(room.node, room.gpus) for room in held])


def _some(texts: Sequence[str]) -> list[str]:
    more = len(texts) - _NODES_NAMED
    return [*texts[:_NODES_NAMED], f"{more} more nodes"] if more > 0 else list(texts)
