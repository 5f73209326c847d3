"""`gpubus quota`."""

from collections.abc import Callable

from consumers.api.items import Listing
from consumers.explain.quotas import QuotaItem
from gpubus.cli.listing import NAMES, Columns, ListFlags, SortBy
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
from gpubus.render.quotas import draw_quotas
from pipeline.quotas import MEMORY


def _memory(figure: str) -> Callable[[QuotaItem], int | None]:
    """Figures of different units do not compare, so a quota that counts no memory comes last."""
    return lambda item: next((getattr(e, figure) for e in item.limits if e.unit == MEMORY), None)


QUOTAS: Columns[QuotaItem] = {
    **NAMES,
    "quota": lambda item: item.key,
    "min": _memory("min"),
    "max": _memory("max"),
    "booked": _memory("used"),
    "borrows": _memory("borrowed"),
    "lends": _memory("lent"),
    "waiting": lambda item: item.waiting_pods,
    "over-quota": lambda item: item.stopped_pods,
}


async def quota(viewing: ViewFlags, sort_by: SortBy = "") -> Report:
    """Show each GPU quota: its limits and use, what it borrows or lends, and what waits on it."""
    listing = ListFlags(sort_by=sort_by)
    listing.check(QUOTAS)
    # What one team lends another borrows, so only -n narrows it.
    namespace = viewing.narrowed().namespace
    client = await viewing.access.server()
    found = await client.fetch("/v1/quotas", Listing[QuotaItem])
    items = [q for q in found.items if namespace in (None, q.namespace, *q.namespaces)]
    items = listing.sorted(items, QUOTAS)
    return Report(Listing(items), lambda page: draw_quotas(page, items, namespace))
