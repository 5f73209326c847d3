"""Calls to the API server whose failure is routine."""

import contextlib
from collections.abc import Container, Iterator

from pipeline.events import MalformedError
from pipeline.kube.client import ApiError
from pipeline.tasks import Outage


@contextlib.contextmanager
def attempt(
    outage: Outage, prefix: str = "", cure: str = "", benign: Container[int] = ()
) -> Iterator[None]:
    """Logs a failed call that will be made again, unless its status is `benign`."""
    try:
        yield
        outage.over()
    except (ApiError, MalformedError) as error:
        if getattr(error, "status", None) not in benign:
            outage.failed(f"{prefix}{error}{cure and '; '}{cure}")


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """`contextlib.suppress`, for the refusals with these statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise
