"""Why a pod is evicted, and what gpubus writes on it and its replacement: docs/evictions.md."""

import contextlib
from enum import StrEnum
from typing import TypeVar

from msgspec import Struct

from pipeline.events import MalformedError, decode, encode
from pipeline.kube.objects import Pod

EVICTING_ANNOTATION = "gpubus.io/evicting"
KEPT_AGE_ANNOTATION = "gpubus.io/kept-age"
SUSPENDED_LABEL = "gpubus.io/suspended"
"""On a job that gpubus has suspended in order to evict it, and has yet to resume."""


class Cause(StrEnum):
    """Why a pod is evicted. The value is the reason of its event."""

    PRIORITY = "Preempted"
    BORROWED = "Reclaimed"
    IDLE = "ReclaimedIdle"
    MOVE = "Moved"
    DRAIN = "Drained"
    FAULT = "GPUFailed"
    ROLL_BACK = "GangRolledBack"
    STALLED = "GangStalled"
    OVER_SHARE = "GPUEvicted"
    REFUSED = "GPURefused"

    @property
    def blameless(self) -> bool:
        """It costs a Job no retry."""
        return self is not Cause.OVER_SHARE

    @property
    def keeps_age(self) -> bool:
        """An idle pod's replacement would take the next free card from those who would use it."""
        return self.blameless and self is not Cause.IDLE


class _Note(Struct, frozen=True, kw_only=True):
    uid: str
    """Of the pod that carries it, so that it means nothing in a copied manifest."""

    def text(self) -> str:
        return encode(self).decode()


class Evicting(_Note, frozen=True, kw_only=True):
    """On a pod that is about to be evicted through no fault of its own. A stored format."""

    keeps_age: bool = False
    """Its replacement gets its place in the queue."""
    untracked: bool = False
    """gpubus has removed its Job's finalizer, which has to go back if the pod stays."""


class KeptAge(_Note, frozen=True, kw_only=True):
    """On the replacement of an evicted pod. A stored format."""

    since: int
    """When the evicted pod's wait began, in seconds since 1970."""
    evicted: str
    """That pod's UID."""


N = TypeVar("N", bound=_Note)


def read_evicting(pod: Pod) -> Evicting | None:
    return _read(pod, EVICTING_ANNOTATION, Evicting)


def read_kept_age(pod: Pod) -> KeptAge | None:
    return _read(pod, KEPT_AGE_ANNOTATION, KeptAge)


def _read(pod: Pod, key: str, kind: type[N]) -> N | None:
    if text := pod.annotations.get(key):
        with contextlib.suppress(MalformedError):
            note = decode(text, kind, deep=False)
            return note if note.uid == pod.metadata.uid else None
    return None
