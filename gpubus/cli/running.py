"""Running a command's coroutine: signals and logging."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import Literal

import uvloop

from pipeline.bus.base import Bus
from pipeline.bus.settings import KafkaSettings

LogLevel = Literal["debug", "info", "warning", "error"]


def tune_collector() -> None:
    """The view is many long-lived objects with no cycles, and a scan of them would stall replies.

    So young collections stay small, a full one is rare, and none looks at what was imported.
    """
    gc.freeze()
    gc.set_threshold(10_000, 2, 1000)


def run_until_signal(work: Callable[[], Awaitable[None]], level: LogLevel) -> None:
    """SIGINT, SIGTERM and SIGHUP cancel the work, which is then no failure."""
    logging.basicConfig(level=level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    if level != "debug":
        # In an outage aiokafka logs several lines a second. We log the cause once.
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

    async def run() -> None:
        task = asyncio.ensure_future(work())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(
                    number, lambda: task.cancelling() or task.cancel()
                )
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(run())


def run_on_kafka(
    settings: KafkaSettings, work: Callable[[Bus], Awaitable[None]], level: LogLevel
) -> None:
    from pipeline.bus.kafka import KafkaBus

    async def run() -> None:
        async with contextlib.aclosing(KafkaBus(settings)) as bus:
            await work(bus)

    run_until_signal(run, level)
