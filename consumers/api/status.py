"""`GET /v1/status`: what only the server can tell `gpubus doctor`. See docs/api.md."""

from msgspec import Struct

from consumers.api.backup import LostSpan


class Status(Struct, kw_only=True):
    waiting_for: list[str]
    """What has yet to be read before the server is ready."""
    checks_callers: bool
    namespace: str | None
    """Of the leader's Lease. None if there is no election."""
    has_leader: bool
    bind_deadline_seconds: float
    bus_blind_seconds: float
    topic_problem: str | None
    certificate_seconds_left: dict[str, float]
    accounts_problem: str | None = None
    """Why the accounts are not stored, or not for as long as they should be."""
    lost_accounts: list[LostSpan] = []
    """Time whose records were stored once, and are gone."""
    witness_problem: str | None = None
    """Why such a loss would not be noticed."""
    starved_nodes: list[str] = []
    """Where pods without GPUs leave free cards no CPU, unless `--steer-plain-pods` is on."""
    quota_problems: dict[str, str] = {}
    """What is not enforced, by quota. It names no more than 100."""
