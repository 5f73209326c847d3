"""Running things for the length of a test, and waiting for what they do."""

import asyncio
import contextlib
import inspect
import time


@contextlib.asynccontextmanager
async def background(coroutine):
    """Run a loop beside the test. If it crashes, so does the test."""
    task = asyncio.ensure_future(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def until(probe, timeout=120, every=0.1):
    """The probe's first true result. The timeout guards against a hang; it is no speed target."""
    deadline = time.monotonic() + timeout
    while True:
        result = probe()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"gave up after {timeout} s; the last was {result!r}"
        await asyncio.sleep(every)
