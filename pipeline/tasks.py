"""Running long-lived loops together."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

Loop = Callable[[], Awaitable[object]]


async def supervise(loops: Mapping[str, Loop]) -> None:
    """Run until cancelled. Loops retry their routine failures; if one ends, all end.

    The first failure is raised as it is, so that callers need not unwrap a group.
    """
    ended = await until_first(*(loop() for loop in loops.values()))
    raise RuntimeError(f"{list(loops)[ended]} ended before shutdown was requested")


def restarting(loops: Mapping[str, Loop], pause_s: float = 5) -> dict[str, Loop]:
    """Restart these loops when they fail, so that a fault in one does not stop scheduling."""

    async def keep(name: str, loop: Loop) -> None:
        while True:
            try:
                await loop()
            except Exception:
                logging.getLogger(__name__).exception("%s failed, and starts again", name)
            await asyncio.sleep(pause_s)

    return {name: partial(keep, name, loop) for name, loop in loops.items()}


async def wait_at_most(seconds: float | None, work: Awaitable[object]) -> None:
    """Returns when the work ends, or cancels it when the time is up."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work


async def until_first(*works: Awaitable[object]) -> int:
    """Once one ends, cancel the rest and wait for them. Returns its position, or raises."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        if not task.cancelled() and (error := task.exception()):
            raise error
    return tasks.index(done.pop())


class Outage:
    """Logs a failure that is retried: once per cause, and once when it is over."""

    def __init__(self, log: logging.Logger | str, what: str) -> None:
        """`log` is a logger, or the name of one."""
        self._log = logging.getLogger(log) if isinstance(log, str) else log
        self._what = what
        self.cause: str | None = None

    def failed(self, cause: str) -> None:
        if cause != self.cause:
            self._log.warning("%s: %s", self._what, cause)
        self.cause = cause

    def over(self) -> None:
        if self.cause is not None:
            self._log.info("%s: recovered", self._what)
        self.cause = None
