"""`gpubus queue`."""

from typing import Annotated

from consumers.api.items import Listing
from consumers.explain.answers import QueueItem
from gpubus.cli.listing import NAMES, Columns, ListFlags
from gpubus.cli.options import flag
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
from gpubus.client.server import within
from gpubus.render.queue import draw_queue

QUEUE: Columns[QueueItem] = {
    **NAMES,
    "priority": lambda item: item.priority,
    "gpus": lambda item: item.gpus,
    "waited": lambda item: item.waited_seconds,
    "start": lambda item: item.start.likely_seconds if item.start else None,
    "reason": lambda item: item.reason,
    "team": lambda item: item.team,
    "user": lambda item: item.user or None,
}


async def queue(
    viewing: ViewFlags,
    listing: ListFlags,
    unfold: Annotated[bool, flag("unfold", "Give each job of a sweep its own row.")] = False,
) -> Report:
    """Show what waits for GPUs, in order, and the room that is held for it."""
    listing.check(QUEUE)
    # A place in the queue means little without the other teams', so only -n narrows it.
    namespace = viewing.narrowed().namespace
    client = await viewing.access.server()
    found = await client.fetch(within("/v1/queue", namespace), Listing[QueueItem])
    items = [item for item in found.items if namespace in (None, item.namespace)]
    elsewhere = len(found.items) - len(items)
    if listing.selector:  # A gang is shown if any of its members matches.
        pods = listing.matching(await client.pods(), lambda pod: pod.labels)
        names = {(pod.namespace, "pod", pod.name) for pod in pods}
        names |= {(pod.namespace, "gang", pod.gang) for pod in pods if pod.gang}
        items = [item for item in items if (item.namespace, item.kind, item.name) in names]
    items = listing.sorted(items, QUEUE)
    if not found.items and (await viewing.access.own(viewing.narrowed())).own:
        return Report(found, lambda page: page.say("Nothing of yours waits for a GPU."))
    return listing.report(
        Listing(items),
        len(items),
        lambda page: draw_queue(page, items, namespace, elsewhere, unfold=unfold),
    )
