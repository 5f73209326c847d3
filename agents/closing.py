"""An agent that is told to stop first closes its node, and serves the pods that are on their way.

The kubelet fails for good any GPU pod that it admits while no plugin is connected, and
the holder goes with the agent's pod.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from agents.agent import Agent
from pipeline.events import STOPPING, MalformedError
from pipeline.kube.client import ApiError
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

PATIENCE_S = 40.0
"""How long to wait after the bind deadline. The agent's grace period must exceed their sum."""
_ON_THE_BUS_S = 2.0
"""How long the servers get to read that the node is closed."""
_POLL_S = 0.2


async def close_node(
    agent: Agent, awaited: Callable[[], Awaitable[list[str]]], bind_deadline_s: float
) -> None:
    """`awaited` names the pods that are bound here and that the kubelet has yet to admit."""
    log.info("closing the node before the agent stops")
    cause = "Kafka did not take the news"
    try:
        async with asyncio.timeout(bind_deadline_s + PATIENCE_S):
            await agent.announce(STOPPING)
            await asyncio.sleep(_ON_THE_BUS_S + bind_deadline_s)
            cause, waiting = "the API server does not answer", Outage(log, "waiting for pods")
            while True:
                with contextlib.suppress(ApiError, MalformedError):
                    if not (pods := await awaited()):
                        return
                    cause = f"the kubelet has not admitted {', '.join(pods[:3])}"
                waiting.failed(cause)
                await asyncio.sleep(_POLL_S)
    except TimeoutError:
        log.warning("stopping although %s; pods that reach this node now will fail", cause)
