"""What `gpubus quota` prints."""

from collections.abc import Sequence

from consumers.explain.quotas import QuotaItem
from gpubus.render.grid import Grid, Page
from pipeline.quotas import MEMORY


def draw_quotas(page: Page, items: Sequence[QuotaItem], namespace: str | None) -> None:
    if not items:
        page.say(f"No quota limits GPUs {f'in namespace {namespace}' if namespace else 'here'}.")
    numbers = ("MIN", "MAX", "BOOKED", "BORROWS", "LENDS", "WAITING", "OVER-QUOTA")
    grid = Grid("QUOTA", "UNIT", *numbers, right=numbers)
    for item in items:
        for row, limit in enumerate(item.limits):
            figures = (limit.min, limit.max, limit.used, limit.borrowed or None, limit.lent or None)
            grid.add(
                "" if row else item.key,
                "MiB" if limit.unit == MEMORY else limit.unit,
                *("-" if figure is None else str(figure) for figure in figures),
                *("" if row else str(count) for count in (item.waiting_pods, item.stopped_pods)),
            )
    page.table(grid)
    for item in items:
        if item.namespaces not in ([], [item.namespace]):
            page.say(f"{item.key} counts {', '.join(item.namespaces)}.", indent=2)
        if item.blocked_pods:
            text = f"a disruption budget keeps {item.blocked_pods} pod(s) from their guarantee"
            page.say(f"{item.key}: {text}.", indent=2)
        for problem in item.problems:
            page.say(f"{item.kind} {item.key}: {problem}.", indent=2)
