"""`gpubus quota`."""

from collections.abc import Callable

from consumers.explain.standings import QuotaItem, Standings
from gpubus.cli.listing import NAMES, Columns, ListFlags, SortBy
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
from gpubus.client.server import within
from gpubus.render.quotas import draw_quotas
from pipeline.quotas import MEMORY


def _memory(figure: str) -> Callable[[QuotaItem], int | None]:
    """Figures of different units do not compare, so a quota that counts no memory comes last."""
    return lambda item: next((getattr(e, figure) for e in item.limits if e.unit == MEMORY), None)


def _cards(figure: str) -> Callable[[QuotaItem], float | None]:
    return lambda item: getattr(item.cards, figure) if item.cards else None


QUOTAS: Columns[QuotaItem] = {
    **NAMES,
    "quota": lambda item: item.key,
    "min": _memory("min"),
    "max": _memory("max"),
    "booked": _memory("used"),
    "borrows": lambda item: (_cards if item.only_a_team else _memory)("borrowed")(item),
    "lends": _memory("lent"),
    "waiting": lambda item: item.waiting_pods,
    "over-quota": lambda item: item.stopped_pods,
    "team": lambda item: item.key,
    **{figure: _cards(figure) for figure in ("guarantee", "limit", "used", "share")},
    "recent": lambda item: item.recent_use,
    "weight": lambda item: item.weight,
}


async def quota(viewing: ViewFlags, sort_by: SortBy = "") -> Report:
    """Show each GPU quota and team: its limits, use and share, what it borrows, and what waits."""
    listing = ListFlags(sort_by=sort_by)
    listing.check(QUOTAS)
    # What one team lends another borrows, so only -n narrows it.
    namespace = viewing.narrowed().namespace
    client = await viewing.access.server()
    found = await client.fetch(within("/v1/quotas", namespace), Standings)
    items = listing.sorted(_over(namespace, found.items) if namespace else found.items, QUOTAS)
    notes = found.notes
    return Report(Standings(items, notes), lambda page: draw_quotas(page, items, namespace, notes))


def _over(namespace: str, items: list[QuotaItem]) -> list[QuotaItem]:
    """Those that count its pods, with their parents."""
    parents, found = set(), []
    for item in reversed(items):
        if namespace in (item.namespace, *item.namespaces) or (item.kind, item.name) in parents:
            parents.add((item.kind, item.parent))
            found.append(item)
    return found[::-1]
