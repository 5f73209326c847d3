"""`gpubus queue`."""

from gpubus.cli.viewing import Viewing, with_view_flags


@with_view_flags
def queue(viewing: Viewing) -> None:
    """Show what waits for GPUs, in order, and the room that is held for it."""
    from consumers.api.models import Listing
    from consumers.explain.queue import QueueItem
    from gpubus.cli.showing import Report
    from gpubus.render.queue import draw_queue

    # A place in the queue means little without the other teams', so only -n narrows it.
    namespace = viewing.scope().namespace if viewing.namespace else None

    async def read() -> Report:
        client = await viewing.access.server()
        found = await client.fetch("/v1/queue", Listing[QueueItem])
        items = [item for item in found.items if namespace in (None, item.namespace)]
        return Report(Listing(items), lambda page: draw_queue(page, items))

    viewing.show(read)
