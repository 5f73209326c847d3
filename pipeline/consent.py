"""The annotations by which a pod, or its namespace, agrees to be evicted."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import NamedTuple

from pipeline.quantity import parse_duration

RECLAIM_ANNOTATION = "gpubus.io/reclaim-when-idle"
MOVABLE_ANNOTATION = "gpubus.io/movable"
REPLACES_ANNOTATION = "gpubus.io/replaces"
"""gpubus writes `idle` or `moved` on the replacement of a pod that it evicted as such."""

_YES_OR_NO = {"true": True, "false": False}


class Consent(NamedTuple):
    """What a pod agrees to. None defers to its namespace, and an unreadable value means no."""

    idle_s: float | None = None
    movable: bool | None = None

    def within(self, namespace: "Consent") -> "Consent":
        return Consent(
            namespace.idle_s if self.idle_s is None else self.idle_s,
            namespace.movable if self.movable is None else self.movable,
        )


UNSAID = Consent()


def read_consent(annotations: Mapping[str, str]) -> Consent:
    idle, movable = annotations.get(RECLAIM_ANNOTATION), annotations.get(MOVABLE_ANNOTATION)
    if idle is None and movable is None:
        return UNSAID
    return Consent(
        None if idle is None else _seconds(idle) or inf,
        None if movable is None else _YES_OR_NO.get(movable.strip().lower(), False),
    )


def consent_warnings(annotations: Mapping[str, str]) -> Iterator[str]:
    idle, movable = annotations.get(RECLAIM_ANNOTATION), annotations.get(MOVABLE_ANNOTATION)
    if idle is not None and not _seconds(idle):
        yield (
            f"{RECLAIM_ANNOTATION} is {idle[:40]!r}, which counts as never; "
            "write a duration such as 90s, 30m or 12h"
        )
    if movable is not None and movable.strip().lower() not in _YES_OR_NO:
        yield f'{MOVABLE_ANNOTATION} is {movable[:40]!r}, which counts as "false"; write "true"'


def _seconds(text: str) -> float:
    """0 if it is no duration."""
    return inf if text.strip().lower() == "never" else parse_duration(text) or 0
