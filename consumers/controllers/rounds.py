"""What the leader's periodic loops have in common."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from consumers.state.view import View
from pipeline.events import MalformedError
from pipeline.kube.client import ApiError
from pipeline.tasks import Outage


async def rounds(view: View, period_s: float) -> AsyncIterator[float]:
    """The monotonic time after each period, while the view is ready."""
    while True:
        await asyncio.sleep(period_s)
        if view.ready:
            yield time.monotonic()


@contextlib.contextmanager
def attempt(outage: Outage, prefix: str = "") -> Iterator[None]:
    """Logs a failed call to the API server, which a later round makes again."""
    try:
        yield
    except (ApiError, MalformedError) as error:
        outage.failed(f"{prefix}{error}")
    else:
        outage.over()
