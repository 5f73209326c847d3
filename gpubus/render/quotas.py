"""What `gpubus quota` prints."""

from collections.abc import Iterator, Sequence

from consumers.explain.standings import Cards, QuotaItem
from gpubus.render.grid import Grid, Page
from pipeline.quotas import ANY_MODEL, MEMORY, in_unit, memory_unit

NO_BOUND = 10**9
_NAMED = 8


def draw_quotas(
    page: Page, items: Sequence[QuotaItem], namespace: str | None, notes: Sequence[str] = ()
) -> None:
    if all(item.kind == "Namespace" for item in items):
        page.say(f"No quota limits GPUs {f'in namespace {namespace}' if namespace else 'here'}.")
    page.table(quota_grid(items))
    page.table(_teams(with_cards(items)))
    for text in (*(text for item in items for text in remarks(item)), *notes):
        page.say(text, indent=2)


def with_cards(items: Sequence[QuotaItem]) -> list[QuotaItem]:
    """The teams. Among trees an elastic quota has a share in cards too."""
    return [i for i in items if i.only_a_team or (i.cards and i.cards.share is not None)]


def quota_grid(items: Sequence[QuotaItem]) -> Grid:
    numbers = ("MIN", "MAX", "BOOKED", "BORROWS", "LENDS", "WAITING", "OVER-QUOTA")
    grid = Grid("QUOTA", "UNIT", *numbers, right=numbers)
    for item in items:
        for row, limit in enumerate(item.limits):
            figures = (limit.min, limit.max, limit.used, limit.borrowed or None, limit.lent or None)
            largest = max(filter(None, figures), default=0)
            unit, size = memory_unit(largest) if limit.unit == MEMORY else (limit.unit, 1)
            grid.add(
                "" if row else item.key,
                unit,
                *("-" if figure is None else in_unit(figure, size) for figure in figures),
                *("" if row else str(count) for count in (item.waiting_pods, item.stopped_pods)),
            )
    return grid


def _teams(teams: Sequence[QuotaItem]) -> Grid:
    numbers = ("GUARANTEE", "LIMIT", "USED", "SHARE", "BORROWS", "WAITING", "RECENT")
    more = ("WEIGHT", "OVER-QUOTA")
    grid = Grid("TEAM", "MODEL", *numbers, right=numbers + more, wide=(*more, "NAMESPACES"))
    below: dict[tuple[str, str], list[QuotaItem]] = {}
    for team in teams:
        below.setdefault((team.kind, team.parent) if team.parent else ("", ""), []).append(team)
    shown = {(team.kind, team.name) for team in teams}
    coming = [team for key, own in below.items() if key not in shown for team in own][::-1]
    while coming:
        team = coming.pop()
        coming += below.get((team.kind, team.name), [])[::-1]
        remark = " (no team)" if team.kind == "Namespace" else "" if team.enforced else " (KAI's)"
        grid.add(
            "  " * team.depth + team.key + remark,
            "all",
            *_figures(team.cards or Cards()),
            str(team.waiting_pods) if team.enforced else "-",
            number(team.recent_use),
            number(team.weight),
            str(team.stopped_pods),
            _some(team.namespaces) or "-",
        )
        for model, cards in team.models.items():
            grid.add("", model, *_figures(cards), *[""] * 5)
    return grid


def _figures(cards: Cards) -> Iterator[str]:
    return map(
        number, (cards.guarantee, cards.limit, cards.used, cards.share, cards.borrowed or None)
    )


def number(cards: float | None) -> str:
    return "-" if cards is None else "all" if cards >= NO_BOUND else f"{round(cards, 2):g}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (
        f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
    )


def remarks(item: QuotaItem) -> Iterator[str]:
    if not item.only_a_team and item.namespaces not in ([], [item.namespace]):
        yield f"{item.key} counts {', '.join(item.namespaces)}."
    if window := item.window:
        amounts = " and ".join(
            f"{number(amount)} {'card(s)' if key == ANY_MODEL else key}"
            for key, amount in window.guarantee.items()
        )
        when = "is open" if window.open else f"opens at {window.since}, and lasts"
        yield f"{item.key}: a window of {amounts or 'nothing'} {when} until {window.until}."
    if item.blocked_pods:
        text = f"a disruption budget keeps {item.blocked_pods} pod(s) from their guarantee"
        yield f"{item.key}: {text}."
    for problem in item.problems:
        yield f"{item.kind} {item.key}: {problem}."
