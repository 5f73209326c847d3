"""`gpubus quota`."""

from gpubus.cli.listing import ListFlags, SortBy
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags


async def quota(viewing: ViewFlags, sort_by: SortBy = "") -> Report:
    """Show each GPU quota: its limits and use, what it borrows or lends, and what waits on it."""
    from consumers.api.models import Listing
    from consumers.explain.quotas import QuotaItem
    from gpubus.cli.columns import QUOTAS
    from gpubus.render.quotas import draw_quotas

    listing = ListFlags(sort_by=sort_by)
    listing.check(QUOTAS)
    # What one team lends another borrows, so only -n narrows it.
    namespace = viewing.narrowed().namespace
    client = await viewing.access.server()
    found = await client.fetch("/v1/quotas", Listing[QuotaItem])
    items = [q for q in found.items if namespace in (None, q.namespace, *q.namespaces)]
    items = listing.sorted(items, QUOTAS)
    return Report(Listing(items), lambda page: draw_quotas(page, items, namespace))
