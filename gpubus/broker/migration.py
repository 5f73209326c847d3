"""Takes over from the broker of an earlier chart, which has no login, and by default no volume.

The operator's Deployment has that broker's name, and keeps an old pod until the new one is ready.
So the old broker runs until the operator says that it is ready, whatever tool applied the chart.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from gpubus.broker.certificates import Certificates
from gpubus.broker.copying import copy_history, relay
from gpubus.broker.pods import ReleasePods, is_lost
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import GpubusError
from pipeline.events import MalformedError
from pipeline.kube.objects import Pod
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 3.0


async def migrate(release: ReleasePods, old: KafkaSettings, certificates: Certificates) -> None:
    """Returns when clients have their login, and no old broker has anything left to give."""

    async def pods(components: str) -> list[Pod]:
        return [pod for pod in await release.list(components) if not is_lost(pod)]

    async def has_old_broker() -> bool:
        return any(c.name == "kafka" for pod in await pods("kafka") for c in pod.spec.containers)

    async def until_no_old_client() -> None:
        flag, waiting = f"--kafka={old.address}", Outage(log, "keeping the old broker")
        while clients := [
            pod.metadata.name
            for pod in await pods("agent,server")
            if any(flag in each.args for each in pod.spec.containers)
        ]:
            waiting.failed(f"{len(clients)} pod(s) still use it, such as {clients[0]}")
            await asyncio.sleep(_PERIOD_S)

    async def copy() -> None:
        if await has_old_broker():
            await copy_history(old, certificates.settings)
            log.info("copied the old broker's topics")

    async def pass_on() -> None:
        if await has_old_broker():
            waiting = asyncio.create_task(retried("listing pods", until_no_old_client))
            try:
                await relay(old, certificates.settings, waiting.done)
            finally:
                waiting.cancel()
            log.info("the old broker has no client left, and all of its records are copied")

    if not certificates.login_issued:
        # No new server or agent starts without the login, so the old ones work on meanwhile.
        await retried("copying the old broker's topics", copy)
        await retried("issuing the login", partial(certificates.renew, issue_login=True))
    await retried("relaying from the old broker", pass_on)


async def retried(what: str, step: Callable[[], Awaitable[None]]) -> None:
    outage = Outage(log, what)
    while True:
        try:
            await step()
        except (GpubusError, MalformedError) as error:
            outage.failed(str(error))
            await asyncio.sleep(1)
        else:
            return outage.over()
