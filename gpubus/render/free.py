"""What `gpubus free` prints."""

from collections.abc import Iterator, Sequence

from consumers.explain.free_model import FreeModel
from gpubus.render.format import short_model
from gpubus.render.grid import Grid, Page

_FIGURES = ("FREE CARDS", "ON ONE NODE", "LARGEST SHARE")


def draw_free(page: Page, models: Sequence[FreeModel]) -> None:
    grid = Grid("MODEL", *_FIGURES, "THE OTHERS", right=_FIGURES)
    for row in models:
        grid.add(
            short_model(row.model),
            f"{row.whole} of {row.cards}",
            str(row.most_on_one_node),
            f"{row.largest_share_mib} MiB" if row.largest_share_mib else "-",
            others(row) or "-",
        )
    page.table(grid)
    for row in models:
        for remark in remarks(row):
            page.say(f"{short_model(row.model)}: {remark}.", indent=2)


def others(row: FreeModel) -> str:
    counts = {
        "partly free": row.partly_free,
        "in MIG mode": row.mig,
        "full": row.full,
        "held": row.held,
        "faulty": row.faulty,
        "cordoned": row.cordoned,
        "on closed nodes": row.closed,
    }
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


def remarks(row: FreeModel) -> Iterator[str]:
    if row.mig_room:
        room = " or ".join(f"{count} x {profile}" for profile, count in row.mig_room.items())
        yield f"MIG has room for {room}"
    if row.plugin_devices:
        yield f"another plugin has {row.plugin_devices} free device(s), each a part of a card"
    if row.tainted:
        yield f"{row.tainted} of the free cards are on tainted nodes, and need a toleration"
