"""`gpubus free`."""

from consumers.api.items import Listing
from gpubus.cli.output import Output, Report
from gpubus.cli.viewing import INTERVAL_S, AccessFlags, IgnoredNamespace, Interval, Watch
from gpubus.render.free import draw_free


async def free(
    access: AccessFlags,
    output: Output = "table",
    watch: Watch = False,
    interval_s: Interval = INTERVAL_S,
    namespace: IgnoredNamespace = None,
) -> Report:
    """Show the cluster's free cards by model, with the largest share and the room in MIG."""
    models = await (await access.server()).free()
    if not models:
        return Report(Listing(models), lambda page: page.say("No GPU agent has reported yet."))
    return Report(Listing(models), lambda page: draw_free(page, models))
