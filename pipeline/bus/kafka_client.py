"""Starting and stopping aiokafka's clients so that neither can hang or leak a cancellation."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from pipeline.bus.base import BusError
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import describe

REBUILD_AFTER_S = 15.0
"""aiokafka bootstraps only once, so a client that fails for this long is replaced."""


@contextlib.asynccontextmanager
async def kafka_call(settings: KafkaSettings, seconds: float) -> AsyncIterator[None]:
    """Put a deadline on calls to Kafka, and turn their failures into BusError."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except (KafkaError, OSError) as error:
        raise BusError(
            f"Kafka at {settings.address} failed ({describe(error)}); "
            "check that it runs, and check --kafka and the TLS and SASL settings"
        ) from error


@contextlib.asynccontextmanager
async def admin_call(settings: KafkaSettings, seconds: float) -> AsyncIterator[Any]:
    """`kafka_call`, with an admin client that lasts as long."""
    admin = AIOKafkaAdminClient(**settings.client_options())
    try:
        async with kafka_call(settings, seconds):
            await admin.start()
            yield admin
    finally:
        await shut_down(admin.close())


async def shut_down(stopping: Coroutine[Any, Any, None]) -> None:
    """Run a client's `stop()`, which in an outage may hang or end as if cancelled.

    A slow one continues in the background, so that it still closes its connections.
    """
    task = asyncio.ensure_future(asyncio.wait_for(stopping, 30))
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([task], timeout=3)
