"""What running pods have booked and not used."""

import asyncio
from functools import partial

from consumers.explain.waste import IDLE_AFTER_S
from gpubus.cli.accounts import idle
from gpubus.cli.listing import ListFlags
from gpubus.console.source import SELDOM_S, Context, Query, Source


async def show(source: Source, _: Query) -> Context:
    read = partial(idle, source.flags, ListFlags())
    spaces, pods = await asyncio.gather(
        source.readings.get("idle namespaces", partial(read, by="namespace"), SELDOM_S),
        source.readings.get("idle pods", partial(read, by="pod"), SELDOM_S),
    )
    return {"spaces": spaces, "pods": pods, "idle_after_s": IDLE_AFTER_S}
