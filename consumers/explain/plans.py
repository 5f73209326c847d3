"""What `/v1/plan` returns, and the dry runs that it takes. A public format: see docs/api.md.

The command reads it, so it imports nothing of the server.
"""

from typing import Any

from msgspec import Struct

from pipeline.assignment import Share
from pipeline.mig import MigSlot

MAX_PODS = 10_000


class DryRun(Struct, kw_only=True, omit_defaults=True):
    """What the API server said when it was asked to create a pod without storing it."""

    stored: dict[str, Any] | None = None
    """The pod with the defaults and edits of every admission rule."""
    refused: str | None = None
    unjudged: str | None = None
    """Why there is no verdict, or only part of one."""


class PlannedPod(Struct, kw_only=True):
    pod: str
    moved_from: str | None
    node: str | None = None
    containers: dict[str, tuple[Share, ...]] = {}
    whole_cards: int = 0
    reasons: dict[str, int] = {}
    """If it fits nowhere: how many nodes give each reason."""
    lacking: dict[str, int] = {}
    refused: str | None = None
    """Why it would not even be created."""
    warnings: list[str] = []


class LeftOut(Struct):
    pod: str
    """Or the kind and name of an object whose pods are not known."""
    reason: str


class LayoutChange(Struct, kw_only=True):
    node: str
    index: int
    uuid: str
    before: list[MigSlot]
    after: list[MigSlot]


class Plan(Struct, kw_only=True):
    pods: list[PlannedPod]
    layouts: list[LayoutChange]
    left_out: list[LeftOut] = []
